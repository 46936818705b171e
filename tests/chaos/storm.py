"""Kills the coordinator, the workers and the driver of a job under load, in a seeded order."""

import random
import time
from collections import defaultdict
from pathlib import Path

from tests.chaos import load
from tests.faults.processes import COORDINATOR, WORKER, Driver, actors, kill
from tests.support import until

VICTIMS = ("coordinator", "worker", "driver")
_HASTY_SHARE = 0.25  # Of kills, those followed by another before the job has recovered.


class Storm:
    def __init__(self, log, signals, keys, seed):
        self._job = load.run, log, signals, keys
        self._signals, self._dice = signals, random.Random(seed)
        self._acknowledged = Path(signals.folder, "acknowledged")
        self._acknowledged.touch()
        self.recoveries = defaultdict(list)  # Seconds from a kill to the next merge, by victim.

    def blow(self, kills, tell=lambda line: None):
        victims = [VICTIMS[number % len(VICTIMS)] for number in range(kills)]
        self._dice.shuffle(victims)
        self._driver = Driver(*self._job)
        try:
            self._await_merge()
            recovered = True
            for number, victim in enumerate(victims, 1):
                time.sleep(self._dice.uniform(0, 0.6 if recovered else 2))
                self._kill(victim)
                if number < kills and self._dice.random() < _HASTY_SHARE:
                    recovered = False
                    tell(f"{number:4} {victim:12} and the next during recovery")
                    continue
                seconds = self._await_merge()
                if recovered:
                    self.recoveries[victim].append(seconds)
                recovered = True
                tell(f"{number:4} {victim:12} merging again after {seconds:.1f} s")
            self._signals.note("stop")
            code, output = self._driver.finish()
            assert code == 0, output
        finally:
            self._driver.__exit__()

    def _kill(self, victim):
        if victim == "driver":
            self._check_driver()
            self._driver.__exit__()
            self._driver = Driver(*self._job)
        else:
            title = COORDINATOR if victim == "coordinator" else WORKER
            found = until(lambda: self._check_driver() or actors(title, self._driver))
            kill(self._dice.choice(found))

    def _await_merge(self):
        """The seconds until a branch that runs after this moment is acknowledged."""
        start = time.time()

        def merged():
            self._check_driver()
            with self._acknowledged.open("rb") as file:
                file.seek(max(self._acknowledged.stat().st_size - 4096, 0))
                whole_lines = file.read().split(b"\n")[1:-1]
            return any(float(line.split()[2]) > start for line in whole_lines)

        until(merged)
        return time.time() - start

    def _check_driver(self):
        assert self._driver.poll() is None, f"the job ended by itself: {self._driver.finish()[1]}"
