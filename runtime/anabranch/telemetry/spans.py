"""What Anabranch's spans say. They hold names, keys and counts, and never a value or a message."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Final

from anabranch.model.records import (
    MERGED,
    AttemptRecord,
    Cost,
    EffectRecord,
    Totals,
    Verdict,
    phantom_names,
)
from anabranch.telemetry.context import FLAGS, SAMPLED

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from anabranch.telemetry.metrics import Metrics
    from anabranch.telemetry.open_span import Attributes, OpenSpan
    from anabranch.telemetry.recorder import Recorder

# The SDK's own limit. A stale scan can have any number of rivals.
LINKS_MAX: Final = 128


class BranchSpan:
    """A branch from its submission to its verdict."""

    def __init__(self, span: OpenSpan) -> None:
        self._span = span
        self.context = span.context

    def end(self, verdict: Verdict) -> None:
        self._span.attributes |= _outcome(verdict.status, verdict.phantoms, verdict.revision)
        self._span.attributes["anabranch.attempts"] = verdict.attempts
        if verdict.status not in MERGED and verdict.status != "cancelled":
            self._span.fail(verdict.failure.type if verdict.failure else verdict.status)
        self._span.finish()


class Telemetry:
    """Any thread may call it, and only `close` waits for the collector."""

    def __init__(self, recorder: Recorder, metrics: Metrics | None) -> None:
        self._recorder = recorder
        self._metrics = metrics

    def branch(self, id: str, name: str) -> BranchSpan:
        """Starts under the caller's current span, and does not become current."""
        attributes: Attributes = {"anabranch.branch.id": id, "anabranch.branch.name": name}
        return BranchSpan(self._recorder.start("anabranch.branch", None, attributes))

    @contextmanager
    def attempt(self, parent: bytes, id: str, number: int) -> Iterator[bytes | None]:
        """Yields the context to keep in the log, or `None` if no collector will have the trace."""
        attributes: Attributes = {"anabranch.branch.id": id, "anabranch.attempt": number}
        with self._recorder.start("anabranch.attempt", parent, attributes) as span:
            yield span.context if span.context[FLAGS] & SAMPLED else None

    @contextmanager
    def step(self, name: str, seconds_ago: float = 0.0) -> Iterator[Callable[[bool, Cost], None]]:
        """Yields a function that takes whether the step was reused, and its cost."""
        start = time.time_ns() - int(seconds_ago * 1e9) if seconds_ago else None
        attributes: Attributes = {"anabranch.step.name": name}
        with self._recorder.start("anabranch.step", None, attributes, start) as span:

            def report(reused: bool, cost: Cost) -> None:
                span.attributes["anabranch.step.reused"] = reused
                for unit, amount in cost.items():
                    span.attributes[f"anabranch.cost.{unit}"] = float(amount)

            yield report

    def effect(self, parent: bytes | None, effect: EffectRecord) -> AbstractContextManager[object]:
        attributes: Attributes = {
            "anabranch.branch.id": effect.branch,
            "anabranch.effect.id": effect.id,
            "anabranch.effect.name": effect.name,
            "anabranch.effect.kind": effect.kind,
            "anabranch.effect.tries": effect.tries,
        }
        return self._recorder.start("anabranch.effect", parent, attributes)

    def merge(
        self,
        id: str,
        attempt: AttemptRecord,
        status: str,
        phantoms: int,
        revision: int | None,
        now: float,
    ) -> None:
        """Reports how an attempt was judged, once that is durable."""
        now = max(now, attempt.ended)  # The two come from different machines' clocks.
        if self._metrics:
            self._metrics.merged(status, now - attempt.ended)
        if not attempt.span:
            return
        attributes = _outcome(status, phantoms, revision)
        attributes["anabranch.branch.id"] = id
        if causes := attempt.causes:
            cause = next((cause for cause in causes if cause.key is not None), causes[0])
            attributes |= {
                "anabranch.causes": len(causes),
                "anabranch.cause.kind": cause.kind,
                "anabranch.cause.key": cause.key,
                "anabranch.cause.branch": cause.branch,
                "anabranch.cause.revision": cause.revision,
            }
        rivals = list(dict.fromkeys(cause.span for cause in causes if cause.span))[:LINKS_MAX]
        span = self._recorder.start_merge(
            attempt.span, attributes, rivals, int(attempt.ended * 1e9)
        )
        span.finish(int(now * 1e9))

    def watch(self, read: Callable[[], tuple[Totals, int]]) -> None:
        """`read` gives the totals and the queue depth. It is called on another thread."""
        if self._metrics:
            self._metrics.watch(read)

    def close(self, timeout: float) -> None:
        """Flushes for at most `timeout` seconds. What is still unsent then is dropped."""
        deadline = time.monotonic() + timeout
        self._recorder.flush()
        if self._metrics:
            self._metrics.close(timeout)
        self._recorder.close(deadline)


def _outcome(status: str, phantoms: int, revision: int | None) -> Attributes:
    return {
        "anabranch.status": status,
        "anabranch.phantoms": _names(phantoms),
        "anabranch.revision": revision,
    }


@cache
def _names(phantoms: int) -> tuple[str, ...] | None:
    return tuple(sorted(phantom_names(phantoms))) or None
