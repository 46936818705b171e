"""What a function's code does, apart from where it was written."""

from __future__ import annotations

import dis
import hashlib
import inspect
import marshal
from functools import lru_cache
from types import CodeType
from typing import Any, Final, NamedTuple

from anabranch.model.shipping.origins import ATOMS, global_names

_LOADS: Final = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD"})
_ATTRIBUTE_LOADS: Final = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
_OPERANDS: Final = frozenset({"LOAD_CONST", "LOAD_FAST", "LOAD_SMALL_INT", "LOAD_FAST_BORROW"})


class Facts(NamedTuple):
    digest: bytes
    globals: tuple[str, ...]
    reads: frozenset[str]  # Every global, closed-over name and attribute whose value it uses.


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
    ops = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    reads = {
        op.argval
        for at, op in enumerate(ops)
        if op.opname in _LOADS and not _is_tally(op.argval, ops[at + 1 : at + 5])
    }
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            reads |= facts_of(constant).reads
        elif isinstance(constant, str) and constant.isidentifier():
            reads.add(constant)  # Perhaps for `getattr`.
    return Facts(hash_of(shape), global_names(code), frozenset(reads))


def _constant(value: Any) -> object:
    if type(value) in ATOMS or value is ...:
        return value
    if isinstance(value, CodeType):
        return ["code", facts_of(value).digest]
    if isinstance(value, frozenset):
        return ["set", sorted(hash_of(_constant(item)) for item in value)]
    return tuple(map(_constant, value)) if isinstance(value, tuple) else ["other", repr(value)]


def _is_tally(name: str, after: list[dis.Instruction]) -> bool:
    """`name.append(x)`, `name += 1` or `name[k] += 1`, none of which can affect a result."""
    kinds = [op.opname for op in after]
    if kinds[0] in _ATTRIBUTE_LOADS:
        return after[0].argval in ("append", "extend")
    if kinds[0] not in _OPERANDS:
        return False
    if kinds[1:3] == ["COPY", "COPY"]:
        return True
    stores = [op for op in after[2:] if op.opname != "SWAP"][:1]
    return (
        kinds[1:2] == ["BINARY_OP"]
        and after[1].argrepr == "+="
        and any(op.opname.startswith("STORE_") and op.argval == name for op in stores)
    )
