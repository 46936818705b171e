"""Queues on keys whose value feeds a paid call: one branch at a time reads, pays and proposes."""

from __future__ import annotations

from bisect import insort
from dataclasses import dataclass, field
from time import monotonic
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from anabranch.worker.top import TopRun

# A holder that hangs loses its turn after this long, or ten times what its function usually takes.
_PATIENCE_SECONDS = 2.0


@dataclass(slots=True)
class _Turn:
    holder: TopRun
    since: float
    waiting: list[TopRun] = field(default_factory=list)


class Turns:
    """Hold the worker's lock to call anything here. Methods give the runs that may now go on."""

    def __init__(self) -> None:
        self._turns: dict[str, _Turn] = {}

    def take(self, key: str, run: TopRun) -> bool:
        turn = self._turns.get(key)
        if turn is None:
            self._turns[key] = _Turn(run, monotonic())
            run.turns += (key,)
            return True
        # A younger branch behind a merge gate may be waiting for this very run.
        return turn.holder is run or (
            turn.holder.follows is not None and turn.holder.ticket > run.ticket
        )

    def wait(self, key: str, run: TopRun) -> None:
        insort(self._turns[key].waiting, run, key=lambda waiting: waiting.ticket)

    def release(self, run: TopRun) -> list[TopRun]:
        keys, run.turns = run.turns, ()
        return [successor for key in keys if (successor := self._pass_on(key))]

    def has_waiting(self, key: str) -> bool:
        return bool(self._turns[key].waiting)

    def expire(self) -> list[TopRun]:
        now, successors = monotonic(), []
        for turn in list(self._turns.values()):
            patience = max(_PATIENCE_SECONDS, 10 * turn.holder.habit.seconds)
            if turn.waiting and now - turn.since > patience:
                successors += self.release(turn.holder)
        return successors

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
