"""Which members of the user's own classes, modules and objects a step may read.

A member counts if any code that the step reaches reads its name. An object's run-time state does
not: that is what its own methods change, as far as they are reached, and nothing else reads.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import resolve_name
from types import FunctionType, ModuleType
from typing import Any

from anabranch.model.identity.bytecode import Uses
from anabranch.model.identity.kinds import kind_of
from anabranch.model.shipping.origins import is_special


class Members:
    """Is told of owners and of code as a walk meets them, and hands out each member once."""

    def __init__(self) -> None:
        self.owners: dict[int, tuple[str, Any, int]] = {}  # By id, with a label and a number.
        self.imports: set[str] = set()  # The modules that the code imports as it runs.
        self._reads: set[str] = set()
        self._opened: set[str] = set()
        self._uses: list[tuple[str, Uses]] = []  # Each with the qualified name of its class.
        self._states: dict[type, set[str]] = {}  # Worked out from `_uses`.
        self._taken: set[tuple[int, str]] = set()

    def own(self, label: str, owner: object) -> int:
        return self.owners.setdefault(id(owner), (label, owner, len(self.owners)))[2]

    def note(self, fn: FunctionType, uses: Uses) -> None:
        self._reads |= uses.reads
        self._uses.append((fn.__code__.co_qualname.rpartition(".")[0], uses))
        self._states.clear()
        for name in uses.opens:
            value = fn.__globals__.get(name)
            label = value.__name__ if type(value) is ModuleType else name
            self._opened.add(label.rpartition(".")[2])
        for name in uses.imports:
            with suppress(ImportError):  # The call will raise it.
                module = resolve_name(name, fn.__globals__.get("__package__"))
                while module:
                    self.imports.add(module)
                    module = module.rpartition(".")[0]

    def take(self) -> list[tuple[str, str, Any]]:
        """The owner's label, name and value of members not taken yet. No name: a class itself.

        Objects wait for classes and modules, whose code says which of their attributes are state.
        """
        for objects in False, True:
            found = [
                (label, number, name, members.get(name, owner))
                for label, owner, number in self.owners.values()
                if _is_object(owner) is objects
                for members in [self.visible(owner)]
                for name in self._wanted(label, owner, members)
                if (number, name) not in self._taken
            ]
            if found:
                self._taken.update([member[1:3] for member in found])
                return [(label, name, value) for label, _, name, value in sorted(found)]
        return []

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
            changed = (uses.state for home, uses in self._uses if home in bases)
            read = (uses.outside_reads for home, uses in self._uses if home not in bases)
            self._states[cls] = set().union(*changed).difference(*read).union(kind_of(cls).caches)
        return self._states[cls]

    def _wanted(self, label: str, owner: Any, members: Mapping[str, Any]) -> Iterator[str]:
        is_open = label.rpartition(".")[2] in self._opened
        for name in list(members) if is_open else self._reads & members.keys():
            # A package gains a submodule when that is imported, perhaps by the call itself.
            if not is_special(name) and not self._is_imported(members[name], f"{label}.{name}"):
                yield name
        if issubclass(type(owner), type):
            yield from ("", *kind_of(owner).special & members.keys())

    def _is_imported(self, member: object, path: str) -> bool:
        return type(member) is ModuleType and member.__name__ == path and path in self.imports

    def copy(self) -> Members:
        twin = Members()
        for name, part in vars(self).items():
            setattr(twin, name, part.copy())
        return twin


def _is_object(owner: object) -> bool:
    return not issubclass(type(owner), (type, ModuleType))
