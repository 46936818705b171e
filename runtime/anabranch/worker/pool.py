"""Runs work within this worker's slots: async work on the shared loop, plain work on threads.

One thread runs quick functions back to back, which is far cheaper than handing each to a thread of
its own. A second, the *seeker*, watches, and joins in as soon as the first one blocks.
Likewise one asyncio task, a *lane*, runs async functions until one of them waits.
"""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING
from weakref import ref

from anabranch.client.loop import call_on, shared_loop
from anabranch.client.waiting import AWAITING, BLOCKING, Latch, drive
from anabranch.model.messages import Pace

if TYPE_CHECKING:
    from anabranch.worker.run import Run

QUICK_SECONDS = 0.0004
_SEEKER_NAP_SECONDS = 0.002
_LANE_SECONDS = 0.005
_STALLS_MAX = 3  # When so many threads in a row had to join in, the function is quick no longer.
_IDLE_THREAD_SECONDS = 30.0


class Pool:
    """Hold the lock to call anything here. A run's `go` must end by calling `finish`."""

    def __init__(self, lock: threading.RLock, on_stall: Callable[[Run], None]) -> None:
        self._on_stall = on_stall
        self.limit = self.running = 0
        self.ready: deque[Run] = deque()
        self.on_loop: set[Run] = set()
        self._lock = lock
        self._returning: deque[tuple[Run, Latch]] = deque()
        self._idle: list[threading.Condition] = []
        self._lane_coming: asyncio.AbstractEventLoop | None = None
        self._lane_user: Run | None = None
        self._last_child: ref[Run] | None = None  # Weak, or it would keep its snapshot alive.
        self._seeking = self._closed = self._last_was_quick = False
        self._quick_in_a_row = self._last_taker = self._stalls = 0
        self._last_taken_at = 0.0

    @property
    def queued(self) -> int:
        return len(self.ready) + len(self._returning)

    def submit(self, run: Run, *, first: bool) -> None:
        """Call `pump` next."""
        if first:
            self.ready.appendleft(run)
        else:
            self.ready.append(run)

    def submit_child(self, run: Run) -> None:
        """Depth first, which bounds the parents that wait, and siblings in their order."""
        elder = self._last_child() if self._last_child else None
        self._last_child, place = ref(run), 0
        if elder is not None and elder.id.rpartition("/")[0] == run.id.rpartition("/")[0]:
            with suppress(ValueError):
                place = self.ready.index(elder) + 1
        self.ready.insert(place, run)

    def run_aside(self, run: Run) -> None:
        """Without a slot, as the merge of a held branch must not wait for running branches."""
        arguments = drive, run.go(BLOCKING)
        threading.Thread(target=Context().run, args=arguments, daemon=True).start()

    def weed(self) -> None:
        waiting = [run for run in self.ready if not run.aborted]
        self.ready.clear()
        self.ready += waiting

    def release(self, run: Run) -> None:
        if run.holds_slot:
            run.holds_slot = False
            self.running -= 1

    def finish(self, run: Run) -> None:
        self.release(run)
        if run.is_async:
            self.on_loop.discard(run)
            run.task = None

    def reenter(self, run: Run, resumed: Latch) -> None:
        """Queue for a slot again after a wait, ahead of all that has not started."""
        self._returning.append((run, resumed))
        self.pump()

    def seize(self, run: Run) -> None:
        if not (run.holds_slot or run.aborted):
            run.holds_slot = True
            self.running += 1

    def pump(self) -> None:
        if self._is_next(is_async=True):
            if self._lane_coming is not (loop := shared_loop()):
                self._lane_coming = loop
                call_on(loop, partial(self._open_lane, loop))
        elif not self._seeking and self._is_next(is_async=False):
            self._seeking = True
            if self._idle:
                self._idle.pop().notify()
            else:
                threading.Thread(target=self._serve, name="anabranch-branch", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        while self._idle:
            self._idle.pop().notify()

    def _is_next(self, *, is_async: bool) -> bool:
        """Give free slots to runs that return from a wait. Say if this kind of run can start."""
        ready = self.ready
        while self.running < self.limit:
            if self._returning:
                run, resumed = self._returning.popleft()
                if not resumed.is_set:
                    self.seize(run)
                    resumed.set()
            elif not ready:
                break
            elif ready[0].aborted:
                ready.popleft()
            else:
                return ready[0].is_async == is_async
        return False

    def _open_lane(self, loop: asyncio.AbstractEventLoop) -> None:
        asyncio.Task(self._lane(loop), loop=loop, context=Context())

    async def _lane(self, loop: asyncio.AbstractEventLoop) -> None:
        task, until = asyncio.current_task(), monotonic() + _LANE_SECONDS
        with self._lock:
            if self._lane_coming is loop:
                self._lane_coming = None
        while True:
            with self._lock:
                if not self._is_next(is_async=True):
                    return self.pump()
                run = self.ready.popleft()
                self.seize(run)
                self.on_loop.add(run)
                run.task, run.loop = task, loop
                if self._lane_coming is None:
                    self.pump()
            self._lane_user = run
            await run.go(AWAITING)
            # The next run must inherit neither a cancellation nor context variables.
            if run.aborted or copy_context():
                with self._lock:
                    return self.pump()
            if self._lane_user is run and monotonic() > until:  # No other lane has had a turn.
                await asyncio.sleep(0)
                until = monotonic() + _LANE_SECONDS

    def _serve(self) -> None:
        me, woken = threading.get_ident(), threading.Condition(self._lock)
        with self._lock:
            run = self._seek(me, woken)
        while run is not None:
            began = self._last_taken_at
            Context().run(drive, run.go(BLOCKING))
            with self._lock:
                now = monotonic()
                crowded = self._last_taker != me and self._is_sprinting(now)
                if not crowded:
                    quick = now - began < QUICK_SECONDS
                    self._quick_in_a_row = self._quick_in_a_row + 1 if quick else 0
                self._stalls = 0
                if not crowded and self._is_next(is_async=False):
                    run = self._take(me, now)
                else:
                    run = None  # An idle thread must not keep its last run's snapshot alive.
                    self.pump()
                    run = self._seek(me, woken) if self._rest(woken) else None

    def _rest(self, woken: threading.Condition) -> bool:
        """Whether this thread was woken to be the seeker."""
        self._idle.append(woken)
        if not self._closed:
            woken.wait(_IDLE_THREAD_SECONDS)
        if woken in self._idle:
            self._idle.remove(woken)
            return False
        return not self._closed

    def _seek(self, me: int, woken: threading.Condition) -> Run | None:
        while True:
            now = monotonic()
            if not self._is_next(is_async=False):
                self._seeking = False
                if not self._rest(woken):
                    return None
            elif self._is_sprinting(now):
                woken.wait(_SEEKER_NAP_SECONDS)
            else:
                self._seeking = False
                if self.running:
                    self._quick_in_a_row, self._stalls = 0, self._stalls + 1
                run = self._take(me, now)
                if self._stalls == _STALLS_MAX and run.habit.pace is Pace.QUICK:
                    self._on_stall(run)
                return run

    def _is_sprinting(self, now: float) -> bool:
        """Whether a thread has just taken a run that is likely to be over in a moment."""
        quick = self._quick_in_a_row >= 2 or self._last_was_quick
        return quick and self.running > 0 and now - self._last_taken_at < _SEEKER_NAP_SECONDS

    def is_crowded(self, run: Run) -> bool:
        """Whether this thread should leave a quick replay to the one that is sprinting."""
        others = not run.is_async and self._last_taker != threading.get_ident()
        return others and self.running > 1 and self._is_sprinting(monotonic())

    def _take(self, me: int, now: float) -> Run:
        run = self.ready.popleft()
        self.seize(run)
        self._last_taker, self._last_taken_at = me, now
        self._last_was_quick = run.habit.pace is Pace.QUICK
        if not self._seeking:
            self.pump()
        return run
