"""A check of the whole log against itself."""

from __future__ import annotations

from collections.abc import Iterator

from anabranch.log import blobs, checkpoints
from anabranch.log.cells import peek
from anabranch.log.database import Database
from anabranch.log.directory import GROUP_BATCHES
from anabranch.log.tables import BATCHES, DIRECTORY, TABLES, read_head, read_rules
from anabranch.model.errors import LogError
from anabranch.model.records import Head, Record, Stored


def find_problems(database: Database) -> Iterator[str]:
    try:
        yield from database.check()
        broken = [problem for table in TABLES for problem in table.check(database)]
        yield from broken
        if not broken and (head := read_head(database)[1]) is not None:
            read_rules(database)
            yield from _Replay(database, head).problems()
    except LogError as error:
        yield str(error)


class _Replay:
    """Walks history, holding each key's last value, and meets its checkpoint on the way."""

    def __init__(self, database: Database, head: Head) -> None:
        self._database, self._head = database, head
        self._checkpoint = checkpoints.load(database, ())
        self._checkpoint_batch = checkpoints.batch_by_key(database)
        self._before_checkpoint: dict[str, Stored] = {}
        self._since_checkpoint: dict[str, Stored] = {}
        self._revision: int | None = None if head.dropped else 0
        self._digests = blobs.digests(peek(cell).value for cell in self._checkpoint.values())

    def problems(self) -> Iterator[str]:
        head, checkpoint = self._head, checkpoints.position(self._database)
        last = None
        for (batch, revision, *_), records in BATCHES.scan(self._database):
            expected = min(batch, head.dropped + 1, checkpoint + 1) if last is None else last + 1
            yield from _gap(expected, batch)
            if batch % GROUP_BATCHES == 0 and DIRECTORY.get(self._database, batch) is None:
                yield f"the directory's row for batch {batch} is missing"
            for record in records:
                if record.changes:
                    yield from self._apply(record, batch)
            if self._revision not in (None, revision):
                yield f"batch {batch} should end at revision {revision}, not {self._revision}"
            last, self._revision = batch, revision
        if last is None:
            last = min(head.dropped, checkpoint)
        yield from _gap(last + 1, head.batch + 1)
        if max(last, checkpoint) > head.batch:
            yield f"the head is at batch {head.batch}, behind batch {max(last, checkpoint)}"
        if self._revision not in (None, head.revision):
            yield f"history ends at revision {self._revision}, and the head at {head.revision}"
        for key in list(self._before_checkpoint):
            yield from self._meet_checkpoint(key)
        links = blobs.links(self._database)
        for digest in sorted(blobs.needed(self._digests, links) - links.keys()):
            yield f"blob {digest.hex()} is missing"

    def _apply(self, record: Record, batch: int) -> Iterator[str]:
        revision = record.verdict.revision
        if self._revision is not None and revision != self._revision + 1:
            yield f"revision {revision} follows revision {self._revision}"
        self._revision = revision
        for change in record.changes:
            key, values = change.key, self._before_checkpoint
            if batch > self._checkpoint_batch(key):
                values = self._since_checkpoint
                if key not in values:
                    yield from self._meet_checkpoint(key)
            if change.before != values.get(key, change.before):
                yield f"revision {revision} changes {key!r} from a value it never had"
            values[key] = change.after
        self._digests |= blobs.digests(blobs.in_changes(record))

    def _meet_checkpoint(self, key: str) -> Iterator[str]:
        cell = self._checkpoint.pop(key, None)
        stored = self._since_checkpoint[key] = cell and peek(cell).value
        if self._before_checkpoint.pop(key, stored) != stored:
            yield f"the checkpoint disagrees with history about {key!r}"


def _gap(expected: int, found: int) -> Iterator[str]:
    if found == expected + 1:
        yield f"batch {expected} is missing"
    elif found > expected:
        yield f"batches {expected} to {found - 1} are missing"
