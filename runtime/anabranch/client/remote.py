"""Reads the coordinator's state and large values from afar."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator

from anabranch.client.link import Link
from anabranch.model import requests
from anabranch.model.errors import AnabranchError, UsageError
from anabranch.model.records import Record, Stamp, Stored

_CACHE_BYTES_MAX = 768 * 2**20
_CHAIN_AT_ONCE = 64


class RemoteBlobs:
    """Large values by digest. Each is fetched when first read, and the latest used are kept."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._cache: OrderedDict[bytes, bytes] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()
        self._fetching = threading.Lock()

    def get(self, digest: bytes) -> bytes:
        blob = self._cached(digest)
        if blob is not None:
            return blob
        with self._fetching:  # Many branches that start together want the same value.
            blob = self._cached(digest)
            if blob is not None:
                return blob
            chain = self._link.ask(requests.Fetch(digest, _CHAIN_AT_ONCE), dict[bytes, bytes])
            for item in chain.items():
                self.put(*item)
            return chain[digest]

    def put(self, digest: bytes, blob: bytes) -> None:
        with self._lock:
            if digest not in self._cache:
                self._cache[digest] = blob
                self._size += len(blob)
            while self._size > _CACHE_BYTES_MAX:
                self._size -= len(self._cache.popitem(last=False)[1])

    def _cached(self, digest: bytes) -> bytes | None:
        with self._lock:
            if digest in self._cache:
                self._cache.move_to_end(digest)
            return self._cache.get(digest)


class RemoteView:
    """A view of one revision, which the coordinator must have been asked to keep."""

    def __init__(self, link: Link, revision: int, epoch: int) -> None:
        self._link, self.revision, self.epoch = link, revision, epoch
        self.known: dict[str, Stored] = {}

    def get(self, key: str) -> Stored:
        if key not in self.known:
            self.known[key] = self.read(key)[0]
        return self.known[key]

    def read(self, key: str) -> tuple[Stored, Stamp | None]:
        return self._link.ask(requests.Read(self.revision, key), tuple[Stored, Stamp | None])

    def keys(self, prefix: str) -> list[str]:
        found = self._link.ask(requests.Scan(self.revision, prefix), dict[str, bytes])
        self.known.update(found)
        return list(found)

    def count(self) -> int:
        return self._link.ask(requests.Count(self.revision), int)


def revisions(
    link: Link, asked: requests.Revisions, on_page: Callable[[int], None] | None = None
) -> Iterator[Record]:
    """The records that match, page by page. With `wait`, for as long as the link lasts."""
    while True:
        try:
            page, asked.after, newest = link.ask(asked, tuple[list[Record], int, int])
        except AnabranchError:
            if asked.wait and isinstance(link.error, UsageError):  # The runtime has closed.
                return
            raise
        yield from page
        if on_page is not None:
            on_page(asked.after)
        if not asked.wait:
            asked.until = newest if asked.until is None else asked.until
            if asked.after >= asked.until:
                return
