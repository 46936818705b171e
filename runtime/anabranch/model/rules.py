"""What must hold in every revision, and how a key merges."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal

from anabranch.model.errors import UsageError
from anabranch.model.records import RuleBook, RuleTerms
from anabranch.model.shipping import travel
from anabranch.model.task import digest_of
from anabranch.model.validation import check_key, check_settings
from anabranch.model.values import codec, operations


@dataclass(frozen=True)
class Rule:
    """Holds for every key under `prefix`. See the API reference for each part."""

    prefix: str
    _: KW_ONLY
    at_least: float | Decimal | None = None
    at_most: float | Decimal | None = None
    schema: Any = None
    check: Callable[[Any], bool] | None = None
    same: Callable[[Any, Any], bool] | None = None
    on_conflict: Literal["reject", "overwrite"] | Callable[[Any, Any, Any], Any] = "reject"

    def __post_init__(self) -> None:
        check_key(self.prefix, "prefix")
        functions = {"check": self.check, "same": self.same, "on_conflict": self.on_conflict}
        check_settings(f"Rule({self.prefix!r})", functions)
        low, high = self.terms.at_least, self.terms.at_most
        if low and high and not operations.within(low, high, False):
            raise UsageError(f"Rule({self.prefix!r}): at_least is above at_most")

    @cached_property
    def terms(self) -> RuleTerms:
        low, high = (None if n is None else encode_limit(n) for n in (self.at_least, self.at_most))
        policy = self.on_conflict
        has_same = self.same is not None
        return RuleTerms(self.prefix, low, high, "merge" if callable(policy) else policy, has_same)


@dataclass(frozen=True)
class Invariant:
    """`fn(view)`, over the keys under the prefixes `on`, holds in every revision."""

    fn: Callable[[Mapping[str, Any]], bool]
    on: Sequence[str]

    def __post_init__(self) -> None:
        several = isinstance(self.on, Iterable) and not isinstance(self.on, str)
        prefixes = list(self.on) if several else [self.on]
        check_settings("Invariant", {"fn": self.fn, "on": prefixes})
        object.__setattr__(self, "on", tuple(check_key(it, "prefix") for it in prefixes))


def encode_limit(number: object) -> bytes:
    limit = codec.encode(number, "the bound")
    if not operations.within(limit, limit, True):
        raise UsageError(f"a bound must be a number, not {number!r:.80}")
    return limit


def bind(rules: Iterable[Rule | Invariant]) -> RuleBook:
    if not isinstance(rules, Iterable):
        raise UsageError(f"rules takes a list, as in rules=[ab.Rule(...)], not {rules!r:.80}")
    listed = list(rules)
    for rule in listed:
        if not isinstance(rule, Rule | Invariant):
            raise UsageError(f"rules takes ab.Rule and ab.Invariant objects, not {rule!r:.80}")
    if not listed:
        return RuleBook()
    terms = [rule.terms for rule in listed if isinstance(rule, Rule)]
    parts = [[getattr(rule, name) for name in rule.__dataclass_fields__] for rule in listed]
    return RuleBook(terms, travel.dumps(listed, "the rules"), digest_of(parts))
