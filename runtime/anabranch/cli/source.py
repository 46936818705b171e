"""The log that a command names, read as it stood at one moment and without unpickling."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Final

import click

from anabranch.log import LogReader, errors, read_log
from anabranch.model.history import Explanation, check_kept
from anabranch.model.outcome import ABSENT, Cause
from anabranch.model.records import Head, Record, Stored
from anabranch.model.values.describe import describe

REVISION: Final = click.IntRange(min=0)
log_argument: Final = click.argument("target", metavar="LOG")
json_option: Final = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@contextmanager
def reading(target: str) -> Iterator[Source]:
    with read_log(os.path.expanduser(target)) as reader:
        if (head := reader.head()) is None:
            raise errors.missing(reader.location)
        yield Source(reader, head)


class Source:
    def __init__(self, reader: LogReader, head: Head) -> None:
        self.reader, self.head = reader, head

    def kept(self, revision: int) -> int:
        return check_kept(self.head, revision)

    def above_floor(self, records: Iterable[Record]) -> Iterator[Record]:
        """Leaves out revisions that compaction has dropped, though their rows are still there."""
        floor = self.head.floor
        return (it for it in records if not it.changes or (it.verdict.revision or 0) > floor)

    def whole(self, stored: Stored) -> Any:
        return ABSENT if stored is None else describe(stored, self)

    def get(self, digest: bytes) -> bytes:
        if (blob := self.reader.blob(digest)) is None:
            raise errors.damaged(self.reader.location, f"blob {digest.hex()} is missing")
        return blob

    def put(self, digest: bytes, blob: bytes) -> None:
        raise AssertionError("describing a value writes nothing")


def outline(stored: Stored) -> Any:
    """A value, or a placeholder for a large one."""
    return ABSENT if stored is None else describe(stored, None)


def explanation(records: list[Record]) -> Explanation:
    # Without blobs, a cause describes its values and does not load them.
    return Explanation.of(records, lambda mismatch: Cause.of(mismatch, None))
