"""A log in memory. It keeps bytes, so that nothing reaches it but through a commit."""

from msgspec import msgpack

from anabranch.log.cells import pack
from anabranch.model.records import (
    Batch,
    Claim,
    EffectRecord,
    Head,
    Record,
    StoredStep,
)

_encode = msgpack.Encoder().encode
_head, _records, _claim, _step, _effect, _batch = (
    msgpack.Decoder(kind).decode
    for kind in (Head, list[Record], Claim, StoredStep, EffectRecord, Batch)
)


class Fenced(Exception):
    pass


class Disk:
    def __init__(self, values, rules, on_commit):
        self.values, self.rules, self.on_commit = dict(values), rules, on_commit
        self.head = _encode(Head())
        self.holder = None
        self.batches = {}  # By number: the revision that it reaches, and its records.
        self.stamps, self.claims, self.steps, self.effects = {}, {}, {}, {}
        self.used_steps = set()


class MemoryLog:
    """One coordinator's hold on the disk. Like a real one, it can still read once it is fenced."""

    def __init__(self, disk):
        self._disk = disk
        head = self.head()
        head.epoch += 1
        disk.head, disk.holder = _encode(head), head.epoch
        self._epoch = head.epoch

    def check_fence(self):
        if self._disk.holder != self._epoch:
            raise Fenced

    def commit(self, batch):
        self.check_fence()
        disk, batch = self._disk, _batch(_encode(batch))
        disk.head = _encode(batch.head)
        disk.batches[batch.head.batch] = batch.head.revision, _encode(batch.records)
        for record in batch.records:
            disk.used_steps.update((record.verdict.id, key) for key in record.kept)
            for change in record.changes:
                _put(disk.values, change.key, change.after)
                _put(disk.stamps, change.key, change.after and change.stamp)
        tables = (disk.claims, batch.claims), (disk.steps, batch.steps)
        for table, rows in (*tables, (disk.effects, batch.effects)):
            for key, row in rows.items():
                _put(table, key, row and _encode(row))
        disk.on_commit(batch)

    def droppable(self, revision, batch):
        later = (number for number, (end, _) in self._disk.batches.items() if end > revision)
        return min(batch, min(later, default=self.head().batch + 1) - 1)

    def sweep(self):
        self.check_fence()
        disk, dropped = self._disk, self.head().dropped
        disk.batches = {number: row for number, row in disk.batches.items() if number > dropped}

    def head(self):
        return _head(self._disk.head)

    def rules(self):
        return self._disk.rules

    def load(self):
        return {
            key: pack((it, self._disk.stamps.get(key))) for key, it in self._disk.values.items()
        }

    def records(self, after_batch=0):
        for number, (_, records) in self._disk.batches.items():
            if number > after_batch:
                yield from _records(records)

    def latest(self, id):
        return next((r for r in reversed(list(self.records())) if r.verdict.id == id), None)

    def rewind(self, revision, *, key=None, prefix=""):
        first = {}
        later = (rows for end, rows in self._disk.batches.values() if end > revision)
        for record in (record for rows in later for record in _records(rows)):
            for change in record.changes:
                matches = change.key.startswith(prefix) and key in (None, change.key)
                if matches and record.verdict.revision > revision:
                    first.setdefault(change.key, change)
        return first

    def claims(self, ids):
        return {id: _claim(self._disk.claims[id]) for id in ids if id in self._disk.claims}

    def steps(self, branches):
        return self._steps(lambda branch, stored: branch in branches)

    def orphans(self):
        return self._steps(lambda branch, stored: stored.job is not None)

    def was_used(self, branch, key):
        return (branch, key) in self._disk.used_steps

    def effects(self):
        effects = map(_effect, self._disk.effects.values())
        return sorted(effects, key=lambda effect: (effect.branch, effect.order))

    def blob(self, digest):
        return None  # The workload's values are all small.

    def _steps(self, wanted):
        rows = [(branch, _step(row)) for (branch, _), row in self._disk.steps.items()]
        found = {}
        for branch, stored in sorted(rows, key=lambda row: row[1].step.order):
            if wanted(branch, stored):
                found.setdefault(branch, []).append(stored)
        return found


def _put(table, key, row):
    if row is None:
        table.pop(key, None)
    else:
        table[key] = row
