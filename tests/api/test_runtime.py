"""Handles, maps, async callers, opening and closing, and bad input."""

import asyncio
import itertools
import subprocess
import sys
import threading

import pytest

import anabranch as ab
from tests.support import increment, put, until


class Odd(Exception):
    def __init__(self, code, *, detail):
        super().__init__(f"code {code}")
        self.detail = detail


def test_a_failure_is_the_branch_s_own_exception_with_its_traceback(rt):
    def explode(b):
        raise Odd(7, detail="more")

    with pytest.raises(Odd, match="code 7") as raised:
        rt.run(explode)
    assert raised.value.detail == "more"
    assert "in explode" in raised.value.__notes__[0]
    with pytest.raises(ab.AnabranchError, match="SystemExit"):
        rt.run(lambda b: sys.exit(3))


def test_waits_and_timeouts(rt, signals):
    slow = ab.task(lambda b: signals.pause("slow") or "done")
    patient, limited = rt.submit(slow), rt.submit(slow.options(timeout=0.05))
    with pytest.raises(TimeoutError):
        patient.result(timeout=0.01)
    assert next(ab.as_completed([patient, limited])) is limited
    assert (limited.outcome().status, type(limited.outcome().error)) == ("failed", TimeoutError)
    assert not patient.done()
    signals.resume("slow")
    assert (patient.result(), patient.done()) == ("done", True)


def test_async_callers(open_runtime):
    async def bump(b, key):
        await asyncio.sleep(0)
        return increment(b, key)

    async def keys():
        for key in "ab":
            yield key

    async def main():
        async with open_runtime() as rt:
            assert sorted(await asyncio.gather(*(rt.submit(bump, "n") for _ in range(5)))) == [
                1,
                2,
                3,
                4,
                5,
            ]
            assert [outcome.value for outcome in await rt.amap(bump, keys())] == [1, 1]
            assert await rt.submit(lambda b: bump(b, "a")) == 2
            async for handle in ab.as_completed([rt.submit(bump, "b")]):
                assert (await handle.aoutcome()).value == 2
            async with rt.branch() as b:
                b["held"] = True
            return rt.submit(bump, "n")

    assert asyncio.run(main()).result() == 6


def test_map_reports_progress_and_holds_back_its_source(rt, signals):
    taken, reports = [], []

    def items():
        for n in range(20_000):
            taken.append(n)
            yield n

    def work(b, n):
        if n < 64:
            signals.pause("start")
        return n

    def release():
        signals.reached("start", 64)
        until(lambda: len(taken) >= 8192)
        with pytest.raises(TimeoutError):
            rt.submit(increment, "behind").result(timeout=0.2)
        reports.append(len(taken))
        signals.resume("start")

    threading.Thread(target=release).start()
    assert [outcome.value for outcome in rt.map(work, items())] == list(range(20_000))
    assert reports[0] < 9000
    rt.map(increment, "abc", progress=lambda *report: reports.append(report))
    assert reports[1:] == [(1, 3), (2, 3), (3, 3)]


@pytest.mark.parametrize("concurrency", [1, 5])
def test_concurrency_is_reached_and_not_passed(open_runtime, signals, concurrency):
    def work(b, n):
        signals.note("events", "+1")
        signals.wait("events", concurrency)
        signals.note("events", "-1")

    with open_runtime(concurrency=concurrency) as rt:
        rt.map(work, range(60))
    assert max(itertools.accumulate(map(int, signals.lines("events")))) == concurrency


def test_leaving_by_an_exception_cancels(open_runtime, signals, tmp_path):
    with pytest.raises(KeyError), open_runtime(tmp_path / "log.db") as rt:
        handle = rt.submit(lambda b: (put(b, "k", 1), signals.pause("hung")))
        signals.reached("hung")
        raise KeyError
    assert handle.outcome().status == "cancelled"
    signals.resume("hung")
    with pytest.raises(ab.AnabranchError, match="closed"):
        rt.run(increment, "n")
    with open_runtime(tmp_path / "log.db") as rt, open_runtime(initial={"k": 2}) as other:
        assert (dict(rt.snapshot()), dict(other.snapshot())) == ({}, {"k": 2})


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rt: rt.run(put, 1, 1), "key must be a string, not int"),
        (lambda rt: rt.run(put, "k" * 5000, 1), "limit is 4,096"),
        (lambda rt: rt.run(lambda b: b.get("\ud800")), "not valid Unicode"),
        (
            lambda rt: rt.run(lambda b: put(b, "k", {"a": threading.Lock()})),
            r"\['a'\].*ab.resource",
        ),
        (lambda rt: rt.run(put, "k", threading.Lock()), "arguments.*ab.resource"),
        (lambda rt: rt.run(lambda b: LOCK), "LOCK.*ab.resource"),
        (lambda rt: rt.run(lambda b: threading.Lock()), "return value"),
        (lambda rt: rt.run(lambda b: b), "branch cannot be stored"),
        (lambda rt: rt.run(lambda b: b.add("k", "1")), "takes a number"),
        (lambda rt: rt.run("name"), "callable|function"),
        (lambda rt: rt.map(put, [], timout=1), "unknown option 'timout'. Did you mean 'timeout'"),
        (lambda rt: rt.map(put, [], on_stale="retry"), "bad on_stale"),
        (lambda rt: rt.map(put, [], max_attempts=0), "bad max_attempts"),
        (lambda rt: rt.run(ab.task(len).options(after="id")), "after takes a handle"),
        (lambda rt: ab.open(concurency=1), "Did you mean 'concurrency'"),
        (lambda rt: ab.open("/no/such/folder/log.db", address="inline"), "/no/such/folder"),
        (lambda rt: ab.open(address="inline", initial={1: 1}), "key must be a string"),
        (lambda rt: ab.Rule("k", at_least="0"), "must be a number"),
        (lambda rt: ab.current(), "outside a branch"),
        (lambda rt: ab.idempotency_key(), "only inside a step"),
    ],
)
def test_bad_input_gets_a_clear_error_and_the_runtime_carries_on(rt, call, message):
    with pytest.raises(ab.AnabranchError, match=message):
        call(rt)
    assert rt.run(increment, "n") == 1


def test_a_branch_cannot_be_used_after_its_end(rt):
    merged, discarded = rt.branch(), rt.branch()
    merged.merge()
    discarded.discard()
    for use in lambda: merged["k"], merged.merge, lambda: discarded.add("k", 1):
        with pytest.raises(ab.AnabranchError, match="has ended"):
            use()


def test_a_proposal_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("anabranch.branch.draft.PROPOSAL_BYTES_MAX", 2**20)

    def write(b, keys):
        for n, key in enumerate(keys):
            b[key] = bytes([n]) * 300_000

    with ab.open(address="inline") as rt:
        rt.run(write, "aaaaaaaa")
        with pytest.raises(ab.LimitError, match="several branches"):
            rt.run(write, "abcd")


def test_importing_loads_nothing_heavy():
    heavy = "{'ray', 'pydantic', 'opentelemetry', 'numpy', 'rich'} & set(sys.modules)"
    script = f"import sys, anabranch; print({heavy})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


async def later(*_):
    return "id"


async def stream():
    yield "k"


@pytest.mark.parametrize(
    ("cause", "mistake"),
    [
        ("rules takes a list", lambda rt: ab.open(address="inline", rules=ab.Rule("k"))),
        ("not UTF-8", lambda rt: ab.open("\udcff.db", address="inline")),
        ("NUL", lambda rt: ab.open("\0.db", address="inline")),
        ("bad concurrency", lambda rt: ab.open(address="inline", concurrency=None)),
        ("bad effect_attempts", lambda rt: ab.open(address="inline", effect_attempts=None)),
        ("bad resume_effects", lambda rt: ab.open(address="inline", resume_effects="no")),
        ("bad on_conflict", lambda rt: ab.Rule("k", on_conflict=None)),
        ("bad fn", lambda rt: ab.Invariant(None, on=["k"])),
        ("bad on", lambda rt: ab.Invariant(bool, on=None)),
        ("bad since", lambda rt: rt.watch(since="a")),
        ("bad revision", lambda rt: rt.diff(0, None)),
        ("bad revision", lambda rt: rt.revert(None)),
        ("bad progress", lambda rt: rt.map(increment, "k", progress=5)),
        ("progress is async", lambda rt: rt.map(increment, "k", progress=later)),
        ("returned a coroutine", lambda rt: rt.map(increment, "k", progress=lambda *_: later())),
        ("id is async", lambda rt: rt.map(increment, "k", id=later)),
        ("takes an iterable", lambda rt: rt.map(increment, 5)),
        ("takes an iterable", lambda rt: rt.map(increment, stream())),
        ("timeout must be", lambda rt: rt.submit(increment, "k").result("1")),
        ("timeout must be", lambda rt: rt.submit(increment, "k").outcome(float("nan"))),
        ("timeout must be", lambda rt: ab.as_completed([], timeout="1")),
        ("takes a list", lambda rt: ab.as_completed(rt.submit(increment, "k"))),
    ],
)
def test_a_plain_mistake_is_named(cause, mistake, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ab.open(address="inline") as rt, pytest.raises(ab.UsageError, match=cause):
        mistake(rt)
    assert list(tmp_path.iterdir()) == []
