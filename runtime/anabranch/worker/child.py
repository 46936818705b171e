"""One attempt of a child, whether its parent is on this worker or elsewhere."""

from __future__ import annotations

from typing import TYPE_CHECKING

from anabranch.branch.attempt import Attempt
from anabranch.branch.site import Order
from anabranch.client.waiting import Mode
from anabranch.model.task import NO_OPTIONS
from anabranch.worker.run import Run

if TYPE_CHECKING:
    from anabranch.worker.worker import Worker


class ChildRun(Run):
    def __init__(self, worker: Worker, order: Order) -> None:
        call, fork = order.call, order.fork
        options = call.options or NO_OPTIONS
        super().__init__(worker, fork.id, fork.root, call.code, call.arguments, options)
        self.depth, self.runs, self.durable = fork.depth, fork.runs, fork.durable
        self.budgets, self.bases, self.span = fork.budgets, fork.bases, order.span
        self._order = order

    async def go(self, mode: Mode) -> None:
        order, worker = self._order, self.worker
        order.on_start()
        attempt = Attempt(self, order.view, order.truth, order.fork.attempt)
        if order.staged:
            attempt.staged.update(order.staged)
        proposal, record = await self.run_attempt(attempt, mode)
        with worker.lock:
            self.attempt = None
            worker.nursery.forget(self)
            if proposal is not None and not self.aborted:
                order.on_done(proposal, record)
            worker.pool.finish(self)

    def drafted(self, attempt: Attempt) -> None:
        if self.options.verify is not None:
            with self.worker.lock:
                self._order.on_draft(attempt.as_guess())
