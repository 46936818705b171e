"""A job's side of the coordinator: what it has submitted, and what it has yet to hear.

Invariant: each unfinished branch is here with all that it takes to submit it again, so the
coordinator's queue is disposable.
"""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections.abc import Callable
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any, TypeVar

from anabranch.client.handle import Handle
from anabranch.client.link import Link
from anabranch.client.reloads import Reloads
from anabranch.client.remote import RemoteBlobs, RemoteView
from anabranch.client.waiting import Latch
from anabranch.model import messages as m
from anabranch.model import requests
from anabranch.model.errors import AnabranchError, OutcomeUnknownError, UsageError, reused_id_error
from anabranch.model.hosting import Host
from anabranch.model.outcome import Outcome
from anabranch.model.records import EffectRecord, Verdict
from anabranch.model.shipping import classes
from anabranch.model.shipping.code import Code
from anabranch.model.shipping.passports import registry
from anabranch.model.task import Call

if TYPE_CHECKING:
    from anabranch.telemetry import BranchSpan, Telemetry

T_co = TypeVar("T_co", covariant=True)

# With this many branches out, a moment's delay in sending more costs nothing and saves calls.
_BUSY_BRANCHES = 96
_BUSY_SPACING_SECONDS = 0.01
_IDLE_LINGER_SECONDS = 0.5
_STRAGGLER_SECONDS = 3.0
_RECENT_IDS_MAX = 10_000
_FIRST_PAUSE, _PAUSE_EVERY, _PAUSE_SECONDS = 64, 256, 0.0001


class Submitted(Handle[T_co]):
    """A top-level branch."""

    __slots__ = (
        "_after",
        "_cancelled",
        "_code",
        "_latch",
        "_session",
        "_span",
        "_submit",
        "on_end",
    )

    def __init__(self, session: Session, id: str) -> None:
        self.id, self._session = id, session
        self._outcome = None
        self._submit: m.Submit | None = None  # None while it is in its caller's hands.
        self._code: Code | None = None
        self._after: Submitted[Any] | None = None
        self._latch: Latch | None = None
        self._span: BranchSpan | None = None
        self._cancelled: m.Cancel | None = None
        self.on_end: Callable[[], None] | None = None

    def cancel(self) -> None:
        self._session.cancel(self)

    def _poll(self) -> Latch | None:
        with self._session.lock:
            if self._outcome is not None:
                return None
            if self._session.error is not None:
                raise type(self._session.error)(*self._session.error.args)
            self._latch = self._latch or Latch()
            return self._latch


class Session:
    def __init__(
        self, job: str, settings: m.Settings, host: Host, telemetry: Telemetry | None
    ) -> None:
        self.job, self.settings, self.link = job, settings, Link(job)
        self.lock, self.blobs = self.link.lock, RemoteBlobs(self.link)
        self.unfinished: dict[str, Submitted[Any]] = {}
        self.joined, self.left, self.idle = Latch(), Latch(), Latch()
        self.undone_effects: list[EffectRecord] = []
        self.error: AnabranchError | None = None
        self._host, self._telemetry = host, telemetry
        self._numbers = itertools.count(1)
        self._pins: dict[int, int] = {}
        self._unpinned: list[int] = []
        self._recent_ids: dict[str, bytes] = {}
        self._lost_workers: list[str] = []
        self._classes_version = -1
        self._burst = 0  # Submissions since it last had nothing out.
        self._workers, self._checked_at = 0, monotonic()
        self._staffed = threading.Condition(self.lock)
        self._pools: dict[str, m.Staff] = {}
        self._leave: m.Leave | None = None
        self._reloads = Reloads()
        _forget_loaded_code()  # There may have been a reload while no runtime was open.

    def wait_for_workers(self) -> None:
        """Wait for the first worker, and a little for the rest, so that early work is spread."""
        deadline = math.inf
        with self.lock:
            while self._workers < self._host.general_workers() and monotonic() < deadline:
                self._check_host()
                self.check_open()
                if self._workers:
                    deadline = min(deadline, monotonic() + _STRAGGLER_SECONDS)
                self._staffed.wait(0.1)

    def close(self) -> None:
        self._reloads.close()
        self.link.close()
        self.lost(OutcomeUnknownError("the runtime closed before this branch's outcome came"))

    def new_id(self) -> str:
        return f"{self.job}-{next(self._numbers)}"

    def submit(
        self,
        call: Call,
        after: Handle[Any] | None = None,
        lane: str | None = None,
        held: tuple[Submitted[Any], RemoteView] | None = None,
    ) -> Submitted[Any]:
        options = call.options
        given = options.id if options is not None else None
        with self.lock:
            if self.error is not None or self._leave is not None:
                self.check_open()
            if self._reloads.suspects and held is None:
                self._follow_reloads()
            before = None if after is None else self._check_after(after, given)
            if given is not None and (same := self._check_id(given, call)) is not None:
                return same
            handle = held[0] if held else Submitted(self, given or self.new_id())
            if handle._outcome is not None:  # It was cancelled in its caller's hands.
                return handle
            submit = m.Submit(handle.id, call.code.digest, call.arguments, 0, options, lane=lane)
            handle._submit, handle._code = submit, call.code
            if held is not None:
                submit.base = held[1].revision, held[1].epoch
            handle._after = before
            if self._telemetry is not None:
                name = (options and options.name) or call.code.name
                handle._span = self._telemetry.branch(handle.id, name)
                submit.span = handle._span.context
            self.unfinished[handle.id] = handle
            self._post(handle)
        return handle

    def make_way(self) -> None:
        """Call it after a submission, without the lock. A loop of them would starve the link."""
        self._burst = self._burst + 1 if len(self.unfinished) > 1 else 1
        if self._burst % _PAUSE_EVERY == _FIRST_PAUSE:
            sleep(_PAUSE_SECONDS)

    def hold(self) -> Submitted[Any]:
        with self.lock:
            self.check_open()
            self._follow_reloads()
            handle: Submitted[Any] = Submitted(self, self.new_id())
            self.unfinished[handle.id] = handle
            self._post(handle)
        return handle

    def cancel(self, handle: Submitted[Any], *, leaving: bool = False) -> None:
        with self.lock:
            if handle._outcome is None and not handle._cancelled:
                handle._cancelled = m.Cancel(handle.id, leaving)
                self.link.post(handle._cancelled)

    def cancel_all(self, *, held_only: bool) -> None:
        with self.lock:
            for handle in list(self.unfinished.values()):
                if not held_only or handle._submit is None:
                    self.cancel(handle, leaving=True)

    def all_ended(self) -> Latch:
        with self.lock:
            self.idle = Latch()
            if not self.unfinished or self.error is not None:
                self.idle.set()
            return self.idle

    def leave(self, *, at_once: bool) -> Latch:
        with self.lock:
            self._leave = m.Leave(at_once)
            self.link.post(self._leave)
        return self.left

    def pinned_view(self, revision: int | None) -> RemoteView:
        """A view that compaction respects for as long as it is referred to."""
        token = next(self._numbers)
        view = RemoteView(
            self.link, *self.link.ask(requests.Pin(self.job, token, revision), tuple[int, int])
        )
        self._pins[token] = view.revision
        weakref.finalize(view, self._unpin, token).atexit = False
        return view

    def worker_lost(self, name: str) -> None:
        with self.lock:
            self._lost_workers.append(name)
            self.link.post(m.WorkerLost(name))

    def check_open(self) -> None:
        if self._leave is not None:
            raise UsageError("this runtime is closed. Open another with ab.open.")
        if self.error is not None:
            raise type(self.error)(*self.error.args)

    def _follow_reloads(self) -> None:
        if modules := self._reloads.changed():
            busy = not all(handle._cancelled for handle in self.unfinished.values())
            if reason := self._host.renew(busy=busy):
                raise UsageError(f"the code of {', '.join(modules)} has changed, but {reason}")
            _forget_loaded_code()
            self._reloads.settle()

    def _unpin(self, token: int) -> None:
        # The collector may call this on any thread, whatever locks it holds, so take none.
        del self._pins[token]
        self._unpinned.append(token)

    def _check_after(self, after: Handle[Any], given: str | None) -> Submitted[Any]:
        if not isinstance(after, Submitted) or after._session is not self:
            raise UsageError(f"after takes a handle from the same parent, not {after!r:.80}")
        before = after if given in self.unfinished else None
        while before is not None and before._outcome is None:
            if before.id == given:
                raise UsageError(f"a cycle of after: {given!r} would wait for itself")
            before = before._after
        return after

    def _check_id(self, given: str, call: Call) -> Submitted[Any] | None:
        """Refuse at once what the coordinator is known to refuse, and join what is running."""
        assert call.options is not None
        same = self.unfinished.get(given)
        running = same and same._submit and same._submit.options
        known = running.arguments if running else self._recent_ids.get(given)
        if known not in (None, call.options.arguments):
            raise reused_id_error(given)
        return same

    def _post(self, handle: Submitted[Any]) -> None:
        submit, after = handle._submit, handle._after
        if submit is None or handle._code is None:
            self.link.post(m.Hold(handle.id))
            return
        if after is not None:
            ended = after._outcome
            submit.follows = after.id if ended is None or not ended.merged else None
            submit.doomed = ended is not None and not ended.merged
        if classes.version() != self._classes_version:
            self.share_classes()
        self.link.post_task(submit, handle._code)

    def share_classes(self) -> None:
        if classes.version() != self._classes_version:
            shipment = classes.shipment()
            self._classes_version = classes.version()
            self.link.post(m.Classes(shipment))

    def connected(self) -> None:
        heard = self.link.heard if self.joined.is_set else None
        pins = self._pins.copy()
        unfinished = list(self.unfinished)
        self.link.post(m.Join(self.job, self.settings, heard, unfinished, pins, self._workers))
        self._classes_version = -1
        self.share_classes()
        for name in self._lost_workers[-100:]:
            self.link.post(m.WorkerLost(name))
        for handle in self.unfinished.values():
            self._post(handle)
            if handle._cancelled:
                self.link.post(handle._cancelled)
        if self._leave is not None:
            self.link.post(self._leave)

    def receive(self, messages: list[m.Downward]) -> None:
        for message in messages:
            match message:
                case m.Ended(batch, verdicts):
                    self.link.heard = batch
                    self._end(verdicts)
                    self.joined.set()
                case m.Staff(pool):
                    self._pools[pool] = message
                    self._staff(message)
                case m.Staffed(workers):
                    self._workers = workers
                    self._staffed.notify_all()
                case m.Dismiss(worker):
                    self._host.dismiss(worker)
                case m.Left(unfinished):
                    self.undone_effects = unfinished
                    self.link.close()
                    self.left.set()
        self._set_pace()

    def _staff(self, wish: m.Staff) -> None:
        if reason := self._host.staff(wish.pool, wish.resources, wish.count):
            self.link.post(m.Unplaceable(wish.pool, reason))

    def _check_host(self) -> None:
        """Nodes come and go, so what could be placed a moment ago may not be now."""
        self._checked_at = monotonic()
        if reason := self._host.lost_for_good():
            self.lost(AnabranchError(reason))
        for wish in self._pools.values():
            if wish.count:
                self._staff(wish)

    def sending(self) -> None:
        if monotonic() - self._checked_at > 1:
            self._check_host()
        while self._unpinned:
            self.link.post(m.Unpin(self._unpinned.pop()))
        self._set_pace()

    def _set_pace(self) -> None:
        out = len(self.unfinished)
        busy = out > _BUSY_BRANCHES + 2 * self.settings.concurrency
        self.link.spacing = _BUSY_SPACING_SECONDS if busy else 0.0
        expects_mail = out or self._leave or self._workers < self._host.general_workers()
        self.link.linger = self.link.spacing if expects_mail else _IDLE_LINGER_SECONDS

    def _end(self, verdicts: list[Verdict]) -> None:
        for verdict in verdicts:
            handle = self.unfinished.pop(verdict.id, None)
            if handle is None:
                continue
            handle._outcome = Outcome(verdict, self.blobs)
            options = handle._submit and handle._submit.options
            if options and options.id is not None and handle._outcome.merged:
                if len(self._recent_ids) >= _RECENT_IDS_MAX:
                    self._recent_ids.clear()
                self._recent_ids[verdict.id] = options.arguments
            handle._submit = handle._code = handle._after = None
            if handle._span is not None:
                handle._span.end(verdict)
            self._wake(handle)
        if not self.unfinished:
            self.idle.set()

    def _wake(self, handle: Submitted[Any]) -> None:
        if handle._latch is not None:
            handle._latch.set()
        if handle.on_end is not None:
            handle.on_end()

    def lost(self, error: AnabranchError) -> None:
        with self.lock:
            self.error = self.error or error
            for handle in self.unfinished.values():
                self._wake(handle)
            for latch in self.joined, self.idle, self.left:
                latch.set()


def _forget_loaded_code() -> None:
    """Have this process look up anew the functions that it was sent by name."""
    with registry.lock:
        registry.changes += 1
