"""Who is attached, and what each has in hand. None of it is durable: peers say it again."""

from __future__ import annotations

from collections import deque
from typing import TypeAlias

from msgspec import Struct, field

from anabranch.model.messages import (
    CodeTable,
    Downward,
    Guess,
    Pace,
    RunEffect,
    Settings,
    Submit,
)
from anabranch.model.records import AttemptRecord, Claim, Cost, StepRecord, Stored, Verdict
from anabranch.model.shipping.code import Code
from anabranch.model.task import NO_OPTIONS, Options

# The ids of a branch's predecessors through `after`, nearest first.
Ancestry: TypeAlias = "tuple[str, Ancestry] | None"


class Peer:
    """One connection's end, as the machine sees it."""

    def __init__(self, name: str, now: float) -> None:
        self.name = name
        self.heard_at = now
        self.outbox: list[Downward] = []
        self.codes_in = CodeTable()
        self.children: dict[str, Task] = {}  # Those that it asked to have run elsewhere.
        self.reported: Cost = {}


class Job(Peer):
    def __init__(self, name: str, now: float, settings: Settings) -> None:
        super().__init__(name, now)
        self.settings = settings
        self.tasks: dict[str, Task] = {}  # Its top-level branches, oldest first.
        self.queues: dict[str, deque[Task]] = {"": deque()}  # By pool.
        self.workers: list[Worker] = []
        self.lost_workers: set[str] = set()
        self.muster = (0, 0.0)  # After a restart: how many workers to wait for, and until when.
        self.calling: dict[str, Worker] = {}  # By queued task: where a step of it may be under way.
        self.pools: dict[str, dict[str, float]] = {}  # The resources that each one's workers hold.
        self.staffed: dict[str, int] = {}
        self.paces: dict[str, Pace] = {}
        self.lanes: dict[str, Task] = {}  # The last live branch of each ordered map.
        self.stand_ins: dict[str, Task] = {}  # In its lanes, for ids that another job runs.
        self.joined: set[tuple[str, str]] = set()  # Each stand-in's lane and id, past ones too.
        self.verdicts: list[Verdict] = []
        self.fallen: dict[str, int] = {}  # Unmerged branches that it has not heard of, by batch.
        self.pins: dict[int, int] = {}
        self.classes: bytes | None = None
        self.spent: Cost = {}
        self.heard = 0
        self.has_spoken = self.leaving = False


class Worker(Peer):
    def __init__(self, name: str, now: float, job: Job, pool: str) -> None:
        super().__init__(name, now)
        self.job, self.pool = job, pool
        self.codes_out = CodeTable()
        self.tasks: dict[int, Task] = {}  # By ticket.
        self.ticket = 0
        self.backlog = 0  # Its tasks that run or wait for a slot.
        self.slots = 0  # As last told.
        self.slots_held = 0  # What it may still be using: it is told to shrink before others grow.
        self.slots_serial = 0
        self.spread: set[str] = set()  # As last told.
        self.unfed: list[dict[str, Stored]] = []  # The changes of each batch since its last feed.
        self.unfed_keys = 0
        self.ended: list[int] = []
        self.busy_at = now
        self.draining = False
        self.must_hear = False  # Something that it may be running has ended.


class Task(Struct, eq=False):
    """A top-level branch, one attempt of a child, or one try of an effect."""

    id: str
    job: Job
    age: int  # Lower is older.
    oldest: int  # No attempt of it reads a revision before this one.

    message: Submit | RunEffect | None = None  # None while it is in its caller's hands.
    code: Code | None = None
    options: Options = field(default_factory=lambda: NO_OPTIONS)
    worker: Worker | None = None
    ticket: int = 0
    pool: str = ""
    home: str | None = None
    ended: bool = False
    deaths: int = 0
    deadline: float | None = None
    timed_on_guess: bool = False

    # What earlier dispatches left behind.
    steps: dict[bytes, StepRecord] | None = None
    written_off: frozenset[bytes] = frozenset()  # Steps that an earlier run counted as wasted.
    unlisted: list[StepRecord] | None = None  # Paid for, and in no attempt's record yet.
    attempts: tuple[AttemptRecord, ...] = ()
    bases: dict[str, Stored] | None = None
    claim: Claim | None = None
    joiners: dict[Job, tuple[Submit, Code]] | None = None  # Other jobs that submitted its id.

    # Its merge gate.
    lane: str | None = None
    follows: Task | None = None
    followers: tuple[Task, ...] = ()
    ancestry: Ancestry = None
    draft: Guess | None = None
    awaits_draft: bool = False

    # Children that run away from their parent.
    root: Task | None = None
    requester: Peer | None = None
    children: set[Task] | None = None
    stopped: dict[str, Worker] | None = None  # Where children were cut short, perhaps in a call.
