"""Which names a function's code reads, changes and imports, told from its instructions."""

from __future__ import annotations

import dis
import re
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType
from typing import Final, NamedTuple

_VARIABLE_LOADS: Final = frozenset(
    {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW"}
)
_ATTRIBUTE_LOADS: Final = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
_LOADS: Final = _ATTRIBUTE_LOADS | {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "IMPORT_FROM"}
_OPERANDS: Final = frozenset({"LOAD_CONST", "LOAD_FAST", "LOAD_SMALL_INT", "LOAD_FAST_BORROW"})
_PADDING: Final = frozenset({"EXTENDED_ARG", "PUSH_NULL"})
_CHANGES: Final = frozenset(
    {"STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}
)
_CHANGING_METHODS: Final = frozenset(
    "add append appendleft clear discard extend insert move_to_end pop popitem popleft remove "  # noqa: SIM905
    "rotate setdefault sort update".split()
)
_AFTER_A_NAME: Final = frozenset({"LOAD_CONST", "PRECALL", "CALL"})
_FORMAT_FIELD: Final = re.compile(r"\{\w*\.(\w+)")
_MIXERS: Final = ("LOAD_FAST", "LOAD_DEREF", "SWAP", "UNPACK_")
_CLOCKS_AND_DICE: Final = frozenset(
    "getpid monotonic monotonic_ns now perf_counter time time_ns token_hex urandom utcnow "  # noqa: SIM905
    "uuid1 uuid4".split()
)


class Uses(NamedTuple):
    """The names that some code uses, with the functions and classes inside it."""

    reads: frozenset[str]  # Every global, closed-over name and attribute whose value it uses.
    outside_reads: frozenset[str]  # Those that it reads other than from `self`.
    opens: frozenset[str]  # What it hands to `getattr` or `vars`, and so may read any part of.
    imports: frozenset[str]  # Modules, perhaps relative. `from a import b` gives `a` and `a.b`.
    rebinds: frozenset[str]  # Globals.
    state: frozenset[str]  # Attributes of `self` that change as the object is used.


def uses_of(code: CodeType) -> Uses:
    inner = [uses_of(part) for part in code.co_consts if isinstance(part, CodeType)]
    return Uses(*(frozenset().union(*names) for names in zip(_own(code), *inner, strict=True)))


def _own(code: CodeType) -> Uses:
    ops = [op for op in dis.get_instructions(code) if op.opname not in _PADDING]
    loads = [
        (op.argval, _is_self(ops[at - 1]))
        for at, op in enumerate(ops)
        if op.opname in _LOADS and not _is_tally(op.argval, ops[at + 1 : at + 5])
    ]
    is_constructor = code.co_name in ("__init__", "__post_init__")
    return Uses(
        reads=frozenset([*dict(loads), *_spelled_out(code, ops)]),
        outside_reads=frozenset(name for name, of_self in loads if not of_self),
        opens=frozenset(_opened(ops)),
        imports=frozenset(_imported(ops)),
        rebinds=frozenset(op.argval for op in ops if op.opname == "STORE_GLOBAL"),
        state=frozenset(_stamped(ops) if is_constructor else _changed(ops)),
    )


def _is_self(op: dis.Instruction) -> bool:
    if "LOAD_FAST" not in op.opname and op.opname != "LOAD_DEREF":
        return False
    # From Python 3.13, one instruction can load two variables.
    return "self" in (op.argval[-1:] if type(op.argval) is tuple else [op.argval])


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


def _opened(ops: list[dis.Instruction]) -> Iterator[str]:
    for at, op in enumerate(ops):
        if op.opname not in _VARIABLE_LOADS:
            continue
        # `getattr(x, "name")` reads only that, as does `getattr(x, "name", None)`.
        is_named = ops[at + 1].opname == "LOAD_CONST" and ops[at + 2].opname in _AFTER_A_NAME
        is_given = ops[at - 1].argval in ("getattr", "vars") and not is_named
        if is_given or ops[at + 1].argval == "__dict__" or op.argval == "globals":
            yield op.argval


def _spelled_out(code: CodeType, ops: list[dis.Instruction]) -> Iterator[str]:
    """Attributes that are named as text: for `getattr`, in a format string or in a pattern."""
    for text in code.co_consts:
        if isinstance(text, str):
            yield from [text] if text.isidentifier() else _FORMAT_FIELD.findall(text)
    for op, following in pairwise(ops):
        if following.opname == "MATCH_CLASS":
            yield from op.argval


def _imported(ops: list[dis.Instruction]) -> Iterator[str]:
    for at, op in enumerate(ops):
        if op.opname == "IMPORT_NAME":
            level, names = ops[at - 2].argval, ops[at - 1].argval
            module = "." * level + op.argval
            yield module
            yield from (f"{module}{'.' * bool(op.argval)}{name}" for name in names or ())
        elif op.opname == "LOAD_CONST" and ops[at - 1].argval == "import_module":
            yield str(op.argval)


def _changed(ops: list[dis.Instruction]) -> Iterator[str]:
    """Each `a` in `self.a = x`, `self.a.b[k] += x` or `self.a.pop()`."""
    # The parts of such a chain all start at the same place in the source.
    changes = {
        _start(op)
        for op in ops
        if op.opname in _CHANGES
        or (op.opname in _ATTRIBUTE_LOADS and op.argval in _CHANGING_METHODS)
    }
    for op, following in pairwise(op for op in ops if op.opname != "COPY"):
        is_attribute = following.opname in _ATTRIBUTE_LOADS or following.opname in _CHANGES
        if _is_self(op) and is_attribute and _start(following) in changes:
            yield following.argval


def _start(op: dis.Instruction) -> object:
    return op.positions and (op.positions.lineno, op.positions.col_offset)


def _stamped(ops: list[dis.Instruction]) -> Iterator[str]:
    """Each `a` in `self.a = time.time()` or the like, which differs in every process."""
    statement: list[dis.Instruction] = []
    for op in ops:
        if not op.opname.startswith(("STORE_", "POP_")):
            statement.append(op)
            continue
        is_stamp = any(it.opname in _LOADS and it.argval in _CLOCKS_AND_DICE for it in statement)
        # A parameter, or the other values of `self.a, self.b = x, y`, may be a setting.
        is_mixed = any(it.opname.startswith(_MIXERS) for it in statement[:-1])
        if op.opname == "STORE_ATTR" and is_stamp and not is_mixed:
            yield op.argval
        statement.clear()
