"""One worker: keeps its runs, its replica and its pool in step with the coordinator's mail."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from time import monotonic
from typing import ClassVar

from anabranch import telemetry
from anabranch.branch.judgement import Rules
from anabranch.branch.order import Order, Stop
from anabranch.branch.site import Site
from anabranch.client.link import Link
from anabranch.client.remote import RemoteBlobs, RemoteView
from anabranch.model import messages as m
from anabranch.model import requests
from anabranch.model.errors import AnabranchError
from anabranch.model.hosting import Endpoint
from anabranch.model.proposal import Term
from anabranch.model.records import Stored
from anabranch.model.shipping import classes
from anabranch.model.shipping.resource import close_resources
from anabranch.state.views import View
from anabranch.worker.effect import EffectRun
from anabranch.worker.habits import Habit
from anabranch.worker.nursery import Nursery
from anabranch.worker.pool import Pool
from anabranch.worker.replica import Replica
from anabranch.worker.run import Run
from anabranch.worker.top import TopRun
from anabranch.worker.turns import Turns
from anabranch.worker.watchdog import LoopWatchdog

# A worker with this much in hand sends less often, which leaves the CPU to its branches.
_BUSY_RUNS = 16
_BUSY_SPACING_SECONDS, _BACKLOG_SPACING_SECONDS = 0.003, 0.012
# After taking brief work it waits this long for a proposal to carry, rather than call to listen.
_LINGER_SECONDS = 0.005
_LOAD_DELAY_SECONDS = 0.003
_TICK_SECONDS = 0.05
# How long closing waits for a cancelled call to finish, so that its undo can run.
_DRAIN_SECONDS = 30.0
_ORPHANED_SECONDS = 60.0
_GATHERED = (m.Pace.QUICK, m.Pace.CONTENDED)


class Worker(Site):
    _open: ClassVar[set[Worker]] = set()  # Inline, several share a process and its resources.

    replica: Replica

    def __init__(
        self, endpoint: Endpoint, name: str, pool: str, *, job: str, tracing: Mapping[str, str]
    ) -> None:
        link = Link(name)
        link.endpoint = endpoint
        super().__init__(link, RemoteBlobs(link), telemetry.start("worker", tracing))
        self.pool, self.pool_name = Pool(self.lock, self._slowed_down), pool
        self.turns, self.nursery = Turns(self), Nursery(self)
        self.habits: dict[str, Habit] = {}
        self.tops: dict[str, TopRun] = {}
        self.place = (0, 1)  # Its index among the job's general workers, and their number.
        self.spread: set[str] = set()
        self._job = job
        self._runs: dict[int, Run] = {}
        self._codes = m.CodeTable()
        self._fed = threading.Condition(self.lock)
        self._to_wake: deque[TopRun] = deque()
        self._resume: m.Resume | None = None
        self._load: m.Load | None = None
        self._epochs: dict[str, int] = {}  # For `Enlist`, until one has been answered.
        self._orphans: tuple[float, object] | None = None
        self._drain_by: float | None = None
        self._concurrency = self._ticket = self._slots_serial = 0
        self._waking = self._is_new = False
        self._closed = threading.Event()
        self._open.add(self)
        link.start(self)
        threading.Thread(target=self._tick, name="anabranch-watchdog", daemon=True).start()

    def close(self) -> None:
        self.link.close()
        self._closed.set()
        with self.lock:
            self.lost(AnabranchError("the runtime has closed"))
            self.pool.close()
        self._open.discard(self)
        if not self._open:
            close_resources()
        if self.telemetry is not None:
            self.telemetry.close(0.6)

    # The link calls these four, with the lock held.

    def connected(self) -> None:
        calling = [memory.root for memory in list(self._memories.values()) if memory.flying]
        for run in self.tops.values():
            if run.options.contract & Term.EPOCH and run.attempt is not None:
                self._epochs[run.id] = run.attempt.view.epoch
        self.link.post(m.Enlist(self._job, self.pool_name, calling, self._epochs))
        super().connected()
        # Their branches will be dispatched again, perhaps here, where calls may still be under way.
        self._orphans = monotonic() + _ORPHANED_SECONDS, list(self._memories.values())
        self._drop_all(at_once=False)
        self._codes, self._load, self._ticket, self.spread = m.CodeTable(), None, 0, set()
        for habit in self.habits.values():
            habit.reported = m.Pace.UNKNOWN

    def lost(self, error: AnabranchError) -> None:
        self._drop_all(at_once=True)
        super().lost(error)
        self._fed.notify_all()

    def sending(self) -> None:
        pool = self.pool
        for habit in self.habits.values():
            if habit.pace is not habit.reported:
                self._report_pace(habit)
        load = m.Load(self._ticket, pool.running, pool.queued, self._slots_serial)
        if load != self._load:
            self._load = load
            self.link.post(load)
        self._set_spacing()

    def receive(self, messages: list[m.Downward]) -> None:
        stirred: list[TopRun] = []
        refused, ticket = False, self._ticket
        for message in messages:
            if type(message) is m.Submit:
                self._start(message)
            elif type(message) is m.Feed:
                self._feed(message)
            elif isinstance(message, m.Refused | m.Opened | m.Redrafted | m.Granted):
                if isinstance(run := self._runs.get(message.ticket), TopRun):
                    refused |= _tell(run, message)
                    stirred.append(run)
            else:
                self._receive_other(message)
        if not self._is_new:
            self.replica.refresh(_still_applies if refused else None)
            self._fed.notify_all()
        self.wake(stirred)
        self.pool.pump()
        self._set_spacing()
        newest = self._runs.get(self._ticket) if self._ticket != ticket else None
        if newest is not None and newest.habit.is_brief(_LINGER_SECONDS):
            self.link.linger = max(self.link.linger, _LINGER_SECONDS)

    def _receive_other(self, message: m.Downward) -> None:
        match message:
            case m.Define():
                self._codes.learn(message)
            case m.Resume():
                self._resume = message
            case m.RunEffect(effect, ticket):
                self._admit(EffectRun(self, effect), ticket, first=True)
            case m.Slots(count, serial, index, workers):
                self.pool.limit, self._slots_serial, self.place = count, serial, (index, workers)
                self.link.flush()
            case m.Spread(kinds):
                self.spread = kinds
            case m.Classes(shipment):
                classes.install(shipment)
            case m.StepDone(_, step, ticket=ticket) if ticket in self._runs:
                self._runs[ticket].memory.learn([step])
            case m.Welcome(rules, concurrency):
                self.rules, self._concurrency, self._epochs = Rules(rules), concurrency, {}
            case m.Drain():
                self._drain_by = monotonic() + _DRAIN_SECONDS
                self._check_drained()
            case _:
                super().receive([message])

    def _feed(self, feed: m.Feed) -> None:
        if self._is_new:
            self.replica, self._is_new = Replica(feed), False
        self.replica.advance(feed)
        for ticket in feed.ended:
            if (run := self._runs.pop(ticket, None)) is not None:
                self._drop(run, at_once=True)

    def _start(self, submit: m.Submit) -> None:
        code, resume = self._codes.codes[submit.code], self._resume
        run: Run
        if submit.fork is not None:
            run = self.nursery.foster(submit, submit.fork, code)
        else:
            run = self.tops[submit.id] = top = TopRun(self, submit, code)
            if resume is not None:
                top.attempts, top.runs, top.bases = resume.attempts, resume.runs, resume.bases
                top.guess, top.home = resume.guess, resume.home
        if resume is not None:
            self._resume = None
            if resume.steps:
                run.memory.learn(resume.steps)
        self._admit(run, submit.ticket, first=resume is not None and submit.lane is None)

    def _admit(self, run: Run, ticket: int, *, first: bool) -> None:
        self._ticket = run.ticket = ticket
        self._runs[ticket] = run
        if type(run) is TopRun and run.base is not None:
            self.pool.run_aside(run)
        else:
            self.pool.submit(run, first=first)

    def _drop(self, run: Run, at_once: bool) -> None:
        if type(run) is TopRun:
            if self.tops.get(run.id) is run:
                del self.tops[run.id]
            self.replica.withdraw(run)
            if self.nursery.by_root:
                self.nursery.abort_all(run.id, at_once)
            if run.proposed:
                run.attempt = None  # Breaks a cycle, so that all of it is freed now.
                run.aborted = True
                return
        run.abort(at_once)

    def _drop_all(self, at_once: bool) -> None:
        runs, self._runs = self._runs, {}
        self.pool.limit, self._is_new = 0, True
        for run in runs.values():
            self._drop(run, at_once)
        self.pool.ready.clear()

    def _report_pace(self, habit: Habit) -> None:
        """Tell the coordinator, and hand back what it sent here for reasons that no longer hold."""
        was, habit.reported = habit.reported, habit.pace
        self.link.post(m.Paced(habit.kind, habit.pace))
        index, workers = self.place
        gathers = habit.pace in _GATHERED
        misplaced = index > 0 if gathers else (was in _GATHERED and workers > 1)
        if misplaced and not self.pool_name:
            for run in list(reversed(self.pool.ready)):
                unstarted = run.attempt is None and not run.aborted and run.habit is habit
                if unstarted and isinstance(run, TopRun) and run.home is None:
                    self.hand_back(run, None)
            self.pool.weed()

    def _slowed_down(self, run: Run) -> None:
        """Without waiting for the slow runs to end, so that the rest can go to other cores."""
        run.habit.turned_slow()
        self._report_pace(run.habit)

    def _set_spacing(self) -> None:
        pool, link = self.pool, self.link
        link.spacing = _BUSY_SPACING_SECONDS if pool.running >= _BUSY_RUNS else 0.0
        if pool.queued >= _BUSY_RUNS:
            link.spacing = _BACKLOG_SPACING_SECONDS
        if pool.running > pool.limit:  # Another worker is waiting for these slots.
            link.spacing = 0.0
        link.linger = link.spacing

    # For the runs, which hold the lock unless the method takes it.

    def new_habit(self, kind: str) -> Habit:
        return self.habits.setdefault(kind, Habit(kind, self._concurrency))

    def view_at(self, revision: int, epoch: int) -> View:
        truth = self.replica.truth
        is_current = (truth.revision, truth.epoch) == (revision, epoch)
        return truth if is_current else RemoteView(self.link, revision, epoch)

    def catch_up(self) -> None:
        """Wait until the replica has all that has merged by now."""
        revision, _ = self.link.ask(requests.Now(), tuple[int, int])
        with self.lock:
            self._fed.wait_for(lambda: self.replica.truth.revision >= revision, timeout=5)

    def wake(self, runs: Iterable[TopRun]) -> None:
        """One run's proposal may wake the next, so this is a loop rather than a recursion."""
        self._to_wake.extend(runs)
        if self._waking:
            return
        self._waking, waiting = True, len(self.pool.ready)
        try:
            while self._to_wake:
                self._to_wake.popleft().wake()
        finally:
            self._waking = False
        # Each went to the front of the queue, so the last is first. Chains need the opposite.
        woken = [self.pool.ready.popleft() for _ in range(len(self.pool.ready) - waiting)]
        self.pool.ready.extendleft(woken)

    def is_home(self, run: TopRun, key: str) -> bool:
        index, workers = self.place
        is_spread = run.code.kind in self.spread
        is_here = index < 0 or index == m.home_of(run.home or key, workers, is_spread)
        return is_here or run.may_be_calling

    def sends_home(self, run: TopRun, key: str) -> bool:
        """Hand the branch back if its rivals gather on another worker."""
        away = not self.is_home(run, key)
        if away:
            self.hand_back(run, run.home or key)
        return away

    def hand_back(self, run: Run, key: str | None) -> None:
        del self._runs[run.ticket]
        self.link.post(m.Returned(run.ticket, key))
        self._drop(run, at_once=False)

    def load_changed(self) -> None:
        """Report it soon, unless there are slots to spare, in which case nobody is waiting."""
        if len(self._runs) + self.pool.running + self.pool.queued >= self.pool.limit:
            self.link.flush(max(self.link.spacing, _LOAD_DELAY_SECONDS))

    def start_child(self, order: Order) -> Stop:
        return self.nursery.place(order, super().start_child)

    def _tick(self) -> None:
        watchdog = LoopWatchdog()
        while not self._closed.wait(_TICK_SECONDS):
            with self.lock:
                self.turns.expire()
                self.pool.pump()
                self._check_drained()
                if self._orphans and self._orphans[0] < monotonic():
                    self._orphans = None
                if self.pool.on_loop:
                    self._restart(watchdog.stuck(self.pool.on_loop))

    def _check_drained(self) -> None:
        if self._drain_by and (not self.undoable_flying or monotonic() > self._drain_by):
            self._drain_by = None
            self.link.post(m.Drained())

    def _restart(self, roots: set[str]) -> None:
        for run in list(self._runs.values()) if roots else ():
            if run.root in roots:
                run.memory.flying.clear()
                self.hand_back(run, None)


def _tell(run: TopRun, news: m.Refused | m.Opened | m.Redrafted | m.Granted) -> bool:
    """Whether it was a refusal."""
    match news:
        case m.Refused(_, causes):
            run.refused(causes)
        case m.Opened():
            run.opened()
        case m.Redrafted(_, guess):
            run.redrafted(guess)
        case m.Granted():
            run.granted()
    return isinstance(news, m.Refused)


def _still_applies(owner: Hashable, view: View) -> Mapping[str, Stored] | None:
    assert isinstance(owner, TopRun)
    return owner.still_applies(view)
