"""Writing a log."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any, Final

from anabranch.log import batches, blobs, checkpoints, directory
from anabranch.log.cells import peek
from anabranch.log.checkpoints import CellsFrom
from anabranch.log.connecting import connect
from anabranch.log.database import Row
from anabranch.log.errors import LogUnreachable
from anabranch.log.holding import Holder, check_before_taking
from anabranch.log.reader import LogReader
from anabranch.log.tables import (
    BATCHES,
    BLOBS,
    CLAIMS,
    DIRECTORY,
    EFFECTS,
    RULES,
    STEPS,
    USED_STEPS,
    Table,
    encode,
    indexed,
    step_id,
)
from anabranch.model.errors import LogError
from anabranch.model.records import Batch, Head, RuleBook, Stored

# A checkpoint is due once the batches after it weigh this many times as much. Its cost for each
# merge is then constant, and so is the time to open for each key.
_CHECKPOINT_RATIO: Final = 2
# A small state is not worth rewriting for less than this.
CHECKPOINT_BYTES_MIN = 16 * 2**20
# Each part of a checkpoint weighs this many times as much as the batches since the part before, so
# it outruns any stream of merges, and holds them up no longer than they took.
_PART_RATIO: Final = 2
PART_BYTES_MIN = 2**16
_SWEEP_PART_BYTES: Final = 2**19  # Larger, since a caller waits for all of them.


def open_log(target: str, owner: str, *, durable: bool = True) -> Log:
    """Takes a log for one coordinator, making it if need be.

    `owner` is the same for each restart of that coordinator, which takes over from the one before
    at once. Any other owner is refused while a holder lives.
    """
    return Log(target, Holder(owner.encode(), os.urandom(16)), durable=durable, again=False)


class Log(LogReader):
    """A log in one coordinator's hands. Every write raises `Fenced` once it has passed on."""

    def __init__(self, target: str, holder: Holder, *, durable: bool, again: bool) -> None:
        with closing(connect(target, creating=not again)) as database:
            check_before_taking(database)
        database = connect(target, writing=True)
        super().__init__(database)
        # A closure keeps the password from anything that prints attributes.
        self._target: Callable[[], str] = lambda: target
        self._holder, self._durable = holder, durable
        self._weight_since_part = 0
        with database.closed_on_error():
            database.prepare(durable=durable)
            head, self.resumed = holder.take(database, again=again)
            self.epoch = head.epoch if head else 0
            self._batch = head.batch if head else None
            self._weigh(checkpoints.position(database) if head else 0)

    def reopen(self) -> Log:
        """Opens the log again after `LogUnreachable`, under a new epoch.

        Unlike `open_log`, it raises `Fenced` if a successor has taken over in the meantime.
        """
        self.close()
        return Log(self._target(), self._holder, durable=self._durable, again=True)

    def confirm(self) -> None:
        """Raises if the log is out of reach or has passed on."""
        self._holder.confirm(self._database)

    def create(
        self, values: Mapping[str, bytes], blobs: Mapping[bytes, bytes], rules: RuleBook
    ) -> None:
        """Writes revision 0."""
        if self._batch is not None:
            raise LogError(f"the log {self.location} has been created already.")
        with self._writing(Head()):
            checkpoints.create(self._database, values)
            self._put_blobs(blobs)
            self._put_rules(rules)
        self._batch = 0
        self._weigh(0)

    def commit(self, batch: Batch) -> None:
        """Writes one batch, which is on disk when this returns."""
        head = batch.head
        if head.batch - 1 != self._batch or head.epoch < self.epoch:
            raise LogError(
                f"batch {head.batch} of epoch {head.epoch} cannot follow batch {self._batch} of "
                f"epoch {self.epoch} in the log {self.location}."
            )
        row = batches.to_row(batch)
        with self._writing(head):
            self._database.execute(BATCHES.insert, row)
            directory.extend(self._database, head.batch)
            if batch.blobs:
                self._put_blobs(batch.blobs)
            if batch.claims:
                self._put(CLAIMS, ((indexed(id), (), (id, c)) for id, c in batch.claims.items()))
            if batch.steps:
                self._put(STEPS, _step_entries(batch))
            if used := [step_id(it.verdict.id, key) for it in batch.records for key in it.kept]:
                rows = [USED_STEPS.row(id, body=b"") for id in used]
                self._database.execute_many(USED_STEPS.upsert, rows)
            if batch.effects:
                self._put(EFFECTS, ((indexed(id), (), e) for id, e in batch.effects.items()))
            if batch.rules is not None:
                self._put_rules(batch.rules)
        self.epoch, self._batch = head.epoch, head.batch
        self._allowance -= batches.weight(row)
        if self.wants_checkpoint:
            self._weight_since_part += batches.weight(row)

    @property
    def wants_checkpoint(self) -> bool:
        """True from when a checkpoint is due until its last part has been written."""
        return self._allowance < 0

    def checkpoint(self, cells_from: CellsFrom) -> None:
        """Stores the next part of the state, which must be as of the last commit."""
        self._write_part(cells_from, max(_PART_RATIO * self._weight_since_part, PART_BYTES_MIN))

    def _write_part(self, cells_from: CellsFrom, budget: int) -> None:
        head = self._created_head()
        with self._writing(head):
            is_last = checkpoints.renew(self._database, head.batch, cells_from, budget)
        self._weight_since_part = 0
        if is_last:
            self._weigh(checkpoints.position(self._database))

    def droppable(self, revision: int, batch: int) -> int:
        """The last batch, at most `batch`, up to which no revision is after `revision`."""
        kept = batches.kept(self._database)
        if not kept:
            return min(batch, self._batch or 0)
        return min(batch, kept.start - 1 + batches.count_until(self._database, kept, revision))

    def sweep(self, cells_from: CellsFrom, between_parts: Callable[[], None]) -> None:
        """Deletes the batches up to `head.dropped`, and the blobs left unused.

        First it brings the checkpoint past them. `between_parts` may commit in the meantime.
        """
        while self._checkpoint_batch < (head := self._created_head()).dropped:
            self._write_part(cells_from, _SWEEP_PART_BYTES)
            between_parts()
        database = self._database
        with self._writing(head):
            for table in (BATCHES, DIRECTORY):
                database.execute(f"DELETE FROM {table.name} WHERE batch <= ?", (head.dropped,))
            if links := blobs.links(database):
                values = (peek(cell).value for _, cell in cells_from(""))
                roots = blobs.digests(values) | blobs.digests(self._remembered(head))
                unused = links.keys() - blobs.needed(roots, links)
                database.execute_many(BLOBS.delete, [(digest,) for digest in unused])
        database.reclaim()

    def _remembered(self, head: Head) -> Iterator[Stored]:
        """Every value that the log mentions outside the state."""
        for record in self.records():
            yield from blobs.in_changes(record)
            yield from blobs.in_causes(record.verdict.causes)
            for attempt in record.attempts:
                yield from blobs.in_causes(attempt.causes)
        for _, (_, claim) in CLAIMS.scan(self._database):
            if claim.verdict is not None:
                yield from blobs.in_causes(claim.verdict.causes)
        if head.last_change is not None:
            yield from blobs.in_causes([head.last_change])

    def _created_head(self) -> Head:
        with self._noticing_successor():
            head = self.head()
        if head is None:
            raise LogError(f"the log {self.location} has not been created yet.")
        return head

    def _weigh(self, checkpoint: int) -> None:
        due = max(_CHECKPOINT_RATIO * checkpoints.weight(self._database), CHECKPOINT_BYTES_MIN)
        self._checkpoint_batch = checkpoint
        self._allowance = due - batches.weight_after(self._database, checkpoint)

    @contextmanager
    def _writing(self, head: Head) -> Iterator[None]:
        with self._noticing_successor(), self._database.transaction():
            self._holder.write_head(self._database, head, epoch=self.epoch)
            yield

    @contextmanager
    def _noticing_successor(self) -> Iterator[None]:
        """A successor cuts our connection, which must not pass for a failure worth retrying."""
        try:
            yield
        except LogUnreachable:
            with suppress(LogUnreachable), closing(connect(self._target())) as database:
                self._holder.confirm(database)
            raise

    def _put(self, table: Table[Any], entries: Iterable[tuple[bytes, Row, object]]) -> None:
        """Each entry is a key, the other columns and a body. One without a body is deleted."""
        written, deleted = [], []
        for key, columns, body in entries:
            if body is None:
                deleted.append((key,))
            else:
                written.append(table.row(key, *columns, body=encode(body)))
        if written:
            self._database.execute_many(table.upsert, written)
        if deleted:
            self._database.execute_many(table.delete, deleted)

    def _put_blobs(self, new: Mapping[bytes, bytes]) -> None:
        rows = (blobs.to_row(digest, blob) for digest, blob in new.items())
        self._database.execute_many(f"{BLOBS.insert} ON CONFLICT DO NOTHING", rows)

    def _put_rules(self, rules: RuleBook) -> None:
        self._database.execute(RULES.upsert, RULES.row(0, body=encode(rules)))


def _step_entries(batch: Batch) -> Iterator[tuple[bytes, Row, object]]:
    for (branch, key), stored in batch.steps.items():
        has_job = stored is not None and stored.job is not None
        yield step_id(branch, key), (indexed(branch), int(has_job)), stored and (branch, stored)
