"""One run of a branch's function: its draft, its steps, its children and its signal."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn

from anabranch.branch.draft import Draft, OnDemand
from anabranch.branch.proviso import Proviso
from anabranch.branch.scope import Scope
from anabranch.model.errors import UsageError
from anabranch.model.messages import Guess
from anabranch.model.proposal import Bound, Effect, Ending, Exists, Guards, Keys, Proposal
from anabranch.model.records import NO_ENTRIES, NO_ITEMS, Claim, Mismatch, Phantom, StepUse
from anabranch.model.values import large, operations
from anabranch.state.views import Overlay, View, is_unmerged

if TYPE_CHECKING:
    from anabranch.branch.branch import Branch
    from anabranch.branch.calls import StepCall
    from anabranch.branch.family import Family

CURRENT_BRANCH: ContextVar[Branch | None] = ContextVar("anabranch_branch", default=None)
CURRENT_STEP: ContextVar[StepCall | None] = ContextVar("anabranch_step", default=None)

# Gives a parent's view as it is now, exact for the given keys, and the large values that it needs.
Outlook = Callable[[Iterable[str]], tuple[View, dict[bytes, bytes]]]


class Interrupt(BaseException):
    """Restarts, parks or cancels an attempt. Swallowing it does not help: it will not merge."""


class Unmerged(BaseException):
    """Ends an attempt with a verdict of its own choosing. Groups and `revert` raise it."""

    def __init__(self, ending: Ending) -> None:
        self.ending = ending


class Attempt(Draft):
    effects = OnDemand(list[Effect])
    steps = OnDemand(dict[bytes, None])  # The keys of the calls that it used.
    uses = OnDemand(list[StepUse])
    occurrences = OnDemand(dict[bytes, int])
    exact = OnDemand(list[str])
    claims = OnDemand(dict[str, Claim])
    ids = OnDemand(dict[str, bool])

    causes: list[Mismatch] | None = None  # Set when it restarts itself as stale.
    family: Family | None = None
    guards: Guards | None = None
    outlook: Outlook | None = None  # Set for a group that watches its parent.
    span: bytes | None = None
    contract = 0
    steps_flying = 0
    step_seconds = 0.0

    def __init__(self, scope: Scope, view: View, truth: View, number: int) -> None:
        """`truth` is `view` without what is only guessed."""
        Draft.__init__(self, view, scope.site.blobs)
        self.scope, self.truth, self.number = scope, truth, number
        self.wary = False  # Whether `guard` has anything to check.
        self.signalled = self.over = False

    @cached_property
    def tag(self) -> str | None:
        """The provenance of its own writes."""
        return self.scope.options.tag

    @cached_property
    def claimed(self) -> Mapping[str, Claim]:
        """The ids that have merged into it or its ancestors. It follows later merges."""
        return ChainMap(self.claims, self.scope.claimed)  # type: ignore[arg-type]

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

    # Taking in a child.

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
                        own = self.overlay.changes_under(prefix)
                        self.observe_keys(prefix, own.keys() | check.own)
                    case Bound(key, limit, at_least):
                        self.bound(key, limit, at_least, check.earlier)
        self.exact += child.exact
        self.contract |= child.contract
        self._observe_ids(child)

    def observe_loosely(self, child: Proposal) -> None:
        """Depend on all that a child may have seen, if this attempt has written since it forked."""
        self._observe_view((*child.observed(), *child.bases), child.scanned())
        self._observe_ids(child)

    def _observe_ids(self, child: Proposal) -> None:
        for id, had_merged in child.ids.items():
            self.ids[id] = had_merged and self.ids.get(id, True)

    def _observe_view(self, keys: Iterable[str], prefixes: Iterable[str]) -> None:
        for key in keys:
            self.reads[key] = self.view.get(key)
        for prefix in prefixes:
            self.observe_keys(prefix, frozenset())

    def absorb(self, child: Proposal, tag: str | None, *, exactly: bool = False) -> None:
        """Merge a child's proposal, which must apply to this attempt's view."""
        parts = (*child.writes, *child.writes.values(), *child.blobs.values())
        self.grow(sum(map(len, filter(None, parts))) + sum(len(it.call) for it in child.effects))
        self.observe(child, exactly=exactly)
        self.staged.update(child.blobs)
        in_place = set(child.in_place)
        for key, stored in child.writes.items():
            if key in in_place:
                self.outdate(key)
            self.write(key, stored, key in in_place)
        for key, deferred in child.operations.items():
            for kind, operand in deferred:
                self.defer_in_place(key, kind, operand)
        self.sync_keys(child.operations)
        if tag is not None:
            self.tags.update(dict.fromkeys(child.written(), tag))
        self.tags.update(child.tags)
        self.effects += child.effects
        self.claims.update(child.claims)
        self.steps.update(dict.fromkeys(child.steps))

    def absorb_lawfully(self, child: Proposal, tag: str | None, *, exactly: bool) -> None:
        """Also depend on the child's keeping the rules, since later writes may hide a breach."""
        rules, guards = self.scope.site.rules, child.guards
        # A recheck is no help if a resolved conflict rests on the guards, and a nested parent
        # may never get one, since it may lose in a group.
        may_recheck = not (child.phantoms & Phantom.RESOLVED.value or self.scope.depth)
        if guards is not None and not may_recheck:
            self.observe(Proposal(0, 0, guards.reads, checks=guards.checks), exactly=True)
        self.absorb(child, tag, exactly=exactly)
        if guards is not None and may_recheck:
            assert self.family is not None
            self.family.provisos.append(Proviso(self, child, rules.invariants_on(child.written())))
        for key in child.operations:
            for rule in rules.terms:
                for limit, at_least in (rule.at_least, True), (rule.at_most, False):
                    if limit is not None and key.startswith(rule.prefix):
                        self.bound(key, limit, at_least)

    # Its own output.

    def as_guess(self) -> Guess:
        """Its writes, for successors to start on."""
        return Guess(self.changes.copy(), large.reachable(self.changes.values(), self.staged.get))

    def fix_bases(self) -> None:
        """Note what each blind write replaces, unless an earlier attempt has."""
        known = self.scope.bases
        blind = {key: self.truth.get(key) for key in self._blind_writes() if key not in known}
        self.scope.bases = known | blind

    def _blind_writes(self) -> list[str]:
        unread = [key for key in self.changes if key not in self.reads]
        return unread if self.plain else list(filter(self._replaces, unread))

    def _replaces(self, key: str) -> bool:
        deferred = self.operations.get(key)
        return deferred is None or any(kind == operations.PATCH for kind, _ in deferred)

    def conclude(self, value: bytes | None, ending: Ending | None) -> Proposal:
        self.over = self.wary = True
        view, reads, changes = self.view, self.reads, self.changes
        if ending is None:
            proposal = Proposal(view.revision, view.epoch, reads, changes, value)
            proposal.contract = self.contract
            if not changes.keys() <= reads.keys():
                self.fix_bases()
                proposal.bases = {key: self.scope.bases[key] for key in self._blind_writes()}
        else:
            proposal = Proposal(view.revision, view.epoch, reads, ending=ending)
        proposal.guards = self.guards
        if not self.plain:
            self._add_the_rest(proposal)
        if type(view) is Overlay:
            proposal.guessed = bool(
                (changes and ending is None)
                or proposal.scanned()
                or any(is_unmerged(view, key) for key in proposal.observed())
            )
        return proposal

    def _add_the_rest(self, proposal: Proposal) -> None:
        for proviso in self.family.provisos if self.family else ():
            if proposal.ending is not None or not proviso.is_rechecked():
                self._observe_view(proviso.read, proviso.scanned)
                self.exact += proviso.read
        proposal.checks = list(self.checks.values()) or NO_ITEMS
        proposal.ids = self.ids or NO_ENTRIES
        if proposal.ending is not None:
            return
        if deferred := self.operations:
            proposal.operations = deferred
            proposal.writes = {k: v for k, v in self.changes.items() if k not in deferred}
        if self.staged:
            proposal.blobs = large.reachable(proposal.writes.values(), self.staged.get)
        proposal.steps, proposal.effects = list(self.steps) or NO_ITEMS, self.effects or NO_ITEMS
        proposal.tags, proposal.exact = self.tags or NO_ENTRIES, self.exact or NO_ITEMS
        proposal.claims = self.claims or NO_ENTRIES
        if self.scope.depth:
            proposal.in_place = list(self.in_place)
