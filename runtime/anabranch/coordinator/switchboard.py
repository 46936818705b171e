"""Turns calls, which Ray may lose, repeat and reorder, into ordered connections to the machine.

Like the machine it has no thread and no clock. It is where a batch is committed before its mail.
"""

from __future__ import annotations

from collections.abc import Callable

from anabranch.coordinator.machine import Machine
from anabranch.model.errors import OutcomeUnknownError
from anabranch.model.messages import Downward, Enlist, Hold, Join, Submit
from anabranch.model.records import Batch
from anabranch.model.requests import Frame, Reorderer, Reply

# How long a peer that is gone has to collect its last mail.
_LAST_MAIL_SECONDS = 10.0


class Connection:
    def __init__(self, number: int, incarnation: int) -> None:
        self.number, self._incarnation = number, incarnation
        self.frames: Reorderer[Frame] = Reorderer()
        self.mail: list[Downward] = []
        self.closed = False
        self.called_at = 0.0
        self.wake: Callable[[], None] = lambda: None
        self._replies = 0
        self._early: set[int] = set()

    def is_repeat(self, frame: Frame) -> bool:
        """Call it once for each arrival."""
        expected = self.frames.expected
        seen = frame.number < expected or frame.number in self._early
        self._early = {number for number in (*self._early, frame.number) if number >= expected}
        return seen

    def keeps_waiting(self, frame: Frame) -> bool:
        """A call waits for mail, until the peer's next call takes its place."""
        newest = 0 < frame.number >= self.frames.expected - 1
        return newest and not (self.mail or self.closed)

    def reply(self) -> Reply:
        reply, self.mail = Reply(self._replies, self.mail, self._incarnation), []
        self._replies += 1
        return reply


class Switchboard:
    def __init__(self, machine: Machine, commit: Callable[[Batch], None]) -> None:
        self.machine = machine
        self._commit = commit
        self._incarnation = machine.ledger.head.epoch  # Each opening of the log takes a new one.
        self._connections: dict[str, Connection] = {}
        self._newest: dict[str, int] = {}  # Outlives a connection, so that it is never reopened.
        # A returning job's first frame may be an old one that lacks branches, whose steps would be
        # taken for unused. So its workers wait for a second frame.
        self._unconfirmed = set(machine.ledger.head.jobs)

    def accept(self, frame: Frame, now: float) -> Connection | None:
        """Feed the machine. None means that the peer must start a new connection."""
        if frame.number and frame.incarnation != self._incarnation:
            return None  # Its first frame may have come here too, but another answered it.
        if frame.number == 0 and frame.connection > self._newest.get(frame.peer, -1):
            self._open(frame, now)
        connection = self._connections.get(frame.peer)
        if connection is None or connection.number != frame.connection:
            return None
        if connection.is_repeat(frame):
            # Only one of the two answers is read, and a reply that is missed holds up the rest.
            self._close(frame.peer)
            return None
        connection.called_at = now
        if frame.number:
            self._unconfirmed.discard(frame.peer)
        for ready in connection.frames.accept(frame.number, frame):
            if ready.number and ready.peer not in self.machine.peers:
                return None
            if ready.peer in self.machine.jobs and self.machine.ledger.dirty:
                self.flush(now)
            if not connection.closed:
                self.machine.receive(ready.peer, ready.heard, ready.messages, now)
        connection.wake()
        return connection

    def _open(self, frame: Frame, now: float) -> None:
        greeting, attendance = frame.messages[0], self.machine.attendance
        if isinstance(greeting, Join):
            # The frame also takes what was posted after its greeting. If it comes late, those may
            # have merged through a later connection.
            greeting.unfinished = [it.id for it in frame.messages if isinstance(it, Submit | Hold)]
        if isinstance(greeting, Join) and not attendance.can_resume(greeting):
            raise OutcomeUnknownError(
                "this job was out of touch for so long that the log was compacted past its "
                "unfinished branches. They may have merged: give branches an id to rerun safely."
            )
        if isinstance(greeting, Enlist) and greeting.job in self._unconfirmed:
            return
        self.flush(now)
        if attendance.admits(frame.peer, greeting):
            self._close(frame.peer)
            self._connections[frame.peer] = Connection(frame.connection, self._incarnation)
            self._newest[frame.peer] = frame.connection

    def flush(self, now: float) -> None:
        batch, mail = self.machine.flush(now)
        if batch is not None:
            self._commit(batch)
        for peer, messages in mail.items():
            if connection := self._connections.get(peer):
                connection.mail += messages
                connection.wake()
        if len(self._connections) > len(self.machine.peers):
            for peer, connection in list(self._connections.items()):
                opened = connection.frames.expected > 0
                expected = connection.mail and now - connection.called_at < _LAST_MAIL_SECONDS
                if opened and peer not in self.machine.peers and not expected:
                    self._close(peer)

    def close(self) -> None:
        for peer in list(self._connections):
            self._close(peer)

    def _close(self, peer: str) -> None:
        if connection := self._connections.pop(peer, None):
            connection.closed = True
            connection.wake()
