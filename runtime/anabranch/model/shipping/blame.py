"""Says where, inside something that could not be pickled, the part at fault is."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from anabranch.model.shipping.origins import ATOMS, closed_over, is_importable, named_globals


def a_type(value: object) -> str:
    """Such as `a _thread.lock`."""
    cls = type(value)
    return f"a {cls.__module__}.{cls.__qualname__}".replace(" builtins.", " ")


def route(root: object, culprit: object) -> str:
    """Such as `, through its global 'client' at ._lock`. Empty if there is no way to tell."""
    seen = {id(root)}
    waiting: deque[tuple[object, Any]] = deque([(root, None)])
    while waiting:
        value, trail = waiting.popleft()
        if value is culprit:
            return _spell(trail)
        for label, part in _parts(value):
            if type(part) not in ATOMS and id(part) not in seen:
                seen.add(id(part))
                waiting.append((part, (trail, label)))
    return ""


def _spell(trail: Any) -> str:
    labels: deque[str] = deque()
    while trail:
        trail, label = trail
        labels.appendleft(label)
    text, in_path = "", False
    for label in filter(None, labels):
        is_path = label[0] in ".["
        text += (label if in_path else f" at {label}") if is_path else f", through its {label}"
        in_path = is_path
    return text


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    cls = type(value)
    if issubclass(cls, FunctionType | type | ModuleType) and is_importable(value):
        return
    if cls is FunctionType:
        yield from ((f"global {name!r}", part) for name, part in named_globals(value).items())
        yield from ((f"closed-over {name!r}", part) for name, part in closed_over(value))
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        yield from (("default argument", part) for part in defaults)
    elif cls is MethodType:
        yield from (("self", value.__self__), ("", value.__func__))
    elif cls is partial:
        yield from (("", value.func), (".args", value.args), (".keywords", value.keywords))
    elif issubclass(cls, dict):
        yield from ((f"[{key!r:.60}]", part) for key, part in value.items())
    elif issubclass(cls, list | tuple):
        yield from ((f"[{index}]", part) for index, part in enumerate(value))
    if cls.__dictoffset__:
        yield from ((f".{name}", part) for name, part in vars(value).items())
    if not issubclass(cls, FunctionType | type | ModuleType):
        yield f"class {cls.__name__}", cls
        yield from (("", part) for part in gc.get_referents(value))
