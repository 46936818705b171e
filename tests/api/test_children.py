"""Options and contracts on children and on the members of groups."""

import gc
import tracemalloc
from functools import partial

import pytest

import anabranch as ab
from tests.support import increment, put

REVISION, PROVENANCE = ab.Contract(revision=True), ab.Contract(provenance=True)


@pytest.fixture(params=["running", "held"])
def within(request, rt):
    """Calls `fn(b)` in a top-level branch: on a worker, or in the driver's hands."""

    def held(fn, tag=None):
        with rt.branch(tag=tag) as b:
            return fn(b)

    def running(fn, tag=None):
        return rt.run(ab.task(fn).options(tag=tag))

    return held if request.param == "held" else running


def read(b):
    return b["k"]


@ab.step
def spend(n):
    ab.charge(usd=1)
    return n


def summary(outcome):
    return outcome.status, [
        (cause.kind, cause.key, cause.seen, cause.now) for cause in outcome.causes
    ]


@pytest.mark.parametrize(
    ("change", "causes"),
    [
        (lambda b: put(b, "other", 2), [("revision", "other", [1], 2)]),
        (lambda b: b.submit(put, "new", 2).result(), [("revision", "new", ab.ABSENT, 2)]),
        (lambda b: b["other"].append(2), [("revision", "other", [1], [1, 2])]),
        (lambda b: put(b, "other", [1]), []),
    ],
)
def test_a_child_s_revision_contract_covers_its_parent(rt, within, change, causes):
    def parent(b):
        child = b.submit(ab.task(read).options(contract=REVISION, on_stale="report"))
        held = b.branch(contract=REVISION)
        change(b)
        return summary(child.outcome()), summary(held.merge())

    rt.run(lambda b: b.update(k=1, other=[1]))
    assert within(parent) == (("stale" if causes else "committed", causes),) * 2


def test_a_child_that_breaks_its_contract_is_replayed(within):
    def parent(b):
        child = b.submit(ab.task(lambda c: c.attempt).options(contract=REVISION))
        b["other"] = 1
        return child.result()

    assert within(parent) == 2


def retag(tag):
    return lambda b: b.submit(ab.task(put, "k", 1).options(tag=tag)).result()


@pytest.mark.parametrize(
    ("before", "change", "tags"),
    [
        (len, retag("sibling"), ("first", "sibling")),
        (len, retag("first"), None),
        (len, lambda b: put(b, "k", 1), ("first", "top")),
        (len, lambda b: put(b, "other", 1), None),
        (retag("sibling"), lambda b: put(b, "k", 1), ("sibling", "top")),
        (lambda b: put(b, "k", 1), retag(None), None),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_a_child_s_provenance_contract_covers_its_parent(rt, within, nested, before, change, tags):
    def parent(b):
        before(b)
        child = b.submit(ab.task(read).options(contract=PROVENANCE, on_stale="report"))
        change(b)
        return summary(child.outcome())[1]

    rt.run(ab.task(put, "k", 1).options(tag="first"))
    causes = within((lambda b: b.submit(parent).result()) if nested else parent, tag="top")
    assert causes == ([("provenance", "k", *tags)] if tags else [])


def test_a_loser_s_contract_counts(rt, signals):
    def critic(candidates):
        signals.pause("judging")
        return candidates[1]

    loser = ab.task(lambda b: 0).options(contract=REVISION)
    handle = rt.best_of([loser, lambda b: 1], critic=critic)
    signals.reached("judging")
    with rt.branch() as b:
        b["k"] = 1
    signals.resume("judging")
    assert "revision" in [cause.kind for cause in handle.outcome().causes]


def plans(signals):
    def ship(b):
        units = min(b["stock"][0], 30)
        b["shipped"] = units
        signals.pause("planned")
        return units

    return [ship, lambda b: 0]


def noting_critic(signals, choice):
    def critic(candidates):
        saw = [(it.value, it.stale, [(c.now, c.branch) for c in it.causes]) for it in candidates]
        signals.note("saw", saw)
        return candidates[choice]

    return critic


@pytest.mark.parametrize(
    ("on_stale", "choice", "ended", "saw"),
    [
        ("report", 0, ("stale", None), [(30, True, [([5], None)]), (0, False, [])]),
        ("report", 1, ("committed", 0), [(30, True, [([5], None)]), (0, False, [])]),
        ("replay", 0, ("committed", 5), [(5, False, []), (0, False, [])]),
    ],
)
def test_a_nested_critic_judges_by_the_parent_as_it_is_now(
    rt, within, signals, on_stale, choice, ended, saw
):
    def parent(b):
        handle = b.best_of(plans(signals), critic=noting_critic(signals, choice), on_stale=on_stale)
        signals.reached("planned")
        b["stock"][0] = 5
        signals.resume("planned")
        return handle.outcome().status, handle.outcome().value

    rt.run(put, "stock", [40])
    assert within(parent) == ended
    assert signals.lines("saw") == [str(saw)]


def test_a_nested_group_is_not_stale_for_its_predecessor_s_writes(within, signals):
    def parent(b):
        first = b.submit(put, "stock", [40])
        signals.resume("planned")
        group = b.best_of(
            plans(signals), critic=noting_critic(signals, 0), on_stale="report", after=first
        )
        signals.wait("saw")
        return group.result()

    assert within(parent) == 30


def test_a_nested_group_that_restarts_hides_no_conflict(within, signals):
    def blind(b):
        b["blind"] = b.get("read")
        signals.pause("wrote")

    def parent(b):
        handle = b.best_of([blind], critic=lambda candidates: candidates[0])
        signals.reached("wrote")
        b.update(read=1, blind="the parent's")
        signals.resume("wrote")
        return handle.outcome().status, b["blind"]

    assert within(parent) == ("conflict", "the parent's")


@pytest.mark.parametrize(
    ("use", "on_stale", "status"),
    [
        (lambda b: put(b, "copy", b.get("k")), "report", "rejected"),
        (lambda b: put(b, "copy", b.get("k")), "replay", "merged"),
        (lambda b: put(b, "k", 2), "replay", "rejected"),
    ],
)
def test_a_nested_racer_wins_only_if_it_can_merge_into_the_parent(
    within, signals, use, on_stale, status
):
    def parent(b):
        handle = b.race([lambda c: (use(c), signals.pause("racing"))], on_stale=on_stale)
        signals.reached("racing")
        b["k"] = 1
        signals.resume("racing")
        return "merged" if handle.outcome().merged else handle.outcome().status, b.get("copy")

    assert within(parent) == (status, 1 if status == "merged" else None)


def test_a_member_s_causes_blame_no_stranger(rt):
    rt.run(put, "k", 0)
    outcome = rt.gather([ab.task(put, "k", 1), ab.task(read).options(on_stale="report")]).outcome()
    assert [(it.seen, it.now, it.branch) for it in outcome.causes] == [(0, 1, outcome.id)]


@pytest.mark.parametrize("limit", [{"on_stale": "report"}, {"max_attempts": 1}])
@pytest.mark.parametrize("group", ["best_of", "gather"])
def test_a_member_that_may_not_replay_runs_once(rt, signals, group, limit):
    rt.run(put, "stock", [40])
    ship, idle = plans(signals)
    handle = getattr(rt, group)([ab.task(ship).options(**limit), idle])
    signals.reached("planned")
    rt.run(put, "stock", [5])
    signals.resume("planned")
    assert (handle.outcome().status, signals.count("planned.reached")) == ("stale", 1)


@pytest.mark.parametrize("most", [2, 3])
def test_a_racer_keeps_to_its_max_attempts(rt, signals, most):
    def copy(b):
        b["copy"] = b.get("n")
        signals.note("read")
        signals.wait("moved", min(signals.count("read"), most))

    handle = rt.race([ab.task(copy).options(max_attempts=most)])
    for attempt in range(1, most + 1):
        signals.wait("read", attempt)
        rt.run(increment, "n")
        signals.note("moved")
    assert (handle.outcome().status, signals.count("read")) == ("rejected", most)


def test_what_a_failed_member_saw_counts_though_others_are_flagged(rt, signals):
    def needy(b):
        needed = b.get("needed")
        signals.pause("looked")
        return 1 / (needed or 0)

    def other(b):
        b["other"] = 1

    handle = rt.best_of([needy, other], on_stale="report")
    signals.reached("looked")
    rt.run(put, "needed", 1)
    signals.resume("looked")
    assert handle.outcome().status == "stale"


@pytest.mark.parametrize("group", ["best_of", "race", "gather"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_group_comes_after_what_its_members_come_after(rt, group, nested):
    def outcomes(parent):
        for passes in True, False:
            verify = (lambda b, value: True) if passes else (lambda b, value: False)
            first = parent.submit(ab.task(put, "k", 1).options(verify=verify))
            members = [ab.task(read).options(after=first)] * 2
            outcome = getattr(parent, group)(members + [read] * (group == "gather")).outcome()
            yield outcome.value if outcome.merged else outcome.status

    ended = rt.run(lambda b: list(outcomes(b))) if nested else list(outcomes(rt))
    assert ended == [[1, 1, 1] if group == "gather" else 1, "cancelled"]


def test_an_id_merges_once_whatever_its_parent(open_runtime, tmp_path):
    once = ab.task(increment, "n").options(id="once")

    def cousins(b):
        both = [b.submit(lambda child: child.submit(once).result()) for _ in range(2)]
        return [handle.result() for handle in both]

    def fails(b):
        b.submit(once).result()
        raise ValueError

    with open_runtime(tmp_path / "log.db") as rt:
        assert not rt.submit(fails).outcome().merged
        assert rt.run(cousins) == [1, 1]
        rt.compact(keep=0)
    with open_runtime(tmp_path / "log.db") as rt:
        assert rt.gather([once, once, ab.task(increment, "n")]).result() == [1, 1, 2]
        assert rt.race([once]).result() == rt.best_of([once]).result() == rt.run(once) == 1
        with pytest.raises(ab.UsageError, match="other arguments"):
            rt.gather([ab.task(increment, "m").options(id="once")]).result()
        for _ in range(2):
            with rt.branch() as held:
                assert held.submit(ab.task(increment, "n").options(id="held")).result() == 3
        assert dict(rt.snapshot()) == {"n": 3}


def test_rivals_for_a_child_s_id_merge_it_once(rt, signals):
    def count(b):
        b.add("n", 1)
        signals.pause("counted")

    once = ab.task(count).options(id="rival")
    parents = [rt.submit(lambda b: b.submit(once).result()) for _ in range(2)]
    alone = rt.submit(once.options(verify=lambda b, _: signals.pause("held")))
    follower = rt.submit(ab.task(put, "followed", True).options(after=alone))
    signals.reached("counted", 3)
    signals.resume("counted")
    assert sorted(handle.outcome().attempts for handle in parents) == [1, 2]
    winner, loser = sorted((handle.outcome() for handle in parents), key=lambda it: it.attempts)
    [cause] = loser.causes
    assert (cause.kind, cause.now, cause.branch) == ("id", "rival", winner.id)
    assert alone.outcome().revision == cause.revision == winner.revision
    assert follower.outcome().merged
    signals.resume("held")
    assert rt.snapshot()["n"] == 1


def create(b):
    if "made" in b:
        raise KeyError("it exists")
    b["made"] = spend(0)


@pytest.fixture
def ensure(request):
    id = request.node.name

    def ensure(b):
        b.submit(ab.task(create).options(id=id)).result()
        return b.get("made")

    return ensure


def test_an_id_that_merged_after_the_snapshot_shows_with_its_writes(rt, signals, ensure):
    def late(b):
        signals.pause("started")
        return ensure(b)

    handle = rt.submit(late)
    signals.reached("started")
    rt.run(ensure)
    signals.resume("started")
    assert handle.result() == 0


def test_an_id_that_merged_into_an_ancestor_does_not_run_again(rt, within, ensure):
    def count(b):
        b.add("n", spend(1))

    def once(b):
        return b.submit(ab.task(count).options(id=f"{b['name']} count")).result()

    def parent(b):
        b["name"] = b.id
        once(b)
        b.submit(once).result()
        return [ensure(b), b.submit(ensure).result(), b["n"]]

    paid = rt.stats().steps_run
    assert within(parent) == [0, 0, 1]
    assert rt.stats().steps_run == paid + 2


def test_a_child_s_failure_is_not_final_if_its_id_merges_first(rt, signals, ensure):
    def follow(b):
        try:
            return ensure(b)
        finally:
            signals.note("tried")

    first = rt.submit(ab.task(ensure).options(verify=lambda b, _: not signals.wait("tried")))
    assert rt.run(ab.task(follow).options(after=first)) == 0


def test_a_child_is_not_charged_for_a_sibling_whose_id_extends_its_own(within):
    def parent(b):
        doc = f"doc of {b.id}"
        b.submit(ab.task(lambda b: spend(1)).options(id=f"{doc}/1")).result()
        capped = ab.task(lambda b: spend(2)).options(id=doc, budget={"usd": 1})
        return b.submit(capped).result()

    assert within(parent) == 2


@pytest.mark.parametrize("bind", [partial, lambda fn, n: lambda b, n=n: fn(b, n)])
def test_children_keep_their_steps_when_their_list_shifts(rt, signals, bind):
    def work(b, n):
        b[f"out/{n}"] = spend(n)

    def parent(b):
        gc.collect()  # The children of the attempt before are gone, and their steps must not be.
        for n in b.get("todo", [1, 2, 3]):
            b.submit(bind(work, n=n)).result()
        signals.pause("done")

    paid, handle = rt.stats().steps_run, rt.submit(parent)
    signals.reached("done")
    rt.run(put, "todo", [2, 3])
    signals.resume("done")
    assert (handle.outcome().attempts, rt.stats().steps_run) == (2, paid + 3)


def test_a_member_that_runs_out_of_time_on_a_guess_runs_again_in_its_turn(rt, signals):
    def stuck_unless_set(b):
        if "k" not in b:
            signals.wait("never")
        return b["k"]

    hurried = ab.task(stuck_unless_set).options(timeout=1)
    try:
        assert isinstance(rt.gather([hurried]).outcome().error, TimeoutError)
        assert rt.gather([ab.task(put, "k", 1), hurried]).result()[1] == 1
    finally:
        signals.note("never")


def test_options_that_a_member_cannot_have(rt):
    one, two = (ab.task(len).options(after=rt.submit(len)) for _ in range(2))
    with pytest.raises(ab.UsageError, match="after only one branch"):
        rt.gather([one, two])
    with pytest.raises(ab.UsageError, match="one snapshot"):
        rt.best_of([one, len])


def test_each_member_keeps_to_its_own_options(rt, signals):
    def overspend(b):
        return spend(100) + spend(200)

    def win(b):
        b["k"] = spend(1)
        return 1

    members = [
        ab.task(overspend).options(budget={"usd": 1}),
        ab.task(lambda b: signals.pause("late") or 500).options(timeout=0.05),
        ab.task(lambda b: 400).options(verify=lambda b, value: False),
        ab.task(win).options(tag="winner", budget={"usd": 1}, resources={"CPU": 0.01}),
    ]
    assert rt.best_of(members, tag="group").result() == 1
    assert rt.snapshot().provenance("k").tag == "winner"
    signals.resume("late")


@pytest.mark.parametrize(
    ("use", "change", "phantoms"),
    [
        (lambda b: put(b, "j", 1), lambda b: put(b, "k", 2), {"other_keys"}),
        (lambda b: b.add("k", 1), lambda b: put(b, "k", 2), {"commuted"}),
        (lambda b: put(b, "k", 2), lambda b: b.update(k=2, j=1), {"same_value", "other_keys"}),
        (lambda b: put(b, "j", b.get("old")), lambda b: put(b, "old", 0), {"same_value"}),
        (lambda b: put(b, "j", 1), len, set()),
    ],
)
def test_a_child_s_phantoms_say_what_moved_in_its_parent(rt, use, change, phantoms):
    def parent(b):
        b["k"] = 1
        child = b.submit(use)
        change(b)
        return child.outcome().phantoms

    rt.run(put, "old", 0)
    assert rt.run(parent) == phantoms


def test_children_s_writes_count_towards_their_parent_s_limit(monkeypatch):
    monkeypatch.setattr("anabranch.branch.draft.PROPOSAL_BYTES_MAX", 2**20)
    with ab.open(address="inline") as rt:
        with pytest.raises(ab.LimitError, match="several branches"):
            rt.gather([ab.task(put, key, key * 400_000) for key in "abc"]).result()
        assert rt.gather([ab.task(put, key, key * 400_000) for key in "ab"]).outcome().merged


def test_memory_grows_in_step_with_the_children_that_have_ended():
    def parent(b, count):
        before, _ = tracemalloc.get_traced_memory()
        for n in range(count):
            b.submit(ab.task(put, f"{count}/{n}", n).options(id=f"{count}-{n}")).result()
        gc.collect()
        return tracemalloc.get_traced_memory()[0] - before

    with ab.open(address="inline") as rt:
        tracemalloc.start()
        try:
            few, many = (rt.run(parent, count) for count in (300, 1200))
        finally:
            tracemalloc.stop()
    assert many < 6 * few
