"""Reduces values and functions to tokens that are equal in every process when the values are.

Invariant: things that could make a step answer differently give different tokens, except for what
is left out on purpose: library code, and the state of resources and of globals that are not plain
data. Not promised: that equal values always give equal tokens. That only costs a second run.
"""

from __future__ import annotations

from functools import partial
from operator import length_hint
from types import FunctionType, MethodType, ModuleType
from typing import Any, Final

from anabranch.model.identity.anatomy import Incomparable, schema_of, state_of
from anabranch.model.identity.bytecode import facts_of, hash_of
from anabranch.model.identity.kinds import (
    is_library,
    is_library_function,
    is_lock,
    kind_of,
    package_of,
    unwrap,
)
from anabranch.model.identity.members import Members
from anabranch.model.identity.uses import Uses
from anabranch.model.shipping.origins import ATOMS, EMPTY, closed_over, functions_in, is_importable
from anabranch.model.shipping.resource import Resource, classes_behind
from anabranch.model.shipping.travel import CachedFunction

# Longer text is hashed once however often it occurs.
_INLINE_LENGTH_MAX: Final = 4096
_FLAT_LENGTH_MAX: Final = 2**20
_LEFT_OUT: Final = ("left out",)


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

    A strict token refuses what it cannot compare. A lenient one keeps only plain data and code.
    """

    __slots__ = (
        "_cycles",
        "_known",
        "_labels",
        "containers",
        "followed",
        "home",
        "is_volatile",
        "members",
        "resources",
    )

    def __init__(self, home: str | None = None, members: Members | None = None) -> None:
        self.home = home
        self.members = members or Members()
        self.resources: list[type] = []  # The user's classes that are behind them.
        self.followed: list[FunctionType] = []
        self.containers: list[tuple[Any, list[object]]] = []  # Each with what it held when met.
        self.is_volatile = False  # Whether it has met other data that can change in place.
        self._known: dict[tuple[int, bool], list[Any]] = {}  # [value, token, number of its cycle]
        self._cycles = 0
        self._labels: dict[int, str] = {}  # By the id of a class.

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

    def named_token(self, label: str, value: object, strict: bool = True) -> object:
        try:
            return self.token(value, strict)
        except RecursionError:
            raise Incomparable(f"{label!r} is nested too deeply to be compared") from None
        except Incomparable as error:
            raise Incomparable(f"{label!r} cannot be compared by value: {error}") from None
        except RuntimeError as error:  # Another thread is changing it.
            raise Incomparable(f"{label!r} cannot be compared by value: {error}") from error

    def follow(self, fn: FunctionType, graph: Graph, prefix: str = "") -> None:
        """Adds a function to the graph. Only the first has no prefix."""
        graph.seen[id(fn)] = len(graph.seen)
        self.followed.append(fn)
        is_step = not prefix and "__wrapped__" not in fn.__dict__
        is_ours = is_step or self.is_ours(fn.__globals__)
        # A library's wrapper goes by the name of the function that it wraps.
        if not is_ours and is_importable(fn) and not self._is_our_module(fn.__module__):
            graph.code.append((fn.__module__, fn.__qualname__))
            return
        digest, names, uses = facts_of(fn.__code__)
        graph.code.append(digest)
        if is_ours:
            self.members.note(fn, uses)
        if prefix and (fn.__defaults__ or fn.__kwdefaults__):
            defaults = self.token((fn.__defaults__, fn.__kwdefaults__), strict=False)
            graph.code.append(defaults)
            graph.data.append((prefix + "defaults", defaults))
        for name, value in closed_over(fn):
            if is_step or not (_is_bookkeeping(name, value, uses) or is_lock(value)):
                self._reach(prefix, name, value, graph, strict=is_ours)
        for name in names if is_ours else ():
            value = fn.__globals__.get(name, EMPTY)
            is_unbuilt = value is None and name in uses.rebinds  # A client made on first use.
            if not is_unbuilt and (is_step or not _is_bookkeeping(name, value, uses)):
                self._reach(prefix, name, value, graph)
        for name, value in list(fn.__dict__.items()):
            if name == "__wrapped__" or (is_ours and name in uses.reads):
                self._reach(prefix, name, value, graph)

    def meet(self, cls: type) -> str:
        """The class's label. The user's own classes are kept for `finish`."""
        if id(cls) not in self._labels:
            self._labels[id(cls)] = self._label(cls)
            for base in (*cls.__mro__[:-1], *type(cls).__mro__[:-2]):
                if self._is_our_module(base.__module__):
                    self.members.own(self._label(base), base)
        return self._labels[id(cls)]

    def finish(self, graph: Graph) -> None:
        """Adds the members, of the classes, modules and objects met, that any code here reads."""
        self._add_members(graph)
        code_only = Graph(wants_data=False)
        for cls in self.resources:  # The list may grow meanwhile.
            self.meet(cls)
            self._add_members(code_only)
        graph.code += code_only.code

    def is_ours(self, scope: dict[str, Any]) -> bool:
        """Whether these are the globals of one of the user's own modules."""
        return self._is_our_module(scope.get("__name__"), scope.get("__file__"))

    def _is_our_module(self, module: str | None, file: str | None = None) -> bool:
        if not is_library(module, file):
            return True
        return package_of(module) == package_of(self.home) != "anabranch"

    def _label(self, cls: type) -> str:
        at_home = cls.__module__ == self.home  # It moves to another file along with the step.
        return cls.__qualname__ if at_home else f"{cls.__module__}.{cls.__qualname__}"

    def _add_members(self, graph: Graph) -> None:
        while members := self.members.take():
            for label, name, value in members:
                if name:
                    self._reach(f"{label}.", name, value, graph)
                else:
                    graph.code.append((label, kind_of(value).methods))

    def _reach(
        self, prefix: str, name: str, value: Any, graph: Graph, strict: bool = False
    ) -> None:
        label = prefix + name
        if type(value) not in ATOMS:
            value = self._unwrap(value, graph)
            if value is EMPTY or self._reach_code(label, value, graph, strict):
                return
        cls: Any = type(value)
        if graph.wants_data and (strict or cls in ATOMS or kind_of(cls).is_plain):
            graph.data.append((label, self.named_token(label, value, strict)))
        elif cls is partial:
            self._reach(prefix, name, value.func, graph)
        elif cls is MethodType:
            self._reach(prefix, name, value.__func__, graph)
            self._reach(prefix, name, value.__self__, graph)
        elif cls not in ATOMS:
            for fn in self._look_into(label, value):
                self._reach(prefix, name, fn, graph)

    def _look_into(self, label: str, client: object) -> list[FunctionType]:
        """Keeps the user's own object for `finish`. Of a library's, gives the user's functions."""
        cls = type(client)
        if self._is_our_module(cls.__module__):
            self.meet(cls)
            self.members.own(label, client)
            return []
        held = list(getattr(client, "__dict__", {}).values()) if cls.__dictoffset__ else ()
        return [
            fn for fn in held if type(fn) is FunctionType and self._is_our_module(fn.__module__)
        ]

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
        elif cls is Resource:
            self._meet_resource(value)
        elif issubclass(cls, type | ModuleType) or is_library_function(value):
            graph.code.append((label, self.token(value)))
            if strict:
                graph.data.append((label, self.token(value)))
        elif inner := functions_in(value):
            for fn in inner:
                self._reach("", label, fn, graph)
        else:
            return False
        return True

    def _meet_resource(self, resource: Resource) -> None:
        for cls in classes_behind(resource):
            if self._is_our_module(cls.__module__) and cls not in self.resources:
                self.resources.append(cls)

    def _tokens(self, items: list[Any], strict: bool) -> list[object]:
        if ATOMS.issuperset(map(type, items)) and sum(map(length_hint, items)) <= _FLAT_LENGTH_MAX:
            return items
        return [self.token(item, strict) for item in items]

    def _contents(self, value: Any, cls: Any, strict: bool) -> object:
        if cls is tuple or cls is list or cls is dict or cls is set or cls is frozenset:
            items = items_of(value)
            if cls is not tuple:
                self.containers.append((value, items))
            tokens = self._tokens(items, strict)
            is_set = cls is set or cls is frozenset
            return cls.__name__, sorted(map(hash_of, tokens)) if is_set else tokens
        if cls in ATOMS:
            return "long", value
        if cls is Resource:
            self._meet_resource(value)
            return _LEFT_OUT
        if cls is FunctionType or cls is CachedFunction:
            return self._function(value)
        if issubclass(cls, type):
            return self._class(value)
        if issubclass(cls, ModuleType):
            if self.is_ours(vars(value)):
                self.members.own(value.__name__, value)
            return "module", value.__name__
        kind = kind_of(cls)
        if not (strict or kind.is_plain):
            functions = self._tokens(self._look_into(self._label(cls), value), strict)
            _, _, number = self.members.owners.get(id(value), (None, None, None))
            return "client", functions, number
        self.is_volatile |= not kind.is_fixed
        label = self._label(cls) if self.home is None else self.meet(cls)
        return "object", label, self._tokens(state_of(value, cls), strict or kind.is_opaque)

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
        if id(cls) not in self.members.owners:
            return "class", label
        was_volatile, met = self.is_volatile, len(self.containers)
        schema = self._tokens(schema_of(cls), strict=False)
        self.is_volatile = was_volatile  # A class's fields are fixed when it is defined.
        del self.containers[met:]
        return "class", label, schema


def items_of(container: Any) -> list[object]:
    return [*container, *container.values()] if type(container) is dict else list(container)


def _is_bookkeeping(name: str, value: object, uses: Uses) -> bool:
    return name not in uses.reads and issubclass(type(value), int | float | list | dict)
