"""Digests of the arguments under an id, which outlast an edit to the code between two runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from functools import lru_cache
from types import FunctionType
from typing import Any, Final

from anabranch.model.identity.kinds import unwrap
from anabranch.model.identity.walk import Walk
from anabranch.model.shipping.origins import lookup
from anabranch.model.shipping.passports import plain_name, registry
from anabranch.model.values import instances, wire

_CONTAINERS: Final = (list, dict, set, frozenset, tuple)
_MAY_BE_BLANK: Final = (type(None), bool, int, float, str, bytes, *_CONTAINERS)


class NamingWalk(Walk):
    """A top-level definition counts by its name, and a field at a blank default not at all.

    Other defaults count, since one such as today's date tells one run's items from the next's.
    """

    __slots__ = ()

    def _contents(self, value: Any, cls: Any, strict: bool) -> object:
        if type(fn := unwrap(value)) is FunctionType:
            if "<" not in fn.__qualname__ and not fn.__closure__:
                defaults = self.token((fn.__defaults__, fn.__kwdefaults__), strict=False)
                return "function", fn.__module__, fn.__qualname__, defaults
        elif issubclass(cls, type):
            name = plain_name(value)
            if lookup(*name.split(":", 1)) is value or registry.current(name) is value:
                return "class", name
        elif (record := _record_of(cls)) and (parts := instances.PARTS[record[0]](value)):
            chosen = _chosen(value, *record, *parts)
            return "record", self._label(cls), self._tokens([*chosen], strict)
        return super()._contents(value, cls, strict)


def _chosen(
    value: Any, form: int, blanks: dict[str, object], content: Any, rest: Any
) -> Iterator[object]:
    fields = value._asdict() if form == wire.NAMED_TUPLE else content
    for name, field in sorted(fields.items()):
        # By `repr`, since 0, False and -0.0 are all equal.
        if not (name in blanks and _is_blank(field) and repr(field) == repr(blanks[name])):
            yield from (name, field)
    yield from filter(None, rest[:2] if rest and form == wire.MODEL else [rest])


def _is_blank(value: object) -> bool:
    return type(value) in _MAY_BE_BLANK and not value


@lru_cache(maxsize=1024)
def _record_of(cls: Any) -> tuple[int, dict[str, object]] | None:
    """Its form, and those of its defaults that are blank."""
    form = instances.form_of(cls)
    if form == wire.NAMED_TUPLE:
        defaults = cls._field_defaults
    elif form == wire.DATACLASS:
        defaults = {field.name: _default(field) for field in dataclasses.fields(cls)}
    elif form == wire.MODEL:
        defaults = {name: _default(field) for name, field in cls.model_fields.items()}
    else:
        return None
    return form, {name: default for name, default in defaults.items() if _is_blank(default)}


def _default(field: Any) -> object:
    return field.default_factory() if field.default_factory in _CONTAINERS else field.default
