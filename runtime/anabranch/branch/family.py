"""The children of one attempt: their names, their start, and their end along with it."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

from anabranch.branch.attempt import Attempt
from anabranch.branch.children import Child
from anabranch.branch.launcher import CANCELLED
from anabranch.branch.proviso import Proviso
from anabranch.branch.scope import HeldScope
from anabranch.client.handle import Handle
from anabranch.client.waiting import Mode
from anabranch.model import requests
from anabranch.model.errors import LimitError, UsageError, reused_id_error
from anabranch.model.limits import BRANCH_DEPTH_MAX
from anabranch.model.records import Claim
from anabranch.model.task import NO_OPTIONS, Call, Options

_FORKS_ALWAYS_EXACT = 64

logger = logging.getLogger("anabranch")


class Family:
    def __init__(self, parent: Attempt) -> None:
        self._parent = parent
        parent.scope.keep_memory()
        self.provisos: list[Proviso] = []
        self._children: dict[str, Child[Any]] = {}
        self._held: list[Attempt] = []  # Those in the parent's own hands.
        self._occurrences: Counter[bytes] = Counter()

    @classmethod
    def of(cls, parent: Attempt) -> Family:
        if parent.scope.depth >= BRANCH_DEPTH_MAX:
            raise LimitError(
                f"branches are nested {BRANCH_DEPTH_MAX} deep, which is the limit. "
                "Look for a recursion without an end, or use a loop."
            )
        with parent.scope.site.lock:
            parent.family = parent.family or cls(parent)
            return parent.family

    def spawn(
        self,
        call: Call,
        after: Handle[Any] | None = None,
        *,
        stays_near: bool = False,
        watches: bool = False,
        members: Sequence[Call] = (),
    ) -> Child[Any]:
        parent, options = self._parent, call.options or NO_OPTIONS
        if after is not None and not (isinstance(after, Child) and after.parent is parent):
            raise UsageError(f"after takes a handle from the same parent, not {after!r:.80}")
        with parent.lock:
            if options.id is None:
                id = self._name_child(call.code.name, call.digest())
                id = self._name_gather(id, members) if members else id
            elif same := self._namesake(id := self._name_by_id(options.id), options, after):
                return same
            if self._looks_for_changes_in_place(options):
                parent.sync()
            child: Child[Any] = Child(parent, id, options, call, after)
            if options.id is not None:
                child.launcher.claim = self._merged_before(options.id)
            self._children[id] = child
            child.start(stays_near=stays_near, watches=watches)
        return child

    def hold(self, options: Options) -> tuple[Child[Any], Attempt]:
        """A child in the parent's hands, and its only attempt."""
        parent = self._parent
        with parent.lock:
            parent.sync()
            id = self._name_child("branch", (options.tag or "").encode())
            child: Child[Any] = Child(parent, id, options)
        view, child.launcher.attempts = child.launcher.view, 1
        attempt = Attempt(HeldScope(parent.scope, child.id), view, view, 1)
        attempt.staged.update(parent.staged)
        attempt.tag, attempt.scope.claimed = parent.tag, parent.claimed
        self._held.append(attempt)
        return child, attempt

    async def gather_in(self, mode: Mode) -> None:
        """Merge the children that were not waited for, in the order of their submission."""
        for child in list(self._children.values()):
            if not child.ended:
                outcome = await child._ended(mode, None)
                if not outcome.merged and outcome.status != "cancelled":
                    logger.warning("nobody waited for a child that did not merge: %r", outcome)

    def close(self) -> None:
        for attempt in self._held:
            if not attempt.over:
                self._parent.observe_loosely(attempt.conclude(None, CANCELLED))
        self.dismiss(at_once=not self._parent.signalled)

    def dismiss(self, at_once: bool) -> None:
        for attempt in self._held:
            if not attempt.over:
                attempt.signal(at_once=at_once)
        for child in list(self._children.values()):
            child.dismiss(at_once)

    def _name_child(self, name: str, digest: bytes) -> str:
        """An id from parent, task and occurrence, so that a replay finds the child's steps."""
        self._occurrences[digest] += 1
        id = f"{self._parent.scope.id}/{_segment(name, digest, self._occurrences[digest])}"
        return self._name_child(name, digest) if id in self._children else id

    def _name_gather(self, own: str, members: Sequence[Call]) -> str:
        """If a replay has changed its list, the earlier gather's id, so that steps are found."""
        scope = self._parent.scope
        names = {_member_name(call) for call in members}
        with scope.site.lock:
            free = scope.memory.gathers_with(scope.id, names).difference(self._children)
            id = own if own in free or not free else scope.memory.earliest(free)
            for name in names:
                scope.memory.note_member(id, name)
        return id

    def _name_by_id(self, given: str) -> str:
        return f"{self._parent.scope.id}/{_escaped(given)}"

    def _namesake(self, id: str, options: Options, after: Child[Any] | None) -> Child[Any] | None:
        """The child that is running or has merged under this id."""
        same = self._children.get(id)
        if same is None:
            return None
        assert options.id is not None
        if same.options.arguments != options.arguments:
            raise reused_id_error(options.id)
        if same.ended and not same.outcome().merged:
            return None
        if after is not None and same in after.unended_chain():
            raise UsageError(f"a cycle of after: {options.id!r} would wait for itself")
        return same

    def _merged_before(self, id: str) -> Claim | None:
        parent, scope = self._parent, self._parent.scope
        if id == scope.root:
            raise UsageError(f"a child cannot have the id of its own top-level branch, {id!r}")
        claim = parent.claimed.get(id) or scope.site.link.ask(requests.GetClaim(id), Claim)
        return claim if claim and claim.verdict else None

    def _looks_for_changes_in_place(self, options: Options) -> bool:
        """That is rationed in a wide fan-out, where a child that misses one can be replayed."""
        count = len(self._children)
        replays_freely = options.replays and options.max_attempts is None
        return count < _FORKS_ALWAYS_EXACT or count.bit_count() == 1 or not replays_freely


def _segment(name: str, digest: bytes, occurrence: int) -> str:
    return f"{name}-{digest.hex()}-{occurrence}"


def _escaped(given: str) -> str:
    """Without slashes, or it would pass for a descendant of a sibling."""
    return given.replace("%", "%25").replace("/", "%2F")


def _member_name(call: Call) -> str:
    given = call.options and call.options.id
    return _escaped(given) if given else _segment(call.code.name, call.digest(), 1)
