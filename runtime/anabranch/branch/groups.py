"""`best_of`, `race` and `gather`. Each is an ordinary branch function with children."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from anabranch.branch.attempt import Attempt, Unmerged
from anabranch.branch.calls import current_attempt
from anabranch.branch.children import CANCELLED, Child, Family
from anabranch.client.waiting import BLOCKING, Latch, drive
from anabranch.model.errors import UsageError
from anabranch.model.outcome import ABSENT, Cause
from anabranch.model.proposal import Ending, Proposal
from anabranch.model.records import Failure, Mismatch
from anabranch.model.task import digest_of, unpack_calls
from anabranch.model.values import codec, large
from anabranch.state.rebase import any_key, no_key

T_co = TypeVar("T_co", covariant=True)

# A racer that is stale this often wins all the same: the race is then replayed, under a lease.
_RACER_ATTEMPTS_MAX = 2
_LOST = Ending("cancelled", Failure("CancelledError", "another task of its group won."))


@dataclass(frozen=True)
class Candidate(Generic[T_co]):
    """One finished task of a `best_of`, as the critic sees it."""

    index: int
    value: T_co
    writes: dict[str, Any]  # By key, with `ABSENT` for a deletion.
    stale: bool
    causes: list[Cause]


def best_of(
    _: object,
    members: bytes,
    score: Callable[[Any], Any] | None,
    critic: Callable[[list[Candidate[Any]]], Any] | None,
    replays: bool,
) -> Any:
    attempt, children = _start(members)
    for child in reversed(children):  # Usually the last to finish, so one wait is enough.
        if not child.finished.is_set:
            _wait(attempt, child.finished)
    live = attempt.scope.newest(attempt, confirmed=critic is not None)
    causes = {child: child.check(live, any_key)[1] for child in children}
    for child in children:
        if replays or not causes[child]:
            attempt.observe(_proposal(child))
    if replays and any(causes.values()):
        blind = {key: attempt.truth.get(key) for it in children for key in _proposal(it).bases}
        attempt.scope.bases = blind | attempt.scope.bases
        attempt.interrupt(_distinct([cause for found in causes.values() for cause in found]))
    viable = {index: it for index, it in enumerate(children) if _proposal(it).ending is None}
    if not viable:
        raise _rejection("no candidate is left", children)
    if critic is None:
        winner = _highest(list(viable.values()), score)
    else:
        shown = [_candidate(attempt, index, it, causes[it]) for index, it in viable.items()]
        winner = viable[_choose(critic, shown)]
    if causes[winner]:
        raise Unmerged(Ending("stale", causes=causes[winner]))
    return _crown(attempt, winner, children)


def race(_: object, members: bytes, replays: bool) -> Any:
    attempt, children = _start(members, stays_near=True)
    racing = list(children)
    while racing:
        child = _first_finished(attempt, racing)
        live = attempt.scope.newest(attempt, confirmed=True)
        _, causes, _ = child.check(live, no_key)
        may_replay = replays and bool(causes) and causes[0].kind != "write"
        tired = may_replay and child.attempts >= _RACER_ATTEMPTS_MAX
        if may_replay and not tired and child.retry(causes, live):
            continue
        racing.remove(child)
        if _proposal(child).ending is None and (tired or not causes):
            attempt.view = child.view  # This attempt has read nothing, so any snapshot will do.
            return _crown(attempt, child, children)
        if causes:
            child.end(Ending("conflict" if causes[0].kind == "write" else "stale", causes=causes))
    for child in children:
        if not child.ended:
            attempt.observe(_proposal(child))
    raise _rejection("no task could merge", children)


def gather(_: object, members: bytes) -> list[Any]:
    _, children = _start(members)
    values = []
    for child in children:
        child.in_order = True
        outcome = child.outcome()
        if not outcome.merged:
            verdict = outcome._verdict
            raise Unmerged(Ending(verdict.status, verdict.failure, verdict.causes))  # type: ignore[arg-type]
        values.append(outcome.value)
    return values


def _start(members: bytes, *, stays_near: bool = False) -> tuple[Attempt, list[Child[Any]]]:
    attempt = current_attempt()
    assert attempt is not None
    family = Family.of(attempt)
    return attempt, [family.spawn(call, stays_near=stays_near) for call in unpack_calls(members)]


def _wait(attempt: Attempt, latch: Latch) -> None:
    drive(attempt.scope.wait(latch, BLOCKING, None))
    attempt.check_signal()


def _first_finished(attempt: Attempt, children: list[Child[Any]]) -> Child[Any]:
    while not (finished := [child for child in children if child.finished.is_set]):
        news = Latch()
        for child in children:
            child.finished.subscribe(news.set)
        _wait(attempt, news)
    return min(finished, key=lambda child: child.finished_at)


def _crown(attempt: Attempt, winner: Child[Any], children: list[Child[Any]]) -> Any:
    attempt.absorb(_proposal(winner), winner.options.tag)
    winner.end(None)
    for child in children:
        if child is not winner:
            # At the top a loser's call may finish, since the merge may yet fail and need it.
            child.dismiss(at_once=attempt.scope.depth > 0)
            ending = _proposal(child).ending
            child.end(_LOST if ending is None or ending is CANCELLED else ending)
    return _value(winner)


def _choose(critic: Callable[..., Any], shown: list[Candidate[Any]]) -> int:
    choice = drive(BLOCKING.call(critic, list(shown)))
    if choice is None:
        raise Unmerged(Ending("rejected", Failure("Reject", "the critic chose no candidate.")))
    for candidate in shown:
        # A critic that is a step gives back a copy.
        same_index = isinstance(choice, Candidate) and choice.index == candidate.index
        if choice is candidate or (same_index and digest_of(choice) == digest_of(candidate)):
            return candidate.index
    raise UsageError(
        f"the critic returned {choice!r:.80}. It must return one of its candidates, or None."
    )


def _candidate(
    attempt: Attempt, index: int, child: Child[Any], causes: list[Mismatch]
) -> Candidate[Any]:
    changes = child.check(child.view, any_key)[2]
    writes = {key: ABSENT if it is None else large.load(it, attempt) for key, it in changes.items()}
    shown = [Cause.of(cause, attempt) for cause in attempt.scope.name_rivals(causes)]
    return Candidate(index, _value(child), writes, bool(causes), shown)


def _highest(children: list[Child[Any]], score: Callable[[Any], Any] | None) -> Child[Any]:
    points = [_value(child) for child in children]
    if score is not None:
        points = [drive(BLOCKING.call(score, value)) for value in points]
    try:
        ranks = [(it is not None and it == it, it) for it in points]  # None and NaN come last.
        return children[ranks.index(max(ranks))]
    except (TypeError, ValueError):
        raise UsageError(
            f"best_of cannot rank {points!r:.80}. Give it a score= that is a number, or a critic=."
        ) from None


def _rejection(reason: str, children: list[Child[Any]]) -> Unmerged:
    for child in children:
        child.end(_proposal(child).ending or _LOST)
    errors = [
        f"task {index}: {child.outcome().error!r:.300}" for index, child in enumerate(children)
    ]
    return Unmerged(Ending("rejected", Failure("Reject", f"{reason}: {'; '.join(errors[:4])}")))


def _distinct(causes: list[Mismatch]) -> list[Mismatch]:
    return list({(cause.kind, cause.key): cause for cause in causes}.values())


def _proposal(child: Child[Any]) -> Proposal:
    assert child.proposal is not None
    return child.proposal


def _value(child: Child[Any]) -> Any:
    value = _proposal(child).value
    assert value is not None
    return codec.decode(value)
