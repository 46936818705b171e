"""Effects, undos and ids."""

import pytest

import anabranch as ab
from tests.support import increment, until


def test_effects_run_in_order_with_retries_and_result_does_not_wait(rt, signals):
    @ab.step
    def flaky():
        signals.note("keys", ab.idempotency_key())
        signals.pause("effect")
        if signals.count("keys") < 3:
            raise OSError
        signals.note("done", "first")

    async def second():
        signals.note("done", "second")

    rt.run(lambda b: (b.after_commit(flaky), b.after_commit(second)))
    assert [effect.name for effect in rt.effects("pending")] == ["flaky", "second"]
    signals.resume("effect")
    until(lambda: not rt.effects())
    assert signals.lines("done") == ["first", "second"]
    assert (signals.count("keys"), len(set(signals.lines("keys")))) == (3, 1)


def test_a_dead_effect_is_reported_and_can_be_tried_again(open_runtime, signals, tmp_path):
    def mail():
        if not signals.count("repaired"):
            raise OSError("no route")
        signals.note("sent")

    rt = open_runtime(tmp_path / "log.db", effect_attempts=2)
    rt.run(lambda b: b.after_commit(mail))
    with pytest.warns(RuntimeWarning, match=r"1 dead.*no route"):
        rt.close()
    signals.note("repaired")
    with open_runtime(tmp_path / "log.db") as rt:
        assert [(it.status, it.attempts) for it in rt.effects()] == [("dead", 2)]
        assert rt.retry_effects() == 1
    assert signals.count("sent") == 1


def holder(signals):
    @ab.step(undo=lambda ticket, seat: signals.note("released", ticket))
    def hold(seat):
        signals.note("held", ab.idempotency_key())
        if seat == "slow":
            signals.pause("holding")
        return f"ticket {seat}"

    return hold


def test_undos_run_newest_first_for_unused_calls_only(open_runtime, signals):
    hold = holder(signals)

    def book(b, seats):
        b["booked"] = [hold(seat) for seat in seats]
        return -len(seats)

    with open_runtime() as rt:
        rt.best_of([ab.task(book, "abc"), ab.task(book, "d")]).result()
    assert signals.lines("released") == ["ticket c", "ticket b", "ticket a"]


def test_a_call_that_finishes_after_its_branch_lost_is_undone_before_closing(open_runtime, signals):
    hold = holder(signals)
    with open_runtime() as rt:
        rt.race([lambda b: hold("slow"), lambda b: signals.reached("holding")]).result()
        signals.resume("holding")
    assert signals.lines("released") == ["ticket slow"]


def test_an_id_merges_at_most_once(open_runtime, signals, tmp_path):
    def slowly(b, key):
        signals.pause("running")
        return increment(b, key)

    task = ab.task(slowly, "n").options(id="once")
    with open_runtime(tmp_path / "log.db") as rt:
        handles = [rt.submit(task), rt.submit(task)]
        with pytest.raises(ab.AnabranchError, match="other arguments"):
            rt.run(ab.task(slowly, "m").options(id="once"))
        signals.resume("running")
        assert [handle.result() for handle in handles] == [1, 1]
        rt.map(increment, "ab", id="batch")
        rt.compact(keep=0)
    with open_runtime(tmp_path / "log.db") as rt:
        assert rt.run(ab.task(increment, "n").options(id="once")) == 1
        assert [outcome.value for outcome in rt.map(increment, "cba", id="batch")] == [1, 1, 1]
        with pytest.raises(ab.AnabranchError, match="other arguments"):
            rt.map(increment, ["x"], id=lambda item: "once")[0].unwrap()
        assert dict(rt.snapshot()) == dict.fromkeys("abcn", 1)


@pytest.mark.parametrize("error", [OSError, ab.Reject])
def test_an_unmerged_id_is_still_bound_to_its_arguments(signals, tmp_path, error):
    def work(b, key):
        if not signals.count("repaired"):
            raise error
        b[key] = 1

    first, other = (ab.task(work, key).options(id="work") for key in "ab")
    with ab.open(tmp_path / "log.db", address="inline") as rt:
        assert not rt.submit(first).outcome().merged
        signals.note("repaired")
        with pytest.raises(ab.UsageError, match="other arguments"):
            rt.run(other)
        rt.compact(keep=0)
    with ab.open(tmp_path / "log.db", address="inline") as rt:
        with pytest.raises(ab.UsageError, match="other arguments"):
            rt.run(other)
        rt.run(first)
        assert dict(rt.snapshot()) == {"a": 1}


@pytest.mark.parametrize(("error", "paid"), [(OSError, 1), (ab.Reject, 2)])
def test_what_an_unmerged_id_keeps(rt, signals, error, paid):
    hold, think = holder(signals), ab.step(lambda: signals.note("paid"))

    def work(b):
        think()
        hold("a")
        if not signals.count("repaired"):
            raise error

    task = ab.task(work).options(id=f"kept after {error.__name__}")
    assert not rt.submit(task).outcome().merged
    signals.wait("released")
    signals.note("repaired")
    rt.run(task)
    assert (signals.count("paid"), signals.count("released")) == (paid, 1)
    assert len(set(signals.lines("held"))) == 2
