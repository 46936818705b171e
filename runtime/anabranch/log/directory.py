"""Narrows a search of history, which would otherwise visit a row for every batch.

For each full group of batches, one row repeats their ids and keys. It is empty if they are many:
the batches are then large, and searching them directly is as quick.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

from anabranch.log.database import Database
from anabranch.log.tables import BATCHES, DIRECTORY

GROUP_BATCHES: Final = 256
_LISTING_BYTES_MAX: Final = 2**20


def extend(database: Database, batch: int) -> None:
    """Lists the group that this batch completes, if it completes one."""
    if batch % GROUP_BATCHES:
        return
    group, after = f"FROM {BATCHES.name} WHERE batch > ?", (batch - GROUP_BATCHES,)
    [(size,)] = database.query(f"SELECT sum(length(ids) + length(keys)) {group}", after)
    rows = [] if size > _LISTING_BYTES_MAX else database.query(f"SELECT ids, keys {group}", after)
    listing = b"".join(ids + keys for ids, keys in rows)
    database.execute(DIRECTORY.insert, DIRECTORY.row(batch, body=listing))


def narrow(
    database: Database, numbers: range, needle: bytes, *, newest_first: bool
) -> Iterator[range]:
    """The parts of `numbers` whose ids or keys may contain `needle`."""
    listed = (numbers.stop - 1) // GROUP_BATCHES * GROUP_BATCHES
    rest = range(max(numbers.start, listed + 1), numbers.stop)
    if newest_first:
        yield rest
    where = (
        f"batch >= ? AND batch <= ? AND (length(body) = 0 OR {database.CONTAINS.format('body')})"
    )
    for (last,), _ in DIRECTORY.scan(
        database, where, numbers.start, listed, needle, reverse=newest_first
    ):
        yield range(max(numbers.start, last - GROUP_BATCHES + 1), last + 1)
    if not newest_first:
        yield rest
