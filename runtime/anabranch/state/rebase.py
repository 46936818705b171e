"""Whether a proposal applies to a view, and with what result.

One pure function answers this for the coordinator, for a worker that looks ahead, and for a parent
branch. It compares stored values and never runs user code. Revisions and tags play no part.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from anabranch.model.proposal import Bound, Check, Exists, Keys, Operation, Proposal
from anabranch.model.records import Claim, Mismatch, RuleTerms, Stored
from anabranch.model.values import codec, operations
from anabranch.model.values.large import Blobs
from anabranch.state.views import View

# A scan of a busy prefix can differ in thousands of keys, and a few tell the story.
CAUSES_MAX = 16
# What was seen of a key that was listed, as by iteration or `len`, and is now gone.
_UNREAD = codec.encode("(present, not read)")


def rebase(
    proposal: Proposal,
    view: View,
    rules: Sequence[RuleTerms],
    blobs: Blobs,
    may_overwrite: Callable[[str], bool],
) -> tuple[list[Mismatch], dict[str, Stored]]:
    """Give the causes that stand in the way, or none and the value that each written key gets.

    Causes of the kind "write" come only when there is no other: a conflict is not stale.
    """
    causes = moved(proposal.reads, proposal.checks, view, blobs)
    if not causes and proposal.guards is not None:
        causes = moved(proposal.guards.reads, proposal.guards.checks, view, blobs)
        for cause in causes:
            cause.kind = "rule"
    changes = proposal.writes
    if proposal.operations and not causes:
        changes = changes.copy()
        for key, deferred in proposal.operations.items():
            live = view.get(key)
            try:
                changes[key] = result = apply_all(deferred, live, blobs)
            except operations.Inapplicable:
                result = None
            if result is None or broken_bound(rules, key, result):
                causes.append(Mismatch("rule", key, now=live))
    if proposal.bases and not causes:
        causes = [
            cause
            for cause in conflicts(proposal, view, blobs)
            if cause.key is not None
            and conflict_policy(rules, cause.key) != "overwrite"
            and not may_overwrite(cause.key)
        ]
    return causes, changes


def any_key(key: str) -> bool:
    return True


def no_key(key: str) -> bool:
    return False


def moved(
    reads: Mapping[str, Stored], checks: Iterable[Check], view: View, blobs: Blobs
) -> list[Mismatch]:
    """The observations that do not hold in `view`."""
    get = view.get
    causes = []
    for key, seen in reads.items():
        if get(key) != seen:
            causes.append(Mismatch("value", key, seen, get(key)))
    for check in checks:
        match check:
            case Exists(key, answer) if (get(key) is not None) != answer:
                seen, now = codec.encode(answer), codec.encode(not answer)
                causes.append(Mismatch("existence", key, seen, now))
            case Bound(key) if bound_answer(check, get(key), blobs) != check.answer:
                causes.append(Mismatch("bound", key, check.seen, get(key)))
            case Keys():
                causes += _came_or_went(check, reads, view)
    return causes


def _came_or_went(check: Keys, reads: Mapping[str, Stored], view: View) -> list[Mismatch]:
    keys = view.keys(check.prefix)
    if keys == check.answer:
        return []
    differing = sorted(set(keys).symmetric_difference(check.answer) - check.own)
    live = {key: view.get(key) for key in differing[:CAUSES_MAX]}
    return [
        Mismatch("scan", key, reads.get(key, _UNREAD) if now is None else None, now)
        for key, now in live.items()
    ]


def conflicts(proposal: Proposal, view: View, blobs: Blobs) -> Iterator[Mismatch]:
    """The blind writes whose key another branch has changed to something else."""
    for key, base in proposal.bases.items():
        live = view.get(key)
        if live == base:
            continue
        if key in proposal.writes:
            ours = proposal.writes[key]
            clash = not (operations.alike(live, ours, blobs) or operations.alike(live, base, blobs))
        else:
            clash = any(
                kind == operations.PATCH and operations.clashes(base, live, fields, blobs)
                for kind, fields in proposal.operations[key]
            )
        if clash:
            yield Mismatch("write", key, base, live)


def apply_all(deferred: Iterable[Operation], stored: Stored, blobs: Blobs) -> Stored:
    for kind, operand in deferred:
        stored = operations.apply(kind, stored, operand, blobs)
    return stored


def bound_answer(bound: Bound, stored: Stored, blobs: Blobs) -> bool | None:
    try:
        stored = apply_all(bound.earlier, stored, blobs)
    except operations.Inapplicable:
        return None
    return operations.within(stored, bound.limit, bound.at_least)


def broken_bound(rules: Sequence[RuleTerms], key: str, stored: bytes) -> str | None:
    """The bound that this value breaks, in words."""
    for rule in rules:
        if key.startswith(rule.prefix):
            if rule.at_least and not operations.within(stored, rule.at_least, True):
                return f"Rule({rule.prefix!r}, at_least={codec.decode(rule.at_least)!r})"
            if rule.at_most and not operations.within(stored, rule.at_most, False):
                return f"Rule({rule.prefix!r}, at_most={codec.decode(rule.at_most)!r})"
    return None


def conflict_policy(rules: Sequence[RuleTerms], key: str) -> str:
    """Of the rules for this key that set `on_conflict`, the one with the longest prefix decides."""
    setting = [r for r in rules if r.on_conflict != "reject" and key.startswith(r.prefix)]
    return max(setting, key=lambda rule: len(rule.prefix)).on_conflict if setting else "reject"


def id_clashes(proposal: Proposal, known: Mapping[str, Claim]) -> list[Mismatch]:
    """The ids of its children that have meanwhile merged elsewhere."""
    return [
        Mismatch("id", None, None, codec.encode(id), claim.verdict.revision, claim.within or id)
        for id, had_merged in proposal.ids.items()
        if not had_merged and (claim := known.get(id)) and claim.verdict
    ]
