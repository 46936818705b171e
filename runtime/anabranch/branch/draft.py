"""What one attempt has observed and written so far.

Invariant: anything that the attempt learns of its view is recorded as an observation, and nothing
that it learns from its own writes is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import suppress
from functools import cached_property
from threading import Lock, RLock
from typing import Any, ClassVar, Generic, TypeVar, get_origin

from anabranch.model.errors import LimitError, UsageError
from anabranch.model.limits import PROPOSAL_BYTES_MAX
from anabranch.model.proposal import Bound, Check, Exists, Keys, Operation
from anabranch.model.records import Stored
from anabranch.model.values import codec, large, operations
from anabranch.state.rebase import bound_answer
from anabranch.state.views import Overlay, View, overlaid_keys

T = TypeVar("T")


_NUMBERS = frozenset({int, float, bool})  # They are always stored as they are encoded.
_unfolding = Lock()


class OnDemand(Generic[T]):
    """A collection that most attempts never need. The first use of one makes them all."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = get_origin(make) or make

    def __set_name__(self, owner: type[Draft], name: str) -> None:
        self._name = name
        owner.makers = (*owner.makers, (name, self._make))

    def __get__(self, draft: Draft, owner: type) -> T:
        with _unfolding:
            if draft.plain:
                for name, make in draft.makers:
                    setattr(draft, name, make())
                draft.plain = False
        return getattr(draft, self._name)  # type: ignore[no-any-return]


class Draft:
    makers: ClassVar[tuple[tuple[str, Callable[[], object]], ...]] = ()
    checks = OnDemand(dict[object, Check])
    operations = OnDemand(dict[str, list[Operation]])
    staged = OnDemand(dict[bytes, bytes])
    tags = OnDemand(dict[str, str])  # For keys last written by a child with a tag of its own.
    in_place = OnDemand(set[str])  # Keys whose value was changed, and never replaced.
    # Mutable values in the user's hands, each with its encoding when last seen.
    _objects = OnDemand(dict[str, tuple[Any, bytes]])
    # The same, for values that have since been changed by other means.
    _outdated = OnDemand(dict[str, list[tuple[Any, bytes]]])
    # Called before user code first reads a key or, with True, scans a prefix.
    turnstile: Callable[[str, bool], None] | None = None
    broken: str | None = None  # Why a deferred operation cannot apply to this very snapshot.
    _preview: Overlay | None = None

    def __init__(self, view: View, blobs: large.Blobs) -> None:
        self.view, self._blobs = view, blobs
        self.lock = RLock()  # Held by callers, since a branch may be shared by threads.
        self.reads: dict[str, Stored] = {}
        self.changes: dict[str, Stored] = {}  # With the result of `operations` on this view.
        self._size = 0
        self.plain = True  # It has only read and set immutable values.

    # A draft is the `Blobs` of its own large values.

    def get(self, digest: bytes) -> bytes:
        return self.staged.get(digest) or self._blobs.get(digest)

    def put(self, digest: bytes, blob: bytes) -> None:
        self.staged.setdefault(digest, blob)

    # In users' values.

    def value(self, key: str, default: Any) -> Any:
        if not self.plain and key in self._objects:
            return self._objects[key][0]
        if key in self.changes:
            stored = self.read(key)
        else:
            if self.turnstile is not None and key not in self.reads:
                self.turnstile(key, False)
            stored = self.reads[key] = self.view.get(key)
        if stored is None:
            return default
        raw = large.unstow(stored, self) if stored[0] == large.REFERENCE else stored
        value = codec.decode(raw)
        if type(value) not in codec.IMMUTABLE:
            self._objects[key] = value, codec.baseline(value, raw)
        return value

    def set_value(self, key: str, value: Any) -> None:
        if self.plain and type(value) in _NUMBERS and self._size < PROPOSAL_BYTES_MAX:
            raw = self.changes[key] = codec.encode(value)  # All that follows comes to this.
            self._size += len(raw) + len(key)
            return
        raw = codec.encode(value, f"the value of {key!r}")
        held = None if self.plain else self._objects.get(key)
        in_place = held is not None and held[0] is value
        if held is not None and held[1] == raw:
            # Its bytes may differ from `raw`, if it is pickled.
            self.write(key, self.read(key), in_place)
        else:
            self._store(key, raw, in_place)
        if type(value) not in codec.IMMUTABLE:
            self._objects[key] = value, raw

    def defer_value(self, key: str, kind: int, operand: Any) -> None:
        encode = codec.encode_item if kind == operations.APPEND else codec.encode
        self.defer_in_place(key, kind, encode(operand, f"the value for {key!r}"))

    def defer_in_place(self, key: str, kind: int, raw: bytes) -> None:
        """If the user holds the value, change that very object, so that later changes count."""
        held = self._objects[key][0] if key in self._objects else None
        if kind == operations.APPEND and type(held) is list:
            held.append(codec.decode(raw))
        elif kind == operations.PATCH and type(held) is dict:
            held.update(codec.decode(raw))
        else:
            self.defer(key, kind, raw)

    def sync(self) -> None:
        """Turn changes made in place into writes."""
        if not self.plain:
            self.sync_keys(list(self._objects))

    def sync_keys(self, keys: Iterable[str]) -> None:
        for key in keys:
            if key in self._objects:
                self._sync(key)

    def _sync(self, key: str) -> None:
        value, last = self._objects[key]
        raw = codec.encode(value, f"the value of {key!r}")
        if raw != last:
            self._store(key, raw, True)
            self._objects[key] = value, raw

    def outdate(self, key: str) -> None:
        """The key is about to change in a way that an object in the user's hands will not show."""
        if (held := self._objects.pop(key, None)) is not None:
            copies = self._outdated.setdefault(key, [])
            # Only the first and the last stay under watch, or a loop would pile them up.
            copies[1:] = [*(it for it in copies[1:] if codec.encode(it[0]) != it[1]), held]

    def check_outdated(self) -> None:
        """A change to an outdated object would be lost, unless it has gone under another key."""
        for key, copies in () if self.plain else self._outdated.items():
            for value, last in copies:
                if codec.encode(value) != last and not any(
                    held is value and other != key for other, (held, _) in self._objects.items()
                ):
                    raise UsageError(
                        f"the value of {key!r} was changed in place through a copy that a child or "
                        f"a patch had outdated. Read b[{key!r}] again after that, and change what "
                        "it gives."
                    )

    def _store(self, key: str, raw: bytes, in_place: bool) -> None:
        self._size += len(raw) + len(key)
        if self._size > PROPOSAL_BYTES_MAX:
            self._recount(len(raw))
        self.write(key, large.stow(raw, self), in_place)

    # In stored values.

    def read(self, key: str) -> Stored:
        if key not in self.changes:
            stored = self.reads[key] = self.view.get(key)
            return stored
        if not self.plain and key in self.operations:
            self.reads[key] = self.view.get(key)
        return self.changes[key]

    def exists(self, key: str) -> bool:
        if key in self.changes:
            return self.changes[key] is not None
        answer = self.view.get(key) is not None
        self.checks["exists", key] = Exists(key, answer)
        return answer

    def keys(self, prefix: str) -> list[str]:
        if self.turnstile is not None and ("keys", prefix) not in self.checks:
            self.turnstile(prefix, True)
        own = self.overlay.changes_under(prefix)
        return overlaid_keys(self.observe_keys(prefix, own.keys()), own, prefix)

    def observe_keys(self, prefix: str, hidden: Set[str]) -> list[str]:
        """The view's keys under the prefix. Those that are `hidden` by writes may come and go."""
        check = self.checks.get(("keys", prefix))
        if isinstance(check, Keys):
            check.own = {key for key in check.own if key in hidden}
        else:
            check = self.checks["keys", prefix] = Keys(prefix, self.view.keys(prefix), set(hidden))
        return check.answer

    def bound(
        self, key: str, limit: bytes, at_least: bool, later: Sequence[Operation] = ()
    ) -> bool | None:
        if key in self._objects:
            self._sync(key)
        check = Bound(key, limit, at_least, None, [*self.operations.get(key, ()), *later])
        if key in self.changes and key not in self.operations:
            return bound_answer(check, self.changes[key], self)
        check.seen = self.view.get(key)
        check.answer = bound_answer(check, check.seen, self)
        self.checks[key, limit, at_least, *check.earlier] = check
        return check.answer

    def write(self, key: str, stored: Stored, in_place: bool = False) -> None:
        if in_place and (key not in self.changes or key in self.operations):
            self.in_place.add(key)
        self.changes[key] = stored
        if not self.plain:
            if not in_place:
                self.in_place.discard(key)
            self.operations.pop(key, None)
            self._objects.pop(key, None)
            self.tags.pop(key, None)

    def defer(self, key: str, kind: int, operand: bytes) -> None:
        self.grow(len(operand) + len(key))
        self.tags.pop(key, None)
        if key in self._objects:
            self._sync(key)
            self.outdate(key)
        is_set = key in self.changes and key not in self.operations
        before = self.changes[key] if key in self.changes else self.view.get(key)
        try:
            self.changes[key] = operations.apply(kind, before, operand, self)
        except operations.Inapplicable as error:
            self.read(key)
            self.broken = self.broken or f"{key!r}: {error}"
            return
        if not is_set:
            self.operations.setdefault(key, []).append((kind, operand))

    # The view with this draft's writes on it. Reading one of these records nothing.

    @cached_property
    def overlay(self) -> Overlay:
        """It follows later writes."""
        return Overlay(self.view, self.changes)

    def preview(self) -> View:
        """A copy, as of now. A wide fan-out shares one."""
        if not self.changes:
            return self.view
        if self._preview is None or self._preview.changes != self.changes:
            self._preview = Overlay(self.view, self.changes.copy())
        return self._preview

    def glance(self, keys: Iterable[str]) -> View:
        """A copy for another thread, with what was changed in place under these keys."""
        with self.lock:
            changes = self.changes.copy()
            for key in self._objects.keys() & keys:
                value, last = self._objects[key]
                with suppress(Exception):  # User code may be in the middle of changing it.
                    if (raw := codec.encode(value)) != last:
                        changes[key] = large.stow(raw, self)
        return Overlay(self.view, changes)

    # The limit on its size.

    def grow(self, size: int) -> None:
        self._size += size
        if self._size > PROPOSAL_BYTES_MAX:
            self._recount(size)

    def _recount(self, size: int) -> None:
        """Overwritten values were counted too, so count again before refusing `size` more."""
        self.staged = large.reachable(self.changes.values(), self.staged.get)
        parts = (*self.changes, *self.changes.values(), *self.staged.values())
        self._size = size + sum(len(part) for part in parts if part)
        if self._size > PROPOSAL_BYTES_MAX:
            self._size -= size
            raise LimitError(
                f"this branch writes more than the limit of {PROPOSAL_BYTES_MAX >> 20} MiB. "
                "Spread the work over several branches."
            )
