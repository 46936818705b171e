"""A worker that speaks as the real one does: its mail, its slots and its steps."""

import itertools
from collections import deque

from msgspec import msgpack

from anabranch.model import messages as m
from anabranch.model import requests
from anabranch.state.versions import Versions
from anabranch.worker.replica import Replica
from tests.simulation.peer import CODES, Peer
from tests.simulation.runs import ChildRun, EffectRun, TopRun
from tests.simulation.world import require


class Worker(Peer):
    blobs = None  # The workload's values are all small.

    def __init__(self, driver, name, pool):
        super().__init__(driver.world, driver.service, name)
        self.driver, self.referee, self.pool = driver, driver.referee, pool
        self.runs, self.tops, self.away = {}, {}, {}
        self.ready, self.running = deque(), 0
        self.numbers = itertools.count(1)
        self._orphans, self._unreceipted = {}, {}
        self._bookings_flying = self._slots_serial = 0
        self._resume = None
        self._draining = False
        self.connect()

    def die(self):
        self.alive = False

    def crash(self):
        self.die()
        if self.name in self.driver.workers:
            self.driver.lose_worker(self.name, lingers=0)

    def connected(self):
        self.post(m.Enlist(self.driver.name, self.pool))
        for message, _ in self._unreceipted.values():
            self.world.reached["step sent again"] += 1
            message.again = True
            self.post(message)
        self._orphans |= {(run.root, run.runs): run.memory for run in self.runs.values()}
        for (root, _), memory in self._orphans.items():
            for step in memory.values():
                self.post(m.StepDone(root, step, again=True))
        for submit, _ in self.away.values():
            self.post_task(submit)
        for ticket in list(self.runs):
            self._drop(ticket)
        self.replica = self._load = None
        self._limit = self._ticket = 0
        self._known_codes = m.CodeTable()

    def sending(self):
        load = m.Load(self._ticket, self.running, len(self.ready), self._slots_serial)
        if load != self._load:
            self._load = load
            self.post(load)

    def receive(self, messages):
        stirred, refused = [], False
        for message in messages:
            if isinstance(message, m.Refused | m.Opened | m.Redrafted | m.Granted):
                if run := self.runs.get(message.ticket):
                    self.world.reached[type(message).__name__.lower()] += 1
                    run.hear(message)
                    refused |= isinstance(message, m.Refused)
                    stirred.append(run)
            else:
                self._receive(message)
        if self.replica is not None:
            self.replica.refresh(TopRun.still_applies if refused else None)
        for run in stirred:
            run.wake()
        self.pump()

    def _receive(self, message):
        match message:
            case m.Feed():
                self.replica = self.replica or Replica(message)
                self.replica.advance(message)
                for ticket in message.ended:
                    self._drop(ticket)
            case m.Submit():
                require(message.code in self._known_codes.codes, "code comes first", message)
                resume, self._resume = self._resume, None
                self._admit((ChildRun if message.fork else TopRun)(self, message, resume))
            case m.Slots(count, serial):
                self._limit, self._slots_serial = count, serial
            case m.Define():
                self._known_codes.learn(message)
            case m.Resume():
                self._resume = message
            case m.RunEffect():
                self._admit(EffectRun(self, message))
            case m.StepDone(_, step, ticket=ticket) if ticket in self.runs:
                self.runs[ticket].memory[step.key] = step
            case m.Receipt(number) if number in self._unreceipted:
                sent, run = self._unreceipted.pop(number)
                if sent.step.undo:
                    self.referee.booked(sent)
                self.world.after(0, run.advance)
            case m.ChildDone(token) if token in self.away:
                self.away.pop(token)[1].child_done(message.proposal)
            case m.Drain():
                self._draining = True
                self._check_drained()

    def _admit(self, run):
        self._ticket, self.runs[run.ticket] = run.ticket, run
        self.ready.append(run)
        if self.world.chance(0.1):
            kind = self.world.dice.choice(CODES).kind
            self.post(m.Paced(kind, self.world.dice.choice(list(m.Pace))))

    def _drop(self, ticket):
        if run := self.runs.pop(ticket, None):
            run.abort()

    def hand_back(self, run):
        self.world.note("handed back", run.id)
        self.post(m.Returned(run.ticket, self.world.dice.choice([None, "count"])))
        self._drop(run.ticket)

    def pump(self):
        while self.ready and self.running < self._limit:
            run = self.ready.popleft()
            run.holds_slot = True
            self.running += 1
            self.world.after(0, run.advance)
        self._check_slots()
        self.flush()

    def _check_slots(self):
        """Count what really runs, on the workers that the coordinator has not given up on."""
        current = self.service.current
        peers = [w for w in self.driver.workers.values() if w.running and current.counts_on(w)]
        running = sum(worker.running for worker in peers)
        require(running <= self.driver.settings.concurrency, "slots", self.driver.name, running)

    def memory_of(self, root, runs):
        sharing = (run.memory for run in self.runs.values() if (run.root, run.runs) == (root, runs))
        return self._orphans.get((root, runs), next(sharing, {}))

    def start_step(self, run, step):
        self._bookings_flying += bool(step.undo)
        self.world.after(self.world.between(0, 0.1), self._finish_step, run, step)

    def _finish_step(self, run, step):
        """A call that is under way finishes, whatever has become of its branch."""
        if not self.alive:
            return
        self.world.note("step outlived its run" if run.aborted else "step run", step.key)
        step.order = max((known.order for known in run.memory.values()), default=0) + 1
        run.memory[step.key] = step
        message = m.StepDone(run.root, step)
        self.post(message)
        if step.undo or run.durable:
            message.receipt = next(self.numbers)
            self._unreceipted[message.receipt] = message, run
        else:
            run.advance()
        self._bookings_flying -= bool(step.undo)
        self._check_drained()

    def _check_drained(self):
        if self._draining and not self._bookings_flying:
            self._draining = False
            self.post(m.Drained())

    def view_at(self, revision, epoch):
        """Raises `ConnectionError` while the coordinator is down."""
        truth = self.replica.truth
        if revision == truth.revision:
            return truth
        self.world.note("read an old revision", revision)
        values = msgpack.decode(self.service.current.ask(requests.Scan(revision, "")))
        return Versions(values, revision, epoch).newest
