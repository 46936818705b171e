"""Queues on keys whose value feeds a paid call: one branch at a time reads, pays and proposes.

A key's queue is on one worker, its *home*. A scan queues on its prefix. A branch that needs several
turns waits until it can have them all. An item of an ordered map that has to wait for its place
lets the next item go on from its draft of the key. None of it is needed for safety.
"""

from __future__ import annotations

from bisect import insort
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from time import monotonic
from typing import TYPE_CHECKING

from anabranch.branch.attempt import Attempt, Interrupt
from anabranch.model.messages import Guess
from anabranch.model.records import Stored
from anabranch.model.values import large
from anabranch.state.views import View
from anabranch.worker.habits import families, is_scan, next_family, written_families

if TYPE_CHECKING:
    from anabranch.worker.top import TopRun
    from anabranch.worker.worker import Worker

# A holder that hangs loses its turn after this long, or ten times what its function usually takes.
_PATIENCE_SECONDS = 2.0
# Each restart may want other keys than the last, so a branch could be parked for ever.
_PARKS_MAX = 6


@dataclass(slots=True)
class _Turn:
    # Each holder builds on the draft of the one before. Only the last may lack one.
    holders: dict[TopRun, Guess | None] = field(default_factory=dict)
    since: float = 0.0
    waiting: list[TopRun] = field(default_factory=list)

    @property
    def holder(self) -> TopRun | None:
        return next(reversed(self.holders), None)

    def draft_for(self, run: TopRun) -> Guess | None:
        holder = self.holder
        if holder is None or holder.lane != run.lane or holder.age > run.age:
            return None
        return self.holders[holder] if run.follows is not None else None


class Turns:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._turns: dict[str, _Turn] = {}
        # The one run that may keep turns while it waits for more. Two could wait for each other.
        self._hoarder: TopRun | None = None

    # For a running attempt, which these may interrupt. The worker's lock is not held.

    def before_reading(
        self, run: TopRun, attempt: Attempt, child: Attempt | None, key: str, scans: bool
    ) -> None:
        family = next_family([attempt, child] if child else [attempt], scans)
        if family in run.habit.queued:
            self._take_or_interrupt(run, attempt, family, key)

    def catch_up(self, run: TopRun, attempt: Attempt) -> None:
        """Queue on the keys that it read before the queue was learned."""
        for family, key in _queued(run, attempt).items():
            self._take_or_interrupt(run, attempt, family, key)

    def _take_or_interrupt(self, run: TopRun, attempt: Attempt, family: int, key: str) -> None:
        if run.jumps_queues or run.parks >= _PARKS_MAX:
            return
        with self._worker.lock:
            if attempt.signalled or attempt.over or not run.restarts_for_free(attempt):
                return
            if self._worker.is_home(run, key):
                if not self._take(key, run):
                    if run.habit.probes():
                        return
                elif _agree(run.peek(), attempt.view, family, key):
                    return
            run.parks += 1
            run.parked_on = key
            attempt.signal(at_once=False)
        raise Interrupt

    # Hold the worker's lock to call the rest.

    def claim(self, run: TopRun) -> None:
        """It is already paying, so newcomers must wait for it."""
        attempt = run.attempt
        if attempt is not None and not (attempt.over or attempt.signalled):
            for family, key in _queued(run, attempt).items():
                if _agree(self._worker.replica.head, attempt.view, family, key):
                    self._take(key, run)

    def park(self, run: TopRun, key: str) -> bool:
        """True if its turn has come. Otherwise it is woken when it does, or has moved."""
        if self._worker.sends_home(run, key):
            return False
        wanted = (*run.turns, key)
        if not self._may_take(key, run):
            self.leave(run)
        run.wanted = wanted
        self._worker.load_changed()
        return self._acquire(run)

    def rejoin(self, run: TopRun, attempt: Attempt) -> bool:
        """Queue a finished attempt that cannot propose yet. True if it has its turns."""
        run.wanted = tuple(_queued(run, attempt).values())
        return self._acquire(run)

    def pass_on(self, run: TopRun, attempt: Attempt, written: Mapping[str, Stored]) -> None:
        """Only its place in an ordered map keeps this attempt from proposing."""
        # With several keys, later items overtake earlier ones that have yet to find all of theirs.
        queues = len(run.habit.ever_queued)
        if queues == len(run.turns) == 1 and (key := run.turns[0]) in attempt.reads:
            value = written.get(key, attempt.reads[key])
            blobs = large.reachable([value], attempt.staged.get)
            self._turns[key].holders[run] = Guess({key: value}, blobs)
            self._serve(run.turns)

    def proposed(self, run: TopRun, written: Mapping[str, Stored]) -> None:
        """Others that waited for a key which it did not write after all have waited in vain."""
        assert run.attempt is not None
        queued = _queued(run, run.attempt)
        awaited = {n: key for n, key in queued.items() if key in run.turns and self._awaited(key)}
        run.habit.acquit(awaited.keys() - written_families(awaited, written))
        self.leave(run)

    def leave(self, run: TopRun) -> None:
        run.wanted = ()
        self._release(run)

    def expire(self) -> None:
        now, hoarder = monotonic(), self._hoarder
        if hoarder is not None and any(map(self._is_behind_a_gate, hoarder.wanted)):
            self._release(hoarder)  # That gate may open only when it lets go.
        for turn in list(self._turns.values()):
            if turn.holder is not None and turn.waiting:
                patience = max(_PATIENCE_SECONDS, 10 * turn.holder.habit.seconds)
                if now - turn.since > patience:
                    self._release(turn.holder)

    def _holder(self, key: str) -> TopRun | None:
        return self._turns[key].holder if key in self._turns else None

    def _is_behind_a_gate(self, key: str) -> bool:
        return (holder := self._holder(key)) is not None and holder.follows is not None

    def _awaited(self, key: str) -> bool:
        return bool(self._turns[key].waiting)

    def _release(self, run: TopRun) -> None:
        freed, run.turns = run.turns, ()
        for key in freed:
            del self._turns[key].holders[run]
        self._serve(freed)

    def _serve(self, keys: Iterable[str]) -> None:
        woken = []
        for key in keys:
            turn = self._turns[key]
            while turn.waiting and self._may_take(key, turn.waiting[0]):
                successor = turn.waiting.pop(0)
                if key in successor.wanted and self._acquire(successor):
                    woken.append(successor)
            if not turn.holders:
                del self._turns[key]
        self._worker.wake(woken)

    def _acquire(self, run: TopRun) -> bool:
        """Give it all the turns that it wants, or queue it on one that is taken."""
        taken = [key for key in run.wanted if not self._may_take(key, run)]
        if taken and len(run.wanted) > 1 and not (self._hoarder and self._hoarder.wanted):
            self._hoarder = run
        if not taken or run is self._hoarder:
            for key in run.wanted:
                self._take(key, run)
        if taken:
            self._wait(taken[0], run)
            return False
        run.wanted = ()
        if run is self._hoarder:
            self._hoarder = None
        return True

    def _may_take(self, key: str, run: TopRun) -> bool:
        holder = self._holder(key)
        if holder is None or holder is run:
            return True
        turn = self._turns[key]
        first = turn.waiting[0] if turn.waiting else run
        if turn.draft_for(run) and (first.lane == run.lane or first.age > run.age):
            return True
        # A later branch behind a merge gate may be waiting for this very run. No two can oust each
        # other, since one is the older, and one without a gate is never ousted.
        is_earlier = run.age < holder.age or (run.lane is not None and run.follows is None)
        return holder.follows is not None and is_earlier

    def _take(self, key: str, run: TopRun) -> bool:
        if not self._may_take(key, run):
            return False
        turn = self._turns.setdefault(key, _Turn())
        if run in turn.holders and run.waits_in_lane:
            return True
        while turn.holder not in (None, run) and not turn.draft_for(run):
            ousted, _ = turn.holders.popitem()
            ousted.turns = tuple(other for other in ousted.turns if other != key)
            ousted.wanted += (key,)
            self._wait(key, ousted)
        if run not in turn.holders:
            run.turns, turn.since = (*run.turns, key), monotonic()
            if run.lane is not None:
                run.redrafted(turn.draft_for(run))
        turn.holders[run] = None
        return True

    def _wait(self, key: str, run: TopRun) -> None:
        if run not in (waiting := self._turns[key].waiting):
            insort(waiting, run, key=attrgetter("age"))


def _queued(run: TopRun, attempt: Attempt) -> dict[int, str]:
    return {family: key for family, key in families(attempt).items() if family in run.habit.queued}


def _agree(one: View, other: View, family: int, key: str) -> bool:
    return one.keys(key) == other.keys(key) if is_scan(family) else one.get(key) == other.get(key)
