"""Steps: calls that are paid for once, and reused when their branch is replayed.

A call's key is a digest of its branch and its inputs, plus how often this attempt has made that
same call. Its position among other calls plays no part.
"""

from __future__ import annotations

import functools
import inspect
import math
import os
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from hashlib import blake2b
from time import perf_counter
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from anabranch.branch.attempt import CURRENT_BRANCH, CURRENT_STEP, Attempt
from anabranch.client.waiting import AWAITING, BLOCKING, Latch, Mode, drive
from anabranch.model.errors import BudgetError, UsageError
from anabranch.model.identity.fingerprint import Identifier, Incomparable
from anabranch.model.records import Cost, StepRecord, StepUse, add_cost
from anabranch.model.shipping import code
from anabranch.model.task import Call, freeze_arguments, pack_calls, thaw_arguments
from anabranch.model.validation import check_settings
from anabranch.model.values import codec

P = ParamSpec("P")
R = TypeVar("R")


class StepCall:
    """One call of a step. Without an attempt it is a plain call, an effect or an undo."""

    def __init__(self, attempt: Attempt | None, name: str, inputs: dict[str, bytes] | None) -> None:
        self.attempt, self.name, self.inputs = attempt, name, inputs
        self.outer = CURRENT_STEP.get()
        self.cost: Cost = {}
        self.inner: list[bytes] = []
        self.key = b""
        self.idempotency_key: str | None = None

    def claim_key(self, *, undoable: bool = False) -> None:
        attempt = self.attempt
        assert attempt is not None
        if self.inputs is None:
            self.key = os.urandom(20)
        else:
            # What was undone after an earlier run of the id must not be mistaken for this call.
            where = f"{attempt.scope.id}\0{self.name}\0{attempt.scope.runs * undoable}\0"
            identity = blake2b(
                where.encode() + b"".join(self.inputs.values()), digest_size=16
            ).digest()
            with attempt.scope.site.lock:
                count = attempt.occurrences.get(identity, 0)
                while (key := identity + count.to_bytes(4)) in attempt.steps:
                    count += 1
                attempt.occurrences[identity], attempt.steps[key] = count, None
            self.key = key
        attempt.steps[self.key] = None
        self.idempotency_key = self.key.hex()

    def reuse(self) -> StepRecord | None:
        """The earlier call with this key, now counted as used, if there is one."""
        attempt = self.attempt
        assert attempt is not None
        memory = attempt.scope.memory
        step = memory.recall(self.key)
        if step is not None:
            self.inner = step.inner
            attempt.steps.update(dict.fromkeys(step.inner))
            for key in (self.key, *step.inner):
                add_cost(self.cost, memory.steps[key].cost)
            attempt.uses.append(StepUse(self.name, True, self.cost))
            self._tell_outer()
        return step

    def begin(self) -> None:
        """Raise unless the call may be paid for now."""
        attempt = self.attempt
        assert attempt is not None
        scope = attempt.scope
        if self.outer is None:
            scope.before_paying(attempt, self.name, self.key)
        _check_budget(self.name, scope.site.budget, scope.site.spent(), "the runtime")
        for id, budget in scope.budgets.items():
            _check_budget(self.name, budget, scope.memory.spent(id), f"branch {id!r}")

    def give_back_key(self) -> None:
        """The call did not finish, so that trying it again is the same call."""
        assert self.attempt is not None
        self.attempt.steps.pop(self.key, None)
        self.attempt.occurrences.pop(self.key[:16], None)

    def finish(self, result: bytes | None, undo: bytes | None = None) -> Latch | None:
        """Record the call; without a result, only its cost. Give what to wait for, if anything."""
        attempt = self.attempt
        assert attempt is not None
        scope, inputs = attempt.scope, self.inputs or {}
        earlier = scope.memory.superseded(scope.id, self.name, attempt.steps)
        changed = [name for name in inputs if earlier and earlier.inputs.get(name) != inputs[name]]
        attempt.uses.append(StepUse(self.name, False, self.cost, changed))
        if result is None:
            was_used = self.key in attempt.steps
            attempt.steps.pop(self.key, None)
            self.key = os.urandom(20)
            if was_used:
                attempt.steps[self.key] = None
        if self.key in attempt.steps:
            self._tell_outer()
        step = StepRecord(
            self.key, self.name, scope.id, result, self.cost, inputs, self.inner, undo
        )
        return scope.site.record_step(scope, step)

    def _tell_outer(self) -> None:
        if self.outer is not None:
            self.outer.inner += (self.key, *self.inner)


def _check_budget(name: str, budget: Cost, spent: Cost, whose: str) -> None:
    for unit, cap in budget.items():
        if spent.get(unit, 0) >= cap or math.isclose(spent.get(unit, 0), cap):
            raise BudgetError(
                f"the step {name!r} cannot run: {whose} has spent {spent.get(unit, 0):g} {unit} "
                f"of its budget of {cap:g}. Raise the budget to go on."
            )


def current_attempt() -> Attempt | None:
    branch = CURRENT_BRANCH.get()
    return None if branch is None else branch._attempt


async def call_step(
    mode: Mode,
    fn: Callable[..., Any],
    undo: Callable[..., Any] | None,
    identifier: Identifier,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    attempt, name = current_attempt(), getattr(fn, "__name__", "step")
    if attempt is None:
        return await _invoke(StepCall(None, name, None), fn, args, kwargs, mode)
    attempt.check_signal()
    attempt.wary = True
    call = StepCall(attempt, name, _inputs(identifier, name, args, kwargs))
    call.claim_key(undoable=undo is not None)
    memory, telemetry = attempt.scope.memory, attempt.scope.site.telemetry
    span: AbstractContextManager[Callable[[bool, Cost], None]]
    span = telemetry.step(name) if telemetry is not None else _UNTRACED
    began, earlier = perf_counter(), None
    with span as describe:
        try:
            while (flight := memory.flying.get(call.key)) is not None:
                await mode.wait(flight)
            if (earlier := call.reuse()) is not None:
                raw = earlier.result
            else:
                raw = await _pay(call, fn, undo, identifier, args, kwargs, mode)
        except BaseException:
            call.give_back_key()
            raise
        finally:
            describe(earlier is not None, call.cost)
            if call.outer is None:
                attempt.step_seconds += perf_counter() - began
    if call.outer is None:
        attempt.check_signal()
    assert raw is not None
    return codec.decode(raw)


_UNTRACED = nullcontext(lambda reused, cost: None)


async def _pay(
    call: StepCall,
    fn: Callable[..., Any],
    undo: Callable[..., Any] | None,
    identifier: Identifier,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    mode: Mode,
) -> bytes:
    attempt, key = call.attempt, call.key
    assert attempt is not None
    # An undo that cannot travel is found out before there is anything to undo.
    undoing = Call(code.pack(undo), freeze_arguments(args, kwargs)) if undo else None
    call.begin()
    flight = attempt.scope.site.take_off(attempt, key, undoable=undo is not None)
    try:
        try:
            result = await _invoke(call, fn, args, kwargs, mode)
            raw = codec.encode(result, f"the result of the step {call.name!r}")
        except BaseException:
            call.give_back_key()
            call.finish(None)
            raise
        if undoing is not None:
            frozen, keywords = thaw_arguments(undoing.arguments)
            undoing.arguments = freeze_arguments((result, *frozen), keywords)
        reusable = call.inputs is not None and _unchanged(call, identifier, args, kwargs)
        stored = call.finish(raw if reusable else None, undoing and pack_calls(undoing))
    finally:
        attempt.scope.site.land(attempt, key, flight, undoable=undo is not None)
    if stored is not None:
        await mode.wait(stored)
    return raw


async def _invoke(
    call: StepCall,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    mode: Mode,
) -> Any:
    token = CURRENT_STEP.set(call)
    try:
        result = fn(*args, **kwargs)
        return await result if mode is AWAITING else result
    finally:
        CURRENT_STEP.reset(token)


_warned: set[str] = set()


def _inputs(
    identifier: Identifier, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, bytes] | None:
    try:
        return identifier.inputs(args, kwargs)
    except Incomparable as error:
        _warn_once(name, str(error))
        return None


def _unchanged(
    call: StepCall, identifier: Identifier, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    before, after = call.inputs or {}, _inputs(identifier, call.name, args, kwargs)
    if after is not None and after != before:
        changed = [name for name in after if after[name] != before.get(name)]
        _warn_once(call.name, f"it changed its own input {', '.join(changed)}")
    return after == before


def _warn_once(name: str, reason: str) -> None:
    if name not in _warned:
        _warned.add(name)
        warnings.warn(
            f"the step {name!r} will run again on every replay: {reason}. "
            "Say what counts as its inputs with @ab.step(key=...).",
            RuntimeWarning,
            stacklevel=2,
        )


# A wrapper that travels by value takes along copies of the globals that it names: only functions.
def _call_plain(*call: Any) -> Any:
    return drive(call_step(BLOCKING, *call))


def _call_async(*call: Any) -> Any:
    return call_step(AWAITING, *call)


class _Decorator(Protocol):
    def __call__(self, fn: Callable[P, R], /) -> Callable[P, R]: ...


@overload
def step(fn: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def step(
    *,
    undo: Callable[..., Any] | None = None,
    key: Callable[..., Any] | None = None,
    version: object = None,
) -> _Decorator: ...
def step(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    undo: Callable[..., Any] | None = None,
    key: Callable[..., Any] | None = None,
    version: object = None,
) -> Any:
    """Mark an expensive call, so that a replay with the same inputs gets the earlier result.

    `key(*args, **kwargs)` says what counts as the inputs, and `version` stands in for the code.
    `undo(result, *args, **kwargs)` runs for each finished call that no merged attempt used.
    """
    for name, given in ("its function", fn), ("undo", undo), ("key", key):
        if given is not None and not callable(given):
            raise UsageError(f"ab.step: {name} must be callable, not {given!r:.80}")
    if fn is None:
        return functools.partial(step, undo=undo, key=key, version=version)
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise UsageError(f"the step {fn.__name__!r} is a generator. Return a list from it instead.")
    identifier = Identifier(fn, key, version)

    def plain(*args: Any, **kwargs: Any) -> Any:
        return _call_plain(fn, undo, identifier, args, kwargs)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await _call_async(fn, undo, identifier, args, kwargs)

    wrapper = functools.wraps(fn)(awaited if inspect.iscoroutinefunction(fn) else plain)
    vars(wrapper)["version"] = version  # Part of the inputs of any step that calls this one.
    return wrapper


def charge(**cost: float) -> None:
    """Report what the running step costs, in any units: `ab.charge(usd=0.01, tokens=500)`."""
    if not all(type(amount) in (int, float) and 0 <= amount < math.inf for amount in cost.values()):
        check_settings("ab.charge", {"cost": cost})
    amounts = {unit: float(amount) for unit, amount in cost.items()}
    if (call := CURRENT_STEP.get()) is not None:
        add_cost(call.cost, amounts)
    elif (attempt := current_attempt()) is not None:
        attempt.check_signal()
        call = StepCall(attempt, "(outside a step)", None)
        call.claim_key()
        call.cost = amounts
        call.finish(None)


def idempotency_key() -> str:
    """In a step, an effect or an undo: a string that is the same each time that call is tried."""
    call = CURRENT_STEP.get()
    if call is None:
        raise UsageError("ab.idempotency_key() works only inside a step, an effect or an undo")
    call.idempotency_key = call.idempotency_key or os.urandom(20).hex()
    return call.idempotency_key
