"""`best_of`, `race` and `gather`. Each is an ordinary branch function with children."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from anabranch.branch.attempt import Attempt, Unmerged
from anabranch.branch.calls import current_attempt
from anabranch.branch.children import Child, refusal
from anabranch.branch.family import Family
from anabranch.branch.launcher import CANCELLED
from anabranch.client.waiting import BLOCKING, Latch, drive
from anabranch.model.errors import UsageError
from anabranch.model.outcome import ABSENT, Cause
from anabranch.model.proposal import Ending
from anabranch.model.records import Failure, Mismatch
from anabranch.model.task import digest_of, unpack_calls
from anabranch.model.values import codec, large
from anabranch.state.rebase import any_key, no_key
from anabranch.state.views import View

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
        if not child.launcher.finished.is_set:
            _wait(attempt, child.launcher.finished)
    replayable = [
        child for child in children if replays and child.options.may_replay(attempt.number)
    ]
    live = _newest(attempt, children, confirmed=critic is not None or replayable != children)
    causes = {child: child.check(live, any_key)[1] for child in children}
    doomed = [child for child in replayable if causes[child]]
    for child in children:
        if doomed or not causes[child] or child.proposal.ending:  # All but those to be flagged.
            attempt.observe(child.proposal)
    if doomed:
        blind = {key: attempt.truth.get(key) for it in children for key in it.proposal.bases}
        attempt.scope.bases = blind | attempt.scope.bases
        attempt.interrupt(_distinct([cause for child in doomed for cause in causes[child]]))
    viable = {index: it for index, it in enumerate(children) if it.proposal.ending is None}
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
    racing = list(dict.fromkeys(children))
    while racing:
        child = _first_finished(attempt, racing)
        live = _newest(attempt, [child], confirmed=True)
        _, causes, _ = child.check(live, no_key)
        status = refusal(causes)
        runs = (attempt.number - 1) * _RACER_ATTEMPTS_MAX + child.launcher.attempts
        replayable = status == "stale" and replays and child.options.may_replay(runs)
        if replayable and child.launcher.attempts < _RACER_ATTEMPTS_MAX:
            child.replay(causes, live)
            continue
        racing.remove(child)
        if child.proposal.ending is None and (replayable or not causes):
            # This attempt has read nothing, so any snapshot will do.
            attempt.view = child.launcher.view
            return _crown(attempt, child, children)
        if status is not None:
            child.end(Ending(status, causes=causes))
    for child in children:
        if not child.ended:
            attempt.observe(child.proposal)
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


def _newest(attempt: Attempt, children: list[Child[Any]], *, confirmed: bool) -> View:
    """The state that the group would merge into now."""
    attempt.check_signal()  # Its members have been dismissed, and none would run again.
    if attempt.outlook is None:
        return attempt.scope.newest(attempt, confirmed=confirmed)
    view, staged = attempt.outlook({key for it in children for key in it.proposal_keys()})
    attempt.staged.update(staged)
    return view


def _first_finished(attempt: Attempt, children: list[Child[Any]]) -> Child[Any]:
    while not (finished := [child for child in children if child.launcher.finished.is_set]):
        news = Latch()
        for child in children:
            child.launcher.finished.subscribe(news.set)
        _wait(attempt, news)
    return min(finished, key=lambda child: child.launcher.finished_at)


def _crown(attempt: Attempt, winner: Child[Any], children: list[Child[Any]]) -> Any:
    attempt.absorb(winner.proposal, winner.options.tag)
    winner.end(None)
    for child in children:
        if child is not winner:
            # At the top a loser's call may finish, since the merge may yet fail and need it.
            child.dismiss(at_once=attempt.scope.depth > 0)
            ending = child.proposal.ending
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
    changes = child.launcher.writes()
    writes = {key: ABSENT if it is None else large.load(it, attempt) for key, it in changes.items()}
    if attempt.outlook is None:  # The coordinator knows nothing of a parent's writes.
        causes = attempt.scope.name_rivals(causes)
    shown = [Cause.of(cause, attempt) for cause in causes]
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
        child.end(child.proposal.ending or _LOST)
    errors = [
        f"task {index}: {child.outcome().error!r:.300}" for index, child in enumerate(children)
    ]
    return Unmerged(Ending("rejected", Failure("Reject", f"{reason}: {'; '.join(errors[:4])}")))


def _distinct(causes: list[Mismatch]) -> list[Mismatch]:
    return list({(cause.kind, cause.key): cause for cause in causes}.values())


def _value(child: Child[Any]) -> Any:
    value = child.proposal.value
    assert value is not None
    return codec.decode(value)
