"""Two more ordinary branch functions: the merge of a held branch, and `revert`."""

from __future__ import annotations

import msgspec

from anabranch.branch.attempt import Unmerged
from anabranch.branch.branch import Branch
from anabranch.client.remote import RemoteView, revisions
from anabranch.model import requests
from anabranch.model.errors import UsageError
from anabranch.model.proposal import Ending, Proposal
from anabranch.model.records import Change, Failure, Mismatch, Record, StepUse
from anabranch.model.values import large, operations

_Held = tuple[Proposal, list[StepUse], str | None]


def adopt(b: Branch, packed: bytes) -> None:
    """Runs on the held branch's own snapshot, so that it is judged like any other."""
    attempt = b._attempt
    proposal, uses, attempt.broken = msgspec.msgpack.decode(packed, type=_Held)
    attempt.uses += uses
    if isinstance(attempt.view, RemoteView):
        attempt.view.known.update(proposal.reads | proposal.bases)
    attempt.absorb(proposal, None)


def revert(b: Branch, revision: int) -> None:
    attempt = b._attempt
    conflicts = []
    for change in _changes(b, revision):
        key, now = change.key, attempt.read(change.key)
        if change.before == change.after:
            continue
        adds = change.added and _only_added_to(b, change)
        if adds:  # As an add itself, it leaves earlier adds revertible.
            before = 0 if change.before is None else large.load(change.before, attempt)
            assert change.after is not None
            attempt.defer_value(key, operations.ADD, before - large.load(change.after, attempt))
        if now == change.after and not (adds and attempt.changes[key] == change.before):
            attempt.write(key, change.before)
        elif now != change.after and not adds:
            conflicts.append(Mismatch("write", key, change.after, now))
    if conflicts:
        keys = ", ".join(repr(conflict.key) for conflict in conflicts[:3])
        reason = f"a later revision changed {keys}. Revert that one first."
        raise Unmerged(Ending("conflict", Failure("ConflictError", reason), conflicts))


def _changes(b: Branch, revision: int) -> list[Change]:
    try:
        return _revisions(b, revision - 1, revision, None)[0].changes
    except UsageError:  # It may name the revision before, which nobody asked about.
        why = "it does not exist yet" if revision > b.revision else "compaction has dropped it"
        raise UsageError(
            f"no revision {revision} to revert: {why}. The newest is {b.revision}."
        ) from None


def _only_added_to(b: Branch, change: Change) -> bool:
    later = _revisions(b, change.stamp.revision, b.revision, change.key)
    changes = (it for record in later for it in record.changes if it.key == change.key)
    return all(it.added or it.before == it.after for it in changes)


def _revisions(b: Branch, after: int, until: int, key: str | None) -> list[Record]:
    return list(revisions(b._attempt.scope.site.link, requests.Revisions(after, until, key)))
