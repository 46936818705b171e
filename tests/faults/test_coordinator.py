"""The coordinator is killed, is gone for good, or cannot use its log."""

import os
import sqlite3
from contextlib import closing
from functools import partial

import psutil
import pytest
import ray

import anabranch as ab
from tests.faults.processes import coordinator, kill
from tests.faults.work import assert_each_once, booking, order, slow_notice, submit_orders
from tests.support import increment, put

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
