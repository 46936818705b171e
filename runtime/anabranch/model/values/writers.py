"""Walks a value and writes its canonical bytes, with one writer for each exact type.

A writer takes the value, how many containers lie above it, how many bytes are left under the limit,
and what has been written so far. It returns a `Part`. Large parts are linked and not copied, and
an object met twice is written once, so a value past the limit is refused before it is built.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import chain
from operator import length_hint, ne
from typing import Any, Final, TypeAlias

from anabranch.model.errors import LimitError, UsageError
from anabranch.model.limits import VALUE_BYTES_MAX, VALUE_DEPTH_MAX
from anabranch.model.shipping import classes, travel
from anabranch.model.shipping.passports import plain_name
from anabranch.model.values import instances, scalars, shortcut, wire
from anabranch.model.values.refusals import (
    HERE,
    CannotTravel,
    Cyclic,
    Stop,
    TooDeep,
    TooLarge,
    explain,
    step_into,
)
from anabranch.model.values.rope import ROPE_BYTES_MIN, Part, Rope, flatten, join
from anabranch.model.values.wire import UNPACKABLE, pack

NAN: Final = b"\xcb\x7f\xf8\0\0\0\0\0\0"

_CACHED_TYPES_MAX: Final = 4096
_SHORTCUT_DEPTH_MAX: Final = VALUE_DEPTH_MAX - shortcut.LEVELS
_UNDER_WAY: Final = (None, 0, None)
_NIL: Final = pack(None)
_PLAIN: Final = frozenset({type(None), bool, int, float, str, bytes})
_FEW: Final = 4  # So few items cannot repeat a long string often enough to matter.


# By id: the part (None while it is being written), its depth, and the object, to pin the id.
Seen: TypeAlias = dict[int, tuple[Part | None, int, object]]
Writer: TypeAlias = Callable[[Any, int, int, Seen], Part]


def write(value: object, what: str, depth: int) -> bytes:
    try:
        try:
            part = _WRITERS[type(value)](value, depth, VALUE_BYTES_MAX, {})
        except Cyclic:
            part = _pickle(value, depth, VALUE_BYTES_MAX, {})
        if len(part) > VALUE_BYTES_MAX:
            raise TooLarge
    except Stop as stop:
        failure = stop
    except RecursionError:
        raise LimitError(f"{what} is nested too deeply for the stack that is left here") from None
    else:
        return part if type(part) is bytes else flatten(part)
    raise explain(failure, what)


def _extension(tag: int, body: Part) -> Part:
    return join(wire.extension_head(tag, len(body)), body)


def _is_plain(items: Collection[Any], room: int) -> bool:
    """Whether `pack` alone writes these items canonically, if it takes them at all."""
    kinds = set(map(type, items))
    if not kinds <= _PLAIN or (float in kinds and any(map(ne, items, items))):
        return False
    sized = len(items) > _FEW and (str in kinds or bytes in kinds)
    if sized and sum(map(len if len(kinds) == 1 else length_hint, items)) > room:
        raise TooLarge
    return True


def _one(item: object, depth: int, room: int, seen: Seen) -> Part:
    key = id(item)
    if key in seen:
        part, fits_at, _ = seen[key]
        if part is None:
            raise Cyclic
        if depth <= fits_at:
            return part
    part = (
        shortcut.attempt(item)
        if type(item) in shortcut.KINDS and depth <= _SHORTCUT_DEPTH_MAX
        else None
    )
    if part is None:
        seen[key] = _UNDER_WAY
        part = _WRITERS[type(item)](item, depth, room, seen)
    seen[key] = part, depth, item
    return part


def _each(head: bytes, items: Iterable[Any], owner: Any, depth: int, room: int, seen: Seen) -> Part:
    """`head`, then each of the items that `owner` holds."""
    parts: list[Part] = []
    run = bytearray(head)
    size = len(head)
    index = 0
    try:
        for index, item in enumerate(items):  # noqa: B007
            kind = type(item)
            part: Any = (_WRITERS[kind] if kind in _PLAIN else _one)(item, depth, room - size, seen)
            length = len(part)
            size += length
            if size > room:
                raise TooLarge
            if length < ROPE_BYTES_MIN:
                run += part
            else:
                parts += run, part
                run = bytearray()
    except Stop as stop:
        stop.steps.append(step_into(owner, index))
        raise
    return Rope([*parts, run], size) if parts else run


def _constant(value: bool | None, depth: int, room: int, seen: Seen) -> Part:
    return pack(value)


def _int(value: int, depth: int, room: int, seen: Seen) -> Part:
    try:
        return pack(value)
    except OverflowError:
        return _extension(wire.BIG_INT, pack(scalars.int_body(value)))


def _float(value: float, depth: int, room: int, seen: Seen) -> Part:
    return pack(value) if value == value else NAN


def _str(value: str, depth: int, room: int, seen: Seen) -> Part:
    if len(value) > room:
        raise TooLarge
    try:
        return pack(value)
    except UnicodeEncodeError:
        return _extension(wire.SURROGATES, pack(scalars.text_body(value)))


def _bytes(value: bytes | bytearray | memoryview, depth: int, room: int, seen: Seen) -> Part:
    if len(value) > room:
        raise TooLarge
    return join(wire.bytes_head(len(value)), value)


def _bytearray(value: bytearray, depth: int, room: int, seen: Seen) -> Part:
    return _extension(wire.BYTEARRAY, _bytes(value, depth, room, seen))


def _list(value: Collection[Any], depth: int, room: int, seen: Seen) -> Part:
    if depth >= VALUE_DEPTH_MAX:
        raise TooDeep
    if _is_plain(value, room):
        try:
            return pack(value)
        except UNPACKABLE:
            pass
    return _each(wire.array_head(len(value)), value, value, depth + 1, room, seen)


def _tuple(value: tuple[Any, ...], depth: int, room: int, seen: Seen) -> Part:
    return _extension(wire.TUPLE, _list(value, depth, room, seen))


def _dict(value: dict[Any, Any], depth: int, room: int, seen: Seen) -> Part:
    if depth >= VALUE_DEPTH_MAX:
        raise TooDeep
    if _is_plain(value.values(), room) and _is_plain(value, room):
        try:
            return pack(value)
        except UNPACKABLE:
            pass
    entries = chain.from_iterable(value.items())
    return _each(wire.map_head(len(value)), entries, value, depth + 1, room, seen)


def _set(tag: int, value: Collection[Any], depth: int, room: int, seen: Seen) -> Part:
    items = flatten(_list(list(value), depth, room, seen))
    in_order = sorted(map(bytes, wire.split(items)))
    body = bytearray(wire.array_head(len(in_order)))
    for item in in_order:
        body += item
    return _extension(tag, body)


def _scalar(
    tag: int, body_of: Callable[[Any], Any], value: object, depth: int, room: int, seen: Seen
) -> Part:
    body = body_of(value)
    if body is None:
        return _pickle(value, depth, room, seen)
    # The body's own few levels do not count towards the depth.
    return _extension(tag, _WRITERS[type(body)](body, 0, room, seen))


def _array(value: Any, depth: int, room: int, seen: Seen) -> Part:
    from anabranch.model.values import arrays

    if value.dtype == object:
        if value.size > room:
            raise TooLarge
        items = _list(value.ravel().tolist(), depth, room, seen)
        return _extension(wire.OBJECT_ARRAY, join(wire.array_head(2) + pack(value.shape), items))
    if value.nbytes > room:
        raise TooLarge
    layout = arrays.layout_of(value.dtype)
    if layout is None:
        return _pickle(value, depth, room, seen)
    head = wire.array_head(3) + pack(layout) + pack(value.shape)
    return _extension(wire.ARRAY, join(head, _bytes(arrays.bytes_of(value), depth, room, seen)))


def _instance(form: int, value: object, depth: int, room: int, seen: Seen) -> Part:
    parts = instances.PARTS[form](value)
    if parts is None:
        return _pickle(value, depth, room, seen)
    content, rest = parts
    try:
        head = _instance_head(form, classes.name_of(type(value)))
    except UsageError as error:
        raise CannotTravel from error
    if form == wire.ENUM:
        body = _each(head, parts, None, depth, room, seen)
    else:
        written = (_list if form == wire.NAMED_TUPLE else _one)(content, depth, room, seen)
        room -= len(written)
        if rest is None:
            body = join(head, written, _NIL)
        elif form == wire.MODEL:
            body = join(head, written, _each(wire.array_head(3), rest, None, depth, room, seen))
        else:
            body = join(head, written, _dict(rest, depth, room, seen))
    return _extension(wire.INSTANCE, body)


def _instance_head(form: int, name: str) -> bytes:
    return wire.INSTANCE_HEAD + pack(form) + pack(name)


def _pickle(value: object, depth: int, room: int, seen: Seen) -> Part:
    try:
        pickled = travel.dumps(value, HERE)
    except UsageError as error:
        raise CannotTravel from error
    head = _instance_head(wire.PICKLE, plain_name(type(value)))
    return _extension(wire.INSTANCE, join(head, _bytes(pickled, depth, room, seen), _NIL))


class _Writers(dict[type, Writer]):
    def __missing__(self, kind: type) -> Writer:
        writer = _choose_writer(kind)
        if len(self) < _CACHED_TYPES_MAX:  # A program may make classes without end.
            self[kind] = writer
            if instances.form_of(kind) == wire.NAMED_TUPLE and not kind.__dictoffset__:
                shortcut.KINDS.add(kind)
        return writer


def _choose_writer(kind: type) -> Writer:
    if kind in scalars.BODIES:
        return partial(_scalar, *scalars.BODIES[kind])
    numpy = sys.modules.get("numpy")
    if kind is getattr(numpy, "ndarray", None):
        return _array
    if issubclass(kind, getattr(numpy, "generic", ())):
        from anabranch.model.values import arrays

        return partial(_scalar, wire.NUMPY_SCALAR, arrays.scalar_body)
    form = instances.form_of(kind)
    return _pickle if form == wire.PICKLE else partial(_instance, form)


_WRITERS: Final = _Writers(
    {
        type(None): _constant,
        bool: _constant,
        int: _int,
        float: _float,
        str: _str,
        bytes: _bytes,
        bytearray: _bytearray,
        list: _list,
        tuple: _tuple,
        dict: _dict,
        instances.Attributes: _dict,
        set: partial(_set, wire.SET),
        frozenset: partial(_set, wire.FROZENSET),
    }
)
