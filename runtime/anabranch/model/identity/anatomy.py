"""Takes objects and classes apart, into what makes each one what it is."""

from __future__ import annotations

import copyreg
import io
import sys
import typing
from collections.abc import Mapping
from enum import Enum
from itertools import filterfalse
from types import MethodType
from typing import Any, Final

from anabranch.model.errors import AnabranchError
from anabranch.model.identity.kinds import is_library_function, kind_of
from anabranch.model.shipping.travel import CodePickler

_FIELD_TRAITS: Final = ("annotation", "default", "default_factory", "alias", "description")


class Incomparable(AnabranchError):
    """An input cannot be compared by value."""


def schema_of(cls: Any) -> list[object]:
    """What a class says about its instances, which a step may hand to a model."""
    schema: list[object] = [cls.__bases__, vars(cls).get("__annotations__", {})]
    if issubclass(cls, Enum):
        schema.append({name: member.value for name, member in cls.__members__.items()})
    elif _is_model(cls):
        schema += (cls.__doc__, cls.model_config)
        for name, field in cls.model_fields.items():
            schema += (name, field.metadata, *(getattr(field, trait) for trait in _FIELD_TRAITS))
    for field in getattr(cls, "__dataclass_fields__", {}).values():
        schema += (field.default, field.default_factory)
    return schema


def state_of(value: Any, cls: Any) -> list[object]:
    if cls is object:
        raise Incomparable("a bare `object()` has nothing but its identity")
    if issubclass(cls, tuple) and not cls.__dictoffset__ and hasattr(cls, "_fields"):
        return list(value)
    if issubclass(cls, Enum):
        return [value._name_, value._value_]
    if cls.__module__ in ("typing", "types") and (origin := typing.get_origin(value)):
        return [origin, typing.get_args(value)]
    if cls.__module__ == "typing":
        return [repr(value)]
    if _is_model(cls):
        given = sorted(value.__pydantic_fields_set__, key=str)  # `exclude_unset` shows it.
        hidden = value.__pydantic_extra__, value.__pydantic_private__
        return [*_by_name(vars(value), cls), *hidden, *given]
    if cls is MethodType:
        return [value.__func__, value.__self__]
    if issubclass(cls, set | frozenset):
        return [frozenset(value), value.__getstate__()]
    if cls is getattr(sys.modules.get("numpy"), "ndarray", None):
        return [
            value.dtype,
            value.shape,
            value.tolist() if value.dtype.hasobject else value.tobytes(),
        ]
    if is_library_function(value):
        return [value.__module__, value.__qualname__]
    return _pickled_state(value, cls)


def _is_model(cls: type) -> bool:
    return hasattr(cls, "__pydantic_decorators__") and hasattr(cls, "model_fields")


def _pickled_state(value: Any, cls: Any) -> list[object]:
    args: Any
    reduce = None if cls is io.TextIOWrapper else CodePickler.dispatch_table.get(cls)
    try:
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [getattr(value, "__module__", None), reduced]
        make, args, state, items, pairs = (*reduced, None, None, None)[:5]
        contents = [items and list(items), pairs and list(pairs)]
    except RecursionError:
        raise
    except Exception as error:
        raise Incomparable(f"it holds a {cls.__module__}.{cls.__qualname__}") from error
    if make is cls or make is copyreg.__newobj__:  # type: ignore[attr-defined]
        make, args = None, args if make is cls else args[1:]
    if type(state) is dict and cls.__getstate__ is object.__getstate__:
        return [make, args or None, *contents, "attributes", *_by_name(state, cls)]
    return [make, args or None, *contents, "state", state]


def _by_name(attributes: Mapping[str, object], cls: Any) -> list[object]:
    """Less what a library has cached there, which comes with use."""
    is_cache = kind_of(cls).caches.get
    names = sorted(filterfalse(is_cache, attributes), key=str)
    return [part for name in names for part in (name, attributes[name])]
