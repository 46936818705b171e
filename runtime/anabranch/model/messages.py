"""What the coordinator and its peers, drivers and workers, say to each other.

A *ticket* names one dispatch of a task to one worker, so that news of an earlier one is ignored.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum
from typing import TypeAlias
from zlib import crc32

from anabranch.model.proposal import Proposal
from anabranch.model.records import (
    AttemptRecord,
    Claim,
    Cost,
    EffectRecord,
    Failure,
    Mismatch,
    Packed,
    RuleBook,
    StepRecord,
    Stored,
    Verdict,
)
from anabranch.model.shipping.code import Code
from anabranch.model.task import Options


class Pace(IntEnum):
    """What a worker has learned of a function, which decides where its branches run."""

    UNKNOWN = 0
    QUICK = 1  # Cheaper than sending it around: keep it on one worker.
    WAITING = 2  # Mostly idle: spread it.
    CONTENDED = 3  # Mostly idle, and often stale: gather it, so that replays chain.
    HEAVY = 4  # Needs every core.


def home_of(key: str, workers: int, is_spread: bool) -> int:
    """Which of a job's general workers gathers a function's branches that contend for this key."""
    return crc32(key.encode()) % workers if is_spread else 0


class Message(Packed, tag=True):
    pass


class Guess(Packed):
    """Writes that have not merged, and the blobs that they need."""

    values: dict[str, Stored]
    blobs: dict[bytes, bytes] = {}


class Fork(Packed):
    """One attempt of a child, to be run away from its parent."""

    id: str
    root: str
    runs: int
    durable: bool
    depth: int
    attempt: int
    guess: Guess
    bases: dict[str, Stored]
    budgets: dict[str, Cost]
    claimed: Mapping[str, Claim] = {}  # Ids that have merged into its ancestors.


# Between any peer and the coordinator, both ways.


class Define(Message):
    """Code that later messages name by digest. With `fresh`, forget all that came before."""

    code: Code
    fresh: bool


class Classes(Message):
    shipment: bytes


class Submit(Message, tag="s"):
    id: str
    code: bytes
    arguments: bytes
    ticket: int = 0
    options: Options | None = None
    span: bytes | None = None
    follows: str | None = None  # It merges only once this branch has ended.
    lane: str | None = None  # Set in an ordered map, where a failed predecessor is passed over.
    base: tuple[int, int] | None = None  # The revision and epoch to run on, if not the newest.
    fork: Fork | None = None
    doomed: bool = False  # The driver has heard that the branch it follows did not merge.
    age: int = 0  # Lower is older. Unlike its ticket, it stays the same when the branch moves.


class StepDone(Message, tag="t"):
    branch: str
    step: StepRecord
    receipt: int = 0  # If set, answer with `Receipt` once the step is on disk.
    again: bool = False  # Sent before, on a connection that broke.
    ticket: int = 0  # Set when the coordinator passes it on to a worker.


class ChildDone(Message):
    id: str
    proposal: Proposal
    attempt: AttemptRecord | None
    ticket: int = 0


class ChildStarted(Message):
    id: str


class ChildDrafted(Message):
    id: str
    guess: Guess


class Cancel(Message):
    id: str
    leaving: bool = False  # Its job is closing, so another that gave the same id keeps it.


# From a driver.


class Settings(Packed):
    concurrency: int
    budget: Cost | None
    effect_attempts: int
    resume_effects: bool = True  # Whether it takes up what earlier jobs left pending.


class Join(Message):
    """Opens a driver's connection. The job's unfinished branches follow in the same frame."""

    job: str
    settings: Settings
    heard: int | None  # On a second connection: the last batch whose verdicts it has.
    unfinished: list[str]
    pins: dict[int, int]
    workers: int = 0  # How many general workers it had.


class Hold(Message):
    """Announces a branch in the caller's hands. Its `Submit` comes when it is merged."""

    id: str


class Unpin(Message):
    token: int


class WorkerLost(Message):
    worker: str


class Unplaceable(Message):
    pool: str
    reason: str


class Leave(Message):
    """Asks for `Left` once the job's effects have run, or at once."""

    at_once: bool


# To a driver.


class Ended(Message):
    batch: int
    verdicts: list[Verdict]


class Staff(Message):
    pool: str
    resources: dict[str, float]
    count: int


class Staffed(Message):
    """How many general workers are at work."""

    workers: int


class Dismiss(Message):
    worker: str


class Left(Message):
    unfinished: list[EffectRecord]


# From a worker.


class Enlist(Message):
    """Opens a worker's connection."""

    job: str
    pool: str
    calling: list[str] = []  # Branches with a step under way here, which a replay here joins.
    epochs: dict[str, int] = {}  # For those that it ran whose contract names the epoch.


class Load(Message):
    ticket: int  # The newest that it has received.
    running: int
    queued: int
    slots_serial: int


class Paced(Message):
    kind: str
    pace: Pace


class Started(Message):
    """Sent only for a branch with a timeout."""

    ticket: int
    on_guess: bool = False  # It runs ahead of its turn in an ordered map, and is timed apart.


class Paused(Message):
    """An attempt that was timed apart is over."""

    ticket: int


class Drafted(Message):
    """The function has returned, and the merge must wait: successors may start."""

    ticket: int
    guess: Guess


class Retried(Message, tag="r"):
    ticket: int
    attempt: AttemptRecord
    bases: dict[str, Stored]


class Propose(Message, tag="p"):
    ticket: int
    proposal: Proposal
    attempt: AttemptRecord


class Reserve(Message):
    """Asks that merges which would make this branch stale again be held back."""

    ticket: int
    keys: list[str]
    prefixes: list[str]
    seconds: float
    shared: bool  # Other branches of its worker may go on, since their replays chain.


class Returned(Message):
    """This task is better run elsewhere: at the home of `key`, if there is one."""

    ticket: int
    key: str | None = None


class EffectDone(Message):
    ticket: int
    failure: Failure | None


class Drained(Message):
    """No step with an undo is running any more."""


# To a worker.


class Welcome(Message):
    rules: RuleBook
    concurrency: int


class Feed(Message):
    """Advances the replica, and names the tickets that have ended."""

    revision: int
    epoch: int
    changes: dict[str, Stored]
    ended: list[int]


class Slots(Message):
    count: int
    serial: int
    index: int  # Its place among the job's general workers,
    workers: int  # and their number.


class Spread(Message):
    """The functions whose hot keys have homes on all workers. All must agree, or a queue splits."""

    kinds: set[str]


class Resume(Message):
    """What earlier dispatches of a task left behind. Comes just before its `Submit`."""

    steps: list[StepRecord]
    attempts: int
    runs: int
    bases: dict[str, Stored]
    guess: Guess | None
    home: str | None


class Refused(Message):
    ticket: int
    causes: list[Mismatch]  # None at all: its predecessor has not ended.


class Opened(Message):
    """The branch's predecessors have all ended."""

    ticket: int


class Redrafted(Message):
    ticket: int
    guess: Guess


class Granted(Message):
    ticket: int


class RunEffect(Message):
    effect: EffectRecord
    ticket: int = 0


class Drain(Message):
    """The job is leaving: answer with `Drained`."""


# To any peer.


class Receipt(Message):
    number: int


class Spent(Message):
    """What the job has spent, less what this connection has reported."""

    elsewhere: Cost
    budget: Cost


_BothWays: TypeAlias = Define | Classes | Submit | StepDone | ChildDone
Upward: TypeAlias = (
    _BothWays | Cancel | Join | Hold | Unpin | WorkerLost | Unplaceable | Leave | Enlist | Load
    | Paced | Started | Paused | Drafted | Retried | Propose | Reserve | Returned | EffectDone
    | Drained
)  # fmt: skip
Downward: TypeAlias = (
    _BothWays | Ended | Staff | Staffed | Dismiss | Left | Welcome | Feed | Slots | Spread
    | Resume | Refused | Opened | Redrafted | ChildStarted | ChildDrafted | Granted
    | RunEffect | Drain | Receipt | Spent
)  # fmt: skip

# Bounds what each end of a connection remembers when a job makes new closures for ever.
_CODES_MAX = 256


class CodeTable:
    """The code that one direction of a connection has carried. Each end keeps one."""

    def __init__(self) -> None:
        self.codes: dict[bytes, Code] = {}

    def define(self, code: Code) -> Define:
        message = Define(code, fresh=len(self.codes) >= _CODES_MAX)
        self.learn(message)
        return message

    def learn(self, message: Define) -> None:
        if message.fresh:
            self.codes.clear()
        self.codes[message.code.digest] = message.code
