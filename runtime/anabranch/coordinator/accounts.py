"""Keeps each branch's finished steps, and counts what was spent, wasted and saved.

Invariant: a step with an undo is either used by the attempt that merged, or forgotten in the same
transaction that stores its undo.
"""

from collections import Counter

from anabranch.coordinator.ledger import Ledger
from anabranch.coordinator.outbox import Outbox
from anabranch.coordinator.roster import Job, Peer, Task
from anabranch.model.messages import Receipt, Spent, StepDone, Submit
from anabranch.model.records import (
    MERGED,
    AttemptRecord,
    Failure,
    Record,
    StepRecord,
    StepUse,
    StoredStep,
    Verdict,
    add_cost,
)

_HOT_KEYS_KEPT = 32
_KEEPING_STEPS = ("failed", "cancelled", "stale", "conflict")
_ORPHANED = Failure("CancelledError", "its job was taken for dead, so its steps were undone.")


class Accounts:
    def __init__(self, ledger: Ledger, outbox: Outbox) -> None:
        self._ledger, self._outbox = ledger, outbox
        self._totals = ledger.head.totals
        self._spenders: set[Job] = set()

    def step_done(self, peer: Peer, job: Job, root: Task | None, message: StepDone) -> None:
        step = message.step
        known = root.steps.get(step.key) if root and root.steps else None
        is_news = not message.again or (message.receipt and known is None)
        if is_news:
            self._totals.steps_run += 1
            self._ledger.head_changed |= root is None or bool(
                step.cost
            )  # A crash must not undo it.
            for total in self._totals.spent, job.spent, peer.reported:
                add_cost(total, step.cost)
            if step.cost and job.settings.budget:
                self._spenders.add(job)
            if known is not None or root is None:
                add_cost(self._totals.wasted, (known or step).cost)
            if root is not None:
                root.unlisted = root.unlisted or []
                root.unlisted.append(step)
        if root is not None and (is_news or known is None):
            self._keep(root, step, peer, durable=bool(message.receipt))
        elif root is None and message.receipt:
            self._settle_late(message, job)
        if message.receipt:
            peer.outbox.append(Receipt(message.receipt))

    def _keep(self, root: Task, step: StepRecord, sender: Peer, durable: bool) -> None:
        if root.steps is None:
            root.steps = {}
        root.steps[step.key] = step
        if durable:
            owner = None if root.claim else root.job.name
            self._ledger.batch.steps[root.id, step.key] = StoredStep(step, owner)
        # A replay may run a child on another worker than the one where it made this call.
        # The sender may lack it too, if the call outlived its child or an earlier run of an id.
        outlived = root.stopped is not None or (root.claim and root.claim.runs)
        told: set[Peer | None] = {None} if outlived else {sender, None}
        for task in (root, *(root.children or ())):
            if task.worker not in told and task.worker is not None:
                told.add(task.worker)
                task.worker.outbox.append(StepDone(root.id, step, ticket=task.ticket))

    def _settle_late(self, message: StepDone, job: Job) -> None:
        """A call finished after its branch's verdict."""
        branch, step = message.branch, message.step
        record = self._ledger.latest(branch)
        if step.undo is not None:
            is_used = record is not None and step.key in record.kept  # It may not be sealed yet.
            if not (is_used or self._ledger.archive.was_used(branch, step.key)):
                span = record.attempts[-1].span if record and record.attempts else None
                self._outbox.add_undos(branch, [step], job, span)
                self._ledger.batch.steps[branch, step.key] = None
        elif record is not None and record.verdict.status in _KEEPING_STEPS:
            self._ledger.batch.steps[branch, step.key] = StoredStep(step, None)

    def settle_steps(self, task: Task, record: Record, used: list[bytes]) -> None:
        assert task.steps is not None
        status, used_keys = record.verdict.status, set(used)
        unused = [step for key, step in task.steps.items() if key not in used_keys]
        record.kept = [key for key in used if key in task.steps and task.steps[key].undo]
        for step in unused:
            add_cost(record.wasted, step.cost)
        add_cost(self._totals.wasted, record.wasted)
        for key in task.written_off:
            for unit, amount in task.steps[key].cost.items():
                self._totals.wasted[unit] = max(self._totals.wasted.get(unit, 0) - amount, 0)
        keeps = task.claim is not None and status in _KEEPING_STEPS
        undone = {step.key for step in unused if step.undo}
        for key, step in task.steps.items():
            rests_on_undone = step.undo is not None or not undone.isdisjoint(step.inner)
            if rests_on_undone or (task.claim and not keeps):
                self._ledger.batch.steps[task.id, key] = None
        span = task.message.span if isinstance(task.message, Submit) else None
        self._outbox.add_undos(task.id, unused, task.job, span)

    def undo_orphans(self, job: Job, now: float) -> None:
        """Undo the steps of branches whose job died, and which no rerun can resume."""
        attached = self._ledger.head.jobs
        for branch, stored in self._ledger.archive.orphans().items():
            is_settled = (branch, stored[0].step.key) in self._ledger.batch.steps
            if stored[0].job not in attached and not is_settled:
                # The job may yet come back, and must not merge on what has been undone.
                verdict = Verdict(branch, "cancelled", None, attempts=0, failure=_ORPHANED)
                record = Record(verdict, "branch", now, [])
                self._ledger.batch.records.append(record)
                self.count_end(record)
                self._outbox.add_undos(branch, [each.step for each in stored], job)
                self._ledger.batch.steps.update({(branch, each.step.key): None for each in stored})

    def list_paid_calls(self, task: Task, attempt: AttemptRecord) -> None:
        """Add those that nobody reported, as they were parked, cut short, lost or discarded."""
        listed = Counter((it.name, *it.cost.items()) for it in attempt.steps if not it.reused)
        missing = []
        for step in task.unlisted or ():
            listed[call := (step.name, *step.cost.items())] -= 1
            if listed[call] < 0:
                missing.append(StepUse(step.name, False, step.cost))
        attempt.steps, task.unlisted = missing + attempt.steps, None

    def count_attempt(self, attempt: AttemptRecord) -> None:
        totals = self._totals
        totals.identical_replays += attempt.identical
        for use in attempt.steps:
            if use.reused:
                totals.steps_reused += 1
                add_cost(totals.saved, use.cost)
        for cause in attempt.causes:
            if cause.key is not None:
                totals.hot_keys[cause.key] = totals.hot_keys.get(cause.key, 0) + 1
        if len(totals.hot_keys) > 8 * _HOT_KEYS_KEPT:
            totals.hot_keys = dict(Counter(totals.hot_keys).most_common(_HOT_KEYS_KEPT))

    def count_end(self, record: Record) -> None:
        totals, verdict = self._totals, record.verdict
        totals.outcomes[verdict.status] = totals.outcomes.get(verdict.status, 0) + 1
        if verdict.attempts > 1:
            totals.replays += verdict.attempts - 1
        if verdict.phantoms and verdict.status in MERGED:
            totals.phantoms[verdict.phantoms] = totals.phantoms.get(verdict.phantoms, 0) + 1

    def announce_spending(self) -> None:
        while self._spenders:
            job = self._spenders.pop()
            for peer in (job, *job.workers):
                tell_spending(job, peer)


def tell_spending(job: Job, peer: Peer) -> None:
    if job.settings.budget:
        elsewhere = {unit: total - peer.reported.get(unit, 0) for unit, total in job.spent.items()}
        peer.outbox.append(Spent(elsewhere, job.settings.budget))
