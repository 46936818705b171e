"""Stored values as JSON-ready data, without unpickling, NumPy or the user's classes."""

from __future__ import annotations

import json
import math
from datetime import timedelta, timezone
from typing import Any, Final

from msgspec import msgpack

from anabranch.model.values import large, scalars, wire
from anabranch.model.values.large import Blobs

_SHOWN_BYTES_MAX: Final = 48
# Python refuses to print an integer of more than 4,300 digits.
_SHOWN_INT_BITS_MAX: Final = 14_000
_DTYPE_KINDS: Final = {"i": "int", "u": "uint", "f": "float", "c": "complex"}


def describe(stored: bytes, blobs: Blobs | None) -> Any:
    """Without `blobs`, a large value is a placeholder. Raises `TravelError` for damaged bytes."""
    return wire.guarded(_describe_stored, stored, blobs)


def _describe_stored(stored: bytes, blobs: Blobs | None) -> Any:
    if large.digest_of(stored) is None:
        return _describe(stored)
    kind = large.kind_of(stored)
    if blobs is not None:
        return _describe(large.unstow(stored, blobs))
    size, count = large.extent_of(stored)
    return f"<list of {count:,} items, {size:,} bytes>" if count else f"<{kind}, {size:,} bytes>"


def _describe(raw: bytes) -> Any:
    if raw[0] in wire.ARRAY_STARTS:
        return [_describe(bytes(item)) for item in wire.split(raw)]
    if raw[0] in wire.MAP_STARTS:
        return _dict(wire.split_map(raw))
    tag = wire.tag_of(raw)
    return _plain(msgpack.decode(raw)) if tag is None else _extension(tag, wire.body_of(raw))


def _plain(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, int) and value.bit_length() > _SHOWN_INT_BITS_MAX:
        return f"<int of {value.bit_length():,} bits>"
    if isinstance(value, bytes | bytearray):
        return repr(bytes(value)) if len(value) <= _SHOWN_BYTES_MAX else f"<{len(value):,} bytes>"
    return value if value is None or isinstance(value, int | float | str) else str(value)


def _dict(entries: list[tuple[bytes, bytes]]) -> dict[str, Any]:
    texts = {_describe(key) for key, _ in entries if key[0] in wire.TEXT_STARTS}
    described: dict[str, Any] = {}
    for key, value in entries:
        name = _describe(key)
        if key[0] not in wire.TEXT_STARTS:
            name = name if isinstance(name, str) else json.dumps(name, ensure_ascii=False)
            if name in texts or name in described:  # 1 and "1" are two keys, and must stay two.
                name = f"{name} <{wire.kind_of(key)}, entry {len(described) + 1}>"
        described[name] = _describe(value)
    return described


def _extension(tag: int, body: memoryview) -> Any:
    if tag in (wire.TUPLE, wire.SET, wire.FROZENSET):
        return _describe(bytes(body))
    if tag == wire.INSTANCE:
        return _instance(body)
    if tag == wire.ARRAY:
        layout, shape, _ = wire.split_array(body)
        return f"<array of {_dtype_name(layout)}, shape {tuple(shape)}>"
    if tag == wire.OBJECT_ARRAY:
        return f"<array of object, shape {tuple(msgpack.decode(wire.split(body)[0]))}>"
    if tag == wire.NUMPY_SCALAR:
        name, content = map(bytes, wire.split(body))
        opaque = wire.tag_of(content) == wire.ARRAY
        return f"<numpy.{_describe(name)}>" if opaque else _describe(content)
    if tag in (wire.DATETIME, wire.TIME):
        text, _, zone = map(bytes, wire.split(body))
        return f"{_describe(text)}{_zone_suffix(zone)}"
    if tag == wire.TIMEZONE:
        return str(timezone(_offset(body)))
    if tag == wire.ZONEINFO:  # Its name needs no time zone database.
        return _describe(bytes(body))
    return _plain(scalars.BUILDERS[tag](msgpack.decode(body)))


def _instance(body: memoryview) -> Any:
    form, class_name, content, _ = wire.split_instance(body)
    name = wire.short_name(class_name)
    if form == wire.PICKLE:
        return f"<pickled {name}>"
    described = _describe(bytes(content))
    if form == wire.ENUM:
        return f"{name}.{described}" if isinstance(described, str) else f"{name}({described[0]!r})"
    return described


def _dtype_name(layout: Any) -> str:
    if not isinstance(layout, str):
        return "records"
    if layout[1] in _DTYPE_KINDS:
        return f"{_DTYPE_KINDS[layout[1]]}{int(layout[2:]) * 8}"
    return "bool" if layout[1] == "b" else layout[1:]


def _offset(timezone_body: memoryview) -> timedelta:
    return timedelta(*msgpack.decode(wire.body_of(bytes(wire.split(timezone_body)[0]))))


def _zone_suffix(zone: bytes) -> str:
    if wire.tag_of(zone) == wire.TIMEZONE:
        return str(timezone(_offset(wire.body_of(zone)))).removeprefix("UTC") or "+00:00"
    name = _describe(zone)
    return "" if name is None else f"[{name}]"
