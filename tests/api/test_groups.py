import asyncio
import os

import pytest

import anabranch as ab
from tests.support import increment, put


@ab.step
def pay(signals, prompt):
    signals.note("paid", prompt)
    return prompt


def offer(b, n):
    b["choice"], b[f"by/{n}"] = n, True
    return n


def fail(b):
    raise KeyError("broken")


def offers(*numbers):
    return [ab.task(offer, n).options(tag=f"tag {n}") for n in numbers]


def test_best_of_merges_only_the_best(rt):
    assert rt.best_of([*offers(1, 3, 2), fail]).result() == 3
    assert dict(rt.snapshot()) == {"choice": 3, "by/3": True}
    assert rt.snapshot().provenance("choice").tag == "tag 3"
    assert rt.best_of(offers(5, 4, 6), score=lambda n: n % 2 == 0).result() == 4


def test_the_critic_sees_candidates(rt):
    async def critic(candidates):
        assert [(c.index, c.value, c.stale, c.causes) for c in candidates] == [
            (1, 7, False, []),
            (2, 8, False, []),
        ]
        assert candidates[0].writes == {"choice": 7, "by/7": True}
        return candidates[0]

    assert rt.best_of([fail, *offers(7, 8)], critic=critic).result() == 7


@pytest.mark.parametrize(
    ("tasks", "critic", "error", "message"),
    [
        ([fail, fail], None, ab.InvariantError, "no candidate is left.*broken"),
        (offers(1), lambda candidates: None, ab.InvariantError, "chose no candidate"),
        (offers(1), lambda candidates: 1 / 0, ZeroDivisionError, "division"),
        (offers(1), lambda candidates: 0, ab.AnabranchError, "one of its candidates"),
        (offers(1), lambda c: ab.Candidate(0, 2, {}, False, []), ab.AnabranchError, "one of its"),
        ([lambda b: {"a": 1}, lambda b: {"a": 2}], None, ab.AnabranchError, "cannot rank"),
        ([], None, ab.AnabranchError, "at least one task"),
    ],
)
def test_a_group_without_a_winner_changes_nothing(rt, tasks, critic, error, message):
    with pytest.raises(error, match=message):
        rt.best_of(tasks, critic=critic).result()
    assert dict(rt.snapshot()) == {}


def plans(signals):
    def ship(b):
        units = min(b["stock"], 30)
        b.add("stock", -units)
        signals.pause("planned")
        return units

    return [ship, lambda b: 0]


def test_the_critic_never_judges_a_stale_candidate_unflagged(rt, signals):
    def critic(candidates):
        signals.note("saw", [(c.value, c.stale, [x.key for x in c.causes]) for c in candidates])
        return candidates[0]

    rt.run(put, "stock", 40)
    reporting = rt.best_of(plans(signals), critic=critic, on_stale="report")
    signals.reached("planned")
    replaying = rt.best_of(plans(signals), critic=critic)
    signals.reached("planned", 2)
    rt.run(put, "stock", 5)
    signals.resume("planned")
    assert (reporting.outcome().status, replaying.result()) == ("stale", 5)
    assert sorted(signals.lines("saw")) == [
        "[(30, True, ['stock']), (0, False, [])]",
        "[(5, False, []), (0, False, [])]",
    ]
    assert rt.snapshot()["stock"] == 0


def test_a_change_during_the_critic_means_choosing_again_and_losers_count(rt, signals):
    @ab.step
    def judge(candidates):
        signals.pause("judging")
        return max(candidates, key=lambda candidate: candidate.value)

    tasks = [lambda b: b.get("loser's key", 0), lambda b: offer(b, pay(signals, 5))]
    handle = rt.best_of(tasks, critic=judge)
    signals.reached("judging")
    rt.run(put, "loser's key", 9)
    signals.resume("judging")
    assert (handle.result(), signals.count("paid")) == (9, 1)
    assert "choice" not in rt.snapshot()


def test_race_does_not_wait_for_its_losers(rt, signals):
    async def waiting(b):
        signals.note("started")
        try:
            await asyncio.Event().wait()
        finally:
            signals.note("cancelled")

    def winner(b):
        signals.wait("started")
        signals.reached("hung")
        return offer(b, 1)

    assert rt.race([fail, lambda b: signals.pause("hung"), waiting, winner]).result() == 1
    signals.wait("cancelled")
    signals.resume("hung")
    assert rt.race([fail, fail]).outcome().status == "rejected"


def test_a_stale_racer_does_not_win(rt, signals):
    def first(b):
        b["first"] = b.get("k")
        signals.pause(f"first {b.attempt}")

    def second(b):
        signals.reached("first 2")
        return offer(b, 2)

    handle = rt.race([first, second])
    signals.reached("first 1")
    rt.run(put, "k", 1)
    signals.resume("first 1")
    assert handle.result() == 2
    assert "first" not in rt.snapshot()
    signals.resume("first 2")


def test_gather_is_one_revision_in_list_order_or_nothing(rt, signals):
    def side_by_side(b, n):
        signals.note("started")
        signals.wait("started", 3)
        b["last"] = n
        return increment(b, "n")

    before = rt.snapshot().revision
    outcome = rt.gather([ab.task(side_by_side, n) for n in range(3)]).outcome()
    assert (outcome.value, outcome.revision) == ([1, 2, 3], before + 1)
    with pytest.raises(KeyError, match="broken"):
        rt.gather([ab.task(increment, "n"), fail]).result()
    assert dict(rt.snapshot()) == {"last": 2, "n": 3}


def test_a_failure_on_a_guess_is_not_final(rt):
    assert rt.gather([ab.task(put, "k", 1), lambda b: b["k"]]).result() == [None, 1]


def test_children_merge_when_waited_for_and_the_rest_in_order(rt):
    def parent(b):
        first, second, _ = (b.submit(lambda c, n=n: c.append("list", n)) for n in range(3))
        assert "list" not in b
        second.result()
        assert (b["list"], second.outcome().merged) == ([1], True)
        return first.id != second.id

    assert rt.run(parent)
    assert rt.snapshot()["list"] == [1, 0, 2]


def test_what_a_failed_or_discarded_child_saw_counts(rt, signals):
    def parent(b):
        failed = not b.submit(lambda child: child["needed"]).outcome().merged
        held = b.branch()
        peeked = held.get("peeked")
        held.discard()
        b["result"] = failed, peeked
        signals.pause(f"attempt {b.attempt}")

    handle = rt.submit(parent)
    for attempt, key in enumerate(["needed", "peeked"], 1):
        signals.reached(f"attempt {attempt}")
        rt.run(put, key, 1)
        signals.resume(f"attempt {attempt}")
    signals.resume("attempt 3")
    handle.result()
    assert rt.snapshot()["result"] == (False, 1)


def test_children_count_only_if_the_top_merges(rt, signals):
    def parent(b):
        b.submit(lambda child: (put(child, "k", 1), child.after_commit(signals.note, "x"))).result()
        raise ValueError

    assert rt.submit(parent).outcome().status == "failed"
    assert (dict(rt.snapshot()), rt.effects(), signals.count("x")) == ({}, [], 0)


def test_child_options_and_held_children(rt, signals):
    async def parent(b):
        late = b.submit(ab.task(lambda c: signals.pause("late")).options(timeout=0.05))
        cancelled = b.submit(lambda c: signals.pause("late"))
        cancelled.cancel()
        refused = b.submit(ab.task(put, "k", 1).options(verify=lambda c, value: False))
        orphan = b.submit(ab.task(put, "j", 1).options(after=refused))
        one, two = b.submit(put, "blind", 1), b.submit(put, "blind", 2)
        with b.branch() as held:
            held["held"] = await held.submit(increment, "n")
        return [(await h.aoutcome()).status for h in (late, cancelled, orphan, refused, one, two)]

    assert rt.run(parent) == ["failed", "cancelled", "cancelled", "rejected", "rebased", "conflict"]
    assert dict(rt.snapshot()) == {"blind": 1, "held": 1, "n": 1}
    signals.resume("late")


def search(b, signals, path):
    pay(signals, path)
    if len(path) == 3:
        b["leaf"] = path
        return path
    return b.best_of([ab.task(search, signals, path + step) for step in "ab"]).result()


@pytest.mark.parametrize("concurrency", [1, 64])
def test_a_replayed_search_pays_for_no_step_twice(open_runtime, signals, concurrency):
    def root(b):
        b["result"] = b.get("clock"), search(b, signals, "")
        if b.attempt == 1:
            signals.pause("searched")

    with open_runtime(concurrency=concurrency) as rt:
        handle = rt.submit(root)
        signals.reached("searched")
        with rt.branch() as rival:
            rival["clock"] = 1
        signals.resume("searched")
        assert handle.outcome().attempts == 2
        assert rt.snapshot()["leaf"] == "bbb"
        assert signals.count("paid") == 15


def test_awaiting_many_children_at_once_needs_no_second_place(open_runtime):
    async def parent(b, name):
        return await asyncio.gather(*(b.submit(increment, f"{name}/{n}") for n in range(3)))

    with open_runtime(concurrency=1) as rt:
        assert [outcome.value for outcome in rt.map(parent, "ab")] == [[1, 1, 1]] * 2


@pytest.mark.parametrize("group", ["best_of", "gather"])
def test_a_group_s_replay_hides_no_conflict(rt, signals, group):
    def blind(b):
        b["blind"] = b.get("read")
        signals.pause("wrote")

    handle = getattr(rt, group)([blind])
    signals.reached("wrote")
    rt.run(lambda b: b.update(read=1, blind="theirs"))
    signals.resume("wrote")
    assert (handle.outcome().status, rt.snapshot()["blind"]) == ("conflict", "theirs")


def test_changes_in_place_reach_children_and_outlast_them(rt):
    def parent(b):
        items = b.setdefault("list", [])
        lengths = []
        for n in range(80):
            items.append(n)
            lengths.append(b.submit(lambda child: len(child["list"])).result())
        b.submit(lambda child: child.append("list", "child")).result()
        items.append("last")
        return lengths

    assert rt.run(parent) == list(range(1, 81))
    assert rt.snapshot()["list"][-2:] == ["child", "last"]


def test_children_spread_over_workers(signals):
    def child(b):
        signals.note("running")
        signals.wait("running", 4)
        return os.getpid(), b["from parent"], b["k"]

    def parent(b):
        b["from parent"] = 1
        signals.pause("forking")
        return {handle.result() for handle in ab.as_completed(b.submit(child) for _ in range(4))}

    with ab.open(address="local", workers=2, initial={"k": "old"}) as rt:
        handle = rt.submit(parent)
        signals.reached("forking")
        rt.run(put, "unrelated", 1)
        signals.resume("forking")
        assert [rest for _, *rest in handle.result()] == [[1, "old"]] * 2


def test_nesting_past_the_limit(rt):
    def dive(b):
        b.add("depth", 1)
        return b.submit(dive).result()

    with pytest.raises(ab.LimitError, match="nested 64 deep"):
        rt.run(dive)
    assert dict(rt.snapshot()) == {}


def test_waiting_plainly_in_an_async_branch_is_refused(rt, signals):
    async def parent(b):
        return b.submit(lambda c: signals.pause("child")).result()

    with pytest.raises(ab.AnabranchError, match="await handle"):
        rt.run(parent)
    signals.resume("child")


def test_a_held_branch_is_a_parent_too(rt, signals):
    with rt.branch() as b:
        b["n"] = 1
        assert b.gather([ab.task(increment, "n")] * 2).result() == [2, 3]
        assert b.submit(lambda child: pay(signals, child["n"])).result() == 3
        assert "n" not in rt.snapshot()
    assert rt.snapshot()["n"] == 3
