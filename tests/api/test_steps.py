import asyncio
import uuid
from functools import partial

import pytest

import anabranch as ab
from tests.support import increment, put, until
from tests.values.processes import define


@ab.step
def sample(signals, prompt, heat=0):
    signals.note("paid", prompt)
    ab.charge(usd=1)
    return [uuid.uuid4().hex]


@ab.step
async def asample(signals, prompt):
    signals.note("paid", prompt)
    await asyncio.sleep(0)
    return prompt


def replayed(rt, signals, fn, rival=lambda b: None):
    """The outcome of `fn`, whose first attempt is made stale once it has finished."""

    def finish(b, value):
        b["copy"] = b.get("clock")
        if b.attempt == 1:
            signals.pause("first")
        return value

    async def awaited(b):
        return await asyncio.to_thread(finish, b, await fn(b))

    handle = rt.submit(awaited if asyncio.iscoroutinefunction(fn) else lambda b: finish(b, fn(b)))
    signals.reached("first")
    rt.run(lambda b: (increment(b, "clock"), rival(b)))
    signals.resume("first")
    assert (handle.outcome().error, handle.outcome().attempts) == (None, 2)
    return handle.outcome()


def test_a_replay_pays_only_for_the_call_whose_input_changed(rt, signals):
    def fn(b):
        return sample(signals, "fixed"), sample(signals, b.get("topic", "old"))

    before = rt.stats()
    outcome = replayed(rt, signals, fn, lambda b: put(b, "topic", "new"))
    assert signals.lines("paid") == ["fixed", "old", "new"]
    steps = rt.explain(outcome.id).attempts[1].steps
    assert [(step.reused, step.changed) for step in steps] == [(True, []), (False, ["prompt"])]
    after = rt.stats()
    assert (after.steps_run - before.steps_run, after.steps_reused - before.steps_reused) == (3, 1)
    for total, amount in ("spent", 3), ("wasted", 1), ("saved", 1):
        assert getattr(after, total)["usd"] - getattr(before, total).get("usd", 0) == amount


def test_identity_is_inputs_and_occurrence_never_position(rt, signals):
    def fn(b):
        if b.attempt == 2:
            sample(signals, "new first call")
        results = [sample(signals, "a"), sample(signals, prompt="a", heat=0)]
        signals.note("results", results)
        results[0].append("changed in place")
        assert results[0][0] != results[1][0]

    replayed(rt, signals, fn)
    assert signals.lines("paid") == ["a", "a", "new first call"]
    assert len(set(signals.lines("results"))) == 1


def test_closed_over_values_and_self_are_inputs(rt, signals):
    class Agent:
        def __init__(self, role):
            self.role = role

        @ab.step
        def act(self):
            signals.note("paid")
            return self.role

    def fn(b):
        topic = b.get("topic")
        return ab.step(lambda: topic)(), Agent(topic).act(), Agent("fixed").act()

    assert replayed(rt, signals, fn, lambda b: put(b, "topic", 1)).value == (1, 1, "fixed")
    assert signals.count("paid") == 3


def test_async_steps_side_by_side(rt, signals):
    async def fn(b):
        return await asyncio.gather(*(asample(signals, prompt) for prompt in "aab"))

    assert replayed(rt, signals, fn).value == ["a", "a", "b"]
    assert signals.count("paid") == 3


def test_siblings_sample_independently(rt, signals):
    outcomes = rt.map(lambda b, n: sample(signals, "same")[0], range(3))
    assert len({outcome.value for outcome in outcomes}) == 3


def test_key_says_what_counts(rt, signals):
    @ab.step(key=lambda text, noise: text, version=2)
    def ask(text, noise):
        signals.note("paid")

    replayed(rt, signals, lambda b: ask("same", uuid.uuid4()))
    assert signals.count("paid") == 1


def test_exceptions_are_not_remembered_and_a_retry_is_the_same_call(rt, signals):
    @ab.step
    def flaky():
        signals.note("key", ab.idempotency_key())
        if signals.count("key") == 1:
            raise OSError

    def fn(b):
        try:
            flaky()
        except OSError:
            flaky()

    replayed(rt, signals, fn)
    first, second = signals.lines("key")
    assert first == second


def test_a_call_that_changes_its_input_runs_again_with_a_warning(signals):
    @ab.step
    def grow(history):
        signals.note("paid")
        history.append(1)

    def fn(b):
        grow(history := [])
        return history

    with ab.open(address="inline") as rt, pytest.warns(RuntimeWarning, match="grow.*key="):
        assert replayed(rt, signals, fn).value == [1]
    assert signals.count("paid") == 2


@pytest.mark.parametrize("models", [("small", "small"), ("small", "large")])
def test_a_module_imported_in_a_step_counts_as_it_is_at_the_call(rt, signals, models):
    @ab.step(undo=lambda model: signals.note("undone", model))
    def ask():
        from tests.api import lazy_settings

        signals.note("paid")
        return lazy_settings.MODEL

    def fn(b):
        from tests.api import lazy_settings

        lazy_settings.MODEL = models[b.attempt - 1]
        return ask(), ask()

    outcome, is_changed = replayed(rt, signals, fn), models[0] != models[1]
    assert (outcome.value, signals.count("paid")) == ((models[1],) * 2, 2 + 2 * is_changed)
    until(lambda: not rt.effects())
    assert signals.lines("undone") == ["small"] * 2 * is_changed


def test_a_redefined_client_is_paid_again_and_a_used_one_is_not(rt, signals):
    cell = """
class Client:
    def __init__(self): self.history = []
    def ask(self):
        self.history.append(len(self.history))
        signals.note("paid")
        return {reply!r}
client = Client()
"""
    notebook = define(
        """
        @ab.step
        def ask(): return client.ask()
        def work(b): raise KeyError(ask())
        """,
        ab=ab,
        signals=signals,
    )
    for reply in "old", "new":
        exec(cell.format(reply=reply), notebook)
        for _ in range(2):
            with pytest.raises(KeyError, match=reply):
                rt.run(ab.task(notebook["work"]).options(id="redefined"))
    assert signals.count("paid") == 2


def test_an_async_callable_object_is_an_async_step(rt, signals):
    class Ask:
        async def __call__(self):
            signals.note("paid")
            return 1

    async def fn(b):
        return await ab.step(Ask())()

    assert (replayed(rt, signals, fn).value, signals.count("paid")) == (1, 1)


def test_what_has_not_run_yet_is_no_result(rt):
    def numbers():
        yield 1

    with pytest.raises(ab.AnabranchError, match="numbers is a generator"):
        ab.step(partial(numbers))
    with pytest.raises(ab.AnabranchError, match="returned a generator"):
        rt.run(lambda b: ab.step(lambda: numbers())())
    with pytest.raises(ab.AnabranchError, match="returned a coroutine"):
        rt.run(lambda b: ab.step(lambda: asyncio.sleep(0))())


def test_a_step_may_not_touch_its_branch(rt):
    with pytest.raises(ab.AnabranchError, match="touched its branch"):
        rt.run(lambda b: ab.step(lambda: ab.current().get("k"))())


def test_outside_a_branch_a_step_is_a_plain_call(signals):
    assert sample(signals, "a") != sample(signals, "a")
    assert asyncio.run(asample(signals, "b")) == "b"


def test_a_doomed_attempt_restarts_before_it_pays_even_if_it_swallows_the_signal(rt, signals):
    def fn(b):
        topic = b.get("topic", "old")
        signals.pause("read")
        try:
            b["answer"] = sample(signals, topic)
        except BaseException:
            return "swallowed"
        return topic

    handle = rt.submit(fn)
    signals.reached("read")
    rt.run(put, "topic", "new")
    rt.map(lambda b, n: None, range(4))  # Each worker has now heard of it.
    signals.resume("read")
    assert (handle.result(), signals.lines("paid")) == ("new", ["new"])


def test_reusing_a_step_uses_the_steps_inside_it(rt, signals):
    @ab.step(undo=lambda result: signals.note("undone"))
    def inner():
        signals.note("paid")

    @ab.step
    def outer():
        inner()

    replayed(rt, signals, lambda b: (outer(), inner()))
    assert (signals.count("paid"), signals.count("undone"), rt.effects()) == (2, 0, [])


def test_two_bookings_in_one_attempt_never_share_a_hold(rt, signals):
    hold = ab.step(undo=lambda ticket: None)(lambda: uuid.uuid4().hex)
    trip = ab.step(lambda: hold())
    extra, planned = replayed(rt, signals, lambda b: (b.attempt > 1 and hold(), trip())).value
    assert extra != planned


def test_budgets(open_runtime, signals):
    def spend(b, calls):
        return [sample(signals, n) for n in range(calls)]

    with open_runtime(budget={"usd": 5}) as rt:
        with pytest.raises(ab.BudgetError, match="2 usd of its budget of 2"):
            rt.run(ab.task(spend, 3).options(budget={"usd": 2}))
        with pytest.raises(ab.BudgetError, match="the runtime has spent 5"):
            rt.run(spend, 4)
        assert [o.status for o in rt.map(spend, [1, 1, 1, 0])] == [*["failed"] * 3, "committed"]
        assert rt.stats().spent == rt.stats().wasted == {"usd": 5}
