"""Which members of the user's own classes, modules and objects a step may read.

A member counts if any code that the step reaches reads its name. An object's run-time state does
not: that is what its own methods change, as far as they are reached, and nothing else reads.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import resolve_name
from itertools import filterfalse
from types import FunctionType, ModuleType
from typing import Any, Final

from anabranch.model.identity.kinds import kind_of
from anabranch.model.identity.uses import Uses
from anabranch.model.shipping.origins import is_special

# Special names that hold what the user wrote, and not where it was loaded from.
_DESCRIPTIVE: Final = frozenset({"__doc__", "__version__", "__wrapped__"})
_LABEL_LENGTH_MAX: Final = 200  # A label is a path, which grows along a chain of objects.


class Members:
    """Is told of owners and of code as a walk meets them, and hands out each member once."""

    def __init__(self) -> None:
        self.owners: dict[int, tuple[str, Any, int]] = {}  # By id, with a label and a number.
        self.imports: set[str] = set()  # The modules that the code imports as it runs.
        self._reads: set[str] = set()
        self._opened: set[str] = set()
        self._uses: set[tuple[str, str, Uses]] = set()  # With the function's class and name.
        self._states: dict[type, set[str]] = {}  # Worked out from `_uses`.
        self._taken: set[tuple[int, str]] = set()
        self._unsearched: set[int] = set()  # Owners that may have members left to take.

    def own(self, label: str, owner: object) -> None:
        if id(owner) not in self.owners:
            self.owners[id(owner)] = label[-_LABEL_LENGTH_MAX:], owner, len(self.owners)
            self._unsearched.add(id(owner))

    def note(self, fn: FunctionType, uses: Uses) -> None:
        cls, _, method = fn.__code__.co_qualname.rpartition(".")
        if (cls, method, uses) not in self._uses:
            self._uses.add((cls, method, uses))
            self._reads |= uses.reads
            self._unsearched.update(self.owners)
            self._states.clear()
        for name in uses.opens:
            self._open(cls if name in ("self", "cls") else name, fn.__globals__)
        for name in uses.imports:
            with suppress(ImportError):  # The call will raise it.
                module = resolve_name(name, fn.__globals__.get("__package__"))
                while module:
                    self.imports.add(module)
                    module = module.rpartition(".")[0]

    def _open(self, name: str, scope: dict[str, Any]) -> None:
        value = sys.modules.get(scope.get("__name__", "")) if name == "globals" else scope.get(name)
        if type(value) is ModuleType:
            if vars(value) is scope:
                self.own(value.__name__, value)
            name = value.__name__
        self._opened.add(name.rpartition(".")[2])

    def take(self) -> list[tuple[str, str, Any]]:
        """The owner's label, name and value of members not taken yet. No name: a class itself.

        Objects wait for classes and modules, whose code says which of their attributes are state.
        """
        found: list[tuple[str, int, str, Any]] = []
        while self._unsearched and not found:
            with_code = {key for key in self._unsearched if not _is_object(self.owners[key][1])}
            for key in with_code or list(self._unsearched):
                self._unsearched.remove(key)
                label, owner, number = self.owners[key]
                members = self.visible(owner)
                for name in self._wanted(label, owner, members):
                    if (number, name) not in self._taken:
                        self._taken.add((number, name))
                        found.append((label, number, name, members.get(name, owner)))
        return [(label, name, value) for label, _, name, value in sorted(found)]

    def visible(self, owner: object) -> Mapping[str, Any]:
        """Its members, less an object's state."""
        if not _is_object(owner):
            return vars(owner)
        cls: Any = type(owner)
        members = dict(getattr(owner, "__dict__", {})) if cls.__dictoffset__ else {}
        for slot in kind_of(cls).slots:
            with suppress(AttributeError):
                members[slot.__name__] = slot.__get__(owner)
        for name in self._state_of(cls):
            members.pop(name, None)
        return members

    def _state_of(self, cls: Any) -> set[str]:
        if cls not in self._states:
            bases = {base.__qualname__ for base in cls.__mro__}
            # A method that was taken though nothing names it may be a setter that is never called.
            taken = {name for _, name in self._taken if name and not is_special(name)}
            unsure = taken - self._reads
            methods = [(name, uses) for home, name, uses in self._uses if home in bases]
            changed = (uses.state for name, uses in methods if name not in unsure)
            read = (uses.outside_reads for home, _, uses in self._uses if home not in bases)
            self._states[cls] = set().union(*changed).difference(*read).union(kind_of(cls).caches)
        return self._states[cls]

    def _wanted(self, label: str, owner: Any, members: Mapping[str, Any]) -> list[str]:
        read = self._reads & members.keys()
        is_open = self._opened and self._is_open(label, owner)
        names = {*filterfalse(is_special, list(members) if is_open else read), *read & _DESCRIPTIVE}
        if issubclass(type(owner), type):
            return ["", *names, *kind_of(owner).implicit & members.keys()]
        # A package gains a submodule when that is imported, perhaps by the call itself.
        return [name for name in names if not self._is_imported(members[name], f"{label}.{name}")]

    def _is_open(self, label: str, owner: Any) -> bool:
        bases = (owner if issubclass(type(owner), type) else type(owner)).__mro__
        names = [label.rpartition(".")[2], *(base.__name__ for base in bases)]
        return not self._opened.isdisjoint(names)

    def _is_imported(self, member: object, path: str) -> bool:
        return type(member) is ModuleType and member.__name__ == path and path in self.imports

    def copy(self) -> Members:
        twin = Members()
        for name, part in vars(self).items():
            setattr(twin, name, part.copy())
        return twin


def _is_object(owner: object) -> bool:
    return not issubclass(type(owner), (type, ModuleType))
