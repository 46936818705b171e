"""What would help, judged from the branches that were replayed or did not merge.

The log shows what a branch read, wrote and paid for, and not its code. So each piece of advice
gives its evidence, and the condition under which the remedy is right.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Final

from anabranch.cli.source import outline
from anabranch.cli.wording import clipped, cost_text, counted, differing_fields, duration, grew
from anabranch.model.records import AttemptRecord, Change, Cost, Mismatch, Record, Stored, add_cost
from anabranch.model.values import large, operations

# A replay shorter than this is not worth a step.
_SLOW_SECONDS: Final = 0.05
_ADVICE_MAX: Final = 8

# By kind: what was seen, and the remedy.
_WORDING: Final = {
    "step": (
        "{name} was replayed {times} with no step to reuse, which took {seconds}.",
        "Put its slow calls in an @ab.step, so that a replay reuses their results.",
    ),
    "inputs": (
        "The step {name} ran again {times}{cost}, since {subject} changed.",
        "Pass it only what it needs, or name the inputs that count with @ab.step(key=...).",
    ),
    "add": (
        "{name} read and raised the number at {keys}, and was replayed for it {times}.",
        "If it only counts, use b.add(key, n), which needs no read.",
    ),
    "take": (
        "{name} read and lowered the number at {keys}, and was replayed for it {times}.",
        "If it only needs enough, test b.at_least(key, n) and then use b.add(key, -n).",
    ),
    "append": (
        "{name} read and extended the list at {keys}, and was replayed for it {times}.",
        "If it does not use the items, use b.append(key, item), which needs no read.",
    ),
    "patch": (
        "{name} set other fields of {keys} than its rival did, and was replayed for it {times}.",
        "If it does not use the other fields, use b.patch(key, fields), which needs no read.",
    ),
    "at_least": (
        "{name} read the number at {keys}, and was replayed {times} to the same output.",
        "If it only compares it, use b.at_least(key, n) or b.at_most(key, n).",
    ),
    "same": (
        "{name} read {keys}, and was replayed {times} to the same output.",
        "Move the part that it uses to a key of its own, or give the key a Rule with same=.",
    ),
    "scan": (
        "{name} scanned past {keys}, and was replayed {times} to the same output.",
        "Scan a narrower prefix, or read just the keys that it needs.",
    ),
    "contract": (
        "The {subject} term of its contract replayed {name} {times} to the same output.",
        "Drop that term, unless the decision rests on it.",
    ),
    "conflict": (
        "{name} ended in conflict over {keys} {times}.",
        "Read the key before setting it, use add, append or patch, or give it a Rule with "
        "on_conflict=.",
    ),
    "stale": (
        "{name} ended stale {times}.",
        'To have it replayed, submit it without on_stale="report" or max_attempts.',
    ),
    "rejected": (
        "{name} was rejected {times}, last with: {detail}",
        "No replay can cure this: have it check before it writes, or correct the rule.",
    ),
    "failed": (
        "{name} failed {times}, last with {subject}: {detail}",
        "Explain the example to see its error in full.",
    ),
}


@dataclass(frozen=True, slots=True)
class Advice:
    kind: str
    count: int
    evidence: str
    remedy: str
    example: str  # The id of the latest such branch.


@dataclass(slots=True)
class _Tally:
    count: int = 0
    seconds: float = 0.0
    cost: Cost = field(default_factory=dict)
    key: str | None = None
    several_keys: bool = False
    detail: str = ""
    example: str = ""


class Diagnosis:
    def __init__(self) -> None:
        self._tallies: dict[tuple[str, str, str], _Tally] = {}  # By kind, name and subject.

    def consider(self, record: Record) -> None:
        for stale, replay in pairwise(record.attempts):
            if not stale.lost:
                self._consider_replay(record, stale, replay)
        status, failure = record.verdict.status, record.verdict.failure
        if status == "conflict":
            keys = (cause.key for cause in record.attempts[-1].causes)
            self._count_keys(record, (("conflict", key) for key in keys if key is not None))
        elif status in ("stale", "rejected", "failed"):
            tally = self._count(record, status, record.name, failure.type if failure else "")
            tally.detail = clipped(failure.message, 160) if failure else ""

    def _consider_replay(self, record: Record, stale: AttemptRecord, replay: AttemptRecord) -> None:
        seconds = replay.ended - replay.started
        if seconds >= _SLOW_SECONDS and not replay.steps:
            self._count(record, "step", record.name, "").seconds += seconds
        repeated = [use for use in replay.steps if use.changed]
        for use in repeated:
            add_cost(self._count(record, "inputs", use.name, ", ".join(use.changed)).cost, use.cost)
        if repeated:
            return  # What it read feeds a step, so it cannot do without the read.
        if replay.identical:
            for term in {it.kind for it in stale.causes} & {"epoch", "provenance", "revision"}:
                self._count(record, "contract", record.name, term)
        self._count_keys(record, _remedies(record, stale, replay))

    def _count_keys(self, record: Record, found: Iterator[tuple[str, str]]) -> None:
        """Counts once for each kind and family of keys, such as `stock/`."""
        tallies: dict[tuple[str, str], _Tally] = {}
        for kind, key in found:
            family = key[: key.rfind("/") + 1] or key
            if (kind, family) not in tallies:
                tallies[kind, family] = self._count(record, kind, record.name, family)
            tally = tallies[kind, family]
            tally.several_keys |= tally.key not in (None, key)
            tally.key = key

    def _count(self, record: Record, kind: str, name: str, subject: str) -> _Tally:
        tally = self._tallies.setdefault((kind, name, subject), _Tally())
        tally.count += 1
        tally.example = record.verdict.id
        return tally

    def advice(self) -> list[Advice]:
        """What cost money comes first, then what cost time, then what is most common."""
        ranked = sorted(
            self._tallies.items(),
            key=lambda item: (not item[1].cost, -item[1].seconds, -item[1].count, item[0]),
        )
        return [_advise(*about, tally) for about, tally in ranked[:_ADVICE_MAX]]


def _advise(kind: str, name: str, subject: str, tally: _Tally) -> Advice:
    evidence, remedy = _WORDING[kind]
    evidence = evidence.format(
        name=clipped(name),
        subject=clipped(subject),
        keys=clipped(f"{subject}*" if tally.several_keys else tally.key or ""),
        times="once" if tally.count == 1 else counted(tally.count, "time"),
        seconds=duration(tally.seconds),
        cost=f" for {cost_text(tally.cost)}" if tally.cost else "",
        detail=tally.detail,
    )
    return Advice(kind, tally.count, evidence, remedy, tally.example)


def _remedies(
    record: Record, stale: AttemptRecord, replay: AttemptRecord
) -> Iterator[tuple[str, str]]:
    written = {change.key: change for change in record.changes}
    for cause in stale.causes:
        if cause.key is None:
            continue
        if cause.kind == "value" and cause.key in written and not replay.identical:
            if kind := _deferred_form(cause, written[cause.key]):
                yield kind, cause.key
        elif cause.kind == "value" and cause.key not in written and replay.identical:
            yield "at_least" if _is_number(cause.now) else "same", cause.key
        elif cause.kind == "scan" and replay.identical:
            yield "scan", cause.key


def _deferred_form(cause: Mismatch, change: Change) -> str | None:
    """The operation that could have made this change without reading the key."""
    if change.before is None or change.after is None or change.before == change.after:
        return None
    if (rose := operations.within(change.after, change.before, at_least=True)) is not None:
        return "add" if rose else "take"
    if large.digest_of(change.after) and large.is_list(change.after):
        longer = not large.digest_of(change.before) or (
            large.extent_of(change.after)[1] > large.extent_of(change.before)[1]
        )
        return "append" if longer else None
    before, after, seen, now = map(outline, (change.before, change.after, cause.seen, cause.now))
    if grew(before, after):
        return "append"
    if all(isinstance(each, dict) for each in (before, after, seen, now)):
        apart = set(differing_fields(before, after)).isdisjoint(differing_fields(seen, now))
        return "patch" if apart and before.keys() <= after.keys() else None
    return None


def _is_number(stored: Stored) -> bool:
    return stored is not None and operations.within(stored, stored, at_least=True) is not None
