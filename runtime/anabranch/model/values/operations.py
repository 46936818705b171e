"""What the coordinator does to stored values, with `None` for an absent key.

Nothing here unpickles or looks up a class, so no user code can run.
"""

from __future__ import annotations

from decimal import (
    ROUND_HALF_EVEN,
    Context,
    Decimal,
    DivisionByZero,
    InvalidOperation,
    Overflow,
    localcontext,
)
from typing import Any, Final

from msgspec import Raw, ValidationError, msgpack

from anabranch.model.errors import LimitError, TravelError
from anabranch.model.limits import VALUE_BYTES_MAX
from anabranch.model.values import large, wire
from anabranch.model.values.codec import decode, encode
from anabranch.model.values.dict_keys import Opaque, identity
from anabranch.model.values.large import Blobs

ADD: Final = 0
APPEND: Final = 1
PATCH: Final = 2

_ZERO: Final = encode(0)
_EMPTY_LIST: Final = encode([])
_EMPTY_DICT: Final = encode({})
_NIL: Final = encode(None)
_PLAIN_NUMBER_STARTS: Final = wire.INT_STARTS | {wire.FLOAT_START}
_SEQUENCE_TAGS: Final = (wire.TUPLE, wire.SET, wire.FROZENSET, wire.OBJECT_ARRAY)

# Python's defaults, fixed here so that every process gets the same sum.
_SUMS: Final = Context(
    prec=28,
    rounding=ROUND_HALF_EVEN,
    Emin=-999999,
    Emax=999999,
    clamp=0,
    traps=[InvalidOperation, DivisionByZero, Overflow],
)
_COMPARISONS: Final = Context(traps=[])  # With no traps, a NaN compares as false.

_unpack_plain: Final = msgpack.Decoder().decode
_split_named: Final = msgpack.Decoder(dict[str, Raw]).decode


class Inapplicable(Exception):
    """The operation does not fit the value. Nothing was changed."""


def apply(kind: int, stored: bytes | None, operand: bytes, blobs: Blobs) -> bytes:
    """The stored value after the operation, whose operand is an encoding and not a stored form."""
    if kind == ADD:
        return _add(stored or _ZERO, operand)
    if kind == APPEND:
        return _append(stored or _EMPTY_LIST, operand, blobs)
    assert kind == PATCH, kind
    return _patch(stored or _EMPTY_DICT, operand, blobs)


def within(stored: bytes | None, limit: bytes, at_least: bool) -> bool | None:
    """Whether the value is at least, or else at most, the limit. None if either is no number."""
    value, bound = _number(stored or _ZERO), _number(limit)
    if value is None or bound is None:
        return None
    if type(value) is Decimal or type(bound) is Decimal:
        with localcontext(_COMPARISONS):
            return value >= bound if at_least else value <= bound
    return value >= bound if at_least else value <= bound


def alike(a: bytes | None, b: bytes | None, blobs: Blobs) -> bool:
    """Whether two values are equal, if dict order and models' `model_fields_set` are ignored."""
    if a == b:
        return True
    if a is None or b is None or large.kind_of(a) != large.kind_of(b):
        return False
    return _alike(large.unstow(a, blobs), large.unstow(b, blobs))


def clashes(base: bytes | None, live: bytes | None, fields: bytes, blobs: Blobs) -> bool:
    """Whether a field that the patch sets has changed since `base`, and not to its value."""
    if base == live or fields[0] not in wire.MAP_STARTS:
        return False
    before, now = _fields_of(base, blobs), _fields_of(live, blobs)
    return any(
        not _alike(before.get(key), now.get(key)) and not _alike(now.get(key), value)
        for key, value in _by_key(fields).items()
    )


def _number(stored: bytes) -> int | float | Decimal | None:
    """None if the value is no number. A NumPy scalar gives the built-in one of equal value."""
    number: int | float | Decimal | None = None
    if stored[0] in _PLAIN_NUMBER_STARTS:
        number = _unpack_plain(stored)
    elif (tag := wire.tag_of(stored)) in (wire.BIG_INT, wire.DECIMAL):
        number = decode(stored)
    elif tag == wire.NUMPY_SCALAR:
        number = _number(bytes(wire.split(wire.body_of(stored))[1]))
    return number


def _add(stored: bytes, operand: bytes) -> bytes:
    if stored[0] in _PLAIN_NUMBER_STARTS and operand[0] in _PLAIN_NUMBER_STARTS:
        return encode(_unpack_plain(stored) + _unpack_plain(operand))
    reason = "both must be numbers"
    if _number(stored) is not None and _number(operand) is not None:
        try:
            return encode(_sum(decode(stored), decode(operand)))
        except TravelError as error:
            reason = str(error)
        except TypeError:
            reason = "these kinds of number do not mix"
        except ArithmeticError:
            reason = "the sum does not fit the type"
    raise Inapplicable(f"cannot add {wire.kind_of(operand)} to {large.kind_of(stored)}: {reason}")


def _sum(left: Any, right: Any) -> Any:
    kinds = {type(left), type(right)}
    if Decimal in kinds:
        with localcontext(_SUMS):
            return left + right
    if kinds <= {int, float}:
        return left + right

    from anabranch.model.values import arrays

    return arrays.add(left, right)


def _append(stored: bytes, item: bytes, blobs: Blobs) -> bytes:
    if not large.is_list(stored):
        raise Inapplicable(f"cannot append to {large.kind_of(stored)}: the value must be a list")
    try:
        return large.append(stored, item, blobs)
    except LimitError as error:
        raise Inapplicable(f"cannot append: {error}") from None


def _patch(stored: bytes, fields: bytes, blobs: Blobs) -> bytes:
    if fields[0] not in wire.MAP_STARTS:
        raise Inapplicable(f"cannot patch with {wire.kind_of(fields)}: the fields must be a dict")
    raw = _EMPTY_LIST if large.is_list(stored) else large.unstow(stored, blobs)
    if raw[0] in wire.MAP_STARTS:
        patched = _patch_dict(raw, fields)
    elif _is_record(raw):
        patched = _patch_record(raw, fields)
    else:
        kind = large.kind_of(stored)
        raise Inapplicable(f"cannot patch {kind}: the value must be a dict, a dataclass or a model")
    if len(patched) > VALUE_BYTES_MAX:
        raise Inapplicable(f"cannot patch: the value would pass {VALUE_BYTES_MAX // 2**20} MB")
    return large.stow(patched, blobs)


def _patch_dict(raw: bytes, fields: bytes) -> bytes:
    try:
        return wire.pack(_split_named(raw) | _split_named(fields))
    except ValidationError:
        pass  # Some key is not a string.
    entries = wire.split_map(raw)
    places = {identity(key): place for place, (key, _) in enumerate(entries)}
    for key, value in wire.split_map(fields):
        which = identity(key)
        if isinstance(which, Opaque):
            raise Inapplicable(
                f"cannot patch a key of type {wire.kind_of(key)}, which only its own code can "
                "compare. Read the value and set it instead."
            )
        if which in places:
            entries[places[which]] = entries[places[which]][0], value
        else:
            entries.append((key, value))
    return wire.map_head(len(entries)) + b"".join([key + value for key, value in entries])


def _is_record(raw: bytes) -> bool:
    if wire.tag_of(raw) != wire.INSTANCE:
        return False
    return wire.split_instance(wire.body_of(raw))[0] in (wire.DATACLASS, wire.MODEL)


def _patch_record(raw: bytes, fields: bytes) -> bytes:
    form, name, content, rest = wire.split_instance(wire.body_of(raw))
    existing, given = _by_key(bytes(content)), _by_key(fields)
    for field in given:
        if field not in existing:
            raise Inapplicable(
                f"cannot patch {wire.short_name(name)}: the stored value has no field "
                f"{field!r:.80}. Read the value and set it instead."
            )
    if form == wire.MODEL and bytes(rest) != _NIL:
        others, private, unset = wire.split(rest)
        still_unset = [field for field in _unpack_plain(unset) if field not in given]
        needed = still_unset or bytes(others) != _NIL or bytes(private) != _NIL
        rest = Raw(wire.pack([others, private, still_unset] if needed else None))
    body = wire.pack([form, name, existing | given, rest])
    return wire.extension_head(wire.INSTANCE, len(body)) + body


def _fields_of(stored: bytes | None, blobs: Blobs) -> dict[Any, Raw]:
    if stored is None or large.is_list(stored):
        return {}
    raw = large.unstow(stored, blobs)
    if _is_record(raw):
        raw = bytes(wire.split_instance(wire.body_of(raw))[2])
    return _by_key(raw) if raw[0] in wire.MAP_STARTS else {}


def _by_key(raw: bytes) -> dict[Any, Raw]:
    try:
        return _split_named(raw)
    except ValidationError:
        return {identity(key): Raw(value) for key, value in wire.split_map(raw)}


def _alike(first: bytes | Raw | None, second: bytes | Raw | None) -> bool:
    if first is None or second is None:
        return first is second
    a, b = bytes(first), bytes(second)
    if a == b:
        return True
    if a[0] in wire.MAP_STARTS and b[0] in wire.MAP_STARTS:
        if wire.open_container(a)[0] != wire.open_container(b)[0]:
            return False
        pairs = zip(sorted(wire.split_map(a)), sorted(wire.split_map(b)), strict=True)
        return all(x[0] == y[0] and _alike(x[1], y[1]) for x, y in pairs)
    if wire.tag_of(a) != wire.tag_of(b):
        return False
    ours, theirs = _members(a), _members(b)
    return (
        ours is not None
        and theirs is not None
        and len(ours) == len(theirs)
        and all(map(_alike, ours, theirs))
    )


def _members(raw: bytes) -> list[bytes] | None:
    """The parts to compare one by one, if a dict could be among them."""
    tag = wire.tag_of(raw)
    if raw[0] in wire.ARRAY_STARTS:
        return list(map(bytes, wire.split(raw)))
    if tag not in _SEQUENCE_TAGS and tag != wire.INSTANCE:
        return None
    members = list(map(bytes, wire.split(wire.body_of(raw))))
    if tag == wire.INSTANCE and members[0] == wire.pack(wire.MODEL):
        rest = members.pop()
        members += [_NIL, _NIL] if rest == _NIL else map(bytes, wire.split(rest)[:2])
    return members
