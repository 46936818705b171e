"""Runs many seeds, or replays one with a trace."""

import argparse
import sys
import time
from collections import Counter

from tests.simulation.scenario import SeedFailed, simulate


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=300, help="how many seeds to run")
    parser.add_argument("--start", type=int, default=0, help="the first of them")
    parser.add_argument("--seed", type=int, help="replay this seed with a trace")
    options = parser.parse_args()
    if options.seed is not None:
        simulate(options.seed, print)
        return 0
    reached, failures, began = Counter(), 0, time.process_time()
    for seed in range(options.start, options.start + options.seeds):
        try:
            reached.update(simulate(seed))
        except SeedFailed as failure:
            failures += 1
            print(failure, flush=True)
    for path, count in sorted(reached.items()):
        print(f"{count:10,}  {path}")
    seconds = time.process_time() - began
    print(f"{options.seeds:,} seeds in {seconds:.1f} s of CPU: {failures} failed")
    return 1 if failures else 0


sys.exit(main())
