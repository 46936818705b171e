"""Real graphs in branches, inline and on Ray."""

import operator
from functools import partial
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.config import get_store
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.store.base import BaseStore

import anabranch as ab
from anabranch.integrations.langgraph import BranchStore
from tests.integrations.models import TOKENS, model_of, tool_call
from tests.support import increment, put


@pytest.fixture(scope="module", params=["inline", "local"])
def rt(request):
    with ab.open(address=request.param, workers=2 if request.param == "local" else None) as runtime:
        yield runtime


class State(TypedDict, total=False):
    name: str
    notes: list[str]
    seen: Annotated[list[str], operator.add]


def invoke(b, build, signals, state):
    return build(signals, False).compile(store=BranchStore()).invoke(state)


async def ainvoke(b, build, signals, state):
    return await build(signals, True).compile(store=BranchStore()).ainvoke(state)


plain_and_async = pytest.mark.parametrize("run", [invoke, ainvoke])


def test_a_compiled_graph_travels_with_its_branch(rt):
    def remember(state, *, store: BaseStore):
        store.put(("compiled",), "name", {"is": state["name"]})
        return {"seen": [state["name"]]}

    graph = StateGraph(State).add_node(remember).add_edge(START, "remember")
    graph = graph.compile(store=BranchStore())
    assert rt.run(lambda b: graph.invoke({"name": "ann"}))["seen"] == ["ann"]
    assert rt.snapshot()["langgraph/compiled/name"] == {"is": "ann"}


def diary_of(signals):
    return ("diary", signals.folder.replace(".", ""))


def diarist(signals, is_async, *, recalls=False):
    def answer(messages):
        signals.pause("thinking")
        return messages[-1].text.upper()

    def prompt(state):
        return [*state["notes"], state["name"]] if recalls else [state["name"]]

    model, where = model_of(signals, answer), diary_of(signals)

    def read(state, *, store: BaseStore):
        item = store.get(where, "notes")
        return {"notes": item.value["notes"] if item else []}

    def think(state):
        return {"notes": [*state["notes"], model.invoke(prompt(state)).text]}

    async def athink(state):
        return {"notes": [*state["notes"], (await model.ainvoke(prompt(state))).text]}

    def write(state, *, store: BaseStore):
        store.put(where, "notes", {"notes": state["notes"]})

    async def aread(state, *, store: BaseStore):
        return read(state, store=store)

    nodes = [aread, athink, write] if is_async else [read, think, write]
    return StateGraph(State).add_sequence(nodes).add_edge(START, nodes[0].__name__)


def run_twenty(rt, run, build, signals):
    names = [f"agent {number}" for number in range(20)]
    handles = [rt.submit(run, build, signals, {"name": name}) for name in names]
    signals.reached("thinking")
    with rt.branch():
        BranchStore().put(diary_of(signals), "notes", {"notes": ["MEANWHILE"]})
    signals.resume("thinking")
    assert sorted(len(handle.result()["notes"]) for handle in handles) == list(range(2, 22))
    with rt.branch():
        notes = BranchStore().get(diary_of(signals), "notes").value["notes"]
    assert sorted(notes) == sorted([*map(str.upper, names), "MEANWHILE"])


@plain_and_async
def test_twenty_copies_lose_no_update_and_each_pays_once(rt, signals, run):
    spent = rt.stats().spent.get("tokens", 0)
    run_twenty(rt, run, diarist, signals)
    assert signals.count("paid") == 20
    assert rt.stats().spent["tokens"] - spent == 20 * TOKENS


@plain_and_async
def test_twenty_copies_whose_prompts_show_the_memory_lose_no_update(rt, signals, run):
    run_twenty(rt, run, partial(diarist, recalls=True), signals)
    assert signals.count("paid") > 20


def fan(signals, is_async):
    def node(name):
        def plain(state):
            signals.note("started")
            signals.wait("started", 4)
            get_store().put((ab.current().id,), name, {"said": model_of(signals).invoke("hi").text})
            ab.current().add(signals.folder, 1)
            return {"seen": [ab.current().id]}

        async def awaited(state):
            reply = await model_of(signals).ainvoke("hi")
            await get_store().aput((ab.current().id,), name, {"said": reply.text})
            ab.current().add(signals.folder, 1)
            return {"seen": [ab.current().id]}

        return awaited if is_async else plain

    graph = StateGraph(State)
    for name in "abcd":
        graph.add_node(name, node(name)).add_edge(START, name)
    return graph


@plain_and_async
def test_parallel_nodes_share_their_branch(rt, signals, run):
    handle = rt.submit(run, fan, signals, {})
    assert handle.result()["seen"] == [handle.id] * 4
    written = rt.snapshot().scan(f"langgraph/{handle.id}/")
    assert len({value["said"] for value in written.values()}) == 4
    assert rt.snapshot()[signals.folder] == 4


def essayist(signals, is_async):
    def topic():
        topic = ab.current().get(signals.folder, "old")
        signals.note("read")
        return topic

    def plain(state):
        prompt = topic()
        signals.wait("moved")
        ab.current()[f"{signals.folder}/essay"] = model_of(signals).invoke(prompt).text

    async def awaited(state):
        prompt = topic()
        await signals.await_("moved")
        ab.current()[f"{signals.folder}/essay"] = (await model_of(signals).ainvoke(prompt)).text

    graph = StateGraph(State).add_node("write", awaited if is_async else plain)
    graph.add_node("beside", lambda state: {}).add_edge(START, "beside")
    return graph.add_edge(START, "write")


@plain_and_async
def test_a_restart_gets_out_of_a_graph(signals, run):
    with ab.open(address="inline") as rt:  # Where a merge is seen at once.
        handle = rt.submit(run, essayist, signals, {})
        signals.wait("read")
        rt.run(put, signals.folder, "new")
        signals.note("moved")
        assert (handle.outcome().merged, handle.outcome().attempts) == (True, 2)
    assert signals.lines("paid") == ["new"]


def stubborn(signals, is_async):
    def work(state):
        signals.pause("working")
        try:
            get_store().put(("cancelled",), "k", {})
        except Exception:
            signals.note("ended", "swallowed")
        except BaseException:
            signals.note("ended", "signalled")
            raise

    graph = StateGraph(State).add_node(work).add_node("beside", lambda state: {})
    return graph.add_edge(START, "work").add_edge(START, "beside")


def test_a_cancelled_graph_stops_at_its_next_touch(signals):
    with ab.open(address="inline") as rt:
        handle = rt.submit(invoke, stubborn, signals, {})
        signals.reached("working")
        handle.cancel()
        assert handle.outcome().status == "cancelled"
        rt.run(put, "later", 1)
        signals.resume("working")
        signals.wait("ended")
        assert signals.lines("ended") == ["signalled"]
        assert list(rt.snapshot()) == ["later"]


def tool_user(signals, is_async):
    @tool
    def take_ticket() -> str:
        """Join the queue."""
        increment(ab.current(), signals.folder)
        return "queued"

    def answer(messages):
        if not isinstance(messages[-1], ToolMessage):
            return tool_call("take_ticket")
        signals.pause("answering")
        return "done"

    graph = StateGraph(MessagesState).add_node("tools", ToolNode([take_ticket]))
    graph.add_node("agent", lambda s: {"messages": model_of(signals, answer).invoke(s["messages"])})
    graph.add_conditional_edges("agent", tools_condition)
    return graph.add_edge(START, "agent").add_edge("tools", "agent")


@plain_and_async
def test_a_replayed_agent_runs_its_tools_again_but_not_its_model(rt, signals, run):
    handle = rt.submit(run, tool_user, signals, {"messages": [("user", "help")]})
    signals.reached("answering")
    rt.run(increment, signals.folder)
    signals.resume("answering")
    _, asking, result, last = handle.result()["messages"]
    assert (result.tool_call_id, last.text) == (asking.tool_calls[0]["id"], "done")
    assert (handle.outcome().attempts, rt.snapshot()[signals.folder]) == (2, 2)
    assert signals.lines("paid") == ["help", "queued"]


def test_streaming_from_a_graph_goes_through_the_cache(signals):
    def stream(b):
        graph = tool_user(signals, False).compile()
        chunks = graph.stream({"messages": [("user", "help")]}, stream_mode="messages")
        return [message.text for message, _ in chunks]

    with ab.open(address="inline") as rt:
        handle = rt.submit(stream)
        signals.reached("answering")
        rt.run(increment, signals.folder)
        signals.resume("answering")
        assert (handle.result(), handle.outcome().attempts) == (["", "queued", "done"], 2)
    assert signals.lines("paid") == ["help", "queued"]
