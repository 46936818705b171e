"""Encodes small, ordinary containers, such as a task's arguments, at a third of the usual cost.

Invariant: it gives the bytes that `writers` would, or declines. What it takes is too small to pass
a limit or to hold a cycle, so it keeps none of their books.
"""

from __future__ import annotations

from typing import Any, Final

from msgspec.msgpack import Ext

from anabranch.model.errors import UsageError
from anabranch.model.shipping.classes import name_of
from anabranch.model.values.instances import Attributes
from anabranch.model.values.wire import INSTANCE, NAMED_TUPLE, TUPLE, UNPACKABLE, pack

LEVELS: Final = 4
_ITEMS_MAX: Final = 12
_CHARACTERS_MAX: Final = 2048
_ATOMS: Final = frozenset({type(None), bool, int})

# The containers that it takes. `writers` adds each named tuple class that has no `__dict__`.
KINDS: Final[set[type]] = {tuple, list, dict, Attributes}


def attempt(container: Any) -> bytes | None:
    """The encoding of a value whose type is in `KINDS`, or None."""
    try:
        packable = _packable(container, LEVELS - 1)
        return None if packable is None else pack(packable)
    except (*UNPACKABLE, UsageError):
        return None


def _packable(container: Any, levels: int) -> Any:
    if len(container) > _ITEMS_MAX:
        return None
    outer = type(container)
    is_dict = outer is dict or outer is Attributes
    items = []
    for item in container.values() if is_dict else container:
        kind = type(item)
        if kind is str or kind is bytes:
            if len(item) > _CHARACTERS_MAX:
                return None
        elif kind in _ATOMS:
            pass
        elif kind in KINDS and levels:
            item = _packable(item, levels - 1)
            if item is None:
                return None
        elif kind is not float or item != item:
            return None
        items.append(item)
    if outer is tuple:
        return Ext(TUPLE, pack(items))
    if is_dict:
        entries: dict[str, Any] = {}
        for key in container:
            if type(key) is not str or len(key) > _CHARACTERS_MAX:
                return None
            entries[key] = items[len(entries)]
        return entries
    return (
        items if outer is list else Ext(INSTANCE, pack((NAMED_TUPLE, name_of(outer), items, None)))
    )
