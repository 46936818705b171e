"""Hosts the machine: the clock, the lock and the log. Ray and the inline host both serve this.

Group commit falls out of the lock: frames queue while a batch is being written, and the next thread
to get the lock feeds them all to the machine and commits once.
"""

from __future__ import annotations

import copy
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from anabranch import telemetry
from anabranch.coordinator.machine import Machine
from anabranch.coordinator.questions import Questions
from anabranch.coordinator.switchboard import Connection, Switchboard
from anabranch.log import Log, LogUnreachable, is_url, open_log
from anabranch.model import requests
from anabranch.model.errors import AnabranchError, LogError, OutcomeUnknownError
from anabranch.model.failure import capture
from anabranch.model.records import Batch, Failure, Totals

_POLL_SECONDS = 1.0
_TICK_SECONDS = 0.02
_REOPEN_SECONDS = 0.25
_CONFIRM_SECONDS = 0.25
_GIVE_WAY_SECONDS = 0.005
_WRITING = (requests.Create, requests.SetRules, requests.RetryEffects, requests.Compact)


@dataclass(frozen=True)
class ServiceSettings:
    """The same for each incarnation of one coordinator."""

    log: str = field(repr=False)  # It may hold a password, as `tracing` may.
    owner: str
    temporary: bool
    shared: bool
    tracing: Mapping[str, str] = field(repr=False)


class _Caller:
    connection: Connection | None = None
    error: Exception | None = None

    def __init__(self, frame: requests.Frame) -> None:
        self.frame = frame


class CoordinatorService:
    def __init__(self, settings: ServiceSettings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._revised = threading.Condition(self._lock)
        self._callers: deque[_Caller] = deque()
        self._log: Log | None = None
        self._take_log: Callable[[], Log] = partial(_first_take, settings)
        self._board: Switchboard | None = None
        self._failure: Failure | None = None  # Why it stopped. Only a new job restarts it.
        self._unreachable: Failure | None = None
        self._has_served = False
        self._confirmed_at = 0.0
        self._totals = Totals()  # They outlive the machine, for the last export of metrics.
        self._closed = threading.Event()
        self._telemetry = telemetry.start("coordinator", settings.tracing)
        if self._telemetry is not None:
            self._telemetry.watch(self._measures)
        with self._lock:
            self._open()
        threading.Thread(target=self._tick, name="anabranch-ticker", daemon=True).start()

    def call(self, request: bytes) -> bytes:
        message = requests.decode(request)
        try:
            if isinstance(message, requests.Frame):
                return self._exchange(_Caller(message))
            with self._lock:
                return requests.encode(requests.Answer(self._answer(message)))
        except ConnectionError:
            failure = self._failure
            return requests.encode(requests.Answer(failure=failure, retry=failure is None))
        except AnabranchError as error:
            return requests.encode(requests.Answer(failure=capture(error.with_traceback(None))))

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._stop(OutcomeUnknownError("the coordinator was shut down"))
        if self._settings.temporary and self._settings.shared:
            shutil.rmtree(Path(self._settings.log).parent, ignore_errors=True)
        if self._telemetry is not None:
            self._telemetry.close(0.6)

    def _exchange(self, caller: _Caller) -> bytes:
        self._callers.append(caller)
        with self._lock:
            if self._callers:
                self._advance()
            if caller.error is not None:
                raise caller.error
            connection, frame = caller.connection, caller.frame
            if connection is None or self._board is None:
                raise ConnectionError
            if connection.keeps_waiting(frame):
                woken = threading.Condition(self._lock)
                connection.wake = woken.notify
                woken.wait_for(lambda: not connection.keeps_waiting(frame), _POLL_SECONDS)
            if connection.closed:
                raise ConnectionError
            reply = connection.reply()
        return requests.encode(requests.Answer(reply))

    def _advance(self, *, tick: bool = False) -> None:
        """Feed the machine all that waits, and commit."""
        callers = [self._callers.popleft() for _ in range(len(self._callers))]
        board, log, now = self._board, self._log, time.time()
        if board is None or log is None:
            return
        try:
            # A driver's frame needs the log to be current, so it goes before any merges.
            for caller in sorted(callers, key=lambda it: it.frame.peer not in board.machine.jobs):
                try:
                    caller.connection = board.accept(caller.frame, now)
                except OutcomeUnknownError as error:
                    caller.error = error
            if tick:
                self._keep_hold(log)
                board.machine.tick(now)
            board.flush(now)
            if log.wants_checkpoint:
                log.checkpoint(board.machine.ledger.state.cells_from)
        except Exception as error:
            self._stop(error)

    def _keep_hold(self, log: Log) -> None:
        """A database that restarts frees the log's lock, and only a query would tell of that."""
        now = time.monotonic()
        if now - self._confirmed_at > _CONFIRM_SECONDS and is_url(self._settings.log):
            self._confirmed_at = now
            log.confirm()

    def _commit(self, batch: Batch) -> None:
        assert self._log is not None and self._board is not None
        self._log.commit(batch)
        self._revised.notify_all()
        if self._telemetry is not None and (judged := self._board.machine.branches.judged):
            now = time.time()
            for id, attempt, end in judged:
                verdict = (end.status, end.phantoms, end.revision) if end else ("stale", 0, None)
                self._telemetry.merge(id, attempt, *verdict, now)
            judged.clear()

    def _answer(self, question: requests.Question) -> object:
        if isinstance(question, requests.IsUnused):
            return self._failure is not None or not self._has_served
        if isinstance(question, requests.Greet) and self._failure and self._has_served:
            self._restart()
        if self._log is None:
            if isinstance(question, requests.Greet) and self._unreachable and not self._failure:
                raise LogError(self._unreachable.message)
            raise ConnectionError
        try:
            return self._answer_from(self._log, question)
        except LogError as error:
            if not isinstance(error, LogUnreachable) and not isinstance(question, _WRITING):
                raise
            self._stop(error)
            raise ConnectionError from None

    def _answer_from(self, log: Log, question: requests.Question) -> object:
        machine = self._board.machine if self._board else None
        if isinstance(question, requests.Greet):
            location = None if self._settings.temporary else log.location
            if machine is None:
                return requests.Greeting(location, None, 0)
            rules, head = machine.ledger.rules, machine.ledger.head
            return requests.Greeting(location, rules, head.revision, bool(head.jobs))
        if isinstance(question, requests.Create):
            if machine is None:
                log.create(question.values, question.blobs, question.rules)
                question.values.clear()  # Or the state would be in memory twice.
                self._start(log, resumed=False)
            return machine is None
        if machine is None:
            raise ConnectionError
        head = machine.ledger.head
        if isinstance(question, requests.Revisions) and question.wait:
            self._give_way(_POLL_SECONDS / 4, until=lambda: head.revision != question.after)
        dropped = head.dropped
        result = Questions(machine, log).answer(question)
        if machine.ledger.dirty and self._board is not None:
            self._board.flush(time.time())
        if head.dropped != dropped:
            log.sweep(machine.ledger.state.cells_from, partial(self._give_way, _GIVE_WAY_SECONDS))
        return result

    def _give_way(self, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        """Let other calls have the lock."""
        log = self._log
        self._revised.wait_for(until, seconds)
        if self._log is not log:
            raise ConnectionError

    def _open(self) -> None:
        try:
            self._log = self._take_log()
            self._take_log = self._log.reopen  # Which never takes it back from a successor.
            if self._log.head() is not None:
                self._start(self._log, self._log.resumed)
        except Exception as error:
            self._stop(error)

    def _restart(self) -> None:
        """A named coordinator may outlive the cause of its failure, such as a full disk."""
        if not self._closed.is_set():
            self._failure = None
            self._open()

    def _start(self, log: Log, resumed: bool) -> None:
        machine = Machine(log, time.time(), resumed=resumed, shared=self._settings.shared)
        if self._telemetry is not None:
            machine.branches.judged, self._totals = [], machine.ledger.head.totals
        self._board, self._has_served = Switchboard(machine, self._commit), True

    def _stop(self, error: Exception) -> None:
        """Drop a state that may be ahead of the log. Only a lost database is tried again."""
        board, log, self._board, self._log = self._board, self._log, None, None
        if board is not None:
            board.close()
        if log is not None:
            with suppress(LogError):
                log.close()
        failure = capture(
            error.with_traceback(None) if isinstance(error, AnabranchError) else error
        )
        if isinstance(error, LogUnreachable):
            self._unreachable = failure
        else:
            self._failure = self._failure or failure

    def _tick(self) -> None:
        while not self._closed.wait(_TICK_SECONDS if self._log else _REOPEN_SECONDS):
            with self._lock:
                if self._log is None and self._failure is None:
                    self._open()
                self._advance(tick=True)

    def _measures(self) -> tuple[Totals, int]:
        with self._lock:
            depth = self._board.machine.queue_depth() if self._board else 0
            return copy.deepcopy(self._totals), depth


def _first_take(settings: ServiceSettings) -> Log:
    if settings.temporary and settings.shared:  # Otherwise the folder is the driver's.
        Path(settings.log).parent.mkdir(mode=0o700, exist_ok=True)
    return open_log(settings.log, settings.owner, durable=not settings.temporary)
