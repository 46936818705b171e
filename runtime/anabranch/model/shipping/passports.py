"""Which class is which, for classes that travel by value because they cannot be imported.

Invariant: a process holds one class for each token, so a class that comes home is the original.
A name stands for one class at a time: the one that its module now holds, or else the only local
class that bore it when it was first needed. Any other class is known by its token alone.
"""

from __future__ import annotations

import gc
import itertools
import os
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from anabranch.model.shipping.origins import live_classes, lookup


class Passport(NamedTuple):
    name: str  # "module:qualname"
    issuer: str  # The process that defined the class.
    serial: int
    owns_name: bool


class Registry:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.process = os.urandom(8).hex()
        self.driver: str | None = None  # Set on a worker.
        self.named: dict[str, type] = {}
        self.shipped: dict[str, Callable[[], type]] = {}  # Announced by the driver, not loaded yet.
        self.homes = {"__main__"}  # Modules whose code has travelled by value.
        self.changes = 0  # Grows with every change to what is shipped.
        self._passports: WeakKeyDictionary[type, Passport] = WeakKeyDictionary()
        self._classes: WeakValueDictionary[Passport, type] = WeakValueDictionary()
        self._contested: set[str] = set()
        self._loading: set[str] = set()
        self._serials = itertools.count()

    def forked(self) -> None:
        self.lock, self.process = threading.RLock(), os.urandom(8).hex()

    def passport(self, cls: type) -> Passport:
        return self._passports.get(cls) or self._issue(cls)

    def holder(self, passport: Passport) -> type | None:
        return self._classes.get(passport)

    def admit(self, passport: Passport, cls: type) -> None:
        self._passports.setdefault(cls, passport)
        self._classes[passport] = cls

    def add_home(self, module: str) -> None:
        if module not in self.homes:
            with self.lock:
                self.homes.add(module)
                self.changes += 1

    def current(self, name: str) -> type | None:
        """The class that `name` stands for now, among those loaded or shipped."""
        if name in self.shipped:
            with self.lock:
                if name in self.shipped and name not in self._loading:
                    self._loading.add(name)
                    try:
                        self.named[name] = self.shipped[name]()
                    finally:
                        self._loading.remove(name)
                    del self.shipped[name]
        if self.driver is not None:
            return self.named.get(name)
        return _at_top_level(name) or self.named.get(name)

    def adopt(self, name: str) -> type | None:
        """The only local class of that name, for a value that an earlier run wrote."""
        if self.driver is not None:
            return None
        if len(namesakes(name)) > 1:
            gc.collect()
        found = namesakes(name)
        if len(found) != 1:
            return None
        self.passport(found[0])
        return found[0]

    def _issue(self, cls: type) -> Passport:
        name = plain_name(cls)
        with self.lock:
            if passport := self._passports.get(cls):
                return passport
            owns_name = self.driver is None and self._may_own(name, cls)
            passport = Passport(name, self.process, next(self._serials), owns_name)
            self.admit(passport, cls)
            if owns_name:
                self.named[name] = cls
                self.changes += 1
            return passport

    def _may_own(self, name: str, cls: type) -> bool:
        if "[" in name:
            return False  # Such as `Page[Order]`, which is made on demand: a rerun may lack it.
        if owner := _at_top_level(name):
            return owner is cls
        if name in self.named or name in self._contested:
            return False
        if len(namesakes(name)) > 1:
            self._contested.add(name)
        return name not in self._contested


def plain_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def namesakes(name: str) -> list[type]:
    qualname = name.partition(":")[2]
    return distinct(
        c for c in live_classes() if c.__qualname__ == qualname and plain_name(c) == name
    )


def distinct(found: Iterable[type]) -> list[type]:
    # `dataclass(slots=True)` makes a second class from the first, and both hold the same fields.
    return list({id(vars(cls).get("__dataclass_fields__", cls)): cls for cls in found}.values())


def _at_top_level(name: str) -> type | None:
    module, _, qualname = name.partition(":")
    found = lookup(module, qualname)
    return found if isinstance(found, type) else None


registry = Registry()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=registry.forked)
