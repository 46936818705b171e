"""Attempts of children that run away from their parent. Their proposals go back to the parent."""

from collections.abc import Iterable

from anabranch.coordinator.dispatch import child_steps, enqueue, recall
from anabranch.coordinator.roster import Job, Peer, Task
from anabranch.model.messages import ChildDone, StepDone, Submit
from anabranch.model.proposal import Proposal
from anabranch.model.records import AttemptRecord
from anabranch.model.shipping.code import Code


def spawn(root: Task, requester: Peer, submit: Submit, code: Code) -> None:
    if submit.id in requester.children:
        return
    child = Task(submit.id, root.job, root.age, root.oldest)
    child.message, child.code, child.root, child.requester = submit, code, root, requester
    child.options = submit.options or child.options
    requester.children[child.id] = child
    if root.children is None:
        root.children = set()
    root.children.add(child)
    if root.stopped and submit.fork and (worker := root.stopped.pop(submit.fork.id, None)):
        root.job.calling[child.id] = worker
    enqueue(child, first=True)


def finish(child: Task, proposal: Proposal, attempt: AttemptRecord | None) -> None:
    requester = child.requester
    assert requester is not None and child.root is not None
    if isinstance(requester, Job):  # Workers have been told of each step as it finished.
        requester.outbox += [StepDone(child.root.id, step) for step in child_steps(child)]
    requester.outbox.append(ChildDone(child.id, proposal, attempt))
    _drop(child)


def drop_all(children: Iterable[Task]) -> None:
    for child in list(children):
        if child.worker is not None:
            assert child.root is not None and isinstance(child.message, Submit)
            assert child.message.fork is not None
            child.worker.must_hear = True
            child.root.stopped = child.root.stopped or {}
            child.root.stopped[child.message.fork.id] = child.worker
        _drop(child)


def _drop(child: Task) -> None:
    assert child.requester is not None and child.root is not None and child.root.children
    child.ended = True
    recall(child)
    del child.requester.children[child.id]
    child.root.children.remove(child)
