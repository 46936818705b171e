"""Every error that Anabranch raises."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anabranch.model.outcome import Outcome


class AnabranchError(Exception):
    """The base of all our errors. `outcome` is set when the error reports a branch's end."""

    outcome: Outcome[Any] | None = None


class StaleBranchError(AnabranchError):
    """Something that the branch depends on changed, and it was not allowed to replay."""


class RealDivergenceError(AnabranchError):
    """The branch's output cannot stand, however often it is run."""


class ConflictError(RealDivergenceError):
    """The branch wrote a key without reading it, and another branch changed that key."""


class InvariantError(RealDivergenceError):
    """A rule, an invariant or `verify` does not hold. `reason` is what `ab.Reject` was given."""

    reason = ""


class CancelledError(AnabranchError):
    """The branch was cancelled by its caller, by losing in a group, or through `after`."""


class BudgetError(AnabranchError):
    """A step would have to run, and the budget is spent."""


class OutcomeUnknownError(AnabranchError):
    """The coordinator cannot be reached, and the branch may have merged."""


class Reject(AnabranchError):
    """Raise it in a branch or in `verify` to end the branch as `rejected`, with a reason."""


class LogError(AnabranchError):
    """The log is damaged, foreign, in use, out of space or out of reach."""


class UsageError(AnabranchError, ValueError, TypeError):
    """A call that cannot be right: a bad key, option or argument, or a branch that has ended."""


class TravelError(UsageError):
    """A value or a function cannot be sent to another process, or cannot be loaded in this one."""


class LimitError(UsageError):
    """Input is past one of the limits in `anabranch.model.limits`."""


def reused_id_error(id: str) -> UsageError:
    return UsageError(
        f"the id {id!r} was already submitted with other arguments. "
        "An id names one piece of work: give this one another."
    )
