"""Jobs and workers come, go, fall silent and come back."""

from __future__ import annotations

from anabranch.coordinator import children
from anabranch.coordinator.accounts import Accounts, tell_spending
from anabranch.coordinator.branches import Branches
from anabranch.coordinator.dispatch import enqueue, recall
from anabranch.coordinator.ledger import Ledger
from anabranch.coordinator.outbox import Outbox
from anabranch.coordinator.roster import Job, Peer, Task, Worker
from anabranch.coordinator.slots import share_slots
from anabranch.model import messages as m
from anabranch.model.errors import AnabranchError
from anabranch.model.failure import capture
from anabranch.model.proposal import Ending, Proposal
from anabranch.model.records import MERGED, AttemptRecord, Failure, JobRecord

# Peers call at least once a second. A worker is silent when a call holds the interpreter's lock;
# one that runs a single task harms no other, so it gets much longer.
JOB_SILENCE_SECONDS = 15.0
WORKER_SILENCE_SECONDS = 30.0
DEDICATED_SILENCE_SECONDS = 1800.0
# A longer gap between ticks means that it was the coordinator that stood still.
_STALL_SECONDS = 2.0
# How long a restart waits for a job's workers, which say what they were in the middle of.
_MUSTER_SECONDS = 2.0

DEATHS_MAX = 5


class Attendance:
    def __init__(
        self,
        ledger: Ledger,
        branches: Branches,
        accounts: Accounts,
        outbox: Outbox,
        now: float,
        resumed: bool,
        shared: bool,
    ) -> None:
        self._ledger, self._branches = ledger, branches
        self._accounts, self._outbox = accounts, outbox
        self._shared = shared
        self._ticked_at = self._expecting_since = now
        self._departed: list[Job] = []
        self.peers: dict[str, Peer] = {}
        self.jobs: dict[str, Job] = {}
        if not resumed:
            ledger.head.jobs.clear()

    def admits(self, name: str, greeting: m.Upward) -> bool:
        """Whether a connection may open with this message. A worker waits for its job."""
        if isinstance(greeting, m.Enlist):
            return greeting.job in self.jobs and name not in self.jobs[greeting.job].lost_workers
        return isinstance(greeting, m.Join)

    def can_resume(self, greeting: m.Join) -> bool:
        """False if compaction may have dropped verdicts that this job has not heard."""
        missed = greeting.heard is not None and greeting.heard < self._ledger.head.dropped
        return not (missed and greeting.unfinished)

    def join(self, greeting: m.Join, now: float) -> set[str]:
        """Attach or reattach a job. Give the ids among its unfinished that have in fact ended."""
        head, job = self._ledger.head, self.jobs.get(greeting.job)
        if job is None:
            if not self._shared:  # Any other is the job of an earlier run.
                head.jobs = {name: it for name, it in head.jobs.items() if name == greeting.job}
            job = Job(greeting.job, now, greeting.settings)
            stored = head.jobs.setdefault(job.name, JobRecord(head.batch, head.revision))
            job.heard = stored.heard if greeting.heard is None else greeting.heard
            job.spent, job.muster = stored.spent, (greeting.workers, now + _MUSTER_SECONDS)
            self.jobs[job.name] = self.peers[job.name] = job
            if job.settings.resume_effects:
                self._outbox.adopt(job, head.jobs.keys() - {job.name})
                self._accounts.undo_orphans(job, now)
        # The write stops a coordinator that has a successor, before it wins a job back.
        self._ledger.head_changed = True
        children.drop_all(job.children.values())
        job.outbox, job.verdicts, job.reported, job.staffed = [], [], {}, {}
        job.codes_in.codes.clear()
        job.pins = greeting.pins
        job.outbox += map(m.Dismiss, sorted(job.lost_workers))
        tell_spending(job, job)

        unfinished = {id for id in greeting.unfinished if id not in job.tasks}
        missed = {}
        if unfinished and greeting.heard is not None:
            records = self._ledger.archive.records(greeting.heard)
            ours = (it.verdict for it in records if not it.jobs or job.name in it.jobs)
            missed = {verdict.id: verdict for verdict in ours if verdict.id in unfinished}
        job.fallen |= {id: head.batch for id, it in missed.items() if it.status not in MERGED}
        job.outbox.append(m.Ended(head.batch, list(missed.values())))
        return set(missed)

    def enlist(self, name: str, greeting: m.Enlist, now: float) -> None:
        job = self.jobs[greeting.job]
        if isinstance(earlier := self.peers.get(name), Worker):
            self._lose(earlier, deaths=0)
        worker = self.peers[name] = Worker(name, now, job, greeting.pool)
        job.workers.append(worker)
        job.calling |= {id: worker for id in greeting.calling if id in job.tasks}
        for id, epoch in greeting.epochs.items():
            task = job.tasks.get(id)
            if task and task.worker is None and epoch != self._ledger.head.epoch:
                self._branches.outlived_epoch(task, epoch)
        worker.outbox.append(m.Welcome(self._ledger.rules, job.settings.concurrency))
        if job.classes is not None:
            worker.outbox.append(m.Classes(job.classes))
        tell_spending(job, worker)
        share_slots(job, roster_changed=True)

    def worker_died(self, job: Job, name: str, deaths: int = 1) -> None:
        job.lost_workers.add(name)
        if isinstance(worker := self.peers.get(name), Worker):
            self._lose(worker, deaths)

    def _lose(self, worker: Worker, deaths: int) -> None:
        """Send its tasks elsewhere, with their finished steps."""
        del self.peers[worker.name]
        if worker in worker.job.workers:
            worker.job.workers.remove(worker)
        children.drop_all(worker.children.values())
        tasks = list(worker.tasks.values())
        # A dedicated worker runs only its newest task; the others were waiting.
        for task in tasks[-1:] if worker.pool else tasks:
            task.deaths += deaths
        for task in tasks:
            self._branches.leases.release(task)
            recall(task)
        for task in sorted(tasks, key=lambda task: -task.age):
            if task.deaths < DEATHS_MAX:
                enqueue(task, first=True)
            else:
                error = AnabranchError(
                    f"{task.id!r} kept killing its worker: {DEATHS_MAX} died while running it. "
                    "Look for a crash in native code, os._exit, or too much memory."
                )
                self.give_up(task, capture(error))
        now = self._branches.now
        for task in tasks[: worker.slots if deaths else 0]:  # Those that it had got to.
            task.attempts += (AttemptRecord(task.oldest, now, now, lost=True),)
        share_slots(worker.job, roster_changed=True)

    def give_up(self, task: Task, failure: Failure) -> None:
        """Fail a task that no worker can run."""
        if task.ended:
            return
        if isinstance(task.message, m.RunEffect):
            self._outbox.tried(task, failure, self._branches.now)
        elif task.root is not None:
            children.finish(task, Proposal(0, 0, ending=Ending("failed", failure)), None)
        else:
            self._branches.abort(task, "failed", failure)

    def leave(self, job: Job, at_once: bool) -> None:
        if at_once:
            self._depart(job)
        elif not job.leaving:
            job.leaving = True
            for worker in job.workers:
                worker.draining = True
                worker.outbox.append(m.Drain())

    def see_off(self) -> list[Job]:
        """The jobs that have left since the last call, for their last mail."""
        for job in [job for job in self.jobs.values() if job.leaving]:
            draining = any(worker.draining for worker in job.workers)
            if not (draining or job.tasks or self._outbox.active[job.name]):
                self._depart(job)
        departed, self._departed = self._departed, []
        return departed

    def _depart(self, job: Job) -> None:
        self._drop(job)
        unfinished = [it for it in self._outbox.unfinished.values() if it.job == job.name]
        job.outbox += [m.Ended(self._ledger.head.batch, job.verdicts), m.Left(unfinished)]
        self._departed.append(job)

    def _drop(self, job: Job) -> None:
        for task in self._branches.live.values():
            if task.joiners:
                task.joiners.pop(job, None)
        for task in list(job.tasks.values()):
            if not task.ended:
                self._branches.hand_over(task)
        for peer in [peer for peer in self.peers.values() if getattr(peer, "job", peer) is job]:
            del self.peers[peer.name]
        del self.jobs[job.name]
        self._outbox.abandon(job)
        self._ledger.head.jobs.pop(job.name, None)
        self._ledger.head_changed = True

    def tick(self, now: float) -> None:
        stalled, self._ticked_at = now - self._ticked_at > _STALL_SECONDS, now
        if stalled:
            self._expecting_since = now
        for peer in list(self.peers.values()):
            silence = now - max(peer.heard_at, self._expecting_since)
            if isinstance(peer, Job):
                self._check_job(peer, silence)
            elif isinstance(peer, Worker) and peer.name in self.peers:
                self._check_worker(peer, silence)
        if self._shared and now - self._expecting_since > JOB_SILENCE_SECONDS:
            for name in self._ledger.head.jobs.keys() - self.jobs.keys():
                del self._ledger.head.jobs[name]  # It did not come back after a restart.
                self._pass_effects_on()

    def _check_job(self, job: Job, silence: float) -> None:
        # A job that only ever greeted may be the echo of one that has left.
        if (self._shared or not job.has_spoken) and silence > JOB_SILENCE_SECONDS:
            self._drop(job)
            self._pass_effects_on()
        elif job.heard + 100 < self._ledger.head.batch and not (job.outbox or job.verdicts):
            # An idle job must not keep old batches from compaction.
            job.outbox.append(m.Ended(self._ledger.head.batch, []))

    def _pass_effects_on(self) -> None:
        """A job has died. Its rerun may have joined already, and would not join again."""
        if heirs := [job for job in self.jobs.values() if job.settings.resume_effects]:
            self._outbox.adopt(heirs[-1], self._ledger.head.jobs)
            self._accounts.undo_orphans(heirs[-1], self._branches.now)

    def _check_worker(self, worker: Worker, silence: float) -> None:
        if worker.name in worker.job.lost_workers:
            self._lose(worker, deaths=0)
        elif silence > (DEDICATED_SILENCE_SECONDS if worker.pool else WORKER_SILENCE_SECONDS):
            worker.job.outbox.append(m.Dismiss(worker.name))
            self.worker_died(worker.job, worker.name, deaths=2)
        elif worker.pool:
            for task in worker.tasks.values():
                if task.requester is None:  # It may hang before it can say that it has started.
                    self._branches.started(task, on_guess=bool(task.lane and task.follows))
