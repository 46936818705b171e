"""The state at one revision, as users read it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from anabranch.client.remote import RemoteView
from anabranch.model.history import Provenance
from anabranch.model.validation import check_key
from anabranch.model.values import large


class Snapshot(Mapping[str, Any]):
    """A read-only mapping. Each read gives a fresh copy, and works while the runtime is open."""

    def __init__(self, view: RemoteView, blobs: large.Blobs) -> None:
        self._view, self._blobs = view, blobs
        self.revision, self.epoch = view.revision, view.epoch

    def __getitem__(self, key: str) -> Any:
        stored = self._view.get(check_key(key))
        if stored is None:
            raise KeyError(key)
        return large.load(stored, self._blobs)

    def __contains__(self, key: object) -> bool:
        return self._view.get(check_key(key)) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._view.keys(""))

    def __len__(self) -> int:
        return self._view.count()

    def scan(self, prefix: str = "") -> dict[str, Any]:
        """The keys under the prefix, in order, with their values."""
        return {key: self[key] for key in self._view.keys(check_key(prefix, "prefix"))}

    def provenance(self, key: str) -> Provenance:
        """Who last wrote the key. Raises `KeyError` if it is absent."""
        stored, stamp = self._view.read(check_key(key))
        if stored is None:
            raise KeyError(key)
        if stamp is None:
            return Provenance(None, None, 0)
        return Provenance(stamp.branch, stamp.tag, stamp.revision)

    def __repr__(self) -> str:
        return f"Snapshot(revision={self.revision}, epoch={self.epoch})"
