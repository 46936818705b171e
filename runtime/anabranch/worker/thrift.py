"""Keeps a top-level branch from paying for work that is bound to be stale.

It restarts for free before a step when it is already doomed, finds out whether a stale attempt
wasted paid work, and queues on keys where that keeps happening. None of it is needed for safety.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, cast

from anabranch.branch.attempt import Attempt
from anabranch.model.messages import Pace, home_of
from anabranch.model.records import AttemptRecord, Mismatch, Stored
from anabranch.state.rebase import moved
from anabranch.state.views import View
from anabranch.worker.habits import PAID_SECONDS, Suspicion
from anabranch.worker.run import Run

if TYPE_CHECKING:
    from anabranch.worker.top import TopRun

# Branches that each need several hot keys could take turns parking each other for ever.
_PARKS_MAX = 6


class Thrifty(Run):
    turns: tuple[str, ...] = ()
    parked_on: str | None = None
    jumps_queues = False
    at_home = False  # It has been moved once, which is enough.
    _parks = 0
    _suspicion: Suspicion | None = None
    _spared: bytes | None = None  # The call that the last early restart was meant to save.
    _restarts_help = True
    _step_seconds = 0.0  # The most that one of its attempts has spent in steps.

    def peek(self) -> View:
        raise NotImplementedError

    def may_restart(self) -> bool:
        raise NotImplementedError

    def excuse_setback(self) -> None:
        raise NotImplementedError

    def prepare(self, attempt: Attempt) -> None:
        if self.may_restart():
            attempt.turnstile = partial(self._before_reading, attempt)

    def before_paying(self, attempt: Attempt, name: str, key: bytes) -> None:
        suspicion = self._suspicion
        if suspicion is not None:
            earlier = self.memory.superseded(self.id, name, attempt.steps)
            if earlier is not None and earlier.key in suspicion.steps:
                self._found_waste(suspicion, attempt)
        if key == self._spared:  # What changed is not this step's input, so restarting is idle.
            self._restarts_help = False
            self.excuse_setback()
        self._spared = None
        if self._restarts_help and self._is_at_rest(attempt) and self.may_restart():
            with attempt.lock, self.worker.lock:
                causes = moved(attempt.reads, attempt.checks.values(), self.peek(), attempt)
            if causes and not any(map(self.worker.rules.may_amend, causes)):
                self._spared = key
                attempt.interrupt(causes)

    def _is_at_rest(self, attempt: Attempt) -> bool:
        """Whether a restart would throw away nothing that has been paid for."""
        return not attempt.steps_flying and attempt.family is None

    def went_stale(self, attempt: Attempt, causes: list[Mismatch], record: AttemptRecord) -> None:
        self.habit.met_contention()
        suspicion = Suspicion.of(attempt, causes, record.ended - record.started)
        self._step_seconds = max(self._step_seconds, attempt.step_seconds)
        if attempt.uses or self._spared is not None:
            self._suspicion = suspicion
        elif suspicion.bare_seconds > PAID_SECONDS and self.habit.pace is not Pace.QUICK:
            self._found_waste(suspicion, None)
        elif attempt.over:
            self.habit.acquit(suspicion.families)

    def replay_finished(self, attempt: Attempt, record: AttemptRecord) -> None:
        suspicion, self._suspicion = self._suspicion, None
        assert suspicion is not None
        bare_seconds = record.ended - record.started - attempt.step_seconds
        # A queue makes the steps wait too, so it must save more time than they take.
        worth_saving = max(PAID_SECONDS, self._step_seconds, attempt.step_seconds)
        if min(bare_seconds, suspicion.bare_seconds) > worth_saving:
            self._found_waste(suspicion, None)
        elif suspicion.steps <= attempt.steps.keys():
            self.habit.acquit(suspicion.families)

    def _found_waste(self, suspicion: Suspicion, attempt: Attempt | None) -> None:
        self._suspicion, habit, worker = None, self.habit, self.worker
        with worker.lock:
            known = habit.queued
            habit.wasted(suspicion)
            if habit.queued - known:
                for run in worker.tops.values():
                    if run.habit is habit and run is not self and run.holds_slot:
                        run.claim_turns()
        if attempt is not None and attempt.turnstile is not None:
            for place, key in enumerate(list(attempt.reads)):
                if place in habit.queued:
                    self._take_turn(attempt, key)

    def claim_turns(self) -> None:
        """It is already paying, so newcomers must wait for it."""
        attempt = self.attempt
        if attempt is not None and not (attempt.over or attempt.signalled):
            head = self.worker.replica.head
            for place, (key, seen) in enumerate(list(attempt.reads.items())):
                if place in self.habit.queued and head.get(key) == seen:
                    self.worker.turns.take(key, cast("TopRun", self))

    def _before_reading(self, attempt: Attempt, key: str) -> None:
        if len(attempt.reads) in self.habit.queued:
            self._take_turn(attempt, key)

    def _take_turn(self, attempt: Attempt, key: str) -> None:
        if self.jumps_queues or self._parks >= _PARKS_MAX or not self._is_at_rest(attempt):
            return
        with self.worker.lock:
            if not self._is_away_from_home(key):
                if not self.worker.turns.take(key, cast("TopRun", self)):
                    if self.habit.probes():
                        return
                elif self.peek().get(key) == attempt.view.get(key):
                    return
            self._parks += 1
            self.parked_on = key
        attempt.interrupt()

    def park(self) -> bool:
        """True if its turn has come. Otherwise it is woken when it does."""
        key, worker, run = self.parked_on, self.worker, cast("TopRun", self)
        assert key is not None
        self.parked_on = None
        if self.moves_home(key, queued=True):
            return False
        if worker.turns.take(key, run):
            return True
        self.give_up_turns(None)
        worker.turns.wait(key, run)
        worker.load_changed()
        return False

    def give_up_turns(self, written: Mapping[str, Stored] | None) -> None:
        turns, attempt = self.worker.turns, self.attempt
        if written is not None and attempt is not None:
            needless = {key for key in self.turns if key not in written and turns.has_waiting(key)}
            self.habit.acquit({n: key for n, key in enumerate(attempt.reads) if key in needless})
        self.worker.wake(turns.release(cast("TopRun", self)))

    def moves_home(self, key: str | None, *, queued: bool = False) -> bool:
        """Hand the branch back if its rivals gather on another worker."""
        worth_it = queued or self.habit.pace is not Pace.HEAVY
        if key is None or not (worth_it and self._is_away_from_home(key)):
            return False
        self.worker.hand_back(self, key)
        return True

    def _is_away_from_home(self, key: str) -> bool:
        index, workers = self.worker.place
        if self.at_home or index < 0 or self.worker.pool_name:
            return False
        return index != (home_of(key, workers) if self.habit.pace is Pace.HEAVY else 0)
