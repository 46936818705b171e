"""A child's handle. The child runs on a guess, its parent's view, and merges when waited for.

Invariant: a child's outcome is what it would be had it run at the moment of that wait, and whatever
the parent can learn from the outcome has joined the parent's observations.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from anabranch.branch.attempt import Attempt
from anabranch.branch.fork_point import ForkPoint, first_change
from anabranch.branch.launcher import CANCELLED, Launcher
from anabranch.client.handle import Handle
from anabranch.client.loop import on_shared_loop
from anabranch.client.waiting import BLOCKING, Latch, Mode
from anabranch.model.errors import UsageError
from anabranch.model.outcome import Outcome
from anabranch.model.proposal import Ending, Proposal
from anabranch.model.records import Failure, Mismatch, Stored, Verdict
from anabranch.model.task import Call, Options
from anabranch.state.rebase import id_clashes
from anabranch.state.views import Overlay, View

if TYPE_CHECKING:
    from anabranch.telemetry import BranchSpan

T_co = TypeVar("T_co", covariant=True)


class Child(Handle[T_co]):
    in_order = False  # In a gather: it may overwrite the others, and `same` is no excuse.
    _span: BranchSpan | None = None

    def __init__(
        self,
        parent: Attempt,
        id: str,
        options: Options,
        call: Call | None = None,
        after: Child[Any] | None = None,
    ) -> None:
        """Without a `call` it is in its parent's hands."""
        self.id, self._outcome = id, None
        self.parent, self.options, self._call = parent, options, call
        self._after: Child[Any] | None = after
        self._forked = ForkPoint(parent)
        self.launcher: Launcher = Launcher(parent, id, call, self._forked.view)
        self._causes: list[Mismatch] = []
        self._legacy: dict[str, Stored] = {}  # What it and its predecessors merged.

    @property
    def ended(self) -> bool:
        return self._outcome is not None

    @property
    def proposal(self) -> Proposal:
        """That of its latest attempt, which must have finished."""
        assert self.launcher.proposal is not None
        return self.launcher.proposal

    def proposal_keys(self) -> list[str]:
        return [*self.proposal.observed(), *self.proposal.written()]

    def unended_chain(self) -> list[Child[Any]]:
        """This child and those that it comes after, back to one that has ended."""
        chain: list[Child[Any]] = []
        child: Child[Any] | None = self
        while child is not None and not child.ended:
            chain.append(child)
            child = child._after
        return chain

    # Running.

    def start(self, *, stays_near: bool, watches: bool) -> None:
        assert self._call is not None
        launcher, after, telemetry = self.launcher, self._after, self.parent.scope.site.telemetry
        launcher.stays_near = stays_near
        if watches and not self.options.resources:
            launcher.outlook = self._outlook
        if telemetry is not None:
            self._span = telemetry.branch(self.id, self.options.name or self._call.code.name)
            launcher.span = self._span.context
        if after is not None and not after.ended:
            launcher.run_after(after.launcher)
        elif after is None or after.outcome().merged:
            launcher.run(launcher.view)

    def _outlook(self, keys: Iterable[str]) -> tuple[View, dict[bytes, bytes]]:
        parent, after = self.parent, self._after
        with parent.lock:
            view = parent.glance(keys)
            if after is not None and not after.ended:
                view = Overlay(view, after.launcher.draft or {})
            return view, parent.staged.copy()

    def replay(self, causes: list[Mismatch], view: View) -> None:
        self._causes += causes
        self._trace("stale", causes)
        self.launcher.run(view)

    def cancel(self) -> None:
        with self.parent.lock:
            if not self.ended:
                self.launcher.dismiss(at_once=True)
                self.end(CANCELLED)

    def dismiss(self, at_once: bool) -> None:
        self.launcher.dismiss(at_once)
        if self.parent.signalled or self.parent.over:
            self.end(CANCELLED)

    # Waiting.

    def done(self) -> bool:
        if super().done():
            return True
        if not self.launcher.started:
            self.parent.scope.lend_slot()  # Its parent may poll until it is done.
        return False

    async def _wait(self, latch: Latch, mode: Mode, timeout: float | None) -> bool:
        if mode is BLOCKING and on_shared_loop():
            raise UsageError(
                "result() and outcome() would block every async branch. "
                "In an async branch, use `await handle` or `await handle.aoutcome()`."
            )
        return await self.parent.scope.wait(latch, mode, timeout)

    def _poll(self) -> Latch | None:
        if self.parent.signalled or not self.ended:
            self.parent.guard()
        with self.parent.lock:
            for child in self.unended_chain()[::-1]:
                child._fall_with_predecessor()
                while not child.ended:
                    if not child.launcher.finished.is_set:
                        return child.launcher.finished
                    child._merge()
        return None

    def _fall_with_predecessor(self) -> None:
        if self._after is not None and not self._after.outcome().merged:
            self.launcher.dismiss(at_once=True)
            reason = f"it was to merge after {self._after.id!r}, which did not merge."
            self.end(Ending("cancelled", Failure("CancelledError", reason)))

    # Merging.

    def check(
        self, view: View, may_overwrite: Callable[[str], bool]
    ) -> tuple[Proposal, list[Mismatch], dict[str, Stored]]:
        """Rebase its finished attempt on a view."""
        parent, record = self.parent, self.launcher.record
        if record is not None and record.causes:  # It found itself stale, and gave up early.
            return self.proposal, record.causes, {}
        if clashes := id_clashes(self.proposal, parent.claims):
            return self.proposal, clashes, {}
        proposal, causes, changes = parent.scope.site.rules.settle(
            self.proposal, view, parent, may_overwrite, exactly=self.in_order
        )
        if proposal.contract and (
            breaches := self._forked.breaches(proposal, self.launcher.view, view)
        ):
            causes = breaches + [cause for cause in causes if cause.kind != "write"]
        return proposal, causes, changes

    def _merge(self) -> None:
        """End it, or start its next attempt."""
        parent, proposal = self.parent, self.proposal
        only_read = not (proposal.written() or proposal.effects or proposal.ids)
        if self._call is None and only_read and not proposal.contract:
            parent.observe_loosely(proposal)  # It is held, and takes effect at its snapshot.
            parent.steps.update(dict.fromkeys(proposal.steps))
            self.end(proposal.ending)
            return
        if proposal.contract or self.launcher.timed_out:
            parent.sync()
        else:
            parent.sync_keys(self.proposal_keys())
        proposal, causes, changes = self.check(parent.overlay, self._may_overwrite)
        if self.launcher.timed_out and self.options.may_replay(self.launcher.attempts):
            # What it read is lost with it, so anything that has changed may be to blame.
            causes = causes or first_change(self.launcher.view, parent.overlay)
        for cause in causes:  # Or the coordinator would name whoever last merged the key.
            cause.branch = cause.branch or parent.scope.id
        status = refusal(causes)
        if status == "stale" and self.options.may_replay(self.launcher.attempts):
            parent.sync()
            self._forked = ForkPoint(parent)
            self.replay(causes, self._forked.view)
        elif status is not None:
            parent.observe_loosely(proposal)
            self.end(Ending(status, causes=causes))
        elif proposal.ending is not None:
            parent.observe(proposal, exactly=self.in_order)
            self.end(proposal.ending)
        else:
            phantoms = self._forked.phantoms(proposal)
            parent.absorb_lawfully(proposal, self.options.tag, exactly=self.in_order)
            self._legacy = self._after._legacy | changes if self._after else changes
            self.end(None, phantoms)

    def _may_overwrite(self, key: str) -> bool:
        legacy = self._after._legacy if self._after else {}
        return self.in_order or (key in legacy and legacy[key] == self.parent.overlay.get(key))

    def end(self, ending: Ending | None, phantoms: int = 0) -> None:
        """Give the verdict. Without an ending it has merged, and its parent has absorbed it."""
        if self.ended:
            return
        verdict = Verdict(self.id, "rebased" if phantoms else "committed", None, None, phantoms)
        verdict.attempts, verdict.causes = self.launcher.attempts, self._causes
        if ending is None:
            verdict.revision, verdict.value = self.launcher.view.revision, self.proposal.value
        else:
            verdict.status, verdict.failure = ending.status, ending.failure
            verdict.causes = self._causes + ending.causes
        self._outcome = Outcome(verdict, self.parent)
        self._forked.let_go()  # These hold a copy of the parent's writes, which would add up.
        self.launcher.let_go()
        if self._span is not None:
            self._trace(verdict.status, ending.causes if ending else [], phantoms)
            self._span.end(verdict)

    def _trace(self, status: str, causes: list[Mismatch], phantoms: int = 0) -> None:
        telemetry, record = self.parent.scope.site.telemetry, self.launcher.record
        if telemetry is not None and record is not None:
            record.causes = causes
            telemetry.merge(self.id, record, status, phantoms, None, time.time())


def refusal(causes: list[Mismatch]) -> Literal["stale", "conflict"] | None:
    if not causes:
        return None
    return "conflict" if causes[0].kind == "write" else "stale"
