"""Times whole commands on a log of a million revisions: `python -m tests.benchmarks.large_log`."""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import click

from anabranch.coordinator.state import State
from anabranch.log import open_log
from anabranch.log.cells import pack
from anabranch.model.records import (
    AttemptRecord,
    Batch,
    Change,
    Head,
    Mismatch,
    Record,
    RuleBook,
    Stamp,
    Verdict,
)
from anabranch.model.values.codec import decode, encode

TARGET_SECONDS = 1.0
STOCK_KEYS = 1000
STALE_EVERY = 10
# Each fills an equal share of the log, since a search pays both for rows and for bytes.
BATCH_SIZES = (1, 16, 256)
START_TIME = 1_800_000_000.0


def branch_id(revision):
    return f"order-{revision:07}"


def write_log(path, revisions, batch_sizes=BATCH_SIZES):
    """Each revision adds an order and takes from a stock. Every tenth was stale once."""
    values = {f"stock/{sku}": encode(10**6) for sku in range(STOCK_KEYS)}
    values["untouched"] = encode(True)
    head = Head()
    with closing(open_log(str(path), "benchmark", durable=False)) as log:
        log.create(values, {}, RuleBook())
        state = State(log.load())
        records = (_merge(number, state) for number in range(1, revisions + 1))
        while head.revision < revisions:
            size = batch_sizes[head.revision * len(batch_sizes) // revisions]
            batch = list(itertools.islice(records, size))
            head.batch, head.revision = head.batch + 1, head.revision + len(batch)
            head.totals.outcomes = {"committed": head.revision}
            head.totals.replays = head.revision // STALE_EVERY
            log.commit(Batch(head, batch))
            if log.wants_checkpoint:
                log.checkpoint(state.cells_from)


def _merge(revision, state):
    stale, id, now = revision % STALE_EVERY == 0, branch_id(revision), START_TIME + revision / 100
    stock = f"stock/{(revision - stale) % STOCK_KEYS}"  # A stale one shares its rival's.
    left, stamp = decode(state.get(stock)), Stamp(revision, id)
    attempts, causes = [AttemptRecord(revision - 1, now - 0.008, now - 0.001)], []
    if stale:
        rival = revision - 1, branch_id(revision - 1)
        causes = [Mismatch("value", stock, encode(left + 1), encode(left), *rival)]
        attempts.insert(0, AttemptRecord(revision - 2, now - 0.017, now - 0.009, causes=causes))
    changes = []
    for key, value in (f"order/{revision}", {"sku": stock, "quantity": 1}), (stock, left - 1):
        before, was = state.read(key)
        changes.append(Change(key, before, encode(value), was, stamp))
        state.cells[key] = pack((encode(value), stamp))
        if before is None:
            state.toggled[key] = True
    verdict = Verdict(id, "committed", revision, attempts=len(attempts), causes=causes)
    return Record(verdict, "reserve", now, attempts, changes)


def seconds_for(arguments):
    start = time.perf_counter()
    command = [sys.executable, "-m", "anabranch.cli", *arguments]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


@click.command()
@click.option("--revisions", type=click.IntRange(min=100), default=1_000_000, show_default=True)
@click.option("--runs", type=click.IntRange(min=1), default=5, show_default=True)
@click.option("--log", "kept", type=Path, help="Keep the log here, or use the one that is here.")
def main(revisions, runs, kept):
    """Exits 1 if a command's median is over a second."""
    with tempfile.TemporaryDirectory() as folder:
        path = kept or Path(folder, "large.db")
        if not path.exists():
            write_log(path, revisions)
        print(f"{revisions:,} revisions, {path.stat().st_size / 2**20:,.0f} MiB")
        medians = []
        for command, *arguments in (
            ["log"],
            ["show", "stock/7"],
            ["show", "order/10"],
            ["show", "stock/7", "--at", str(revisions // 2)],
            ["show", "untouched", "--at", "10"],  # No later change ends the search.
            ["explain", branch_id(10)],
            ["explain", branch_id(revisions)],
        ):
            times = [seconds_for([command, path, *arguments]) for _ in range(runs)]
            medians.append(statistics.median(times))
            label = " ".join([command, *arguments])
            print(f"{label:<28}median {medians[-1]:.2f} s, {min(times):.2f} to {max(times):.2f}")
    sys.exit(max(medians) > TARGET_SECONDS)


if __name__ == "__main__":
    main()
