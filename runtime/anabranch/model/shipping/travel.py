"""Pickles values and functions for another process, or for this one.

What a fresh process can import goes by name, and the rest by value. Loading never changes a class
that this process defined, and never makes a second copy of one (see `passports`).
"""

from __future__ import annotations

import functools
import io
import marshal
import operator
import pickle
import pkgutil
import sys
from collections.abc import Callable
from enum import Enum
from importlib.util import MAGIC_NUMBER
from types import CodeType, FunctionType, ModuleType
from typing import Any, NewType, TypeVar
from weakref import WeakKeyDictionary

import cloudpickle  # type: ignore[import-untyped]

from anabranch.model.errors import AnabranchError, LimitError, TravelError
from anabranch.model.shipping.blame import a_type, route
from anabranch.model.shipping.origins import is_importable, module_is_importable, sentinel_name
from anabranch.model.shipping.passports import Passport, registry

_by_value = cloudpickle.cloudpickle
CachedFunction: type = type(functools.cache(len))

_definitions: WeakKeyDictionary[type, bytes] = WeakKeyDictionary()
_arriving: list[tuple[dict[Passport, type], bool]] = []  # Loads under way, under the lock.


def dumps(obj: object, what: str) -> bytes:
    """Pickles a value. A class in it is loaded only by a process that lacks that class."""
    return _dump(obj, what, _ValuePickler)


def dumps_code(obj: object, what: str) -> bytes:
    """Pickles code, with its classes as they are now: loading it brings copies up to date."""
    return pickle.dumps(_Call(_load_classes, _dump(obj, what, CodePickler), True))


def loads(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except AnabranchError:
        raise
    except RecursionError:
        raise LimitError("cannot load a value that is nested this deeply. Flatten it.") from None
    except (ImportError, AttributeError) as error:
        raise TravelError(
            f"cannot load a value or function in this process: {error}. Install what is missing "
            "here, put it on `sys.path` before `ab.open`, or name it in `runtime_env`."
        ) from error
    except Exception as error:
        raise TravelError(
            f"cannot load a value or function in this process: {type(error).__name__}: {error}"
        ) from error


def definition(cls: type) -> bytes:
    """The class as it was when first asked for, so that equal values keep equal bytes."""
    if (known := _definitions.get(cls)) is None:
        generic = vars(cls).get("__pydantic_generic_metadata__", {})
        recipe: object = cls
        if generic.get("origin"):
            recipe = _Call(operator.getitem, generic["origin"], generic["args"])
        known = _definitions[cls] = _dump(recipe, f"class {cls.__qualname__}", CodePickler)
    return known


def revive(fields: tuple[str, str, int, bool], pickled: bytes) -> type:
    """This process's class for a passport, loaded from its definition if there is none."""
    passport = Passport(*fields)
    cls = registry.current(passport.name) if passport.owns_name else None
    cls = cls or registry.holder(passport) or _successor(passport)
    if cls is None:
        with registry.lock:
            cls = _load_classes(pickled, False)
            registry.admit(passport, cls)
            _definitions.setdefault(cls, pickled)
    return cls


class _Call:
    """Loads as the result of a call."""

    def __init__(self, fn: Callable[..., object], *args: object) -> None:
        self._call = fn, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _dump(obj: object, what: str, kind: type[CodePickler]) -> bytes:
    file = io.BytesIO()
    pickler = kind(file, protocol=5)
    try:
        pickle.Pickler.dump(pickler, obj)
    except RecursionError:
        raise LimitError(f"{what} is nested too deeply to travel. Flatten it.") from None
    except (LimitError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, TravelError):
            raise TravelError(f"in {what}: {error}") from error
        raise TravelError(
            f"{what}{route(obj, pickler.latest)} ({a_type(pickler.latest)}) cannot travel to "
            f"another process: {error}. Leave it out, or wrap what makes it in "
            "`ab.resource(factory)`, which builds it once on each worker."
        ) from error
    return file.getvalue()


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    latest: object = None  # If pickling fails, this is the part that refused.

    def reducer_override(self, obj: Any) -> Any:
        self.latest = obj
        cls = type(obj)
        if cls is FunctionType:
            if is_importable(obj):
                return NotImplemented
            if not module_is_importable(obj.__module__):
                registry.add_home(obj.__module__)
            return self._dynamic_function_reduce(obj)
        if issubclass(cls, type):
            return super().reducer_override(obj) if is_importable(obj) else self.reduce_class(obj)
        if issubclass(cls, BaseException):
            return _reduce_exception(obj)
        reduce = _REDUCERS.get(cls) or _FOREIGN_REDUCERS.get((cls.__module__, cls.__name__))
        return reduce(obj) if reduce else NotImplemented

    def reduce_class(self, cls: type) -> tuple[Any, ...]:
        make, args, state, *_ = _by_value._dynamic_class_reduce(cls)
        members = {}
        if issubclass(cls, Enum):
            for name, member in cls.__members__.items():  # With aliases, unlike cloudpickle.
                args[3][name], members[name] = member.value, _own_attributes(member)
                state[0].pop(name, None)
        elif "__slots__" in vars(cls) and not issubclass(cls, tuple):
            args[3]["__slots__"] = vars(cls)["__slots__"]  # Or a copy's instances would not fit.
        passport = tuple(registry.passport(cls))
        untracked = (*args[:-2], None, None)
        return _begin_class, (passport, make, untracked), (passport, state, members), *_FINISH


class _ValuePickler(CodePickler):
    def reduce_class(self, cls: type) -> tuple[Any, ...]:
        return revive, (tuple(registry.passport(cls)), definition(cls))


def _own_attributes(member: Enum) -> dict[str, object]:
    """What an enum's `__init__` set, which cloudpickle leaves out."""
    return {name: value for name, value in vars(member).items() if not name.endswith("_")}


def _load_classes(pickled: bytes, refresh: bool) -> Any:
    """Other threads see the new classes only once all of them are whole."""
    with registry.lock:
        made: dict[Passport, type] = {}
        _arriving.append((made, refresh))
        try:
            loaded = pickle.loads(pickled)
        finally:
            _arriving.pop()
        for passport, cls in made.items():
            registry.admit(passport, cls)
            if passport.owns_name:
                registry.named.setdefault(passport.name, cls)
        return loaded


def _begin_class(fields: tuple[Any, ...], make: Callable[..., type], args: tuple[Any, ...]) -> type:
    passport = Passport(*fields)
    made, _ = _arriving[-1]
    cls = made.get(passport) or registry.holder(passport) or _successor(passport)
    if cls is None:
        cls = made[passport] = make(*args)
        cls.__qualname__ = passport.name.partition(":")[2]
    return cls


def _successor(passport: Passport) -> type | None:
    """This run's class, in place of the one that an earlier run had under that name."""
    if not passport.owns_name or passport.issuer == registry.driver:
        return None
    cls = registry.current(passport.name) or registry.adopt(passport.name)
    return cls if cls and registry.passport(cls).issuer != passport.issuer else None


def _finish_class(cls: type, contents: tuple[Any, ...]) -> None:
    fields, state, members = contents
    passport = Passport(*fields)
    made, refresh = _arriving[-1]
    is_copy = passport.issuer == registry.driver and registry.holder(passport) is cls
    if passport in made or (refresh and is_copy):
        _by_value._class_setstate(cls, state)
        for name, attributes in members.items():
            vars(getattr(cls, name)).update(attributes)


_FINISH = (None, None, _finish_class)


def _reduce_exception(error: BaseException) -> Any:
    """Pickle would call `__init__` with `args`, which few hand-written ones accept."""
    cls: Any = type(error)
    if (
        isinstance(cls.__init__, FunctionType)
        and not isinstance(cls.__new__, FunctionType)
        and cls.__reduce__ is BaseException.__reduce__
        and cls.__reduce_ex__ is object.__reduce_ex__
        and not getattr(cls, "__slots__", ())
    ):
        return _make_exception, (cls, error.args), vars(error)
    return NotImplemented


def _make_exception(cls: type[BaseException], args: tuple[object, ...]) -> BaseException:
    return cls.__new__(cls, *args)


def _reduce_code(code: CodeType) -> Any:
    # Unlike cloudpickle's form, this keeps the file's name for tracebacks. Version 2 of the format
    # does not depend on reference counts.
    return _make_code, (MAGIC_NUMBER, sys.version.split()[0], marshal.dumps(code, 2))


def _make_code(magic: bytes, python: str, marshalled: bytes) -> Any:
    if magic != MAGIC_NUMBER:
        raise TravelError(f"cannot load a function that Python {python} pickled. Use that version.")
    return marshal.loads(marshalled)


def _reduce_module(module: ModuleType) -> Any:
    if is_importable(module):
        return NotImplemented
    registry.add_home(module.__name__)
    left_out = ("__builtins__", "__loader__", "__spec__")
    contents = {name: value for name, value in vars(module).items() if name not in left_out}
    return ModuleType, (module.__name__,), contents


def _reduce_cached(fn: Any) -> Any:
    if is_importable(fn):
        return NotImplemented
    return _make_cached, (fn.__wrapped__, fn.cache_parameters()), {"__name__": fn.__name__}


def _make_cached(fn: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(fn)


def _reduce_cached_property(member: functools.cached_property[Any]) -> Any:
    return type(member), (member.func,), {"attrname": member.attrname}  # Its lock stays behind.


def _reduce_type_variable(variable: Any) -> Any:
    if is_importable(variable):
        return NotImplemented
    return _by_value._make_typevar, _by_value._decompose_typevar(variable)


def _reduce_new_type(new: Any) -> Any:
    return NotImplemented if is_importable(new) else (NewType, (new.__name__, new.__supertype__))


def _reduce_sentinel(sentinel: object) -> Any:
    """A bare object has nothing but its identity, which a copy would lose."""
    name = sentinel_name(sentinel)
    return (pkgutil.resolve_name, (name,)) if name else NotImplemented


def _reduce_tracer(tracer: Any) -> Any:
    from opentelemetry.trace import get_tracer

    scope = tracer._instrumentation_scope
    return get_tracer, (scope.name, scope.version, None, scope.schema_url)


# By name, so that their modules need not be imported.
_FOREIGN_REDUCERS = {("opentelemetry.sdk.trace", "Tracer"): _reduce_tracer}
_REDUCERS: dict[Any, Callable[[Any], Any]] = {
    object: _reduce_sentinel,
    CodeType: _reduce_code,
    ModuleType: _reduce_module,
    CachedFunction: _reduce_cached,
    functools.cached_property: _reduce_cached_property,
    TypeVar: _reduce_type_variable,
    NewType: _reduce_new_type,
}
