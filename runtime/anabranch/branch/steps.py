"""Steps: functions that are paid for once, and reused when their branch is replayed."""

from __future__ import annotations

import functools
import math
import os
import warnings
from collections.abc import Callable
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from anabranch.branch.attempt import CURRENT_STEP
from anabranch.branch.calls import Measured, StepCall, current_attempt
from anabranch.client.waiting import AWAITING, BLOCKING, Mode, drive
from anabranch.model.errors import UsageError
from anabranch.model.identity.fingerprint import Identifier, Incomparable
from anabranch.model.identity.imports import Imports
from anabranch.model.records import add_cost
from anabranch.model.shipping import code
from anabranch.model.task import Call, freeze_arguments, pack_calls, thaw_arguments
from anabranch.model.validation import check_not_async, check_settings
from anabranch.model.values import codec

P = ParamSpec("P")
R = TypeVar("R")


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
        call = StepCall(None, name, None)
        if (outer := call.outer) is not None and outer.idempotency_key:  # In an effect or an undo.
            outer.inner.append(b"")
            call.idempotency_key = f"{outer.idempotency_key}-{len(outer.inner)}"
        return await _invoke(call, fn, args, kwargs, mode)
    attempt.check_signal()
    inputs, imports = _inputs(identifier, name, args, kwargs)
    call = StepCall(attempt, name, inputs)
    call.claim_key(undoable=undo is not None)
    with Measured(call):
        memory = attempt.scope.memory
        while True:
            if (flight := memory.flying.get(call.key)) is not None:
                await mode.wait(flight)
            elif imports and (old := memory.recall(call.key)) and not imports.are_as_in(old.inputs):
                call.claim_key(undoable=undo is not None)  # That key is another call's.
                del attempt.steps[old.key]
            else:
                break
        if (earlier := call.reuse()) is not None:
            raw = earlier.result
        else:
            raw = await _pay(call, fn, undo, identifier, imports, args, kwargs, mode)
    assert raw is not None
    return codec.decode(raw)


async def _pay(
    call: StepCall,
    fn: Callable[..., Any],
    undo: Callable[..., Any] | None,
    identifier: Identifier,
    imports: Imports | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    mode: Mode,
) -> bytes:
    attempt, key = call.attempt, call.key
    assert attempt is not None
    # An undo that cannot travel is found out before there is anything to undo.
    undoing = Call(code.pack(undo), freeze_arguments(args, kwargs)) if undo else None
    imported = _imported(call, imports)
    call.begin()
    flight = attempt.scope.site.take_off(attempt, key, undoable=undo is not None)
    try:
        try:
            result = await _invoke(call, fn, args, kwargs, mode)
            raw = _encode(result, call.name)
        except BaseException:
            call.fail()
            raise
        if undoing is not None:
            frozen, keywords = thaw_arguments(undoing.arguments)
            undoing.arguments = freeze_arguments((result, *frozen), keywords)
        reusable = _settle_inputs(call, identifier, imported, args, kwargs)
        stored = call.finish(raw if reusable else None, pack_calls(undoing) if undoing else None)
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


def _encode(result: object, name: str) -> bytes:
    if type(result) is CoroutineType:
        result.close()
        raise UsageError(
            f"the step {name!r} returned a coroutine. Make the step, and any decorator under "
            "`ab.step`, an `async def` that awaits it."
        )
    if type(result) in (GeneratorType, AsyncGeneratorType):
        raise UsageError(f"the step {name!r} returned a generator. Return a list instead.")
    return codec.encode(result, f"the result of the step {name!r}")


_warned: set[str] = set()


def _inputs(
    identifier: Identifier, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[dict[str, bytes] | None, Imports | None]:
    try:
        return identifier.inputs(args, kwargs)
    except Incomparable as error:
        _warn_once(name, str(error))
        return None, None


def _imported(call: StepCall, imports: Imports | None) -> dict[str, bytes] | None:
    try:
        return imports.parts() if imports else {}
    except Incomparable as error:
        _warn_once(call.name, str(error))
        return None


def _settle_inputs(
    call: StepCall,
    identifier: Identifier,
    imported_before: dict[str, bytes] | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> bool:
    """Adds what a finished call imported to its inputs. Says whether it left them as they were."""
    if call.inputs is None or imported_before is None:
        return False
    after, imports = _inputs(identifier, call.name, args, kwargs)
    if after is None or (imported := _imported(call, imports)) is None:
        return False
    before = call.inputs
    if imported:  # A module that the call was the first to load had no earlier state.
        before = call.inputs = before | {
            label: imported_before.get(label, part) for label, part in imported.items()
        }
        after |= imported
    if after != before:
        changed = [name for name in before | after if after.get(name) != before.get(name)]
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
    check_not_async("ab.step", "key", key)
    if fn is None:
        return functools.partial(step, undo=undo, key=key, version=version)
    _, _, is_async = code.describe(fn)
    identifier = Identifier(fn, key, version)

    def plain(*args: Any, **kwargs: Any) -> Any:
        return _call_plain(fn, undo, identifier, args, kwargs)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await _call_async(fn, undo, identifier, args, kwargs)

    wrapper = functools.wraps(fn)(awaited if is_async else plain)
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
