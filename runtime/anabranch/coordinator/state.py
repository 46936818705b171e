"""The coordinator's copy of the newest state, with the stamp of each key."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import cast

from msgspec import Raw

from anabranch.log.cells import Cell, pack, peek, unpack
from anabranch.model.records import Stamp, Stored
from anabranch.state.views import Table

_MAP_32 = b"\xdf"  # MessagePack's mark for a map, ahead of a 32-bit count.


class State(Table):
    """A table of cells, which as a view shows only their values."""

    def __init__(self, cells: dict[str, Cell]) -> None:
        super().__init__(cells)
        self.cells = cells

        def get(key: str) -> Stored:
            cell = cells.get(key)
            return cell and peek(cell).value

        self.get = get

    def read(self, key: str) -> tuple[Stored, Stamp | None]:
        cell = self.cells.get(key)
        return (None, None) if cell is None else unpack(cell)

    def cells_from(self, start: str) -> Iterator[tuple[str, Cell]]:
        """In the order of their keys."""
        self.reindex()
        for keys in self._index.runs_from(start):
            yield from zip(keys, map(self.cells.__getitem__, keys), strict=True)


def encoded_dict(keys: Collection[str], get: Callable[[str], Stored]) -> dict[str, Stored]:
    """Stands for a dict in a message. For a whole state, the dict would take five times as much."""
    encoded = bytearray(_MAP_32 + len(keys).to_bytes(4))
    for key in keys:
        encoded += pack((key, get(key)))[1:]  # Less the pair's own mark.
    return cast(dict[str, Stored], Raw(encoded))
