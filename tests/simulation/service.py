"""Hosts the real switchboard and machine as `CoordinatorService` does, and lets them die."""

from msgspec import msgpack

from anabranch.coordinator.machine import Machine
from anabranch.coordinator.questions import Questions
from anabranch.coordinator.switchboard import Switchboard
from anabranch.model import requests
from anabranch.model.errors import OutcomeUnknownError
from tests.simulation.disk import Fenced, MemoryLog
from tests.simulation.world import require

# Longer than the real wait, which makes a long silence cheap to simulate.
_POLL_SECONDS = 5.0
_decode_reply = msgpack.Decoder(requests.Reply).decode


class Crash(Exception):
    pass


class Service:
    """One coordinator's address, behind which incarnations come and go."""

    def __init__(self, world, disk, shared):
        self.world, self.disk, self.shared = world, disk, shared
        self.zombie = None
        self.closed = False
        self.current = Incarnation(self, resumed=False)

    def route(self):
        if self.zombie and self.zombie.alive and self.world.chance(0.4):
            return self.zombie
        return self.current

    def restart(self):
        if not (self.closed or self.current.alive):
            self.current = Incarnation(self, resumed=True)

    def split(self):
        """Start a successor while the old incarnation still runs."""
        if self.current.alive:
            self.world.note("zombie coordinator")
            self.zombie, self.current = self.current, Incarnation(self, resumed=True)
            self.world.after(self.world.between(0.1, 1.5), self.zombie.stop)

    def close(self):
        self.closed = True
        self.current.stop()


class Incarnation:
    def __init__(self, service, resumed):
        self._service, self._world = service, service.world
        self._log = MemoryLog(service.disk)
        self.machine = Machine(self._log, self._world.now, resumed=resumed, shared=service.shared)
        self.board = Switchboard(self.machine, self._commit)
        self.alive = True
        self.jobs_seen = {}
        self._callers, self._parked = [], []
        self._world.say("coordinator starts at epoch", self.machine.ledger.head.epoch)
        self._world.after(0.05, self._tick)

    def call(self, request, answer):
        """`answer` gets a reply, or an exception."""
        if not self.alive:
            answer(ConnectionError())
            return
        if not self._callers:
            self._world.after(self._world.between(0, 0.01), self._advance)
        self._callers.append((requests.decode(request), answer))

    def ask(self, question):
        if not self.alive:
            raise ConnectionError
        head = self.machine.ledger.head
        dropped = head.dropped
        result = Questions(self.machine, self._log).answer(question)
        try:
            if self.machine.ledger.dirty:
                self.board.flush(self._world.now)
            if head.dropped != dropped:
                self._world.note("batches compacted away", head.dropped)
                self._log.sweep()
        except (Crash, Fenced):
            self.stop()
            raise ConnectionError from None
        self._answer_parked()
        return result

    def stop(self):
        if self.alive:
            self._world.say("coordinator stops at epoch", self.machine.ledger.head.epoch)
            self.alive = False
            for _, answer, *_ in (*self._callers, *self._parked):
                answer(ConnectionError())
            self._callers, self._parked = [], []
            self._world.after(self._world.between(0.01, 0.2), self._service.restart)

    def _tick(self):
        if self.alive:
            self._advance(tick=True)
            busy = self._world.now < self._world.calm_at or self.machine.outbox.active.total()
            self._world.after(self._world.between(0.05, 0.4 if busy else 1.9), self._tick)

    def _advance(self, tick=False):
        now, machine = self._world.now, self.machine
        if not (self.alive and (tick or self._callers)):
            return
        self._callers.sort(key=lambda caller: caller[0].peer not in machine.jobs)
        try:
            while self._callers:
                self._accept(*self._callers[0])
                del self._callers[0]
            if tick:
                machine.tick(now)
            self.board.flush(now)
        except Fenced:
            self._world.note("zombie coordinator fenced")
            self.stop()
        except Crash:
            self.stop()
        else:
            self._inspect()
            self._answer_parked()

    def _accept(self, frame, answer):
        world = self._world
        if frame.messages and world.trace:
            world.say(f"epoch {self.machine.ledger.head.epoch} gets", frame)
        try:
            connection = self.board.accept(frame, world.now)
        except OutcomeUnknownError as error:
            answer(error)
            return
        if connection is None:
            answer(ConnectionError())
            return
        if frame.number >= connection.frames.expected:
            world.note("frame out of order")
        self._parked.append((frame, answer, connection, world.now + _POLL_SECONDS))

    def _answer_parked(self):
        parked, self._parked = self._parked, []
        for call in parked:
            frame, answer, connection, until = call
            if connection.closed:
                answer(ConnectionError())
            elif connection.keeps_waiting(frame) and self._world.now < until:
                self._parked.append(call)
            else:
                answer(_decode_reply(requests.encode(connection.reply())))

    def _commit(self, batch):
        if self._world.suffers("crash before commit"):
            raise Crash
        self._log.commit(batch)
        if self._world.suffers("crash after commit"):
            raise Crash

    def _inspect(self):
        for job in self.machine.jobs.values():
            self.jobs_seen[job] = None
            held = sum(worker.slots_held for worker in job.workers)
            require(held <= job.settings.concurrency, "slots", job.name, held)
        if self is self._service.current:
            for branch, key in self._service.disk.steps:
                task = self.machine.branches.live.get(branch)
                require(not task or key in (task.steps or ()), "finished steps survive", key)
        if self.machine.branches.leases._held:
            self._world.reached["proposal held back by a lease"] += 1

    def counts_on(self, worker):
        connection, peer = (
            self.board._connections.get(worker.name),
            self.machine.peers.get(worker.name),
        )
        if not (connection and peer and peer in peer.job.workers):
            return False
        return (connection.number, connection._incarnation) == (
            worker.connection,
            worker.incarnation,
        )

    def leftovers(self):
        """The tables that still hold something."""
        machine, leases = self.machine, self.machine.branches.leases
        tables = {
            "connections": self.board._connections,
            "peers": machine.peers,
            "live": machine.branches.live,
            "leases": [*leases.granted, *leases.by_task, *leases._waiting, *leases._held],
            "effects": [*machine.outbox._chains, *machine.outbox.active],
        }
        for job in (job for job in self.jobs_seen if job.leaving):
            peers = [job, *job.workers]
            tables[job.name] = [
                *job.tasks,
                *job.lanes,
                *job.stand_ins,
                *(c for p in peers for c in p.children),
            ]
        return {name: list(table) for name, table in tables.items() if table}
