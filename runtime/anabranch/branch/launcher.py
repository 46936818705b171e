"""Starts and stops the attempts of one child, and keeps what the latest has reported."""

from __future__ import annotations

import threading
import time

from msgspec.structs import replace

from anabranch.branch.attempt import Attempt, Outlook
from anabranch.branch.order import Order, Stop
from anabranch.client.waiting import Latch
from anabranch.model.errors import reused_id_error
from anabranch.model.failure import capture
from anabranch.model.messages import Fork, Guess
from anabranch.model.proposal import Ending, Proposal
from anabranch.model.records import AttemptRecord, Claim, Failure, Stored, Verdict
from anabranch.model.task import NO_OPTIONS, Call
from anabranch.state.rebase import any_key, rebase
from anabranch.state.views import Overlay, View

CANCELLED = Ending("cancelled", Failure("CancelledError", "its parent cancelled it."))


class Launcher:
    """Reports come from other threads, so this takes the site's lock and never the parent's."""

    # For each `Order`.
    span: bytes | None = None
    stays_near = False
    outlook: Outlook | None = None

    claim: Claim | None = None  # Set if its id has merged before.
    attempts = 0
    started = False  # An attempt has left the queue.
    timed_out = False  # The latest has. Each has its own clock, as it may have run on a bad guess.
    proposal: Proposal | None = None
    record: AttemptRecord | None = None
    finished_at = 0.0
    draft: dict[str, Stored] | None = None  # Its writes and its predecessors', for successors.

    _before: Launcher | None = None
    _stop: Stop | None = None
    _timer: threading.Timer | None = None
    _dismissed = False

    def __init__(self, parent: Attempt, id: str, call: Call | None, view: View) -> None:
        """Without a `call` the child is in its parent's hands, which `deliver` its proposal."""
        self._parent, self._id, self._call = parent, id, call
        self._options = (call and call.options) or NO_OPTIONS
        if call is not None and parent.tag is not None and self._options.tag is None:
            self._call = replace(call, options=replace(self._options, tag=parent.tag))
        self.view = self._first_view = view
        self.finished: Latch = Latch()
        self._drafted = Latch()
        self._bases: dict[str, Stored] = {}

    def run_after(self, before: Launcher) -> None:
        """Start on another child's draft, as soon as there is one."""
        self._before = before
        before._drafted.subscribe(lambda: self.run(Overlay(self.view, before.draft or {})))

    def run(self, view: View) -> None:
        assert self._call is not None
        parent, budget = self._parent, self._options.budget
        scope = parent.scope
        with scope.site.lock:
            if self._dismissed or parent.signalled:
                self.dismiss(at_once=True)
                return
            self.attempts += 1
            self.view, self.proposal, self.timed_out, self._timer = view, None, False, None
            if self.finished.is_set:
                self.finished = Latch()
            claimed = parent.claimed
            self.claim = self.claim or claimed.get(self._options.id or "")
            if self.claim is not None:
                self.deliver(self._answer_from(self.claim), None)
                return
            budgets = {**scope.budgets, self._id: budget} if budget else scope.budgets
            fork = Fork(
                self._id, scope.root, scope.runs, scope.durable, scope.depth + 1, self.attempts,
                Guess({}), self._bases.copy(), budgets, claimed,
            )  # fmt: skip
            truth = self._first_view if self.attempts == 1 else view
            order = Order(
                self._call, fork, view, truth, parent.staged, self.span, self.stays_near,
                self._on_start, self._on_draft, self.deliver, self.outlook,
            )  # fmt: skip
            self._stop = scope.site.start_child(order)

    def _answer_from(self, claim: Claim) -> Proposal:
        """Its id has merged, so it gives the same value and changes nothing."""
        assert claim.verdict is not None
        if claim.arguments != self._options.arguments:
            return Proposal(
                0, 0, ending=Ending("failed", capture(reused_id_error(claim.verdict.id)))
            )
        return Proposal(self.view.revision, self.view.epoch, value=claim.verdict.value)

    def deliver(self, proposal: Proposal, record: AttemptRecord | None) -> None:
        parent = self._parent
        with parent.scope.site.lock:
            if self.finished.is_set:
                return
            if self._timer is not None:
                self._timer.cancel()
            if self._options.id is not None:
                self._record_id(self._options.id, proposal)
            self.proposal, self.record, self.finished_at = proposal, record, time.monotonic()
            self._bases.update(proposal.bases)
            parent.staged.update(proposal.blobs)
            parent.uses += record.steps if record else ()
            self.finished.set()
            if proposal.ending is None and self.draft is None:
                self._on_draft(Guess(self.writes()))

    def _record_id(self, id: str, proposal: Proposal) -> None:
        proposal.ids = proposal.ids | {id: self.claim is not None}
        if self.claim is None and proposal.ending is None:
            verdict = Verdict(id, "committed", None, proposal.value)
            proposal.claims = proposal.claims | {id: Claim(self._options.arguments, 0, verdict)}

    def writes(self) -> dict[str, Stored]:
        """What the finished attempt wrote, as it saw that itself."""
        proposal = self.proposal
        assert proposal is not None
        if not proposal.operations:
            return proposal.writes
        return rebase(proposal, self.view, (), self._parent, any_key)[1]

    def dismiss(self, at_once: bool) -> None:
        """Stop it for good."""
        self._dismissed = True
        self._cut_short(CANCELLED, at_once)

    def let_go(self) -> None:
        """Drop its views, once the child has ended."""
        with self._parent.scope.site.lock:
            self.view = self._first_view = self._parent.view
            if self.finished.is_set:
                self._stop = None

    def _on_start(self) -> None:
        self.started = True
        if self._options.timeout is not None and self._timer is None:
            self._timer = threading.Timer(self._options.timeout, self._time_out, [self.attempts])
            self._timer.daemon = True
            self._timer.start()

    def _on_draft(self, guess: Guess) -> None:
        self._parent.staged.update(guess.blobs)
        inherited = self._before.draft if self._before else None
        self.draft = (inherited or {}) | guess.values
        self._drafted.set()

    def _time_out(self, attempt: int) -> None:
        late = TimeoutError(f"branch {self._id!r} did not end within {self._options.timeout} s")
        with self._parent.scope.site.lock:
            if attempt == self.attempts and not self.finished.is_set:
                self.timed_out = True
                self._cut_short(Ending("failed", capture(late)), at_once=True)

    def _cut_short(self, ending: Ending, at_once: bool) -> None:
        if self._stop is not None and not self.finished.is_set:
            self._stop(at_once)
        self.deliver(Proposal(0, 0, ending=ending), None)
