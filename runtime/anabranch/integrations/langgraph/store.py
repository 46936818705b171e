"""LangGraph's long-term memory, kept in the current branch.

An item is one key, `langgraph/LABEL/.../KEY`, which holds the item's value and nothing else.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from copy import deepcopy
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any, Final
from urllib.parse import quote, unquote

from langgraph.store.base import (
    BaseStore,
    GetOp,
    Item,
    ListNamespacesOp,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
)
from langgraph.store.memory import InMemoryStore

from anabranch.branch.branch import Branch, current
from anabranch.model.errors import UsageError

Namespace = tuple[str, ...]

_ROOT: Final = "langgraph/"
_UNSAFE: Final = re.compile("[%/\0\ud800-\udfff]")
# A clock would make equal writes differ, and change every prompt that shows an item.
_TIMELESS: Final = datetime.fromtimestamp(0, UTC)


class BranchStore(BaseStore):
    """A store over `ab.current()`. It holds nothing itself, so one serves every branch."""

    __slots__ = ()

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """As in LangGraph's own stores, a batch's reads do not see its puts."""
        branch, ops = current(), list(ops)
        with branch._attempt.lock:  # Nodes run on threads.
            results = [_answer(branch, op) for op in ops]
            for op in ops:
                if isinstance(op, PutOp):
                    _put(branch, op)
        return results

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return self.batch(ops)

    def __repr__(self) -> str:
        return "BranchStore()"


def _answer(branch: Branch, op: Op) -> Result:
    match op:
        case GetOp(namespace, key):
            value = branch.get(_key(namespace, key))
            return None if value is None else Item(**_fields(namespace, key, value))
        case SearchOp():
            return _search(branch, op)
        case ListNamespacesOp():
            return _list_namespaces(branch, op)
        case PutOp():
            return None
    raise UsageError(f"BranchStore does not know the operation {op!r:.80}")


def _put(branch: Branch, op: PutOp) -> None:
    key = _key(op.namespace, op.key)
    if op.value is not None:
        branch[key] = deepcopy(dict(op.value))
    elif key in branch:
        del branch[key]


def _search(branch: Branch, op: SearchOp) -> list[SearchItem]:
    places = _places(branch, op.namespace_prefix)
    if not op.filter:  # Values outside the page are not read, so they may change.
        places, op = places[op.offset : op.offset + op.limit], op._replace(offset=0)
    found = _ask(op, [PutOp(*place, branch[_key(*place)]) for place in places])
    return [SearchItem(**_fields(item.namespace, item.key, item.value)) for item in found]


def _list_namespaces(branch: Branch, op: ListNamespacesOp) -> list[Namespace]:
    prefixes = (each.path for each in op.match_conditions or () if each.match_type == "prefix")
    literal = takewhile(lambda label: label != "*", next(prefixes, ()))
    namespaces = {namespace for namespace, _ in _places(branch, literal)}
    return _ask(op, [PutOp(namespace, "", {}) for namespace in namespaces])


def _ask(op: Op, items: list[PutOp]) -> list[Any]:
    """Leave the meaning of filters, wildcards and pages to LangGraph."""
    scratch = InMemoryStore()
    scratch.batch(items)
    found = scratch.batch([op])[0]
    assert isinstance(found, list)
    return found


def _fields(namespace: Namespace, key: str, value: Any) -> dict[str, Any]:
    """With a copy of the value, since only a put may change the store."""
    times = {"created_at": _TIMELESS, "updated_at": _TIMELESS}
    return {"namespace": namespace, "key": key, "value": deepcopy(value), **times}


def _places(branch: Branch, labels: Iterable[str]) -> list[tuple[Namespace, str]]:
    """The namespace and key of each item under these labels, in order. No value is read."""
    keys = branch._keys(_key(labels, ""))
    paths = ([unquote(part, errors="surrogatepass") for part in key.split("/")[1:]] for key in keys)
    return sorted((tuple(path[:-1]), path[-1]) for path in paths)


def _key(labels: Iterable[str], key: str) -> str:
    return _ROOT + "/".join(_UNSAFE.sub(_escape, part) for part in (*labels, key))


def _escape(character: re.Match[str]) -> str:
    return quote(character[0], safe="", errors="surrogatepass")
