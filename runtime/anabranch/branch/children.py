"""A branch's children. Each runs on a guess, its parent's view, and merges when it is waited for.

Invariant: a child's outcome is what it would be had it run at the moment of that wait, and whatever
the parent can learn from the outcome has joined the parent's observations.
"""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from anabranch.branch.attempt import Attempt
from anabranch.branch.site import Order, Stop
from anabranch.client.handle import Handle
from anabranch.client.loop import on_shared_loop
from anabranch.client.waiting import BLOCKING, Latch, Mode
from anabranch.model.errors import LimitError, UsageError, reused_id_error
from anabranch.model.failure import capture
from anabranch.model.limits import BRANCH_DEPTH_MAX
from anabranch.model.messages import Fork, Guess
from anabranch.model.outcome import Outcome
from anabranch.model.proposal import Ending, Proposal
from anabranch.model.records import AttemptRecord, Failure, Mismatch, Phantom, Stored, Verdict
from anabranch.model.task import NO_OPTIONS, Call, Options
from anabranch.state.rebase import any_key, rebase
from anabranch.state.views import Overlay, View

if TYPE_CHECKING:
    from anabranch.telemetry import BranchSpan

T_co = TypeVar("T_co", covariant=True)

_FORKS_ALWAYS_EXACT = 64

logger = logging.getLogger("anabranch")
CANCELLED = Ending("cancelled", Failure("CancelledError", "its parent cancelled it."))


class Family:
    """The children of one attempt."""

    def __init__(self, parent: Attempt) -> None:
        self.parent = parent
        self.lock = parent.lock
        self.children: dict[str, Child[Any]] = {}
        self.held: list[Attempt] = []  # Those in the parent's own hands.
        self._occurrences: Counter[bytes] = Counter()

    @classmethod
    def of(cls, parent: Attempt) -> Family:
        if parent.scope.depth >= BRANCH_DEPTH_MAX:
            raise LimitError(
                f"branches are nested {BRANCH_DEPTH_MAX} deep, which is the limit. "
                "Look for a recursion without an end, or use a loop."
            )
        with parent.scope.site.lock:
            parent.family = parent.family or cls(parent)
            return parent.family

    def name_child(self, name: str, digest: bytes) -> str:
        """An id from parent, task and occurrence, so that a replay finds the child's steps."""
        self._occurrences[digest] += 1
        return f"{self.parent.scope.id}/{name}-{digest.hex()}-{self._occurrences[digest]}"

    def fork(self, *, exact: bool) -> View:
        """The view for a new child. Looking for changes in place is rationed in a wide fan-out:
        a child that misses one is replayed when it merges."""
        count = len(self.children)
        if exact or count < _FORKS_ALWAYS_EXACT or count.bit_count() == 1:
            self.parent.sync()
        return self.parent.preview()

    def spawn(
        self, call: Call, after: Handle[Any] | None = None, *, stays_near: bool = False
    ) -> Child[Any]:
        if after is not None and not (isinstance(after, Child) and after.family is self):
            raise UsageError(f"after takes a handle from the same parent, not {after!r:.80}")
        options = call.options or NO_OPTIONS
        with self.lock:
            if options.id is None:
                id = self.name_child(call.code.name, call.digest())
            elif (same := self.children.get(id := f"{self.parent.scope.id}/{options.id}")) and (
                not same.ended or same.outcome().merged
            ):
                if same.options.arguments != options.arguments:
                    raise reused_id_error(options.id)
                if after is not None and after.follows(same):
                    raise UsageError(f"a cycle of after: {options.id!r} would wait for itself")
                return same
            child: Child[Any] = Child(self, id, options, call, after)
            self.children[id] = child
            child.start(stays_near)
        return child

    async def gather_in(self, mode: Mode) -> None:
        """Merge the children that were not waited for, in the order of their submission."""
        for child in list(self.children.values()):
            if not child.ended:
                outcome = await child._ended(mode, None)
                if outcome.status not in ("committed", "rebased", "cancelled"):
                    logger.warning("nobody waited for a child that did not merge: %r", outcome)

    def close(self) -> None:
        for attempt in self.held:
            if not attempt.over:
                self.parent.observe_loosely(attempt.conclude(None, CANCELLED))
        self.dismiss(at_once=not self.parent.signalled)

    def dismiss(self, at_once: bool) -> None:
        for attempt in self.held:
            if not attempt.over:
                attempt.signal(at_once=at_once)
        for child in list(self.children.values()):
            child.dismiss(at_once)


class Child(Handle[T_co]):
    def __init__(
        self, family: Family, id: str, options: Options, call: Call | None, after: Child[Any] | None
    ) -> None:
        """Without a `call` it is in its parent's hands, and gets its proposal by `deliver`."""
        self.id, self._outcome = id, None
        self.family, self.options, self._call = family, options, call
        self._after: Child[Any] | None = after
        self.view = self._truth = family.fork(exact=call is None)
        self._written_before = len(family.parent.changes)
        self.proposal: Proposal | None = None
        self.finished: Latch = Latch()
        self.finished_at = 0.0
        self.attempts = 0
        self.in_order = False  # In a gather: it may overwrite the others, and `same` is no excuse.
        self.replays = options.replays
        self._record: AttemptRecord | None = None
        self._causes: list[Mismatch] = []
        self._bases: dict[str, Stored] = {}
        self._drafted = Latch()
        self._draft: dict[str, Stored] | None = None
        self._legacy: dict[str, Stored] = {}  # What it and its predecessors merged.
        self._stop: Stop | None = None
        self._stays_near = self._started = self._dismissed = self._late = False
        self._timer: threading.Timer | None = None
        self._span: BranchSpan | None = None

    @property
    def ended(self) -> bool:
        return self._outcome is not None

    def follows(self, other: Child[Any]) -> bool:
        before: Child[Any] | None = self
        while before is not None and before is not other:
            before = before._after
        return before is other

    def start(self, stays_near: bool) -> None:
        self._stays_near, telemetry = stays_near, self.family.parent.scope.site.telemetry
        if telemetry is not None and self._call is not None:
            self._span = telemetry.branch(self.id, self.options.name or self._call.code.name)
        if self._after is None or self._after.ended:
            if self._after is None or self._after.outcome().merged:
                self.run(self.view)
        else:
            self._after._drafted.subscribe(self._start_on_draft)

    def _start_on_draft(self) -> None:
        draft = self._after._draft if self._after else None
        if draft is not None:
            self._run_unless_started(Overlay(self.view, draft))

    def _run_unless_started(self, view: View) -> None:
        with self.family.parent.scope.site.lock:
            if not self.attempts:
                self.run(view)

    def run(self, view: View) -> None:
        """Start an attempt."""
        assert self._call is not None
        parent, budget = self.family.parent, self.options.budget
        scope = parent.scope
        with scope.site.lock:
            if self._dismissed or parent.signalled:
                self.dismiss(at_once=True)
                return
            self.attempts += 1
            self.view, self.proposal = view, None
            if self.finished.is_set:
                self.finished = Latch()
            budgets = {**scope.budgets, self.id: budget} if budget else scope.budgets
            fork = Fork(
                self.id, scope.root, scope.runs, scope.durable, scope.depth + 1, self.attempts,
                Guess({}), self._bases.copy(), budgets,
            )  # fmt: skip
            span = self._span.context if self._span else None
            truth = self._truth if self.attempts == 1 else view
            order = Order(
                self._call, fork, view, truth, parent.staged, span, self._stays_near,
                self._on_start, self._on_draft, self.deliver,
            )  # fmt: skip
            self._stop = scope.site.start_child(order)
            if self._late:
                self._time_out()

    def _on_start(self) -> None:
        self._started = True
        if self.options.timeout is not None and self._timer is None:
            self._timer = threading.Timer(self.options.timeout, self._time_out)
            self._timer.daemon = True
            self._timer.start()

    def _time_out(self) -> None:
        self._late = True
        late = TimeoutError(f"branch {self.id!r} did not end within {self.options.timeout} s")
        self._cut_short(Ending("failed", capture(late)), at_once=True)

    def _on_draft(self, guess: Guess) -> None:
        self.family.parent.staged.update(guess.blobs)
        inherited = self._after._draft if self._after else None
        self._draft = (inherited or {}) | guess.values
        self._drafted.set()

    def deliver(self, proposal: Proposal, record: AttemptRecord | None) -> None:
        parent = self.family.parent
        with parent.scope.site.lock:
            if self.finished.is_set:
                return
            self.proposal, self._record, self.finished_at = proposal, record, time.monotonic()
            self._bases.update(proposal.bases)
            parent.staged.update(proposal.blobs)
            parent.uses += record.steps if record else ()
            self.finished.set()
            if proposal.ending is None and not self._drafted.is_set:
                writes = proposal.writes
                if proposal.operations:
                    writes = rebase(proposal, self.view, (), parent, any_key)[1]
                self._on_draft(Guess(writes))

    def cancel(self) -> None:
        with self.family.lock:
            if not self.ended:
                self.dismiss(at_once=True)
                self.end(CANCELLED)

    def done(self) -> bool:
        if super().done():
            return True
        if not self._started:
            self.family.parent.scope.lend_slot()  # Its parent may poll until it is done.
        return False

    def dismiss(self, at_once: bool) -> None:
        self._dismissed = True
        self._cut_short(CANCELLED, at_once)
        if self.family.parent.signalled or self.family.parent.over:
            self.end(CANCELLED)

    def _cut_short(self, ending: Ending, at_once: bool) -> None:
        if self._stop is not None and not self.finished.is_set:
            self._stop(at_once)
        self.deliver(Proposal(0, 0, ending=ending), None)

    def check(
        self, view: View, may_overwrite: Callable[[str], bool]
    ) -> tuple[Proposal, list[Mismatch], dict[str, Stored]]:
        """Rebase its finished attempt on a view."""
        parent = self.family.parent
        assert self.proposal is not None
        rules = parent.scope.site.rules
        return rules.settle(self.proposal, view, parent, may_overwrite, exactly=self.in_order)

    def retry(self, causes: list[Mismatch], view: View) -> bool:
        """Replay it on a view, if its options allow."""
        most = self.options.max_attempts
        if not self.replays or (most is not None and self.attempts >= most):
            return False
        self._causes += causes
        self._written_before = len(self.family.parent.changes)
        self._trace("stale", causes)
        self.run(view)
        return True

    def _poll(self) -> Latch | None:
        parent = self.family.parent
        if parent.signalled or not self.ended:
            parent.guard()
        if self.ended:
            return None
        with self.family.lock:
            chain: list[Child[Any]] = [self]
            while (before := chain[-1]._after) is not None and not before.ended:
                chain.append(before)
            for child in reversed(chain):
                while not child.ended:
                    latch: Latch | None = child._advance()
                    if latch is not None:
                        return latch
        return None

    def _advance(self) -> Latch | None:
        parent = self.family.parent
        if self._after is not None and not self._after.outcome().merged:
            self.dismiss(at_once=True)
            reason = f"it was to merge after {self._after.id!r}, which did not merge."
            self.end(Ending("cancelled", Failure("CancelledError", reason)))
        elif not self.finished.is_set:
            if not self.attempts:
                self._run_unless_started(self.family.fork(exact=True))
            return self.finished
        else:
            assert self.proposal is not None
            parent.sync_keys([*self.proposal.observed(), *self.proposal.written()])
            self._merge(Overlay(parent.view, parent.changes))
        return None

    def _merge(self, view: View) -> None:
        parent = self.family.parent
        legacy = self._after._legacy if self._after else {}

        def may_overwrite(key: str) -> bool:
            return self.in_order or (key in legacy and legacy[key] == view.get(key))

        assert self.proposal is not None
        only_read = not (self.proposal.written() or self.proposal.effects or self.proposal.contract)
        if self._call is None and only_read:  # It is held, and takes effect at its snapshot.
            parent.observe_loosely(self.proposal)
            parent.steps.update(dict.fromkeys(self.proposal.steps))
            self.end(self.proposal.ending)
            return
        proposal, causes, changes = self.check(view, may_overwrite)
        is_conflict = bool(causes) and causes[0].kind == "write"
        if causes and (is_conflict or not self.retry(causes, self.family.fork(exact=True))):
            parent.observe_loosely(proposal)
            self.end(Ending("conflict" if is_conflict else "stale", causes=causes))
        elif proposal.ending is not None and not causes:
            parent.observe(proposal, exactly=self.in_order)
            self.end(proposal.ending)
        elif not causes:
            moved = bool(changes) and len(parent.changes) != self._written_before
            parent.absorb_lawfully(proposal, self.options.tag, exactly=self.in_order)
            self._legacy = legacy | changes
            self.end(None, proposal.phantoms | (Phantom.OTHER_KEYS.value if moved else 0))

    def end(self, ending: Ending | None, phantoms: int = 0) -> None:
        """Give the verdict. Without an ending it has merged, and its parent has absorbed it."""
        if self.ended:
            return
        verdict = Verdict(self.id, "rebased" if phantoms else "committed", None, None, phantoms)
        verdict.attempts, verdict.causes = self.attempts, self._causes
        if ending is None:
            assert self.proposal is not None
            verdict.revision, verdict.value = self.view.revision, self.proposal.value
        else:
            verdict.status, verdict.failure = ending.status, ending.failure
            verdict.causes = self._causes + ending.causes
        self._outcome = Outcome(verdict, self.family.parent)
        if self._timer is not None:
            self._timer.cancel()
        if self._span is not None:
            self._trace(verdict.status, ending.causes if ending else [], phantoms)
            self._span.end(verdict)

    def _trace(self, status: str, causes: list[Mismatch], phantoms: int = 0) -> None:
        telemetry, record = self.family.parent.scope.site.telemetry, self._record
        if telemetry is not None and record is not None:
            record.causes = causes
            telemetry.merge(self.id, record, status, phantoms, None, time.time())

    async def _wait(self, latch: Latch, mode: Mode, timeout: float | None) -> bool:
        scope = self.family.parent.scope
        if mode is BLOCKING and on_shared_loop():
            raise UsageError(
                "result() and outcome() would block every async branch. "
                "In an async branch, use `await handle` or `await handle.aoutcome()`."
            )
        return await scope.wait(latch, mode, timeout)
