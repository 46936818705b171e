"""The scheduler, by what it pays and replays. Its speed is measured in tests/benchmarks."""

import random
import threading
import time

import pytest

import anabranch as ab
from anabranch.coordinator.gates import DRAFTS_AHEAD_MAX
from tests.support import increment, put


@ab.step
def rewrite(text):
    time.sleep(0.01)  # The paid call.
    return text + 1


def edit(b, key):
    b[key] = rewrite(b.get(key, 0))


def test_branches_queue_on_a_value_that_feeds_a_paid_call(open_runtime):
    with open_runtime(concurrency=8) as rt:
        rt.map(edit, ["one", "other"] * 40)
        assert dict(rt.snapshot()) == {"one": 40, "other": 40}
        assert rt.stats().steps_run < 120  # Racing would pay about four times for each.


def edit_with_a_second_key(b, key):
    other = {"a": "b", "b": "c", "c": "a"}[key]
    b[key] = b[other] = rewrite(b.get(key, 0) + b.get(other, 0)) % 1009


def insert_after_a_scan(b, key):
    b[f"{key}/{rewrite(len(b.scan(f'{key}/')))}"] = True


def edit_in_a_child(b, key):
    b.submit(edit, key).result()


def edit_after_a_child(b, key):
    b.submit(lambda child: None).result()
    edit(b, key)


@pytest.mark.parametrize(
    ("work", "options"),
    [
        (edit, {"max_attempts": 50}),
        (edit_with_a_second_key, {}),
        (insert_after_a_scan, {}),
        (edit_in_a_child, {}),
        (edit_after_a_child, {}),
    ],
)
def test_queues_form_however_the_value_is_reached(work, options):
    with ab.open(address="local", workers=2, concurrency=12) as rt:
        assert all(outcome.merged for outcome in rt.map(work, "abc" * 40, **options))
        assert rt.stats().steps_run < 240  # Racing pays for over 400.


def test_repairs_on_unrelated_keys_of_an_ordered_map_overlap(signals):
    @ab.step
    def revise(key, text):
        signals.note(str(text))
        if text == 0:
            signals.wait(str(text), 10)  # All ten start on the same state, so that eight are stale.
        elif (key, text) == ("a", 2):
            signals.wait(str(text), 2)  # Passed only if the other key's repair runs meanwhile.
        return text + 1

    def work(b, key):
        b[key] = revise(key, b.get(key, 0))

    with ab.open(address="inline") as rt:
        rt.map(work, "ab" * 5, ordered=True)
        assert dict(rt.snapshot()) == {"a": 5, "b": 5}


def test_a_queue_in_an_ordered_map_goes_on_from_drafts_behind_a_slow_item(signals):
    @ab.step
    def extend(text):
        time.sleep(0.01)
        signals.note(f"{len(text)}")
        if text == "up":
            signals.wait("2", 2)  # Two pay for the same text, so that a queue is learned.
        elif text == "slow":
            signals.wait(f"{7 * 50_000}")  # Passed only if all the items behind it get to pay.
        return text + "." * 50_000  # Large values are passed on too.

    def work(b, key):
        b[key] = extend(b.get(key, ""))

    with ab.open(address="inline", initial={"first": "slow", "warm": "up"}) as rt:
        rt.map(work, ["warm"] * 16)
        outcomes = rt.map(work, ["first", *"a" * 8], ordered=True)
        assert all(outcome.merged for outcome in outcomes)
        assert rt.snapshot()["a"] == "." * 8 * 50_000


def test_an_ordered_map_whose_items_move_between_workers_ends():
    def busy_edit(b, pause):
        began = time.thread_time()
        while time.thread_time() - began < 0.01:  # Enough to be spread, and then sent home.
            pass
        time.sleep(pause)
        edit(b, "a")

    for seed in range(8):
        pauses = random.Random(seed).choices([0, 0, 0.005, 0.02], k=16)
        with ab.open(address="inline", workers=2) as rt:
            for pause in pauses[:4]:
                rt.submit(busy_edit, pause)
            assert all(it.merged for it in rt.map(busy_edit, pauses[4:], ordered=True))


def test_a_queue_stays_whole_when_its_function_stops_needing_every_core():
    @ab.step
    def digest(text):
        began = time.thread_time()
        while text < 4 and time.thread_time() - began < 0.05:
            pass
        time.sleep(0.01)
        return text + 1

    def edit(b, key):
        b[key] = digest(b.get(key, 0))

    with ab.open(address="local", workers=2, concurrency=8) as rt:
        rt.map(edit, ["one", "other"] * 100)  # The two have different homes at first.
        assert dict(rt.snapshot()) == {"one": 100, "other": 100}
        assert rt.stats().steps_run < 260  # A split queue pays twice for one key's edits.


def test_branches_do_not_queue_on_a_counter_beside_a_paid_call(open_runtime, signals):
    @ab.step
    def quote(wave):
        signals.note(wave)
        signals.wait(wave, 16)  # Only sixteen at once get past this.

    def order(b, wave):
        stock = b.get("stock", 0)
        quote(wave)
        b["stock"] = stock - 1

    with open_runtime() as rt:
        for wave in "first", "second":
            assert all(outcome.merged for outcome in rt.map(order, [wave] * 16))
        assert (rt.snapshot()["stock"], rt.stats().steps_run) == (-32, 32)


def test_replays_of_a_hot_key_chain(open_runtime):
    with open_runtime() as rt:
        values = [outcome.value for outcome in rt.map(increment, ["n"] * 2000)]
        assert sorted(values) == list(range(1, 2001))
        assert rt.stats().replays < 2000


@pytest.mark.parametrize("count", [2, 128])
def test_siblings_on_unrelated_keys_are_never_replayed(open_runtime, signals, count):
    def sibling(b, n):
        b[f"out/{n}"] = b["shared"]
        signals.pause("read")

    with open_runtime(initial={"shared": 0}, concurrency=count + 1) as rt:
        handles = [rt.submit(sibling, n) for n in range(count)]
        signals.reached("read", count)
        rt.compact()
        rt.run(put, "shared", 0)
        signals.resume("read")
        assert {(h.outcome().status, h.outcome().attempts) for h in handles} == {("rebased", 1)}


def test_threads_may_share_a_branch():
    def work(b):
        def count(n):
            for step in range(300):
                b.add("total", 1)
                b[f"key/{n}/{step}"] = len(b.scan("other/"))

        threads = [threading.Thread(target=count, args=(n,)) for n in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return b["total"], len(b)

    with ab.open(address="inline") as rt:
        assert rt.run(work) == (1200, 1201)


def test_a_long_chain_runs_only_so_far_ahead_of_its_merges(rt, signals):
    def link(b):
        signals.note("drafted")
        return increment(b, "n")

    def verify(b, value):
        signals.pause("verifying")
        return True

    handles = [rt.submit(ab.task(link).options(verify=verify))]
    for _ in range(3 * DRAFTS_AHEAD_MAX):
        handles.append(rt.submit(ab.task(link).options(after=handles[-1])))
    signals.wait("drafted", 1 + DRAFTS_AHEAD_MAX)
    for n in range(20):  # Each round trip would have let another link start.
        rt.run(put, "other", n)
    assert signals.count("drafted") == 1 + DRAFTS_AHEAD_MAX
    signals.resume("verifying")
    assert [handle.result() for handle in handles] == list(range(1, len(handles) + 1))
