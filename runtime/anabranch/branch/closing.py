"""From a function that has returned to an output that can be proposed."""

from anabranch.branch.attempt import Attempt
from anabranch.branch.judgement import Breach
from anabranch.client.waiting import Mode
from anabranch.model.proposal import Ending
from anabranch.model.records import Failure


async def gather_in(attempt: Attempt, mode: Mode) -> None:
    """Bring in all that counts as the attempt's output: its children, and changes made in place."""
    if attempt.family is not None:
        await attempt.family.gather_in(mode)
        attempt.family.close()
    attempt.sync()
    attempt.check_outdated()


def judge(attempt: Attempt) -> Ending | None:
    """Whether the attempt's output is wrong on its own snapshot."""
    reason, rules = attempt.broken, attempt.scope.site.rules
    if reason is None and rules.any:
        try:
            attempt.guards = rules.judge(attempt.changes, attempt.operations, attempt.view, attempt)
        except Breach as breach:
            reason, attempt.guards = str(breach), breach.guards
    return None if reason is None else Ending("rejected", Failure("Reject", reason))
