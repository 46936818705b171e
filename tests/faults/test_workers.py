"""Workers die, and branches misbehave on them."""

import asyncio
import os
import sys

import psutil
import pytest

import anabranch as ab
from tests.faults.processes import die, kill
from tests.faults.work import assert_each_once, order, submit_orders
from tests.support import increment, until


def test_a_dead_workers_branches_go_elsewhere_with_their_finished_steps(signals):
    with ab.open(address="local", workers=2) as rt:
        handles = submit_orders(rt, signals, range(3), "gate")
        handles += [rt.submit(order, signals, item, "gate") for item in range(3, 6)]
        signals.reached("gate", 6)
        until(lambda: rt.stats().steps_run == 6)
        pids = signals.lines("gate.pids")

        kill(psutil.Process(int(pids[0])))
        signals.reached("gate", 6 + pids.count(pids[0]))
        signals.resume("gate")

        assert_each_once(rt, signals, 6, [handle.result() for handle in handles])
        attempts = [it for handle in handles for it in rt.explain(handle.id).attempts]
        assert sum(it.status == "lost" for it in attempts) == pids.count(pids[0])


def test_a_branch_that_keeps_killing_its_worker_fails_alone(signals):
    with ab.open(address="local", workers=1) as rt:
        neighbours = submit_orders(rt, signals, range(3), "gate")
        signals.reached("gate", 3)
        killer = rt.submit(lambda b: die())

        outcome = killer.outcome()
        signals.resume("gate")

        assert outcome.status == "failed"
        assert "kept killing its worker" in str(outcome.error)
        assert_each_once(rt, signals, 3, [handle.result() for handle in neighbours])


@pytest.fixture(scope="module")
def rt():
    with ab.open(address="local", workers=1, concurrency=2) as rt:
        yield rt


async def count_async(b, key):
    await asyncio.sleep(0)
    return increment(b, key)


def test_branches_that_hang_give_up_their_places_when_they_time_out(rt, signals):
    hang = ab.task(lambda b: signals.pause("hang")).options(timeout=0.3)
    hung = [rt.submit(hang) for _ in range(2)]
    signals.reached("hang", 2)

    assert rt.run(increment, "after hanging") == 1
    assert [type(handle.outcome().error) for handle in hung] == [TimeoutError] * 2
    signals.resume("hang")


def test_a_branch_that_blocks_the_event_loop_holds_up_no_other(rt, signals):
    async def block(b):
        signals.pause("block")
        return increment(b, "blocker")

    blocker = rt.submit(block)
    signals.reached("block")

    assert rt.submit(count_async, "beside").result(timeout=30) == 1
    signals.resume("block")
    assert blocker.result() == 1
    assert signals.count("block.reached") == 1


async def exit_async(b):
    sys.exit(3)


async def exit_in_a_task(b):
    await asyncio.create_task(exit_async(b))


@pytest.mark.parametrize("leave", [lambda b: sys.exit(3), exit_async, exit_in_a_task])
def test_sys_exit_fails_the_branch_and_spares_its_worker(leave, rt):
    worker = rt.run(lambda b: os.getpid())
    with pytest.raises(ab.AnabranchError, match="SystemExit"):
        rt.submit(leave).result(timeout=30)
    assert rt.submit(count_async, leave.__name__).result(timeout=30) == 1
    assert rt.run(lambda b: os.getpid()) == worker
