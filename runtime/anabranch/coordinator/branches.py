"""A top-level branch's life at the coordinator: admitted, proposed, ended.

Invariant: each branch gets one verdict. The coordinator only accepts or refuses a proposal; what a
refusal leads to is the worker's choice, since that may take user code.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator
from copy import copy

from anabranch.coordinator import children, gates
from anabranch.coordinator.accounts import Accounts
from anabranch.coordinator.dispatch import enqueue, recall
from anabranch.coordinator.leases import Leases
from anabranch.coordinator.ledger import Ledger
from anabranch.coordinator.outbox import Outbox
from anabranch.coordinator.roster import Job, Task, Worker
from anabranch.model.errors import reused_id_error
from anabranch.model.failure import capture
from anabranch.model.messages import Propose, Refused, Submit
from anabranch.model.proposal import Ending, Proposal
from anabranch.model.records import (
    MERGED,
    AttemptRecord,
    Change,
    Claim,
    Failure,
    Record,
    Status,
    Stored,
    StoredStep,
    Verdict,
)
from anabranch.model.shipping.code import Code

# For a merge's span: the branch, the attempt, and the verdict if it was final.
Judged = tuple[str, AttemptRecord, Verdict | None]


class Branches:
    def __init__(
        self, ledger: Ledger, accounts: Accounts, outbox: Outbox, ages: Iterator[int]
    ) -> None:
        self._ledger, self._accounts, self._outbox, self._ages = ledger, accounts, outbox, ages
        self.leases = Leases()
        self.live: dict[str, Task] = {}
        self.judged: list[Judged] | None = None  # Kept only while someone traces.
        self.now = 0.0
        self._deadlines: list[tuple[float, int, str]] = []
        self._claims: dict[str, Claim] = {}
        self._steps: dict[str, list[StoredStep]] = {}

    def look_up(self, ids: Collection[str]) -> None:
        """Read what the log knows of the branches that are about to be admitted."""
        archive = self._ledger.archive
        self._claims, self._steps = (archive.claims(ids), archive.steps(ids)) if ids else ({}, {})

    def hold(self, job: Job, id: str) -> Task:
        task = Task(id, job, next(self._ages), self._ledger.head.revision)
        self.live[id] = job.tasks[id] = task
        if self._steps and (stored := self._steps.pop(id, None)):
            task.steps = {each.step.key: each.step for each in stored}
        return task

    def admit(self, job: Job, submit: Submit, code: Code) -> None:
        task, options = self.live.get(submit.id), submit.options
        fell_in, claim = job.fallen.get(submit.id), None
        # Its verdict is on its way. Only a given id can come again, once that has been heard.
        if fell_in and (fell_in > self._ledger.head.batch or not (options and options.id)):
            return
        if options is not None and options.id is not None:
            known = self._ledger.batch.claims.get(submit.id) or self._claims.get(submit.id)
            claim = task.claim if task else known
            if self._answer_from_claim(job, submit, claim):
                return
        if task is None:
            task = self.hold(job, submit.id)
        elif task.message is not None:
            if task.job is not job:
                task.joiners = {**(task.joiners or {}), job: (submit, code)}
                if submit.lane is not None:
                    gates.keep_place(task, job, submit.lane)
            return
        task.message, task.code, submit.age = submit, code, task.age
        if options is not None:
            task.options = options
            if options.id is not None:
                task.claim = Claim(options.arguments, claim.runs if claim else 0)
                task.written_off = frozenset(task.steps or () if claim else ())
        if submit.base is not None:
            task.oldest = submit.base[0]
        if submit.lane is not None:
            gates.join_lane(task, submit.lane)
        elif submit.follows is not None:
            before, submit.follows = submit.follows, None
            if submit.doomed or (before in job.fallen and before not in self.live):
                self.abort(task, "cancelled", _fell(before))
                return
            if before in self.live:
                gates.follow(task, self.live[before])
        if not task.awaits_draft:
            enqueue(task, first=submit.base is not None)

    def _answer_from_claim(self, job: Job, submit: Submit, claim: Claim | None) -> bool:
        assert submit.options is not None
        if claim is None:
            return False
        if claim.arguments != submit.options.arguments:
            failure = capture(reused_id_error(submit.id))
            self._tell(job, Verdict(submit.id, "failed", None, attempts=0, failure=failure))
            self._ledger.head_changed = True  # `fallen` counts on a batch.
            return True
        if claim.verdict is not None:
            self._tell(job, claim.verdict)
        return claim.verdict is not None

    def started(self, task: Task, on_guess: bool) -> None:
        if task.options.timeout is not None and task.deadline is None:
            task.deadline, task.timed_on_guess = self.now + task.options.timeout, on_guess
            heapq.heappush(self._deadlines, (task.deadline, task.age, task.id))

    def _time_out(self, task: Task) -> None:
        task.deadline = None
        if not task.timed_on_guess:
            late = TimeoutError(f"branch {task.id!r} did not end within {task.options.timeout} s")
            self.abort(task, "failed", capture(late))
        elif task.worker is not None:  # The guess may be to blame, so it starts again in its turn.
            task.worker.must_hear = True
            self.leases.release(task)
            recall(task)
            gates.start_in_turn(task)

    def outlived_epoch(self, task: Task, epoch: int) -> None:
        """A restart cut short an attempt whose contract names the epoch."""
        attempt = AttemptRecord(task.oldest, self.now, self.now)
        attempt.causes = [self._ledger.epoch_moved(epoch)]
        if task.options.may_replay(len(task.attempts) + 1):
            self.retried(task, attempt, {})
        else:
            self._fail(task, Ending("stale"), attempt)

    def retried(self, task: Task, attempt: AttemptRecord, bases: dict[str, Stored]) -> None:
        attempt.causes = self._ledger.name_rivals(attempt.causes)
        if task.unlisted:
            self._accounts.list_paid_calls(task, attempt)
        task.attempts += (attempt,)
        task.bases = bases
        self._accounts.count_attempt(attempt)
        if self.judged is not None:
            self.judged.append((task.id, attempt, None))

    def propose(self, worker: Worker, message: Propose) -> None:
        task = worker.tasks.get(message.ticket)
        if task is None:
            return  # It has ended or moved, so late news changes nothing.
        proposal, attempt, ending = message.proposal, message.attempt, message.proposal.ending
        ledger, leases = self._ledger, self.leases
        if task.follows is not None:
            if not leases.holds_behind(task, worker, message):
                worker.outbox.append(Refused(task.ticket, []))
            return
        if proposal.stands_alone(task.claim is not None):
            if ending is not None:
                self._fail(task, ending, attempt)
            else:
                self._merge(task, proposal, attempt, proposal.base, 0, [])
            return
        if leases.granted and leases.holds_back(task, worker, message):
            return
        causes, values = ledger.check(task, proposal)
        if causes:
            if not (proposal.guessed and leases.holds_behind(task, worker, message)):
                worker.outbox.append(Refused(task.ticket, causes))
        elif ending is not None:
            self._fail(task, ending, attempt)
        elif values:
            changes = ledger.apply(task, proposal, values, attempt.span)
            phantoms = ledger.phantoms(proposal, changes)
            self._merge(task, proposal, attempt, ledger.head.revision, phantoms, changes)
        else:
            only_read = not (proposal.effects or proposal.contract or task.claim)
            phantoms = 0 if only_read else ledger.phantoms(proposal, [])
            revision = ledger.head.revision if proposal.guessed else proposal.base
            self._merge(task, proposal, attempt, revision, phantoms, [])

    def _merge(
        self,
        task: Task,
        proposal: Proposal,
        attempt: AttemptRecord,
        revision: int,
        phantoms: int,
        changes: list[Change],
    ) -> None:
        status: Status = "rebased" if phantoms else "committed"
        verdict = Verdict(task.id, status, revision, proposal.value, phantoms)
        self._end(task, verdict, attempt, changes, proposal.steps)
        for id, claim in proposal.claims.items():
            assert claim.verdict is not None
            claim.verdict.revision, claim.within = revision, task.id
            if id in self.live:
                self._overtaken(self.live[id], claim)
            self._ledger.batch.claims[id] = claim
        if proposal.effects:
            assert isinstance(task.message, Submit)
            self._outbox.add_effects(task, proposal.effects, task.message.span)

    def _overtaken(self, task: Task, claim: Claim) -> None:
        """Its id has just merged as another branch's child."""
        assert claim.verdict is not None
        if task.claim is not None and task.claim.arguments == claim.arguments:
            self._cut_short(task, copy(claim.verdict))
        else:
            self.abort(task, "failed", capture(reused_id_error(task.id)))

    def _fail(self, task: Task, ending: Ending, attempt: AttemptRecord) -> None:
        attempt.causes = self._ledger.name_rivals(attempt.causes + ending.causes)
        verdict = Verdict(task.id, ending.status, None, failure=ending.failure)
        self._fell_with(self._end(task, verdict, attempt, [], []), task)

    def abort(self, task: Task, status: Status, failure: Failure) -> None:
        """End a branch without waiting for its worker."""
        verdict = Verdict(task.id, status, None, failure=failure)
        self._fell_with(self._cut_short(task, verdict), task)

    def _fell_with(self, followers: list[Task], first: Task) -> None:
        failure = _fell(first.id)
        while followers:
            task = followers.pop()
            followers += self._cut_short(task, Verdict(task.id, "cancelled", None, failure=failure))

    def _cut_short(self, task: Task, verdict: Verdict) -> list[Task]:
        attempt = None
        if task.worker is not None:
            task.worker.must_hear = True
            attempt = AttemptRecord(task.oldest, self.now, self.now)
        return self._end(task, verdict, attempt, [], [])

    def _end(
        self,
        task: Task,
        verdict: Verdict,
        attempt: AttemptRecord | None,
        changes: list[Change],
        used_steps: list[bytes],
    ) -> list[Task]:
        """Record the verdict, and give the successors that must now be cancelled."""
        attempts = [*task.attempts]
        if attempt is not None:
            attempts.append(attempt)
            if task.unlisted:
                self._accounts.list_paid_calls(task, attempt)
            if attempt.steps or attempt.causes or attempt.identical:
                self._accounts.count_attempt(attempt)
            if self.judged is not None:
                self.judged.append((task.id, attempt, verdict))
        if attempt is None or attempt.causes or len(attempts) > 1:
            verdict.attempts = len(attempts)
            verdict.causes = [cause for each in attempts for cause in each.causes]
        options, code = task.options, task.code
        name = options.name or (code.name if code else "branch")
        record = Record(verdict, name, self.now, attempts, changes, options.tag)
        batch, merged = self._ledger.batch, verdict.status in MERGED
        batch.records.append(record)
        self._accounts.count_end(record)
        if task.steps:
            self._accounts.settle_steps(task, record, used_steps)
        if claim := task.claim:
            ended = Claim(claim.arguments, claim.runs + (not merged), verdict if merged else None)
            batch.claims[task.id] = ended
            record.jobs = [job.name for job in (task.job, *(task.joiners or ()))]
        self._tell(task.job, verdict)
        for job in task.joiners or ():
            self._tell(job, verdict)
            gates.give_up_place(job, task.id)
        return self.forget(task, merged)

    def forget(self, task: Task, merged: bool = False) -> list[Task]:
        del self.live[task.id], task.job.tasks[task.id]
        task.ended = True
        recall(task)
        if self.leases.by_task:
            self.leases.release(task)
        if task.children:
            children.drop_all(task.children)
        return gates.leave(task, merged) if task.follows or task.followers or task.lane else []

    def hand_over(self, task: Task) -> None:
        """Its job is gone. Another job that submitted the same id takes it up with its own code."""
        followers = self.forget(task)
        heirs = task.joiners or {}
        self._claims = {task.id: task.claim} if task.claim else {}
        self._steps = {task.id: [StoredStep(step, None) for step in (task.steps or {}).values()]}
        for job, (submit, code) in heirs.items():
            self.admit(job, submit, code)
        for follower in followers:
            if follower.job is task.job or follower.ended:
                continue
            if task.id in self.live:
                gates.link(self.live[task.id], follower)
            else:
                self.abort(follower, "cancelled", _fell(task.id))

    def _tell(self, job: Job, verdict: Verdict) -> None:
        job.verdicts.append(verdict)
        if verdict.status not in MERGED:
            job.fallen[verdict.id] = self._ledger.head.batch + 1

    def tick(self) -> None:
        self.leases.expire(self.now)
        while self._deadlines and self._deadlines[0][0] <= self.now:
            deadline, age, id = heapq.heappop(self._deadlines)
            task = self.live.get(id)
            if task is not None and (task.deadline, task.age) == (deadline, age):
                self._time_out(task)
        if len(self._deadlines) > 2 * len(self.live) + 1000:
            self._deadlines = sorted(each for each in self._deadlines if each[2] in self.live)

    def pass_leases_on(self) -> None:
        while (held := self.leases.take_held()) is not None:
            for worker, message in held:
                self.propose(worker, message)
            self.leases.grant(self.now)


def _fell(before: str) -> Failure:
    return Failure("CancelledError", f"it was to merge after {before!r}, which did not merge.")
