"""The stored form of a value, which is what the state, the messages and the log hold.

A small value is stored as its encoding. A large one is a reference to a blob. A long list is a
reference to a chain of blobs plus a short tail, so that appending rewrites nothing.

Invariant: equal encodings have equal stored forms, however they came about. A list's items are cut
into fixed blocks, and each block's digest covers the one before, so a digest names one run of
blocks whichever blobs hold them. A blob continues an earlier digest only, so no chain can loop.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from hashlib import sha256
from typing import Any, Final, Protocol

from anabranch.model.errors import LimitError, LogError
from anabranch.model.limits import VALUE_BYTES_MAX
from anabranch.model.values import wire
from anabranch.model.values.codec import decode

INLINE_BYTES_MAX: Final = 64 * 1024
INLINE_LIST_BYTES_MAX: Final = 4 * 1024
BLOCK_BYTES: Final = 512

# No encoding starts with this byte. References do, and so do the blobs of lists.
REFERENCE: Final = 0xC1
_MARK: Final = bytes([REFERENCE])
_CHAIN_START: Final = bytes(32)
_DIGEST: Final = slice(1, 33)

# The mark, a digest, a size in bytes and an item count. A list's size is that of its items, and its
# tail follows. Any other value has a count of 0, and the name of its type follows.
_HEAD: Final = struct.Struct(">B32sII")

# Bounds are checked without blobs, so numbers stay inline however long they are.
_NUMBER_TAGS: Final = (wire.BIG_INT, wire.DECIMAL)


class Blobs(Protocol):
    """Two blobs put under one digest stand for the same bytes, so either may be kept."""

    def get(self, digest: bytes) -> bytes: ...

    def put(self, digest: bytes, blob: bytes) -> None: ...


def stow(raw: bytes, blobs: Blobs) -> bytes:
    if len(raw) <= INLINE_LIST_BYTES_MAX:
        return raw
    if raw[0] in wire.ARRAY_STARTS:
        count, items = wire.open_container(raw)
        return _chain(_CHAIN_START, items, len(items), count, blobs)
    if len(raw) <= INLINE_BYTES_MAX or wire.tag_of(raw) in _NUMBER_TAGS:
        return raw
    digest = sha256(raw).digest()
    blobs.put(digest, raw)
    return _HEAD.pack(REFERENCE, digest, len(raw), 0) + wire.kind_of(raw).encode()


def unstow(stored: bytes, blobs: Blobs) -> bytes:
    if stored[0] != REFERENCE:
        return stored
    _, digest, size, count = wire.guarded(_HEAD.unpack_from, stored)
    if not count:
        raw = blobs.get(digest)
        if len(raw) != size:
            raise _broken(stored)
        return raw
    pieces = [memoryview(stored)[_HEAD.size :]]
    missing = size - len(pieces[0])
    while missing > 0 and digest != _CHAIN_START:
        blob = blobs.get(digest)
        digest, blocks = blob[_DIGEST], memoryview(blob)[_DIGEST.stop :]
        if not blocks:
            break
        pieces.append(blocks)
        missing -= len(blocks)
    if missing or digest != _CHAIN_START:
        raise _broken(stored)
    return b"".join([wire.array_head(count), *reversed(pieces)])


def load(stored: bytes, blobs: Blobs) -> Any:
    return decode(stored if stored[0] != REFERENCE else unstow(stored, blobs))


def append(stored: bytes, item: bytes, blobs: Blobs) -> bytes:
    """The stored list with one more encoded item. Reads no blob."""
    if stored[0] != REFERENCE:
        count, items = wire.open_container(stored)
        _check_room(count + 1, len(items) + len(item))
        return stow(wire.array_head(count + 1) + items + item, blobs)
    _, digest, size, count = _HEAD.unpack_from(stored)
    _check_room(count + 1, size + len(item))
    unchained = memoryview(stored[_HEAD.size :] + item)
    return _chain(digest, unchained, size + len(item), count + 1, blobs)


def kind_of(stored: bytes) -> str:
    """The name of the value's type, for messages."""
    if stored[0] != REFERENCE:
        return wire.kind_of(stored)
    return "list" if is_list(stored) else stored[_HEAD.size :].decode()


def is_list(stored: bytes) -> bool:
    return stored[0] in wire.ARRAY_STARTS or (stored[0] == REFERENCE and extent_of(stored)[1] > 0)


def extent_of(reference: bytes) -> tuple[int, int]:
    """A large value's size in bytes and, if it is a list, its number of items."""
    return _HEAD.unpack_from(reference)[2:]


def digest_of(stored: bytes) -> bytes | None:
    """The blob that a stored value refers to."""
    return stored[1:33] if stored[0] == REFERENCE else None


def previous(blob: bytes) -> bytes | None:
    """The blob that this one continues."""
    return blob[_DIGEST] if blob[0] == REFERENCE and blob[_DIGEST] != _CHAIN_START else None


def reachable(
    stored_values: Iterable[bytes | None], get: Callable[[bytes], bytes | None]
) -> dict[bytes, bytes]:
    """The blobs that these values need, as far as `get` has them."""
    found: dict[bytes, bytes] = {}
    for stored in stored_values:
        if stored and stored[0] == REFERENCE:
            digest = digest_of(stored)
            while digest and digest not in found and (blob := get(digest)):
                found[digest] = blob
                digest = previous(blob)
    return found


def _chain(start: bytes, unchained: memoryview, size: int, count: int, blobs: Blobs) -> bytes:
    """Puts the whole blocks of `unchained` in one blob that continues `start`."""
    digest = start
    cut = len(unchained) - len(unchained) % BLOCK_BYTES
    for offset in range(0, cut, BLOCK_BYTES):
        # The mark keeps a block's digest apart from any whole value's.
        digest = sha256(_MARK + digest + unchained[offset : offset + BLOCK_BYTES]).digest()
    if cut:
        blobs.put(digest, _MARK + start + unchained[:cut])
    return _HEAD.pack(REFERENCE, digest, size, count) + unchained[cut:]


def _check_room(count: int, size: int) -> None:
    if len(wire.array_head(count)) + size > VALUE_BYTES_MAX:
        raise LimitError(
            f"the list would take more than {VALUE_BYTES_MAX // 2**20} MB. "
            "Continue it under another key."
        )


def _broken(stored: bytes) -> LogError:
    return LogError(
        f"the blobs of the large value {stored[_DIGEST].hex()[:12]} are damaged. "
        "Check the log with `anabranch verify`."
    )
