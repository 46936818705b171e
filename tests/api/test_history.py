import sqlite3
from contextlib import closing

import pytest

import anabranch as ab
from anabranch.log import read_log, writer
from tests.support import increment, put, until


def test_history_diff_and_snapshots(open_runtime, tmp_path):
    with open_runtime(tmp_path / "log.db", initial={"a": 1, "b": 1}) as rt:
        first = rt.submit(ab.task(put, "a", 2).options(name="raise", tag="t")).outcome()
        rt.run(lambda b: b["a"])
        rt.run(put, "a", 2)
        rt.run(lambda b: (b.pop("b"), put(b, "c", None)))
    with open_runtime(tmp_path / "log.db") as rt:
        one, two, three = rt.history()
        assert (one.number, one.branch, one.name, one.tag) == (1, first.id, "raise", "t")
        assert (one.changes, two.changes) == ({"a": (1, 2)}, {"a": (2, 2)})
        assert one.time <= three.time
        assert rt.history("b") == [three]
        assert rt.diff(0, 3) == {"a": (1, 2), "b": (1, ab.ABSENT), "c": (ab.ABSENT, None)}
        assert (rt.diff(1, 2), rt.diff(1, 0)) == ({}, {"a": (2, 1)})
        old = rt.snapshot(at=1)
        assert (dict(old), len(old), old.revision) == ({"a": 2, "b": 1}, 2, 1)
        assert old.provenance("a") == ab.Provenance(first.id, "t", 1)
        assert old.provenance("b") == ab.Provenance(None, None, 0)
        assert rt.stats().outcomes == {"committed": 4}
        with pytest.raises(ab.AnabranchError, match="no revision 9"):
            rt.snapshot(at=9)


def test_compaction_keeps_what_live_snapshots_need(open_runtime, tmp_path):
    with open_runtime(tmp_path / "log.db", initial={"big": "a" * 100_000, "n": 0}) as rt:
        snapshot, held = rt.snapshot(), rt.branch()
        rt.run(put, "big", "b" * 100_000)
        for _ in range(5):
            rt.run(increment, "n")
        rt.compact(keep=2)
        assert [revision.number for revision in rt.history()] == [5, 6]
        assert (snapshot["big"][0], snapshot["n"], held["n"]) == ("a", 0, 0)
        assert (rt.snapshot(at=4)["n"], rt.snapshot().epoch) == (3, snapshot.epoch + 1)
        with pytest.raises(ab.AnabranchError, match="compaction"):
            rt.snapshot(at=3)
    with open_runtime(tmp_path / "log.db") as rt:
        rt.compact(keep=0)
        assert (rt.history(), rt.snapshot()["n"], rt.snapshot()["big"][0]) == ([], 5, "b")


def test_watch(open_runtime):
    with open_runtime() as rt:
        rt.run(put, "job/0", 0)
        news, everything = rt.watch("job/"), rt.watch(since=0)
        rt.run(put, "other", 1)
        rt.submit(put, "job/1", 1)
        assert next(news).changes == {"job/1": (ab.ABSENT, 1)}
        assert [next(everything).number for _ in range(3)] == [1, 2, 3]
    assert list(news) == []


def test_a_watch_that_is_behind_outlasts_compaction(open_runtime, tmp_path):
    with open_runtime(tmp_path / "log.db") as rt:
        news = rt.watch("job/")
        for n in range(6):
            rt.run(put, f"job/{n}" if n % 2 else "other", n)
        rt.compact(keep=0)
        rt.run(put, "job/last", 0)
        assert [next(news).number for _ in range(4)] == [2, 4, 6, 7]
        rt.run(put, "job/last", 1)
        assert next(news).number == 8

        def oldest_once_compacted():
            rt.run(lambda b: None)  # Its frame tells of the pins that have gone.
            rt.compact(keep=0)
            with read_log(str(tmp_path / "log.db")) as reader:
                return next(reader.revisions()).verdict.revision

        until(lambda: oldest_once_compacted() == 8)  # What it has passed is not kept for it.


def test_values_and_provenance_survive_checkpoints_among_merges(tmp_path, monkeypatch):
    def shuffle(b, n):
        b[f"{n * 37 % 3000:04}"] = b[f"{n:04}/new"] = -n
        b.pop(f"{n * 53 % 3000:04}", None)

    def everything(rt):
        state = rt.snapshot()
        return {key: (value, state.provenance(key)) for key, value in state.scan("").items()}

    monkeypatch.setattr(writer, "CHECKPOINT_BYTES_MIN", 0)
    monkeypatch.setattr(writer, "PART_BYTES_MIN", 1)
    log, initial = tmp_path / "log.db", {f"{n:04}": n for n in range(3000)}
    with ab.open(log, address="inline", initial=initial) as rt:
        for start in range(0, 1500, 50):
            rt.map(shuffle, range(start, start + 50), tag=f"from {start}")
        expected = everything(rt)
    with closing(sqlite3.connect(log)) as database:
        assert database.execute("SELECT min(batch) FROM anabranch_checkpoint").fetchone() > (0,)
    with read_log(str(log)) as reader:
        assert reader.verify() == []
    with ab.open(log, address="inline") as rt:
        assert everything(rt) == expected


def test_revert(open_runtime, signals):
    with open_runtime(initial={"k": 1}, rules=[ab.Rule("n", at_least=0)]) as rt:
        rt.run(lambda b: (put(b, "k", 2), put(b, "new", 1), b.after_commit(signals.note, "mail")))
        undone = rt.revert(1)
        assert (undone.revision, dict(rt.snapshot())) == (2, {"k": 1})
        assert rt.revert(1).revision == rt.snapshot().revision == 2
        rt.run(put, "k", 3)
        assert (rt.revert(2).status, rt.snapshot()["k"]) == ("conflict", 3)
        for amount in 10, 5, -12:
            rt.run(lambda b, n=amount: b.add("n", n))
        assert rt.revert(4).status == "rejected"
        assert (rt.revert(6).merged, rt.revert(4).merged, rt.snapshot()["n"]) == (True, True, 5)
        with pytest.raises(ab.AnabranchError, match="no revision"):
            rt.revert(99)
    assert signals.count("mail") == 1


def test_a_revert_conflicts_for_as_long_as_the_later_change_stands(tmp_path):
    def story(outcome):
        return outcome.status, str(outcome.error), outcome.attempts, outcome.causes

    with ab.open(tmp_path / "log.db", address="inline", initial={"k": 0}) as rt:
        rt.run(put, "k", 1)
        rt.run(put, "k", 2)
        refusal = story(rt.revert(1))
        rt.run(put, "other", 1)
        assert (refusal[0], story(rt.revert(1))) == ("conflict", refusal)
    with ab.open(tmp_path / "log.db", address="inline") as rt:
        assert story(rt.revert(1)) == refusal
        assert (rt.revert(2).revision, rt.revert(1).revision, rt.snapshot()["k"]) == (4, 5, 0)
        rt.run(put, "k", 3)
        assert (rt.revert(1).revision, rt.snapshot()["k"]) == (5, 3)


def test_explain_and_stats_tell_of_an_identical_replay(open_runtime, signals):
    def idle_reader(b):
        b["out"] = b.get("noise", 0) >= 0
        signals.pause("read")

    with open_runtime() as rt:
        handle = rt.submit(idle_reader)
        signals.reached("read")
        rival = rt.submit(increment, "noise").outcome()
        signals.resume("read")
        handle.result()
        first, second = rt.explain(handle.id).attempts
        assert (first.status, second.status, second.identical) == ("stale", "committed", True)
        assert first.causes == [ab.Cause("value", "noise", ab.ABSENT, 1, 1, rival.id)]
        stats = rt.stats()
        assert (stats.replays, stats.identical_replays, stats.hot_keys) == (1, 1, {"noise": 1})
        with pytest.raises(ab.AnabranchError, match="no branch"):
            rt.explain("nobody")


def test_a_users_branch_never_passes_for_a_revert():
    def refund(b, order):
        b["refund"] = order

    with ab.open(address="inline") as rt:
        rt.run(put, "k", 1)
        rt.run(ab.task(refund, 1).options(id="revert-1"))
        own_id = rt.revert(1).id
        assert dict(rt.snapshot()) == {"refund": 1}
    with ab.open(address="inline") as rt:
        rt.run(ab.task(refund, 1).options(id=own_id))
        with pytest.raises(ab.UsageError, match="already submitted"):
            rt.revert(1)


def test_a_revert_that_is_out_of_range_names_the_revision_asked_for():
    with ab.open(address="inline") as rt:
        for value in range(3):
            rt.run(put, "k", value)
        rt.compact(keep=1)
        for revision, why in (1, "compaction"), (2, "compaction"), (4, "it does"), (99, "it does"):
            with pytest.raises(ab.UsageError, match=f"no revision {revision} to revert: {why}"):
                rt.revert(revision)


@pytest.mark.parametrize("merges_again", [True, False])
def test_a_runtime_whose_log_is_renamed_says_so(tmp_path, merges_again):
    log, elsewhere = tmp_path / "log.db", tmp_path / "elsewhere.db"
    rt = ab.open(log, address="inline")
    rt.run(put, "k", 1)
    log.rename(elsewhere)
    if merges_again:
        with pytest.raises(ab.AnabranchError, match="while in use"):
            rt.run(put, "k", 2)
    with pytest.raises(ab.AnabranchError, match="while in use"):
        rt.close()
    elsewhere.rename(log)
    with ab.open(log, address="inline") as rt:
        assert rt.snapshot()["k"] == 1
