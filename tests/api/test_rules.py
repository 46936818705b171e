from functools import partial

import pydantic
import pytest

import anabranch as ab
from tests.support import increment, put


class Item(pydantic.BaseModel):
    count: int = pydantic.Field(ge=0)


def within_capacity(view):
    return sum(view.scan("seat/").values()) <= view["capacity"]


RULES = [
    ab.Rule("stock/", at_least=0, at_most=100),
    ab.Rule("item/", schema=Item),
    ab.Rule("even/", check=lambda n: n % 2 == 0),
    ab.Rule("text/", same=lambda a, b: a.lower() == b.lower()),
    ab.Rule("last/", on_conflict="overwrite"),
    ab.Rule(
        "set/", on_conflict=lambda base, ours, theirs: ours | theirs, check=lambda s: len(s) < 4
    ),
    ab.Invariant(within_capacity, on=["seat/", "capacity"]),
]


@pytest.fixture(scope="module", params=["inline", "local"])
def rt(request):
    initial = {"stock/a": 40, "capacity": 3, "item/a": Item(count=1)}
    with ab.open(address=request.param, initial=initial, rules=RULES) as rt:
        yield rt


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda b: put(b, "stock/a", -1), "at_least=0"),
        (lambda b: b.add("stock/a", 61), "at_most=100"),
        (lambda b: put(b, "stock/b", float("nan")), "at_least=0"),
        (lambda b: put(b, "stock/b", "many"), "at_least=0"),
        (lambda b: put(b, "item/b", {"count": -1}), "schema"),
        (lambda b: setattr(b["item/a"], "count", -1), "schema"),
        (lambda b: put(b, "item/b", {"count": "1"}), "schema"),
        (lambda b: b.add("even/a", 1), "check"),
        (lambda b: put(b, "even/a", None), "TypeError"),
        (lambda b: put(b, "seat/z", 4), "within_capacity"),
        (lambda b: b.pop("capacity"), "within_capacity"),
    ],
)
def test_output_that_breaks_a_rule_is_rejected(rt, fn, reason):
    revision = rt.snapshot().revision
    with pytest.raises(ab.InvariantError, match=reason) as raised:
        rt.run(fn)
    assert (raised.value.outcome.status, raised.value.outcome.attempts) == ("rejected", 1)
    assert rt.snapshot().revision == revision


def test_a_dict_may_meet_a_model_s_schema(rt):
    assert rt.submit(put, "item/plain", {"count": 1}).outcome().merged


def race_two(rt, signals, fn, rival):
    handle = rt.submit(lambda b: (fn(b), signals.pause("ran")))
    signals.reached("ran")
    rt.run(rival)
    signals.resume("ran")
    return handle.outcome()


def test_a_bound_holds_against_deferred_writes(rt, signals):
    outcome = race_two(
        rt, signals, lambda b: b.add("stock/a", -30), lambda b: b.add("stock/a", -35)
    )
    assert (outcome.status, outcome.attempts, outcome.causes[0].kind) == ("rejected", 2, "rule")
    assert rt.snapshot()["stock/a"] == 5


def test_a_check_over_a_deferred_write_is_rechecked_without_a_replay(rt, signals):
    outcome = race_two(rt, signals, lambda b: b.add("even/n", 2), lambda b: b.add("even/n", 4))
    assert (outcome.status, outcome.attempts, rt.snapshot()["even/n"]) == ("rebased", 1, 6)


def test_an_invariant_is_rechecked_without_a_replay_and_still_holds(rt):
    branches = [rt.branch() for _ in range(4)]
    for seat, b in enumerate(branches):
        b[f"seat/{seat}"] = 1
    assert [b.merge().status for b in branches] == ["committed", "rebased", "rebased", "stale"]


def test_same_excuses_only_a_key_that_was_not_set(rt):
    rt.run(put, "text/a", "hello")
    reader, writer = rt.branch(), rt.branch()
    reader["length"] = len(reader["text/a"])
    writer["text/a"] += "!"
    rt.run(put, "text/a", "HELLO")
    assert reader.merge().phantoms == {"equivalent"}
    assert writer.merge().status == "stale"


def test_same_is_no_excuse_under_ordered_or_gather(rt):
    def copy(b):
        b["copy"] = b["text/b"]
        return b["copy"]

    for run in (
        lambda tasks: rt.gather(tasks).result(),
        lambda tasks: [o.value for o in rt.map(lambda b, n: tasks[n](b), [0, 1], ordered=True)],
    ):
        rt.run(put, "text/b", "hello")
        assert run([lambda b: put(b, "text/b", "HELLO"), copy]) == [None, "HELLO"]


def test_a_later_member_does_not_hide_a_breach(rt, signals):
    def ship(b):
        b.add("stock/g", -5)
        signals.pause("shipped")

    rt.run(put, "stock/g", 5)
    handle = rt.gather([ship, lambda b: b.add("stock/g", 5)])
    signals.reached("shipped")
    rt.run(put, "stock/g", 0)
    signals.resume("shipped")
    assert handle.outcome().status == "rejected"


def test_a_child_s_rules_are_rechecked_without_a_replay(rt):
    def use(b):
        b.add("even/child", 2)
        b["seat/child"] = 0

    with rt.branch() as b:
        b.submit(use).result()
        b["unruled"] = 1
        rt.run(lambda rival: (rival.add("even/child", 2), put(rival, "seat/rival", 0)))
    assert rt.snapshot()["even/child"] == 4


def test_a_parent_s_later_write_does_not_hide_a_child_s_breach(open_runtime):
    with open_runtime(initial={"capacity": 3}, rules=RULES) as rt:
        parents = rt.branch(), rt.branch()
        for b in parents:
            b.submit(lambda child: child.add("seat/child", 2)).result()
        parents[0].add("seat/child", -2)
        parents[1]["capacity"] = 9
        rt.run(put, "seat/rival", 2)
        assert [b.merge().status for b in parents] == ["stale", "stale"]


def test_on_conflict(rt):
    branches = [rt.branch() for _ in range(4)]
    for n, b in enumerate(branches):
        b["last/k"], b["set/k"] = n, {n}
    outcomes = [b.merge() for b in branches]
    assert [o.status for o in outcomes] == ["committed", "rebased", "rebased", "conflict"]
    assert outcomes[2].phantoms == {"resolved"}
    assert (rt.snapshot()["last/k"], rt.snapshot()["set/k"]) == (2, {0, 1, 2})


def test_many_checked_adds_need_no_replay(rt):
    outcomes = rt.map(lambda b, n: b.add("even/many", 2), range(500))
    assert {(o.merged, o.attempts) for o in outcomes} == {(True, 1)}
    assert rt.snapshot()["even/many"] == 1000


def test_rules_are_kept_with_the_state(open_runtime, tmp_path):
    log = tmp_path / "log.db"
    with pytest.raises(ab.InvariantError, match=r"initial.*'n' = -1"):
        open_runtime(log, initial={"n": -1}, rules=[ab.Rule("n", at_least=0)])
    open_runtime(log, initial={"n": 1}, rules=[ab.Rule("n", check=lambda n: n < 2)]).close()
    with pytest.raises(ab.InvariantError, match="the state in the log"):
        open_runtime(log, rules=[ab.Rule("n", at_least=5)])
    with open_runtime(log, initial={"n": 0}) as rt:
        assert rt.submit(increment, "n").outcome().status == "rejected"
    with open_runtime(log, rules=[]) as rt:
        assert rt.run(increment, "n") == 2


async def never(*_):
    return False


class Never:
    async def __call__(self, *_):
        return False


@pytest.mark.parametrize("fn", [never, partial(never, 1), Never()])
def test_async_rule_code_is_refused_when_the_rule_is_built(fn):
    for part in "check", "same", "on_conflict":
        with pytest.raises(ab.UsageError, match=f"{part} is async"):
            ab.Rule("k", **{part: fn})
    with pytest.raises(ab.UsageError, match="fn is async"):
        ab.Invariant(fn, on=["k"])


@pytest.mark.parametrize(
    "rule",
    [
        ab.Rule("k", check=lambda value: value == 0 or never()),
        ab.Rule("k", check=lambda value: value == 0 or (False for _ in "k")),
        ab.Invariant(lambda view: view["k"] == 0 or never(), on=["k"]),
    ],
)
def test_an_answer_that_has_yet_to_run_does_not_pass_for_true(rule):
    with ab.open(address="inline", initial={"k": 0}, rules=[rule]) as rt:
        with pytest.raises(ab.InvariantError, match="nothing will run"):
            rt.run(put, "k", 1)
        assert rt.snapshot()["k"] == 0


@pytest.mark.parametrize(
    ("part", "act"),
    [("same", lambda b: put(b, "copy", b["k"])), ("on_conflict", lambda b: put(b, "k", 2))],
)
def test_a_coroutine_neither_excuses_nor_resolves_a_change(part, act):
    rules = [ab.Rule("k", **{part: lambda *_: never()})]
    with ab.open(address="inline", initial={"k": 0}, rules=rules) as rt:
        held = rt.branch()
        act(held)
        rt.run(put, "k", 1)
        assert f"`{part}` for 'k' returned a coroutine" in str(held.merge().error)
        assert dict(rt.snapshot()) == {"k": 1}
