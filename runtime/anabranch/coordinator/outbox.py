"""Effects and undos: stored with the verdict that calls for them, and tried until they succeed.

Invariant: a record leaves the log only after its call has returned, so each runs at least once.
A branch's effects run one at a time and in order; so do its undos.
"""

import heapq
from collections import Counter, deque
from collections.abc import Container, Iterable, Iterator
from hashlib import blake2b

from anabranch.coordinator.dispatch import enqueue
from anabranch.coordinator.ledger import Ledger
from anabranch.coordinator.roster import Job, Task
from anabranch.model.messages import RunEffect
from anabranch.model.proposal import Effect
from anabranch.model.records import EffectRecord, Failure, StepRecord

_BACKOFF_FIRST_SECONDS = 0.1
_BACKOFF_MAX_SECONDS = 30.0


class Outbox:
    def __init__(self, ledger: Ledger, ages: Iterator[int]) -> None:
        self._ledger, self._ages = ledger, ages
        stored = sorted(ledger.archive.effects(), key=lambda effect: effect.order)
        self.unfinished = {effect.id: effect for effect in stored}
        self.active: Counter[str] = Counter()  # By job.
        self._chains: dict[tuple[str, str, str], deque[EffectRecord]] = {}
        self._retries: list[tuple[float, int, Task]] = []

    def add_effects(self, task: Task, effects: list[Effect], span: bytes | None) -> None:
        for order, (name, call) in enumerate((effect.name, effect.call) for effect in effects):
            id = _effect_id(task.id, b"effect %d" % order)
            record = EffectRecord(id, task.id, order, "effect", name, call, task.job.name)
            record.span = span
            self._add(record, task.job)

    def add_undos(
        self, branch: str, steps: Iterable[StepRecord], job: Job, span: bytes | None = None
    ) -> None:
        for step in sorted(steps, key=lambda step: -step.order):
            id = _effect_id(branch, step.key)
            if step.undo is not None and id not in self.unfinished:
                record = EffectRecord(
                    id, branch, -step.order, "undo", step.name, step.undo, job.name
                )
                record.span = span
                self._add(record, job)

    def adopt(self, job: Job, looked_after: Container[str]) -> None:
        """Have a job run what is pending, except the effects of these jobs."""
        for effect in self.unfinished.values():
            if effect.status == "pending" and effect.job not in looked_after:
                self._add(effect, job)

    def abandon(self, job: Job) -> None:
        self._chains = {key: chain for key, chain in self._chains.items() if key[0] != job.name}
        del self.active[job.name]

    def revive(self, job: Job) -> int:
        dead = [effect for effect in self.unfinished.values() if effect.status == "dead"]
        for effect in sorted(dead, key=lambda effect: effect.order):
            effect.status, effect.tries = "pending", 0
            self._add(effect, job)
        return len(dead)

    def tried(self, task: Task, failure: Failure | None, now: float) -> None:
        assert isinstance(task.message, RunEffect)
        effect, job = task.message.effect, task.job
        if failure is None:
            del self.unfinished[effect.id]
            self._ledger.batch.effects[effect.id] = None
        else:
            effect.tries += 1
            effect.error = f"{failure.type}: {failure.message}"
            self._ledger.batch.effects[effect.id] = effect
            if effect.tries < job.settings.effect_attempts:
                wait = _BACKOFF_FIRST_SECONDS * 2 ** min(effect.tries - 1, 20)
                heapq.heappush(
                    self._retries, (now + min(wait, _BACKOFF_MAX_SECONDS), task.age, task)
                )
                return
            effect.status = "dead"
        self.active[job.name] -= 1
        key = job.name, effect.branch, effect.kind
        chain = self._chains[key]
        chain.popleft()
        if chain:
            self._start(chain[0], job)
        else:
            del self._chains[key]

    def tick(self, now: float) -> None:
        while self._retries and self._retries[0][0] <= now:
            enqueue(heapq.heappop(self._retries)[2], first=True)

    def _add(self, effect: EffectRecord, job: Job) -> None:
        effect.job = job.name
        self.unfinished[effect.id] = self._ledger.batch.effects[effect.id] = effect
        self.active[job.name] += 1
        chain = self._chains.setdefault((job.name, effect.branch, effect.kind), deque())
        chain.append(effect)
        if len(chain) == 1:
            self._start(effect, job)

    def _start(self, effect: EffectRecord, job: Job) -> None:
        task = Task(effect.id, job, next(self._ages), 0)
        task.message = RunEffect(effect)
        enqueue(task, first=True)


def _effect_id(branch: str, part: bytes) -> str:
    return blake2b(branch.encode() + b"\0" + part, digest_size=16).hexdigest()
