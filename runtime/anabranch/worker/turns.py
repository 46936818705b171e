"""Queues on keys whose value feeds a paid call: one branch at a time reads, pays and proposes.

A key's queue is on one worker, its *home*. None of it is needed for safety.
"""

from __future__ import annotations

from bisect import insort
from collections.abc import Mapping
from dataclasses import dataclass, field
from time import monotonic
from typing import TYPE_CHECKING

from anabranch.branch.attempt import Attempt
from anabranch.model.records import Stored

if TYPE_CHECKING:
    from anabranch.worker.top import TopRun
    from anabranch.worker.worker import Worker

# A holder that hangs loses its turn after this long, or ten times what its function usually takes.
_PATIENCE_SECONDS = 2.0
# Branches that each need several hot keys could take turns parking each other for ever.
_PARKS_MAX = 6


@dataclass(slots=True)
class _Turn:
    holder: TopRun
    since: float
    waiting: list[TopRun] = field(default_factory=list)


class Turns:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._turns: dict[str, _Turn] = {}

    # For a running attempt, which these may interrupt. The worker's lock is not held.

    def before_reading(self, run: TopRun, attempt: Attempt, key: str) -> None:
        if len(attempt.reads) in run.habit.queued:
            self._take_or_interrupt(run, attempt, key)

    def catch_up(self, run: TopRun, attempt: Attempt) -> None:
        """Queue on the keys that it read before the queue was learned."""
        for place, key in enumerate(list(attempt.reads)):
            if place in run.habit.queued:
                self._take_or_interrupt(run, attempt, key)

    def _take_or_interrupt(self, run: TopRun, attempt: Attempt, key: str) -> None:
        if run.jumps_queues or run.parks >= _PARKS_MAX or not run.restarts_for_free(attempt):
            return
        with self._worker.lock:
            if self._worker.is_home(run, key):
                if not self._take(key, run):
                    if run.habit.probes():
                        return
                elif run.peek().get(key) == attempt.view.get(key):
                    return
            run.parks += 1
            run.parked_on = key
        attempt.interrupt()

    # Hold the worker's lock to call the rest.

    def claim(self, run: TopRun) -> None:
        """It is already paying, so newcomers must wait for it."""
        attempt = run.attempt
        if attempt is not None and not (attempt.over or attempt.signalled):
            head = self._worker.replica.head
            for place, (key, seen) in enumerate(list(attempt.reads.items())):
                if place in run.habit.queued and head.get(key) == seen:
                    self._take(key, run)

    def park(self, run: TopRun, key: str) -> bool:
        """True if its turn has come. Otherwise it is woken when it does, or has moved."""
        if self._worker.sends_home(run, key):
            return False
        if self._take(key, run):
            return True
        self.release(run)
        insort(self._turns[key].waiting, run, key=lambda waiting: waiting.ticket)
        self._worker.load_changed()
        return False

    def proposed(self, run: TopRun, written: Mapping[str, Stored]) -> None:
        """Others that waited for a key which it did not write after all have waited in vain."""
        assert run.attempt is not None
        needless = {key for key in run.turns if key not in written and self._turns[key].waiting}
        run.habit.acquit(place for place, key in enumerate(run.attempt.reads) if key in needless)
        self.release(run)

    def release(self, run: TopRun) -> None:
        keys, run.turns = run.turns, ()
        self._worker.wake([successor for key in keys if (successor := self._pass_on(key))])

    def expire(self) -> None:
        now = monotonic()
        for turn in list(self._turns.values()):
            patience = max(_PATIENCE_SECONDS, 10 * turn.holder.habit.seconds)
            if turn.waiting and now - turn.since > patience:
                self.release(turn.holder)

    def _take(self, key: str, run: TopRun) -> bool:
        turn = self._turns.get(key)
        if turn is None:
            self._turns[key] = _Turn(run, monotonic())
            run.turns += (key,)
            return True
        # A younger branch behind a merge gate may be waiting for this very run.
        return turn.holder is run or (
            turn.holder.follows is not None and turn.holder.ticket > run.ticket
        )

    def _pass_on(self, key: str) -> TopRun | None:
        turn = self._turns[key]
        while turn.waiting:
            successor = turn.waiting.pop(0)
            if not successor.aborted:
                turn.holder, turn.since = successor, monotonic()
                successor.turns += (key,)
                return successor
        del self._turns[key]
        return None
