import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from tests.simulation.scenario import simulate

SEEDS = 600

# A check says nothing about a path that no seed takes.
PATHS = """
    committed, rebased, stale, conflict, rejected, failed, cancelled, timed out,
    merged without writing, merged after another, merged in a lane, fell with its predecessor,
    replayed, refused, proposed on a guess, opened, granted, proposal held back by a lease,
    handed back, child merged, held branch handed in, read an old revision,
    step reused, step sent again, step outlived its run, undo run, orphan undone,
    effect run, effect repeated, effect given up,
    lost request, lost reply, late request, repeated request, frame out of order, resubmitted,
    crash before commit, crash after commit, coordinator killed, zombie coordinator fenced,
    worker killed, zombie worker, worker cut off, worker dismissed, kept killing its worker,
    driver interrupted and rerun,
    driver killed and rerun, driver cut off, two jobs, batches compacted away, job compacted past
"""


def test_the_promises_hold_under_faults():
    reached = Counter()
    for seed in range(SEEDS):
        reached.update(simulate(seed))
    paths = [path.strip() for path in PATHS.split(",")]
    assert {path: reached[path] for path in paths if reached[path] < 3} == {}


def test_a_seed_alone_decides_the_run():
    def counts(hash_seed):
        output = subprocess.run(
            [sys.executable, "-m", "tests.simulation", "--seeds", "60"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            capture_output=True,
            text=True,
            check=True,
        ).stdout
        return output.splitlines()[:-1]  # The last line has the time.

    assert counts("1") == counts("2") != []
