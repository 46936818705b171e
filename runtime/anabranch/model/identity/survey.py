"""Tells cheaply whether a walk would still give the same digests."""

from __future__ import annotations

from itertools import repeat
from operator import is_

from anabranch.model.identity.bytecode import facts_of
from anabranch.model.identity.walk import Walk, items_of
from anabranch.model.shipping.origins import EMPTY, closed_over


class Survey:
    """Holds for as long as every name and container that a finished walk met is as it was."""

    def __init__(self, walk: Walk) -> None:
        self._functions = [(fn, facts_of(fn.__code__).globals) for fn in walk.followed]
        self._members = walk.members
        self._containers = walk.containers
        self._bound = self._bindings()

    def holds(self) -> bool:
        for container, items in self._containers:
            if not _are_same(items_of(container), items):
                return False
        return _are_same(self._bindings(), self._bound)

    def _bindings(self) -> list[object]:
        bound: list[object] = []
        for fn, names in self._functions:
            bound += (fn.__code__, fn.__defaults__, fn.__kwdefaults__, *fn.__dict__.values())
            bound += map(fn.__globals__.get, names, repeat(EMPTY))
            if fn.__closure__:
                bound += [value for _, value in closed_over(fn)]
        for _, owner, _ in self._members.owners.values():
            bound += (type(owner), *self._members.visible(owner).values())
        return bound


def _are_same(now: list[object], then: list[object]) -> bool:
    return len(now) == len(then) and all(map(is_, now, then))
