"""A worker's copy of the state, and its guess at what the state is about to be."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping

from anabranch.model.messages import Feed
from anabranch.model.records import Stored
from anabranch.state.versions import Versions
from anabranch.state.views import Overlay, View


class Replica:
    """`truth` is the newest revision fed. `head` adds this worker's proposals in flight.

    Running on `head` lets a hot key's replays chain, instead of one winning per round trip.
    Hold the worker's lock to use `head`, unless it is borrowed: then it is copied on write.
    """

    def __init__(self, first: Feed) -> None:
        # A key may have been deleted in the batch in which this worker enlisted.
        values: dict[str, Stored] = {k: v for k, v in first.changes.items() if v is not None}
        self._versions = Versions(values, first.revision, first.epoch)
        self.truth: View = self._versions.newest
        self.head: View = self.truth
        self._pending: dict[Hashable, Mapping[str, Stored]] = {}
        self._unmerged: dict[str, Stored] = {}
        self._borrowers = 0

    def advance(self, feed: Feed) -> None:
        """Call `refresh` next."""
        if (feed.revision, feed.epoch) != (self.truth.revision, self.truth.epoch):
            self._versions.advance(feed.changes, feed.revision, feed.epoch)
            self.truth = self._versions.newest

    def is_unmoved(self, view: View, keys: Iterable[str]) -> bool:
        """True only if `head` and `truth` agree with the view on these keys. It reads no value."""
        return view is self.truth and self._unmerged.keys().isdisjoint(keys)

    def borrow(self) -> View:
        self._borrowers += 1
        return self.head

    def give_back(self, view: View) -> None:
        """Optional, and saves a copy."""
        if view is self.head and self._borrowers:
            self._borrowers -= 1

    def lay(self, owner: Hashable, changes: Mapping[str, Stored]) -> None:
        if self._borrowers or not self._unmerged:
            self._unmerged, self._borrowers = self._unmerged.copy(), 0
            self.head = Overlay(self.truth, self._unmerged)
        self._pending[owner] = changes
        self._unmerged.update(changes)

    def withdraw(self, owner: Hashable) -> None:
        """Call `refresh` next."""
        self._pending.pop(owner, None)

    def refresh(self, redo: Callable[[Hashable, View], Mapping[str, Stored] | None] | None) -> None:
        """Rebuild `head`. After a refusal, `redo` weeds out the proposals that built on it."""
        self._unmerged, self._borrowers = {}, 0
        head = Overlay(self.truth, self._unmerged)
        if redo is None:
            for changes in self._pending.values():
                self._unmerged.update(changes)
        else:
            owners, self._pending = self._pending, {}
            for owner in owners:
                if (redone := redo(owner, head)) is not None:
                    self._pending[owner] = redone
                    self._unmerged.update(redone)
        self.head = head if self._unmerged else self.truth
