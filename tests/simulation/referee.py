"""Checks the promises against every batch that reaches the disk, and all that peers hear and do."""

import math
from collections import Counter, defaultdict

from anabranch.model.records import MERGED
from anabranch.model.values import codec
from tests.simulation.programs import INITIAL, Serial, keeps_rules
from tests.simulation.world import require

_WORKER_FAULTS = "worker killed", "zombie worker", "worker cut off", "driver cut off"


class Referee:
    def __init__(self, world):
        self._world = world
        self.plans = {}  # By branch id.
        self.cancelled = set()
        self.abandoned = set()  # The branches of jobs that died or were cut off.
        self._booked = set()  # The steps with an undo that a worker was told are on disk.
        self._states = [INITIAL]  # By revision.
        self._batch = self._dropped = 0
        self._ended_in = {}  # The batch of each branch's latest verdict.
        self._verdicts = defaultdict(list)
        self._merged = {}  # The verdict, and the same program run alone.
        self._submissions = Counter()
        self._floors = {}  # The newest revision that anyone had heard of at the first submission.
        self._acknowledged = 0
        self._lanes = defaultdict(list)  # Each job has one.
        self._used, self._undone, self._succeeded, self._dead = set(), set(), set(), set()

    def submitted(self, plan, job):
        self._submissions[plan.id] += 1
        self._floors.setdefault(plan.id, self._acknowledged)
        if plan.in_lane:
            self._lanes[job].append(plan.id)

    def committed(self, batch):
        self._world.say("commit", batch)
        require(batch.head.batch == self._batch + 1, "one writer", batch.head.batch)
        self._batch, self._dropped = batch.head.batch, batch.head.dropped
        for record in batch.records:
            self._ended(record)
        require(batch.head.revision == len(self._states) - 1, "revisions in order", batch.head)
        for effect in batch.effects.values():
            if effect and effect.status == "dead":
                self._world.note("effect given up")
                self._dead.add(effect.call)

    def heard(self, verdict):
        require(verdict in self._verdicts[verdict.id], "acknowledged means on disk", verdict)
        self._acknowledged = max(self._acknowledged, verdict.revision or 0)

    def _ended(self, record):
        verdict = record.verdict
        id, plan, earlier = verdict.id, self.plans[verdict.id], self._verdicts[verdict.id]
        self._world.note(verdict.status, id)
        require(id not in self._merged, "at most once", verdict)
        require(len(earlier) < self._submissions[id], "one verdict per submission", verdict)
        if verdict.status in MERGED:
            self._check_merge(record, plan, runs=len(earlier))
            self._check_gates(verdict, plan)
        else:
            require(not record.changes, "only a merge writes", record)
            self._check_failure(verdict, plan)
        earlier.append(verdict)
        self._ended_in[id] = self._batch

    def _check_merge(self, record, plan, runs):
        verdict, states = record.verdict, self._states
        if record.changes:
            require(verdict.revision == len(states), "revisions in order", verdict)
            before, after = states[-1], dict(states[-1])
            for change in record.changes:
                after[change.key] = change.after and codec.decode(change.after)
            states.append({key: value for key, value in after.items() if value is not None})
            require(keeps_rules(states[-1]), "rules", verdict, states[-1])
        else:
            self._world.note("merged without writing")
            require(verdict.revision < len(states), "revisions in order", verdict)
            before = states[verdict.revision]
        alone = Serial(before, plan.program, verdict.id, runs)
        got = "merged", codec.decode(verdict.value), states[verdict.revision]
        require(got == (alone.status, alone.value, alone.state), "serializable", got, vars(alone))
        require(verdict.revision >= self._floors[verdict.id], "real-time order", verdict)
        require(self._undone.isdisjoint(alone.bookings), "a used step is not undone", verdict)
        self._used.update(alone.bookings)
        self._merged[verdict.id] = verdict, alone

    def _check_gates(self, verdict, plan):
        if plan.after is not None:
            self._world.note("merged after another")
            before = self._merged.get(plan.after)
            require(before and before[0].revision <= verdict.revision, "gate order", verdict)
        if plan.in_lane:
            self._world.note("merged in a lane")
            # A rerun has the same ids in a lane of its own, and either job may have merged it.
            lanes = [lane for lane in self._lanes.values() if verdict.id in lane]
            ahead = lanes[0][: lanes[0].index(verdict.id)]
            if len(lanes) == 1:
                require(all(self._verdicts[id] for id in ahead), "gate order", verdict)
                merged = [self._merged[id][0] for id in ahead if id in self._merged]
                require(
                    all(it.revision <= verdict.revision for it in merged), "gate order", verdict
                )

    def _check_failure(self, verdict, plan):
        """It must have a reason in some state that was real, and not only in a guess."""
        kind = verdict.failure and verdict.failure.type
        if verdict.status == "rejected" or kind == "Failed":
            states = self._states[self._floors[verdict.id] :]
            ends = (Serial(state, plan.program, verdict.id).status for state in states)
            require(verdict.status in ends, "no outcome rests on a guess", verdict)
        elif kind == "TimeoutError":
            self._world.note("timed out")
            require(plan.options.timeout, "a timeout was asked for", verdict)
        elif kind == "AnabranchError":
            self._world.note("kept killing its worker")
            others = sum(self._world.reached[fault] for fault in _WORKER_FAULTS)
            require(plan.deadly or others, "a deadly branch fails alone", verdict)
        elif verdict.failure and "taken for dead" in verdict.failure.message:
            self._world.note("orphan undone")
            require(verdict.id in self.abandoned, "a cancel was asked for", verdict)
        elif verdict.status == "cancelled" and verdict.id not in self.cancelled:
            self._world.note("fell with its predecessor")
            fell = any(it.status not in MERGED for it in self._verdicts.get(plan.after, ()))
            require(fell, "a cancel was asked for", verdict)

    def booked(self, message):
        if message.again and self._ended_in.get(message.branch, math.inf) <= self._dropped:
            self._world.note("step sent again after its verdict was compacted away")
        self._booked.add(message.step.key)

    def effect_tried(self, effect, succeeded):
        if effect.kind == "undo":
            self._world.note("undo run", effect.call)
            require(effect.call not in self._used, "a used step is not undone", effect)
            self._undone.add(effect.call)
        else:
            self._world.note("effect repeated" if effect.call in self._succeeded else "effect run")
            calls = self._merged[effect.branch][1].effects if effect.branch in self._merged else []
            require(effect.call in calls, "effects only for merged branches", effect)
            require(not self._owed(calls[: calls.index(effect.call)]), "effects in order", effect)
        if succeeded:
            self._succeeded.add(effect.call)

    def _owed(self, calls):
        return [call for call in calls if call not in self._succeeded and call not in self._dead]

    def finish(self, disk):
        state = {key: codec.decode(value) for key, value in disk.values.items()}
        require(state == self._states[-1], "serializable", state)
        for _, alone in self._merged.values():
            require(not self._owed(alone.effects), "effects at least once", alone.effects)
        unused = self._owed(key for key in self._booked if key not in self._used)
        require(not unused, "unused steps are undone", unused)
        kept = [key for branch, key in disk.steps if branch in self._merged or key in self._booked]
        require(not kept, "settled steps are forgotten", kept)
