"""A job: it follows a script, speaks as `Session` does, and owns its workers."""

import itertools
from dataclasses import dataclass

from anabranch.model import messages as m
from anabranch.model import requests
from anabranch.model.records import MERGED
from anabranch.model.task import Options
from tests.simulation.peer import Peer
from tests.simulation.worker import Worker
from tests.simulation.world import require


@dataclass
class Plan:
    """A branch to submit. Every job that submits its id has the same plan for it."""

    id: str
    program: list
    code: bytes
    options: Options
    pause: float  # Before it is submitted.
    after: str | None = None
    in_lane: bool = False
    held: bool = False
    deadly: bool = False  # It kills every worker that runs it.
    cancel_in: float | None = None


@dataclass
class Handle:
    plan: Plan
    after: "Handle | None"
    base: tuple[int, int] | None = None
    in_hand: bool = False
    cancelled: bool = False
    status: str | None = None


class Driver(Peer):
    def __init__(self, world, service, referee, name, script, on_lost):
        super().__init__(world, service, name)
        self.referee, self.script, self.lost = referee, script, lambda: on_lost(self)
        self.settings = m.Settings(world.dice.choice([1, 2, 4, 8]), None, 3)
        self.workers = {}
        self.has_left = self.was_cut = False
        self._to_submit = list(reversed(script))
        self._handles, self._unfinished, self._pins = {}, {}, {}
        self._staff = {"": world.dice.randint(1, 3)}
        self._lost_workers = []
        self._numbers = itertools.count()
        self._joined, self._leave = False, None
        self.connect()

    def die(self):
        self.alive = False
        for worker in self.workers.values():
            worker.die()

    def interrupt(self):
        """Leave as on Ctrl-C."""
        self._to_submit = []
        if self._leave and self._leave.at_once:
            return
        for handle in self._unfinished.values():
            self._cancel(handle)
        self._leave = m.Leave(at_once=True)
        self.was_cut = True  # Once it has left, nothing need be kept for it.
        self.post(self._leave)

    def lose_worker(self, name, lingers):
        """Report a worker as dead. Ray may say so of one that goes on for a while."""
        self.world.after(lingers, self.workers.pop(name).die)
        self._lost_workers.append(name)
        self.post(m.WorkerLost(name))
        self.world.after(self.world.between(0, 0.3), self._hire)

    def _hire(self):
        for pool, count in self._staff.items() if self.alive else ():
            for _ in range(count - sum(worker.pool == pool for worker in self.workers.values())):
                name = f"{self.name}.w{next(self._numbers)}"
                self.workers[name] = Worker(self, name, pool)

    def _go_on(self):
        if self._to_submit:
            self.world.after(self._to_submit[-1].pause, self._submit_next)
        elif not (self._unfinished or self._leave):
            self._leave = m.Leave(at_once=False)
            self.post(self._leave)

    def _submit_next(self):
        if self.alive and self._to_submit:
            self._submit(self._to_submit.pop())
            self._go_on()

    def _submit(self, plan):
        if plan.id in self._unfinished:
            return
        handle = Handle(plan, self._handles.get(plan.after))
        self._handles[plan.id] = self._unfinished[plan.id] = handle
        self.referee.submitted(plan, self.name)
        if plan.held:
            self._hold(handle)
        self._post(handle)
        if plan.cancel_in is not None and self.world.now < self.world.calm_at:
            self.world.after(plan.cancel_in, self._cancel, handle)

    def _hold(self, handle):
        token = next(self._numbers)
        try:
            handle.base = self.service.current.ask(requests.Pin(self.name, token, None))
        except ConnectionError:
            return
        handle.in_hand, self._pins[token] = True, handle.base[0]
        self.world.after(self.world.between(0, 0.5), self._hand_in, handle)

    def _hand_in(self, handle):
        handle.in_hand = False
        if handle.status is None and not self._leave:
            self.world.note("held branch handed in")
            self._post(handle)

    def _cancel(self, handle):
        if handle.status is None:
            handle.cancelled = True
            self.referee.cancelled.add(handle.plan.id)
            self.post(m.Cancel(handle.plan.id))

    def _post(self, handle):
        plan, after = handle.plan, handle.after
        if handle.in_hand:
            self.post(m.Hold(plan.id))
            return
        submit = m.Submit(plan.id, plan.code, b"", 0, plan.options, base=handle.base)
        submit.lane = self.name if plan.in_lane else None
        if after is not None and after.status not in MERGED:
            submit.follows, submit.doomed = after.plan.id, after.status is not None
        self.post_task(submit)

    def connected(self):
        heard = self.heard if self._joined else None
        self.post(m.Join(self.name, self.settings, heard, list(self._unfinished), dict(self._pins)))
        for name in self._lost_workers:
            self.post(m.WorkerLost(name))
        for handle in self._unfinished.values():
            self.world.reached["resubmitted"] += 1
            self._post(handle)
            if handle.cancelled:
                self.post(m.Cancel(handle.plan.id))
        if self._leave:
            self.post(self._leave)

    def receive(self, messages):
        for message in messages:
            match message:
                case m.Ended(batch, verdicts):
                    self.heard = batch
                    self._end(verdicts)
                case m.Staff(pool, _, count):
                    self._staff[pool] = count
                    self.world.after(self.world.between(0, 0.2), self._hire)
                case m.Dismiss(name) if name in self.workers:
                    self.world.note("worker dismissed", name)
                    self.lose_worker(name, self.world.between(0, 0.2))
                case m.Left():
                    self.has_left = True
                    self.die()

    def _end(self, verdicts):
        for verdict in verdicts:
            self.referee.heard(verdict)
            handle = self._unfinished.pop(verdict.id, None)
            if handle is None:
                # A given id may have been run by another job too.
                given = self.referee.plans[verdict.id].options.id
                require(given, "one verdict per submission", verdict)
            else:
                handle.status = verdict.status
        if not self._joined:
            self._joined = True
            self._hire()
            self._go_on()
        elif not self._to_submit:
            self._go_on()
