"""What a parent hands over to have one attempt of a child run, here or elsewhere."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from anabranch.branch.attempt import Attempt, Outlook
from anabranch.branch.scope import Scope
from anabranch.model.messages import Fork, Guess
from anabranch.model.proposal import Ending, Proposal
from anabranch.model.records import AttemptRecord
from anabranch.model.task import NO_OPTIONS, Call, Options
from anabranch.state.views import View

# Stops an attempt of a child: at once, or letting calls under way finish for a replay to reuse.
Stop = Callable[[bool], None]


@dataclass(slots=True)
class Order:
    call: Call
    fork: Fork
    view: View
    truth: View
    staged: dict[bytes, bytes]
    span: bytes | None
    stays_near: bool  # Its unfinished calls matter to a replay in this process.
    on_start: Callable[[], None]
    on_draft: Callable[[Guess], None]
    on_done: Callable[[Proposal, AttemptRecord | None], None]
    outlook: Outlook | None = None  # With one, it must run in its parent's process.

    @property
    def options(self) -> Options:
        return self.call.options or NO_OPTIONS

    def begin(self, scope: Scope) -> Attempt:
        fork = self.fork
        scope.depth, scope.runs, scope.durable = fork.depth, fork.runs, fork.durable
        scope.budgets, scope.bases, scope.claimed = fork.budgets, fork.bases, fork.claimed
        self.on_start()
        attempt = Attempt(scope, self.view, self.truth, fork.attempt)
        attempt.outlook, attempt.tag = self.outlook, self.options.tag
        if self.staged:
            attempt.staged.update(self.staged)
        return attempt

    def report(self, attempt: Attempt, proposal: Proposal | None, record: AttemptRecord) -> None:
        """Tell the parent how the attempt ended, unless it was stopped."""
        if attempt.causes:  # It found itself stale, and gave up early.
            proposal = attempt.conclude(None, Ending("stale", causes=attempt.causes))
            proposal.bases, record.causes = attempt.scope.bases, attempt.causes
        if proposal is not None:
            self.on_done(proposal, record)
