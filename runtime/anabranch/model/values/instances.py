"""Takes instances of the user's classes apart, and rebuilds them without running their checks.

A class may have changed since its instance was stored. A field that it gained takes its default,
and one that it lost is dropped.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from enum import Enum
from functools import cached_property, lru_cache
from types import MemberDescriptorType
from typing import Any, Final, NamedTuple, TypeAlias

from anabranch.model.errors import TravelError
from anabranch.model.values import wire

# An instance's content and rest, as `wire` lists them. None if it has to be pickled.
Parts: TypeAlias = tuple[Any, Any] | None

_PICKLING_HOOKS: Final = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
_STOCK_MODULES: Final = frozenset({"builtins", "dataclasses", "pydantic"})
_NO_STATE: Final = ("__orig_class__", "__pydantic_extra__", "__pydantic_private__")


class Attributes(dict[str, Any]):
    """Encodes as a dict, but errors name its entries as attributes."""


class _Layout(NamedTuple):
    fields: dict[str, Any]
    slots: tuple[str, ...]
    known: frozenset[str]  # The fields, and whatever else in `__dict__` is no further state.


def form_of(cls: type) -> int:
    if issubclass(cls, Enum):
        return wire.ENUM
    if _pickles_its_own_way(cls):
        return wire.PICKLE
    if issubclass(cls, tuple) and hasattr(cls, "_field_defaults"):
        return wire.NAMED_TUPLE
    pydantic = sys.modules.get("pydantic.main")
    if pydantic and issubclass(cls, getattr(pydantic, "BaseModel", ())):
        return wire.MODEL
    # A built-in base, such as `Exception` or `dict`, holds state that no attribute shows.
    if dataclasses.is_dataclass(cls) and cls.__new__ is object.__new__:
        return wire.DATACLASS
    return wire.PICKLE


def _pickles_its_own_way(cls: type) -> bool:
    hooks = (getattr(cls, name, None) for name in _PICKLING_HOOKS)
    modules = (getattr(hook, "__module__", None) or "builtins" for hook in hooks)
    return any(module.partition(".")[0] not in _STOCK_MODULES for module in modules)


@lru_cache(maxsize=1024)
def _layout(cls: Any) -> _Layout:
    members = {name: item for base in reversed(cls.__mro__) for name, item in vars(base).items()}
    if dataclasses.is_dataclass(cls):
        fields = {field.name: field for field in dataclasses.fields(cls)}
    else:
        fields = cls.model_fields
    slots = [name for name, item in members.items() if isinstance(item, MemberDescriptorType)]
    caches = [name for name, item in members.items() if isinstance(item, cached_property)]
    return _Layout(fields, tuple(slots), frozenset([*fields, *caches, *_NO_STATE]))


def _others(state: dict[str, Any], known: frozenset[str]) -> Attributes | None:
    if known.issuperset(state):
        return None
    return Attributes({name: state[name] for name in sorted(state.keys() - known)})


def _no_default(cls: type, field: str) -> TravelError:
    return TravelError(
        f"cannot load a stored {cls.__qualname__}: it has no value for the field {field!r}. "
        "Give that field a default."
    )


def _enum_parts(member: Any) -> Parts:
    is_named = type(member).__members__.get(member._name_) is member
    is_its_value = isinstance(member, int | float | str)
    return member._name_ if is_named else [member._value_], member._value_ if is_its_value else None


def _build_enum(cls: Any, name: str | list[Any], _: Any) -> Any:
    if isinstance(name, list):
        return cls(*name)
    if name not in cls.__members__:
        raise TravelError(
            f"cannot load the stored {cls.__qualname__}.{name}: the enum has no such member. "
            "Put it back, if only as an alias."
        )
    return cls[name]


def _named_tuple_parts(value: Any) -> Parts:
    return None if getattr(value, "__dict__", None) else (value, None)


def _build_named_tuple(cls: Any, items: list[Any], _: None) -> Any:
    if len(items) != len(cls._fields):
        if len(items) > len(cls._fields):
            raise TravelError(
                f"cannot load a stored {cls.__qualname__}: it has {len(items)} items, and the "
                f"class now has {len(cls._fields)} fields. Put the lost fields back."
            )
        for name in cls._fields[len(items) :]:
            if name not in cls._field_defaults:
                raise _no_default(cls, name)
            items.append(cls._field_defaults[name])
    return tuple.__new__(cls, items)


def _dataclass_parts(value: Any) -> Parts:
    fields, slots, known = _layout(value.__class__)
    state = getattr(value, "__dict__", {})
    if slots:
        state = state | {name: getattr(value, name) for name in slots if hasattr(value, name)}
    try:
        content = Attributes({name: state[name] for name in fields})
    except KeyError:  # A field that `__init__` does not set, or one behind a descriptor.
        content = Attributes(
            {name: getattr(value, name) for name in fields if hasattr(value, name)}
        )
    return content, _others(state, known)


def _build_dataclass(cls: Any, content: dict[str, Any], others: dict[str, Any] | None) -> Any:
    fields, slots, _ = _layout(cls)
    if content.keys() != fields.keys():
        content = _refit_dataclass(cls, (others or {}) | content)
    if others:
        content = others | content
    value = object.__new__(cls)
    for name in slots:
        if name in content:
            object.__setattr__(value, name, content.pop(name))
    if content and hasattr(value, "__dict__"):
        value.__dict__.update(content)
    return value


def _refit_dataclass(cls: Any, stored: dict[str, Any]) -> dict[str, Any]:
    content = {}
    for name, field in _layout(cls).fields.items():
        if name in stored:
            content[name] = stored[name]
        elif name in getattr(cls, "__pydantic_fields__", ()):
            content[name] = _model_default(cls, name, cls.__pydantic_fields__[name], content)
        elif field.default is not dataclasses.MISSING:
            content[name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            content[name] = field.default_factory()
        elif field.init:
            raise _no_default(cls, name)
    return content


def _allows_extras(cls: Any) -> bool:
    return bool(cls.model_config.get("extra") == "allow")


def _model_parts(model: Any) -> Parts:
    fields, _, known = _layout(model.__class__)
    state, extras, private = model.__dict__, model.__pydantic_extra__, model.__pydantic_private__
    try:
        content = Attributes({name: state[name] for name in fields})
    except KeyError:  # `model_construct` can leave a field out.
        return None
    if extras:
        if not (_allows_extras(type(model)) and fields.keys().isdisjoint(extras)):
            return None
        content.update(extras)
    given = model.__pydantic_fields_set__
    unset = [name for name in content if name not in given]
    private = Attributes(sorted(private.items())) if private else None
    others = _others(state, known)
    return content, [others, private, unset] if others or private or unset else None


def _build_model(cls: Any, content: dict[str, Any], rest: list[Any] | None) -> Any:
    fields = _layout(cls).fields
    others, private, unset = rest or (None, None, ())
    extras: dict[str, Any] | None = {} if _allows_extras(cls) else None
    given = content.keys() - unset
    if list(content) != list(fields):
        stored, content = content, {}
        for name, field in fields.items():
            content[name] = (
                stored.pop(name) if name in stored else _model_default(cls, name, field, content)
            )
        if extras is None:
            given -= stored.keys()
        else:
            extras = stored
    model = object.__new__(cls)
    object.__setattr__(model, "__dict__", others | content if others else content)
    object.__setattr__(model, "__pydantic_fields_set__", given)
    if not cls.__pydantic_root_model__:
        object.__setattr__(model, "__pydantic_extra__", extras)
    if cls.__private_attributes__ or private:
        object.__setattr__(
            model, "__pydantic_private__", _with_private_defaults(cls, private or {})
        )
    elif not cls.__pydantic_root_model__:
        object.__setattr__(model, "__pydantic_private__", None)
    return model


def _model_default(cls: type, name: str, field: Any, earlier: dict[str, Any]) -> Any:
    if field.is_required():
        raise _no_default(cls, name)
    return _default_of(field, earlier)


def _default_of(field: Any, earlier: dict[str, Any]) -> Any:
    if field.default_factory is None:
        return field.get_default()
    if getattr(field, "default_factory_takes_validated_data", False):
        return field.default_factory(earlier)
    return field.default_factory()


def _with_private_defaults(cls: Any, private: dict[str, Any]) -> dict[str, Any]:
    undefined = sys.modules["pydantic_core"].PydanticUndefined
    for name, attribute in cls.__private_attributes__.items():
        if name not in private and (default := _default_of(attribute, private)) is not undefined:
            private[name] = default
    return private


PARTS: Final[dict[int, Callable[[Any], Parts]]] = {
    wire.NAMED_TUPLE: _named_tuple_parts,
    wire.ENUM: _enum_parts,
    wire.DATACLASS: _dataclass_parts,
    wire.MODEL: _model_parts,
}

BUILDERS: Final[dict[int, Callable[[Any, Any, Any], Any]]] = {
    wire.NAMED_TUPLE: _build_named_tuple,
    wire.ENUM: _build_enum,
    wire.DATACLASS: _build_dataclass,
    wire.MODEL: _build_model,
}
