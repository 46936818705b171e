"""Calls that are paid for once, though their branch moves, or its id is run again."""

import asyncio
import gc
import time

import pytest

import anabranch as ab
from tests.support import increment, put, until


@ab.step
def book(signals, what, gated=False):
    signals.note("began")
    if gated:
        signals.wait("go")
    ab.charge(usd=1)
    return what


def open_with_both_workers():
    return ab.open(address="inline", workers=2)


def test_a_replay_in_the_rerun_of_an_id_reuses_the_steps_of_grandchildren(signals):
    def leaf(b, what):
        time.sleep(0.02)  # Slow enough to be spread over the workers.
        return book(signals, what)

    def middle(b, i):
        gc.collect()
        time.sleep(0.02)
        return b.gather([ab.task(leaf, (i, j)) for j in range(2)]).result()

    def top(b):
        assert signals.count("fixed")
        increment(b, "n")
        for child in [b.submit(middle, i) for i in range(2)]:
            child.result()
        signals.pause("top")

    with open_with_both_workers() as rt:
        task = ab.task(top).options(id="job")
        assert rt.submit(task).outcome().status == "failed"
        signals.note("fixed")
        rt.submit(task)
        signals.reached("top")
        rt.run(increment, "n")
        signals.resume("top")
    assert signals.count("began") == 4


def test_a_stale_race_stays_with_its_losers_call(signals):
    def fast(b):
        signals.wait("began")
        if increment(b, "n") > 1:
            signals.note("replayed")
            raise ValueError

    def slow(b):
        signals.note("calling")
        book(signals, "seat", True)

    def verify(b, value):
        signals.pause("verify")
        return True

    with open_with_both_workers() as rt:
        rt.submit(lambda b: signals.pause("first worker"))
        signals.reached("first worker")
        rt.race([fast, slow], verify=verify)
        signals.reached("verify")
        rt.run(increment, "n")
        signals.resume("verify")
        signals.wait("replayed")
        signals.wait("calling", 2)
        rt.run(increment, "other")
        signals.note("go")
        signals.resume("first worker")
    assert signals.count("began") == 1


def test_a_rerun_reuses_a_call_that_outlived_the_run_before(signals):
    def job(b):
        if signals.count("began"):
            signals.pause("rerun")
        book(signals, "seat", True)

    with ab.open(address="inline") as rt:
        task = ab.task(job).options(id="job")
        first = rt.submit(task)
        signals.wait("began")
        first.cancel()
        first.outcome()
        rt.submit(task)
        signals.reached("rerun")
        signals.note("go")
        until(lambda: rt.stats().steps_run)
        rt.run(increment, "n")  # The worker has then had its mail.
        signals.resume("rerun")
    assert signals.count("began") == 1


def test_explain_lists_the_calls_of_a_cancelled_attempt(signals):
    def job(b):
        book(signals, "seat")
        signals.pause("job")

    with ab.open(address="inline") as rt:
        handle = rt.submit(job)
        until(lambda: rt.stats().steps_run)
        handle.cancel()
        handle.outcome()
        signals.resume("job")
        assert [attempt.cost for attempt in rt.explain(handle.id).attempts] == [{"usd": 1}]


def test_the_members_that_stay_in_a_gather_keep_their_steps(signals):
    def top(b):
        seats = b.get("seats", "abc")
        b.gather([ab.task(lambda b, seat: book(signals, seat), seat) for seat in seats]).result()
        signals.pause("top")
        b["booked"] = seats

    with ab.open(address="inline") as rt:
        rt.submit(top)
        signals.reached("top")
        rt.run(put, "seats", "bcd")
        signals.resume("top")
    assert signals.count("began") == 4


def test_gathers_keep_their_steps_when_a_replay_swaps_them(rt, signals):
    def reserve(b, seat):
        book(signals, seat)

    async def top(b):
        rows = b.get("rows", ["ab", "cd", "xy", "xyz"])
        await asyncio.gather(*[b.gather(ab.task(reserve, seat) for seat in row) for row in rows])
        await asyncio.to_thread(signals.pause, "top")
        b["booked"] = True

    handle = rt.submit(top)
    signals.reached("top")
    rt.run(put, "rows", ["xyzw", "xyz", "cd", "ab"])
    signals.resume("top")
    assert (handle.outcome().attempts, signals.count("began")) == (2, len("abcd" + "xyzw" + "xyz"))


def test_a_rerun_finds_the_steps_of_a_gather_whose_list_has_changed(rt, signals):
    def top(b):
        b.gather(ab.task(lambda b, seat: book(signals, seat), seat) for seat in b["row"]).result()
        assert b["row"] == "bcd"

    for row in "abc", "bcd":
        rt.run(put, "row", row)
        outcome = rt.submit(ab.task(top).options(id="job")).outcome()
    assert (outcome.merged, signals.count("began")) == (True, 4)


def test_a_held_child_is_known_by_its_tag(rt, signals):
    def top(b):
        for tag in b.get("tags", ["answer"]):
            with b.branch(tag=tag) as held:
                held[tag] = book(signals, tag)
        signals.pause("top")

    handle = rt.submit(top)
    signals.reached("top")
    rt.run(put, "tags", ["tidy", "answer"])
    signals.resume("top")
    assert (handle.outcome().attempts, signals.count("began")) == (2, 2)


@pytest.mark.parametrize("workers", [2, 4])
def test_children_that_were_cut_short_join_their_calls(signals, workers):
    def child(b, seat):
        signals.note("calling")
        return book(signals, seat, True)

    def top(b):
        is_first = increment(b, "n") == 1
        children = [b.submit(child, seat) for seat in ("abcdef" if is_first else "fedcba")]
        if is_first:
            signals.pause("top")
            for handle in children:
                handle.cancel()

    with ab.open(address="inline", workers=workers) as rt:
        rt.submit(top)
        signals.wait("began", 6)
        rt.run(increment, "n")
        signals.resume("top")
        signals.wait("calling", 12)
        rt.run(increment, "other")
        signals.note("go")
    assert signals.count("began") == 6
