"""Carries a worker's prints and log records to the driver.

Ray's own relay folds repeated lines and drops what is written just before the end.
"""

import codecs
import logging
import os
import sys
import tempfile
from collections import deque
from typing import Any, NamedTuple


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


def logger_levels() -> dict[str, int]:
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    return {it.name: it.level for it in loggers if isinstance(it, logging.Logger) and it.level}


class Capture:
    """Collects all that this process writes or logs from now on."""

    def __init__(self, levels: dict[str, int]) -> None:
        self._stdout, self._stderr, self._records = _Stream(1), _Stream(2), _Records()
        logging.root.addHandler(self._records)
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)

    def take(self) -> Output:
        return Output(self._stdout.take(), self._stderr.take(), self._records.take())


class _Stream:
    """Diverts a descriptor to a file: a full pipe would deadlock a writer that holds the GIL."""

    def __init__(self, descriptor: int) -> None:
        with tempfile.TemporaryFile("a+b") as file:
            os.dup2(file.fileno(), descriptor)
        self._descriptor = descriptor
        self._taken = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def take(self) -> str:
        size = max(0, os.fstat(self._descriptor).st_size - self._taken)
        data = os.pread(self._descriptor, size, self._taken)
        self._taken += len(data)
        return self._decoder.decode(data)


class _Records(logging.Handler):
    """Keeps records as plain data, which the driver can load without the worker's classes."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: deque[dict[str, Any]] = deque()

    def emit(self, record: logging.LogRecord) -> None:
        if self._handled_here(logging.getLogger(record.name)):
            return
        try:
            self.format(record)  # Renders the message and any traceback into the record.
            fields = {name: _plain(value) for name, value in vars(record).items()}
            self._waiting.append(fields | {"msg": record.message, "args": None, "exc_info": None})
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
        return [self._waiting.popleft() for _ in range(len(self._waiting))]


def _plain(value: object) -> object:
    return value if type(value) in (str, int, float, bool, type(None)) else str(value)
