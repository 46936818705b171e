"""A top-level branch on its worker: attempt, look ahead, propose, and replay until it ends.

The coordinator only accepts or refuses. Everything else is decided here, in `_decide`, which runs
under the worker's lock whenever an attempt has finished or news has come.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from anabranch.branch.attempt import Attempt
from anabranch.client.waiting import Mode
from anabranch.model import messages as m
from anabranch.model.failure import capture
from anabranch.model.proposal import Ending, Proposal
from anabranch.model.records import AttemptRecord, Mismatch, Stored
from anabranch.model.shipping.code import Code
from anabranch.model.task import NO_OPTIONS
from anabranch.model.values import large
from anabranch.state.rebase import moved, rebase
from anabranch.state.views import Overlay, View
from anabranch.worker.run import Run
from anabranch.worker.setbacks import Setbacks
from anabranch.worker.thrift import Thrift

if TYPE_CHECKING:
    from anabranch.worker.worker import Worker

_UNSEEN_CAUSES = ("epoch", "provenance", "revision", "id")  # No rebase here would find these.
_NO_KEYS: frozenset[str | None] = frozenset()


class TopRun(Run):
    # It has too many attributes for Python to lay out by itself, and slots save a tenth of a run.
    __slots__ = (
        "_amending", "_breaches", "_contested", "_findings", "_last_output", "_offer", "_on_truth",
        "_proposal", "_record", "_setbacks", "_thrift", "_timed_apart", "age", "attempts", "base",
        "followers", "follows", "guess", "home", "idle", "jumps_queues", "lane", "merging",
        "parked_on", "parks", "proposed", "turns", "wanted",
    )  # fmt: skip

    def __init__(self, worker: Worker, submit: m.Submit, code: Code) -> None:
        options = submit.options or NO_OPTIONS
        Run.__init__(self, worker, submit.id, submit.id, code, submit.arguments, options)
        self.ticket, self.age, self.span = submit.ticket, submit.age, submit.span
        self.durable = options.id is not None
        if options.budget is not None:
            self.budgets = {self.id: options.budget}
        self.attempts = 0
        self.idle = False  # It waits for news, without a slot or a thread.
        self.proposed = False  # The coordinator owes it an answer.
        self.merging = False  # That proposal is in the replica's head.
        self.follows = submit.follows  # Its merge gate is closed until this branch has ended.
        self.followers: tuple[TopRun, ...] = ()
        self.guess: m.Guess | None = None  # The drafts of its predecessors.
        self.lane = submit.lane  # The ordered map that it is an item of.
        self.base = submit.base

        # Its place in queues.
        self.home: str | None = None  # The key whose home it was sent to. It follows no other.
        self.turns: tuple[str, ...] = ()
        self.wanted: tuple[str, ...] = ()  # The turns that it waits for.
        self.parked_on: str | None = None
        self.parks = 0
        self.jumps_queues = False

        self._thrift: Thrift | None = None
        self._setbacks: Setbacks | None = None
        self._record: AttemptRecord
        self._proposal: Proposal | None = None  # As the last attempt made it.
        self._offer: Proposal | None = None  # The same, or as amended since.
        self._findings: list[Mismatch] | None = None  # What amending could not cure.
        self._breaches: list[Mismatch] | None = None  # Why it is stale, if known without a rebase.
        self._last_output: object = None
        self._contested = _NO_KEYS  # Blind writes that the coordinator refused.
        self._on_truth = bool(options.contract)  # A guess that fails must not break it.
        self._amending = self._timed_apart = False

    async def go(self, mode: Mode) -> None:
        worker = self.worker
        while True:
            borrowed = None
            if self._proposal is None:
                borrowed = await self._attempt(mode)
            elif self._amending:
                await mode.call(self._amend)
            with worker.lock:
                if borrowed is not None:
                    worker.replica.give_back(borrowed)
                if self.aborted or not self._decide():
                    self.idle = True
                    worker.pool.finish(self)
                    return
                if self._setbacks and self._setbacks.is_brief and worker.pool.is_crowded(self):
                    worker.pool.submit(self, first=True)
                    worker.pool.finish(self)
                    return

    async def _attempt(self, mode: Mode) -> View:
        """Gives the view that it ran on."""
        worker, follows = self.worker, self.follows
        truth: View = worker.replica.truth
        if self.options is not NO_OPTIONS:
            self._keep_limits()
        if self.base is not None:
            view = truth = worker.view_at(*self.base)
        elif self.attempts or self.habit.guesses or follows is not None:
            with worker.lock:
                view, truth = self._borrow_newest(), worker.replica.truth
        else:
            view = truth
        attempt = Attempt(self, view, truth, self.attempts + 1)
        if self.guess is not None:
            attempt.staged.update(self.guess.blobs)
        if self.habit.queued or (self._thrift is not None and self._thrift.suspicion):
            attempt.turnstile = partial(worker.turns.before_reading, self, attempt, None)
        proposal, self._record = await self.run_attempt(attempt, mode)
        if proposal is not None or self.parked_on is None:
            self.attempts += 1
        if self._timed_apart:
            with worker.lock:
                worker.link.post(m.Paused(self.ticket))
        if proposal is None:
            self._breaches = attempt.causes
        else:
            if follows is not None:
                proposal.guessed = True
            if self._last_output is not None:
                self._record.identical = self._last_output == _output(proposal)
        self._proposal = self._offer = proposal
        return view

    def _keep_limits(self) -> None:
        if not self.options.may_replay(self.attempts + 1):
            self._on_truth = True  # A guess that fails must not cost it its last attempt.
        if self.options.timeout is not None:
            with self.worker.lock:
                # In a loop it would not have started yet, so its clock must not run on.
                self._timed_apart = self.lane is not None and self.follows is not None
                self.worker.link.post(m.Started(self.ticket, self._timed_apart))

    def peek(self) -> View:
        """The newest state, as far as this branch may guess. It lasts while the lock is held."""
        replica = self.worker.replica
        view = replica.truth if self._on_truth else replica.head
        return view if self.guess is None else Overlay(view, self.guess.values)

    def _borrow_newest(self) -> View:
        if not self._on_truth:
            self.worker.replica.borrow()
        return self.peek()

    def _decide(self) -> bool:
        """Take the branch as far as it goes without user code. True if that must run next."""
        worker, attempt, offer = self.worker, self.attempt, self._offer
        assert attempt is not None
        if self._breaches is not None:
            return self._stale(self._breaches)
        if offer is None:
            key, self.parked_on = self.parked_on, None
            return key is None or worker.turns.park(self, key)
        if self._thrift is not None:
            self._thrift.replay_finished(self, attempt, self._record)
        if self.follows is not None and not self._gate_is_ajar():
            return self._wait_at_gate(offer)
        if not offer.writes and offer.stands_alone(self.durable):
            return self._propose(offer, {})
        is_simple = attempt.plain and not (offer.bases or offer.guards or self.guess)
        if is_simple and worker.replica.is_unmoved(attempt.view, offer.reads):
            return self._propose(offer, offer.writes)
        view = self.peek() if self.follows is None else worker.replica.head
        causes, changes = rebase(offer, view, worker.rules.terms, attempt, self._may_overwrite)
        if not causes:
            return self._propose(offer, changes)
        if self._findings:
            causes = self._findings
        elif offer.ending is None and all(map(worker.rules.may_amend, causes)):
            if self._findings is not None:  # The state moved again while it was being amended.
                self.setbacks.add(self)
                self._findings = None  # Or the wake-up with the lease would count as a setback too.
            self._amending = True
            return self._ready()
        if causes[0].kind == "write":
            return self._end(Ending("conflict", causes=causes))
        return self._stale(causes)

    def _amend(self) -> None:
        """Run `same`, `on_conflict` and rechecks, outside the lock since they are user code."""
        assert self._proposal is not None and self.attempt is not None
        with self.worker.lock:
            view = self._borrow_newest() if self.follows is None else self.worker.replica.borrow()
        self._amending = False
        try:
            self._offer, self._findings, _ = self.worker.rules.settle(
                self._proposal, view, self.attempt, self._may_overwrite, exactly=bool(self.lane)
            )
        except BaseException as error:
            self._offer = Proposal(0, 0, ending=Ending("failed", capture(error)))

    def _may_overwrite(self, key: str) -> bool:
        """Only the coordinator knows who wrote a key, so it has the first word on conflicts."""
        return key not in self._contested

    def _gate_is_ajar(self) -> bool:
        """Whether the branch before has proposed from this worker, so that this one may follow."""
        before = self.worker.tops.get(self.follows or "")
        if before is None or self._on_truth:
            return False
        if before.merging:
            self.guess = None  # The replica's head has those writes now, as they really are.
        elif self not in before.followers:
            before.followers += (self,)
        return before.merging

    def _wait_at_gate(self, offer: Proposal) -> bool:
        """Repair it now if it is known to be stale, so that repairs on unrelated keys overlap."""
        assert self.attempt is not None
        queues = self.lane is not None and bool(self.habit.queued)
        if not self._on_truth and (
            self.worker.turns.rejoin(self, self.attempt) if queues else self.guess is not None
        ):
            causes = moved(offer.reads, offer.checks, self.peek(), self.attempt)
            if causes:
                return self._stale(causes)
            if queues:
                written = {} if offer.ending else self.attempt.changes
                self.worker.turns.pass_on(self, self.attempt, written)
        self.worker.load_changed()
        return False

    @property
    def waits_in_lane(self) -> bool:
        return self.lane is not None and self.idle and self._offer is not None

    def _propose(self, offer: Proposal, changes: dict[str, Stored]) -> bool:
        worker = self.worker
        if self._setbacks is not None and not self._ready():
            return False
        self.proposed = self.merging = True
        self._findings = None
        if offer.blobs or offer.operations:
            assert self.attempt is not None
            for item in large.reachable(changes.values(), self.attempt.staged.get).items():
                worker.blobs.put(*item)
        if changes:
            worker.replica.lay(self, changes)
        worker.link.post(m.Propose(self.ticket, offer, self._record))
        if self.turns or self.wanted:
            worker.turns.proposed(self, changes)
        if self.followers:
            followers, self.followers = self.followers, ()
            worker.wake(followers)
        return False

    def _end(self, ending: Ending) -> bool:
        self._proposal = self._offer = Proposal(0, 0, ending=ending)
        self._setbacks = None
        return self._propose(self._offer, {})

    def _stale(self, causes: list[Mismatch]) -> bool:
        attempt, proposal, record = self.attempt, self._proposal, self._record
        assert attempt is not None
        self._breaches = None
        if not self.options.may_replay(self.attempts):
            return self._end(Ending("stale", causes=causes))
        record.causes = causes
        self.worker.link.post(m.Retried(self.ticket, record, self.bases))
        self._last_output = proposal and _output(proposal)
        self._proposal = self._offer = self._findings = None
        self.setbacks.went_stale(self, record.ended - record.started, proposal is not None)
        self._thrift = self._thrift or Thrift()
        self._thrift.went_stale(self, attempt, record)
        # Replays chain where their rivals are. Those that need every core move only to queue.
        key = causes[0].key if causes and self.code.kind not in self.worker.spread else None
        return not (key is not None and self.worker.sends_home(self, key)) and self._ready()

    @property
    def setbacks(self) -> Setbacks:
        self._setbacks = self._setbacks or Setbacks()
        return self._setbacks

    def _ready(self) -> bool:
        """True, unless the branch has lost so often that it must now wait for a lease."""
        if self._setbacks is None or not self._setbacks.call_for_a_lease:
            return True
        assert self.attempt is not None
        wish = self._setbacks.ask(self.ticket, self.attempt, self._offer, self._on_truth)
        self._on_truth, self.jumps_queues = not wish.shared, True
        self.worker.link.post(wish)
        self.worker.turns.leave(self)
        return False

    # News, from the coordinator or from another run. The lock is held.

    def wake(self) -> None:
        waiting = self.proposed or (self._setbacks is not None and self._setbacks.awaits_lease)
        if self.idle and not (self.aborted or waiting) and self._decide():
            self.idle = False
            self.worker.pool.submit(self, first=True)

    def granted(self) -> None:
        self.setbacks.granted()

    def refused(self, causes: list[Mismatch]) -> None:
        """Call `wake` next, once the replica's head has been refreshed."""
        self.proposed = False
        self.stop_merging()
        if not causes:
            return
        assert self._offer is not None
        self._on_truth = self._on_truth or not self._offer.written()
        self._contested |= {cause.key for cause in causes if cause.kind == "write"}
        if any(cause.kind in _UNSEEN_CAUSES for cause in causes):
            self._breaches = causes
        self.setbacks.refused(self, is_stale=self._breaches is not None)

    def stop_merging(self) -> None:
        self.merging = False
        self.worker.replica.withdraw(self)

    def still_applies(self, view: View) -> dict[str, Stored] | None:
        """What its proposal, which is on its way, would write if the state were `view`."""
        assert self._offer is not None and self.attempt is not None
        before = self.worker.tops.get(self.follows) if self.follows else None
        if before is None or before.merging:
            terms = self.worker.rules.terms
            causes, changes = rebase(self._offer, view, terms, self.attempt, self._may_overwrite)
            if not causes:
                return changes
        self.merging = False
        return None

    def opened(self) -> None:
        self.follows = self.guess = None

    def redrafted(self, guess: m.Guess | None) -> None:
        self.guess = guess
        for item in guess.blobs.items() if guess else ():
            self.worker.blobs.put(*item)
        if self.idle and self._offer is not None and self._offer.ending is None and self.attempt:
            self.drafted(self.attempt)  # Its own successors inherit the news through it.

    # What the running attempt asks of its scope. The lock is not held.

    def drafted(self, attempt: Attempt) -> None:
        if self.options.verify is not None or (self.follows is not None and self.lane is None):
            with self.worker.lock:
                self.worker.link.post(m.Drafted(self.ticket, attempt.as_guess()))

    def newest(self, attempt: Attempt, *, confirmed: bool) -> View:
        if confirmed:
            self.worker.catch_up()
        if self._on_truth and self.follows is not None:
            return attempt.view
        with self.worker.lock:
            return self._borrow_newest()

    def before_paying(self, attempt: Attempt, name: str, key: bytes) -> None:
        self._thrift = self._thrift or Thrift()
        self._thrift.before_paying(self, attempt, name, key)

    def restarts_for_free(self, attempt: Attempt) -> bool:
        """Whether it may restart now, and would throw away nothing that has been paid for."""
        if attempt.family is None:
            at_rest = not attempt.steps_flying
        else:
            at_rest = not (self.memory.flying or self.worker.has_children_away(self.id))
        return at_rest and not self._on_truth

    def abort(self, at_once: bool = True) -> None:
        super().abort(at_once)
        self.worker.turns.leave(self)


def _output(proposal: Proposal) -> object:
    ending = proposal.ending and proposal.ending.status
    return proposal.writes, proposal.operations, proposal.value, proposal.effects, ending
