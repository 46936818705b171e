"""One attempt of a child, whether its parent is on this worker or elsewhere."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from anabranch.branch.attempt import Attempt
from anabranch.branch.order import Order
from anabranch.client.waiting import Mode
from anabranch.worker.run import Run

if TYPE_CHECKING:
    from anabranch.worker.worker import Worker


class ChildRun(Run):
    def __init__(self, worker: Worker, order: Order) -> None:
        call, fork = order.call, order.fork
        super().__init__(worker, fork.id, fork.root, call.code, call.arguments, order.options)
        self._order, self.span = order, order.span
        self.runs = fork.runs  # It names its memory, which is filled before the attempt begins.

    async def go(self, mode: Mode) -> None:
        order, worker = self._order, self.worker
        attempt, top = order.begin(self), worker.tops.get(self.root)
        if top is not None and top.habit.queued and top.attempt is not None:
            attempt.turnstile = partial(worker.turns.before_reading, top, top.attempt, attempt)
        proposal, record = await self.run_attempt(attempt, mode)
        with worker.lock:
            self.attempt = None
            worker.nursery.forget(self)
            if not self.aborted:
                order.report(attempt, proposal, record)
            worker.pool.finish(self)

    def drafted(self, attempt: Attempt) -> None:
        if self.options.verify is not None:
            with self.worker.lock:
                self._order.on_draft(attempt.as_guess())
