"""The simulator is worth only what it can catch, so each of these breaks the coordinator."""

from collections import deque

import pytest
from msgspec.structs import replace

from anabranch.coordinator import gates, ledger, machine, slots
from anabranch.coordinator.accounts import Accounts
from anabranch.coordinator.attendance import Attendance
from anabranch.coordinator.branches import Branches
from anabranch.coordinator.leases import Leases
from anabranch.coordinator.outbox import Outbox
from anabranch.coordinator.switchboard import Switchboard
from anabranch.model.proposal import Keys
from tests.simulation.disk import MemoryLog
from tests.simulation.scenario import SeedFailed, simulate

SEEDS = 500


def before(owner, name, change):
    """A fault that changes the arguments of a function."""

    def plant(patch):
        real = getattr(owner, name)
        patch.setattr(owner, name, lambda *arguments: real(*change(*arguments)))

    return plant


def instead(owner, name, function):
    return lambda patch: patch.setattr(owner, name, function)


def nothing(*arguments):
    pass


def without_scans(proposal, *rest):
    checks = [check for check in proposal.checks if not isinstance(check, Keys)]
    return replace(proposal, checks=checks), *rest


def mail_before_commit(patch):
    real = Switchboard.flush

    def flush(board, now):
        commit, batches = board._commit, []
        board._commit = batches.append
        real(board, now)
        board._commit = commit
        for batch in batches:
            try:
                commit(batch)
            except Exception:
                commit.__self__._answer_parked()  # The mail had left by the time of the crash.
                raise

    patch.setattr(Switchboard, "flush", flush)


def recalled_tickets_count(patch):
    real = Branches.propose
    sent = {}

    def propose(branches, worker, message):
        task = sent.get((worker, message.ticket))
        if task is not None and task.ended:
            branches.live[task.id] = task.job.tasks[task.id] = worker.tasks[task.ticket] = task
            task.worker, task.lane = worker, None
        real(branches, worker, message)

    def feed(machine, worker):
        sent.update({(worker, ticket): task for ticket, task in worker.tasks.items()})
        return machine, worker

    patch.setattr(Branches, "propose", propose)
    before(machine.Machine, "_feed", feed)(patch)


def effects_stored_a_batch_late(patch):
    real = ledger.Ledger.seal

    def seal(self):
        batch = real(self)
        if batch.records:
            self.batch.effects, batch.effects = batch.effects, {}
        return batch

    patch.setattr(ledger.Ledger, "seal", seal)


def all_effects_at_once(patch):
    def add(outbox, effect, job):
        effect.job = job.name
        outbox.unfinished[effect.id] = outbox._ledger.batch.effects[effect.id] = effect
        outbox.active[job.name] += 1
        outbox._chains.setdefault((job.name, effect.branch, effect.kind), deque()).append(effect)
        outbox._start(effect, job)

    patch.setattr(Outbox, "_add", add)


def slots_move_at_once(job, **options):
    for worker in job.workers:
        worker.slots_held = min(worker.slots_held, worker.slots)
    slots.share_slots(job, **options)


FAULTS = {
    "reads are not validated": (
        before(ledger, "rebase", lambda proposal, *rest: (replace(proposal, reads={}), *rest)),
        "serializable|no outcome rests on a guess",
    ),
    "scans are not validated": (before(ledger, "rebase", without_scans), "serializable"),
    "rules are not checked at the merge": (
        before(ledger, "rebase", lambda proposal, view, rules, *rest: (proposal, view, [], *rest)),
        "rules",
    ),
    "mail leaves before the commit": (mail_before_commit, "acknowledged means on disk"),
    "a rejoin forgets what has ended": (
        before(Attendance, "join", lambda it, join, now: (it, replace(join, unfinished=[]), now)),
        "at most once|one verdict per submission",
    ),
    "ids are not looked up": (
        instead(MemoryLog, "claims", lambda log, ids: {}),
        "at most once|a used step is not undone",
    ),
    "the log is not fenced": (instead(MemoryLog, "check_fence", nothing), "one writer"),
    "a recalled ticket may propose": (recalled_tickets_count, "one verdict per submission"),
    "effects are stored after their merge": (
        effects_stored_a_batch_late,
        "effects at least once|unused steps are undone",
    ),
    "effects do not wait for each other": (all_effects_at_once, "effects in order"),
    "used steps are undone too": (
        before(Accounts, "settle_steps", lambda it, task, record, used: (it, task, record, [])),
        "a used step is not undone",
    ),
    "late steps are not undone": (
        instead(Accounts, "_settle_late", nothing),
        "unused steps are undone",
    ),
    "lanes have no gates": (instead(gates, "join_lane", nothing), "gate order"),
    "leases are never granted": (instead(Leases, "grant", nothing), "progress"),
    "slots move while still in use": (instead(machine, "share_slots", slots_move_at_once), "slots"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, monkeypatch):
    plant, promise = FAULTS[name]
    plant(monkeypatch)
    with pytest.raises(SeedFailed, match=rf"seed \d+: Violation: ({promise}):"):
        for seed in range(SEEDS):
            simulate(seed)
