"""Keeps a branch from starving: while it holds a lease, merges that would make it stale wait.

A lease always runs out, and is never needed for safety.
"""

from __future__ import annotations

from dataclasses import dataclass

from anabranch.coordinator.roster import Task, Worker
from anabranch.model.messages import Granted, Propose, Reserve


@dataclass(eq=False)
class Lease:
    holders: dict[Task, int]  # Each with the ticket under which it asked.
    age: int
    keys: set[str]
    prefixes: tuple[str, ...]
    seconds: float
    shared_by: Worker | None
    expires: float = 0.0

    def covers(self, key: str) -> bool:
        return key in self.keys or key.startswith(self.prefixes)

    def overlaps(self, other: Lease) -> bool:
        mine, theirs = (*self.keys, *self.prefixes), (*other.keys, *other.prefixes)
        return any(map(other.covers, mine)) or any(map(self.covers, theirs))


class Leases:
    def __init__(self) -> None:
        self.granted: list[Lease] = []
        self.by_task: dict[Task, Lease] = {}
        self._waiting: list[Lease] = []
        self._held: list[tuple[Worker, Propose]] = []
        self._changed = False

    def request(self, task: Task, worker: Worker, wish: Reserve) -> None:
        self.release(task)
        shared_by = worker if wish.shared else None
        lease = next((x for x in self._waiting if shared_by and x.shared_by is shared_by), None)
        if lease is None:
            lease = Lease({}, task.age, set(), (), wish.seconds, shared_by)
            self._waiting.append(lease)
            self._waiting.sort(key=lambda waiting: waiting.age)
        lease.holders[task] = task.ticket
        lease.keys.update(wish.keys)
        lease.prefixes = tuple({*lease.prefixes, *wish.prefixes})
        self.by_task[task] = lease
        self._changed = True

    def release(self, task: Task) -> None:
        lease = self.by_task.pop(task, None)
        if lease is not None:
            del lease.holders[task]
            if not lease.holders:
                (self.granted if lease in self.granted else self._waiting).remove(lease)
                self._changed = True

    def expire(self, now: float) -> None:
        for lease in [lease for lease in self.granted if lease.expires <= now]:
            for task in list(lease.holders):
                self.release(task)

    def holds_back(self, task: Task, worker: Worker, message: Propose) -> bool:
        """Keep the proposal for later if it would spoil an older lease than its own."""
        own, written = self.by_task.get(task), message.proposal.written()
        for lease in self.granted:
            exempt = lease.shared_by is worker or (own is not None and own.age <= lease.age)
            if not exempt and any(map(lease.covers, written)):
                self._held.append((worker, message))
                return True
        return False

    def holds_behind(self, task: Task, worker: Worker, message: Propose) -> bool:
        """Keep a proposal that does not apply yet, if it may build on one that is being kept."""
        if task in self.by_task or not any(keeper is worker for keeper, _ in self._held):
            return False
        self._held.append((worker, message))
        return True

    def take_held(self) -> list[tuple[Worker, Propose]] | None:
        """If a lease has ended or been asked for, the proposals to try again before `grant`."""
        if not self._changed:
            return None
        held, self._held, self._changed = self._held, [], False
        return held

    def grant(self, now: float) -> None:
        passed_over: list[Lease] = []
        for lease in self._waiting:
            if any(lease.overlaps(other) for other in (*self.granted, *passed_over)):
                passed_over.append(lease)
                continue
            lease.expires = now + lease.seconds
            self.granted.append(lease)
            for task, ticket in lease.holders.items():
                assert task.worker is not None
                task.worker.outbox.append(Granted(ticket))
        self._waiting = passed_over
