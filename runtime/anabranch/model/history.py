"""What the log tells users: revisions, explanations, effects and counters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from anabranch.model.errors import UsageError
from anabranch.model.outcome import Cause
from anabranch.model.records import (
    Cost,
    EffectRecord,
    Head,
    Mismatch,
    Record,
    Stored,
    Totals,
    add_cost,
    phantom_names,
)


@dataclass(frozen=True, slots=True)
class Provenance:
    """Who last wrote a key. For a key of `initial`: no branch, no tag, revision 0."""

    branch: str | None
    tag: str | None
    revision: int


@dataclass(frozen=True, slots=True)
class Revision:
    number: int
    branch: str
    name: str
    tag: str | None
    time: datetime
    changes: dict[str, tuple[Any, Any]]

    @classmethod
    def of(cls, record: Record, load: Callable[[Stored], Any]) -> Revision:
        verdict, time = record.verdict, datetime.fromtimestamp(record.time, UTC)
        changes = {item.key: (load(item.before), load(item.after)) for item in record.changes}
        assert verdict.revision is not None
        return cls(verdict.revision, verdict.id, record.name, record.tag, time, changes)


@dataclass(frozen=True, slots=True)
class StepReport:
    name: str
    reused: bool
    cost: Cost  # Paid if it ran, saved if it was reused.
    changed: list[str]  # If it ran again, the inputs that differed.


@dataclass(frozen=True, slots=True)
class AttemptReport:
    number: int
    status: str  # A status, or "lost" with its worker.
    revision: int  # Of its snapshot.
    seconds: float
    causes: list[Cause]
    steps: list[StepReport]
    cost: Cost
    identical: bool  # A replay with the same output as the attempt before.
    trace_id: str | None


@dataclass(frozen=True, slots=True)
class Explanation:
    id: str
    name: str
    status: str
    revision: int | None
    phantoms: frozenset[str]
    error: str | None
    attempts: list[AttemptReport]

    @classmethod
    def of(cls, records: list[Record], cause: Callable[[Mismatch], Cause]) -> Explanation:
        """From each record of one branch: a given id may have ended unmerged before."""
        attempts: list[AttemptReport] = []
        for record in records:
            for attempt in record.attempts:
                last = attempt is record.attempts[-1] and not attempt.lost
                cost: Cost = {}
                for use in attempt.steps:
                    add_cost(cost, {} if use.reused else use.cost)
                report = AttemptReport(
                    number=len(attempts) + 1,
                    status=record.verdict.status if last else "lost" if attempt.lost else "stale",
                    revision=attempt.base,
                    seconds=attempt.ended - attempt.started,
                    causes=[cause(mismatch) for mismatch in attempt.causes],
                    steps=[StepReport(s.name, s.reused, s.cost, s.changed) for s in attempt.steps],
                    cost=cost,
                    identical=attempt.identical,
                    trace_id=attempt.span[:16].hex() if attempt.span else None,
                )
                attempts.append(report)
        name, verdict = records[-1].name, records[-1].verdict
        error = f"{verdict.failure.type}: {verdict.failure.message}" if verdict.failure else None
        phantoms = phantom_names(verdict.phantoms)
        return cls(verdict.id, name, verdict.status, verdict.revision, phantoms, error, attempts)


@dataclass(frozen=True, slots=True)
class EffectReport:
    id: str  # What `ab.idempotency_key()` gives inside it.
    branch: str
    kind: str  # "effect" or "undo".
    name: str
    status: str  # "pending" or "dead".
    attempts: int
    error: str | None

    @classmethod
    def of(cls, e: EffectRecord) -> EffectReport:
        return cls(e.id, e.branch, e.kind, e.name, e.status, e.tries, e.error)


@dataclass(frozen=True, slots=True)
class Stats:
    """Counters over the whole life of the log. A name that was never counted gives 0."""

    outcomes: Counter[str]
    phantoms: Counter[str]
    hot_keys: Counter[str]
    replays: int
    identical_replays: int
    steps_run: int
    steps_reused: int
    spent: Cost
    wasted: Cost
    saved: Cost

    @classmethod
    def of(cls, totals: Totals) -> Stats:
        phantoms: Counter[str] = Counter()
        for flags, count in totals.phantoms.items():
            phantoms.update(dict.fromkeys(phantom_names(flags), count))
        units = dict.fromkeys(totals.spent, 0.0)
        return cls(
            Counter(totals.outcomes),
            phantoms,
            Counter(dict(Counter(totals.hot_keys).most_common())),
            totals.replays,
            totals.identical_replays,
            totals.steps_run,
            totals.steps_reused,
            totals.spent,
            units | totals.wasted,
            units | totals.saved,
        )


def check_kept(head: Head, revision: int) -> int:
    if not head.floor <= revision <= head.revision:
        why = "compaction has dropped it" if revision < head.floor else "it does not exist yet"
        raise UsageError(
            f"no revision {revision}: {why}. The log has {head.floor} to {head.revision}."
        )
    return revision


def net_changes(records: Iterable[Record], backwards: bool) -> dict[str, tuple[Stored, Stored]]:
    """What a run of revisions did to each key, all told, in key order."""
    ends: dict[str, tuple[Stored, Stored]] = {}
    for record in records:
        for change in record.changes:
            first = ends[change.key][0] if change.key in ends else change.before
            ends[change.key] = first, change.after
    differing = sorted(key for key, (first, last) in ends.items() if first != last)
    return {key: (ends[key][1], ends[key][0]) if backwards else ends[key] for key in differing}
