"""Decides which worker gets each task, and when. Nothing here is needed for safety."""

import math
from collections import deque
from collections.abc import Iterator

from anabranch.coordinator.roster import Job, Task, Worker
from anabranch.coordinator.slots import general_workers
from anabranch.model.messages import Dismiss, Guess, Pace, Resume, Spread, Staff, Submit, home_of
from anabranch.model.records import StepRecord, within_scope

# Quick branches are sent far ahead, so that a worker stays busy while batches travel.
_QUICK_BACKLOG = 2048

# A task that two workers died with goes on alone, where a further death can only be its own doing.
QUARANTINE = "quarantine"
_QUARANTINE_AFTER_DEATHS = 2
_QUARANTINE_WORKERS = 4

# A worker that holds resources keeps them this long for the next branch, as it may hold a model.
_IDLE_SECONDS = 30.0


def enqueue(task: Task, *, first: bool = False) -> None:
    if resources := task.options.resources:
        task.pool = " ".join(f"{name}={amount:g}" for name, amount in sorted(resources.items()))
    elif task.deaths >= _QUARANTINE_AFTER_DEATHS:
        task.pool = QUARANTINE
    queue = task.job.queues.get(task.pool)
    if queue is None:
        queue = task.job.queues[task.pool] = deque()
        task.job.pools[task.pool] = resources or {}
    if first:
        queue.appendleft(task)
    else:
        queue.append(task)


def recall(task: Task) -> None:
    """Take the task from its worker, which hears of it with its next feed."""
    worker = task.worker
    if worker is not None:
        del worker.tasks[task.ticket]
        worker.ended.append(task.ticket)
        task.worker = None


def dispatch(job: Job, now: float) -> None:
    spread = {kind for kind, pace in job.paces.items() if pace is Pace.HEAVY}
    for worker in job.workers:
        if worker.spread != spread:
            worker.spread = spread
            worker.outbox.append(Spread(spread))
    for pool, queue in job.queues.items():
        if pool:
            _dispatch_dedicated(job, pool, queue, now)
        elif queue and (workers := general_workers(job)):
            expected, deadline = job.muster
            if len(workers) >= expected or now > deadline:
                _dispatch_general(job, queue, workers)


def _dispatch_general(job: Job, queue: deque[Task], workers: list[Worker]) -> None:
    concurrency, first = job.settings.concurrency, workers[0]
    while queue:
        task = queue[0]
        if not task.ended:
            pace = job.paces.get(task.code.kind) if task.code else None
            if job.calling and (caller := job.calling.pop(task.id, None)) and caller in workers:
                worker, room = caller, math.inf
            elif task.requester is not None:
                others = [worker for worker in workers if worker is not task.requester]
                worker, room = min(others or workers, key=_backlog), math.inf
            elif isinstance(task.message, Submit) and task.message.base is not None:
                worker, room = first, math.inf  # The merge of a held branch takes no place.
            elif task.home is not None:
                worker = workers[home_of(task.home, len(workers), pace is Pace.HEAVY)]
                room = math.inf
            elif pace is Pace.QUICK:
                worker, room = first, _QUICK_BACKLOG
            elif pace is Pace.CONTENDED or (task.lane and pace is not Pace.HEAVY):
                worker, room = first, 2 * concurrency
            else:
                worker, room = min(workers, key=_backlog), 1.5 * concurrency / len(workers)
            if worker.backlog >= room:
                return
            _assign(task, worker)
        queue.popleft()


def _dispatch_dedicated(job: Job, pool: str, queue: deque[Task], now: float) -> None:
    """These workers run one task at a time, and exist only while there is a use for them."""
    workers = [worker for worker in job.workers if worker.pool == pool]
    for worker in workers:
        while queue and (queue[0].ended or not worker.backlog):
            if not (task := queue.popleft()).ended:
                _assign(task, worker)
        if worker.tasks:
            worker.busy_at = now
    wanted_elsewhere = any(waiting for name, waiting in job.queues.items() if name and name != pool)
    patience = 1.0 if wanted_elsewhere or pool == QUARANTINE else _IDLE_SECONDS
    idle = [worker for worker in workers if now - worker.busy_at > patience]
    most = _QUARANTINE_WORKERS if pool == QUARANTINE else job.settings.concurrency
    count = min(len(workers) - len(idle) + len(queue), most)
    if count != job.staffed.get(pool, 0):
        job.staffed[pool] = count
        job.outbox.append(Staff(pool, job.pools[pool], count))
    for worker in idle:
        job.outbox.append(Dismiss(worker.name))
        job.workers.remove(worker)
        job.lost_workers.add(worker.name)


def _backlog(worker: Worker) -> int:
    return worker.backlog


def _assign(task: Task, worker: Worker) -> None:
    message, code = task.message, task.code
    assert message is not None
    worker.ticket = task.ticket = message.ticket = worker.ticket + 1
    worker.tasks[task.ticket], task.worker = task, worker
    worker.backlog += 1
    if code is not None and code.digest not in worker.codes_out.codes:
        worker.outbox.append(worker.codes_out.define(code))
    if task.steps or task.attempts or task.claim or task.ancestry or task.root or task.home:
        steps = child_steps(task) if task.root else list((task.steps or {}).values())
        runs = task.claim.runs if task.claim else 0
        guess = inherited(task) if task.follows and task.ancestry else None
        resume = Resume(steps, len(task.attempts), runs, task.bases or {}, guess, task.home)
        worker.outbox.append(resume)
    if (task.lane or task.ancestry) and isinstance(message, Submit):
        message.follows = task.follows.id if task.follows else None
    worker.outbox.append(message)


def child_steps(child: Task) -> list[StepRecord]:
    """The steps that a child may reuse, or with a budget to keep, all of its root's."""
    assert child.root is not None and isinstance(child.message, Submit) and child.message.fork
    fork, steps = child.message.fork, (child.root.steps or {}).values()
    return [step for step in steps if fork.budgets or within_scope(step.scope, fork.id)]


def inherited(task: Task) -> Guess:
    """The unmerged writes of a branch's predecessors."""
    guess = Guess({})
    for before in reversed([*predecessors(task)]):
        if before.draft is not None:
            guess.values |= before.draft.values
            guess.blobs |= before.draft.blobs
    return guess


def predecessors(task: Task) -> Iterator[Task]:
    """Those that must end before it may merge, nearest first."""
    while task.follows is not None:
        task = task.follows
        yield task
