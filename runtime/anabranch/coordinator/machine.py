"""The coordinator as a state machine: messages and the time in, a batch and mail out.

It has no clock, no thread and no Ray, and it only reads the log. Its host must make each batch
durable before it sends the mail that came with it: that is all that "a merge is on disk before any
caller hears of it" takes.
"""

from __future__ import annotations

import itertools

from anabranch.coordinator import children, gates
from anabranch.coordinator.accounts import Accounts
from anabranch.coordinator.attendance import Attendance
from anabranch.coordinator.branches import Branches
from anabranch.coordinator.dispatch import dispatch, enqueue, recall
from anabranch.coordinator.ledger import Archive, Ledger
from anabranch.coordinator.outbox import Outbox
from anabranch.coordinator.roster import Job, Peer, Task, Worker
from anabranch.coordinator.slots import share_slots
from anabranch.coordinator.state import encoded_dict
from anabranch.model import messages as m
from anabranch.model.errors import UsageError
from anabranch.model.failure import capture
from anabranch.model.records import Batch, Failure, JobRecord, Stored

# An idle worker is fed when it next gets work, or when this many keys have changed.
_UNFED_MAX, _BATCH_WEIGHT = 16_000, 4
# Workers tend to start together, so the whole state stays encoded this long for the next.
_ENCODED_SECONDS = 2.0
_CANCELLED = Failure("CancelledError", "its caller cancelled it.")


class Machine:
    def __init__(self, archive: Archive, now: float, *, resumed: bool, shared: bool) -> None:
        ages = itertools.count()
        self.ledger = Ledger(archive)
        self.outbox = Outbox(self.ledger, ages)
        self.accounts = Accounts(self.ledger, self.outbox)
        self.branches = Branches(self.ledger, self.accounts, self.outbox, ages)
        self.attendance = Attendance(
            self.ledger, self.branches, self.accounts, self.outbox, now, resumed, shared
        )
        self.peers = self.attendance.peers
        self.jobs = self.attendance.jobs
        self._encoded: tuple[int, dict[str, Stored]] | None = None  # A revision, and its state.
        self._encoded_until = now

    def receive(self, name: str, heard: int, messages: list[m.Upward], now: float) -> None:
        """Take one frame. Commit first if it is a driver's, since that may read the log."""
        self.branches.now = now
        first = messages[0] if messages else None
        answered: set[str] = set()
        if isinstance(first, m.Join):
            answered = self.attendance.join(first, now)
        elif isinstance(first, m.Enlist):
            self.attendance.enlist(name, first, now)
        peer = self.peers[name]
        peer.heard_at = now
        if isinstance(peer, Worker):
            for message in messages:
                if type(message) is m.Propose:
                    self.branches.propose(peer, message)
                else:
                    self._from_worker(peer, message, now)
        elif isinstance(peer, Job):
            resumed = first.unfinished if isinstance(first, m.Join) else []
            self.branches.look_up([*resumed, *_given_ids(messages)])
            codes = peer.codes_in.codes
            for message in messages:
                if type(message) is m.Submit and message.fork is None:
                    if message.id not in answered:
                        self.branches.admit(peer, message, codes[message.code])
                elif not (isinstance(message, m.Hold) and message.id in answered):
                    self._from_driver(peer, message)
            peer.has_spoken |= not isinstance(first, m.Join)
            peer.heard = max(peer.heard, heard)
            if peer.fallen:
                peer.fallen = {id: batch for id, batch in peer.fallen.items() if batch > heard}

    def _from_driver(self, job: Job, message: m.Upward) -> None:
        match message:
            case m.Hold(id) if id not in self.branches.live:
                self.branches.hold(job, id)
            case m.Cancel(id, leaving) if id in self.branches.live:
                task = self.branches.live[id]
                # Another job that gave this id keeps it. `Leave` hands it over.
                if not (leaving and (task.joiners or task.job is not job)):
                    self.branches.abort(task, "cancelled", _CANCELLED)
            case m.Classes(shipment):
                job.classes = shipment
                for worker in job.workers:
                    worker.outbox.append(message)
            case m.Unpin(token):
                job.pins.pop(token, None)
            case m.WorkerLost(name):
                self.attendance.worker_died(job, name)
            case m.Unplaceable(pool, reason):
                failure = capture(UsageError(reason))
                while job.queues[pool]:
                    self.attendance.give_up(job.queues[pool].popleft(), failure)
            case m.Leave(at_once):
                self.attendance.leave(job, at_once)
            case _:
                self._from_either(job, job, message)

    def _from_worker(self, worker: Worker, message: m.Upward, now: float) -> None:
        match message:
            case m.Load(ticket, running, queued, serial):
                worker.backlog = running + queued + worker.ticket - ticket
                if serial == worker.slots_serial:
                    worker.slots_held = max(worker.slots, min(running, worker.slots_held))
            case m.Paced(kind, pace):
                worker.job.paces[kind] = pace
            case m.Drained():
                worker.draining = False
            case m.StepDone() | m.Submit() | m.Define() | m.Cancel():
                self._from_either(worker, worker.job, message)
            case (
                m.Retried() | m.Started() | m.Paused() | m.Drafted() | m.Reserve() | m.Returned()
                | m.ChildDone() | m.EffectDone()
            ) if message.ticket in worker.tasks:  # fmt: skip
                self._about_task(worker, worker.tasks[message.ticket], message, now)

    def _about_task(self, worker: Worker, task: Task, message: m.Upward, now: float) -> None:
        match message:
            case m.Retried():
                self.branches.retried(task, message.attempt, message.bases)
            case m.Started() if task.requester is not None:
                task.requester.outbox.append(m.ChildStarted(task.id))
            case m.Started(on_guess=on_guess):
                self.branches.started(task, on_guess)
            case m.Paused():
                task.deadline = None
            case m.Drafted(guess=guess) if task.requester is not None:
                task.requester.outbox.append(m.ChildDrafted(task.id, guess))
            case m.Drafted(guess=guess):
                gates.drafted(task, guess)
            case m.Reserve():
                self.branches.leases.request(task, worker, message)
            case m.Returned(key=key):
                self.branches.leases.release(task)
                recall(task)
                task.home = key
                enqueue(task, first=True)
            case m.ChildDone(proposal=proposal, attempt=attempt):
                children.finish(task, proposal, attempt)
            case m.EffectDone(failure=failure):
                recall(task)
                self.outbox.tried(task, failure, now)

    def _from_either(self, peer: Peer, job: Job, message: m.Upward) -> None:
        live = self.branches.live
        match message:
            case m.StepDone(branch):
                self.accounts.step_done(peer, job, live.get(branch), message)
            case m.Define():
                peer.codes_in.learn(message)
            case m.Submit(fork=m.Fork(root=root)) if root in live:
                children.spawn(live[root], peer, message, peer.codes_in.codes[message.code])
            case m.Cancel(id) if id in peer.children:
                children.drop_all([peer.children[id]])

    def tick(self, now: float) -> None:
        self.branches.now = now
        self.branches.tick()
        self.outbox.tick(now)
        self.attendance.tick(now)
        if now > self._encoded_until:
            self._encoded = None
        for job in self.jobs.values():
            for worker in job.workers:
                worker.must_hear |= bool(worker.ended)

    def flush(self, now: float) -> tuple[Batch | None, dict[str, list[m.Downward]]]:
        """The batch to commit, if any, and the mail to send by peer once it is durable."""
        self.branches.pass_leases_on()
        self.accounts.announce_spending()
        departed = self.attendance.see_off()
        batch = None
        if self.ledger.dirty:
            for job in self.jobs.values():
                self.ledger.head.jobs[job.name] = JobRecord(job.heard, self.oldest(job), job.spent)
            batch = self.ledger.seal()
        changes, self.ledger.unfed = self.ledger.unfed, {}
        for job in self.jobs.values():
            if job.verdicts:
                job.outbox.append(m.Ended(self.ledger.head.batch, job.verdicts))
                job.verdicts = []
            dispatch(job, now)
            share_slots(job)
            for worker in job.workers:
                if changes:
                    worker.unfed.append(changes)
                    worker.unfed_keys += len(changes) + _BATCH_WEIGHT
                self._feed(worker)
        mail = {}
        for peer in (*self.peers.values(), *departed):
            if peer.outbox:
                mail[peer.name], peer.outbox = peer.outbox, []
        return batch, mail

    def _feed(self, worker: Worker) -> None:
        """Put a feed ahead of all other mail, so that no snapshot is older than its submission."""
        news = worker.unfed or worker.ended
        cares = worker.tasks or worker.must_hear or worker.unfed_keys > _UNFED_MAX
        if worker.outbox or (news and cares):
            is_new = worker.outbox and type(worker.outbox[0]) is m.Welcome
            head, changes = (
                self.ledger.head,
                self._whole_state() if is_new else _joined(worker.unfed),
            )
            worker.outbox.insert(0, m.Feed(head.revision, head.epoch, changes, worker.ended))
            worker.unfed, worker.unfed_keys, worker.ended, worker.must_hear = [], 0, [], False

    def _whole_state(self) -> dict[str, Stored]:
        state, revision = self.ledger.state, self.ledger.head.revision
        if self._encoded is None or self._encoded[0] != revision:
            self._encoded = revision, encoded_dict(state.cells, state.get)
        self._encoded_until = self.branches.now + _ENCODED_SECONDS
        return self._encoded[1]

    def oldest(self, job: Job) -> int:
        """The oldest revision that the job may still read."""
        first = next(iter(job.tasks.values()), None)
        return min([first.oldest if first else self.ledger.head.revision, *job.pins.values()])

    def queue_depth(self) -> int:
        return len(self.branches.live)


def _joined(batches: list[dict[str, Stored]]) -> dict[str, Stored]:
    if len(batches) == 1:
        return batches[0]
    joined: dict[str, Stored] = {}
    for changes in batches:
        joined.update(changes)
    return joined


def _given_ids(messages: list[m.Upward]) -> list[str]:
    return [x.id for x in messages if type(x) is m.Submit and x.options and x.options.id]
