"""Speculative branch-and-merge work for agents, on Ray."""

from anabranch.branch.branch import Branch, HeldBranch, current
from anabranch.branch.groups import Candidate
from anabranch.branch.parent import task
from anabranch.branch.steps import charge, idempotency_key, step
from anabranch.client.handle import Handle, as_completed
from anabranch.client.snapshot import Snapshot
from anabranch.model.errors import (
    AnabranchError,
    BudgetError,
    CancelledError,
    ConflictError,
    InvariantError,
    LimitError,
    LogError,
    OutcomeUnknownError,
    RealDivergenceError,
    Reject,
    StaleBranchError,
    TravelError,
    UsageError,
)
from anabranch.model.history import Explanation, Provenance, Revision, Stats
from anabranch.model.outcome import ABSENT, Cause, Outcome
from anabranch.model.rules import Invariant, Rule
from anabranch.model.shipping.resource import resource
from anabranch.model.task import Contract, Task
from anabranch.opening import open
from anabranch.runtime import Runtime

__all__ = [
    "ABSENT", "AnabranchError", "Branch", "BudgetError", "CancelledError", "Candidate", "Cause",
    "ConflictError", "Contract", "Explanation", "Handle", "HeldBranch", "Invariant",
    "InvariantError", "LimitError", "LogError", "Outcome", "OutcomeUnknownError", "Provenance",
    "RealDivergenceError", "Reject", "Revision", "Rule", "Runtime", "Snapshot", "StaleBranchError",
    "Stats", "Task", "TravelError", "UsageError", "as_completed", "charge", "current",
    "idempotency_key", "open", "resource", "step", "task",
]  # fmt: skip
