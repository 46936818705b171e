"""What has moved in a parent since a child forked: the child's phantoms and broken contracts.

The coordinator answers the same for the shared state, since a child's contract joins its parent's.
"""

from __future__ import annotations

from collections.abc import Iterator

from anabranch.branch.attempt import Attempt
from anabranch.client.remote import RemoteView
from anabranch.model.proposal import Proposal, Term
from anabranch.model.records import Mismatch, Phantom
from anabranch.model.values import codec, operations
from anabranch.state.views import Overlay, View, is_unmerged, unmerged

# An ancestor's writes come without their tags, so to write over one counts as a new tag.
_UNKNOWN_TAG = "(an ancestor's tag)"


class ForkPoint:
    def __init__(self, parent: Attempt) -> None:
        self._parent, self._tags = parent, parent.tags.copy()
        self.view = view = parent.preview()
        self._changes = view.changes if parent.changes and isinstance(view, Overlay) else {}

    def let_go(self) -> None:
        self.view, self._changes, self._tags = self._parent.view, {}, {}

    def breaches(self, proposal: Proposal, ran_on: View, now: View) -> list[Mismatch]:
        terms, causes = Term(proposal.contract), list[Mismatch]()
        if Term.REVISION in terms:
            causes += first_change(ran_on, now)
        if Term.PROVENANCE in terms:
            causes += self._retagged({*proposal.observed(), *proposal.written()})
        return causes

    def phantoms(self, proposal: Proposal) -> int:
        """For a proposal that still applies, and is about to be absorbed."""
        changes, flags = self._parent.changes, proposal.phantoms
        if changes == self._changes or not (proposal.written() or proposal.effects):
            return flags
        own = changes.keys() & {*proposal.observed(), *proposal.written()}
        for key in own:
            if key not in self._changes or changes[key] != self._changes[key]:
                flags |= self._phantom_on(key, proposal)
        new_others = len(changes) - len(self._changes) - sum(k not in self._changes for k in own)
        return flags | Phantom.OTHER_KEYS.value if new_others or not flags else flags

    def _phantom_on(self, key: str, proposal: Proposal) -> int:
        now, then = self._parent.changes[key], self.view.get(key)
        if now == then:
            return Phantom.SAME_VALUE.value
        if key in proposal.reads or proposal.phantoms & Phantom.RESOLVED.value:
            return 0  # The proposal's own phantoms explain it.
        if key not in proposal.writes:
            return Phantom.COMMUTED.value
        equal = any(operations.alike(now, it, self._parent) for it in (then, proposal.writes[key]))
        return (Phantom.SAME_VALUE if equal else Phantom.RESOLVED).value

    def _retagged(self, keys: set[str]) -> Iterator[Mismatch]:
        parent = self._parent
        for key in sorted(parent.changes.keys() & keys):
            then, now = self._tag_then(key), parent.tags.get(key, parent.tag)
            if then != now:
                yield Mismatch("provenance", key, codec.encode(then), codec.encode(now))

    def _tag_then(self, key: str) -> str | None:
        parent, view = self._parent, self._parent.view
        if key in self._changes:
            return self._tags.get(key, parent.tag)
        if is_unmerged(view, key):
            return _UNKNOWN_TAG
        _, stamp = RemoteView(parent.scope.site.link, view.revision, view.epoch).read(key)
        return None if stamp is None else stamp.tag


def first_change(then: View, now: View) -> list[Mismatch]:
    for key in unmerged(then) | unmerged(now):
        if then.get(key) != now.get(key):
            return [Mismatch("revision", key, then.get(key), now.get(key))]
    return []
