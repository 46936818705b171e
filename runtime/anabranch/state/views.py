"""A view is a revision plus overlays. It maps keys to stored values, and absent keys to `None`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from anabranch.model.records import Stored
from anabranch.state.keys import KeyFinder, KeyIndex


class View(Protocol):
    revision: int
    epoch: int

    @property
    def get(self) -> Callable[[str], Stored]: ...

    @property
    def keys(self) -> Callable[[str], list[str]]:
        """Those under a prefix, in order."""


class Table:
    """The newest state, changed in place. Whoever adds or removes a key names it in `toggled`."""

    def __init__(self, values: dict[str, bytes], revision: int = 0, epoch: int = 0) -> None:
        self.revision, self.epoch = revision, epoch
        self.values = values
        self.get: Callable[[str], Stored] = values.get
        self.toggled: dict[str, bool] = {}
        self._index = KeyIndex.of(values)

    def keys(self, prefix: str) -> list[str]:
        self.reindex()
        return self._index.under(prefix)

    def reindex(self) -> None:
        if self.toggled:
            self._index = self._index.updated(self.toggled)
            self.toggled.clear()


_UNTOUCHED: Any = object()


class Overlay:
    """Writes that have not merged, laid over another view. They may gain keys, but lose none."""

    _finder: KeyFinder | None = None

    def __init__(self, below: View, changes: dict[str, Stored]) -> None:
        self.below, self.changes = below, changes
        self.revision, self.epoch = below.revision, below.epoch

    def get(self, key: str) -> Stored:
        value = self.changes.get(key, _UNTOUCHED)
        return self.below.get(key) if value is _UNTOUCHED else value

    def keys(self, prefix: str) -> list[str]:
        return overlaid_keys(self.below.keys(prefix), self.changes_under(prefix), prefix)

    def changes_under(self, prefix: str) -> dict[str, Stored]:
        self._finder = self._finder or KeyFinder(self.changes)
        return self._finder.under(prefix)


def overlaid_keys(keys: list[str], changes: Mapping[str, Stored], prefix: str) -> list[str]:
    own = {key: value for key, value in changes.items() if key.startswith(prefix)}
    if not own:
        return keys
    kept = [key for key in keys if key not in own]
    return sorted(kept + [key for key, value in own.items() if value is not None])


def unmerged(view: View) -> dict[str, Stored]:
    """All that a view lays over its revision."""
    if not isinstance(view, Overlay):
        return {}
    return unmerged(view.below) | view.changes


def is_unmerged(view: View, key: str) -> bool:
    return isinstance(view, Overlay) and (key in view.changes or is_unmerged(view.below, key))
