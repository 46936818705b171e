"""The state, and the batch that the log has yet to get.

Invariant: the state is what the log holds plus the open batch. A merge is validated against it by
value and applied in one go, so the revisions are a serial order of the branches that wrote.
"""

from __future__ import annotations

from collections import ChainMap, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Protocol

from anabranch.coordinator.roster import Task
from anabranch.coordinator.stamps import changer, restamp, tag_at
from anabranch.coordinator.state import State
from anabranch.log.cells import Cell, pack, unpack
from anabranch.model.errors import LogError
from anabranch.model.proposal import Proposal, Term
from anabranch.model.records import (
    Batch,
    Change,
    Claim,
    EffectRecord,
    Head,
    Mismatch,
    Phantom,
    Record,
    RuleBook,
    Stamp,
    Stored,
    StoredStep,
)
from anabranch.model.values import codec, operations
from anabranch.state.rebase import CAUSES_MAX, id_clashes, no_key, rebase

# Who deleted a key is kept for this many keys, which is only needed to name a rival.
_DELETIONS_KEPT = 10_000
_REINDEX_AT = 4096
# Plain ints: arithmetic on an IntFlag costs as much as the rest of a merge.
_EPOCH, _PROVENANCE, _SAME_VALUE, _OTHER_KEYS, _COMMUTED, _EQUIVALENT, _RESOLVED = map(int, Phantom)


class Archive(Protocol):
    """What the machine reads of the log. It writes only by handing out batches."""

    def head(self) -> Head | None: ...
    def rules(self) -> RuleBook: ...
    def load(self) -> dict[str, Cell]: ...
    def records(self, after_batch: int = 0) -> Iterator[Record]: ...
    def latest(self, id: str) -> Record | None: ...
    def claims(self, ids: Collection[str]) -> dict[str, Claim]: ...
    def steps(self, branches: Collection[str]) -> dict[str, list[StoredStep]]: ...
    def orphans(self) -> dict[str, list[StoredStep]]: ...
    def was_used(self, branch: str, key: bytes) -> bool: ...
    def effects(self) -> list[EffectRecord]: ...
    def blob(self, digest: bytes) -> bytes | None: ...


class Ledger:
    def __init__(self, archive: Archive) -> None:
        head = archive.head()
        assert head is not None
        self.archive = archive
        self.head = head
        self.rules = archive.rules()
        self.state = State(archive.load())
        self.batch = Batch(head)
        self.head_changed = False
        self.unfed: dict[str, Stored] = {}
        self._deletions: dict[str, Stamp] = {}
        # The keys of the latest revisions, newest first; a run of equal sets counts once.
        self._recent: deque[tuple[int, Collection[str]]] = deque(maxlen=16)

    @property
    def dirty(self) -> bool:
        batch = self.batch
        return bool(self.head_changed or batch.records or batch.steps or batch.effects)

    def seal(self) -> Batch:
        sealed, self.batch = self.batch, Batch(self.head)
        self.head.batch += 1
        self.head_changed = False
        if len(self.state.toggled) > _REINDEX_AT:
            self.state.reindex()
        return sealed

    def get(self, digest: bytes) -> bytes:
        blob = self.batch.blobs.get(digest) or self.archive.blob(digest)
        if blob is None:
            raise LogError("the log lacks a large value. Check it with `anabranch verify`.")
        return blob

    def put(self, digest: bytes, blob: bytes) -> None:
        self.batch.blobs.setdefault(digest, blob)

    def latest(self, id: str) -> Record | None:
        unsealed = (record for record in reversed(self.batch.records) if record.verdict.id == id)
        return next(unsealed, None) or self.archive.latest(id)

    def check(self, task: Task, proposal: Proposal) -> tuple[list[Mismatch], dict[str, Stored]]:
        """Why the proposal may not merge now, or nothing and the values that it would write."""
        staged = self._stage(proposal.blobs) if proposal.blobs else ()
        gated = task.lane or task.ancestry
        may_overwrite = self._by_predecessor(task) if gated else no_key
        causes, values = rebase(proposal, self.state, self.rules.terms, self, may_overwrite)
        if proposal.contract and (breaches := self._breaches(proposal)):
            causes = breaches + [cause for cause in causes if cause.kind != "write"]
        if proposal.ids:
            known = ChainMap(self.batch.claims, self.archive.claims(proposal.ids))
            causes = id_clashes(proposal, known) or causes
        if causes:
            causes = self.name_rivals(causes)
            for digest in staged:
                del self.batch.blobs[digest]
        return causes, values

    def _stage(self, blobs: dict[bytes, bytes]) -> list[bytes]:
        """Add them to the batch, and give the digests that are new to it."""
        new = {digest: blob for digest, blob in blobs.items() if digest not in self.batch.blobs}
        self.batch.blobs.update(new)
        return list(new)

    def apply(
        self, task: Task, proposal: Proposal, values: dict[str, Stored], span: bytes | None
    ) -> list[Change]:
        """Make the next revision."""
        head, cells = self.head, self.state.cells
        head.revision = revision = head.revision + 1
        shared = Stamp(revision, task.id, task.options.tag, span, task.lane)
        tagged = shared.tag is not None or proposal.tags
        changes, moved = [], None
        for key, after in values.items():
            cell = cells.get(key)
            before, was = (None, None) if cell is None else unpack(cell)
            stamp, equal = shared, before == after
            if equal or tagged or (was and (was.tag or was.retags)):
                stamp = restamp(shared, was, proposal.tags.get(key, shared.tag), equal)
            change = Change(key, before, after, was, stamp)
            changes.append(change)
            if not equal:
                moved = change
            if after is None:
                self._delete(key, stamp)
            else:
                if before is None:
                    self.state.toggled[key] = True
                cells[key] = pack((after, stamp))
        if proposal.operations:
            for change in changes:
                kinds = {kind for kind, _ in proposal.operations.get(change.key, ())}
                change.added = kinds == {operations.ADD}
        if moved is not None:
            head.last_change = Mismatch(
                "revision", moved.key, moved.before, moved.after, revision, task.id, span
            )
        self.unfed.update(values)
        recent, keys = self._recent, values.keys()
        if recent and recent[0][1] == keys:
            recent[0] = revision, keys
        else:
            recent.appendleft((revision, keys))
        return changes

    def phantoms(self, proposal: Proposal, changes: list[Change]) -> int:
        """What had moved since the snapshot of a proposal that has just made these changes."""
        flags, base, head = proposal.phantoms, proposal.base, self.head
        if proposal.epoch != head.epoch:
            flags |= _EPOCH
        if base == (head.revision - 1 if changes else head.revision):
            return flags
        for change in changes:
            if change.was is not None and change.was.revision > base:
                flags |= self._phantom_on(change.key, change.before, change.was, proposal)
        own: Collection[str] = proposal.reads
        if proposal.bases or proposal.operations or proposal.checks:
            own = {*proposal.observed(), *proposal.written()}
        for key in own:
            if key not in proposal.writes and key not in proposal.operations:
                live, stamp = self.state.read(key)
                if stamp is not None and stamp.revision > base:
                    flags |= self._phantom_on(key, live, stamp, proposal)
        for revision, keys in self._recent:
            if revision <= base:
                break
            for key in keys:
                if key not in own:
                    return flags | _OTHER_KEYS
        return flags if flags or proposal.guessed else _OTHER_KEYS

    def _phantom_on(self, key: str, live: Stored, stamp: Stamp, proposal: Proposal) -> int:
        flags = _PROVENANCE if tag_at(stamp, proposal.base) != stamp.tag else 0
        if changer(stamp).revision <= proposal.base:
            return flags | _SAME_VALUE
        if key in proposal.reads:
            explained = proposal.guessed or proposal.phantoms & _EQUIVALENT
            return flags if explained else flags | _SAME_VALUE
        if key in proposal.bases and key in proposal.writes:
            ours = proposal.bases[key], proposal.writes[key]
            equal = any(operations.alike(live, value, self) for value in ours)
            return flags | (
                _SAME_VALUE if equal and not proposal.phantoms & _RESOLVED else _RESOLVED
            )
        return flags if key in proposal.writes else flags | _COMMUTED

    def name_rivals(self, causes: list[Mismatch]) -> list[Mismatch]:
        causes = causes[:CAUSES_MAX]
        for cause in causes:
            if cause.key is None or cause.branch is not None:
                continue
            stamp = self._stamp(cause.key)
            if stamp is None:
                continue
            live = self.state.get(cause.key)
            if cause.kind == "value" and live != cause.seen:
                cause.now = live  # A worker may have seen an earlier rival than the one named.
            rival = stamp if cause.kind == "provenance" else changer(stamp)
            if rival.revision:
                cause.revision, cause.branch, cause.span = rival.revision, rival.branch, rival.span
        return causes

    def epoch_moved(self, seen: int) -> Mismatch:
        return Mismatch("epoch", None, codec.encode(seen), codec.encode(self.head.epoch))

    def _breaches(self, proposal: Proposal) -> list[Mismatch]:
        terms, head = Term(proposal.contract), self.head
        causes = []
        if Term.EPOCH in terms and proposal.epoch != head.epoch:
            causes.append(self.epoch_moved(proposal.epoch))
        last = head.last_change
        if Term.REVISION in terms and last and (last.revision or 0) > proposal.base:
            causes.append(last)
        if Term.PROVENANCE in terms:
            causes += self._retagged({*proposal.observed(), *proposal.written()}, proposal.base)
        return causes

    def _retagged(self, keys: Iterable[str], base: int) -> Iterator[Mismatch]:
        for key in sorted(keys):
            stamp = self._stamp(key)
            if stamp is not None and (then := tag_at(stamp, base)) != stamp.tag:
                yield Mismatch("provenance", key, codec.encode(then), codec.encode(stamp.tag))

    def _by_predecessor(self, task: Task) -> Callable[[str], bool]:
        def changed_by_predecessor(key: str) -> bool:
            stamp = self._stamp(key)
            if stamp is None:
                return False
            rival, ancestry = changer(stamp), task.ancestry
            while ancestry is not None and ancestry[0] != rival.branch:
                ancestry = ancestry[1]
            if ancestry is not None or task.lane is None:
                return ancestry is not None
            return rival.lane == task.lane or (task.lane, rival.branch) in task.job.joined

        return changed_by_predecessor

    def _stamp(self, key: str) -> Stamp | None:
        return self.state.read(key)[1] or self._deletions.get(key)

    def _delete(self, key: str, stamp: Stamp) -> None:
        if self.state.cells.pop(key, None) is not None:
            self.state.toggled[key] = False
            if len(self._deletions) >= 2 * _DELETIONS_KEPT:
                self._deletions = dict(list(self._deletions.items())[_DELETIONS_KEPT:])
            self._deletions[key] = stamp
