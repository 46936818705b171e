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
from functools import lru_cache, partial
from weakref import finalize

from anabranch.model import travel
from anabranch.model.errors import AnabranchError, TravelError
from anabranch.model.origins import is_importable, live_classes, lookup
from anabranch.model.passports import namesakes, plain_name, registry

_names: dict[int, str] = {}  # By the id of a live class.


def name_of(cls: type) -> str:
    return _names.get(id(cls)) or _remember(cls, _make_name(cls))


def find(name: str) -> type:
    if "#" in name:
        return _read_out(name)
    return registry.current(name) or _search(name)


def version() -> int:
    """Grows when workers need a new `shipment`. Ask after packing a task and its arguments."""
    return 1 + registry.changes


def shipment() -> bytes:
    with registry.lock:
        at_home = [cls for cls in live_classes() if cls.__module__ in registry.homes]
        bearers = Counter(map(plain_name, at_home))
        for cls in at_home:
            if bearers[plain_name(cls)] == 1 or lookup(cls.__module__, cls.__qualname__) is cls:
                registry.passport(cls)
        parcels = {name: _parcel(cls) for name, cls in list(registry.named.items())}
    return pickle.dumps((registry.process, parcels))


def install(shipment: bytes) -> None:
    driver, parcels = pickle.loads(shipment)
    if driver != registry.process:
        with registry.lock:
            registry.driver = driver
            for name, parcel in parcels.items():
                registry.shipped[name] = partial(_open_parcel, parcel)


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
    if module not in sys.modules and "<locals>" not in qualname:
        try:
            importlib.import_module(module)
        except Exception as error:
            reason = f"importing its module failed ({type(error).__name__}: {error})"
    found = lookup(module, qualname)
    if cls := found if isinstance(found, type) else registry.adopt(name):
        return cls
    if len(namesakes(name)) > 1:
        reason = "several classes have that name"
    raise TravelError(
        f"cannot load a value of class {name}: {reason}. Define the class under that name before "
        "the value is read, at the top level of your script or of a module on `sys.path`."
    )
