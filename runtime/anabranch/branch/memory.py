"""The finished steps of one top-level branch and its children, as one process knows them."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable

from anabranch.client.waiting import Latch
from anabranch.model.records import Cost, StepRecord, add_cost, within_scope

_MEMBER = re.compile(r"/gather-[0-9a-f]{16}-\d+(?=/([^/]+))")


class Memory:
    def __init__(self, root: str) -> None:
        self.root = root
        self.steps: dict[bytes, StepRecord] = {}
        self.flying: dict[bytes, Latch] = {}  # Calls under way, which a replay joins.
        self.stopped: dict[str, bool] = {}  # Children that were cut short: whether they ran here.
        self.order = 0
        self._spent: dict[str, Cost] = {}  # By scope.
        self._by_name: dict[tuple[str, str], list[StepRecord]] = {}
        self._gathers: dict[tuple[str, str], set[str]] = {}  # By parent and member.
        self._gather_places: dict[str, int] = {}

    def learn(self, steps: Iterable[StepRecord]) -> None:
        for step in steps:
            if step.cost and self.steps.get(step.key) != step:
                add_cost(self._spent.setdefault(step.scope, {}), step.cost)
            self.steps[step.key] = step
            self.order = max(self.order, step.order)
            self._by_name.setdefault((step.scope, step.name), []).append(step)
            for found in _MEMBER.finditer(step.scope):
                self.note_member(step.scope[: found.end()], found[1])

    def note_member(self, gather: str, name: str) -> None:
        self._gathers.setdefault((gather.rpartition("/")[0], name), set()).add(gather)
        self._gather_places.setdefault(gather, len(self._gather_places))

    def gathers_with(self, parent: str, names: Iterable[str]) -> set[str]:
        """The ids of the parent's gathers so far that had any of these members."""
        return set[str]().union(*(self._gathers.get((parent, name), ()) for name in names))

    def earliest(self, gathers: Iterable[str]) -> str:
        return min(gathers, key=self._gather_places.__getitem__)

    def recall(self, key: bytes) -> StepRecord | None:
        step = self.steps.get(key)
        usable = step and step.result is not None and all(k in self.steps for k in step.inner)
        return step if usable else None

    def superseded(self, scope: str, name: str, used: Container[bytes]) -> StepRecord | None:
        """An earlier attempt's call of this step, which this attempt has not reused."""
        calls = reversed(self._by_name.get((scope, name), [])[-64:])
        return next((step for step in calls if step.key not in used and step.inputs), None)

    def spent(self, scope: str) -> Cost:
        total: Cost = {}
        for spender, cost in list(self._spent.items()):
            if within_scope(spender, scope):
                add_cost(total, cost.copy())
        return total
