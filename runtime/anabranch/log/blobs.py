"""Which large values are still needed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from anabranch.log.database import Database, Row
from anabranch.log.tables import BLOBS
from anabranch.model.records import Mismatch, Record, Stored
from anabranch.model.values.large import digest_of, previous


def to_row(digest: bytes, blob: bytes) -> Row:
    return BLOBS.row(digest, previous(blob) or b"", body=blob)


def in_changes(record: Record) -> Iterator[Stored]:
    for change in record.changes:
        yield change.before
        yield change.after


def in_causes(causes: Iterable[Mismatch]) -> Iterator[Stored]:
    for cause in causes:
        yield cause.seen
        yield cause.now


def digests(values: Iterable[Stored]) -> set[bytes]:
    return {digest for stored in values if stored and (digest := digest_of(stored))}


def links(database: Database) -> dict[bytes, bytes]:
    """For each blob, the one that it continues, or nothing."""
    return {row[0]: row[1] for row in database.query(f"SELECT digest, previous FROM {BLOBS.name}")}


def needed(roots: Iterable[bytes], continues: dict[bytes, bytes]) -> set[bytes]:
    """The roots, and every blob that one of them continues."""
    found: set[bytes] = set()
    for root in roots:
        digest = root
        while digest and digest not in found:
            found.add(digest)
            digest = continues.get(digest, b"")
    return found
