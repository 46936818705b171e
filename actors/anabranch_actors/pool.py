"""The books on one pool of workers: who is in it, and whether more can be started."""

import enum
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from anabranch_actors.cluster import Resources

# A pool is given up after this many failed starts in a row, with none of its workers running.
# A death with no explanation may be no fault of the job's, so it gets more tries.
TRIES_AFTER_ERROR = 3
TRIES_AFTER_DEATH = 6
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 30


class Stage(enum.Enum):
    PLACING = enum.auto()
    BUILDING = enum.auto()
    RUNNING = enum.auto()


@dataclass(eq=False)
class Member:
    name: str
    pool: "Pool"
    actor: Any
    node: str | None  # None where Ray chooses.
    failures_before: int  # So that workers started together count as one try.
    stage: Stage = Stage.PLACING
    kill_at: float | None = None  # Set once it has been told to go.
    told: Future[None] | None = None  # Its answer to the last change of log levels.


@dataclass(eq=False)
class Pool:
    name: str
    resources: Resources
    count: int = 0
    members: list[Member] = field(default_factory=list)
    failures: int = 0
    paused_until: float = 0
    fault: str | None = None  # Why no more are started.

    def given_up(self) -> str | None:
        """The fault, once no worker is left that might yet prove it wrong."""
        return None if self.members else self.fault

    def started(self, member: Member) -> None:
        member.stage = Stage.RUNNING
        self.failures, self.paused_until, self.fault = 0, 0, None

    def failed(self, member: Member, reason: str, tries: int) -> None:
        self.failures = min(self.failures, member.failures_before) + 1
        pause = _FIRST_PAUSE_SECONDS * 2 ** min(self.failures - 1, 16)
        self.paused_until = time.monotonic() + min(pause, _LONGEST_PAUSE_SECONDS)
        if self.failures >= tries and all(it.stage is not Stage.RUNNING for it in self.members):
            self.fault = f"workers cannot be started: {reason}"

    def may_start(self) -> bool:
        return self.fault is None and time.monotonic() >= self.paused_until
