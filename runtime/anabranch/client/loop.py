"""The event loop that async branches share, and a cheap way into any loop from another thread."""

from __future__ import annotations

import asyncio
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from weakref import WeakKeyDictionary

_lock = threading.Lock()
_shared: asyncio.AbstractEventLoop | None = None
_inboxes: WeakKeyDictionary[asyncio.AbstractEventLoop, deque[Callable[[], object]]]
_inboxes = WeakKeyDictionary()


def shared_loop() -> asyncio.AbstractEventLoop:
    """One for the process, because an async client in `ab.resource` is bound to its first loop."""
    global _shared
    if _shared is None:
        with _lock:
            if _shared is None:
                _shared = asyncio.new_event_loop()
                _shared.set_default_executor(ThreadPoolExecutor(sys.maxsize))  # Slots bound it.
                threading.Thread(
                    target=_spin, args=(_shared,), name="anabranch-loop", daemon=True
                ).start()
    return _shared


def on_shared_loop() -> bool:
    return _shared is not None and asyncio._get_running_loop() is _shared


def abandon(loop: asyncio.AbstractEventLoop) -> None:
    """Leave a blocked loop to whatever blocks it. The next user gets a new one."""
    global _shared
    with _lock:
        if _shared is loop:
            _shared = None


def _spin(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    while True:
        with suppress(SystemExit, KeyboardInterrupt):  # From a task that a branch started.
            loop.run_forever()


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """Like `call_soon_threadsafe`, but a burst of calls wakes the loop once."""
    with _lock:
        inbox = _inboxes.get(loop)
        asleep = inbox is None
        if inbox is None:
            inbox = _inboxes[loop] = deque()
        inbox.append(callback)
    if asleep:
        with suppress(RuntimeError):  # The loop has closed, so nobody waits.
            loop.call_soon_threadsafe(_drain, loop)


def _drain(loop: asyncio.AbstractEventLoop) -> None:
    with _lock:
        inbox = _inboxes.pop(loop)
    for callback in inbox:
        callback()
