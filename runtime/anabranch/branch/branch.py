"""The mapping that user code reads and writes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Mapping, MutableMapping
from contextvars import Token
from decimal import Decimal
from types import TracebackType
from typing import Any, NoReturn, Self

from anabranch.branch.attempt import CURRENT_BRANCH, Attempt
from anabranch.branch.closing import gather_in, judge
from anabranch.branch.family import Family
from anabranch.branch.launcher import CANCELLED
from anabranch.branch.parent import Parent
from anabranch.client.handle import Handle
from anabranch.client.waiting import AWAITING, BLOCKING, Mode, drive
from anabranch.model.errors import TravelError, UsageError
from anabranch.model.outcome import Outcome
from anabranch.model.proposal import Effect, Proposal
from anabranch.model.records import AttemptRecord
from anabranch.model.rules import encode_limit
from anabranch.model.task import (
    Call,
    Contract,
    Options,
    freeze_call,
    held_options,
    identified,
    pack_calls,
    thaw_arguments,
    unpack_calls,
)
from anabranch.model.validation import check_key
from anabranch.model.values import codec, operations

_MISSING: Any = object()


class Branch(Parent, MutableMapping[str, Any]):
    """A snapshot plus its own writes. What it reads is checked again when it merges."""

    __slots__ = ("__weakref__", "_attempt")

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @property
    def id(self) -> str:
        return self._attempt.scope.id

    @property
    def attempt(self) -> int:
        return self._attempt.number

    @property
    def revision(self) -> int:
        return self._attempt.view.revision

    @property
    def epoch(self) -> int:
        return self._attempt.view.epoch

    @property
    def _open(self) -> Attempt:
        attempt = self._attempt
        if attempt.wary:
            attempt.guard()
        return attempt

    def __getitem__(self, key: str) -> Any:
        attempt = self._attempt
        if attempt.wary:
            attempt.guard()
        with attempt.lock:
            value = attempt.value(check_key(key), _MISSING)
        if value is _MISSING:
            raise KeyError(key)
        return value

    def get(self, key: str, default: Any = None) -> Any:
        with self._attempt.lock:
            return self._open.value(check_key(key), default)

    def __setitem__(self, key: str, value: Any) -> None:
        attempt = self._attempt
        if attempt.wary:
            attempt.guard()
        with attempt.lock:
            attempt.set_value(check_key(key), value)

    def update(self, other: Any = (), /, **more: Any) -> None:
        for key, value in (
            other if type(other) is dict and not more else dict(other, **more)
        ).items():
            self[key] = value

    def __delitem__(self, key: str) -> None:
        with self._attempt.lock:
            if key not in self:
                raise KeyError(key)
            self._attempt.write(check_key(key), None)

    def __contains__(self, key: object) -> bool:
        with self._attempt.lock:
            return self._open.exists(check_key(key))

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys(""))

    def __len__(self) -> int:
        return len(self._keys(""))

    def _keys(self, prefix: str) -> list[str]:
        with self._attempt.lock:
            return self._open.keys(check_key(prefix, "prefix"))

    def __bool__(self) -> bool:
        """Always true, so that `if b:` does not depend on every key."""
        return True

    def clear(self) -> None:
        with self._attempt.lock:
            for key in self._keys(""):
                self._attempt.write(key, None)

    def scan(self, prefix: str = "") -> dict[str, Any]:
        """The keys under the prefix, in order, with their values."""
        with self._attempt.lock:
            return {key: self._attempt.value(key, None) for key in self._keys(prefix)}

    def at_least(self, key: str, n: float | Decimal) -> bool:
        """Whether the number (0 if absent) is at least `n`. Only the answer must stay the same."""
        return self._bound(key, n, True)

    def at_most(self, key: str, n: float | Decimal) -> bool:
        """Whether the number (0 if absent) is at most `n`. Only the answer must stay the same."""
        return self._bound(key, n, False)

    def _bound(self, key: str, n: float | Decimal, at_least: bool) -> bool:
        with self._attempt.lock:
            answer = self._open.bound(check_key(key), encode_limit(n), at_least)
        if answer is None:
            raise UsageError(f"{key!r} is not a number, so it has no bound")
        return answer

    def add(self, key: str, n: float | Decimal) -> None:
        """Add to the number as it is at the merge."""
        if operations.within(codec.encode(n), codec.encode(0), True) is None:
            raise UsageError(f"add takes a number, not {n!r:.80}")
        self._defer(key, operations.ADD, n)

    def append(self, key: str, item: Any) -> None:
        """Append to the list as it is at the merge."""
        self._defer(key, operations.APPEND, item)

    def patch(self, key: str, fields: Mapping[Any, Any]) -> None:
        """Set these fields of the dict as it is at the merge. It conflicts field by field."""
        if not isinstance(fields, Mapping):
            raise UsageError(f"patch takes a dict of fields, not {fields!r:.80}")
        self._defer(key, operations.PATCH, dict(fields))

    def _defer(self, key: str, kind: int, operand: Any) -> None:
        with self._attempt.lock:
            self._open.defer_value(check_key(key), kind, operand)

    def after_commit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """Call `fn(*args)` once the top-level branch has merged: in order, at least once."""
        attempt, call = self._open, freeze_call(fn, args, kwargs)
        packed = pack_calls(call)
        attempt.grow(len(packed))
        attempt.effects.append(Effect(call.code.name, packed))

    def branch(self, *, tag: str | None = None, contract: Contract | None = None) -> HeldBranch:
        """A branch of this one, in the caller's hands."""
        parent, options = self._open, held_options(tag, contract)
        child, attempt = Family.of(parent).hold(options)

        async def merge(mode: Mode) -> Outcome[Any]:
            proposal = attempt.conclude(codec.encode(None), judge(attempt))
            child.launcher.deliver(proposal, AttemptRecord(0, 0, 0, attempt.uses))
            return child.outcome()

        return HeldBranch(attempt, options, merge, parent.observe_loosely)

    def _start(self, call: Call, after: Handle[Any] | None) -> Handle[Any]:
        return Family.of(self._open).spawn(call, after)

    def _start_watching(self, call: Call, after: Handle[Any] | None) -> Handle[Any]:
        return Family.of(self._open).spawn(call, after, watches=True)

    def _start_gather(self, call: Call, after: Handle[Any] | None) -> Handle[Any]:
        (members,), _ = thaw_arguments(call.arguments)
        return Family.of(self._open).spawn(call, after, members=unpack_calls(members))

    def _identified(self, call: Call, fn: Callable[..., Any]) -> Call:
        return identified(call, fn)

    def __repr__(self) -> str:
        return f"<Branch {self.id!r}, attempt {self.attempt} on revision {self.revision}>"

    def __reduce__(self) -> NoReturn:
        raise TravelError(
            "a branch cannot be stored or sent. Pass the values that you read from it."
        )


class HeldBranch(Branch):
    """A branch in its caller's hands. As a `with` block it merges on exit, or raises."""

    __slots__ = ("_discard", "_merge", "_token")
    _token: Token[Branch | None]

    def __init__(
        self,
        attempt: Attempt,
        options: Options,
        merge: Callable[[Mode], Awaitable[Outcome[None]]],
        discard: Callable[[Proposal], None],
    ) -> None:
        super().__init__(attempt)
        attempt.contract, attempt.tag = options.contract, options.tag or attempt.tag
        self._merge, self._discard = merge, discard

    def merge(self) -> Outcome[None]:
        """Try to merge, once. It is never replayed."""
        return drive(self._finish(BLOCKING))

    async def amerge(self) -> Outcome[None]:
        return await self._finish(AWAITING)

    def discard(self) -> None:
        """Drop it. This does nothing if it has ended."""
        attempt = self._attempt
        if not attempt.over:
            if attempt.family is not None:
                attempt.family.close()
            self._discard(attempt.conclude(None, CANCELLED))

    async def _finish(self, mode: Mode) -> Outcome[None]:
        attempt = self._open
        await gather_in(attempt, mode)
        return await self._merge(mode)

    async def _exit(self, error: BaseException | None, mode: Mode) -> None:
        CURRENT_BRANCH.reset(self._token)
        try:
            if error is None and not self._attempt.over:
                (await self._finish(mode)).unwrap()
        finally:
            self.discard()

    def __enter__(self) -> Self:
        self._attempt.check_signal()
        self._token = CURRENT_BRANCH.set(self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        drive(self._exit(error, BLOCKING))

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        await self._exit(error, AWAITING)


def current() -> Branch:
    """The branch that this code runs in."""
    branch = CURRENT_BRANCH.get()
    if branch is None:
        raise UsageError(
            "ab.current() was called outside a branch. "
            "A thread that a branch starts needs contextvars.copy_context().run."
        )
    return branch
