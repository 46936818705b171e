"""Runs the rules' own code: on an attempt's snapshot, and again when what it read has moved."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from anabranch.branch.draft import Draft
from anabranch.branch.schemas import Schema
from anabranch.model.errors import UsageError
from anabranch.model.outcome import ABSENT
from anabranch.model.proposal import Guards, Operation, Proposal
from anabranch.model.records import Mismatch, Phantom, RuleBook, Stored
from anabranch.model.rules import Invariant, Rule
from anabranch.model.shipping import travel
from anabranch.model.validation import check_answer
from anabranch.model.values import codec, large
from anabranch.model.values.describe import describe
from anabranch.model.values.large import Blobs
from anabranch.state.rebase import apply_all, broken_bound, conflict_policy, rebase
from anabranch.state.views import View


class Breach(Exception):
    """A rule does not hold. `guards` has what that finding rests on."""

    def __init__(self, reason: str, key: str, guards: Guards) -> None:
        super().__init__(reason)
        self.key, self.guards = key, guards


class Rules:
    def __init__(self, book: RuleBook) -> None:
        self.terms, self._pickled = book.terms, book.pickled
        self.any = book.pickled is not None
        self._with_same = tuple(rule.prefix for rule in book.terms if rule.has_same)

    @cached_property
    def _listed(self) -> list[Rule | Invariant]:
        return travel.loads(self._pickled) if self._pickled else []

    @cached_property
    def _rules(self) -> list[Rule]:
        """The most specific first."""
        rules = (rule for rule in self._listed if isinstance(rule, Rule))
        return sorted(rules, key=lambda rule: -len(rule.prefix))

    @cached_property
    def _tests(self) -> list[tuple[str, str, Callable[[Any], object]]]:
        schemas = (rule for rule in self._rules if rule.schema is not None)
        return [
            *((rule.prefix, "schema", Schema(rule.schema)) for rule in schemas),
            *((rule.prefix, "check", rule.check) for rule in self._rules if rule.check),
        ]

    @cached_property
    def _invariants(self) -> list[Invariant]:
        return [rule for rule in self._listed if isinstance(rule, Invariant)]

    def invariants_on(self, keys: list[str]) -> list[str]:
        """All prefixes of the invariants that cover any of these keys."""
        ons = (tuple(invariant.on) for invariant in self._invariants)
        return [prefix for on in ons if any(key.startswith(on) for key in keys) for prefix in on]

    def may_amend(self, cause: Mismatch) -> bool:
        """Whether the rules' code might cure this cause."""
        key = cause.key or ""
        if cause.kind == "value":
            return key.startswith(self._with_same)
        return cause.kind == "rule" or (
            cause.kind == "write" and conflict_policy(self.terms, key) == "merge"
        )

    def check_state(self, view: View, blobs: Blobs) -> None:
        """Raise `Breach` unless a whole state keeps the rules."""
        bounded = (rule.prefix for rule in self.terms if rule.at_least or rule.at_most)
        prefixes = {*bounded, *(prefix for prefix, _, _ in self._tests)}
        values = {key: view.get(key) for prefix in prefixes for key in view.keys(prefix)}
        self.judge(values, {}, view, blobs, whole=True)

    def judge(
        self,
        changes: dict[str, Stored],
        deferred: dict[str, list[Operation]],
        view: View,
        blobs: Blobs,
        *,
        whole: bool = False,
    ) -> Guards | None:
        """Raise `Breach` unless the changes keep the rules. Give what the rules' code read."""
        after: Draft | None = None

        def state() -> Draft:
            nonlocal after
            if after is None:
                after = Draft(view, blobs)
                after.changes = changes
                after.operations.update(deferred)
            return after

        for key, stored in changes.items():
            if stored is None:
                continue
            broken = broken_bound(self.terms, key, stored)
            for prefix, kind, test in self._tests:
                if broken is None and key.startswith(prefix):
                    state().read(key)
                    if (why := _refusal(test, large.load(stored, blobs))) is not None:
                        broken = f"the {kind} of Rule({prefix!r}){why}"
            if broken is not None:
                state().read(key)
                shown = reprlib.repr(describe(stored, None))
                raise Breach(f"{key!r} = {shown} breaks {broken}", key, _guards(state()))
        for invariant in self._invariants:
            on = tuple(invariant.on)
            touched = on[0] if whole else None
            touched = next((key for key in changes if key.startswith(on)), touched)
            if touched is None:
                continue
            if (why := _refusal(invariant.fn, _Within(state(), on))) is not None:
                name = getattr(invariant.fn, "__name__", "")
                reason = f"the invariant {name} on {list(on)} does not hold{why}"
                raise Breach(reason, touched, _guards(state()))
        return _guards(after) if after and (after.reads or after.checks) else None

    def settle(
        self,
        proposal: Proposal,
        view: View,
        blobs: Blobs,
        may_overwrite: Callable[[str], bool],
        *,
        exactly: bool = False,
    ) -> tuple[Proposal, list[Mismatch], dict[str, Stored]]:
        """Rebase a proposal, amending it where `same`, `on_conflict` or a recheck allows."""
        causes, changes = rebase(proposal, view, self.terms, blobs, may_overwrite)
        if not causes or not self.any or proposal.ending is not None:
            return proposal, causes, changes
        amended = replace(proposal, guards=None)
        if not exactly:
            self._excuse(amended, causes, blobs)
        causes, changes = rebase(amended, view, self.terms, blobs, may_overwrite)
        conflicts = [cause for cause in causes if cause.kind == "write"]
        theirs = self._resolve(amended, conflicts, blobs) if conflicts else {}
        if theirs:
            causes, changes = rebase(amended, view, self.terms, blobs, may_overwrite)
        if causes:
            return proposal, causes, changes
        try:
            guards = self.judge(changes, amended.operations, view, blobs) or Guards()
        except Breach as breach:
            # A replay would resolve the conflict in the same way, so that one is final.
            moved = next(iter(_moved_guards(proposal, view)), breach.key)
            return proposal, conflicts or [Mismatch("rule", moved, now=view.get(moved))], changes
        amended.guards = Guards(guards.reads | theirs, guards.checks)
        return amended, [], changes

    def _excuse(self, proposal: Proposal, causes: list[Mismatch], blobs: Blobs) -> None:
        excused = {}
        for cause in causes:
            key = cause.key
            if cause.kind != "value" or key is None or not (cause.seen and cause.now):
                continue
            same = next((r.same for r in self._rules if r.same and key.startswith(r.prefix)), None)
            if same is None or key in proposal.writes or key in proposal.exact:
                continue
            answer = same(large.load(cause.seen, blobs), large.load(cause.now, blobs))
            if check_answer(answer, f"`same` for {key!r}"):
                excused[key] = cause.now
        if excused:
            proposal.reads = {**proposal.reads, **excused}
            proposal.phantoms |= Phantom.EQUIVALENT.value

    def _resolve(
        self, proposal: Proposal, conflicts: list[Mismatch], blobs: Blobs
    ) -> dict[str, Stored]:
        """Apply `on_conflict` functions. Give the live values that their results rest on."""
        theirs: dict[str, Stored] = {}
        merged = Draft(_NOWHERE, blobs)
        for conflict in conflicts:
            key = conflict.key
            assert key is not None
            policies = (r.on_conflict for r in self._rules if key.startswith(r.prefix))
            merge = next((policy for policy in policies if policy != "reject"), None)
            if callable(merge):
                deferred = proposal.operations.get(key)
                ours = (
                    apply_all(deferred, conflict.seen, merged) if deferred else proposal.writes[key]
                )
                sides = (conflict.seen, ours, conflict.now)
                value = merge(*(ABSENT if it is None else large.load(it, merged) for it in sides))
                check_answer(value, f"`on_conflict` for {key!r}")
                raw = None if value is ABSENT else codec.encode(value, f"the merge of {key!r}")
                merged.write(key, raw and large.stow(raw, merged))
                theirs[key] = conflict.now
        if theirs:
            for digest, blob in merged.staged.items():
                blobs.put(digest, blob)
            proposal.writes = proposal.writes | merged.changes
            proposal.blobs = proposal.blobs | merged.staged
            proposal.bases = proposal.bases | theirs
            proposal.operations = {k: v for k, v in proposal.operations.items() if k not in theirs}
            proposal.phantoms |= Phantom.RESOLVED.value
        return theirs


_NOWHERE: Any = None  # The view of a draft that is only written to.


def _guards(state: Draft) -> Guards:
    return Guards(state.reads, list(state.checks.values()))


def _moved_guards(proposal: Proposal, view: View) -> Iterator[str]:
    reads = proposal.guards.reads if proposal.guards else {}
    return (key for key, seen in reads.items() if view.get(key) != seen)


def _refusal(test: Callable[[Any], object], subject: object) -> str | None:
    """None if the test passes, else what to add to the reason."""
    try:
        return None if check_answer(test(subject), "it") else ""
    except Exception as error:
        return f": {type(error).__name__}: {error}"


class _Within(Mapping[str, Any]):
    """What an invariant sees: the keys under its prefixes, as they would be after the merge."""

    def __init__(self, state: Draft, on: tuple[str, ...]) -> None:
        self._state, self._on = state, on

    def __getitem__(self, key: str) -> Any:
        if not key.startswith(self._on):
            raise UsageError(f"it reads {key!r}, so add a prefix of that key to `on`")
        stored = self._state.read(key)
        if stored is None:
            raise KeyError(key)
        return large.load(stored, self._state)

    def scan(self, prefix: str = "") -> dict[str, Any]:
        return {key: self[key] for key in self._keys(prefix)}

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys(""))

    def __len__(self) -> int:
        return len(self._keys(""))

    def _keys(self, prefix: str) -> list[str]:
        nested = [on for on in self._on if on.startswith(prefix) or prefix.startswith(on)]
        return sorted({key for on in nested for key in self._state.keys(max(on, prefix, key=len))})
