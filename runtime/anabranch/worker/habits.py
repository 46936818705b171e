"""What a worker learns of each function from running it. None of it is needed for safety.

A key's *family* is its place among the function's reads, however keys are spelled. Scans are
counted apart, from -1 down. Branches queue on a family only while its staleness wastes paid work.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from anabranch.branch.attempt import Attempt
from anabranch.model.messages import Pace
from anabranch.model.proposal import Keys
from anabranch.model.records import Mismatch
from anabranch.worker.pool import QUICK_SECONDS

# Work outside steps counts as paid if it takes longer than a hiccup of the scheduler.
PAID_SECONDS = 0.008

_QUICK_VOTES_NEEDED, _QUICK_VOTES_MAX = 8, 64
_CONTENDED_FOR_RUNS = 1024
_HEAVY_CORES = 0.7
_HEAVY_SECONDS = 0.004  # Well above what the runtime itself adds to a branch with a few steps.
_CPU_SAMPLES = 16
_BLAME_MIN, _BLAME_MAX = -4, 2
# While branches queue no waste shows, so now and then one goes ahead to see if it would be wasted.
_PROBE_EVERY_WAITS = 40


def families(attempt: Attempt) -> dict[int, str]:
    """The key or prefix that the attempt met in each family."""
    found = dict(enumerate(list(attempt.reads)))
    return found | {-place: prefix for place, prefix in enumerate(_scanned(attempt), 1)}


def next_family(attempts: list[Attempt], scans: bool) -> int:
    """That of the read about to be made. A child's reads will follow its parent's."""
    if scans:
        return -1 - sum(len(_scanned(attempt)) for attempt in attempts)
    return sum(len(attempt.reads) for attempt in attempts)


def is_scan(family: int) -> bool:
    return family < 0


def written_families(found: dict[int, str], written: Collection[str]) -> set[int]:
    return {
        family
        for family, key in found.items()
        if key in written or (is_scan(family) and any(it.startswith(key) for it in written))
    }


def _scanned(attempt: Attempt) -> list[str]:
    checks = () if attempt.plain else list(attempt.checks.values())
    return [check.prefix for check in checks if isinstance(check, Keys)]


@dataclass(slots=True)
class Suspicion:
    """A stale attempt, until its replay shows whether its work was wasted."""

    families: dict[int, str]  # Those that were stale, each with its key.
    written: set[int]
    steps: set[bytes]
    calls: int
    bare_seconds: float

    @classmethod
    def of(cls, attempt: Attempt, causes: list[Mismatch], bare_seconds: float) -> Suspicion:
        changed = {cause.key for cause in causes if cause.kind == "value"}
        came_or_went = [cause.key or "" for cause in causes if cause.kind == "scan"]
        stale = {
            family: key
            for family, key in families(attempt).items()
            if (
                any(it.startswith(key) for it in came_or_went)
                if is_scan(family)
                else key in changed
            )
        }
        written = written_families(stale, attempt.changes)
        return cls(stale, written, set(attempt.steps), len(attempt.uses), bare_seconds)


class Habit:
    def __init__(self, kind: str, concurrency: int) -> None:
        self.kind = kind
        self.pace = self.reported = Pace.UNKNOWN
        self.seconds = 0.0
        self.contended = 0  # Runs to go until it is forgotten.
        self.guesses = False  # Whether a first attempt starts on this worker's unmerged writes.
        self.queued: frozenset[int] = frozenset()
        self.ever_queued: frozenset[int] = frozenset()
        self._concurrency = concurrency
        self._cpu_samples: deque[float] = deque(maxlen=_CPU_SAMPLES)
        self._is_heavy = False
        self._quick_votes = self._waits = 0
        self._blame: dict[int, int] = {}
        self._written: set[int] = set()

    def ran(self, seconds: float, cpu_seconds: float) -> None:
        """Take the measure of a first attempt."""
        if self.contended:
            self.contended -= 1
        else:
            self.guesses = False
        if seconds < QUICK_SECONDS:
            if self._quick_votes == _QUICK_VOTES_MAX:
                return
            self._quick_votes += 1
        else:
            self._quick_votes = max(self._quick_votes - 1 - min(int(seconds * 1000), 15), 0)
            weight = 0.2 if self.seconds else 1.0
            self.seconds += weight * (seconds - self.seconds)
            self._weigh(cpu_seconds)
        self._set_pace()

    def _weigh(self, cpu_seconds: float) -> None:
        samples = self._cpu_samples
        samples.append(cpu_seconds)
        # The costliest run is left out, as it may have paid for imports or for a collection.
        usual = (sum(samples) - max(samples)) / max(len(samples) - 1, 1)
        cores = self._concurrency * usual / self.seconds
        self._is_heavy = cores > _HEAVY_CORES and usual > min(_HEAVY_SECONDS, self.seconds / 4)

    def turned_slow(self) -> None:
        self._quick_votes, self.pace = 0, Pace.UNKNOWN

    def is_brief(self, seconds: float) -> bool:
        return self.pace is Pace.QUICK or 0 < self.seconds < seconds

    def met_contention(self) -> None:
        # Starting on a guess costs a little, so a quick function's odd replay is let be.
        self.guesses = self.pace is not Pace.QUICK or self.contended > _CONTENDED_FOR_RUNS - 4
        self.contended = _CONTENDED_FOR_RUNS
        self._set_pace()

    def _set_pace(self) -> None:
        if self._quick_votes >= _QUICK_VOTES_NEEDED:
            self.pace = Pace.QUICK
        elif self._is_heavy:
            self.pace = Pace.HEAVY
        elif self.contended:
            self.pace = Pace.CONTENDED
        elif self.seconds:
            self.pace = Pace.WAITING

    def wasted(self, suspicion: Suspicion) -> None:
        """Blame the likeliest family. A key that is only read cannot be cured by a queue."""
        self._written |= suspicion.written
        ranks = {
            place: (self._blame.get(place, 0), place not in self._written)
            for place in suspicion.families
        }
        for place, rank in ranks.items():
            if rank == max(ranks.values()):
                self._reblame(place, +1)

    def acquit(self, innocent: Iterable[int]) -> None:
        for place in innocent:
            self._reblame(place, -1)

    def probes(self) -> bool:
        self.contended = _CONTENDED_FOR_RUNS
        self._waits += 1
        return not self._waits % _PROBE_EVERY_WAITS

    def _reblame(self, place: int, change: int) -> None:
        blame = self._blame[place] = min(
            max(self._blame.get(place, 0) + change, _BLAME_MIN), _BLAME_MAX
        )
        queued = blame > 0 and place in self._written
        if queued != (place in self.queued):
            self.queued ^= {place}
            self.ever_queued |= {place}
