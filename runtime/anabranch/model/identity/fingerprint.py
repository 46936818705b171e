"""Digests of a step's inputs, equal in every process and run for as long as the inputs are."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import lru_cache
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeAlias

from anabranch.model.identity.anatomy import Incomparable
from anabranch.model.identity.bytecode import hash_of
from anabranch.model.identity.imports import Imports, may_import
from anabranch.model.identity.kinds import unwrap
from anabranch.model.identity.survey import Survey
from anabranch.model.identity.walk import Graph, Walk
from anabranch.model.shipping.origins import closed_over

__all__ = ["Identifier", "Incomparable", "digest"]

_SURVEYS_MAX = 32


def digest(value: object, kind: type[Walk] = Walk) -> bytes:
    """16 bytes. A function counts by its code and data, and an instance's class by its name."""
    walk, graph = kind(), Graph()
    token = walk.named_token(getattr(type(value), "__name__", "value"), value)
    walk.finish(graph)
    return hash_of((token, graph.code, graph.data))


# A digest for "code" and for each input, with a helper's data under `helper.NAME`; and the user's
# modules, if the code may import any as it runs.
Inputs: TypeAlias = tuple[dict[str, bytes], Imports | None]


class _Surroundings(NamedTuple):
    inputs: Inputs
    given_code: list[object]
    survey: Survey


class Identifier:
    """Identifies the calls of one step. It can be pickled along with the step."""

    def __init__(
        self, fn: Callable[..., Any], key: Callable[..., Any] | None, version: object | None
    ) -> None:
        self._fn, self._key, self._version = fn, key, version
        self._known: dict[tuple[int, ...], _Surroundings] = {}  # By the arguments' classes.

    def __reduce__(self) -> tuple[Any, ...]:
        return Identifier, (self._fn, self._key, self._version)

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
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
        parts, imports = self._surroundings(fn, walk, given)
        return _with_data(parts, given), imports

    def _surroundings(self, fn: FunctionType, walk: Walk, given: Graph) -> Inputs:
        """The code and what it reaches, which seldom change between calls."""
        met, is_usual = (*walk.members.owners, *map(id, walk.resources)), not walk.followed
        known = self._known.get(met)
        if is_usual and known and known.given_code == given.code and known.survey.holds():
            return known.inputs
        walk.is_volatile, walk.containers, graph = False, [], Graph(given.wants_data)
        walk.follow(fn, graph)
        walk.finish(graph)
        imports = Imports(walk, graph.wants_data, self._digest) if may_import(walk) else None
        inputs = self._parts(graph, given.code), imports
        if is_usual and not walk.is_volatile and (known or len(self._known) < _SURVEYS_MAX):
            self._known[met] = _Surroundings(inputs, given.code, Survey(walk))
        return inputs

    def _parts(self, graph: Graph, given_code: list[object]) -> dict[str, bytes]:
        code = [given_code, graph.code] if self._version is None else digest(self._version)
        parts = {"code": hash_of(code)}
        return _with_data(parts, graph) if graph.wants_data else parts

    def _digest(self, graph: Graph) -> bytes:
        return hash_of(self._parts(graph, []))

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


def _with_data(parts: dict[str, bytes], graph: Graph) -> dict[str, bytes]:
    parts = parts.copy()
    for label, token in graph.data:
        parts[label] = hash_of((parts[label], token, None) if label in parts else [token])
    return parts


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
