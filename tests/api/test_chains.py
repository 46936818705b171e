"""`verify`, `after` and ordered maps."""

import pytest

import anabranch as ab
from tests.support import increment, put


def test_verify(rt):
    async def reject(b, value):
        raise ab.Reject(f"{b['k']} is too small")

    task = ab.task(increment, "k")
    assert rt.submit(task.options(verify=lambda b, value: value > 1)).outcome().status == "rejected"
    assert rt.submit(task.options(verify=reject)).outcome().error.reason == "1 is too small"
    assert rt.run(task.options(verify=lambda b, value: b["k"] == value)) == 1


def chain(parent, signals, passes):
    def stage(b, n):
        b["text"] = b.get("text", b.get("seed", "")) + str(n)
        b["last"] = n
        signals.note("drafted")

    def verify(b, value):
        signals.pause("verifying")
        return passes or b["last"] != 1

    handles = [None]
    for n in range(4):
        handles.append(parent.submit(ab.task(stage, n).options(verify=verify, after=handles[-1])))
    return handles[1:]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("passes", "merged", "text"),
    [(True, [True] * 4, "0123"), (False, [True, False, False, False], "0")],
)
def test_successors_start_on_drafts_and_fall_with_them(rt, signals, nested, passes, merged, text):
    def outcomes(handles):
        return [(h.outcome().merged, h.outcome().attempts) for h in handles]

    if nested:
        top = rt.submit(lambda b: outcomes(chain(b, signals, passes)))
    else:
        handles = chain(rt, signals, passes)
    signals.reached("verifying", 4)
    assert dict(rt.snapshot()) == {}
    signals.resume("verifying")
    assert (top.result() if nested else outcomes(handles)) == [(it, 1) for it in merged]
    assert rt.snapshot()["text"] == text


def test_successors_are_repaired_when_a_draft_is_replayed(rt, signals):
    handles = chain(rt, signals, passes=True)
    signals.reached("verifying", 4)
    rt.run(put, "seed", "new ")
    signals.resume("verifying")
    assert all(handle.outcome().merged for handle in handles)
    assert rt.snapshot()["text"] == "new 0123"


def test_after_a_branch_that_has_ended(rt):
    merged, failed = rt.submit(increment, "n"), rt.submit(lambda b: 1 / 0)
    merged.outcome(), failed.outcome()
    assert rt.run(ab.task(increment, "n").options(after=merged)) == 2
    with pytest.raises(ab.CancelledError, match=failed.id):
        rt.run(ab.task(increment, "n").options(after=failed))


def test_a_cycle_of_after_is_refused(rt, signals):
    wait = ab.task(lambda b: signals.pause("held"))
    first = rt.submit(wait.options(id="first"))
    second = rt.submit(wait.options(after=first))
    with pytest.raises(ab.AnabranchError, match="cycle"):
        rt.submit(wait.options(id="first", after=second))
    signals.resume("held")
    assert second.outcome().merged


def test_an_ordered_map_is_a_loop_that_carries_on_past_failures(rt, signals):
    def visit(b, n):
        if n == 0:
            signals.wait("ran", 20)  # So that those behind it run first, on the wrong state.
        signals.note("ran")
        b["last"] = n
        b["trail"] = b.get("trail", "") + f"{n} "
        return 1 / (n % 7)

    outcomes = rt.map(visit, range(100), ordered=True)
    kept = [n for n in range(100) if n % 7]
    assert [n for n, outcome in enumerate(outcomes) if outcome.merged] == kept
    assert dict(rt.snapshot()) == {"last": 99, "trail": "".join(f"{n} " for n in kept)}


def test_an_ordered_item_is_timed_as_if_it_started_in_its_turn(rt, signals):
    def visit(b, n):
        seen = b.get("visits", 0)
        if n == 0 or (n == 3 and seen != 2):  # The one hangs anyway, the other only on a guess.
            signals.pause("hung")
        b["visits"] = seen + 1

    outcomes = rt.map(visit, range(6), ordered=True, timeout=1)
    signals.resume("hung")
    assert [type(outcome.error) for outcome in outcomes] == [TimeoutError] + [type(None)] * 5
    assert rt.snapshot()["visits"] == 5
