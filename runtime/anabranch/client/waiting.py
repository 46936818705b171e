"""Lets one coroutine serve plain and async callers.

Code that may wait is written once, as a coroutine that takes a `Mode`. Under `BLOCKING` it never
suspends, so `drive` runs it to its end on the calling thread.
"""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar

from anabranch.client.loop import call_on, on_shared_loop, shared_loop

T = TypeVar("T")


class Latch:
    """Set once, from any thread. Each subscriber is called once."""

    __slots__ = ("_callbacks", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._callbacks: list[Callable[[], object]] = []

    def set(self) -> None:
        self.is_set = True
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            callback()

    def subscribe(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)
        if self.is_set:
            self.set()

    def unsubscribe(self, callback: Callable[[], object]) -> None:
        with suppress(ValueError):
            self._callbacks.remove(callback)


class Mode(Protocol):
    async def wait(self, latch: Latch, timeout: float | None = None) -> bool:
        """Whether the latch was set in time."""

    async def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Call a function that may be plain or async, and slow."""

    async def finish(self, awaitable: Awaitable[T]) -> T: ...

    async def breathe(self) -> None:
        """Let an event loop run, in the middle of long work."""


class _Blocking:
    async def wait(self, latch: Latch, timeout: float | None = None) -> bool:
        if latch.is_set:
            return True
        gate = threading.Lock()
        gate.acquire()
        latch.subscribe(gate.release)
        seconds = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
        if not gate.acquire(timeout=seconds):
            latch.unsubscribe(gate.release)
        return latch.is_set

    async def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        result = fn(*args)
        return await self.finish(result) if inspect.isawaitable(result) else result

    async def finish(self, awaitable: Awaitable[T]) -> T:
        assert not on_shared_loop()
        future = asyncio.run_coroutine_threadsafe(_caught(awaitable), shared_loop())
        result, error = future.result()
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    async def breathe(self) -> None:
        pass


async def _caught(awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    try:
        return await awaitable, None
    except BaseException as error:
        return None, error


class _Awaiting:
    async def wait(self, latch: Latch, timeout: float | None = None) -> bool:
        if latch.is_set:
            return True
        loop = asyncio.get_running_loop()
        future: asyncio.Future[None] = loop.create_future()
        resolve = partial(_resolve, future)
        wake = partial(call_on, loop, resolve)
        latch.subscribe(wake)
        timer = None if timeout is None else loop.call_later(timeout, resolve)
        try:
            await future
        finally:
            if not latch.is_set:
                latch.unsubscribe(wake)
            if timer is not None:
                timer.cancel()
        return latch.is_set

    async def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        is_async = inspect.iscoroutinefunction(fn)
        result = fn(*args) if is_async else await asyncio.to_thread(fn, *args)
        return await result if inspect.isawaitable(result) else result

    async def finish(self, awaitable: Awaitable[T]) -> T:
        return await awaitable

    async def breathe(self) -> None:
        await asyncio.sleep(0)


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


BLOCKING: Mode = _Blocking()
AWAITING: Mode = _Awaiting()


def drive(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that was given `BLOCKING`."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking coroutine suspended")
