"""Merge gates: `after`, and the order of an ordered map. A gate is open when `follows` is None."""

from itertools import islice

from anabranch.coordinator.dispatch import enqueue, inherited, predecessors
from anabranch.coordinator.roster import Job, Task
from anabranch.model.messages import Guess, Opened, Redrafted

# A branch is sent all the drafts before it, so a chain that ran ahead for ever would be quadratic.
# The next link waits for its predecessor to merge.
DRAFTS_AHEAD_MAX = 128


def join_lane(task: Task, lane: str) -> None:
    task.lane, lanes = lane, task.job.lanes
    stand_in = task.job.stand_ins.get(task.id)
    if stand_in is None or lanes.get(lane) is stand_in:
        link(lanes.get(lane), task)
        lanes[lane] = task
    else:
        followers, stand_in.followers = stand_in.followers, ()
        link(stand_in, task)
        for follower in followers:
            link(task, follower)
    give_up_place(task.job, task.id)


def keep_place(task: Task, job: Job, lane: str) -> None:
    """Another job runs this id, and those behind it in this job's lane must still wait for it."""
    if task.id not in job.stand_ins:
        stand_in = Task(task.id, job, task.age, task.oldest)
        join_lane(stand_in, lane)
        job.stand_ins[task.id] = stand_in
        job.joined.add((lane, task.id))


def give_up_place(job: Job, id: str) -> None:
    if stand_in := job.stand_ins.pop(id, None):
        leave(stand_in, merged=False)


def follow(task: Task, before: Task) -> None:
    task.ancestry = before.id, before.ancestry
    task.awaits_draft = not _lets_followers_start(before)
    link(before, task)


def start_in_turn(task: Task) -> None:
    task.awaits_draft = True
    if task.follows is None:
        _release(task)


def drafted(task: Task, guess: Guess) -> None:
    task.draft = guess
    for follower in task.followers:
        if follower.awaits_draft:
            if _lets_followers_start(task):
                _release(follower)
        elif follower.worker is not None and follower.ancestry:
            follower.worker.outbox.append(Redrafted(follower.ticket, inherited(follower)))


def _lets_followers_start(task: Task) -> bool:
    too_far = islice(predecessors(task), DRAFTS_AHEAD_MAX - 1, None)
    return task.draft is not None and next(too_far, None) is None


def leave(task: Task, merged: bool) -> list[Task]:
    """Open the gates behind a task that has ended. Give those that must fall with it."""
    before, followers = task.follows, task.followers
    task.follows, task.followers = None, ()
    if before is not None:
        before.followers = tuple(other for other in before.followers if other is not task)
    if task.lane is not None and task.job.lanes[task.lane] is task:
        if before is None:
            del task.job.lanes[task.lane]
        else:
            task.job.lanes[task.lane] = before
    if task.lane is None and not merged:
        return list(followers)
    for follower in followers:
        link(before, follower)
        if follower.awaits_draft:
            _release(follower)
        elif before is None and follower.worker is not None:
            follower.worker.outbox.append(Opened(follower.ticket))
    return []


def link(before: Task | None, task: Task) -> None:
    task.follows = before
    if before is not None:
        before.followers += (task,)


def _release(task: Task) -> None:
    task.awaits_draft = False
    enqueue(task, first=True)
