"""Notices an async branch that blocks the loop which it shares with the others."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from time import monotonic

from anabranch.client.loop import abandon, shared_loop
from anabranch.worker.run import Run

BLOCKED_SECONDS = 5.0


class LoopWatchdog:
    def __init__(self) -> None:
        self._answered = True
        self._suspect: asyncio.Task[object] | None = None
        self._since = 0.0
        self._moved: set[str] = set()

    def stuck(self, runs: Iterable[Run]) -> set[str]:
        """The roots that wait behind a blocker. It keeps its loop, and a new one takes over."""
        loop = shared_loop()
        running = asyncio.current_task(loop)
        if self._answered or running is not self._suspect:
            self._answered, self._suspect, self._since = False, running, monotonic()
            loop.call_soon_threadsafe(self._answer)
        elif monotonic() - self._since > BLOCKED_SECONDS:
            self._answered = True
            abandon(loop)
            on_it = [run for run in runs if run.loop is loop and not run.aborted]
            # A task that a branch started has no known owner. Moving each branch only once
            # keeps that owner from being restarted for ever.
            spared = {run.root for run in on_it if running and run.task is running} or self._moved
            stuck = {run.root for run in on_it} - spared
            self._moved |= stuck
            return stuck
        return set()

    def _answer(self) -> None:
        self._answered = True
