"""Digests of the arguments under an id, which outlast an edit to the code between two runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from functools import lru_cache
from types import FunctionType
from typing import Any, Final

from anabranch.model.identity.walk import Walk
from anabranch.model.shipping.origins import EMPTY, lookup
from anabranch.model.shipping.travel import CachedFunction
from anabranch.model.values import instances, wire

_EMPTY_FACTORIES: Final = (list, dict, set, frozenset, tuple)


class NamingWalk(Walk):
    """What a module holds by name counts by that name, and a field at its default not at all."""

    __slots__ = ()

    def _contents(self, value: Any, cls: Any, strict: bool) -> object:
        if cls is FunctionType or cls is CachedFunction or issubclass(cls, type):
            name = value.__module__, getattr(value, "__qualname__", "")
            if lookup(*name) is value:
                return "named", *name
        elif (record := _record_of(cls)) and (parts := instances.PARTS[record[0]](value)):
            chosen = self._chosen(value, *record, *parts, strict)
            return "record", self._label(cls), self._tokens([*chosen], strict)
        return super()._contents(value, cls, strict)

    def _chosen(
        self, value: Any, form: int, defaults: dict[str, Any], content: Any, rest: Any, strict: bool
    ) -> Iterator[object]:
        fields = value._asdict() if form == wire.NAMED_TUPLE else content
        given = value.__pydantic_fields_set__ if form == wire.MODEL else ()
        for name in sorted(fields):
            field, default = fields[name], defaults.get(name, EMPTY)
            may_be_default = type(field) is type(default) and name not in given
            if not may_be_default or self._differs(field, default, strict):
                yield from (name, field)
        others = rest[:2] if rest and form == wire.MODEL else [rest]
        yield from filter(None, others)

    def _differs(self, field: object, default: object, strict: bool) -> bool:
        # By `repr`, since the tokens 0.0 and -0.0 are equal, and NaN is not equal to itself.
        return repr(self.token(field, strict)) != repr(self.token(default, strict))


@lru_cache(maxsize=1024)
def _record_of(cls: Any) -> tuple[int, dict[str, Any]] | None:
    """Its form and its defaults. A factory that may give another value each time is no default."""
    form = instances.form_of(cls)
    if form == wire.NAMED_TUPLE:
        return form, cls._field_defaults
    if form == wire.DATACLASS:
        fields = {field.name: field for field in dataclasses.fields(cls)}
    elif form == wire.MODEL:
        fields = cls.model_fields
    else:
        return None
    return form, {
        name: it.default_factory() if it.default_factory in _EMPTY_FACTORIES else it.default
        for name, it in fields.items()
    }
