"""One paid call of a branch: its key, its reuse, its budget and its record.

A call's key is a digest of its branch and its inputs, plus how often this attempt has made that
same call. Its position among other calls plays no part.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from hashlib import blake2b
from time import perf_counter
from types import TracebackType

from anabranch.branch.attempt import CURRENT_BRANCH, CURRENT_STEP, Attempt
from anabranch.client.waiting import Latch
from anabranch.model.errors import BudgetError
from anabranch.model.records import Cost, StepRecord, StepUse, add_cost

_UNTRACED: AbstractContextManager[Callable[[bool, Cost], None]]
_UNTRACED = nullcontext(lambda reused, cost: None)


class StepCall:
    """One call of a step. Without an attempt it is a plain call, an effect or an undo."""

    reused = False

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
        attempt.wary = True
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
                while _is_taken(key := identity + count.to_bytes(4), attempt):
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
            self.reused, self.inner = True, step.inner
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

    def fail(self) -> None:
        """No result came of the call, but what it cost still counts."""
        self.give_back_key()
        self.finish(None)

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


class Measured:
    """Traces and times a call, as a `with` block. If that raises, a new try is the same call."""

    def __init__(self, call: StepCall, seconds_ago: float = 0.0) -> None:
        assert call.attempt is not None
        self._call, self._attempt, self._began = call, call.attempt, perf_counter() - seconds_ago
        telemetry = call.attempt.scope.site.telemetry
        self._span = telemetry.step(call.name, seconds_ago) if telemetry is not None else _UNTRACED

    def __enter__(self) -> None:
        self._describe = self._span.__enter__()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        at: TracebackType | None,
    ) -> None:
        call, attempt = self._call, self._attempt
        if error is not None:
            call.give_back_key()
        self._describe(call.reused, call.cost)
        self._span.__exit__(kind, error, at)
        if call.outer is None:
            attempt.step_seconds += perf_counter() - self._began
            if error is None:
                attempt.check_signal()


def _is_taken(key: bytes, attempt: Attempt) -> bool:
    """Whether the attempt has used this call, or a call inside it that has an undo."""
    known = attempt.scope.memory.steps
    inner = known[key].inner if key in known else ()
    return key in attempt.steps or any(
        it in attempt.steps and it in known and known[it].undo for it in inner
    )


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
