"""The whole state in sorted chunks, so that opening need not read all of history.

Invariant: each key falls in the range of exactly one chunk, which holds that range as of the
chunk's own batch. The state is the chunks plus the batches after the oldest: a change that a newer
chunk holds already is only made again.

Chunks are numbered as they are written, and renewed oldest first, a few in each transaction. So
their ranges follow one another in a ring, and merges never wait for more than those few.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from math import inf
from typing import Final, NamedTuple, TypeAlias

from anabranch.log import errors
from anabranch.log.cells import Cell, pack, peek
from anabranch.log.database import Database
from anabranch.log.tables import CHECKPOINT, Chunk, encode
from anabranch.model.records import Record

_CHUNK_KEYS: Final = 512
_CHUNK_BYTES: Final = 2**18

# Gives the state's keys in order, from the given one on, each with its cell.
CellsFrom: TypeAlias = Callable[[str], Iterable[tuple[str, Cell]]]


class _Range(NamedTuple):
    """Keys are in UTF-8, which sorts as its code points do. Both ends of the ring are empty."""

    batch: int
    first_key: bytes
    next_key: bytes


def create(database: Database, values: Mapping[str, bytes]) -> None:
    _append(database, 0, b"", ((key, pack((values[key], None))) for key in sorted(values)), inf)


def renew(database: Database, batch: int, cells_from: CellsFrom, budget: float) -> bool:
    """Replaces the oldest chunks by about `budget` bytes. Says whether it reached the last key."""
    (_, _, start, _), _ = next(CHECKPOINT.scan(database))
    end = _append(database, batch, start, cells_from(start.decode()), budget)
    # The old chunk in whose range the new ones end.
    where = "length(next_key) = 0 OR (length(?) > 0 AND next_key > ?)"
    (number, old_batch, _, next_key), (keys, cells) = next(
        CHECKPOINT.scan(database, where, end, end)
    )
    database.execute(f"DELETE FROM {CHECKPOINT.name} WHERE chunk <= ?", (number,))
    if end:
        cut = bisect_left(keys, end.decode())
        _insert(database, number, _Range(old_batch, end, next_key), (keys[cut:], cells[cut:]))
    return not end


def _append(
    database: Database, batch: int, start: bytes, cells: Iterable[tuple[str, Cell]], budget: float
) -> bytes:
    """Adds chunks from `start` on, until the budget is spent. Returns where they end."""
    [(number,)] = database.query(f"SELECT coalesce(max(chunk), 0) FROM {CHECKPOINT.name}")
    for chunk, end in _chunks(cells):
        number += 1
        budget -= _insert(database, number, _Range(batch, start, end), chunk)
        start = end
        if budget <= 0:
            break
    return start


def _chunks(entries: Iterable[tuple[str, Cell]]) -> Iterator[tuple[Chunk, bytes]]:
    """Each with the key that follows it. Even an empty state has one, to record its batch."""
    keys: list[str] = []
    cells: list[Cell] = []
    size = 0
    for key, cell in entries:
        if len(keys) == _CHUNK_KEYS or size >= _CHUNK_BYTES:
            yield (keys, cells), key.encode()
            keys, cells, size = [], [], 0
        keys.append(key)
        cells.append(cell)
        size += len(cell)
    yield (keys, cells), b""


def _insert(database: Database, number: int, covered: _Range, chunk: Chunk) -> int:
    body = encode(chunk)
    database.execute(CHECKPOINT.insert, CHECKPOINT.row(number, *covered, body=body))
    return len(body)


def weight(database: Database) -> int:
    return int(database.query(f"SELECT sum(length(body)) FROM {CHECKPOINT.name}")[0][0] or 0)


def _ranges(database: Database) -> list[_Range]:
    """Oldest first. Raises unless they cover every key."""
    sql = f"SELECT batch, first_key, next_key FROM {CHECKPOINT.name} ORDER BY chunk"
    ring = [_Range(*row) for row in database.query(sql)]
    if not ring or any(ring[n - 1].next_key != it.first_key for n, it in enumerate(ring)):
        raise errors.damaged(database.location, "part of its checkpoint is missing")
    return ring


def position(database: Database) -> int:
    """The batch that the oldest chunk follows."""
    return _ranges(database)[0].batch


def batch_by_key(database: Database) -> Callable[[str], int]:
    """Gives the batch that a key's chunk follows."""
    ranges = sorted((it.first_key.decode(), it.batch) for it in _ranges(database))
    return lambda key: ranges[bisect_right(ranges, (key, inf)) - 1][1]


def load(database: Database, later: Iterable[Record]) -> dict[str, Cell]:
    """The checkpoint, with the changes of `later` records applied."""
    # The changes come first, since cells that were replaced would leave the heap full of holes.
    changed: dict[str, Cell] = {}
    deleted: set[str] = set()
    for record in later:
        for change in record.changes:
            if change.after is None:
                changed.pop(change.key, None)
                deleted.add(change.key)
            else:
                changed[change.key] = pack((change.after, change.stamp))
    deleted.difference_update(changed)
    state: dict[str, Cell] = {}
    for _, (keys, cells) in CHECKPOINT.scan(database):
        state.update(zip(keys, map(changed.pop, keys, cells), strict=True))
    state.update(changed)
    for key in deleted:
        state.pop(key, None)
    return state


def value(database: Database, key: str) -> bytes | None:
    where = "first_key <= ? AND (length(next_key) = 0 OR next_key > ?)"
    _, (keys, cells) = next(CHECKPOINT.scan(database, where, key.encode(), key.encode()))
    index = bisect_left(keys, key)
    return peek(cells[index]).value if keys[index : index + 1] == [key] else None
