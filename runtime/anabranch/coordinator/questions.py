"""Answers about the state and its history. They are asked between batches, so the log is whole."""

from __future__ import annotations

from itertools import islice

from anabranch.coordinator.machine import Machine
from anabranch.coordinator.state import encoded_dict
from anabranch.log import Log
from anabranch.model import requests
from anabranch.model.errors import UsageError
from anabranch.model.history import check_kept
from anabranch.model.records import Record, RuleBook, Stamp, Stored
from anabranch.model.values import large
from anabranch.state.views import Overlay

_PAGE_REVISIONS = 1000


class Questions:
    def __init__(self, machine: Machine, log: Log) -> None:
        self._machine, self._log = machine, log
        self._ledger, self._head = machine.ledger, machine.ledger.head

    def answer(self, question: requests.Question) -> object:
        head, state = self._head, self._ledger.state
        match question:
            case requests.Now():
                return head.revision, head.epoch
            case requests.Read(revision, key):
                return self._read(revision, key)
            case requests.Scan(revision, prefix):
                view = Overlay(state, self._rewind(revision, prefix))
                return encoded_dict(view.keys(prefix), view.get)
            case requests.Count(revision):
                then = self._rewind(revision, "")
                gone = sum(bool(value) - (key in state.cells) for key, value in then.items())
                return len(state.cells) + gone
            case requests.Pin(job, token, revision):
                revision = head.revision if revision is None else check_kept(self._head, revision)
                if job in self._machine.jobs:
                    self._machine.jobs[job].pins[token] = revision
                return revision, head.epoch
            case requests.Fetch(digest, most):
                return self._fetch(digest, most)
            case requests.Revisions():
                return self._revisions(question)
            case requests.Explain(branch):
                return self._log.branch(branch)
            case requests.GetClaim(id):
                return self._log.claims([id]).get(id)
            case requests.NameRivals(causes):
                return self._ledger.name_rivals(causes)
            case requests.GetTotals():
                return head.totals
            case requests.GetEffects():
                return list(self._machine.outbox.unfinished.values())
            case requests.RetryEffects(job) if job in self._machine.jobs:
                return self._machine.outbox.revive(self._machine.jobs[job])
            case requests.RetryEffects():
                raise ConnectionError("the job has not attached again yet")
            case requests.SetRules(rules, checked_at):
                self._set_rules(rules, checked_at)
            case requests.Compact(keep):
                self._compact(keep)
        return None

    def _read(self, revision: int, key: str) -> tuple[Stored, Stamp | None]:
        value, stamp = self._ledger.state.read(key)
        unchanged = value is not None and (stamp is None or stamp.revision <= revision)
        if not unchanged and revision < self._head.revision:
            change = self._log.rewind(revision, key=key).get(key)
            if change is not None:
                return change.before, change.was
        return value, stamp

    def _rewind(self, revision: int, prefix: str) -> dict[str, Stored]:
        """The values at `revision` of the keys that were written since."""
        if revision == self._head.revision:
            return {}
        return {key: it.before for key, it in self._log.rewind(revision, prefix=prefix).items()}

    def _fetch(self, digest: bytes, most: int) -> dict[bytes, bytes]:
        chain: dict[bytes, bytes] = {}
        wanted: bytes | None = digest
        while wanted is not None and len(chain) < most:
            chain[wanted] = self._ledger.get(wanted)
            wanted = large.previous(chain[wanted])
        return chain

    def _revisions(self, asked: requests.Revisions) -> tuple[list[Record], int, int]:
        after = self._head.floor if asked.after is None else asked.after
        is_pinned = asked.wait and after < self._head.floor
        if not (is_pinned and any(self._log.revisions(after, after + 1))):
            check_kept(self._head, after)
        until = self._head.revision if asked.until is None else check_kept(self._head, asked.until)
        found = self._log.revisions(after, until, key=asked.key, prefix=asked.prefix)
        page = list(islice(found, _PAGE_REVISIONS))
        reached = (page[-1].verdict.revision or 0) if len(page) == _PAGE_REVISIONS else until
        return page, reached, self._head.revision

    def _set_rules(self, rules: RuleBook, checked_at: int | None) -> None:
        if self._head.jobs or checked_at != self._head.revision:
            if rules.digest == self._ledger.rules.digest:
                return
            raise UsageError(
                "another job is attached to this coordinator under other rules. "
                "Leave `rules` out to take the stored ones, or wait until that job has ended."
            )
        self._ledger.rules = self._ledger.batch.rules = rules
        self._ledger.head_changed = True

    def _compact(self, keep: int | None) -> None:
        head = self._head
        head.epoch += 1
        self._ledger.head_changed = True
        if keep is None:
            return
        head.floor = max(head.floor, head.revision - keep)
        revision, batch = head.floor, head.batch
        for name, stored in head.jobs.items():
            job = self._machine.jobs.get(name)
            if job is None:
                return  # It has yet to say which snapshots it still holds.
            revision = min(revision, self._machine.oldest(job))
            batch = min(batch, max(job.heard, stored.heard))
        head.dropped = max(head.dropped, self._log.droppable(revision, batch))
