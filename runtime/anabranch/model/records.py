"""What the log stores. Changing a struct here changes the log's format.

Values appear in their stored form (see `values.large`), with `None` for an absent key.
Times are seconds since 1970.
"""

from __future__ import annotations

from enum import IntFlag
from typing import Any, Literal, NoReturn, TypeAlias

from msgspec import Struct, field

Stored: TypeAlias = bytes | None
Cost: TypeAlias = dict[str, float]
Status: TypeAlias = Literal[
    "committed", "rebased", "stale", "conflict", "rejected", "failed", "cancelled"
]
CauseKind: TypeAlias = Literal[
    "value", "existence", "scan", "bound", "write", "rule", "epoch", "provenance", "revision", "id"
]
MERGED = frozenset({"committed", "rebased"})


def _refuse(*_: object) -> NoReturn:
    raise AssertionError("a shared empty collection was changed")


# Defaults that all instances share. A merge would otherwise make and free dozens of empty ones.
NO_ITEMS: list[Any] = type("NoItems", (list,), dict.fromkeys(["append", "__iadd__"], _refuse))()
NO_ENTRIES: dict[Any, Any] = type(
    "NoEntries", (dict,), dict.fromkeys(["__setitem__", "__ior__", "setdefault", "update"], _refuse)
)()


class Packed(Struct, array_like=True, gc=False):
    """Encoded by position, so new fields go last and have a default. Never part of a cycle."""


class Phantom(IntFlag):
    """What moved under a branch without costing it its work."""

    EPOCH = 1
    PROVENANCE = 2
    SAME_VALUE = 4
    OTHER_KEYS = 8
    COMMUTED = 16
    EQUIVALENT = 32
    RESOLVED = 64


def phantom_names(flags: int) -> frozenset[str]:
    return frozenset(str(phantom.name).lower() for phantom in Phantom(flags))


def add_cost(total: Cost, cost: Cost) -> None:
    for unit, amount in cost.items():
        total[unit] = total.get(unit, 0) + amount


def within_scope(id: str, ancestor: str) -> bool:
    """Whether `id` names this branch or one of its descendants."""
    return id == ancestor or id.startswith(ancestor + "/")


class Stamp(Packed, omit_defaults=True):
    """Who last wrote a key. A key that is still as `initial` gave it has none."""

    revision: int
    branch: str
    tag: str | None = None
    span: bytes | None = None  # The span of the attempt that merged, when traced.
    lane: str | None = None  # The ordered map that the branch belongs to.
    changer: Stamp | None = None  # Set by an equal rewrite: who last changed the value.
    retags: tuple[tuple[int, str | None], ...] = ()  # (until revision, tag), newest first.


class Change(Packed):
    key: str
    before: Stored
    after: Stored
    was: Stamp | None
    stamp: Stamp
    added: bool = False  # Made by `add` alone, so it can be reverted under later adds.


class Mismatch(Packed):
    """Why a proposal does not apply. The coordinator fills in the rival."""

    kind: CauseKind
    key: str | None
    seen: Stored = None
    now: Stored = None
    revision: int | None = None
    branch: str | None = None
    span: bytes | None = None  # The span of the rival's attempt, when traced.


class Failure(Packed):
    """An exception, readable without unpickling it."""

    type: str
    message: str
    traceback: str = ""
    pickled: bytes | None = None


class StepUse(Packed):
    """One call of a step within an attempt."""

    name: str
    reused: bool
    cost: Cost = {}
    changed: list[str] = []  # The inputs that differ from an earlier attempt's call.


class AttemptRecord(Packed):
    """One run of a branch's function. All but a branch's last were stale or lost their worker."""

    base: int
    started: float
    ended: float
    steps: list[StepUse] = NO_ITEMS
    causes: list[Mismatch] = NO_ITEMS
    identical: bool = False  # A replay whose output equals the attempt's before it.
    span: bytes | None = None  # The attempt's span, when traced.
    lost: bool = False


class Verdict(Packed):
    """A branch's end, as its caller hears it."""

    id: str
    status: Status
    revision: int | None
    value: bytes | None = None
    phantoms: int = 0
    attempts: int = 1
    causes: list[Mismatch] = NO_ITEMS
    failure: Failure | None = None


class Record(Packed):
    """A branch's end, as the log keeps it. One with changes is revision `verdict.revision`."""

    verdict: Verdict
    name: str
    time: float
    attempts: list[AttemptRecord]
    changes: list[Change] = NO_ITEMS
    tag: str | None = None
    wasted: Cost = {}
    kept: list[bytes] = NO_ITEMS  # Used steps with an undo, which a late duplicate must not run.
    jobs: list[str] = NO_ITEMS  # Under a given id: the jobs whose submissions it answers.


class Claim(Packed):
    """What is known of an id that a caller gave."""

    arguments: bytes  # A digest.
    runs: int  # How often it has ended unmerged.
    verdict: Verdict | None = None  # Set once it has merged.
    within: str | None = None  # The top-level branch, if it merged as a child.


class StepRecord(Packed):
    """A finished call of a step."""

    key: bytes
    name: str
    scope: str  # The id of the branch or child that made the call.
    result: bytes | None  # None: it raised or cannot be reused, and only its cost counts.
    cost: Cost = {}
    inputs: dict[str, bytes] = {}  # A digest for each input, to say which one changed.
    inner: list[bytes] = []  # The steps that it called.
    undo: bytes | None = None  # A packed call.
    order: int = 0  # Its place among the branch's finished steps.


class StoredStep(Packed):
    step: StepRecord
    job: str | None  # None under a given id. Otherwise the step is an orphan once this job is gone.


class EffectRecord(Packed):
    """An `after_commit` call or an undo that has not succeeded yet."""

    id: str  # Also its idempotency key.
    branch: str
    order: int  # A branch's effects run in this order.
    kind: Literal["effect", "undo"]
    name: str
    call: bytes
    job: str
    status: Literal["pending", "dead"] = "pending"
    tries: int = 0
    error: str | None = None
    span: bytes | None = None  # The branch's span, when traced.


class RuleTerms(Packed):
    """The part of a `Rule` that needs no user code."""

    prefix: str
    at_least: bytes | None = None
    at_most: bytes | None = None
    on_conflict: Literal["reject", "overwrite", "merge"] = "reject"
    has_same: bool = False


class RuleBook(Packed):
    terms: list[RuleTerms] = []
    pickled: bytes | None = None  # The `Rule`s and `Invariant`s themselves.
    digest: bytes = b""


class Totals(Packed):
    """Counters over the log's whole life."""

    outcomes: dict[str, int] = {}
    phantoms: dict[int, int] = {}  # Merges, by their combination of `Phantom` flags.
    hot_keys: dict[str, int] = {}  # Causes by key, for the keys with the most.
    replays: int = 0
    identical_replays: int = 0
    steps_run: int = 0
    steps_reused: int = 0
    spent: Cost = {}
    wasted: Cost = {}
    saved: Cost = {}


class JobRecord(Packed):
    """What a restarted coordinator must know of a job that may come back."""

    heard: int  # The job has every verdict up to this batch.
    oldest: int  # It may still read at this revision.
    spent: Cost = {}


class Head(Packed):
    """The log's newest summary, rewritten by every batch."""

    epoch: int = 0
    revision: int = 0
    batch: int = 0
    floor: int = 0  # History holds the revisions after this one.
    dropped: int = 0  # Batches up to this one may have been deleted.
    last_change: Mismatch | None = None  # The newest write that changed a value.
    totals: Totals = field(default_factory=Totals)
    jobs: dict[str, JobRecord] = {}


class Batch(Struct):
    """One transaction, numbered `head.batch`. In each mapping, `None` deletes."""

    head: Head
    records: list[Record] = []
    blobs: dict[bytes, bytes] = {}
    claims: dict[str, Claim] = {}
    steps: dict[tuple[str, bytes], StoredStep | None] = {}  # By branch and step key.
    effects: dict[str, EffectRecord | None] = {}
    rules: RuleBook | None = None
