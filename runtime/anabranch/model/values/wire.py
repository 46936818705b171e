"""The layout of an encoded value, for code that works on the bytes without loading classes.

A value is one MessagePack object. What MessagePack lacks is an extension whose body is again one
MessagePack object, as listed here. Changing any of this changes the log's format.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable
from typing import Any, Final, TypeVar

from msgspec import MsgspecError, Raw, msgpack

from anabranch.model.errors import TravelError

T = TypeVar("T")

TUPLE: Final = 0  # [item, ...]
SET: Final = 1  # [item, ...], in the order of their bytes
FROZENSET: Final = 2  # As SET.
BIG_INT: Final = 3  # Two's complement, big-endian.
SURROGATES: Final = 4  # UTF-8 with lone surrogates let through.
BYTEARRAY: Final = 5  # bytes
COMPLEX: Final = 6  # [real, imaginary]
DECIMAL: Final = 7  # text
DATETIME: Final = 8  # [ISO text without an offset, fold, zone or None]
DATE: Final = 9  # ISO text
TIME: Final = 10  # As DATETIME.
TIMEDELTA: Final = 11  # [days, seconds, microseconds]
TIMEZONE: Final = 12  # [offset] or [offset, name]
ZONEINFO: Final = 13  # key
UUID: Final = 14  # 16 bytes
ARRAY: Final = 15  # [dtype, shape, bytes in C order]
OBJECT_ARRAY: Final = 16  # [shape, [item, ...]]
NUMPY_SCALAR: Final = 17  # [type name, a plain value or an array of no dimensions]
INSTANCE: Final = 18  # [form, class name, content, rest]

# The forms of an INSTANCE, each with its content and its rest.
NAMED_TUPLE: Final = 0  # [item, ...]; None
ENUM: Final = 1  # its name, or else [value]; the value if the member equals it, or None
DATACLASS: Final = 2  # {field: value}; {other attribute: value} or None
MODEL: Final = 3  # {field or extra: value}; [other attributes, private attributes, unset fields]
PICKLE: Final = 4  # bytes; None. The class name is only for people to read.

INSTANCE_HEAD: Final = b"\x94"  # An array of four.

ARRAY_STARTS: Final = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
MAP_STARTS: Final = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
TEXT_STARTS: Final = frozenset([*range(0xA0, 0xC0), 0xD9, 0xDA, 0xDB])
INT_STARTS: Final = frozenset([*range(0x80), *range(0xCC, 0xD4), *range(0xE0, 0x100)])
FLOAT_START: Final = 0xCB

# What `pack` raises for an integer past 64 bits, and for a lone surrogate.
UNPACKABLE: Final = (OverflowError, UnicodeEncodeError)

# What reading bytes that we did not write can raise.
MALFORMED: Final = (
    MsgspecError,
    ValueError,
    SyntaxError,
    TypeError,
    LookupError,
    ArithmeticError,
    AttributeError,
    RecursionError,
    struct.error,
    zlib.error,
)

_FIXED_EXTENSIONS: Final = {1: 0xD4, 2: 0xD5, 4: 0xD6, 8: 0xD7, 16: 0xD8}
_TAG_OFFSETS: Final = dict.fromkeys(_FIXED_EXTENSIONS.values(), 1) | {0xC7: 2, 0xC8: 3, 0xC9: 5}
_KINDS_BY_START: Final = (
    dict.fromkeys(ARRAY_STARTS, "list")
    | dict.fromkeys(MAP_STARTS, "dict")
    | dict.fromkeys(TEXT_STARTS, "str")
    | dict.fromkeys(INT_STARTS, "int")
    | dict.fromkeys([0xC2, 0xC3], "bool")
    | dict.fromkeys([0xC4, 0xC5, 0xC6], "bytes")
    | {0xC0: "None", FLOAT_START: "float"}
)
_KINDS_BY_TAG: Final = {
    TUPLE: "tuple",
    SET: "set",
    FROZENSET: "frozenset",
    BIG_INT: "int",
    SURROGATES: "str",
    BYTEARRAY: "bytearray",
    COMPLEX: "complex",
    DECIMAL: "Decimal",
    DATETIME: "datetime",
    DATE: "date",
    TIME: "time",
    TIMEDELTA: "timedelta",
    TIMEZONE: "timezone",
    ZONEINFO: "ZoneInfo",
    UUID: "UUID",
    ARRAY: "ndarray",
    OBJECT_ARRAY: "ndarray",
}

pack: Final = msgpack.Encoder().encode
split: Final = msgpack.Decoder(list[Raw]).decode
split_instance: Final = msgpack.Decoder(tuple[int, str, Raw, Raw]).decode
split_array: Final = msgpack.Decoder(tuple[Any, list[int], memoryview]).decode


def damaged(error: BaseException) -> TravelError:
    return TravelError(
        f"these bytes are not a value that this version can read ({type(error).__name__}: {error})"
        ". If they came from a log, check it with `anabranch verify`."
    )


def guarded(read: Callable[..., T], *arguments: Any) -> T:
    """Calls `read`, reporting malformed bytes as one kind of error."""
    try:
        return read(*arguments)
    except TravelError:
        raise
    except MALFORMED as error:
        raise damaged(error) from error


def array_head(count: int) -> bytes:
    if count < 16:
        return (0x90 + count).to_bytes()
    return struct.pack(">BH", 0xDC, count) if count < 2**16 else struct.pack(">BI", 0xDD, count)


def map_head(count: int) -> bytes:
    if count < 16:
        return (0x80 + count).to_bytes()
    return struct.pack(">BH", 0xDE, count) if count < 2**16 else struct.pack(">BI", 0xDF, count)


def bytes_head(size: int) -> bytes:
    if size < 2**8:
        return bytes((0xC4, size))
    return struct.pack(">BH", 0xC5, size) if size < 2**16 else struct.pack(">BI", 0xC6, size)


def extension_head(tag: int, size: int) -> bytes:
    if size in _FIXED_EXTENSIONS:
        return bytes((_FIXED_EXTENSIONS[size], tag))
    if size < 2**8:
        return bytes((0xC7, size, tag))
    return (
        struct.pack(">BHB", 0xC8, size, tag)
        if size < 2**16
        else struct.pack(">BIB", 0xC9, size, tag)
    )


def open_container(raw: bytes) -> tuple[int, memoryview]:
    """How many items or entries an array or a map has, and their bytes."""
    start = raw[0]
    if start < 0xA0:
        return start & 0x0F, memoryview(raw)[1:]
    end = 5 if start & 1 else 3
    return int.from_bytes(raw[1:end]), memoryview(raw)[end:]


def tag_of(raw: bytes) -> int | None:
    """The tag, if `raw` is an extension."""
    offset = _TAG_OFFSETS.get(raw[0])
    return None if offset is None else raw[offset]


def body_of(extension: bytes) -> memoryview:
    return memoryview(extension)[_TAG_OFFSETS[extension[0]] + 1 :]


def split_map(raw: bytes) -> list[tuple[bytes, bytes]]:
    """A map's keys and values, each still encoded."""
    count, entries = open_container(raw)
    parts = map(bytes, split(array_head(2 * count) + entries))
    return list(zip(parts, parts, strict=True))


def kind_of(raw: bytes) -> str:
    """The name of the value's type, for messages."""
    tag = tag_of(raw)
    if tag == INSTANCE:
        return short_name(split_instance(body_of(raw))[1])
    if tag == NUMPY_SCALAR:
        return f"numpy.{msgpack.decode(split(body_of(raw))[0])}"
    return _KINDS_BY_START[raw[0]] if tag is None else _KINDS_BY_TAG[tag]


def short_name(class_name: str) -> str:
    """A class's name without its module, or the definition that may follow it."""
    return class_name.partition("#")[0].split(":", 1)[-1]
