"""Keeps a parent's later writes from hiding that a child, on the live state, would break a rule."""

from anabranch.branch.draft import Draft
from anabranch.model.proposal import Proposal
from anabranch.model.records import Stored


class Proviso:
    """What checks and invariants read when they passed a child that has just been absorbed.

    While the keys that they cover stay as the child left them, the recheck of the parent's output
    is the child's too. Otherwise the parent must depend on those reads.
    """

    def __init__(self, parent: Draft, child: Proposal, invariants_on: list[str]) -> None:
        assert child.guards is not None
        self._parent, self._written, self._prefixes = parent, child.written(), invariants_on
        self._left = self._covered()
        self.read = [
            key
            for key in child.guards.reads
            if key not in parent.changes or key in parent.operations
        ]
        self.scanned = Proposal(0, 0, checks=child.guards.checks).scanned()

    def is_rechecked(self) -> bool:
        return self._covered() == self._left

    def _covered(self) -> dict[str, tuple[Stored, int]]:
        parent = self._parent
        under = (key for prefix in self._prefixes for key in parent.overlay.changes_under(prefix))
        return {
            key: (parent.changes.get(key), len(parent.operations.get(key, ())))
            for key in (*self._written, *under)
        }
