"""Digests of a step's inputs, equal in every process and run for as long as the inputs are."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import lru_cache
from itertools import repeat
from operator import is_
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from anabranch.model.identity.bytecode import facts_of, hash_of
from anabranch.model.identity.walk import Graph, Incomparable, Walk, unwrap
from anabranch.model.shipping.origins import EMPTY, closed_over

__all__ = ["Identifier", "Incomparable", "digest"]

_SURVEYS_MAX = 32


def digest(value: object) -> bytes:
    """16 bytes. A function counts by its code and data, and an instance's class by its name."""
    walk, graph = Walk(), Graph()
    token = walk.named_token(getattr(type(value), "__name__", "value"), value)
    walk.finish(graph)
    return hash_of((token, graph.code, graph.data))


class Identifier:
    """Identifies the calls of one step. It can be pickled along with the step."""

    def __init__(
        self, fn: Callable[..., Any], key: Callable[..., Any] | None, version: object | None
    ) -> None:
        self._fn, self._key, self._version = fn, key, version
        self._surveys: dict[tuple[int, ...], _Survey] = {}  # By the classes among the arguments.

    def __reduce__(self) -> tuple[Any, ...]:
        return Identifier, (self._fn, self._key, self._version)

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, bytes]:
        """A digest for "code" and for each input. A helper's data is under `helper.NAME`."""
        fn: Any = self._fn
        if type(fn) is MethodType:
            fn, args = fn.__func__, (fn.__self__, *args)
        if type(fn) is not FunctionType:
            fn, args = _call, (fn, *args)
        bound = _bind(fn, args, kwargs)
        walk, given = Walk(fn.__module__ or ""), Graph(wants_data=self._key is None)
        if self._key is None:
            self._add_arguments(fn, bound, walk, given)
        else:
            self._add_key(self._key, fn, args, kwargs, walk, given)
        parts = self._surroundings(fn, walk, given).copy()
        _add_parts(parts, given.data)
        return parts

    def _surroundings(self, fn: FunctionType, walk: Walk, given: Graph) -> dict[str, bytes]:
        """The parts for the code and for what it reaches, which seldom change between calls."""
        met, is_usual = tuple(map(id, walk.owners())), not walk.followed
        survey = self._surveys.get(met)
        if is_usual and survey is not None and survey.holds(given.code):
            return survey.parts
        walk.is_volatile, graph = False, Graph(given.wants_data)
        walk.follow(fn, graph)
        walk.finish(graph)
        code = [given.code, graph.code] if self._version is None else digest(self._version)
        parts = {"code": hash_of(code)}
        _add_parts(parts, graph.data if graph.wants_data else [])
        if is_usual and not walk.is_volatile and len(self._surveys) < _SURVEYS_MAX:
            self._surveys[met] = _Survey(parts, given.code, walk)
        return parts

    def _add_arguments(
        self, fn: FunctionType, bound: dict[str, object], walk: Walk, graph: Graph
    ) -> None:
        for name, value in bound.items():
            if type(value) is object and _is_default(fn, name, value):
                graph.data.append((name, ("default",)))
            else:
                graph.data.append((name, walk.named_token(name, value)))
        if self._version is not None:
            # Closures of one definition share its version, and may differ only in these.
            for name, value in closed_over(fn):
                if type(helper := unwrap(value)) is FunctionType and helper is not fn:
                    graph.data.append((name, walk.named_token(name, helper)))

    def _add_key(
        self,
        key: Callable[..., Any],
        fn: FunctionType,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        walk: Walk,
        graph: Graph,
    ) -> None:
        if args and fn.__code__.co_varnames[:1] in (("self",), ("cls",)):
            walk.meet(args[0] if isinstance(args[0], type) else type(args[0]))
        if fn is _call:
            graph.code.append(walk.token(args[0], strict=False))
        graph.code.append(walk.token((fn.__defaults__, fn.__kwdefaults__), strict=False))
        given = args if fn is self._fn else args[1:]
        graph.data.append(("key", walk.named_token("key", key(*given, **kwargs))))


def _add_parts(parts: dict[str, bytes], data: list[tuple[str, object]]) -> None:
    for label, token in data:
        parts[label] = hash_of((parts[label], token, None) if label in parts else [token])


class _Survey:
    """Parts that stand for as long as every name that went into them is bound as it was."""

    def __init__(self, parts: dict[str, bytes], given_code: list[object], walk: Walk) -> None:
        self.parts, self._given_code = parts, given_code
        self._functions = [(fn, facts_of(fn.__code__).globals) for fn in walk.followed]
        self._owners = walk.owners()
        self._bound = self._bindings()

    def holds(self, given_code: list[object]) -> bool:
        now, then = self._bindings(), self._bound
        return given_code == self._given_code and len(now) == len(then) and all(map(is_, now, then))

    def _bindings(self) -> list[object]:
        bound: list[object] = []
        for fn, names in self._functions:
            bound += (fn.__code__, fn.__defaults__, fn.__kwdefaults__, *fn.__dict__.values())
            bound += map(fn.__globals__.get, names, repeat(EMPTY))
            if fn.__closure__:
                bound += [value for _, value in closed_over(fn)]
        for owner in self._owners:
            bound += vars(owner).values()
        return bound


def _call(self: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Stands for a step that is not a function, such as a partial or a callable object."""
    return self(*args, **kwargs)


def _is_default(fn: FunctionType, name: str, value: object) -> bool:
    return inspect.signature(fn, follow_wrapped=False).parameters[name].default is value


def _bind(fn: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, object]:
    """Python itself binds the arguments, which is quick and gives its own errors."""
    binder = FunctionType(_binder(fn.__code__), _NO_GLOBALS, None, fn.__defaults__)
    binder.__kwdefaults__, binder.__qualname__ = fn.__kwdefaults__, fn.__qualname__
    bound: dict[str, object] = binder(*args, **kwargs)
    return bound


_NO_GLOBALS: dict[str, object] = {}


@lru_cache(maxsize=4096)
def _binder(code: CodeType) -> CodeType:
    """The code of a function that has the same parameters, and returns them by name."""
    cells = tuple(CellType() for _ in code.co_freevars)
    signature = inspect.signature(FunctionType(code, _NO_GLOBALS, None, None, cells))
    pairs = ", ".join(f"{name!r}: {name}" for name in signature.parameters)
    binder: CodeType = eval(f"lambda {str(signature)[1:-1]}: {{{pairs}}}").__code__
    return binder
