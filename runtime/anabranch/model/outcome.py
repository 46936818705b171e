"""How a branch ended, as users see it."""

from __future__ import annotations

import reprlib
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any, Generic, TypeVar

from anabranch.model import errors
from anabranch.model.failure import rebuild
from anabranch.model.records import (
    MERGED,
    CauseKind,
    Mismatch,
    Status,
    Stored,
    Verdict,
    phantom_names,
)
from anabranch.model.values import codec, large
from anabranch.model.values.describe import describe

T_co = TypeVar("T_co", covariant=True)


class Absent(Enum):
    ABSENT = "ABSENT"

    def __repr__(self) -> str:
        return "ABSENT"


ABSENT = Absent.ABSENT


@dataclass(frozen=True, slots=True)
class Cause:
    """Something that the branch depended on, and the revision and branch that changed it."""

    kind: CauseKind
    key: str | None
    seen: Any
    now: Any
    revision: int | None
    branch: str | None

    @classmethod
    def of(cls, mismatch: Mismatch, blobs: large.Blobs | None) -> Cause:
        seen, now = _shown(mismatch.seen, blobs), _shown(mismatch.now, blobs)
        return cls(mismatch.kind, mismatch.key, seen, now, mismatch.revision, mismatch.branch)

    def __str__(self) -> str:
        if self.kind == "id":
            text = f"the id {self.now!r} of one of its children had merged elsewhere"
        else:
            subject = self.kind if self.key is None else f"{self.key!r} ({self.kind})"
            text = f"{subject} was {reprlib.repr(self.seen)} and is now {reprlib.repr(self.now)}"
        if self.branch is not None:
            text += f", changed by branch {self.branch!r}"
        return text if self.revision is None else f"{text} in revision {self.revision}"


def _shown(stored: Stored, blobs: large.Blobs | None) -> Any:
    if stored is None:
        return ABSENT
    # A cause stays readable when its class is gone, or its blob out of reach.
    with suppress(errors.AnabranchError):
        if blobs is not None:
            return large.load(stored, blobs)
    return describe(stored, None)


_UNREAD: Any = object()
_REMEDIES: dict[Status, tuple[type[errors.AnabranchError], str]] = {
    "stale": (errors.StaleBranchError, "Run it again, or let it replay."),
    "conflict": (
        errors.ConflictError,
        "It set the key without reading it. Read it first, use add, append or patch, "
        "or give the key a Rule with on_conflict.",
    ),
    "rejected": (errors.InvariantError, ""),
    "cancelled": (errors.CancelledError, ""),
}


class Outcome(Generic[T_co]):
    """How a branch ended. `value` is `None` unless it merged, and `error` is `None` if it did."""

    __slots__ = ("_blobs", "_error", "_value", "_verdict")

    def __init__(self, verdict: Verdict, blobs: large.Blobs) -> None:
        self._verdict = verdict
        self._blobs = blobs
        self._value = _UNREAD
        self._error: BaseException | None = None

    @property
    def id(self) -> str:
        return self._verdict.id

    @property
    def status(self) -> Status:
        return self._verdict.status

    @property
    def merged(self) -> bool:
        return self._verdict.status in MERGED

    @property
    def value(self) -> T_co:
        if self._value is _UNREAD:
            raw = self._verdict.value
            self._value = None if raw is None else codec.decode(raw)
        return self._value  # type: ignore[no-any-return]

    @property
    def revision(self) -> int | None:
        """Its own revision, or its snapshot's if it only read. `None` if it did not merge."""
        return self._verdict.revision

    @property
    def attempts(self) -> int:
        return self._verdict.attempts

    @property
    def phantoms(self) -> frozenset[str]:
        return phantom_names(self._verdict.phantoms)

    @property
    def causes(self) -> list[Cause]:
        return [Cause.of(mismatch, self._blobs) for mismatch in self._verdict.causes]

    @property
    def error(self) -> BaseException | None:
        if self._error is None and not self.merged:
            self._error = self._make_error()
            if isinstance(self._error, errors.AnabranchError):
                self._error.outcome = self
        return self._error

    def unwrap(self) -> T_co:
        """The value if the branch merged. Otherwise raises `error`."""
        if self._verdict.status in MERGED:
            return self.value
        assert self.error is not None
        raise self.error

    def _make_error(self) -> BaseException:
        failure = self._verdict.failure
        if self.status == "failed":
            assert failure is not None
            return rebuild(failure)
        kind, remedy = _REMEDIES[self.status]
        if failure is None:
            reason = f"{'; '.join(map(str, self.causes[-3:]))}. {remedy}"
        else:
            reason = failure.message
        error = kind(f"branch {self.id!r} ended as {self.status}: {reason}")
        if isinstance(error, errors.InvariantError):
            error.reason = reason
        return error

    def __reduce__(self) -> tuple[Any, ...]:
        return Outcome, (self._verdict, _NoBlobs())

    def __repr__(self) -> str:
        last = f"value={reprlib.repr(self.value)}" if self.merged else f"error={self.error!r}"
        return (
            f"Outcome(id={self.id!r}, status={self.status!r}, revision={self.revision}, "
            f"attempts={self.attempts}, {last})"
        )


class _NoBlobs:
    """An outcome that has left its runtime shows a placeholder for a large value in a cause."""

    def get(self, digest: bytes) -> bytes:
        raise errors.AnabranchError("the log is out of reach")

    def put(self, digest: bytes, blob: bytes) -> None:
        raise errors.AnabranchError("the log is out of reach")
