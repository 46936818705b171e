"""Where a worker's children run: beside their parent, or on another worker that has room."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from anabranch.branch.order import Order, Stop
from anabranch.model import messages as m
from anabranch.model.proposal import Proposal
from anabranch.model.records import AttemptRecord
from anabranch.model.shipping.code import Code
from anabranch.model.task import NO_OPTIONS, Call
from anabranch.state.views import Overlay
from anabranch.worker.child import ChildRun

if TYPE_CHECKING:
    from anabranch.worker.worker import Worker


class Nursery:
    """Hold the worker's lock to call anything here."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.by_root: dict[str, set[ChildRun]] = {}  # Those beside their parents.
        self._movable = 0

    def place(self, order: Order, send_away: Callable[[Order], Stop]) -> Stop:
        """One that was cut short goes where it was, since its calls may still be under way."""
        fork = order.fork
        stopped = self._worker.memory_of(fork.root, fork.runs).stopped
        stays = stopped.pop(fork.id, None)
        if stays is None or order.outlook or order.options.resources:
            stays = self._keeps(order)
        stop = self._start(order) if stays else send_away(order)

        def cut_short(at_once: bool) -> None:
            stopped[fork.id] = stays
            stop(at_once)

        return cut_short

    def _keeps(self, order: Order) -> bool:
        worker = self._worker
        if order.options.resources:
            return False
        habit, workers = worker.habits.get(order.call.code.kind), worker.place[1]
        pace = habit.pace if habit else m.Pace.UNKNOWN
        top = worker.tops.get(order.fork.root)
        needs_top = order.stays_near or (top is not None and top.habit.queued)
        stays = pace is m.Pace.QUICK or (needs_top and pace is not m.Pace.HEAVY)
        if stays or order.outlook or workers < 2 or worker.pool_name:
            return True
        self._movable += 1
        return self._movable % workers == 1

    def _start(self, order: Order) -> Stop:
        worker = self._worker
        run = ChildRun(worker, order)
        self.by_root.setdefault(run.root, set()).add(run)
        worker.pool.submit_child(run)
        worker.pool.pump()
        worker.load_changed()
        return partial(self._stop, run)

    def foster(self, submit: m.Submit, fork: m.Fork, code: Code) -> ChildRun:
        """A child whose parent is elsewhere, and hears of it through the coordinator."""
        assert submit.base is not None
        worker, post = self._worker, self._worker.link.post
        view = Overlay(worker.view_at(*submit.base), fork.guess.values)

        def start() -> None:
            if (submit.options or NO_OPTIONS).timeout is not None:
                with worker.lock:
                    post(m.Started(submit.ticket))

        def draft(guess: m.Guess) -> None:
            post(m.Drafted(submit.ticket, guess))

        def report(proposal: Proposal, attempt: AttemptRecord | None) -> None:
            post(m.ChildDone(submit.id, proposal, attempt, submit.ticket))

        call, staged = Call(code, submit.arguments, submit.options), fork.guess.blobs
        order = Order(call, fork, view, view, staged, submit.span, False, start, draft, report)
        run = ChildRun(worker, order)
        run.keep_memory()
        return run

    def abort_all(self, root: str, at_once: bool) -> None:
        for run in list(self.by_root.get(root, ())):
            self._stop(run, at_once)

    def forget(self, run: ChildRun) -> None:
        siblings = self.by_root.get(run.root, set())
        siblings.discard(run)
        if not siblings:
            self.by_root.pop(run.root, None)

    def _stop(self, run: ChildRun, at_once: bool) -> None:
        with self._worker.lock:
            run.abort(at_once)
            if run.attempt is None:
                self.forget(run)
