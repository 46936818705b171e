"""The whole state as of one batch, in sorted chunks, so that opening need not read history."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Mapping

from anabranch.log import errors
from anabranch.log.database import Database
from anabranch.log.tables import CHECKPOINT, encode
from anabranch.model.records import Record, Stamp

_CHUNK_KEYS = 512


def write(
    database: Database, batch: int, values: Mapping[str, bytes], stamps: Mapping[str, Stamp]
) -> None:
    keys = sorted(values)
    starts = range(0, len(keys) or 1, _CHUNK_KEYS)  # An empty state still records its batch.
    database.execute(f"DELETE FROM {CHECKPOINT.name}")
    for number, start in enumerate(starts):
        chunk = keys[start : start + _CHUNK_KEYS]
        body = encode((chunk, list(map(values.__getitem__, chunk)), list(map(stamps.get, chunk))))
        first_key = chunk[0].encode() if number else b""
        row = CHECKPOINT.row(number, len(starts), batch, first_key, body=body)
        database.execute(CHECKPOINT.insert, row)


def weight(database: Database) -> int:
    return int(database.query(f"SELECT sum(length(body)) FROM {CHECKPOINT.name}")[0][0] or 0)


def position(database: Database) -> int:
    """The batch that the checkpoint follows. Raises unless all of its chunks are there."""
    groups = database.query(
        f"SELECT batch, chunks, count(*) FROM {CHECKPOINT.name} GROUP BY batch, chunks"
    )
    match groups:
        case [(int(batch), expected, found)] if expected == found:
            return batch
    raise errors.damaged(database.location, "part of its checkpoint is missing")


def load(database: Database, later: Iterable[Record]) -> tuple[dict[str, bytes], dict[str, Stamp]]:
    """The checkpoint's values and stamps, with the changes of `later` records applied."""
    values: dict[str, bytes] = {}
    stamps: dict[str, Stamp] = {}
    by_revision: dict[int, Stamp] = {}
    for _, (keys, stored, written) in CHECKPOINT.scan(database):
        values.update(zip(keys, stored, strict=True))
        for key, stamp in zip(keys, written, strict=True):
            if stamp is not None:
                twin = by_revision.setdefault(stamp.revision, stamp)
                stamps[key] = twin if twin == stamp else stamp
    del by_revision
    for record in later:
        shared = None
        for change in record.changes:
            if change.after is None:
                values.pop(change.key, None)
                stamps.pop(change.key, None)
            else:
                if shared is None or shared != change.stamp:
                    shared = change.stamp
                values[change.key] = change.after
                stamps[change.key] = shared
    return values, stamps


def value(database: Database, key: str) -> bytes | None:
    # UTF-8 sorts as its code points do, so the database agrees with `sorted`.
    _, (keys, stored, _) = next(
        CHECKPOINT.scan(database, "first_key <= ?", key.encode(), reverse=True)
    )
    index = bisect_left(keys, key)
    return stored[index] if keys[index : index + 1] == [key] else None
