"""Stand-ins for what cannot travel, such as a client or a loaded model."""

from __future__ import annotations

import atexit
import inspect
import logging
import operator
import os
import pkgutil
import sys
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING, Any, Final, TypeVar, cast

from anabranch.model.errors import UsageError
from anabranch.model.shipping.origins import closed_over, module_is_importable, named_globals

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")

# Test collectors, notebooks and `inspect` try such names on every object that they meet.
_PROBES: Final = ("__", "_pytest", "pytestmark", "_ipython", "_repr_", "_is_coroutine")

_log = logging.getLogger("anabranch")
_built: dict[bytes, tuple[Any, AbstractEventLoop | None]] = {}  # By token, oldest first.
_building: dict[bytes, threading.RLock] = {}


def resource(factory: Callable[[], T]) -> T:
    """Stands for `factory()`, which each process calls once, on first use."""
    if not callable(factory) or inspect.iscoroutinefunction(factory):
        raise UsageError(
            f"`ab.resource` takes a plain function that builds the object, not {factory!r:.80}. "
            "Write `ab.resource(lambda: Client(...))`."
        )
    caller = sys._getframe(1)
    module = caller.f_globals.get("__name__", "") if caller.f_code.co_name == "<module>" else ""
    return cast(T, Resource(os.urandom(16), factory, module))


def close_resources() -> None:
    """Closes what was built, newest first. A later use builds it anew."""
    for token in reversed(list(_built)):
        built, loop = _built.pop(token, (None, None))
        try:
            close = getattr(built, "close", None) or getattr(built, "aclose", None)
            if callable(close) and inspect.isawaitable(closing := close()):
                _wait(closing, loop)
        except Exception:
            _log.exception("could not close a resource of type %s", type(built).__qualname__)


def classes_behind(proxy: Resource) -> list[type]:
    """The classes that its factory names. Builds nothing."""
    factory: Any = proxy._resource_factory
    while type(factory) is partial:
        factory = factory.func
    named: list[Any] = [factory, getattr(factory, "__self__", None)]
    if type(factory) is FunctionType:
        named = [*named_globals(factory).values(), *dict(closed_over(factory)).values()]
    return [value for value in named if issubclass(type(value), type)]


class Resource:
    """Test for one with `type(x) is Resource`, since it poses as its object to `isinstance`."""

    __slots__ = ("__weakref__", "_resource_factory", "_resource_module", "_resource_token")

    def __init__(self, token: bytes, factory: Callable[[], object], module: str = "") -> None:
        object.__setattr__(self, "_resource_token", token)
        object.__setattr__(self, "_resource_factory", factory)
        object.__setattr__(self, "_resource_module", module)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(_PROBES) and self._resource_token not in _built:
            raise AttributeError(name)
        return getattr(_target(self), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if built := _built.get(self._resource_token):
            return type(built[0])
        factory = self._resource_factory
        if isinstance(factory, type):
            return factory
        promised = getattr(factory, "__annotations__", {}).get("return")
        return promised if isinstance(promised, type) else Resource

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # A worker that imports the module makes its own stand-in, and must not end up with two.
        if module_is_importable(self._resource_module):
            module = sys.modules[self._resource_module]
            for name, value in list(vars(module).items()):
                if value is self:
                    return pkgutil.resolve_name, (f"{module.__name__}:{name}",)
        return Resource, (self._resource_token, self._resource_factory)

    def __deepcopy__(self, memo: object) -> Resource:
        return self

    def __repr__(self) -> str:
        factory = self._resource_factory
        return f"ab.resource({getattr(factory, '__qualname__', type(factory).__qualname__)})"

    def __hash__(self) -> int:
        return hash(self._resource_token)

    def __eq__(self, other: object) -> bool:
        if type(other) is Resource:
            return bool(self._resource_token == other._resource_token)
        return cast(bool, _target(self) == other)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return _target(self)(*args, **kwargs)


def _forward(name: str, operation: Callable[..., object] | None = None) -> None:
    def method(self: Resource, *args: object) -> object:
        target = _target(self)
        return operation(target, *args) if operation else getattr(target, name)(*args)

    setattr(Resource, name, method)


for _builtin in (setattr, delattr, len, iter, next, aiter, anext, reversed, bool, str, format):
    _forward(f"__{_builtin.__name__}__", _builtin)
for _name in ("getitem", "setitem", "delitem", "contains", "or", "matmul", "truediv"):
    _forward(f"__{_name}__", getattr(operator, f"__{_name}__"))
for _name in ("enter", "exit", "aenter", "aexit"):
    _forward(f"__{_name}__")


def _target(proxy: Resource) -> Any:
    token = proxy._resource_token
    if (built := _built.get(token)) is None:
        with _building.setdefault(token, threading.RLock()):
            if (built := _built.get(token)) is None:
                built = _built[token] = _build(proxy._resource_factory), _running_loop()
    return built[0]


def _build(factory: Callable[[], object]) -> object:
    if inspect.iscoroutine(built := factory()):
        built.close()
        raise UsageError(
            "the factory of an `ab.resource` gave a coroutine. Build the object in plain code."
        )
    return built


def _running_loop() -> AbstractEventLoop | None:
    import asyncio  # Slow to import.

    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _wait(closing: Awaitable[object], home: AbstractEventLoop | None) -> None:
    """Awaits on the loop that built the object if that is free, since its sockets belong there."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    async def close() -> None:
        await closing

    here = _running_loop()
    if home is not None and home is not here and home.is_running():
        asyncio.run_coroutine_threadsafe(close(), home).result()
    elif here is None:
        asyncio.run(close())
    else:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, close()).result()


def _forget() -> None:
    """A forked child must neither use nor close its parent's connections."""
    _built.clear()
    _building.clear()


atexit.register(close_resources)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
