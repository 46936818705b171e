"""Carries a worker's prints and log records to the driver.

Ray's own relay folds repeated lines and drops what is written just before the end.

Invariant: what a worker wrote before a call to the coordinator has been shown before that call
leaves, and so before any outcome that the call leads to. Not promised: that it is, if the driver
takes longer than `PATIENCE_SECONDS`.
"""

import codecs
import ctypes
import logging
import os
import sys
import tempfile
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# The longest that a frame waits for output to be shown, or for log levels to reach the workers.
PATIENCE_SECONDS = 0.5
# How often output is looked for while no frame leaves.
_PERIOD_SECONDS = 0.05

# Unlike `os.lseek` it keeps the GIL, which a busy branch would take 5 ms to give back.
_lseek = ctypes.PyDLL(None).lseek
_lseek.argtypes, _lseek.restype = (ctypes.c_int, ctypes.c_long, ctypes.c_int), ctypes.c_long


class Output(NamedTuple):
    stdout: str
    stderr: str
    records: list[dict[str, Any]]

    def show(self) -> None:
        """Write it to the driver's streams and loggers, as they are now."""
        for stream, text in ((sys.stdout, self.stdout), (sys.stderr, self.stderr)):
            if text:
                print(text, end="", file=stream, flush=True)
        for fields in self.records:
            logger = logging.getLogger(fields["name"])
            if logger.isEnabledFor(fields["levelno"]):
                logger.handle(logging.makeLogRecord(fields))


def _logger_levels() -> dict[str, int]:
    loggers = logging.root.manager.loggerDict.copy().values()
    named = {it.name: it.level for it in loggers if isinstance(it, logging.Logger) and it.level}
    return named | {"": logging.root.level}


@dataclass(frozen=True)
class Levels:
    """The levels of this process's loggers, as they are when it is made."""

    by_name: dict[str, int] = field(default_factory=_logger_levels)
    read_at: int = field(default_factory=time.monotonic_ns, compare=False)


def levels_touched(mark: object) -> bool:
    """Whether a level was set since the last call with this mark: that empties logging's caches."""
    cache = logging.root._cache  # type: ignore[attr-defined]
    touched, cache[mark] = mark not in cache, True
    return touched


class Capture:
    """Collects all that this process writes or logs from now on."""

    def __init__(self) -> None:
        self._stdout, self._stderr, self._records = _Stream(1), _Stream(2), _Records()
        logging.root.addHandler(self._records)
        self._levels = Levels({}, 0)
        self._changed = threading.Condition()
        self._wanted = self._taken = self._shown = 0  # Each counts outputs.
        self._lagging = False  # The driver let a frame down, and has not caught up since.
        self._closed = False

    def set_levels(self, levels: Levels) -> None:
        with self._changed:
            if levels.read_at > self._levels.read_at:  # Ray's calls can overtake each other.
                old, new, self._levels = self._levels.by_name, levels.by_name, levels
                for name in {name for name, _ in old.items() ^ new.items()}:
                    logging.getLogger(name).setLevel(new.get(name, logging.NOTSET))

    def next(self) -> tuple[Output, bool]:
        """Wait for output, and say if it is the last. To ask is to have shown all before it."""
        with self._changed:
            self._shown = self._taken
            self._lagging = self._lagging and self._has_output()
            self._changed.notify_all()
            while not self._changed.wait_for(self._is_wanted, _PERIOD_SECONDS):
                if self._has_output():
                    break
            self._taken += 1
            output = Output(self._stdout.take(), self._stderr.take(), self._records.take())
            return output, self._closed

    def wait_until_shown(self) -> None:
        with self._changed:
            due = self._wanted = self._taken + self._has_output()
            if self._shown < due and not (self._lagging or self._closed):
                self._changed.notify_all()
                if not self._changed.wait_for(lambda: self._shown >= due, PATIENCE_SECONDS):
                    self._lagging = True

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _is_wanted(self) -> bool:
        return self._closed or self._wanted > self._taken

    def _has_output(self) -> bool:
        return bool(self._stdout.unread() or self._stderr.unread() or self._records.waiting)


class _Stream:
    """Diverts a descriptor to a file: a full pipe would deadlock a writer that holds the GIL."""

    def __init__(self, descriptor: int) -> None:
        with tempfile.TemporaryFile("a+b") as file:
            os.dup2(file.fileno(), descriptor)
        self._descriptor = os.dup(descriptor)  # A branch may divert or close the original.
        self._taken = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def unread(self) -> int:
        size: int = _lseek(self._descriptor, 0, os.SEEK_END)
        return max(0, size - self._taken)

    def take(self) -> str:
        size = self.unread()
        data = os.pread(self._descriptor, size, self._taken) if size else b""
        self._taken += len(data)
        return self._decoder.decode(data)


class _Records(logging.Handler):
    """Keeps records as plain data, which the driver can load without the worker's classes."""

    def __init__(self) -> None:
        super().__init__()
        self.waiting: deque[dict[str, Any]] = deque()

    def emit(self, record: logging.LogRecord) -> None:
        if self._handled_here(logging.getLogger(record.name)):
            return
        try:
            self.format(record)  # Renders the message and any traceback into the record.
            fields = {name: _plain(value) for name, value in vars(record).items()}
            self.waiting.append(fields | {"msg": record.message, "args": None, "exc_info": None})
        except Exception:
            self.handleError(record)

    def _handled_here(self, logger: logging.Logger | None) -> bool:
        """A module that adds a handler on import has done so in the driver too."""
        return logger is not None and (
            any(
                it is not self and not isinstance(it, logging.NullHandler) for it in logger.handlers
            )
            or self._handled_here(logger.parent)
        )

    def take(self) -> list[dict[str, Any]]:
        return [self.waiting.popleft() for _ in range(len(self.waiting))]


def _plain(value: object) -> object:
    return value if type(value) in (str, int, float, bool, type(None)) else str(value)
