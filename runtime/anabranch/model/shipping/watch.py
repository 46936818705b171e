"""Tells cheaply whether something would still pickle as it did.

A watch may report a change where there was none, never the reverse. It holds no function, class
or container strongly, so a cache of watches keeps nothing alive.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any, Final
from weakref import ref

from anabranch.model.shipping.origins import (
    ATOMS,
    EMPTY,
    closed_over,
    functions_in,
    global_names,
    is_generated,
    is_importable,
    is_special,
)
from anabranch.model.shipping.travel import CodePickler

_DEFINITIONS: Final = (FunctionType, type, ModuleType)
_CONTAINERS: Final = frozenset({list, dict, set, bytearray})

# A value is unchanged if it is the first item, or else if the second, a test, accepts it.
Mark = tuple[object, Callable[[Any], bool]]


class Probe(CodePickler):
    """Pickles data as it would travel, but functions, classes and modules by their address."""

    def __init__(self, value: object) -> None:
        file = io.BytesIO()
        super().__init__(file, protocol=5)
        self.definitions: list[Any] = []
        self.is_builtin = True  # Nothing but numbers, strings and built-in containers.
        self.dump(value)
        self.pickled = file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        self.is_builtin = False
        if issubclass(type(obj), _DEFINITIONS):
            self.definitions.append(obj)
            return id, (id(obj),)
        return super().reducer_override(obj)

    def containers(self) -> set[int]:
        return {key for key, (_, value) in self.memo.copy().items() if type(value) in _CONTAINERS}


class Watch:
    def __init__(self, root: object) -> None:
        self.containers: set[int] = set()  # The ids of the lists, dicts and sets within.
        self._reached: dict[int, ref[Any]] = {}
        self._waiting: list[Any] = []
        self._checks: list[tuple[ref[Any], Callable[[Any], bool]]] = []
        self._root: Callable[[Any], bool]
        if type(root) is FunctionType and not is_importable(root):
            self._root = self._watch_function(root)
        else:
            self._root = _test(self._mark(root))
        while self._waiting:
            found = self._waiting.pop()
            watch = self._watch_function if type(found) is FunctionType else self._watch_namespace
            self._checks.append((ref(found), watch(found)))
        # Whether what is given, the root or its twin, would pickle as the root did.
        self.holds = _all_hold(self._root, self._checks) if self._checks else self._root

    def reaches(self, definition: object) -> bool:
        return id(definition) in self._reached

    def functions(self) -> Iterator[FunctionType]:
        return (fn for found in self._reached.values() if type(fn := found()) is FunctionType)

    def _reach(self, definition: Any) -> None:
        if id(definition) not in self._reached and not is_importable(definition):
            self._reached[id(definition)] = ref(definition)
            self._waiting.append(definition)

    def _mark(self, value: Any) -> Mark:
        cls = type(value)
        if value is EMPTY or _is_constant(value):
            return value, _never
        if issubclass(cls, _DEFINITIONS):
            if is_importable(value):
                return value, _never
            self._reach(value)
            return _NOTHING, _is(value)
        if issubclass(cls, Enum):
            self._reach(cls)
            return _NOTHING, _is(value) if cls.__weakrefoffset__ else _pickles_as(Probe(value))
        if inner := functions_in(value):
            marks = [self._mark(fn) for fn in inner]
            return _NOTHING, lambda now: type(now) is cls and _match(functions_in(now), marks)
        try:
            probe = Probe(value)
        except Exception:
            return _NOTHING, _never  # Pickling it for real will say what is wrong.
        self.containers |= probe.containers()
        for definition in probe.definitions:
            self._reach(definition)
        return _NOTHING, _pickles_as(probe)

    def _watch_function(self, fn: FunctionType) -> Callable[[Any], bool]:
        code, scope, title = fn.__code__, fn.__globals__, fn.__name__
        named = [(name, *self._mark(scope.get(name, EMPTY))) for name in global_names(code)]
        cells = [(index, *self._mark(value)) for index, (_, value) in enumerate(closed_over(fn))]
        has_extras = bool(fn.__defaults__ or fn.__kwdefaults__ or fn.__dict__)
        extras = [self._mark(value) for value in _extras(fn)]

        def holds(now: Any) -> bool:
            if now.__code__ is not code or now.__name__ is not title:
                return False
            scope = now.__globals__
            for name, same, test in named:
                if (value := scope.get(name, EMPTY)) is not same and not test(value):
                    return False
            for index, same, test in cells:
                try:
                    value = now.__closure__[index].cell_contents
                except ValueError:
                    value = EMPTY
                if value is not same and not test(value):
                    return False
            if has_extras or now.__defaults__ or now.__kwdefaults__ or now.__dict__:
                return _match(_extras(now), extras)
            return True

        return holds

    def _watch_namespace(self, owner: type | ModuleType) -> Callable[[Any], bool]:
        for base in owner.__bases__ if isinstance(owner, type) else ():
            self._reach(base)
        names, size = _own_names(owner), len(vars(owner))
        members = [(name, *self._mark(vars(owner)[name])) for name in names]

        def holds(now: Any) -> bool:
            scope = now.__dict__
            for name, same, test in members:
                if (value := scope.get(name, EMPTY)) is not same and not test(value):
                    return False
            nonlocal size
            if len(scope) != size and _own_names(now) == names:
                size = len(scope)  # Python caches things in a class as it is used.
            return len(scope) == size

        return holds


_NOTHING: Final = object()


def _all_hold(
    root: Callable[[Any], bool], checks: list[tuple[ref[Any], Callable[[Any], bool]]]
) -> Callable[[Any], bool]:
    def holds(now: Any) -> bool:
        for found, check in checks:
            if (definition := found()) is None or not check(definition):
                return False
        return root(now)

    return holds


def _is_constant(value: object) -> bool:
    return type(value) in ATOMS or (
        (type(value) is tuple or type(value) is frozenset) and ATOMS.issuperset(map(type, value))
    )


def _never(value: object) -> bool:
    return False


def _is(value: object) -> Callable[[object], bool]:
    found = ref(value)
    return lambda now: now is found() and now is not None


def _test(mark: Mark) -> Callable[[object], bool]:
    same, test = mark
    return lambda now: now is same or test(now)


def _match(values: list[Any], marks: list[Mark]) -> bool:
    if len(values) != len(marks):
        return False
    for value, (same, test) in zip(values, marks, strict=True):
        if value is not same and not test(value):
            return False
    return True


def _pickles_as(probe: Probe) -> Callable[[object], bool]:
    pickled, is_builtin = probe.pickled, probe.is_builtin

    def test(now: object) -> bool:
        try:
            return (pickle.dumps(now, 5) if is_builtin else Probe(now).pickled) == pickled
        except Exception:
            return False

    return test


def _extras(fn: FunctionType) -> list[Any]:
    extras = [*(fn.__defaults__ or ())]
    for named in (fn.__kwdefaults__ or {}, fn.__dict__):
        extras += (EMPTY, *named, *named.values())
    return extras


def _own_names(owner: type | ModuleType) -> list[str]:
    return [
        name
        for name, value in list(vars(owner).items())
        if not is_special(name) or (type(value) is FunctionType and not is_generated(value))
    ]
