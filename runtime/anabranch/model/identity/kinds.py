"""Whose code something is, and which classes hold plain data."""

from __future__ import annotations

import os
import sys
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property, lru_cache
from pathlib import PurePath
from re import Pattern
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, Final, NamedTuple

from anabranch.model.identity.bytecode import facts_of, hash_of
from anabranch.model.shipping.origins import functions_in, is_generated, is_special
from anabranch.model.shipping.travel import CachedFunction

_STANDARD_LIBRARY: Final = os.path.dirname(os.__file__) + os.sep

# By name, so that none of their modules has to be imported.
_PLAIN: Final = {
    "builtins": "int float complex str bytes bytearray tuple list dict set frozenset range slice "
    "ellipsis mappingproxy method builtin_function_or_method method_descriptor "
    "dict_keys dict_values dict_items",
    "argparse": "Namespace",
    "array": "array",
    "collections": "deque ChainMap UserDict UserList UserString",
    "datetime": "date time timedelta tzinfo",
    "decimal": "Decimal",
    "enum": "Enum",
    "fractions": "Fraction",
    "functools": "partial partialmethod",
    "ipaddress": "_IPAddressBase",
    "msgspec": "Struct",
    "numpy": "ndarray generic dtype ufunc",
    "operator": "itemgetter attrgetter methodcaller",
    "pathlib": "PurePath",
    "pydantic": "BaseModel",
    "re": "Pattern",
    "string": "Template",
    "types": "SimpleNamespace GenericAlias UnionType",
    "typing": "_Final TypeVar NewType",
    "uuid": "UUID",
}
_OPAQUE: Final = {"pandas": "DataFrame Series Index", "pydantic": "_BaseUrl"}
_PASSIVE: Final = ("abc", "builtins", "typing")  # Their classes call no methods but special ones.
_LOCKS: Final = {
    "_thread": "lock RLock",
    "asyncio": "Lock Semaphore",
    "threading": "Semaphore",
}

_FIXED: Final = (tuple, BuiltinFunctionType, Enum, date, timedelta, Decimal, PurePath, Pattern)


class Kind(NamedTuple):
    is_plain: bool
    is_fixed: bool  # An instance never changes which parts it has.
    is_opaque: bool  # It is plain data, though made of parts that are not.
    is_lock: bool
    methods: bytes  # A digest of the code in the class's own body.
    implicit: frozenset[str]  # Its methods that Python, or a library base, may call unnamed.
    slots: tuple[Any, ...]
    caches: dict[str, bool]  # Its cached properties, and whether a library wrote each.


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


@lru_cache(maxsize=4096)
def is_library(module: str | None, file: str | None = None) -> bool:
    package = package_of(module)
    if package in ("__main__", "anabranch"):
        return package == "anabranch"
    file = file or getattr(sys.modules.get(package), "__file__", None)
    file = file or getattr(sys.modules.get(str(module)), "__file__", None)
    if file is None:
        return package in sys.stdlib_module_names
    return file.startswith(_STANDARD_LIBRARY) or "site-packages" in file or "dist-packages" in file


def is_library_function(value: Any) -> bool:
    return type(value) is BuiltinFunctionType and isinstance(value.__self__, ModuleType | None)


@lru_cache(maxsize=1024)
def kind_of(cls: type) -> Kind:
    is_opaque = _is_listed(cls, _OPAQUE)
    is_record = hasattr(cls, "__dataclass_fields__") or hasattr(cls, "__attrs_attrs__")
    is_plain = is_opaque or is_record or _is_listed(cls, _PLAIN)
    methods = sorted(
        (name, facts_of(fn.__code__).digest)
        for name, member in list(vars(cls).items())
        for fn in _written_functions(member)
    )
    is_fixed = issubclass(cls, _FIXED) and (not cls.__dictoffset__ or issubclass(cls, Enum))
    is_lock = _is_listed(cls, _LOCKS)
    is_extension = any(
        base.__module__ not in _PASSIVE and is_library(base.__module__) for base in cls.__mro__[1:]
    )
    implicit = frozenset(name for name, _ in methods if is_extension or is_special(name))
    members = [pair for base in cls.__mro__ for pair in list(vars(base).items())]
    slots = tuple(member for _, member in members if type(member) is MemberDescriptorType)
    caches = {
        name: not _written_functions(member)
        for name, member in reversed(members)
        if type(member) is cached_property
    }
    return Kind(is_plain, is_fixed, is_opaque, is_lock, hash_of(methods), implicit, slots, caches)


def is_lock(value: object) -> bool:
    cls: Any = type(value)
    return kind_of(cls).is_lock


def unwrap(value: Any) -> Any:
    """Looks through `ab.step` and `functools.cache`, which do not change a result."""
    while type(value) is CachedFunction or (
        type(value) is FunctionType
        and "__wrapped__" in value.__dict__
        and package_of(value.__globals__.get("__name__")) == "anabranch"
    ):
        value = vars(value)["__wrapped__"]
    return value


def _is_listed(cls: type, names: dict[str, str]) -> bool:
    return any(
        base.__name__ in names.get(package_of(base.__module__), "").split() for base in cls.__mro__
    )


def _written_functions(member: Any) -> list[FunctionType]:
    found = []
    for fn in functions_in(member) or [member]:
        while type(fn) is FunctionType and "__wrapped__" in vars(fn):
            fn = vars(fn)["__wrapped__"]
        if type(fn) is FunctionType and not is_generated(fn):
            scope = fn.__globals__
            if not is_library(scope.get("__name__"), scope.get("__file__")):
                found.append(fn)
    return found
