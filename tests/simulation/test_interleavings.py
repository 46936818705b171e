"""Stories too rare for random seeds, told to the real machine one message at a time."""

import pytest

from anabranch.coordinator.machine import Machine
from anabranch.coordinator.questions import Questions
from anabranch.model import messages as m
from anabranch.model import requests
from anabranch.model.proposal import Proposal
from anabranch.model.records import AttemptRecord, RuleBook, StepRecord
from anabranch.model.task import Options
from tests.simulation.disk import Disk, MemoryLog
from tests.simulation.peer import CODES

SETTINGS = m.Settings(8, None, 1)
DEFINE = m.Define(CODES[0], fresh=False)


class Coordinator:
    def __init__(self):
        self.disk = Disk({}, RuleBook(), lambda batch: None)
        self.restart()

    def restart(self):
        self.log = MemoryLog(self.disk)
        self.machine = Machine(self.log, 0, resumed=True, shared=True)

    @property
    def batch(self):
        return self.machine.ledger.head.batch

    def tell(self, peer, *messages, heard=0):
        """Gives the mail that follows, by peer."""
        self.machine.receive(peer, heard, list(messages), 0)
        batch, mail = self.machine.flush(0)
        if batch is not None:
            self.log.commit(batch)
        return mail

    def join(self, job, *submits, heard=None):
        greeting = m.Join(job, SETTINGS, heard, [submit.id for submit in submits], {})
        return self.tell(job, greeting, DEFINE, *submits)

    def compact(self, job):
        self.tell(job, heard=self.batch)
        Questions(self.machine, self.log).answer(requests.Compact(0))
        self.tell(job)
        self.log.sweep()


def booking(key, **flags):
    return m.StepDone("b", StepRecord(key, "book", "b", b"", undo=key), receipt=1, **flags)


@pytest.mark.parametrize("again", [False, True])
def test_a_late_step_is_undone_unless_used_even_after_a_compaction_and_a_restart(again):
    coordinator = Coordinator()
    coordinator.join("job", m.Submit("b", CODES[0].digest, b""))
    coordinator.tell("worker", m.Enlist("job", ""))
    proposal = Proposal(0, 1, writes={"k": b"1"}, steps=[b"used"])
    coordinator.tell("worker", booking(b"used"), m.Propose(1, proposal, AttemptRecord(0, 0, 0)))
    coordinator.compact("job")
    assert (coordinator.disk.values, coordinator.log.latest("b")) == ({"k": b"1"}, None)

    coordinator.restart()
    coordinator.join("job", heard=coordinator.batch)
    coordinator.tell("worker", m.Enlist("job", ""))
    coordinator.tell("worker", booking(b"used", again=again), booking(b"unused", again=again))
    assert [undo.call for undo in coordinator.log.effects()] == [b"unused"]


def test_a_job_that_reconnects_gets_only_the_verdicts_of_its_own_submissions():
    def submit():
        return m.Submit("b", CODES[0].digest, b"", options=Options(id="b"))

    def statuses_on_rejoining(job):
        mail = coordinator.join(job, submit(), heard=0)[job]
        return [it.status for ended in mail if isinstance(ended, m.Ended) for it in ended.verdicts]

    coordinator = Coordinator()
    coordinator.join("late")
    coordinator.join("first", submit())
    coordinator.join("joiner", submit())
    coordinator.tell("first", m.Cancel("b"))
    coordinator.restart()
    assert statuses_on_rejoining("first") == statuses_on_rejoining("joiner") == ["cancelled"]
    assert (statuses_on_rejoining("late"), [*coordinator.machine.branches.live]) == ([], ["b"])
