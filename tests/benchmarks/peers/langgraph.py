"""LangGraph: Send fan-out, a reducer, SqliteSaver with durability="sync". tiny and bestof only.

`langgraph` checkpoints the whole state at each step; `langgraph-delta` uses the beta DeltaChannel.
Nothing detects conflicts between the branches of a step. On tiny, `natural` overwrites balances
and loses updates; `expert` adds differences, which is right only while no funds check can fail.
"""

import os
from typing import Annotated, TypedDict

from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send

from tests.benchmarks.harness import Meter, now
from tests.benchmarks.workloads import best


def run(workload, options, folder):
    if workload.name not in ("tiny", "bestof"):
        raise SystemExit("langgraph runs tiny and bestof only")
    bestof = workload.name == "bestof"
    additive = not bestof and options.variant == "expert"
    meter = None

    def fold(kv, update):  # in place, which saves a copy and is safe with synchronous checkpoints
        kv.update({k: kv.get(k, 0) + v for k, v in update.items()} if additive else update)
        return kv

    def fold_all(kv, updates):
        for update in updates:
            fold(kv, update)
        return kv

    class State(TypedDict):
        kv: Annotated[dict, DeltaChannel(fold_all) if options.peer == "langgraph-delta" else fold]
        results: Annotated[list, lambda old, new: [] if new is None else old + new]
        cursor: int

    def plan(state):
        nonlocal meter
        meter = meter or Meter()  # the clock starts after the initial state is checkpointed
        cursor, kv = state["cursor"], state["kv"]
        for index in range(len(meter.latencies), cursor):
            meter.latencies[index] = now() - meter.end
        meter.end = now()
        won = best(state["results"]) if state["results"] else {}
        batch = [] if meter.expired() else workload.tasks[cursor : cursor + options.clients]
        members = list(enumerate(batch[0] if bestof and batch else batch))
        sends = [
            Send(
                "branch",
                {"cursor": cursor, "member": i, "values": [won.get(k, kv[k]) for k in task.reads]},
            )
            for i, task in members
        ]
        return Command(
            goto=sends,
            update={"results": None, "cursor": cursor + len(batch), **({"kv": won} if won else {})},
        )

    def branch(job):
        if bestof:
            return {"results": [workload.tasks[job["cursor"]][job["member"]].run(job["values"])]}
        task = workload.tasks[job["cursor"] + job["member"]]
        writes, before = (
            task.writes(job["values"]),
            dict(zip(task.reads, job["values"], strict=False)),
        )
        return {"kv": {k: v - before[k] for k, v in writes.items()} if additive else writes}

    builder = (
        StateGraph(State)
        .add_node(plan)
        .add_node(branch)
        .add_edge(START, "plan")
        .add_edge("branch", "plan")
    )
    config = {
        "configurable": {"thread_id": "bench"},
        "recursion_limit": 10**6,
        "max_concurrency": options.procs,
    }
    with SqliteSaver.from_conn_string(os.path.join(folder, "checkpoints.db")) as saver:
        assert saver.conn.execute("PRAGMA synchronous").fetchone() == (2,)  # FULL
        graph = builder.compile(checkpointer=saver)
        graph.invoke(
            {"kv": dict(workload.state), "results": None, "cursor": 0}, config, durability="sync"
        )
        meter.end = now()
        return meter, graph.get_state(config).values["kv"]
