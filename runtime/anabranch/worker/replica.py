"""A worker's copy of the state, and its guess at what the state is about to be."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping

from rpds import HashTrieMap

from anabranch.model.messages import Feed
from anabranch.model.records import Stored
from anabranch.state.views import Frozen, Overlay, View

_NOTHING: HashTrieMap[str, Stored] = HashTrieMap()


class Replica:
    """`truth` is the newest revision fed. `head` adds this worker's proposals in flight.

    Running on `head` lets a hot key's replays chain, instead of one winning per round trip.
    """

    def __init__(self, first: Feed) -> None:
        self.truth = Frozen.of(first.changes, first.revision, first.epoch)
        self.head: View = self.truth
        self._pending: dict[Hashable, Mapping[str, Stored]] = {}
        self._unmerged = _NOTHING

    def advance(self, feed: Feed) -> None:
        """Call `refresh` next."""
        if (feed.revision, feed.epoch) != (self.truth.revision, self.truth.epoch):
            self.truth = self.truth.advanced(feed.changes, feed.revision, feed.epoch)

    def lay(self, owner: Hashable, changes: Mapping[str, Stored]) -> None:
        self._pending[owner] = changes
        self._unmerged = self._unmerged.update(changes)
        self.head = Overlay(self.truth, self._unmerged)

    def withdraw(self, owner: Hashable) -> None:
        """Call `refresh` next."""
        self._pending.pop(owner, None)

    def refresh(self, redo: Callable[[Hashable, View], Mapping[str, Stored] | None] | None) -> None:
        """Rebuild `head`. After a refusal, `redo` weeds out the proposals that built on it."""
        unmerged: dict[str, Stored] = {}
        so_far = Overlay(self.truth, unmerged)
        for owner, changes in list(self._pending.items()):
            if redo is not None:
                if (redone := redo(owner, so_far)) is None:
                    del self._pending[owner]
                    continue
                changes = self._pending[owner] = redone
            unmerged.update(changes)
        self._unmerged = HashTrieMap(unmerged) if unmerged else _NOTHING
        self.head = Overlay(self.truth, self._unmerged) if unmerged else self.truth
