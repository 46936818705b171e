"""What a function's code does, apart from where it was written."""

from __future__ import annotations

import hashlib
import inspect
import marshal
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from anabranch.model.identity.uses import Uses, uses_of
from anabranch.model.shipping.origins import ATOMS, global_names


class Facts(NamedTuple):
    digest: bytes
    globals: tuple[str, ...]
    uses: Uses


def hash_of(tokens: Any) -> bytes:
    """Version 2 of `marshal` keeps types apart, and ignores which objects are shared."""
    return hashlib.blake2b(marshal.dumps(tokens, 2), digest_size=16).digest()


@lru_cache(maxsize=4096)
def facts_of(code: CodeType) -> Facts:
    shape = (
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
        code.co_flags & ~inspect.CO_NESTED,
        (code.co_code, code.co_exceptiontable, _constant(code.co_consts)),
        (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
    )
    return Facts(hash_of(shape), global_names(code), uses_of(code))


def _constant(value: Any) -> object:
    if type(value) in ATOMS or value is ...:
        return value
    if isinstance(value, CodeType):
        return ["code", facts_of(value).digest]
    if isinstance(value, frozenset):
        return ["set", sorted(hash_of(_constant(item)) for item in value)]
    return tuple(map(_constant, value)) if isinstance(value, tuple) else ["other", repr(value)]
