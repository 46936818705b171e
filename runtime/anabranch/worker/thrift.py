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
from anabranch.worker.habits import PAID_SECONDS, Suspicion, written_families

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
            run.setbacks.excuse()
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
        suspicion = Suspicion.of(attempt, record.causes, self._bare_seconds(attempt, record))
        if self._spared is not None:  # The key is innocent only if the replay makes this very call.
            suspicion.steps.add(self._spared)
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
        # The stale attempt may have been stopped before its writes.
        suspicion.written |= written_families(suspicion.families, attempt.changes)
        bare_seconds = min(self._bare_seconds(attempt, record), suspicion.bare_seconds)
        reused = sum(use.reused for use in attempt.uses)
        children_paid_again = attempt.family and reused < min(suspicion.calls, len(attempt.uses))
        # A queue makes the steps wait too, so it must save more time than they take.
        if children_paid_again or bare_seconds > max(PAID_SECONDS, self._step_seconds):
            self._found_waste(run, suspicion)
        elif suspicion.steps <= attempt.steps.keys():
            run.habit.acquit(suspicion.families)

    def _bare_seconds(self, attempt: Attempt, record: AttemptRecord) -> float:
        """Its time outside steps. Those of children are not timed, so they may have taken all."""
        seconds = record.ended - record.started
        has_paid = not all(use.reused for use in attempt.uses)
        in_steps = seconds if attempt.family and has_paid else attempt.step_seconds
        self._step_seconds = max(self._step_seconds, in_steps)
        return seconds - in_steps

    def _found_waste(self, run: TopRun, suspicion: Suspicion) -> None:
        self.suspicion, habit, worker = None, run.habit, run.worker
        with worker.lock:
            known = habit.queued
            habit.wasted(suspicion)
            if habit.queued - known:
                kin = [it for it in worker.tops.values() if it.habit is habit and it is not run]
                for other in (*kin, run):
                    worker.turns.claim(other)
                worker.wake(other for other in kin if other.waits_in_lane)
