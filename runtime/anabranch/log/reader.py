"""Reading a log."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Self

from anabranch.log import batches, checkpoints, errors
from anabranch.log.cells import Cell
from anabranch.log.connecting import connect
from anabranch.log.database import Database, Row
from anabranch.log.tables import (
    BLOBS,
    CLAIMS,
    EFFECTS,
    STEPS,
    USED_STEPS,
    holds_log,
    indexed,
    read_head,
    read_rules,
    step_id,
)
from anabranch.log.verifying import find_problems
from anabranch.model.records import (
    Change,
    Claim,
    EffectRecord,
    Head,
    Record,
    RuleBook,
    StoredStep,
)


def read_log(target: str) -> LogReader:
    """Opens a log, in use or not, as it stands now. Later commits are not seen."""
    database = connect(target)
    with database.closed_on_error():
        database.execute(database.BEGIN_READ)
        if not holds_log(database):
            raise errors.missing(database.location)
    return LogReader(database)


class LogReader:
    """Any thread may call it, but only one at a time."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.location = database.location

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.location}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.close()

    def head(self) -> Head | None:
        """`None` until the log has been created."""
        return read_head(self._database)[1]

    def rules(self) -> RuleBook:
        return RuleBook() if self.head() is None else read_rules(self._database)

    def load(self) -> dict[str, Cell]:
        """The newest state."""
        if (recent := self._since_checkpoint()) is None:
            return {}
        return checkpoints.load(self._database, batches.read(self._database, recent))

    def value(self, key: str, at: int | None = None) -> bytes | None:
        """A key's stored value, now or at a revision that history still reaches."""
        if at is not None and (later := self.rewind(at, key=key)):
            return later[key].before
        if (recent := self._since_checkpoint()) is None:
            return None
        for record in batches.touching(self._database, recent, key, "", newest_first=True):
            return next(change.after for change in record.changes if change.key == key)
        return checkpoints.value(self._database, key)

    def _since_checkpoint(self) -> range | None:
        if (head := self.head()) is None:
            return None
        return range(checkpoints.position(self._database) + 1, head.batch + 1)

    def revisions(
        self,
        after: int = 0,
        until: int | None = None,
        *,
        key: str | None = None,
        prefix: str = "",
        newest_first: bool = False,
    ) -> Iterator[Record]:
        """The merges with `after < revision <= until` that changed the key or the prefix.

        It reads a page at a time, and yields whatever is stored, even below `head.floor`.
        """
        database = self._database
        numbers = batches.kept(database)
        numbers = numbers[batches.count_until(database, numbers, after) :]
        if until is not None:
            numbers = numbers[: batches.count_until(database, numbers, until - 1) + 1]
        for record in batches.touching(database, numbers, key, prefix, newest_first=newest_first):
            revision = record.verdict.revision
            assert revision is not None
            if after < revision and (until is None or revision <= until):
                yield record

    def rewind(
        self, revision: int, *, key: str | None = None, prefix: str = ""
    ) -> dict[str, Change]:
        """For each matching key that changed after `revision`, the first such change."""
        first: dict[str, Change] = {}
        for record in self.revisions(revision, key=key, prefix=prefix):
            for change in record.changes:
                if batches.matches(change.key, key, prefix):
                    first.setdefault(change.key, change)
            if key is not None:
                break
        return first

    def records(self, after_batch: int = 0) -> Iterator[Record]:
        """Every stored end of a branch, merged or not, oldest first."""
        kept = batches.kept(self._database)
        return batches.read(self._database, range(max(kept.start, after_batch + 1), kept.stop))

    def branch(self, id: str) -> list[Record]:
        """Every end of this branch, oldest first."""
        return list(batches.of_branch(self._database, id, newest_first=False))

    def latest(self, id: str) -> Record | None:
        return next(batches.of_branch(self._database, id, newest_first=True), None)

    def claims(self, ids: Collection[str]) -> dict[str, Claim]:
        """The claims of those ids that have one."""
        found = CLAIMS.find(self._database, "id", list(map(indexed, ids)))
        return dict(claim for _, claim in found)

    def steps(self, branches: Collection[str]) -> dict[str, list[StoredStep]]:
        """The steps of those branches that have any, in the order in which they finished."""
        found = STEPS.find(self._database, "branch", list(map(indexed, set(branches))))
        return _by_branch(found)

    def orphans(self) -> dict[str, list[StoredStep]]:
        """The steps that belong to a job, and not to a given id."""
        return _by_branch(STEPS.scan(self._database, "has_job = 1"))

    def was_used(self, branch: str, key: bytes) -> bool:
        """Whether the branch merged on this step, which has an undo. Compaction keeps that."""
        return USED_STEPS.get(self._database, step_id(branch, key)) is not None

    def effects(self) -> list[EffectRecord]:
        effects = (effect for _, effect in EFFECTS.scan(self._database))
        return sorted(effects, key=lambda effect: (effect.branch, effect.order))

    def blob(self, digest: bytes) -> bytes | None:
        found = BLOBS.get(self._database, digest)
        return found[1] if found else None

    def verify(self) -> list[str]:
        """Reads the whole log, and says what is wrong with it."""
        return list(find_problems(self._database))


def _by_branch(rows: Iterable[tuple[Row, tuple[str, StoredStep]]]) -> dict[str, list[StoredStep]]:
    steps: dict[str, list[StoredStep]] = {}
    for branch, stored in sorted((body for _, body in rows), key=lambda body: body[1].step.order):
        steps.setdefault(branch, []).append(stored)
    return steps
