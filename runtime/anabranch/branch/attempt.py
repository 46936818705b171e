"""One run of a branch's function: its draft, its steps, its children and its signal."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, NoReturn

from anabranch.branch.draft import Draft
from anabranch.branch.scope import Scope
from anabranch.model.errors import UsageError
from anabranch.model.proposal import Bound, Effect, Ending, Exists, Guards, Keys, Proposal
from anabranch.model.records import Mismatch, StepUse
from anabranch.model.values import large, operations
from anabranch.state.views import Overlay, View, is_unmerged

if TYPE_CHECKING:
    from anabranch.branch.branch import Branch
    from anabranch.branch.calls import StepCall
    from anabranch.branch.children import Family

CURRENT_BRANCH: ContextVar[Branch | None] = ContextVar("anabranch_branch", default=None)
CURRENT_STEP: ContextVar[StepCall | None] = ContextVar("anabranch_step", default=None)


class Interrupt(BaseException):
    """Restarts, parks or cancels an attempt. Swallowing it does not help: it will not merge."""


class Unmerged(BaseException):
    """Ends an attempt with a verdict of its own choosing. Groups and `revert` raise it."""

    def __init__(self, ending: Ending) -> None:
        self.ending = ending


class Attempt(Draft):
    wary = False  # Whether `guard` has anything to check.
    signalled = False
    over = False
    causes: list[Mismatch] | None = None  # Set when it restarts itself as stale.
    family: Family | None = None
    guards: Guards | None = None
    span: bytes | None = None
    contract = 0
    steps_flying = 0
    step_seconds = 0.0

    def __init__(self, scope: Scope, view: View, truth: View, number: int) -> None:
        """`truth` is `view` without what is only guessed."""
        super().__init__(view, scope.site.blobs)
        self.scope, self.truth, self.number = scope, truth, number
        self.effects: list[Effect] = []
        self.steps: dict[bytes, None] = {}  # The keys of the calls that it used.
        self.uses: list[StepUse] = []
        self.occurrences: dict[bytes, int] = {}
        self.tags: dict[str, str] = {}
        self.exact: list[str] = []

    def guard(self) -> None:
        """Raise unless user code may touch the branch now."""
        self.check_signal()
        step = CURRENT_STEP.get()
        if (
            step is not None
            and step.attempt is not None
            and step.attempt.scope.root == self.scope.root
        ):
            raise UsageError(
                f"the step {step.name!r} touched its branch. A reused step does not run, so it "
                "must not read or write: pass it what it needs, and store what it returns."
            )

    def check_signal(self) -> None:
        if self.signalled:
            raise Interrupt
        if self.over:
            raise UsageError(
                f"branch {self.scope.id!r} has ended. Use a branch only until its function "
                "returns, or until it is merged or discarded."
            )

    def signal(self, *, at_once: bool) -> None:
        """Stop at the next touch of the branch. Unless `at_once`, calls under way may finish."""
        self.signalled = self.wary = True
        if self.family is not None:
            self.family.dismiss(at_once)

    def interrupt(self, causes: list[Mismatch] | None = None) -> NoReturn:
        self.causes = causes
        self.signal(at_once=False)
        raise Interrupt

    def observe(self, child: Proposal, *, exactly: bool = False) -> None:
        """Depend on what a child observed, which must hold in this attempt's view."""
        parts = (child, child.guards) if child.guards and child.ending else (child,)
        for part in parts:
            for key in part.reads:
                self.read(key)
            if exactly or part is not child:
                self.exact += part.reads
            for check in part.checks:
                match check:
                    case Exists(key):
                        self.exists(key)
                    case Keys(prefix):
                        self.keys(prefix)
                    case Bound(key, limit, at_least):
                        self.bound(key, limit, at_least, check.earlier)
        self.exact += child.exact

    def observe_loosely(self, child: Proposal) -> None:
        """Depend on all that a child may have seen, if this attempt has written since it forked."""
        for key in (*child.observed(), *child.bases):
            self.reads[key] = self.view.get(key)
        for prefix in child.scanned():
            self.checks["keys", prefix] = Keys(prefix, self.view.keys(prefix))

    def absorb(self, child: Proposal, tag: str | None, *, exactly: bool = False) -> None:
        """Merge a child's proposal, which must apply to this attempt's view."""
        self.observe(child, exactly=exactly)
        self.staged.update(child.blobs)
        for key, stored in child.writes.items():
            self.write(key, stored)
        for key, deferred in child.operations.items():
            for kind, operand in deferred:
                self.defer(key, kind, operand)
        if tag is not None:
            self.tags.update(dict.fromkeys(child.written(), tag))
        self.tags.update(child.tags)
        self.effects += child.effects
        self.steps.update(dict.fromkeys(child.steps))
        self.contract |= child.contract

    def fix_bases(self) -> None:
        """Note what each blind write replaces, unless an earlier attempt has."""
        bases = self.scope.bases
        for key in self.changes:
            if key not in self.reads and key not in bases and self._replaces(key):
                bases[key] = self.truth.get(key)

    def _replaces(self, key: str) -> bool:
        deferred = self.operations.get(key)
        return deferred is None or any(kind == operations.PATCH for kind, _ in deferred)

    def conclude(self, value: bytes | None, ending: Ending | None) -> Proposal:
        self.over = self.wary = True
        view, reads, changes = self.view, self.reads, self.changes
        proposal = Proposal(view.revision, view.epoch, reads, guards=self.guards, ending=ending)
        if self.checks:
            proposal.checks = list(self.checks.values())
        if ending is None:
            proposal.writes, proposal.value, proposal.contract = changes, value, self.contract
            if not changes.keys() <= reads.keys() or self.operations:
                self._add_unread_writes(proposal)
            if self.staged:
                proposal.blobs = large.reachable(proposal.writes.values(), self.staged.get)
            proposal.steps, proposal.effects = list(self.steps), self.effects
            proposal.tags, proposal.exact = self.tags, self.exact
        if type(view) is Overlay:
            proposal.guessed = bool(
                proposal.writes or proposal.operations or proposal.scanned()
            ) or any(is_unmerged(view, key) for key in proposal.observed())
        return proposal

    def _add_unread_writes(self, proposal: Proposal) -> None:
        self.fix_bases()
        if self.operations:
            proposal.operations = self.operations
            proposal.writes = {k: v for k, v in self.changes.items() if k not in self.operations}
        blind = (key for key in self.changes if key not in self.reads and self._replaces(key))
        proposal.bases = {key: self.scope.bases[key] for key in blind}
