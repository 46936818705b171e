"""What each read and write depends on, and the outcomes that follow."""

import dataclasses
import datetime
import enum
import math
import random
import uuid
from decimal import Decimal

import numpy as np
import pydantic
import pytest

import anabranch as ab
from tests.support import increment, put


def against(rt, before, use, rival, **options):
    """The outcome of a branch that does `use` while `rival` merges."""
    rt.run(lambda b: (b.clear(), b.update(before)))
    b = rt.branch(**options)
    use(b)
    b["done"] = True
    rt.run(rival)
    return b.merge()


def sets(key, value):
    return lambda b: put(b, key, value)


@pytest.mark.parametrize(
    ("before", "use", "rival", "status", "why"),
    [
        ({"k": 1}, lambda b: b["k"], sets("k", 2), "stale", "value"),
        ({"k": 1}, lambda b: b["k"], sets("k", 1), "rebased", "same_value"),
        ({"k": 1}, lambda b: b["k"], sets("k", 1.0), "stale", "value"),
        ({"k": 1}, lambda b: b["k"], sets("k", True), "stale", "value"),
        ({"k": 1}, lambda b: b["k"], sets("j", 2), "rebased", "other_keys"),
        ({}, lambda b: b.get("k"), sets("k", None), "stale", "value"),
        ({"k": math.nan}, lambda b: b["k"], sets("k", math.nan), "rebased", "same_value"),
        ({"k": {"a": 1, "b": 2}}, lambda b: b["k"], sets("k", {"b": 2, "a": 1}), "stale", "value"),
        ({"k": {1, 9}}, lambda b: b["k"], sets("k", {9, 1}), "rebased", "same_value"),
        ({"k": 1}, lambda b: "k" in b, sets("k", 2), "rebased", "commuted"),
        ({"k": 1}, lambda b: "k" in b, lambda b: b.pop("k"), "stale", "existence"),
        ({"k": 1}, lambda b: b.__delitem__("k"), lambda b: b.pop("k"), "stale", "existence"),
        ({"k": 1}, lambda b: b.__delitem__("k"), sets("k", 2), "conflict", "write"),
        ({"k": 1}, len, sets("k", 2), "rebased", "other_keys"),
        ({"k": 1}, list, sets("j", 2), "stale", "scan"),
        ({"p/1": 1}, lambda b: b.scan("p/"), sets("p/1", 2), "stale", "value"),
        ({"p/1": 1}, lambda b: b.scan("p/"), sets("q/1", 2), "rebased", "other_keys"),
        ({"k": 9}, lambda b: b.at_least("k", 5), sets("k", 5), "rebased", "commuted"),
        ({"k": 9}, lambda b: b.at_least("k", 5), sets("k", 4), "stale", "bound"),
        ({"k": 9}, lambda b: b.at_least("k", 5), sets("k", math.nan), "stale", "bound"),
        ({"k": 1}, lambda b: b.at_most("k", 5), sets("k", 6), "stale", "bound"),
        ({"k": 9}, lambda b: (b.add("k", -4), b.at_least("k", 5)), sets("k", 8), "stale", "bound"),
        ({"k": 1}, sets("k", 2), sets("k", 3), "conflict", "write"),
        ({"k": 1}, sets("k", 2), sets("k", 2), "rebased", "same_value"),
        ({}, sets("k", {"a": 1, "b": 2}), sets("k", {"b": 2, "a": 1}), "rebased", "same_value"),
        ({"k": 0}, lambda b: increment(b, "k"), sets("k", 1), "stale", "value"),
        ({"k": 1}, lambda b: b.add("k", 1), sets("k", 5), "rebased", "commuted"),
        ({"k": 1}, lambda b: b.add("k", 1), sets("k", "text"), "stale", "rule"),
        ({"k": []}, lambda b: b["k"].append(1), lambda b: b.append("k", 2), "stale", "value"),
        ({}, lambda b: b.patch("k", {"a": 1}), sets("k", {"b": 2}), "rebased", "commuted"),
        ({}, lambda b: b.patch("k", {"a": 1}), sets("k", {"a": 2}), "conflict", "write"),
    ],
)
def test_dependencies(rt, before, use, rival, status, why):
    outcome = against(rt, before, use, rival)
    assert outcome.status == status
    assert (outcome.phantoms or {cause.kind for cause in outcome.causes}) == {why}
    assert ("done" in rt.snapshot()) == outcome.merged


@pytest.mark.parametrize(
    ("use", "seen"), [(lambda b: b.scan("p/"), 1), (len, "(present, not read)")]
)
def test_a_scan_s_causes_tell_what_went_and_what_came(rt, use, seen):
    outcome = against(rt, {"p/old": 1}, use, lambda b: put(b, "p/new", b.pop("p/old") + 1))
    scans = [(cause.key, cause.seen, cause.now) for cause in outcome.causes if cause.kind == "scan"]
    assert scans == [("p/new", ab.ABSENT, 2), ("p/old", seen, ab.ABSENT)]


def test_a_scan_does_not_depend_on_a_key_that_the_branch_had_set(rt):
    outcome = against(rt, {}, lambda b: (put(b, "p/x", 1), b.scan("p/")), sets("p/x", 1))
    assert outcome.status == "rebased"


def test_scans_follow_the_branch_s_own_writes(rt):
    def churn(b):
        rng, model = random.Random(0), dict(b)
        for n in range(400):
            key, prefix = f"{rng.randrange(4)}/{rng.randrange(30)}", f"{rng.randrange(4)}/"
            if key in model and n % 2:
                del b[key], model[key]
            else:
                b[key] = model[key] = n
            expected = sorted(item for item in model.items() if item[0].startswith(prefix))
            assert list(b.scan(prefix).items()) == expected
        return model

    assert rt.run(lambda b: (churn(b), b.submit(churn).result()))[1] == dict(rt.snapshot())


def test_deferred_operations_apply_singly_to_the_live_value(rt):
    def use(b):
        b.add("sum", 1e16)
        b.add("sum", -1e16)
        b.append("list", "ours")
        b.patch("dict", {"ours": 1})

    def rival(b):
        b.update({"sum": 1.0, "list": ["theirs"], "dict": {"theirs": 1}})

    assert against(rt, {}, use, rival).merged
    expected = {"sum": 0.0, "list": ["theirs", "ours"], "dict": {"theirs": 1, "ours": 1}}
    assert dict(rt.snapshot()) == {**expected, "done": True}


def test_an_operation_that_cannot_apply_is_stale_then_rejected(rt, signals):
    def add(b):
        b.add("k", 1)
        b["other"] = 1
        signals.pause("added")

    handle = rt.submit(add)
    signals.reached("added")
    rt.run(put, "k", "text")
    signals.resume("added")
    assert (handle.outcome().status, handle.outcome().attempts) == ("rejected", 2)
    assert dict(rt.snapshot()) == {"k": "text"}


def test_a_replay_hides_no_conflict(rt, signals):
    def blind(b):
        b["blind"] = b.get("read")
        signals.pause("wrote")

    handle = rt.submit(blind)
    signals.reached("wrote")
    rt.run(lambda b: b.update(blind="theirs", read=1))
    signals.resume("wrote")
    with pytest.raises(ab.ConflictError, match="'blind'") as raised:
        handle.result()
    assert isinstance(raised.value, ab.RealDivergenceError)
    assert [cause.kind for cause in raised.value.outcome.causes] == ["value", "write"]


def test_a_branch_acts_as_a_dict(rt):
    def use(b):
        b.setdefault("list", []).append(1)
        b["mine"] = mine = {}
        mine["late"] = True
        b.append("list", 2)
        b.add("n", 2)
        b["gone"] = 1
        del b["gone"]
        return b["list"], b["n"], len(b), list(b), "gone" in b, ab.current() is b

    assert rt.run(use) == ([1, 2], 2, 3, ["list", "mine", "n"], False, True)
    assert dict(rt.snapshot()) == {"list": [1, 2], "mine": {"late": True}, "n": 2}


def test_a_branch_that_only_read_takes_effect_at_its_snapshot(rt, signals):
    def read(b):
        seen = b["k"]
        signals.pause("read")
        return seen

    start = rt.submit(put, "k", 1).outcome().revision
    plain, named = rt.submit(read), rt.submit(ab.task(read).options(id="validated read"))
    signals.reached("read", 2)
    rt.run(put, "k", 2)
    signals.resume("read")
    outcome = plain.outcome()
    assert (outcome.status, outcome.value, outcome.revision) == ("committed", 1, start)
    assert named.result() == 2


@pytest.mark.parametrize("clause", ["epoch", "provenance", "revision"])
def test_a_contract_makes_its_own_clause_count(rt, clause):
    events = {
        "epoch": rt.compact,
        "provenance": lambda: rt.run(ab.task(put, "k", 1).options(tag="other")),
        "revision": lambda: rt.run(increment, "elsewhere"),
    }
    for name, event in events.items():
        rt.run(put, "k", 1)
        b = rt.branch(contract=ab.Contract(**{clause: True}))
        assert b["k"] == 1
        event()
        assert [cause.kind for cause in b.merge().causes] == ([clause] if name == clause else [])


def test_a_broken_contract_is_replayed(rt, signals):
    task = ab.task(lambda b: signals.pause("run") or b.epoch)
    handle = rt.submit(task.options(contract=ab.Contract(epoch=True)))
    signals.reached("run")
    rt.compact()
    signals.resume("run")
    assert (handle.result(), handle.outcome().attempts) == (rt.snapshot().epoch, 2)


@pytest.mark.parametrize(
    ("options", "attempts"), [({"on_stale": "report"}, 1), ({"max_attempts": 2}, 2)]
)
def test_a_branch_that_may_not_replay_ends_stale(rt, signals, options, attempts):
    def copy(b):
        b["copy"] = b.get("n")
        signals.pause(f"attempt {b.attempt}")

    handle = rt.submit(ab.task(copy).options(**options))
    for attempt in range(1, attempts + 1):
        signals.reached(f"attempt {attempt}")
        rt.run(increment, "n")
        signals.resume(f"attempt {attempt}")
    with pytest.raises(ab.StaleBranchError, match="'n'"):
        handle.result()
    assert handle.outcome().attempts == attempts


def test_a_held_branch_merges_on_exit_or_raises(rt):
    with rt.branch(tag="mine") as b:
        b["k"] = 1
        assert ab.current() is b
    assert rt.snapshot().provenance("k").tag == "mine"
    with pytest.raises(ab.StaleBranchError), rt.branch() as b:
        b["k"] += 1
        rt.run(increment, "k")
    with pytest.raises(ZeroDivisionError), rt.branch() as b:
        b["k"] = 1 / 0
    assert rt.snapshot()["k"] == 2


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Point:
    x: int


class Model(pydantic.BaseModel):
    tags: set[str]


class Plain:
    def __init__(self):
        self.names = {f"name {n}" for n in range(50)}
        self.again = self.names


def test_values_come_back_equal_and_of_their_own_type(rt):
    values = [
        None, True, 2**80, 1.5, "é", b"\0", [1], (1, (2,)), {1: 2}, {1}, Decimal("1.10"),
        datetime.datetime(2020, 1, 2, 3), datetime.timedelta(1), uuid.uuid4(), Colour.RED, Point(1),
        Model(tags={"a"}), range(3), "large" * 100_000, list(range(10_000)),
    ]  # fmt: skip
    for value in values:
        rt.run(put, "k", value)
        for copy in rt.snapshot()["k"], rt.run(lambda b: b["k"]):
            assert (type(copy), copy) == (type(value), value)
    rt.run(put, "k", np.zeros(100_000))
    rt.run(lambda b: b["k"].__setitem__(5, 1))
    assert rt.snapshot()["k"].sum() == 1


def test_reading_a_pickled_object_is_no_write(rt):
    revision = rt.submit(put, "k", Plain()).outcome().revision
    assert rt.run(lambda b: len(b["k"].names)) == 50
    assert rt.snapshot().revision == revision


def test_a_long_list_is_the_same_value_however_it_was_made(rt):
    items = [f"item {n}" for n in range(2000)]
    assert all(o.merged for o in rt.map(lambda b, item: b.append("k", item), items, ordered=True))
    with rt.branch() as b:
        assert b["k"] == items
        b["length"] = len(items)
        rt.run(put, "k", items)
    assert rt.snapshot()["length"] == 2000
