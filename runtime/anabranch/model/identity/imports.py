"""The user's own modules that a step imports as it runs.

Only running the step shows which of its `import` statements it reaches, so they are no part of a
call's key. What it read from them is digested after the call, and checked before a reuse. That
check imports only what was loaded when the call finished, and never a library.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Final, NamedTuple

from anabranch.model.identity.kinds import package_of
from anabranch.model.identity.survey import Survey
from anabranch.model.identity.walk import Graph, Walk

_LABEL: Final = "import "


class _Reading(NamedTuple):
    parts: dict[str, bytes]
    survey: Survey | None
    modules: dict[str, object]  # What `sys.modules` had for each name that the code imports.


class Imports:
    """Carries on from a finished walk. `digest` says what counts of the graph that it adds."""

    def __init__(self, walk: Walk, wants_data: bool, digest: Callable[[Graph], bytes]) -> None:
        self._home, self._members = walk.home, walk.members
        self._wants_data, self._digest = wants_data, digest
        self._latest: _Reading | None = None

    def parts(self) -> dict[str, bytes]:
        """One digest, under a label such as `import config tools`. Empty if none is loaded."""
        latest = self._latest
        if latest is None or not _is_current(latest):
            latest = self._latest = self._read(sys.modules.get)
        return latest.parts

    def are_as_in(self, recorded: dict[str, bytes]) -> bool:
        parts = {label: part for label, part in recorded.items() if label.startswith(_LABEL)}
        names = [name for label in parts for name in label.split()[1:]]
        try:
            if not parts or parts == self.parts():
                return True
            return parts == self._read(names.__contains__).parts
        except Exception:
            return False  # The call will meet whatever is wrong with the module.

    def _read(self, is_wanted: Callable[[str], object]) -> _Reading:
        walk, graph = Walk(self._home, self._members.copy()), Graph(self._wants_data)
        modules: dict[str, object] = {}
        ours = []
        while names := sorted(walk.members.imports - modules.keys()):
            for name in names:
                # Even if it is loaded: a thread may be halfway through.
                modules[name] = module = import_module(name) if is_wanted(name) else None
                if isinstance(module, ModuleType) and walk.is_ours(vars(module)):
                    ours.append(name)
                    walk.members.own(name, module)
            walk.finish(graph)
        parts = {_LABEL + " ".join(sorted(ours)): self._digest(graph)} if ours else {}
        return _Reading(parts, None if walk.is_volatile else Survey(walk), modules)


def may_import(walk: Walk) -> bool:
    """Whether the code imports from any package that is not known to be a library."""
    packages = (sys.modules.get(package_of(name)) for name in walk.members.imports)
    return any(package is None or walk.is_ours(vars(package)) for package in packages)


def _is_current(reading: _Reading) -> bool:
    for name, module in reading.modules.items():
        if sys.modules.get(name) is not module:
            return False
    return reading.survey is not None and reading.survey.holds()
