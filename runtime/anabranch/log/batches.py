"""History: one row for each batch, numbered without gaps.

Beside its records a row lists their ids and keys, so the database can search history without
reading the records, and a commit needs no index entry for either.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator

from anabranch.log import directory, errors
from anabranch.log.database import Database, Row
from anabranch.log.tables import BATCHES, encode
from anabranch.model.records import Batch, Record

# Reading a row costs about as much as decoding this many bytes.
_ROW_WEIGHT = 256


def to_row(batch: Batch) -> Row:
    records = batch.records
    return BATCHES.row(
        batch.head.batch,
        batch.head.revision,
        encode([record.verdict.id for record in records]),
        encode([change.key for record in records for change in record.changes]),
        body=encode(records),
    )


def weight(row: Row) -> int:
    return len(row[-1]) + _ROW_WEIGHT


def weight_after(database: Database, batch: int) -> int:
    sql = f"SELECT sum(length(body) + {_ROW_WEIGHT}) FROM {BATCHES.name} WHERE batch > ?"
    return int(database.query(sql, (batch,))[0][0] or 0)


def count_after(database: Database, batch: int) -> int:
    sql = f"SELECT count(*) FROM {BATCHES.name} WHERE batch > ?"
    return int(database.query(sql, (batch,))[0][0])


def kept(database: Database) -> range:
    """The numbers of the batches that have not been swept away."""
    [(first, last)] = database.query(
        f"SELECT (SELECT min(batch) FROM {BATCHES.name}), (SELECT max(batch) FROM {BATCHES.name})"
    )
    return range(0) if first is None else range(first, last + 1)


def count_until(database: Database, numbers: range, revision: int) -> int:
    """How many of these batches come before the first that holds a revision after `revision`."""

    def revision_after(batch: int) -> int:
        rows = database.query(f"SELECT revision FROM {BATCHES.name} WHERE batch = ?", (batch,))
        if not rows:
            raise errors.damaged(database.location, f"batch {batch} is missing")
        return int(rows[0][0])

    return bisect_right(numbers, revision, key=revision_after)


def read(database: Database, numbers: range) -> Iterator[Record]:
    """Every record of these batches, or an error if one of them is not there."""
    expected = numbers.start
    for (batch, *_), records in BATCHES.scan(
        database, "batch >= ? AND batch < ?", numbers.start, numbers.stop
    ):
        if batch != expected:
            break
        expected += 1
        yield from records
    if expected < numbers.stop:
        raise errors.damaged(database.location, f"batch {expected} is missing")


def of_branch(database: Database, id: str, *, newest_first: bool) -> Iterator[Record]:
    found = _search(database, kept(database), "ids", encode(id), newest_first)
    return (record for record in found if record.verdict.id == id)


def touching(
    database: Database, numbers: range, key: str | None, prefix: str, *, newest_first: bool
) -> Iterator[Record]:
    """The records of these batches that change the key, or else a key under the prefix."""
    needle = prefix.encode() if key is None else encode(key)
    for record in _search(database, numbers, "keys", needle, newest_first):
        for change in record.changes:
            if matches(change.key, key, prefix):
                yield record
                break


def matches(candidate: str, key: str | None, prefix: str) -> bool:
    return candidate.startswith(prefix) and (key is None or candidate == key)


def _search(
    database: Database, numbers: range, column: str, needle: bytes, newest_first: bool
) -> Iterator[Record]:
    where = f"batch >= ? AND batch < ? AND {database.CONTAINS.format(column)}"
    for part in directory.narrow(database, numbers, needle, newest_first=newest_first):
        for _, records in BATCHES.scan(
            database, where, part.start, part.stop, needle, reverse=newest_first
        ):
            yield from reversed(records) if newest_first else records
