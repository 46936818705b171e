"""Whether a fresh process can import a module, class or function, and what a function names."""

from __future__ import annotations

import dis
import inspect
import os
import sys
from collections.abc import Iterator
from functools import cached_property, lru_cache
from importlib.machinery import ModuleSpec
from types import CodeType, FunctionType, ModuleType
from typing import Any, Final

EMPTY: Final = object()  # What an unset global or closure cell holds.
ATOMS: Final = frozenset({type(None), bool, int, float, complex, str, bytes})
_IMMUTABLE_TYPE: Final = 1 << 8
_HEAP_TYPE: Final = 1 << 9


def lookup(module: str, qualname: str) -> Any:
    """What the name stands for now, or `None`. Imports nothing."""
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, part, None)
    return found


def is_importable(thing: Any) -> bool:
    """Whether a process with our `sys.path` gets this module, class or function by its name."""
    if isinstance(thing, ModuleType):
        return sys.modules.get(thing.__name__) is thing and module_is_importable(thing.__name__)
    if isinstance(thing, type) and is_compiled(thing):
        return True
    module = thing.__module__
    name = getattr(thing, "__qualname__", None) or thing.__name__
    return "<" not in name and module_is_importable(module) and lookup(module, name) is thing


def is_compiled(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE


def module_is_importable(name: str) -> bool:
    module = sys.modules.get(name)
    return module is not None and name != "__main__" and _is_on_path(name, id(module))


@lru_cache(maxsize=4096)
def _is_on_path(name: str, _module_id: int) -> bool:
    module = sys.modules[name]
    file = getattr(module, "__file__", None)
    parent = name.rpartition(".")[0]
    if parent and not module_is_importable(parent):
        return False
    if parent and (file is None or module.__name__ != name):
        return True  # Its package puts it there, as `os` does with `os.path`.
    spec = _find_spec(name, getattr(sys.modules[parent], "__path__", []) if parent else None)
    if spec is None or spec.origin is None or file is None or not spec.has_location:
        return spec is not None and (spec.origin == "frozen" or not (file or spec.has_location))
    return os.path.realpath(spec.origin) == os.path.realpath(str(file))


def _find_spec(name: str, path: list[str] | None) -> ModuleSpec | None:
    # `importlib.util.find_spec` would answer from `sys.modules`.
    return next(filter(None, (finder.find_spec(name, path) for finder in sys.meta_path)), None)


@lru_cache(maxsize=4096)
def sentinel_name(sentinel: object) -> str | None:
    """Such as `module:MISSING`, if an importable module holds this very object."""
    for module_name, module in list(sys.modules.items()):
        for name, value in list(vars(module).items()) if type(module) is ModuleType else ():
            if value is sentinel and module_is_importable(module_name):
                return f"{module_name}:{name}"
    return None


def is_generated(fn: FunctionType) -> bool:
    """Whether `dataclass` wrote this method."""
    code = getattr(inspect.unwrap(fn), "__code__", fn.__code__)
    return code.co_qualname.startswith("__create_fn__")


def functions_in(member: Any) -> list[Any]:
    """What a property, class method or static method calls. Empty for anything else."""
    cls = type(member)
    if cls is staticmethod or cls is classmethod:
        return [member.__func__]
    if cls is property:
        return [fn for fn in (member.fget, member.fset, member.fdel) if fn]
    return [member.func] if cls is cached_property else []


def is_special(name: str) -> bool:
    """Whether a class's attribute belongs to Python or to the class's framework."""
    return name[0] == name[-1] == "_" or name == "_abc_impl"


def live_classes() -> list[type]:
    found: dict[int, type] = {}
    waiting: list[type] = [object]
    while waiting:
        subclasses: list[type] = type.__subclasses__(waiting.pop())
        for cls in subclasses:
            if id(cls) not in found:
                found[id(cls)] = cls
                waiting.append(cls)
    return list(found.values())


@lru_cache(maxsize=4096)
def global_names(code: CodeType) -> tuple[str, ...]:
    """The globals that the code names, with those of the functions and classes inside it."""
    uses = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
    names = [op.argval for op in dis.get_instructions(code) if op.opname in uses]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += global_names(constant)
    return tuple(dict.fromkeys(names))


def named_globals(fn: FunctionType) -> dict[str, Any]:
    scope = fn.__globals__
    return {name: scope[name] for name in global_names(fn.__code__) if name in scope}


def closed_over(fn: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:
            yield name, EMPTY
