"""Names for the classes of stored values, and how workers learn those that cannot be imported.

A name is `module:qualname`. The driver ships the classes behind such names that workers cannot
import. A class that has no name to itself, or that a worker defined, is spelled out after a `#`.
"""

from __future__ import annotations

import base64
import importlib
import pickle
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any
from weakref import finalize

from anabranch.model.errors import AnabranchError, TravelError
from anabranch.model.shipping import travel
from anabranch.model.shipping.origins import is_importable, live_classes, lookup, named_globals
from anabranch.model.shipping.passports import distinct, namesakes, plain_name, registry
from anabranch.model.shipping.watch import Watch

_names: dict[int, str] = {}  # By the id of a live class.
_imported: dict[str, tuple[dict[str, Any], str, type]] = {}  # With where each must still be bound.


def name_of(cls: type) -> str:
    return _names.get(id(cls)) or _remember(cls, _make_name(cls))


def find(name: str) -> type:
    known = _imported.get(name)
    if known is not None and known[0].get(known[1]) is known[2]:
        return known[2]  # type: ignore[no-any-return]
    if "#" in name:
        return _read_out(name)
    cls = registry.current(name) or _search(name)
    if name == plain_name(cls) and is_importable(cls):
        _imported[name] = vars(sys.modules[cls.__module__]), cls.__qualname__, cls
    return cls


def version() -> int:
    """Grows when workers need a new `shipment`. Ask after packing a task and its arguments."""
    if not _survey.is_current():
        with registry.lock:
            _survey.update()
    return _survey.version


def shipment() -> bytes:
    with registry.lock:
        _survey.update()
        parcels = {name: _parcel(cls) for name, cls in list(registry.named.items())}
    return pickle.dumps((registry.process, parcels))


def install(shipment: bytes) -> None:
    driver, parcels = pickle.loads(shipment)
    if driver != registry.process:
        with registry.lock:
            registry.driver = driver
            registry.changes += 1
            for name, parcel in parcels.items():
                registry.shipped[name] = partial(_open_parcel, parcel)


class _Survey:
    """Notices, at little cost, a class that was defined or whose methods' globals were rebound."""

    def __init__(self) -> None:
        self.version = 0
        self._changes = -1
        self._sizes: list[tuple[dict[str, Any], int]] = []
        self._bindings: list[tuple[dict[str, Any], str, object]] = []

    def is_current(self) -> bool:
        for scope, size in self._sizes:
            if len(scope) != size:
                return False
        return self._is_bound_as_before()

    def update(self) -> None:
        homes = [sys.modules[home] for home in registry.homes if home in sys.modules]
        sizes = [(vars(home), len(vars(home))) for home in homes]
        for home in homes:
            for value in list(vars(home).values()):
                if issubclass(type(value), type) and value.__module__ == home.__name__:
                    _enrol(value)
        if not self._is_bound_as_before():
            _enrol_local_classes()
            bindings = {
                (id(scope), name): (scope, name, scope.get(name))
                for scope, name in _names_that_matter()
            }
            self.version += 1
            self._bindings, self._changes = list(bindings.values()), registry.changes
        self._sizes = sizes

    def _is_bound_as_before(self) -> bool:
        for scope, name, value in self._bindings:
            if scope.get(name) is not value:
                return False
        return self._changes == registry.changes


_survey = _Survey()


def _enrol(cls: type) -> None:
    if not is_importable(cls):
        passport = registry.passport(cls)
        if passport.owns_name and lookup(cls.__module__, cls.__qualname__) is cls:
            registry.named[passport.name] = cls


def _enrol_local_classes() -> None:
    """A value from an earlier run may need a class that nothing in this run has mentioned."""
    at_home = distinct(filter(_is_at_home, live_classes()))
    bearers = Counter(map(plain_name, at_home))
    for cls in at_home:
        if bearers[plain_name(cls)] == 1 or lookup(cls.__module__, cls.__qualname__) is cls:
            _enrol(cls)


def _is_at_home(cls: type) -> bool:
    module = vars(cls).get("__module__")
    return isinstance(module, str) and module in registry.homes


def _names_that_matter() -> Iterator[tuple[dict[str, Any], str]]:
    yield sys.modules, "__main__"
    for cls in list(registry.named.values()):
        if home := sys.modules.get(cls.__module__):
            yield vars(home), cls.__qualname__.partition(".")[0]
        for fn in Watch(cls).functions():
            yield from ((fn.__globals__, name) for name in named_globals(fn))


def _parcel(cls: type) -> bytes | str:
    try:
        return travel.dumps_code(cls, f"class {cls.__qualname__}")
    except AnabranchError as error:
        return str(error)


def _open_parcel(parcel: bytes | str) -> type:
    if isinstance(parcel, str):
        raise TravelError(parcel)
    cls: type = travel.loads(parcel)
    return cls


def _remember(cls: type, name: str) -> str:
    if id(cls) not in _names:
        _names[id(cls)] = name
        finalize(cls, _names.pop, id(cls), None)
    return name


def _make_name(cls: type) -> str:
    if is_importable(cls):
        return plain_name(cls)
    passport = registry.passport(cls)
    if passport.owns_name:
        return passport.name
    spelled = base64.b64encode(zlib.compress(travel.dumps(cls, f"class {cls.__qualname__}")))
    return f"{passport.name}#{spelled.decode()}"


@lru_cache(maxsize=256)
def _read_out(name: str) -> type:
    cls: type = travel.loads(zlib.decompress(base64.b64decode(name.partition("#")[2])))
    _remember(cls, name)
    return cls


def _search(name: str) -> type:
    module, _, qualname = name.partition(":")
    reason = "this process has no such class"
    found = lookup(module, qualname)
    if found is None and "<locals>" not in qualname:
        try:
            importlib.import_module(module)  # Even if loaded: a thread may be halfway through.
            found = lookup(module, qualname)
        except Exception as error:
            reason = f"importing its module failed ({type(error).__name__}: {error})"
    if cls := found if isinstance(found, type) else registry.adopt(name):
        return cls
    if len(namesakes(name)) > 1:
        reason = "several classes have that name"
    raise TravelError(
        f"cannot load a value of class {name}: {reason}. Define the class under that name before "
        "the value is read, at the top level of your script or of a module on `sys.path`."
    )
