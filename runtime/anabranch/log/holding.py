"""Who may write to a log.

Every live holder shares one lock, which the system frees when its process dies. A stranger must
get that lock alone; a restart of the stored owner only joins it. The lock is a courtesy: safety
comes from the head row, which names the one holder and epoch whose writes count.
"""

from __future__ import annotations

import random
import time
from dataclasses import dataclass
from typing import Any

from anabranch.log import batches, checkpoints, errors
from anabranch.log.database import Database
from anabranch.log.tables import (
    BATCHES,
    CHECKPOINT,
    EFFECTS,
    FORMAT,
    HEAD,
    STEPS,
    Table,
    create_tables,
    encode,
    holds_log,
    read_head,
    read_rules,
)
from anabranch.model.records import Head

# The coordinator of a job that was just killed takes a moment to die.
PATIENCE_SECONDS = 2.0


@dataclass(frozen=True, slots=True)
class Holder:
    owner: bytes  # The same for every restart of one coordinator.
    token: bytes  # Different for each.

    def write_head(self, database: Database, head: Head | None, *, epoch: int) -> None:
        """Replaces the head, unless the log has passed out of our hands at `epoch`."""
        row = HEAD.row(FORMAT, self.owner, self.token, head.epoch if head else 0, body=encode(head))
        sql = f"{HEAD.update} WHERE holder = ? AND epoch = ?"
        if not database.execute(sql, (*row[1:], self.token, epoch)):
            raise errors.fenced(database.location)

    def confirm(self, database: Database) -> None:
        (_, _, token, _), _ = read_head(database)
        if token != self.token:
            raise errors.fenced(database.location)

    def take(self, database: Database, *, again: bool) -> tuple[Head | None, bool]:
        """Takes the log under a new epoch. Returns its head, and whether the owner is the same."""
        self._lock(database, again=again)
        with database.transaction():
            head, resumed = None, False
            if holds_log(database):
                # This waits for a commit in flight, so the head that is read next is the last.
                database.execute(f"UPDATE {HEAD.name} SET epoch = epoch")
                if again:
                    self.confirm(database)
                (_, owner, _, _), head = read_head(database)
                resumed = owner == self.owner
            else:
                create_tables(database)
            if head is not None:
                head.epoch += 1
            epoch = head.epoch if head else 0
            row = HEAD.row(FORMAT, self.owner, self.token, epoch, body=encode(head))
            database.execute(HEAD.upsert, row)
        database.try_lock(shared=True)
        return head, resumed

    def _lock(self, database: Database, *, again: bool) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not database.try_lock(shared=False):
            if database.try_lock(shared=True):
                if again:
                    self.confirm(database)
                if holds_log(database) and read_head(database)[0][1] == self.owner:
                    database.evict()
                    return
                database.unlock()
            if time.monotonic() > deadline:
                raise errors.in_use(database.location)
            time.sleep(random.SystemRandom().uniform(0.01, 0.05))  # Two waiters fall out of step.


def check_before_taking(database: Database) -> None:
    """Refuses a log that a coordinator could not start from, while it is still unchanged."""
    database.execute(database.BEGIN_READ)
    if not holds_log(database) or (head := read_head(database)[1]) is None:
        return
    read_rules(database)
    position = checkpoints.position(database)
    _check_rows(database, CHECKPOINT)
    _check_rows(database, BATCHES, "batch > ?", position)
    _check_rows(database, EFFECTS)
    _check_rows(database, STEPS, "has_job = 1")
    if batches.count_after(database, position) != head.batch - position:
        raise errors.damaged(database.location, f"a batch after {position} is missing")


def _check_rows(
    database: Database, table: Table[Any], where: str = "TRUE", *parameters: int
) -> None:
    # A damaged key hides rows from a search, and so from their checksums, though a walk meets them.
    # The search goes backwards, or SQLite would step to each next row instead of looking for it.
    select, order = f"SELECT {table.key} FROM {table.name} WHERE", f"ORDER BY {table.key}"
    walked = database.query(f"{select} {where} {order}", parameters)
    found = database.query(f"{select} {table.key} IN ({select} {where}) {order} DESC", parameters)
    if walked != found[::-1]:
        raise errors.damaged(database.location, f"the rows of {table.name} are out of order")
    if problem := next(table.check(database, where, *parameters), None):
        raise errors.damaged(database.location, problem)
