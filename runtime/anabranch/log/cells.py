"""A key's value and its stamp in one `bytes`, as the checkpoint and the coordinator keep them.

As objects in a dict of their own, the stamps would take more memory than the rest of the state.
"""

from __future__ import annotations

from typing import Final, TypeAlias

from msgspec import msgpack

from anabranch.model.records import Packed, Stamp

Cell: TypeAlias = bytes


class _Value(Packed):
    """The start of a cell. Decoding skips the rest."""

    value: bytes


pack: Final = msgpack.Encoder().encode  # Takes `(value, stamp)`.
unpack: Final = msgpack.Decoder(tuple[bytes, Stamp | None]).decode
peek: Final = msgpack.Decoder(_Value).decode
