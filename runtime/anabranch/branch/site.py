"""What branches need from the process that they are in, be it a driver or a worker."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from anabranch.branch.attempt import Attempt
from anabranch.branch.beside import run_beside
from anabranch.branch.judgement import Rules
from anabranch.branch.memory import Memory
from anabranch.branch.order import Order, Stop
from anabranch.branch.scope import Scope
from anabranch.client.link import Link
from anabranch.client.remote import RemoteBlobs
from anabranch.client.waiting import Latch
from anabranch.model import messages as m
from anabranch.model.errors import AnabranchError
from anabranch.model.failure import capture
from anabranch.model.proposal import Ending, Proposal
from anabranch.model.records import Cost, RuleBook, StepRecord, add_cost
from anabranch.model.values import large
from anabranch.state.views import unmerged

if TYPE_CHECKING:
    from anabranch.telemetry import Telemetry


class Site:
    def __init__(self, link: Link, blobs: RemoteBlobs, telemetry: Telemetry | None) -> None:
        self.link, self.lock, self.blobs, self.telemetry = link, link.lock, blobs, telemetry
        self.rules = Rules(RuleBook())
        self.budget: Cost = {}
        self.undoable_flying = 0
        self.before_sending_child: Callable[[], None] = lambda: None
        self._spent_here: Cost = {}
        self._spent_elsewhere: Cost = {}
        self._memories: WeakValueDictionary[tuple[str, int], Memory] = WeakValueDictionary()
        self._numbers = itertools.count(1)
        self._unreceipted: dict[int, tuple[m.StepDone, Latch]] = {}
        self._away: dict[str, tuple[m.Submit, Order]] = {}

    def memory_of(self, root: str, runs: int) -> Memory:
        with self.lock:
            return self._memories.setdefault((root, runs), Memory(root))

    def spent(self) -> Cost:
        here, elsewhere = self._spent_here, self._spent_elsewhere
        return {unit: here.get(unit, 0) + elsewhere.get(unit, 0) for unit in self.budget}

    def take_off(self, attempt: Attempt, key: bytes, *, undoable: bool) -> Latch:
        with self.lock:
            attempt.check_signal()
            attempt.steps_flying += 1
            self.undoable_flying += undoable
            flight = attempt.scope.memory.flying[key] = Latch()
        return flight

    def land(self, attempt: Attempt, key: bytes, flight: Latch, *, undoable: bool) -> None:
        with self.lock:
            attempt.steps_flying -= 1
            self.undoable_flying -= undoable
            if attempt.scope.memory.flying.get(key) is flight:
                del attempt.scope.memory.flying[key]
        flight.set()

    def record_step(self, scope: Scope, step: StepRecord) -> Latch | None:
        """Remember a step and send it off. If it must be on disk first, give what tells of that."""
        message, stored = m.StepDone(scope.root, step), None
        with self.lock:
            step.order = scope.memory.order + 1
            scope.memory.learn([step])
            add_cost(self._spent_here, step.cost)
            self.link.post(message)
            durable = step.undo is not None or (scope.durable and step.result is not None)
            if durable and self.link.error is None:
                message.receipt, stored = next(self._numbers), Latch()
                self._unreceipted[message.receipt] = message, stored
                self.link.flush()
        return stored

    def start_child(self, order: Order) -> Stop:
        """Have the coordinator run it on a worker, unless it must watch its parent."""
        if order.outlook is not None:
            return run_beside(self, order)
        call, fork, view = order.call, order.fork, order.view
        values = unmerged(view)
        fork.guess = m.Guess(values, large.reachable(values.values(), order.staged.get))
        fork.claimed = dict(fork.claimed)
        with self.lock:
            token = f"{fork.id}#{next(self._numbers)}"
            submit = m.Submit(token, call.code.digest, call.arguments, 0, call.options, order.span)
            submit.base, submit.fork = (view.revision, view.epoch), fork
            self._away[token] = submit, order
            self.before_sending_child()
            self.link.post_task(submit, call.code)
            if self.link.error is not None:
                self.lost(self.link.error)
        return lambda at_once: self._recall_child(token)

    def has_children_away(self, root: str) -> bool:
        with self.lock:
            return any(order.fork.root == root for _, order in self._away.values())

    def _recall_child(self, token: str) -> None:
        with self.lock:
            if self._away.pop(token, None) is not None:
                self.link.post(m.Cancel(token))

    def connected(self) -> None:
        add_cost(self._spent_elsewhere, self._spent_here)
        self._spent_here = {}
        for message, _ in self._unreceipted.values():
            message.again = True
            self.link.post(message)
        for memory in list(self._memories.values()):
            for step in memory.steps.values():
                self.link.post(m.StepDone(memory.root, step, again=True))
        for submit, order in self._away.values():
            self.link.post_task(submit, order.call.code)

    def receive(self, messages: list[m.Downward]) -> None:
        for message in messages:
            match message:
                case m.Receipt(number) if number in self._unreceipted:
                    self._unreceipted.pop(number)[1].set()
                case m.Spent(elsewhere, budget):
                    self._spent_elsewhere, self.budget = elsewhere, budget
                case m.ChildDone(token, proposal, attempt) if token in self._away:
                    self._away.pop(token)[1].on_done(proposal, attempt)
                case m.ChildStarted(token) if token in self._away:
                    self._away[token][1].on_start()
                case m.ChildDrafted(token, guess) if token in self._away:
                    self._away[token][1].on_draft(guess)
                case m.StepDone(branch, step) if memory := self._memories.get((branch, 0)):
                    memory.learn([step])

    def sending(self) -> None:
        pass

    def lost(self, error: AnabranchError) -> None:
        while self._unreceipted:
            self._unreceipted.popitem()[1][1].set()
        failed = Proposal(0, 0, ending=Ending("failed", capture(error)))
        while self._away:
            self._away.popitem()[1][1].on_done(failed, None)
