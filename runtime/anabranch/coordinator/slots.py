"""Shares a job's `concurrency` among its workers.

Invariant: the slots held add up to at most `concurrency`. A worker is told to shrink first, and its
slots go to another only when it has reported that it no longer uses them.
"""

from anabranch.coordinator.roster import Job, Worker
from anabranch.model.messages import Slots, Staffed


def general_workers(job: Job) -> list[Worker]:
    return [worker for worker in job.workers if not worker.pool][: job.settings.concurrency]


def share_slots(job: Job, *, roster_changed: bool = False) -> None:
    free = job.settings.concurrency - sum(worker.slots_held for worker in job.workers)
    short = any(_wanted(worker) > worker.slots for worker in job.workers)
    if not (free or short or roster_changed):
        return
    general = general_workers(job)
    if roster_changed:
        job.outbox.append(Staffed(sum(not worker.pool for worker in job.workers)))
    for worker, share in _fair_shares(job, general).items():
        count = min(share, worker.slots_held + free)
        if count != worker.slots or roster_changed:
            free -= max(count - worker.slots_held, 0)
            worker.slots, worker.slots_held = count, max(count, worker.slots_held)
            worker.slots_serial += 1
            index = general.index(worker) if worker in general else -1
            worker.outbox.append(Slots(count, worker.slots_serial, index, len(general)))


def _wanted(worker: Worker) -> int:
    return min(worker.backlog, 1) if worker.pool else worker.backlog


def _fair_shares(job: Job, general: list[Worker]) -> dict[Worker, int]:
    """Each gets what it wants, or an equal part of what those that want less have left."""
    left = job.settings.concurrency
    shares = dict.fromkeys(job.workers, 0)
    for worker in job.workers:
        if worker.pool:
            shares[worker] = min(_wanted(worker), left)
            left -= shares[worker]
    rest = sorted((worker for worker in job.workers if not worker.pool), key=_wanted)
    for done, worker in enumerate(rest):
        shares[worker] = min(_wanted(worker), -(-left // (len(rest) - done)))
        left -= shares[worker]
    # Spare slots wait on the workers, so that new work starts without a round trip.
    for done, worker in enumerate(general):
        spare = -(-left // (len(general) - done))
        shares[worker] += spare
        left -= spare
    return shares
