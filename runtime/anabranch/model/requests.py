"""The two things that a call to the coordinator can carry: a frame of messages, or a question.

Frames and replies are numbered within a connection, because Ray reorders and repeats calls. A call
that fails ends its connection, and the peer starts a new one by saying again all that matters.
"""

from __future__ import annotations

from typing import Generic, TypeAlias, TypeVar

import msgspec

from anabranch.model.messages import Downward, Upward
from anabranch.model.records import Failure, Mismatch, Packed, RuleBook

T = TypeVar("T")


class Request(Packed, tag=True):
    pass


class Frame(Request, tag="f"):
    peer: str
    connection: int
    number: int
    heard: int  # From a driver: it has every verdict up to this batch.
    messages: list[Upward]
    incarnation: int = 0  # Of the coordinator that answered the connection's first frame.


class Reply(Packed):
    number: int
    messages: list[Downward]
    incarnation: int = 0


class Greet(Request):
    """Answered with a `Greeting`."""


class Greeting(Packed):
    location: str | None  # None for a temporary log.
    rules: RuleBook | None  # None while the log is new.
    revision: int
    others: bool = False  # Whether another job is attached.


class IsUnused(Request):
    """Answered with whether the coordinator has stopped, or never had a state."""


class Create(Request):
    """Answered with whether the log was still new."""

    values: dict[str, bytes]
    blobs: dict[bytes, bytes]
    rules: RuleBook


class SetRules(Request):
    rules: RuleBook
    checked_at: int | None  # The revision that was found to keep them.


class Now(Request):
    """Answered with the revision and the epoch."""


class Pin(Request):
    """Keeps a revision readable until `Unpin`. Answered like `Now`."""

    job: str
    token: int
    revision: int | None


class Read(Request):
    """Answered with the value and the stamp."""

    revision: int
    key: str


class Scan(Request):
    revision: int
    prefix: str


class Count(Request):
    revision: int


class Fetch(Request):
    """Answered with this blob and those that it continues."""

    digest: bytes
    most: int


class Revisions(Request):
    """Answered with a page of records, the revision that the page reaches, and the newest."""

    after: int | None  # None: from the start of what history keeps.
    until: int | None = None
    key: str | None = None
    prefix: str = ""
    wait: bool = False


class Explain(Request):
    branch: str


class GetClaim(Request):
    id: str


class NameRivals(Request):
    causes: list[Mismatch]


class GetTotals(Request):
    pass


class GetEffects(Request):
    pass


class RetryEffects(Request):
    job: str


class Compact(Request):
    keep: int | None


Question: TypeAlias = (
    Greet | IsUnused | Create | SetRules | Now | Pin | Read | Scan | Count | Fetch | Revisions
    | Explain | GetClaim | NameRivals | GetTotals | GetEffects | RetryEffects | Compact
)  # fmt: skip


class Answer(Packed, Generic[T]):
    result: T | None = None
    failure: Failure | None = None
    retry: bool = False  # The connection is unknown, or the log is out of reach for now.


class Reorderer(Generic[T]):
    """Hands on numbered items in order, once each."""

    def __init__(self) -> None:
        self.expected = 0
        self._early: dict[int, T] = {}

    def accept(self, number: int, item: T) -> list[T]:
        if number >= self.expected:
            self._early[number] = item
        ready = []
        while self.expected in self._early:
            ready.append(self._early.pop(self.expected))
            self.expected += 1
        return ready


encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Frame | Question).decode
