"""The two failures that Anabranch exists to end, and faults that users of other systems report."""

from contextlib import suppress

import pydantic
import pytest

import anabranch as ab
from tests.support import increment, put


@ab.step
def think(signals, about):
    signals.note("paid")
    return f"thought about {about}"


def test_forty_units_do_not_become_minus_twenty_five(open_runtime, signals):
    def ship(b, units):
        if b["stock"] < units:
            return "backorder"
        if b.attempt == 1:
            signals.pause("planned")
        b.add("stock", -units)
        return "shipped"

    with open_runtime(initial={"stock": 40}) as rt:
        plan = rt.submit(ship, 30)
        signals.reached("planned")
        rival = rt.submit(lambda b: b.add("stock", -35)).outcome()
        signals.resume("planned")
        outcome = plan.outcome()
        assert (outcome.value, outcome.attempts) == ("backorder", 2)
        assert outcome.causes == [ab.Cause("value", "stock", 40, 5, rival.revision, rival.id)]
        assert rt.snapshot()["stock"] == 5


def test_bookkeeping_costs_no_rerun(open_runtime, signals):
    def execute(b):
        b["result"] = b["shared"] = think(signals, b["k"])
        signals.pause("done")

    with open_runtime(initial={"k": 1}) as rt:
        executor = rt.submit(ab.task(execute).options(tag="executor"))
        signals.reached("done")
        rt.run(put, "k.meta", "note")
        rt.compact()
        rt.run(put, "k", 1)
        rt.run(ab.task(put, "shared", "thought about 1").options(tag="sibling"))
        signals.resume("done")
        outcome = executor.outcome()
        assert (outcome.status, outcome.attempts) == ("rebased", 1)
        assert outcome.phantoms == {"epoch", "other_keys", "same_value", "provenance"}
        assert signals.count("paid") == 1
        assert rt.snapshot().provenance("shared") == ab.Provenance(outcome.id, "executor", 4)


def test_ten_increments_from_zero_give_ten(open_runtime, signals):
    def bump(b):
        n = b["n"]
        if b.attempt == 1:
            signals.note("read")
            signals.wait("read", 10)
        b["n"] = n + 1

    with open_runtime(initial={"n": 0}) as rt:
        for handle in [rt.submit(bump) for _ in range(10)]:
            handle.result()
        assert rt.snapshot()["n"] == 10


def test_lists_gain_each_item_once(open_runtime):
    def nest(b):
        b.submit(lambda child: child["parents"].append("c")).result()
        return b["parents"]

    with open_runtime(initial={"list": ["x"], "parents": ["p"]}) as rt:
        first, second = rt.branch(), rt.branch()
        first.append("list", "a")
        second.append("list", "b")
        assert first.merge().merged
        assert second.merge().phantoms == {"commuted"}
        assert rt.snapshot()["list"] == ["x", "a", "b"]
        assert rt.run(nest) == rt.snapshot()["parents"] == ["p", "c"]


def test_writing_back_all_that_was_read_keeps_both_changes(open_runtime, signals):
    def edit(b, mine):
        state = dict(b)
        state[mine] = think(signals, mine)
        signals.wait("paid", 2)
        b.update(state)

    with open_runtime(initial={"a": "", "b": ""}) as rt:
        assert all(outcome.merged for outcome in rt.map(edit, "ab"))
        assert dict(rt.snapshot()) == {"a": "thought about a", "b": "thought about b"}
        assert signals.count("paid") == 2


def test_a_change_in_place_by_a_failed_branch_touches_nothing(open_runtime):
    def spoil(b, argument):
        b["doc"]["items"].append(2)
        argument.append(2)
        raise ValueError("no")

    initial, argument = {"doc": {"items": [1]}}, [1]
    with open_runtime(initial=initial) as rt:
        with pytest.raises(ValueError, match="no"):
            rt.run(spoil, argument)
        assert rt.run(lambda b: b["doc"]) == initial["doc"] == {"items": [1]}
        assert (rt.history(), argument) == ([], [1])


def test_nothing_waits_for_an_unrelated_slow_branch(open_runtime, signals):
    with open_runtime() as rt:
        slow = rt.submit(lambda b: signals.pause("slow"))
        quick = rt.submit(increment, "n")
        assert rt.run(ab.task(increment, "n").options(after=quick)) == 2
        assert not slow.done()
        signals.resume("slow")


class Product(pydantic.BaseModel):
    name: str


def test_an_equal_model_is_the_same_input(open_runtime, signals):
    def order(b):
        think(signals, Product(name=b["name"]))
        b["n"] += 1
        if b.attempt == 1:
            signals.pause("first")

    with open_runtime(initial={"name": "lamp", "n": 0}) as rt:
        handle = rt.submit(order)
        signals.reached("first")
        rt.run(increment, "n")
        signals.resume("first")
        assert (handle.outcome().attempts, signals.count("paid")) == (2, 1)


def test_one_mail_after_two_stale_attempts_and_none_without_a_merge(open_runtime, signals):
    def notify(b, fail):
        b.after_commit(signals.note, "mail", b["n"])
        if fail:
            raise RuntimeError
        if b.attempt < 3:
            signals.pause(f"attempt {b.attempt}")

    with open_runtime(initial={"n": 0}) as rt:
        handle = rt.submit(notify, False)
        for attempt in 1, 2:
            signals.reached(f"attempt {attempt}")
            rt.run(increment, "n")
            assert signals.count("mail") == 0
            signals.resume(f"attempt {attempt}")
        assert handle.outcome().attempts == 3
        assert rt.submit(notify, True).outcome().status == "failed"
    assert signals.lines("mail") == ["2"]


@pytest.mark.parametrize("write", [increment, lambda b, key: b.add(key, 1)], ids=["set", "add"])
def test_a_slow_reader_does_not_starve(open_runtime, signals, write):
    def slow(b):
        b["copy"] = b["hot"]
        signals.pause("read")
        seen = signals.count("submitted")
        signals.wait("submitted", seen + 10)

    with open_runtime(initial={"hot": 0}) as rt:
        reader = rt.submit(slow)
        signals.reached("read")
        writers = [rt.submit(write, "hot")]
        writers[0].result()
        signals.resume("read")
        while not reader.done():
            writers.append(rt.submit(write, "hot"))
            signals.note("submitted")
            with suppress(TimeoutError):
                writers[-1].result(timeout=0.01)
        assert reader.outcome().merged
        assert 2 <= reader.outcome().attempts <= 6
        assert all(writer.outcome().merged for writer in writers)
        assert rt.snapshot()["hot"] == len(writers)


def test_the_second_of_two_inserts_into_an_empty_prefix_inserts_nothing(open_runtime, signals):
    def remember(b, name):
        if not b.scan("memory/"):
            b[f"memory/{name}"] = think(signals, name)
            signals.wait("paid", 2)

    with open_runtime() as rt:
        outcomes = rt.map(remember, "ab")
        assert len(rt.snapshot()) == 1
        assert [cause.kind for outcome in outcomes for cause in outcome.causes] == ["scan"]


def test_a_cancelled_branch_leaves_no_write_and_no_effect(open_runtime, signals):
    def stubborn(b):
        b["k"] = 1
        b.after_commit(signals.note, "effect")
        signals.pause("running")
        signals.note("returned")

    with open_runtime() as rt:
        handle = rt.submit(stubborn)
        signals.reached("running")
        handle.cancel()
        with pytest.raises(ab.CancelledError) as raised:
            handle.result()
        assert raised.value.outcome.status == "cancelled"
        signals.resume("running")
        signals.wait("returned")
        rt.run(put, "later", 1)
        assert list(rt.snapshot()) == ["later"]
    assert signals.count("effect") == 0
