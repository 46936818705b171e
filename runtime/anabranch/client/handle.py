"""A branch that has been started, as its parent holds it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Generator, Iterable
from functools import partial
from numbers import Real
from time import monotonic
from typing import Any, Generic, NoReturn, Self, TypeVar

from anabranch.client.waiting import AWAITING, BLOCKING, Latch, Mode, drive
from anabranch.model.errors import TravelError, UsageError
from anabranch.model.outcome import Outcome

T_co = TypeVar("T_co", covariant=True)
H = TypeVar("H", bound="Handle[Any]")


class Handle(Generic[T_co]):
    """A running branch. `await handle` gives its value."""

    __slots__ = ("_outcome", "id")

    id: str
    _outcome: Outcome[T_co] | None

    def result(self, timeout: float | None = None) -> T_co:
        """The value, once merged. Raises if the branch did not merge."""
        return ((timeout is None and self._outcome) or self.outcome(timeout)).unwrap()

    def outcome(self, timeout: float | None = None) -> Outcome[T_co]:
        """How the branch ended. A wait that runs out raises `TimeoutError`, and it runs on."""
        return (timeout is None and self._outcome) or drive(self._ended(BLOCKING, timeout))

    async def aoutcome(self, timeout: float | None = None) -> Outcome[T_co]:
        return (timeout is None and self._outcome) or await self._ended(AWAITING, timeout)

    def done(self) -> bool:
        return self._poll() is None

    def cancel(self) -> None:
        """Ask that the branch not merge. It may be too late, and the outcome will tell."""
        raise NotImplementedError

    def __await__(self) -> Generator[Any, None, T_co]:
        outcome = self._outcome or (yield from self._ended(AWAITING, None).__await__())
        return outcome.unwrap()

    def __repr__(self) -> str:
        return f"<Handle {self.id!r}: {self._outcome.status if self._outcome else 'running'}>"

    def __reduce__(self) -> NoReturn:
        raise TravelError("a handle stays with its parent. Pass its result, or use after=handle.")

    def _poll(self) -> Latch | None:
        """Take the branch as far as it goes without waiting. Give what to wait for, if anything."""
        raise NotImplementedError

    async def _wait(self, latch: Latch, mode: Mode, timeout: float | None) -> bool:
        return await mode.wait(latch, timeout)

    async def _ended(self, mode: Mode, timeout: float | None) -> Outcome[T_co]:
        deadline = None if timeout is None else _deadline(timeout)
        while self._outcome is None and (latch := self._poll()) is not None:
            if not await self._wait(latch, mode, deadline and deadline - monotonic()):
                raise TimeoutError(f"branch {self.id!r} is still running after {timeout} s")
        assert self._outcome is not None
        return self._outcome


def _deadline(timeout: object) -> float:
    if not isinstance(timeout, Real) or math.isnan(timeout):
        raise UsageError(f"timeout must be a number of seconds or None, not {timeout!r:.80}")
    return monotonic() + float(timeout)


class as_completed(Generic[H]):
    """Yields the handles as they end, in a `for` or an `async for`."""

    def __init__(self, handles: Iterable[H], timeout: float | None = None) -> None:
        listed = list(handles) if isinstance(handles, Iterable) else None
        if listed is None or not all(isinstance(handle, Handle) for handle in listed):
            raise UsageError("as_completed takes a list of the handles that submit and groups give")
        self._left = dict.fromkeys(listed)
        self._stirred = deque(self._left)
        self._deadline = None if timeout is None else _deadline(timeout)
        self._news = Latch()

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> H:
        if not self._left:
            raise StopIteration
        return drive(self._next(BLOCKING))

    async def __anext__(self) -> H:
        if not self._left:
            raise StopAsyncIteration
        return await self._next(AWAITING)

    async def _next(self, mode: Mode) -> H:
        while True:
            self._news = Latch()
            while self._stirred:
                handle = self._stirred.popleft()
                latch = handle._poll()
                if latch is None:
                    del self._left[handle]
                    return handle
                latch.subscribe(partial(self._stir, handle))
            timeout = self._deadline and self._deadline - monotonic()
            if not await next(reversed(self._left))._wait(self._news, mode, timeout):
                raise TimeoutError(f"{len(self._left)} branches are still running")

    def _stir(self, handle: H) -> None:
        self._stirred.append(handle)
        self._news.set()
