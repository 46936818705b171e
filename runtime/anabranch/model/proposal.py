"""What an attempt asks for: "if all that I observed still holds, make these writes"."""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntFlag
from typing import Literal, TypeAlias

from anabranch.model.records import NO_ENTRIES, NO_ITEMS, Claim, Failure, Mismatch, Packed, Stored

# A deferred operation on one key: its kind (see `operations`) and its encoded operand.
Operation: TypeAlias = tuple[int, bytes]


class Term(IntFlag):
    """The clauses of a `Contract`."""

    EPOCH = 1
    PROVENANCE = 2
    REVISION = 4


class Exists(Packed, tag=0):
    key: str
    answer: bool


class Keys(Packed, tag=1):
    """The keys under a prefix, less those that the branch had already written itself."""

    prefix: str
    answer: list[str]
    own: set[str] = set()


class Bound(Packed, tag=2):
    """`at_least` or `at_most`, asked after the branch's own earlier operations on the key."""

    key: str
    limit: bytes
    at_least: bool
    answer: bool | None
    earlier: list[Operation] = []
    seen: Stored = None


Check: TypeAlias = Exists | Keys | Bound


class Guards(Packed):
    """What the rules' own code read. If it moves, the rules are rechecked with no replay."""

    reads: dict[str, Stored] = {}
    checks: list[Check] = []


class Ending(Packed):
    """Why an attempt will not merge."""

    status: Literal["stale", "conflict", "rejected", "failed", "cancelled"]
    failure: Failure | None = None
    causes: list[Mismatch] = []


class Effect(Packed):
    name: str
    call: bytes


class Proposal(Packed, array_like=False, omit_defaults=True):
    """An attempt's output. With an `ending` it has observations only."""

    base: int
    epoch: int
    reads: dict[str, Stored] = NO_ENTRIES
    writes: dict[str, Stored] = NO_ENTRIES
    value: bytes | None = None
    guessed: bool = False  # It saw writes that had not merged.
    bases: dict[str, Stored] = (
        NO_ENTRIES  # For each key set or patched unread, the value to be replaced.
    )
    steps: list[bytes] = NO_ITEMS
    operations: dict[str, list[Operation]] = NO_ENTRIES
    checks: list[Check] = NO_ITEMS
    guards: Guards | None = None
    effects: list[Effect] = NO_ITEMS
    blobs: dict[bytes, bytes] = NO_ENTRIES
    tags: dict[str, str] = NO_ENTRIES  # For keys written by children with a tag of their own.
    exact: list[str] = NO_ITEMS  # Reads that `same` may not excuse.
    in_place: list[str] = NO_ITEMS  # For a parent: the keys that it changed without replacing.
    claims: dict[str, Claim] = NO_ENTRIES  # The given ids of the children that merged into it.
    ids: dict[str, bool] = NO_ENTRIES  # For each id given to a child, whether it had merged before.
    contract: int = 0
    phantoms: int = 0  # Those absorbed by amending it.
    ending: Ending | None = None

    def observed(self) -> Iterator[str]:
        """The single keys that it depends on."""
        for part in (self, self.guards) if self.guards else (self,):
            yield from part.reads
            yield from (check.key for check in part.checks if not isinstance(check, Keys))

    def scanned(self) -> list[str]:
        checks = self.checks + self.guards.checks if self.guards else self.checks
        return [check.prefix for check in checks if isinstance(check, Keys)]

    def written(self) -> list[str]:
        return [*self.writes, *self.operations]

    def stands_alone(self, has_id: bool) -> bool:
        """Whether it takes effect at its own snapshot, whatever has merged since."""
        if self.guessed or self.writes or self.operations or self.ids:
            return False
        return self.ending is not None or not (has_id or self.effects or self.contract)
