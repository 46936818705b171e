"""However the driver ends, its runtimes close and their temporary logs go."""

from __future__ import annotations

import atexit
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

_guarded: set[object] = set()
_terminated: list[BaseException] = []

os.register_at_fork(after_in_child=_guarded.clear)


@contextmanager
def unwinding_sigterm() -> Iterator[None]:
    """Within this, SIGTERM raises `SystemExit`, unless the application handles it.

    Python raises only in the main thread, so another thread's block gains nothing from it.
    """
    guard = object()
    if _handler_is(signal.SIG_DFL) or _handler_is(_unwind):
        _guarded.add(guard)
        signal.signal(signal.SIGTERM, _unwind)
    try:
        yield
    finally:
        _guarded.discard(guard)
        if not _guarded and _handler_is(_unwind):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _handler_is(handler: object) -> bool:
    may_set = threading.current_thread() is threading.main_thread()
    return may_set and signal.getsignal(signal.SIGTERM) is handler


def _unwind(number: int, _frame: object) -> None:
    signal.signal(number, signal.SIG_DFL)  # A second one ends the process at once.
    if not _guarded:  # This is a fork, or another thread closed the last runtime.
        signal.raise_signal(number)
    _terminated.append(SystemExit(128 + number))
    raise _terminated[-1]


@contextmanager
def closed_at_exit(runtime: AbstractContextManager[Any]) -> Iterator[None]:
    """Within this, the end of the program leaves the runtime as the end of a `with` block would."""
    owner = os.getpid()

    def leave() -> None:
        if os.getpid() != owner:
            return
        try:
            error = _terminated[-1] if _terminated else getattr(sys, "last_value", None)
            runtime.__exit__(None if error is None else type(error), error, None)
        except (KeyboardInterrupt, SystemExit) as interruption:
            _terminated.append(interruption)  # The other runtimes must not wait either.
            atexit.register(id, _LateExit(interruption))

    atexit.register(leave)  # Later than Ray's own handlers, so it runs before them.
    try:
        yield
    finally:
        atexit.unregister(leave)


class _LateExit:
    """Ends the process as an exception would have, had `atexit` not ignored it.

    The other exit handlers must run first. `atexit` does not call one that is added by now, but
    drops its arguments after the last.
    """

    def __init__(self, interruption: KeyboardInterrupt | SystemExit) -> None:
        self._interruption = interruption

    def __del__(self) -> None:
        for stream in sys.stdout, sys.stderr:
            with suppress(Exception):  # It may be closed, or missing.
                stream.flush()
        if isinstance(self._interruption, SystemExit):
            code = self._interruption.code or 0
            os._exit(code if isinstance(code, int) else 1)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)


@contextmanager
def doomed_folder(path: str) -> Iterator[None]:
    """Make a private folder that goes with the block, or with this process even if it is killed."""
    sweeper = subprocess.Popen(
        ["/bin/sh", "-c", 'read _; command -p rm -rf -- "$1"', "anabranch-sweeper", path],
        stdin=subprocess.PIPE,
        start_new_session=True,  # Out of Ctrl-C's reach.
    )
    try:
        os.mkdir(path, 0o700)
        yield
    finally:
        sweeper.communicate(b"\n")  # A fork may hold the pipe open, so closing it is not enough.
