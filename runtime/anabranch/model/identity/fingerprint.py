"""Digests of a step's inputs, equal in every process and run for as long as the inputs are."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import lru_cache
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from anabranch.model.identity.bytecode import hash_of
from anabranch.model.identity.walk import Graph, Incomparable, Walk, unwrap
from anabranch.model.shipping.origins import closed_over

__all__ = ["Identifier", "Incomparable", "digest"]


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

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, bytes]:
        """A digest for "code" and for each input. A helper's data is under `helper.NAME`."""
        fn: Any = self._fn
        if type(fn) is MethodType:
            fn, args = fn.__func__, (fn.__self__, *args)
        if type(fn) is not FunctionType:
            fn, args = _call, (fn, *args)
        bound = _bind(fn, args, kwargs)
        walk, graph = Walk(fn.__module__ or ""), Graph(wants_data=self._key is None)
        walk.follow(fn, graph)
        if self._key is None:
            self._add_arguments(fn, bound, walk, graph)
        else:
            self._add_key(self._key, fn, args, kwargs, walk, graph)
        walk.finish(graph)

        code = graph.code if self._version is None else digest(self._version)
        parts = {"code": hash_of(code)}
        for label, token in graph.data:
            if graph.wants_data or label == "key":
                parts[label] = hash_of((parts[label], token, None) if label in parts else [token])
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
