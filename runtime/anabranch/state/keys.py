"""Keys in order, shared between revisions."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from anabranch.model.records import Stored

# An update copies one chunk and the list of chunks; this balances the two at a million keys.
_CHUNK = 512
# Sorting a dict's keys costs about as much as looking through them this often.
_SEARCHES_UNINDEXED = 4


class KeyIndex:
    """An immutable sorted set. An update copies only the chunks that it touches."""

    __slots__ = ("_chunks", "_firsts")

    def __init__(self, chunks: list[list[str]], firsts: list[str]) -> None:
        self._chunks = chunks
        self._firsts = firsts  # No key of a chunk is below its entry here, or reaches the next.

    @classmethod
    def of(cls, keys: Iterable[str]) -> KeyIndex:
        chunks = _split(sorted(keys)) or [[]]
        return cls(chunks, ["", *(chunk[0] for chunk in chunks[1:])])

    def under(self, prefix: str) -> list[str]:
        found: list[str] = []
        size = len(prefix)
        for index in range(bisect_right(self._firsts, prefix) - 1, len(self._chunks)):
            chunk = self._chunks[index]
            start = bisect_left(chunk, prefix)
            end = bisect_right(chunk, prefix, start, key=lambda key: key[:size])
            found += islice(chunk, start, end)
            if end < len(chunk):
                break
        return found

    def runs_from(self, start: str) -> Iterator[list[str]]:
        """The keys from this one on, a few at a time."""
        for chunk in self._chunks[bisect_right(self._firsts, start) - 1 :]:
            yield chunk[bisect_left(chunk, start) :]

    def updated(self, present: Mapping[str, bool]) -> KeyIndex:
        edits: dict[int, list[str]] = {}
        for key in present:
            edits.setdefault(bisect_right(self._firsts, key) - 1, []).append(key)
        chunks, firsts = self._chunks.copy(), self._firsts.copy()
        for index in sorted(edits, reverse=True):
            chunk = chunks[index].copy()
            for key in sorted(edits[index]):
                at = bisect_left(chunk, key)
                there = at < len(chunk) and chunk[at] == key
                chunk[at : at + there] = [key] * present[key]
            pieces = _split(chunk) if len(chunk) > 2 * _CHUNK else [chunk]
            if not chunk and index:
                del chunks[index], firsts[index]
            else:
                chunks[index : index + 1] = pieces
                firsts[index + 1 : index + 1] = [piece[0] for piece in pieces[1:]]
        return KeyIndex(chunks, firsts)


class KeyFinder:
    """Searches a dict that may gain keys but never loses one, at no cost to those who write it."""

    def __init__(self, entries: dict[str, Stored]) -> None:
        self._entries, self._searches = entries, 0
        self._indexed = 0, _NO_KEYS  # One field, since threads may share a dict that is at rest.

    def under(self, prefix: str) -> dict[str, Stored]:
        entries, (count, index) = self._entries, self._indexed
        self._searches += 1
        if self._searches <= _SEARCHES_UNINDEXED:
            return {key: value for key, value in entries.items() if key.startswith(prefix)}
        if count < len(entries):  # A dict keeps its newest keys last.
            index = index.updated(
                dict.fromkeys(islice(reversed(entries), len(entries) - count), True)
            )
            self._indexed = len(entries), index
        return {key: entries[key] for key in index.under(prefix)}


def _split(keys: list[str]) -> list[list[str]]:
    return [keys[start : start + _CHUNK] for start in range(0, len(keys), _CHUNK)]


_NO_KEYS = KeyIndex.of(())
