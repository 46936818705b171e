"""Reduces values and functions to tokens that are equal in every process when the values are.

Invariant: things that could make a step answer differently give different tokens, except for what
is left out on purpose: resources, library code, and globals that are not plain data. Not promised:
that equal values always give equal tokens. That mistake only costs a second run.
"""

from __future__ import annotations

import copyreg
import io
import sys
import typing
from collections.abc import Mapping
from enum import Enum
from functools import partial
from operator import length_hint
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, Final

from anabranch.model.errors import AnabranchError
from anabranch.model.identity.bytecode import facts_of, hash_of
from anabranch.model.identity.kinds import is_library, kind_of, package_of
from anabranch.model.shipping.origins import (
    ATOMS,
    EMPTY,
    closed_over,
    functions_in,
    is_importable,
    is_special,
)
from anabranch.model.shipping.resource import Resource
from anabranch.model.shipping.travel import CachedFunction, CodePickler

# Longer text is hashed once however often it occurs.
_INLINE_LENGTH_MAX: Final = 4096
_FLAT_LENGTH_MAX: Final = 2**20
_LEFT_OUT: Final = ("left out",)
_FIELD_TRAITS: Final = ("annotation", "default", "default_factory", "alias", "description")


class Incomparable(AnabranchError):
    """An input cannot be compared by value."""


class Graph:
    """A function with the helpers that it reaches: their code, and their data by label."""

    __slots__ = ("code", "data", "seen", "wants_data")

    def __init__(self, wants_data: bool = True) -> None:
        self.wants_data = wants_data
        self.code: list[object] = []
        self.data: list[tuple[str, object]] = []
        self.seen: dict[int, int] = {}


class Walk:
    """`home` is the step's module. Without one, an instance does not bring in its class's code.

    A strict token refuses what it cannot compare. A lenient one keeps only plain data.
    """

    __slots__ = (
        "_cycles",
        "_home",
        "_known",
        "_labels",
        "_owners",
        "_reads",
        "followed",
        "is_volatile",
    )

    def __init__(self, home: str | None = None) -> None:
        self._home = home
        self._known: dict[tuple[int, bool], list[Any]] = {}  # [value, token, number of its cycle]
        self._cycles = 0
        self._labels: dict[int, str] = {}
        self._owners: dict[str, Any] = {}  # Classes, modules and objects whose members may be read.
        self._reads: set[str] = set()
        self.followed: list[FunctionType] = []
        self.is_volatile = (
            False  # Since this was cleared, it has met data that can change in place.
        )

    def owners(self) -> tuple[Any, ...]:
        return tuple(self._owners.values())

    def token(self, value: Any, strict: bool = True) -> object:
        cls = type(value)
        if cls in ATOMS and length_hint(value) <= _INLINE_LENGTH_MAX:
            return value
        key = id(value), strict
        if known := self._known.get(key):
            self.is_volatile |= not issubclass(cls, type | ModuleType | FunctionType)
            if known[1] is None and known[2] is None:
                known[2] = self._cycles = self._cycles + 1
            return known[1] or ("cycle", known[2])
        known = self._known[key] = [value, None, None]
        known[1] = (hash_of((self._contents(value, cls, strict), known[2])),)
        return known[1]

    def follow(self, fn: FunctionType, graph: Graph, prefix: str = "") -> None:
        """Adds a function to the graph. Only the first has no prefix."""
        graph.seen[id(fn)] = len(graph.seen)
        self.followed.append(fn)
        scope = fn.__globals__
        is_ours = not prefix or self._is_ours(scope.get("__name__"), scope.get("__file__"))
        if not is_ours and is_importable(fn):
            graph.code.append((fn.__module__, fn.__qualname__))
            return
        digest, names, reads = facts_of(fn.__code__)
        graph.code.append(digest)
        if is_ours:
            self._reads |= reads
        if prefix and (fn.__defaults__ or fn.__kwdefaults__):
            defaults = self.token((fn.__defaults__, fn.__kwdefaults__), strict=False)
            graph.code.append(defaults)
            graph.data.append((prefix + "defaults", defaults))
        if fn.__closure__:
            for name, value in closed_over(fn):
                if not prefix or name in reads or not _can_tally(value):
                    self._reach(prefix, name, value, graph, strict=is_ours)
        for name in names if is_ours else ():
            if name in scope and (not prefix or name in reads or not _can_tally(scope[name])):
                self._reach(prefix, name, scope[name], graph)
        for name, value in list(fn.__dict__.items()):
            if name == "__wrapped__" or name in reads:
                self._reach(prefix, name, value, graph)

    def meet(self, cls: type) -> str:
        """The class's label. The user's own classes are kept for `finish`."""
        if label := self._labels.get(id(cls)):
            return label
        label = self._label(cls)
        for base in cls.__mro__[:-1]:
            if id(base) not in self._labels and self._is_ours(base.__module__):
                self._own(self._label(base), base)
        return self._labels.setdefault(id(cls), label)

    def finish(self, graph: Graph) -> None:
        """Adds the members, of the classes, modules and objects met, that any code here reads."""
        done: set[tuple[str, str]] = set()
        while self._owners and (waiting := sorted(self._wanted_members() - done)):
            done.update(waiting)
            for label, name in waiting:
                owner = self._owners[label]
                if name:
                    self._reach(f"{label}.", name, vars(owner)[name], graph)
                else:
                    graph.code.append((label, kind_of(owner).methods))

    def _wanted_members(self) -> set[tuple[str, str]]:
        wanted = set()
        for label, owner in self._owners.items():
            names = [name for name in self._reads & vars(owner).keys() if not is_special(name)]
            if issubclass(type(owner), type):
                names += ("", *kind_of(owner).special & vars(owner).keys())
            wanted.update([(label, name) for name in names])
        return wanted

    def _label(self, cls: type) -> str:
        at_home = cls.__module__ == self._home  # It moves to another file along with the step.
        return cls.__qualname__ if at_home else f"{cls.__module__}.{cls.__qualname__}"

    def _own(self, label: str, owner: object) -> str:
        if id(owner) not in self._labels:
            while label in self._owners:
                label += "'"
            self._labels[id(owner)], self._owners[label] = label, owner
        return self._labels[id(owner)]

    def _is_ours(self, module: str | None, file: str | None = None) -> bool:
        if not is_library(module, file):
            return True
        return package_of(module) == package_of(self._home) != "anabranch"

    def _reach(
        self, prefix: str, name: str, value: Any, graph: Graph, strict: bool = False
    ) -> None:
        label = prefix + name
        if type(value) not in ATOMS:
            value = self._unwrap(value, graph)
            if value is EMPTY or type(value) is Resource:
                return
            if self._reach_code(label, value, graph, strict):
                return
        cls: Any = type(value)
        if not graph.wants_data:
            if cls is partial or cls is MethodType:
                inner = value.func if cls is partial else value.__func__
                self._reach(prefix, name, inner, graph)
        elif strict or cls in ATOMS or kind_of(cls).is_plain:
            graph.data.append((label, self.named_token(label, value, strict)))
        elif cls.__dictoffset__ and self._is_ours(cls.__module__):
            self._own(label, value)

    def _unwrap(self, value: Any, graph: Graph) -> Any:
        """A new version of an inner step is new code for the step that calls it."""
        inner = unwrap(value)
        if inner is not value and (version := getattr(value, "version", None)) is not None:
            graph.code.append(self.token(version))
        return inner

    def _reach_code(self, label: str, value: Any, graph: Graph, strict: bool) -> bool:
        cls = type(value)
        if cls is FunctionType:
            graph.code.append((label, graph.seen.get(id(value))))
            if id(value) not in graph.seen:
                self.follow(value, graph, f"{label}.")
        elif issubclass(cls, type | ModuleType) or _is_library_function(value):
            graph.code.append((label, self.token(value)))
            if strict:
                graph.data.append((label, self.token(value)))
        elif inner := functions_in(value):
            for fn in inner:
                self._reach("", label, fn, graph)
        else:
            return False
        return True

    def named_token(self, label: str, value: object, strict: bool = True) -> object:
        try:
            return self.token(value, strict)
        except RecursionError:
            raise Incomparable(f"{label!r} is nested too deeply to be compared") from None
        except Incomparable as error:
            raise Incomparable(f"{label!r} cannot be compared by value: {error}") from None
        except RuntimeError as error:  # Another thread is changing it.
            raise Incomparable(f"{label!r} cannot be compared by value: {error}") from error

    def _tokens(self, values: Any, strict: bool) -> list[object]:
        items = list(values)
        if ATOMS.issuperset(map(type, items)) and sum(map(length_hint, items)) <= _FLAT_LENGTH_MAX:
            return items
        return [self.token(item, strict) for item in items]

    def _contents(self, value: Any, cls: Any, strict: bool) -> object:
        if cls is tuple:
            return "tuple", self._tokens(value, strict)
        if cls is list or cls is dict or cls is set:
            self.is_volatile = True
        if cls is list:
            return "list", self._tokens(value, strict)
        if cls is dict:
            return "dict", self._tokens(value, strict), self._tokens(value.values(), strict)
        if cls is set or cls is frozenset:
            return cls.__name__, sorted(map(hash_of, self._tokens(value, strict)))
        if cls in ATOMS:
            return "long", value
        if cls is Resource:
            return _LEFT_OUT
        if cls is FunctionType or cls is CachedFunction:
            return self._function(value)
        if issubclass(cls, type):
            return self._class(value)
        if issubclass(cls, ModuleType):
            if self._is_ours(value.__name__, vars(value).get("__file__")):
                self._own(value.__name__, value)
            return "module", value.__name__
        if not (strict or kind_of(cls).is_plain):
            return _LEFT_OUT
        self.is_volatile |= not kind_of(cls).is_fixed
        label = self._label(cls) if self._home is None else self.meet(cls)
        return "object", label, self._tokens(_state(value, cls), strict)

    def _function(self, fn: Any) -> object:
        graph = Graph()
        if type(fn := self._unwrap(fn, graph)) is not FunctionType:
            return "wrapped", graph.code, self.token(fn)
        self.follow(fn, graph, "()")
        # A tool that is handed to a model is described by these.
        described = self.token((fn.__name__, fn.__doc__, fn.__annotations__), strict=False)
        return "function", described, graph.code, graph.data

    def _class(self, cls: Any) -> object:
        label = self.meet(cls)
        if label not in self._owners:
            return "class", label
        was_volatile, schema = self.is_volatile, self._tokens(_schema(cls), strict=False)
        self.is_volatile = was_volatile  # A class's fields are fixed when it is defined.
        return "class", label, schema


def unwrap(value: Any) -> Any:
    """Looks through `ab.step` and `functools.cache`, which do not change a result."""
    while type(value) is CachedFunction or (
        type(value) is FunctionType
        and "__wrapped__" in value.__dict__
        and package_of(value.__globals__.get("__name__")) == "anabranch"
    ):
        value = vars(value)["__wrapped__"]
    return value


def _can_tally(value: object) -> bool:
    return issubclass(type(value), int | float | list | dict)


def _is_library_function(value: Any) -> bool:
    return type(value) is BuiltinFunctionType and isinstance(value.__self__, ModuleType | None)


def _schema(cls: Any) -> list[object]:
    """What a class says about its instances, which a step may hand to a model."""
    schema: list[object] = [cls.__bases__, vars(cls).get("__annotations__", {})]
    if issubclass(cls, Enum):
        schema.append({name: member.value for name, member in cls.__members__.items()})
    elif hasattr(cls, "__pydantic_decorators__") and hasattr(cls, "model_fields"):
        schema += (cls.__doc__, cls.model_config)
        for name, field in cls.model_fields.items():
            schema += (name, field.metadata, *(getattr(field, trait) for trait in _FIELD_TRAITS))
    for field in getattr(cls, "__dataclass_fields__", {}).values():
        schema += (field.default, field.default_factory)
    return schema


def _state(value: Any, cls: Any) -> list[object]:
    """The parts that make an object what it is."""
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
    if hasattr(cls, "__pydantic_decorators__") and hasattr(cls, "model_fields"):
        return [*_by_name(vars(value)), value.__pydantic_extra__, value.__pydantic_private__]
    if issubclass(cls, set | frozenset):
        return [frozenset(value), value.__getstate__()]
    if cls is getattr(sys.modules.get("numpy"), "ndarray", None):
        return [
            value.dtype,
            value.shape,
            value.tolist() if value.dtype.hasobject else value.tobytes(),
        ]
    if _is_library_function(value):
        return [value.__module__, value.__qualname__]
    return _pickled_state(value, cls)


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
        return [make, args or None, *contents, "attributes", *_by_name(state)]
    return [make, args or None, *contents, "state", state]


def _by_name(attributes: Mapping[str, object]) -> list[object]:
    return [part for name in sorted(attributes, key=str) for part in (name, attributes[name])]
