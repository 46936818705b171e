"""Tells which encoded keys a dict would take as one, without the user's classes.

`1`, `1.0`, `True` and an `IntEnum` of 1 have different bytes, yet a patch must not add one beside
another: the dict would load with only the last of them.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Final

from msgspec import msgpack

from anabranch.model.values import scalars, wire

_NAN: Final = object()


@dataclass(frozen=True)
class Opaque:
    """A key that only its own code can compare, such as a pickled one."""

    raw: bytes


def identity(key: bytes) -> Hashable:
    try:
        value: Hashable = _unpack(key)
        hash(value)
    except TypeError:
        return Opaque(key)
    return value if value == value else _NAN


def _stand_in(tag: int, body: memoryview) -> Any:
    content = _unpack(body)
    if tag == wire.TUPLE:
        return tuple(content)
    if tag == wire.FROZENSET:
        return frozenset(content)
    if tag == wire.NUMPY_SCALAR:
        return content[1]
    if tag in scalars.BUILDERS:
        return scalars.BUILDERS[tag](content)
    if tag != wire.INSTANCE or content[0] == wire.PICKLE:
        raise TypeError("it has no stand-in")
    form, name, parts, rest = content
    if form == wire.NAMED_TUPLE:
        return tuple(parts)
    if form == wire.ENUM:
        return (type, name, repr(parts)) if rest is None else rest
    return type, name, *parts.items()


_unpack: Final = msgpack.Decoder(ext_hook=_stand_in).decode
