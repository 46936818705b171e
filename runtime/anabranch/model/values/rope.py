"""Bytes that are linked and not copied while a large value is being written."""

from __future__ import annotations

from typing import Any, Final, TypeAlias

ROPE_BYTES_MIN: Final = 4096


class Rope:
    """Bytes in pieces, which may be shared."""

    __slots__ = ("parts", "size")

    def __init__(self, parts: list[Part], size: int) -> None:
        self.parts, self.size = parts, size

    def __len__(self) -> int:
        return self.size


Part: TypeAlias = bytes | bytearray | memoryview | Rope


def flatten(part: Part) -> bytes:
    pieces, pending = [], [part]
    while pending:
        piece = pending.pop()
        if isinstance(piece, Rope):
            pending += reversed(piece.parts)
        else:
            pieces.append(piece)
    return b"".join(pieces)


def join(head: bytes, body: Any, tail: Any = b"") -> Part:
    size = len(head) + len(body) + len(tail)
    return head + body + tail if size < ROPE_BYTES_MIN else Rope([head, body, tail], size)
