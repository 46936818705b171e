"""Values to bytes and back.

Invariant: the bytes are canonical, so the coordinator can compare values without loading them.
`1`, `1.0` and `True` differ, every NaN is equal, dict order counts and set order does not.
Not promised: that equal objects which have to be pickled give equal bytes; see `baseline`.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Final
from uuid import UUID

from msgspec import msgpack

from anabranch.model.errors import TravelError
from anabranch.model.shipping import classes, travel
from anabranch.model.values import instances, scalars, shortcut, wire
from anabranch.model.values.wire import INSTANCE, PICKLE, TUPLE, UNPACKABLE, pack
from anabranch.model.values.writers import NAN, write

IMMUTABLE: Final[frozenset[type]] = frozenset(
    {
        type(None),
        bool,
        int,
        float,
        complex,
        str,
        bytes,
        Decimal,
        date,
        datetime,
        time,
        timedelta,
        UUID,
    }
)

_SHORT_TEXT_MAX: Final = 2**16
_INSTANCE_MARK: Final = bytes([INSTANCE]) + wire.INSTANCE_HEAD


def encode(value: Any, what: str = "the value") -> bytes:
    """Raises `TravelError` or `LimitError`, with a message that starts from `what`."""
    kind = type(value)
    if (
        kind is int
        or value is None
        or kind is bool
        or (kind is str and len(value) < _SHORT_TEXT_MAX)
    ):
        try:
            return pack(value)
        except UNPACKABLE:
            pass
    elif kind is float:
        return pack(value) if value == value else NAN
    elif kind in shortcut.KINDS and (raw := shortcut.attempt(value)):
        return raw
    return write(value, what, 0)


def encode_item(item: object, what: str) -> bytes:
    """As `encode`, for the operand of an append: the list around it counts towards the depth."""
    return write(item, what, 1)


def decode(raw: bytes) -> Any:
    """A fresh, writable copy. Raises `TravelError` if it cannot be loaded in this process."""
    try:
        return _unpack(raw)
    except TravelError:
        raise
    except wire.MALFORMED as error:
        raise wire.damaged(error) from error


def baseline(value: object, raw: bytes) -> bytes:
    """What `encode(value)` gives for as long as `value`, just decoded from `raw`, is untouched.

    That is `raw`, unless it holds a pickle or an instance of a class that may since have changed.
    """
    if wire.tag_of(raw) == wire.ARRAY or _INSTANCE_MARK not in raw:
        return raw
    again = encode(value)
    return raw if again == raw else again


def _extension(tag: int, body: memoryview) -> Any:
    if tag == TUPLE:
        return tuple(_unpack(body))
    if tag == INSTANCE:
        form, name, content, rest = _unpack(body)
        if form == PICKLE:
            return travel.loads(content)
        return instances.BUILDERS[form](classes.find(name), content, rest)
    if tag in _BUILDERS:
        return _BUILDERS[tag](_unpack(body))

    from anabranch.model.values import arrays

    if tag == wire.ARRAY:
        return arrays.build_array(*wire.split_array(body))
    if tag == wire.OBJECT_ARRAY:
        return arrays.build_object_array(*_unpack(body))
    if tag == wire.NUMPY_SCALAR:
        return arrays.build_scalar(*_unpack(body))
    raise ValueError(f"unknown extension {tag}")


_BUILDERS: Final[dict[int, Callable[[Any], Any]]] = scalars.BUILDERS | {
    wire.SET: set,
    wire.FROZENSET: frozenset,
}
_unpack: Final = msgpack.Decoder(ext_hook=_extension).decode
