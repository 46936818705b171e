"""A peer's connection to the coordinator.

A call carries a frame of messages and stays parked until there is mail to bring back, or until the
peer's next call relieves it. So a message costs one call, a lone one leaves at once, and batches
form by themselves while both callers are out. After a failed call the link starts a new connection,
and its listeners say again all that the coordinator must know.
"""

from __future__ import annotations

import math
import threading
from functools import cache
from time import monotonic, sleep
from typing import Any, Protocol, TypeVar

import msgspec

from anabranch.model import requests
from anabranch.model.errors import AnabranchError, OutcomeUnknownError, UsageError
from anabranch.model.failure import rebuild
from anabranch.model.hosting import Endpoint
from anabranch.model.messages import CodeTable, Downward, Submit, Upward
from anabranch.model.shipping.code import Code

T = TypeVar("T")

# Long enough for Ray to notice a lost node and restart the coordinator on another.
PATIENCE_SECONDS = 60.0
_RETRY_SECONDS = 0.05
# Bounds a frame, so that the coordinator starts on a flood before all of it has been sent.
_FRAME_MESSAGES_MAX = 2048


class Listener(Protocol):
    """Called with the link's lock held."""

    def connected(self) -> None:
        """A connection begins, and all that was posted before is gone."""

    def receive(self, messages: list[Downward]) -> None: ...

    def sending(self) -> None:
        """A frame is about to leave, and takes along whatever is posted now."""

    def lost(self, error: AnabranchError) -> None:
        """The coordinator is gone for good."""


class Link:
    endpoint: Endpoint  # Set it before `start` or `ask`.

    def __init__(self, name: str) -> None:
        self.lock = threading.RLock()
        self.heard = 0
        self.spacing = 0.0  # The least time between frames; a busy peer trades latency for CPU.
        self.linger = 0.0  # How long a post may be awaited before calling only to listen.
        self.error: AnabranchError | None = None
        self._name = name
        self._changed = threading.Condition(self.lock)
        self._listeners: list[Listener] = []
        self._outbox: list[Upward] = []
        self._codes = CodeTable()
        self._replies: requests.Reorderer[requests.Reply] = requests.Reorderer()
        self._connection = self._incarnation = self._sent = self._flying = 0
        self._due = self._listen_at = self._sent_at = self._retry_at = 0.0
        self._posted = False
        self._failing_since: float | None = None

    def start(self, *listeners: Listener) -> None:
        with self.lock:
            self._listeners += listeners
            self._connect()
        for _ in range(2):
            threading.Thread(target=self._keep_calling, name="anabranch-link", daemon=True).start()

    def post(self, message: Upward) -> None:
        """Hold the lock to call this, and the next two."""
        self._outbox.append(message)
        if not self._posted:
            self._posted = True
            self.flush(self._sent_at + self.spacing - monotonic())

    def post_task(self, submit: Submit, code: Code) -> None:
        if code.digest not in self._codes.codes:
            self._outbox.append(self._codes.define(code))
        self.post(submit)

    def flush(self, within: float = 0.0) -> None:
        due = monotonic() + within
        if due < self._due:
            self._due = due
            self._changed.notify()

    def ask(self, question: requests.Question, kind: type[T]) -> T:
        """Put a question outside the connection. It may reach the coordinator more than once."""
        request, deadline = requests.encode(question), None
        while True:
            if self.error is not None:
                raise type(self.error)(*self.error.args)
            try:
                return self._call(request, kind)
            except ConnectionError as error:
                deadline = deadline or monotonic() + PATIENCE_SECONDS
                if isinstance(error, ConnectionAbortedError) or monotonic() > deadline:
                    raise _unreachable(error) from None
                sleep(_RETRY_SECONDS)

    def close(self) -> None:
        with self.lock:
            self.error = UsageError("this runtime is closed. Open another with ab.open.")
            self._changed.notify_all()

    def _call(self, request: bytes, kind: type[T]) -> T:
        answer = _decoder(kind).decode(self.endpoint.call(request))  # type: ignore[arg-type]
        if answer.failure is not None:
            raise rebuild(answer.failure)
        if answer.retry:
            raise ConnectionError("it has restarted, or cannot reach its log")
        return answer.result  # type: ignore[no-any-return]

    def _keep_calling(self) -> None:
        while (frame := self._next_frame()) is not None:
            try:
                reply = self._call(requests.encode(frame), requests.Reply)
                with self.lock:
                    self._answered(frame, reply)
            except Exception as error:
                with self.lock:
                    self._failed(frame, error)

    def _next_frame(self) -> requests.Frame | None:
        with self.lock:
            while self.error is None:
                wait = self._next_call_at() - monotonic()
                if wait <= 0:
                    return self._take_frame()
                self._changed.wait(None if wait == math.inf else wait)
            return None

    def _next_call_at(self) -> float:
        if not self._flying:
            return max(min(self._due, self._listen_at), self._retry_at)
        # A second call must not overtake the one that opens the connection.
        return self._due if self._replies.expected else math.inf

    def _take_frame(self) -> requests.Frame:
        self._posted = True
        for listener in self._listeners:
            listener.sending()
        size = _FRAME_MESSAGES_MAX if self._sent else len(self._outbox)
        messages, self._outbox = self._outbox[:size], self._outbox[size:]
        self._sent_at, self._due, self._posted = monotonic(), math.inf, bool(self._outbox)
        if self._outbox:
            self.flush()
        self._flying += 1
        self._sent += 1
        heard = 0 if self._outbox else self.heard  # It vouches for all that was posted before.
        return requests.Frame(
            self._name, self._connection, self._sent - 1, heard, messages, self._incarnation
        )

    def _answered(self, frame: requests.Frame, reply: requests.Reply) -> None:
        if frame.connection != self._connection or self.error is not None:
            return
        self._flying -= 1
        self._failing_since, self._incarnation = None, reply.incarnation
        for ready in self._replies.accept(reply.number, reply):
            if ready.messages:
                for listener in self._listeners:
                    listener.receive(ready.messages)
        self._listen_at = monotonic() + self.linger
        if self._due < math.inf:
            self._changed.notify()

    def _failed(self, frame: requests.Frame, error: Exception) -> None:
        if frame.connection != self._connection or self.error is not None:
            return
        self._failing_since = self._failing_since or monotonic()
        passing = isinstance(error, ConnectionError) and not isinstance(
            error, ConnectionAbortedError
        )
        if passing and monotonic() - self._failing_since < PATIENCE_SECONDS:
            self._connection += 1
            self._retry_at = monotonic() + _RETRY_SECONDS
            self._connect()
            return
        self.error = _unreachable(error)
        self.error.__cause__ = error
        self._changed.notify_all()
        for listener in self._listeners:
            listener.lost(self.error)

    def _connect(self) -> None:
        self._outbox, self._codes, self._replies = [], CodeTable(), requests.Reorderer()
        self._sent = self._flying = 0
        self._due = 0.0
        for listener in self._listeners:
            listener.connected()


def _unreachable(error: Exception) -> AnabranchError:
    return OutcomeUnknownError(
        f"the coordinator cannot be reached: {str(error).rstrip('.')}. "
        "A branch without an outcome may have merged: "
        "look it up in the log, or submit it again under its id."
    )


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(requests.Answer[kind])
