"""Functions as they travel: pickled once, and again only when what they carry has changed.

Closures and partials made in a loop differ only in a few values. Their common core is pickled and
loaded once, and those values go beside it.
"""

from __future__ import annotations

import hashlib
import inspect
import pickle
import threading
from collections.abc import Callable, Hashable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, Final, Generic, NamedTuple, TypeVar
from weakref import ref

import msgspec

from anabranch.model.errors import UsageError
from anabranch.model.shipping import travel
from anabranch.model.shipping.origins import ATOMS, closed_over, is_importable
from anabranch.model.shipping.passports import registry
from anabranch.model.shipping.watch import Probe, Watch

V = TypeVar("V")

_CACHED_MAX: Final = 1024
_CACHED_BYTES_MAX: Final = 256 * 2**20
# A core outlives the functions that it came from, so only small ones are kept.
_CORE_BYTES_MAX: Final = 2**20
_LOOSE: Final = ATOMS | {tuple, list, dict, set, frozenset}


class Code(msgspec.Struct, array_like=True, frozen=True, gc=False):
    digest: bytes  # Of `pickled`.
    name: str  # The label in logs and traces.
    kind: str  # The same for all closures of one definition.
    is_async: bool
    pickled: bytes


def pack(fn: Callable[..., Any]) -> Code:
    known = _packed.get(id(fn))
    if known is not None and known[0](fn):
        return known[1]
    return _pack_anew(fn, known[1] if known else None)


def unpack(code: Code) -> Callable[..., Any]:
    return _load(code.digest, code.pickled)


class _Cache(dict[Hashable, V], Generic[V]):
    """Drops its oldest entries when there are too many, or they are too large."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A function can die, and be dropped, at any point.
        self._sizes: dict[Hashable, int] = {}
        self._total = 0

    def put(self, key: Hashable, value: V, size: int) -> None:
        with self._lock:
            self.drop(key)
            while self and (len(self) >= _CACHED_MAX or self._total + size > _CACHED_BYTES_MAX):
                for oldest in list(self)[: len(self) // 4 + 1]:
                    self.drop(oldest)
            self[key], self._sizes[key] = value, size
            self._total += size

    def drop(self, key: Hashable, _dead: object = None) -> None:
        with self._lock:
            size = self._sizes.pop(key, 0)
            self._total -= size
            self.pop(key, None)


class _Core(NamedTuple):
    watch: Watch
    code: Code


_packed: _Cache[tuple[Callable[[Any], bool], Code, ref[Any]]] = _Cache()  # By id, while it lives.
_cores: _Cache[_Core] = _Cache()
_loaded: _Cache[tuple[int, Callable[..., Any]]] = _Cache()


def _pack_anew(fn: Callable[..., Any], before: Code | None) -> Code:
    if not callable(fn):
        raise UsageError(
            f"expected a function, not {fn!r:.80}. Pass the function itself, without calling it."
        )
    # Most closures and partials are used once, so one earns a watch by coming back.
    watch = Watch(fn) if before else None
    if (code := _pack_in_parts(fn)) is None:
        watch, code = _whole(fn)
    if before and before.digest == code.digest:
        code = before
    if type(fn).__weakrefoffset__:
        holds = watch.holds if watch else _unwatched
        life = ref(fn, partial(_packed.drop, id(fn)))
        _packed.put(id(fn), (holds, code, life), len(code.pickled))
    return code


def _unwatched(fn: object) -> bool:
    return False


def _whole(fn: Callable[..., Any], role: str = "whole") -> _Core:
    inner = _innermost(fn)
    home = (id(fn.__globals__), is_importable(fn)) if type(fn) is FunctionType else None
    key = role, type(fn).__name__, id(getattr(inner, "__code__", inner)), home
    core = _cores.get(key)
    if core is None or not core.watch.holds(fn):
        name, kind, is_async = describe(fn)
        watch = Watch(fn)  # First, so that a change made meanwhile is noticed next time.
        pickled = travel.dumps_code(fn, f"function {name}")
        core = _Core(watch, Code(_digest(pickled), name, kind, is_async, pickled))
        if len(pickled) <= _CORE_BYTES_MAX:
            _cores.put(key, core, len(pickled))
    return core


def _pack_in_parts(fn: Any) -> Code | None:
    """`None` if it has no loose values, or they cannot be parted from the rest."""
    loose: tuple[Any, ...]
    if type(fn) is partial and not fn.__dict__:
        loose = fn.args, fn.keywords
        values = [*fn.args, *fn.keywords.values()]
    elif type(fn) is FunctionType and "<" in fn.__qualname__:
        cells = {i: v for i, (_, v) in enumerate(closed_over(fn)) if type(v) in _LOOSE}
        loose = cells, fn.__defaults__, fn.__kwdefaults__
        values = [*cells.values(), *(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
    else:
        return None
    if not values or (containers := _containers_in(values)) is None:
        return None
    bare = fn.func if type(fn) is partial else _join_closure(fn, dict.fromkeys(cells), None, None)
    watch, core = _whole(bare, "core")
    # A list that is in both parts would arrive as two lists, and likewise the function itself.
    if watch.reaches(fn) or not watch.containers.isdisjoint(containers):
        return None
    pickled = pickle.dumps((core.digest, core.pickled, type(fn) is partial, loose))
    return Code(_digest(pickled), core.name, core.kind, core.is_async, pickled)


def _containers_in(values: list[object]) -> set[int] | None:
    """`None` unless they are all built-in data."""
    if ATOMS.issuperset(map(type, values)):
        return set()
    try:
        probe = Probe(values)
    except Exception:
        return None  # Pickling it whole will say what is wrong.
    return probe.containers() - {id(values)} if probe.is_builtin else None


def _join(digest: bytes, pickled: bytes, is_partial: bool, loose: Any) -> Callable[..., Any]:
    core = _load(digest, pickled)
    return partial(core, *loose[0], **loose[1]) if is_partial else _join_closure(core, *loose)


def _join_closure(
    fn: Any, cells: dict[int, object], defaults: Any, keyword_defaults: Any
) -> FunctionType:
    closure = list(fn.__closure__ or ())
    for index, value in cells.items():
        closure[index] = CellType(value)
    twin = FunctionType(fn.__code__, fn.__globals__, fn.__name__, defaults, tuple(closure))
    twin.__kwdefaults__, twin.__dict__ = keyword_defaults, fn.__dict__
    twin.__module__, twin.__qualname__, twin.__doc__ = fn.__module__, fn.__qualname__, fn.__doc__
    twin.__annotations__ = fn.__annotations__
    return twin


def _load(digest: bytes, pickled: bytes) -> Callable[..., Any]:
    # After a shipment, loading again sets the function's classes as it knew them.
    known = _loaded.get(digest)
    if known is None or known[0] != registry.changes:
        changes, loaded = registry.changes, travel.loads(pickled)
        known = changes, _join(*loaded) if type(loaded) is tuple else loaded
        _loaded.put(digest, known, len(pickled))
    return known[1]


def _digest(pickled: bytes) -> bytes:
    return hashlib.sha256(pickled).digest()[:16]


def _innermost(fn: Any) -> Any:
    """The function behind a partial, a method or a callable object."""
    while issubclass(type(fn), (partial, MethodType)):
        fn = fn.func if isinstance(fn, partial) else fn.__func__
    call = inspect.getattr_static(type(fn), "__call__") if type(fn) is not FunctionType else None
    return call if type(call) is FunctionType and not isinstance(fn, type) else fn


def describe(fn: Any) -> tuple[str, str, bool]:
    """Its name, its kind and whether it is async, as in `Code`. Refuses a generator function."""
    inner = _innermost(fn)
    qualname = getattr(inner, "__qualname__", type(inner).__qualname__)
    name = getattr(inner, "__name__", qualname)
    if name == "__call__":
        name = qualname.removesuffix(".__call__").rpartition(".")[2]
    if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
        raise UsageError(
            f"{name} is a generator function, so calling it would run none of its code. "
            "Return a list instead of yielding."
        )
    kind = f"{getattr(inner, '__module__', '')}:{qualname}"
    if code := getattr(inspect.unwrap(inner), "__code__", None):
        kind += f":{code.co_firstlineno}"
        if name == "<lambda>":  # Several can share a line.
            kind += f":{max((column or 0) for *_, column, _ in code.co_positions())}"
    return name, kind, inspect.iscoroutinefunction(inner)
