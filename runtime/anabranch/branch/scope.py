"""What lasts from one attempt of a branch to the next, and what an attempt needs from its host."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from anabranch.client.waiting import Latch, Mode
from anabranch.model import requests
from anabranch.model.records import NO_ENTRIES, Claim, Cost, Mismatch, Stored
from anabranch.model.task import NO_OPTIONS, Options
from anabranch.state.views import View

if TYPE_CHECKING:
    from anabranch.branch.attempt import Attempt
    from anabranch.branch.memory import Memory
    from anabranch.branch.site import Site


class Scope:
    """As it stands, this serves a branch in its caller's hands. A worker's runs extend it."""

    __slots__ = (
        "__weakref__", "_memory", "bases", "budgets", "claimed", "depth", "durable", "id",
        "options", "root", "runs", "site",
    )  # fmt: skip

    def __init__(self, site: Site, id: str, root: str, options: Options = NO_OPTIONS) -> None:
        self.site, self.id, self.root = site, id, root
        self.options = options
        self.depth = 0
        self.runs = 0  # How often its root's id has ended unmerged.
        self.durable = False  # Its root has a given id, so its steps go to disk.
        self.budgets: dict[str, Cost] = NO_ENTRIES  # Its own and its ancestors', by id.
        self.bases: dict[str, Stored] = NO_ENTRIES  # What its blind writes replace.
        self.claimed: Mapping[str, Claim] = NO_ENTRIES  # Ids that have merged into its ancestors.
        self._memory: Memory | None = None

    @property
    def memory(self) -> Memory:
        if self._memory is None:
            self._memory = self.site.memory_of(self.root, self.runs)
        return self._memory

    @property
    def may_be_calling(self) -> bool:
        """Whether a call of its root's may be under way, which only a replay from here joins."""
        memory = self._memory
        return memory is not None and (bool(memory.flying) or not all(memory.stopped.values()))

    def keep_memory(self) -> None:
        """A memory lasts only while a scope holds it, and those that filled it may end first."""
        self._memory = self.memory

    def newest(self, attempt: Attempt, *, confirmed: bool) -> View:
        """The state that the attempt would merge into now; if `confirmed`, by asking."""
        return attempt.view

    def name_rivals(self, causes: list[Mismatch]) -> list[Mismatch]:
        """Fill in who changed each key, which only the coordinator knows."""
        return causes and self.site.link.ask(requests.NameRivals(causes), list[Mismatch])

    def before_paying(self, attempt: Attempt, name: str, key: bytes) -> None:
        """A step is about to run. This may interrupt the attempt."""

    def drafted(self, attempt: Attempt) -> None:
        """The function has returned, and its output keeps the rules."""

    def lend_slot(self) -> None:
        """Let others run, though this branch does not wait."""

    async def wait(self, latch: Latch, mode: Mode, timeout: float | None) -> bool:
        """Wait for a child, taking no place meanwhile."""
        return await mode.wait(latch, timeout)


class HeldScope(Scope):
    """A branch in the hands of another, which lends it all but its identity."""

    def __init__(self, holder: Scope, id: str) -> None:
        super().__init__(holder.site, id, holder.root)
        self._holder = holder
        self.depth, self.runs = holder.depth + 1, holder.runs
        self.durable, self.budgets = holder.durable, holder.budgets

    def lend_slot(self) -> None:
        self._holder.lend_slot()

    async def wait(self, latch: Latch, mode: Mode, timeout: float | None) -> bool:
        return await self._holder.wait(latch, mode, timeout)
