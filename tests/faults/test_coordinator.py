"""The coordinator is killed, is gone for good, or cannot use its log."""

import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import psutil
import pytest
import ray

import anabranch as ab
from tests.faults.processes import coordinator, kill
from tests.faults.work import assert_each_once, booking, order, slow_notice, submit_orders
from tests.support import PATIENCE, increment, put, until

open_on_ray = partial(ab.open, address="local", workers=1)


@pytest.mark.parametrize("log", ["state.db", None])
def test_the_job_carries_on_when_the_coordinator_is_killed(log, tmp_path, signals):
    with open_on_ray(log and tmp_path / log, workers=2) as rt:
        early = [rt.run(order, signals, item) for item in range(3)]
        before = rt.snapshot()
        handles = submit_orders(rt, signals, range(3, 8), "gate")
        signals.reached("gate", 5)

        kill(coordinator())
        handles += [rt.submit(order, signals, item) for item in range(8, 10)]
        signals.resume("gate")

        assert_each_once(rt, signals, 10, early + [handle.result() for handle in handles])
        assert before["orders"] == 3
        assert rt.snapshot().epoch > before.epoch
    assert set(signals.lines("notified")) == set(map(str, range(10)))


def test_branches_without_ids_merge_once_across_kills(tmp_path):
    with open_on_ray(tmp_path / "state.db", workers=2) as rt:
        handles = []
        for _ in range(2):
            victim = coordinator()
            handles += [rt.submit(increment, "count") for _ in range(1500)]
            handles[-1400].result()
            kill(victim)
            rt.snapshot()
        assert sorted(handle.result() for handle in handles) == list(range(1, 3001))
        assert rt.snapshot()["count"] == 3000


def test_an_effect_under_way_outlives_the_coordinator(signals):
    with open_on_ray() as rt:
        rt.run(lambda b: b.after_commit(slow_notice, signals))
        signals.reached("notice")
        kill(coordinator())
        signals.reached("notice", 2)
        signals.resume("notice")
    assert signals.count("noticed") >= 1
    assert len(set(signals.lines("keys"))) == 1


def test_a_coordinator_gone_for_good_leaves_the_outcome_unknown_and_undoes_nothing(
    tmp_path, signals
):
    rt = open_on_ray(tmp_path / "state.db", name="doomed")
    handle = rt.submit(booking, signals)
    signals.reached("booking")

    ray.kill(ray.get_actor("doomed", namespace="anabranch"))

    for call in handle.result, rt.snapshot, partial(rt.submit, put, "k", 1), rt.close:
        with pytest.raises(ab.OutcomeUnknownError, match="may have merged"):
            call()
    assert signals.count("released") == 0


@pytest.mark.parametrize("name", [None, "shared"])
def test_a_full_disk_stops_the_job_and_keeps_all_that_was_acknowledged(name, tmp_path):
    log, acknowledged = tmp_path / "state.db", {}
    with (
        pytest.raises(ab.OutcomeUnknownError, match=r"state\.db is out of space.*Free some space"),
        open_on_ray(log, name=name) as rt,
    ):
        process = coordinator()
        roomy = process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_FSIZE, (1_000_000, roomy[1]))
        for number in range(100):
            value = os.urandom(50_000)
            rt.run(put, f"k{number}", value)
            acknowledged[f"k{number}"] = value

    assert acknowledged
    if name is not None:
        process.rlimit(psutil.RLIMIT_FSIZE, roomy)
    with open_on_ray(log, name=name) as rt:
        assert dict(rt.snapshot()) == acknowledged
        rt.run(put, "more", 1)
        rt.shutdown()


def test_a_log_in_use_is_refused_but_can_be_backed_up(tmp_path):
    log, backup = tmp_path / "state.db", tmp_path / "backup.db"
    with open_on_ray(log) as rt:
        rt.run(increment, "count")
        with pytest.raises(ab.LogError, match="in use"):
            open_on_ray(log)
        with closing(sqlite3.connect(log)) as source, closing(sqlite3.connect(backup)) as copy:
            source.backup(copy)
        assert rt.run(increment, "count") == 2
    with ab.open(backup, address="inline") as rt:
        assert dict(rt.snapshot()) == {"count": 1}


def foreign(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE customers (name)")


def truncated(path):
    with ab.open(path, address="inline", initial={f"k{n}": "x" * 100 for n in range(500)}):
        pass
    os.truncate(path, path.stat().st_size // 2 + 1)


@pytest.mark.parametrize(
    ("make", "complaint"), [(foreign, "not an Anabranch log"), (truncated, "damaged")]
)
def test_a_bad_log_is_refused_and_left_unchanged(make, complaint, tmp_path):
    log = tmp_path / "state.db"
    make(log)
    before = log.read_bytes()
    with pytest.raises(ab.LogError, match=complaint):
        open_on_ray(log)
    assert log.read_bytes() == before
    assert list(tmp_path.iterdir()) == [log]


def test_a_log_that_cannot_be_made_is_refused(tmp_path):
    # Root may write anywhere, so the obstacle is a file where the folder should be.
    (tmp_path / "file").touch()
    with pytest.raises(ab.LogError, match="cannot create the log"):
        open_on_ray(tmp_path / "file" / "state.db")


@ab.step
def slow_call(signals, item):
    signals.pause("call")


def calling(b, signals, item):
    slow_call(signals, item)
    b[f"called/{item}"] = True


def test_calls_under_way_are_not_paid_again_after_a_restart(signals):
    with open_on_ray(workers=2) as rt:
        for item in range(8):
            rt.submit(calling, signals, item)
        signals.reached("call", 8)
        kill(coordinator())
        for _ in range(4):  # These start after the eight have started again.
            rt.submit(lambda b: signals.pause("call"))
        signals.reached("call", 12)
        rt.run(put, "k", 1)
        signals.resume("call")
    assert signals.count("call.reached") == 12


@ab.step
def dollar(item):
    ab.charge(usd=1)


def spending(b, signals, item):
    dollar(item)
    signals.pause("spent")


def test_a_budget_survives_the_coordinator(signals):
    with open_on_ray(budget={"usd": 2}) as rt:
        handles = [rt.submit(spending, signals, item) for item in range(2)]
        until(lambda: rt.stats().spent == {"usd": 2})
        kill(coordinator())
        signals.resume("spent")
        assert all(handle.outcome().merged for handle in handles)
        with pytest.raises(ab.BudgetError):
            rt.run(spending, signals, 2)


@pytest.mark.parametrize("quitter", [0, 1])
def test_a_job_that_quits_leaves_a_shared_id_to_the_other(quitter, signals):
    jobs = [open_on_ray(name="quitting") for _ in range(2)]
    handles = []
    for rt in jobs:
        handles += submit_orders(rt, signals, [0], "gate")
        rt.run(put, "admitted", True)
    with pytest.raises(ZeroDivisionError), jobs[quitter]:
        raise ZeroDivisionError
    signals.resume("gate")
    status = handles[1 - quitter].outcome().status
    jobs[1 - quitter].shutdown()
    assert status in ("committed", "rebased")


def write_last(b, signals, item):
    b["last"] = item
    signals.pause(f"item{item}")


def test_an_ordered_item_may_overwrite_a_predecessor_that_another_job_ran(signals):
    first, second = (open_on_ray(name="lanes") for _ in range(2))
    task = ab.task(write_last, signals)
    with ThreadPoolExecutor() as pool:
        pool.submit(first.map, task, [0], ordered=True, id="m")
        signals.reached("item0")
        longer = pool.submit(second.map, task, [0, 1], ordered=True, id="m")
        signals.reached("item1")
        signals.resume("item0")
        signals.resume("item1")
    last = second.snapshot()["last"]
    first.close()
    second.shutdown()
    assert [outcome.merged for outcome in longer.result()] == [True, True]
    assert last == 1


def test_a_restart_breaks_the_epoch_contract_of_a_running_branch(signals):
    task = ab.task(write_last, signals, 0).options(contract=ab.Contract(epoch=True))
    with open_on_ray() as rt:
        handles = [rt.submit(task), rt.submit(task.options(on_stale="report"))]
        signals.reached("item0", 2)
        kill(coordinator())
        reported = handles[1].outcome(PATIENCE)
        signals.resume("item0")
        replayed = handles[0].outcome()
    assert (reported.status, replayed.merged, replayed.attempts) == ("stale", True, 2)
    assert [cause.kind for cause in reported.causes + replayed.causes] == ["epoch"] * 2
