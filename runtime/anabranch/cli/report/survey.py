"""What the report shows, already in words. page.js reads the rows by position."""

from collections import Counter, deque
from typing import Final

from msgspec import Struct

from anabranch.cli.diagnosis import Diagnosis
from anabranch.cli.source import Source, explanation, outline
from anabranch.cli.stats import Figure, cost_rows, figures
from anabranch.cli.wording import clipped, contrast, cost_text, printable, step_text, what_changed
from anabranch.model.history import AttemptReport, Stats
from anabranch.model.outcome import Cause
from anabranch.model.records import AttemptRecord, Packed, Record

_CHANGES_SHOWN: Final = 8
_HOT_KEYS_SHOWN: Final = 12
_ERROR_CHARACTERS: Final = 500


class CauseRow(Packed):
    text: str
    key: str | None
    rival: str | None
    revision: int | None


class AttemptRow(Packed):
    status: str
    base: int
    started: float
    ended: float
    causes: list[CauseRow] = []
    steps: list[tuple[str, int]] = []  # Each with how often.
    identical: bool = False
    trace: str | None = None


class BranchRow(Packed):
    id: str
    name: str
    status: str
    revision: int | None
    time: float
    attempts: list[AttemptRow]
    written: int  # How many keys.
    changes: list[tuple[str, str, str]]
    phantoms: str = ""
    wasted: str = ""
    error: str = ""


class Survey(Struct):
    location: str
    floor: int
    revision: int
    figures: list[Figure]
    costs: list[tuple[str, ...]]
    hot_keys: list[tuple[str, int]]
    advice: list[tuple[str, ...]]
    left_out: int
    branches: list[BranchRow]


def survey(source: Source, location: str, most_branches: int) -> Survey:
    diagnosis, count = Diagnosis(), 0
    latest: deque[Record] = deque(maxlen=most_branches)
    for record in source.above_floor(source.reader.records()):
        diagnosis.consider(record)
        latest.append(record)
        count += 1
    totals = Stats.of(source.head.totals)
    advice = [(each.evidence, each.remedy, each.example) for each in diagnosis.advice()]
    return Survey(
        location=printable(location),
        floor=source.head.floor,
        revision=source.head.revision,
        figures=figures(totals),
        costs=[tuple(map(printable, row)) for row in cost_rows(totals)],
        hot_keys=[(printable(key), n) for key, n in totals.hot_keys.most_common(_HOT_KEYS_SHOWN)],
        advice=[tuple(map(printable, row)) for row in advice],
        left_out=count - len(latest),
        branches=list(map(_branch, latest)),
    )


def _branch(record: Record) -> BranchRow:
    story = explanation([record])
    changes = []
    for change in record.changes[:_CHANGES_SHOWN]:
        before, after = contrast(outline(change.before), outline(change.after))
        changes.append((printable(change.key), printable(before), printable(after)))
    return BranchRow(
        id=printable(story.id),
        name=printable(story.name if record.tag is None else f"{story.name} ({record.tag})"),
        status=story.status,
        revision=story.revision,
        time=round(record.time, 5),
        attempts=list(map(_attempt, story.attempts, record.attempts)),
        written=len(record.changes),
        changes=changes,
        phantoms=", ".join(sorted(story.phantoms)),
        wasted=printable(cost_text(record.wasted)),
        error=printable(clipped(story.error or "", _ERROR_CHARACTERS)),
    )


def _attempt(attempt: AttemptReport, record: AttemptRecord) -> AttemptRow:
    return AttemptRow(
        status=attempt.status,
        base=attempt.revision,
        started=round(record.started, 5),
        ended=round(record.ended, 5),
        causes=list(map(_cause, attempt.causes)),
        steps=list(Counter(printable(step_text(step)) for step in attempt.steps).items()),
        identical=attempt.identical,
        trace=attempt.trace_id,
    )


def _cause(cause: Cause) -> CauseRow:
    key, rival = (text and printable(text) for text in (cause.key, cause.branch))
    return CauseRow(printable(what_changed(cause)), key, rival, cause.revision)
