"""Notices that this process has loaded a module again from a file that has changed.

Functions of such a module travel by name, so a worker would go on running what it imported.
"""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress
from typing import Any

_open: set[Reloads] = set()


class Reloads:
    def __init__(self) -> None:
        # What `changed` must look at, and whether each was reloaded in place. Mostly it is empty.
        self.suspects: dict[str, bool] = {}
        self._changed: set[str] = set()
        # Edited, and only then imported here. A branch may have imported the older code.
        self._late: set[str] = set()
        self._opened_at = time.time_ns()
        self._stamps = {name: _stamp(name) for name in list(sys.modules)}
        _open.add(self)
        if sys.meta_path[0] is not _Lookout:
            sys.meta_path.insert(0, _Lookout)
        if shell := "IPython" in sys.modules and sys.modules["IPython"].get_ipython():
            shell.events.register("pre_run_cell", _before_cell)  # It ignores a repeat.

    def changed(self) -> list[str]:
        """The modules whose code is new since the last `settle`."""
        while self.suspects:
            name, in_place = self.suspects.popitem()
            if now := _stamp(name):
                before, self._stamps[name] = self._stamps.get(name), now
                if not before and now[0] > self._opened_at:
                    self._late.add(name)
                if (before and now != before) or (in_place and name in self._late):
                    self._changed.add(name)
        self.suspects |= dict.fromkeys(self._changed, False)  # So that it is asked again.
        return sorted(self._changed)

    def settle(self) -> None:
        self._changed.clear()
        self._late.clear()

    def close(self) -> None:
        _open.discard(self)


class _Lookout:
    """A finder that finds nothing. Python asks it about each import and each reload."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if target is not None or name not in sys.modules:
            for reloads in list(_open):
                reloads.suspects[name] = target is not None


def _before_cell(info: object) -> None:
    """Autoreload patches most functions where they are, and asks no finder."""
    if "IPython.extensions.autoreload" in sys.modules:
        for reloads in list(_open):
            reloads.suspects |= dict.fromkeys(sys.modules.keys() - reloads.suspects.keys(), False)


def _stamp(name: str) -> tuple[int, int] | None:
    with suppress(KeyError, AttributeError, TypeError, ValueError, OSError):
        # Asking a lazy module for an attribute would load it.
        scope: dict[str, Any] = object.__getattribute__(sys.modules[name], "__dict__")
        status = os.stat(scope["__file__"])
        return status.st_mtime_ns, status.st_size
    return None
