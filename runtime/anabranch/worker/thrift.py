"""Keeps a top-level branch from paying for work that is bound to be stale.

It restarts the branch for free before a step when it is already doomed, and finds out whether a
stale attempt wasted paid work, which is what queues are learned from. None of it is needed for
safety.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from anabranch.branch.attempt import Attempt
from anabranch.model.messages import Pace
from anabranch.model.records import AttemptRecord
from anabranch.state.rebase import moved
from anabranch.worker.habits import PAID_SECONDS, Suspicion

if TYPE_CHECKING:
    from anabranch.worker.top import TopRun


class Thrift:
    """A run has one from its first step or stale attempt on."""

    suspicion: Suspicion | None = None
    _spared: bytes | None = None  # The call that the last early restart was meant to save.
    _restarts_help = True
    _step_seconds = 0.0  # The most that one of its attempts has spent in steps.

    def before_paying(self, run: TopRun, attempt: Attempt, name: str, key: bytes) -> None:
        if self.suspicion is not None:
            earlier = run.memory.superseded(run.id, name, attempt.steps)
            if earlier is not None and earlier.key in self.suspicion.steps:
                self._found_waste(run, self.suspicion)
                run.worker.turns.catch_up(run, attempt)
        if key == self._spared:  # What changed is not this step's input, so restarting is idle.
            self._restarts_help = False
            run.excuse_setback()
        self._spared = None
        if self._restarts_help and run.restarts_for_free(attempt):
            with attempt.lock, run.worker.lock:
                causes = moved(attempt.reads, attempt.checks.values(), run.peek(), attempt)
            if causes and not any(map(run.worker.rules.may_amend, causes)):
                self._spared = key
                attempt.interrupt(causes)

    def went_stale(self, run: TopRun, attempt: Attempt, record: AttemptRecord) -> None:
        habit = run.habit
        habit.met_contention()
        suspicion = Suspicion.of(attempt, record.causes, record.ended - record.started)
        self._step_seconds = max(self._step_seconds, attempt.step_seconds)
        if attempt.uses or self._spared is not None:
            self.suspicion = suspicion
        elif suspicion.bare_seconds > PAID_SECONDS and habit.pace is not Pace.QUICK:
            self._found_waste(run, suspicion)
        elif attempt.over:
            habit.acquit(suspicion.families)

    def replay_finished(self, run: TopRun, attempt: Attempt, record: AttemptRecord) -> None:
        suspicion, self.suspicion = self.suspicion, None
        if suspicion is None:
            return
        bare_seconds = record.ended - record.started - attempt.step_seconds
        # A queue makes the steps wait too, so it must save more time than they take.
        worth_saving = max(PAID_SECONDS, self._step_seconds, attempt.step_seconds)
        if min(bare_seconds, suspicion.bare_seconds) > worth_saving:
            self._found_waste(run, suspicion)
        elif suspicion.steps <= attempt.steps.keys():
            run.habit.acquit(suspicion.families)

    def _found_waste(self, run: TopRun, suspicion: Suspicion) -> None:
        self.suspicion, habit, worker = None, run.habit, run.worker
        with worker.lock:
            known = habit.queued
            habit.wasted(suspicion)
            if habit.queued - known:
                for other in worker.tops.values():
                    if other.habit is habit and other is not run and other.holds_slot:
                        worker.turns.claim(other)
