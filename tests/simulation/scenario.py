"""One seed's story: jobs and their scripts, a time of faults, and a calm in which all must end."""

import itertools
from contextlib import suppress

from anabranch.coordinator import attendance
from anabranch.model import requests
from anabranch.model.task import Options
from anabranch.model.values import codec
from tests.simulation import programs
from tests.simulation.disk import Disk
from tests.simulation.driver import Driver, Plan
from tests.simulation.peer import CODES
from tests.simulation.referee import Referee
from tests.simulation.service import Service
from tests.simulation.world import World, require

_PATIENCE_SECONDS = 200
_EVENTS_MAX = 100_000


class SeedFailed(Exception):
    pass


def simulate(seed, trace=None):
    """Give how often each path was reached, or raise with the seed."""
    world = World(seed, trace)
    try:
        Scenario(world).play()
    except Exception as error:
        raise SeedFailed(
            f"seed {seed}: {type(error).__name__}: {error}\n"
            f"Replay it with: python -m tests.simulation --seed {seed}"
        ) from error
    return world.reached


class Scenario:
    def __init__(self, world):
        self._world, self._dice = world, world.dice
        self._referee = Referee(world)
        initial = {key: codec.encode(value) for key, value in programs.INITIAL.items()}
        self._disk = Disk(initial, programs.RULES, self._referee.committed)
        self._service = Service(world, self._disk, shared=world.chance(0.5))
        self._drivers = []
        self._numbers = itertools.count()
        self._kinds = programs.pick_kinds(self._dice)

    def play(self):
        world = self._world
        script = self._script(self._dice.randint(4, 12))
        self._start(script)
        if self._service.shared and world.chance(0.7):
            world.note("two jobs")
            common = [plan for plan in _resumable(script) if not plan.in_lane]
            self._start(common + self._script(self._dice.randint(1, 4)))
        faults = self._dice.sample(_FAULTS, self._dice.randint(1, 4))
        for fault in self._dice.choices(faults, k=self._dice.randint(0, 7)):
            world.after(world.random() * world.between(0, world.calm_at), fault, self)
        self._run_until(lambda: world.now > world.calm_at and self._deserted())
        if self._disk.effects or self._disk.steps:
            self._start([])  # What a dead job has left undone waits for the next to join.
            self._run_until(self._deserted)
        ended = world.now
        self._run_until(lambda: world.now > ended + _JOB_SILENCE and self._deserted())
        self._referee.finish(self._disk)
        require(not (left := self._service.current.leftovers()), "empty tables", left)

    def _run_until(self, done):
        world = self._world
        deadline = world.now + _PATIENCE_SECONDS
        for _ in range(_EVENTS_MAX):
            if done() or world.now > deadline:
                break
            world.step()
        require(done(), "progress", [driver.name for driver in self._drivers if driver.alive])

    def _deserted(self):
        current = self._service.current
        if current.machine.ledger.head.jobs and self._service.shared:
            return False
        return current.alive and all(driver.has_left for driver in self._drivers)

    def _script(self, length):
        world, script = self._world, []
        ids, gates, haste = world.random(), 0.6 * world.random(), world.random()
        for _ in range(length):
            id = f"b{next(self._numbers)}"
            options = Options(id=id if world.chance(ids) else None, replays=world.chance(0.92))
            if world.chance(0.08):
                options.timeout = world.between(0.01, 0.3)
            if world.chance(0.03):
                options.resources = {"GPU": 1.0}
            program, code = programs.invent(self._dice, self._kinds), self._dice.choice(CODES)
            pause = 0 if world.chance(haste) else world.between(0, 0.25)
            plan = self._referee.plans[id] = Plan(id, program, code.digest, options, pause)
            # A rerun leaves out what has no id, so a branch with an id must not depend on that.
            leaders = [
                it.id for it in script[-3:] if not it.in_lane and (it.options.id or not options.id)
            ]
            if leaders and world.chance(gates / 2):
                plan.after = self._dice.choice(leaders)
            elif world.chance(gates):
                plan.in_lane = True
            elif world.chance(0.08):
                plan.held, plan.options = True, Options(replays=False)
            if world.chance(0.08):
                plan.cancel_in = world.between(0, 0.2)
            plan.deadly = world.chance(0.004)
            script.append(plan)
        again = [plan for plan in _resumable(script) if not plan.in_lane and world.chance(0.2)]
        return script + again

    def _start(self, script):
        name = f"job{next(self._numbers)}"
        self._world.say(name, "has the script", *(f"\n    {plan}" for plan in script))
        driver = Driver(self._world, self._service, self._referee, name, script, self._refused)
        self._drivers.append(driver)

    def _refused(self, driver):
        self._world.note("job compacted past")
        require(driver.was_cut, "compaction keeps unheard verdicts", driver.name)
        self._rerun(driver)

    def _rerun(self, driver):
        if driver not in self._drivers:
            return
        driver.die()
        self._referee.abandoned.update(plan.id for plan in driver.script)
        self._drivers.remove(driver)
        if not self._service.shared:
            self._service.close()
            self._service = Service(self._world, self._disk, shared=False)
        self._start(_resumable(driver.script))

    # Faults.

    def _some_driver(self):
        alive = [driver for driver in self._drivers if driver.alive]
        return self._dice.choice(alive) if alive else None

    def _some_worker(self):
        workers = [w for driver in self._drivers for w in driver.workers.values() if w.alive]
        busy = [worker for worker in workers if worker.runs]
        return self._dice.choice(busy or workers) if workers else None

    def kill_driver(self):
        if driver := self._some_driver():
            self._world.note("driver killed and rerun", driver.name)
            self._rerun(driver)

    def interrupt_driver(self):
        if driver := self._some_driver():
            self._world.note("driver interrupted and rerun", driver.name)
            driver.interrupt()
            self._world.after(self._world.between(0, 0.1), self._rerun, driver)

    def cut_off_driver(self):
        if driver := self._some_driver():
            self._world.note("driver cut off", driver.name)
            driver.was_cut = True
            self._referee.abandoned.update(plan.id for plan in driver.script)
            until = self._world.now + self._world.between(0, 2) * _JOB_SILENCE
            for peer in driver, *(driver.workers.values() if self._world.chance(0.6) else ()):
                peer.cut_until = until
            self._world.after(self._world.between(1, 2) * _JOB_SILENCE, self._visit)

    def _visit(self):
        """Another job comes, and compacts, while one may have been given up for dead."""
        if self._service.shared and self._some_driver():
            self._start([])
            self._world.after(0.2, self.compact)

    def kill_worker(self):
        if worker := self._some_worker():
            self._world.note("worker killed", worker.name)
            worker.driver.lose_worker(worker.name, lingers=0)

    def disown_worker(self):
        if worker := self._some_worker():
            self._world.note("zombie worker", worker.name)
            worker.driver.lose_worker(worker.name, lingers=self._world.between(0.1, 1))

    def cut_off_worker(self):
        if worker := self._some_worker():
            self._world.note("worker cut off", worker.name)
            seconds = self._dice.choice([0.5, 1.5 * attendance.WORKER_SILENCE_SECONDS])
            worker.cut_until = self._world.now + seconds * self._world.random()

    def kill_coordinator(self):
        self._world.note("coordinator killed")
        self._service.current.stop()

    def split_coordinator(self):
        self._service.split()

    def compact(self):
        with suppress(ConnectionError):
            self._service.current.ask(requests.Compact(self._dice.choice([0, 0, 2, None])))


_JOB_SILENCE = attendance.JOB_SILENCE_SECONDS
_FAULTS = [
    Scenario.kill_driver,
    Scenario.interrupt_driver,
    Scenario.cut_off_driver,
    Scenario.kill_worker,
    Scenario.disown_worker,
    Scenario.cut_off_worker,
    Scenario.kill_coordinator,
    Scenario.split_coordinator,
    Scenario.compact,
    Scenario.compact,
]


def _resumable(script):
    """The plans that another job can submit too: those with ids."""
    return list({plan.id: plan for plan in script if plan.options.id}.values())
