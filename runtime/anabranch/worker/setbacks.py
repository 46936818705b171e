"""Keeps a top-level branch from starving: after a few losses it asks for a lease.

Under a lease it cannot lose again. None of it is needed for safety.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from anabranch.branch.attempt import Attempt
from anabranch.model.messages import Reserve
from anabranch.model.proposal import Proposal

if TYPE_CHECKING:
    from anabranch.worker.top import TopRun

_SETBACKS_MAX = 3
_LEASE_SECONDS_MIN, _LEASE_SECONDS_MAX = 1.0, 900.0
# A replay this short can share a lease with the rest of its worker.
_BRIEF_SECONDS = 0.002
_BRIEF_ATTEMPTS_MAX, _SHARED_LEASES_MAX = 8, 3


class Setbacks:
    """A run has one from its first loss on."""

    is_brief = awaits_lease = False
    _leased = False
    _count = _refusals = _leases = 0
    _longest, _last_seconds = 0.0, math.inf

    @property
    def call_for_a_lease(self) -> bool:
        return self._count >= _SETBACKS_MAX and not self._leased

    def add(self, run: TopRun) -> None:
        if run.follows is None:  # Losing to its own predecessors is no starvation.
            self._count += 1
            self._leased = False

    def excuse(self) -> None:
        self._count = max(self._count - 1, 0)

    def refused(self, run: TopRun, *, is_stale: bool) -> None:
        if self._refusals and not is_stale:  # Staleness is counted on its own.
            self.add(run)
        self._refusals += 1

    def went_stale(self, run: TopRun, seconds: float, finished: bool) -> None:
        self.is_brief = finished and min(seconds, self._last_seconds) < _BRIEF_SECONDS
        self._longest, self._last_seconds = max(self._longest, seconds), seconds
        # A brief attempt that lost to another thread here has no need of the coordinator's help.
        if self._refusals or not self.is_brief or run.attempts > _BRIEF_ATTEMPTS_MAX:
            self.add(run)
        self._refusals = 0

    def ask(self, ticket: int, attempt: Attempt, offer: Proposal | None, alone: bool) -> Reserve:
        """The request for a lease on all that the attempt has touched."""
        self.awaits_lease = True
        self._leases += 1
        seen = offer or Proposal(0, 0, attempt.reads, checks=list(attempt.checks.values()))
        guarded = attempt.guards.reads if attempt.guards else ()
        keys = list({*seen.observed(), *attempt.changes, *guarded})
        prefixes = [""] if attempt.contract else seen.scanned()
        brief = self.is_brief or offer is not None  # Amending is no replay.
        shared = brief and self._leases <= _SHARED_LEASES_MAX and not alone
        seconds = max(_LEASE_SECONDS_MIN, 3 * self._longest) * 2 ** min(self._leases - 1, 10)
        return Reserve(ticket, keys, prefixes, min(seconds, _LEASE_SECONDS_MAX), shared)

    def granted(self) -> None:
        self.awaits_lease, self._leased = False, True
