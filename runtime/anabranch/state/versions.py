"""Snapshots of one dict that is changed in place, each taken in O(1) and read without a lock.

A snapshot reads the dict, then looks through the *layers* from its own to the newest. Each layer
holds the values that the next revision overwrote. A layer whose snapshot is gone is folded into the
one before, so the chain is as long as the number of snapshots in use.
"""

from __future__ import annotations

import weakref

from anabranch.model.records import Stored
from anabranch.state.keys import KeyIndex


class _Layer:
    __slots__ = ("newer", "overwritten")

    def __init__(self) -> None:
        self.overwritten: dict[str, Stored] = {}
        self.newer: _Layer | None = None


class Frozen:
    """A view of one revision."""

    __slots__ = ("__weakref__", "_layer", "_values", "epoch", "keys", "revision")

    def __init__(
        self, values: dict[str, Stored], layer: _Layer, index: KeyIndex, revision: int, epoch: int
    ) -> None:
        self._values, self._layer, self.revision, self.epoch = values, layer, revision, epoch
        self.keys = index.under

    def get(self, key: str) -> Stored:
        # The writer fills a layer before it links the next, and links before it changes the dict.
        value, layer = self._values.get(key), self._layer
        while (newer := layer.newer) is not None:
            if key in layer.overwritten:
                return layer.overwritten[key]
            layer = newer
        return value


class Versions:
    """One thread at a time may call `advance`."""

    def __init__(self, values: dict[str, Stored], revision: int, epoch: int) -> None:
        self._values, self._index = values, KeyIndex.of(values)
        self._layers: list[tuple[weakref.ref[Frozen], _Layer]] = []
        self._freeze(_Layer(), revision, epoch)

    def advance(self, changes: dict[str, Stored], revision: int, epoch: int) -> None:
        values, last, layer = self._values, self._layers[-1][1], _Layer()
        last.overwritten = before = dict(zip(changes, map(values.get, changes), strict=True))
        last.newer = layer
        values.update(changes)
        if None in before.values() or None in changes.values():
            present = {k: v is not None for k, v in changes.items() if None in (v, before[k])}
            for key in [key for key, is_there in present.items() if not is_there]:
                del values[key]
            self._index = self._index.updated(present)
        self._freeze(layer, revision, epoch)
        self._fold()

    def _freeze(self, layer: _Layer, revision: int, epoch: int) -> None:
        self.newest = Frozen(self._values, layer, self._index, revision, epoch)
        self._layers.append((weakref.ref(self.newest), layer))

    def _fold(self) -> None:
        kept: list[tuple[weakref.ref[Frozen], _Layer]] = []
        for snapshot, layer in self._layers:
            if snapshot() is not None:
                kept.append((snapshot, layer))
            elif kept:
                earlier = kept[-1][1]
                for key, value in layer.overwritten.items():
                    earlier.overwritten.setdefault(key, value)
                earlier.newer = layer.newer
        self._layers = kept
