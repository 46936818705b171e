import asyncio
from uuid import uuid4

import pytest
from langchain_core.language_models import LLM, FakeListLLM, SimpleChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.output_parsers import StrOutputParser

import anabranch as ab
from anabranch.integrations.langgraph import BranchCache
from tests.integrations.models import TOKENS, model_of, tool_call
from tests.support import increment, put


def replayed(rt, signals, work):
    """Run `work(b)` in a branch whose first attempt goes stale just before it ends."""

    def branch(b):
        b["copy"] = b.get("moves")
        value = work(b)
        signals.note("values", repr(value))
        if b.attempt == 1:
            signals.pause("first")
        return value

    handle = rt.submit(branch)
    signals.reached("first")
    rt.run(increment, "moves")
    signals.resume("first")
    handle.result()
    assert handle.outcome().attempts == 2
    return handle.outcome()


def test_a_replay_gets_each_occurrence_of_a_prompt_back(rt, signals):
    model = model_of(signals)
    outcome = replayed(rt, signals, lambda b: [model.invoke("hi").text for _ in range(3)])
    assert len(set(outcome.value)) == signals.count("paid") == 3
    assert signals.lines("values") == [repr(outcome.value)] * 2
    stats = rt.stats()
    assert (stats.steps_run, stats.steps_reused) == (3, 3)
    assert stats.spent == stats.saved == {"tokens": 3 * TOKENS}
    assert stats.wasted == {"tokens": 0}


def test_equal_prompts_at_once_are_separate_calls(rt, signals):
    def answer(messages):
        signals.wait("paid", 3)
        return str(uuid4())

    model = model_of(signals, answer)
    outcome = replayed(
        rt, signals, lambda b: sorted(m.text for m in asyncio.run(model.abatch(["hi"] * 3)))
    )
    assert len(set(outcome.value)) == signals.count("paid") == 3
    assert signals.lines("values") == [repr(outcome.value)] * 2


def test_explain_names_what_changed(rt, signals):
    def work(b):
        model_of(signals).invoke("fixed")
        model_of(signals).invoke(f"moves: {b.get('moves')}")

    _, second = rt.explain(replayed(rt, signals, work).id).attempts
    assert [(step.name, step.reused, step.changed) for step in second.steps] == [
        ("model", True, []),
        ("model", False, ["prompt"]),
    ]
    assert second.cost == rt.stats().wasted == {"tokens": TOKENS}


def test_other_settings_are_another_call(rt, signals):
    replayed(rt, signals, lambda b: model_of(signals, temperature=b.attempt).invoke("hi").text)
    assert signals.count("paid") == 2


def test_siblings_sample_independently(rt, signals):
    def ask(b):
        return model_of(signals).invoke("hi").text

    assert len({rt.run(ask), rt.run(ask), *rt.gather([ask, ask]).result()}) == 4


def conversation(order="1", answered=0):
    """Two tool calls and one's result, under fresh ids, in each form that providers use."""
    ids = [str(uuid4()), str(uuid4())]
    asking = AIMessage(
        [{"type": "tool_use", "id": id, "name": "find", "input": {"id": order}} for id in ids],
        tool_calls=[{"id": id, "name": "find", "args": {"id": order}} for id in ids],
        additional_kwargs={"tool_calls": [{"id": id, "type": "function"} for id in ids]},
        response_metadata={"request": str(uuid4())},
        id=str(uuid4()),
    )
    result = ToolMessage("found", tool_call_id=ids[answered], artifact=object())
    return [HumanMessage("hi", id=str(uuid4())), asking, result]


@pytest.mark.parametrize(
    ("second", "paid"), [({}, 1), ({"order": "2"}, 2), ({"answered": 1}, 2)], ids=str
)
def test_random_ids_do_not_count_but_what_they_link_does(rt, signals, second, paid):
    model = model_of(signals)
    replayed(rt, signals, lambda b: model.invoke(conversation(**second if b.attempt > 1 else {})))
    assert signals.count("paid") == paid


def test_a_reply_that_quotes_an_id_is_reused_only_with_that_id(rt, signals):
    model = model_of(signals, lambda messages: tool_call("cancel", call=messages[-1].tool_call_id))
    fixed = [ToolMessage("found", tool_call_id="call_fixed")]

    def work(b):
        for messages in fixed, conversation():
            reply = model.invoke(messages)
            assert reply.tool_calls[0]["args"] == {"call": messages[-1].tool_call_id}

    replayed(rt, signals, work)
    assert signals.count("paid") == 3


def test_a_call_that_succeeds_on_a_retry_is_reused(rt, signals):
    def answer(messages):
        if signals.count("paid") == 1:
            raise ConnectionError
        return "ok"

    model = model_of(signals, answer).with_retry(wait_exponential_jitter=False)
    assert replayed(rt, signals, lambda b: model.invoke("hi").text).value == "ok"
    assert signals.count("paid") == 2


@pytest.mark.parametrize("prompt", ["hi", '[{"lc": 1, broken', '[{"lc": 1, "kwargs": 2}, 3]'])
def test_completion_models(rt, signals, prompt):
    def work(b):
        return FakeListLLM(responses=["a", "b"], i=b.attempt - 1, cache=BranchCache()).invoke(
            prompt
        )

    assert replayed(rt, signals, work).value == "a"


def test_a_call_inside_a_step_counts_as_part_of_it(rt, signals):
    @ab.step
    def think(signals):
        return model_of(signals).invoke("hi").text

    replayed(rt, signals, lambda b: think(signals))
    assert signals.count("paid") == 1
    assert rt.stats().saved == {"tokens": TOKENS}
    assert rt.stats().wasted == {"tokens": 0}


def test_a_budget_stops_calls_and_a_rerun_resumes(rt, signals):
    def chatter(b):
        return [model_of(signals).invoke(str(turn)).text for turn in range(4)]

    task = ab.task(chatter).options(id="chat")
    with pytest.raises(ab.BudgetError):
        rt.run(task.options(budget={"tokens": 2 * TOKENS}))
    assert signals.lines("paid") == ["0", "1"]
    rt.run(task)
    assert signals.lines("paid") == ["0", "1", "2", "3"]


def test_a_doomed_branch_restarts_before_paying(rt, signals):
    def branch(b):
        topic = b.get("topic", "old")
        signals.pause("read")
        b["essay"] = model_of(signals).invoke(topic).text

    handle = rt.submit(branch)
    signals.reached("read")
    rt.run(put, "topic", "new")
    signals.resume("read")
    handle.result()
    assert signals.lines("paid") == ["new"]


def test_a_branch_does_not_restart_while_another_call_is_being_paid_for(rt, signals):
    async def branch(b):
        b["copy"] = b.get("moves")
        slow = model_of(signals, lambda messages: signals.pause("slow") or "done").ainvoke("slow")
        slow = asyncio.ensure_future(slow)
        await signals.await_("moved")
        await model_of(signals).ainvoke("quick")
        signals.resume("slow")
        await slow

    handle = rt.submit(branch)
    signals.reached("slow")
    rt.run(increment, "moves")
    signals.note("moved")
    handle.result()
    assert (signals.lines("paid"), handle.outcome().attempts) == (["slow", "quick"], 2)


def test_outside_a_branch_it_does_nothing(signals):
    model = model_of(signals)
    replies = [model.invoke("hi"), model.invoke("hi"), asyncio.run(model.ainvoke("hi"))]
    assert len({reply.text for reply in replies}) == 3


class Undeclared(SimpleChatModel):
    """It tells LangChain none of its settings."""

    size: str
    calls: int = 0

    @property
    def _llm_type(self):
        return "undeclared"

    def _call(self, messages, stop=None, run_manager=None, **kwargs):
        self.calls += 1
        return f"{self.size} {uuid4()}"


class UndeclaredCompleter(LLM):
    size: str

    @property
    def _llm_type(self):
        return "undeclared"

    def _call(self, prompt, stop=None, run_manager=None, **kwargs):
        return f"{self.size} {uuid4()}"


@pytest.mark.parametrize("kind", [Undeclared, UndeclaredCompleter])
@pytest.mark.parametrize("is_async", [False, True])
def test_settings_count_though_the_model_does_not_declare_them(rt, signals, kind, is_async):
    def ask(model):
        chain = model | StrOutputParser()
        return asyncio.run(chain.ainvoke("hi")) if is_async else chain.invoke("hi")

    steady = kind(size="steady", cache=BranchCache())

    def work(b):
        chosen = kind(size="large" if b["copy"] else "small", cache=BranchCache())
        return [ask(chosen).split()[0], ask(steady).split()[0]]

    assert replayed(rt, signals, work).value == ["large", "steady"]
    assert (rt.stats().steps_run, rt.stats().steps_reused) == (3, 1)
