"""Writes histories to a log, and keeps in plain Python what the log should then say."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from anabranch.log.cells import pack, unpack
from anabranch.model.records import Batch, Change, Record, RuleBook, Stamp, Verdict


def loaded(log):
    """Its values, and the stamps of those that a merge wrote."""
    state = {key: unpack(cell) for key, cell in log.load().items()}
    stamps = {key: stamp for key, (_, stamp) in state.items() if stamp}
    return {key: value for key, (value, _) in state.items()}, stamps


class Scribe:
    def __init__(self, log, initial=None, blobs=None):
        self.log = log
        if log.head() is None:
            log.create(initial or {}, blobs or {}, RuleBook())
        self.head = log.head()
        self.values, self.stamps = loaded(log)
        self.records = []

    def merge(self, writes, id=None):
        self.head.revision += 1
        stamp = Stamp(self.head.revision, f"b{self.head.revision}" if id is None else id)
        changes = []
        for key, after in writes.items():
            before, was = self.values.pop(key, None), self.stamps.pop(key, None)
            changes.append(Change(key, before, after, was, stamp))
            if after is not None:
                self.values[key], self.stamps[key] = after, stamp
        return Record(Verdict(stamp.branch, "committed", stamp.revision), "merge", 1.5, [], changes)

    def commit(self, *records, **parts):
        self.head.batch += 1
        self.log.commit(Batch(self.head, list(records), **parts))
        self.records += records

    def write(self, *merges, **parts):
        """One batch, with a revision for each mapping of key to value."""
        self.commit(*map(self.merge, merges), **parts)

    def cells_from(self, start):
        keys = sorted(key for key in self.values if key >= start)
        return ((key, pack((self.values[key], self.stamps.get(key)))) for key in keys)

    def checkpoint(self):
        self.log.checkpoint(self.cells_from)

    def compact(self, floor, between_parts=lambda: None):
        self.head.epoch += 1
        self.head.floor, self.head.dropped = floor, self.log.droppable(floor, self.head.batch)
        self.commit()
        self.log.sweep(self.cells_from, between_parts)


def unmerged(id, status="failed", **verdict):
    return Record(Verdict(id, status, None, **verdict), "unmerged", 2.5, [])


def numbers(records):
    return [record.verdict.revision for record in records]


@contextmanager
def holder(act, target):
    """Runs one of the acts in `holders.py` in a process of its own."""
    with subprocess.Popen(
        [sys.executable, "-m", "tests.log.holders", act, target],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()
