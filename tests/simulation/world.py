"""The clock, the dice and the trace that all parts of one simulation share."""

import heapq
import itertools
from collections import Counter
from random import Random


class Violation(Exception):
    """A promise was broken."""


def require(holds, promise, *details):
    if not holds:
        raise Violation(f"{promise}: {', '.join(map(repr, details))}")


# The most that each fault's chance may be, by call or by commit.
_CALL_FAULTS = {
    "lost request": 0.05,
    "lost reply": 0.05,
    "late request": 0.04,
    "repeated request": 0.04,
    "slow call": 0.15,
    "crash before commit": 0.08,
    "crash after commit": 0.08,
}


class World:
    def __init__(self, seed, trace=None):
        self.dice = Random(seed)
        self.random = self.dice.random
        self.trace = trace
        self.now = 0.0
        self.reached = Counter()
        # Each seed has only some of the faults, since one that is always there hides the others.
        self.calm_at = self.between(1, 3)
        self._chances = {
            fault: most * self.random() if self.chance(0.5) else 0
            for fault, most in _CALL_FAULTS.items()
        }
        self._events = []
        self._order = itertools.count()

    def chance(self, probability):
        return self.random() < probability

    def between(self, low, high):
        return low + (high - low) * self.random()

    def suffers(self, fault):
        struck = self.now < self.calm_at and self.random() < self._chances[fault]
        if struck:
            self.note(fault)
        return struck

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def step(self):
        self.now, _, action, arguments = heapq.heappop(self._events)
        action(*arguments)

    def note(self, path, *details):
        """Count a path as reached."""
        self.reached[path] += 1
        self.say(path, *details)

    def say(self, *details):
        if self.trace:
            self.trace(" ".join([f"{self.now:8.3f}", *map(str, details)]))
