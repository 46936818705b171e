"""Tracing through `ab.open`, inline and on Ray."""

import asyncio
import socket
from collections import Counter
from contextlib import contextmanager

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import anabranch as ab
from tests.support import Signals, increment, put
from tests.telemetry.collector import Collector
from tests.telemetry.shop import INITIAL, SECRET, collide, environment, quote, reserve

CALLER = trace.SpanContext(0xCA11, 0xE4, True, trace.TraceFlags(trace.TraceFlags.SAMPLED))
# Whatever arrives was flushed by closing, and only closing gives up on a collector.
PATIENT = {
    "OTEL_BSP_SCHEDULE_DELAY": "3600000",
    "OTEL_METRIC_EXPORT_INTERVAL": "3600000",
    "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
}


def release(hold, price):
    pass


@ab.step(undo=release)
def hold_room(price):
    ab.charge(usd=1)


def bid(b, price):
    hold_room(price)
    b["bid"] = price
    return price


def family(b):
    children = [b.submit(increment, "visits") for _ in range(2)]
    return [child.result() for child in children]


@ab.step
async def think(topic):
    with trace.get_tracer("shop").start_as_current_span(f"about {topic}"):
        await asyncio.sleep(0)


async def ponder(b):
    await asyncio.gather(think("tea"), think("milk"))


@ab.step
def decline(card):
    raise ValueError(card)


def pay(b):
    decline(b["card"])


class Story:
    """What one runtime exported, and what it said itself."""

    def __init__(self, rt, collector, signals):
        self.collector = collector
        collide(rt, signals)
        with trace.use_span(trace.NonRecordingSpan(CALLER)):
            rt.run(ab.task(put, "joined", True).options(id="joined"))
        rt.run(ab.task(family).options(id="family"))
        rt.best_of([ab.task(bid, 1), ab.task(bid, 2)], id="auction").result()
        rt.run(ab.task(ponder).options(id="ponder"))
        rt.submit(ab.task(pay).options(id="pay")).outcome()

        rebased, stale = rt.branch(), rt.branch()
        rebased["note"] = quote(SECRET, 1)
        stale["copy"] = stale["card"]
        rt.run(ab.task(put, "card", f"{SECRET} expired").options(id="expire"))
        rt.compact()
        self.rebased, self.stale = rebased.merge().id, stale.merge().id

        waiting = rt.submit(ab.task(lambda b: signals.pause("cancel")).options(id="cancelled"))
        signals.reached("cancel")
        waiting.cancel()
        waiting.outcome()
        signals.resume("cancel")
        self.explanation, self.stats = rt.explain("A"), rt.stats()

    def spans(self, kind, branch):
        found = self.collector.spans(f"anabranch.{kind}")
        found = [span for span in found if span.attributes["anabranch.branch.id"] == branch]
        return sorted(found, key=lambda span: span.start)

    def children(self, parent):
        found = [it for it in self.collector.spans() if it.parent == parent.id]
        assert all(span.trace == parent.trace for span in found)
        return sorted(found, key=lambda span: span.start)

    def outline(self, span, depth=0):
        said = (span.attributes.get(f"anabranch.{key}") for key in ("step.name", "status"))
        line = " ".join(filter(None, [span.name.removeprefix("anabranch."), *said]))
        below = [line for child in self.children(span) for line in self.outline(child, depth + 1)]
        return ["  " * depth + line, *below]

    def tree(self, branch):
        [root] = self.spans("branch", branch)
        return self.outline(root)


@pytest.fixture(scope="module", params=["inline", "local"])
def story(request, tmp_path_factory):
    signals = Signals(str(tmp_path_factory.mktemp("signals")))
    with (
        Collector() as collector,
        environment(collector.settings | PATIENT | {"OTEL_SERVICE_NAME": "shop"}),
        ab.open(address=request.param, workers=2, initial=INITIAL) as rt,
    ):
        story = Story(rt, collector, signals)
        assert not collector.requests
    return story


def test_a_replayed_branch_is_one_tree(story):
    assert story.tree("A") == [
        "branch committed",
        "  attempt",
        "    step quote",
        "      ask model",
        "    merge stale",
        "  attempt",
        "    step quote",
        "    merge committed",
        "  effect",
        "    send mail",
    ]


def test_each_role_exports_under_the_drivers_settings(story):
    for kind, role in ("branch", "driver"), ("attempt", "worker"), ("merge", "coordinator"):
        [span] = story.spans(kind, "B")
        assert (span.resource["service.name"], span.resource["anabranch.role"]) == ("shop", role)


def test_a_stale_merge_names_its_cause_and_links_to_its_rival(story):
    stale, [rival] = story.spans("merge", "A")[0], story.spans("merge", "B")
    assert stale.attributes["anabranch.cause.key"] == "stock"
    assert stale.attributes["anabranch.cause.branch"] == "B"
    assert stale.attributes["anabranch.cause.revision"] == rival.attributes["anabranch.revision"]
    assert stale.links == [(rival.trace, rival.id)]


def test_explain_gives_the_trace(story):
    [branch] = story.spans("branch", "A")
    assert [attempt.trace_id for attempt in story.explanation.attempts] == [branch.trace] * 2


def test_steps_show_reuse_and_cost(story):
    steps = [story.children(attempt)[0].attributes for attempt in story.spans("attempt", "A")]
    assert [step["anabranch.step.reused"] for step in steps] == [False, True]
    assert [step["anabranch.cost.usd"] for step in steps] == [0.25, 0.25]


def test_a_branch_joins_the_callers_trace_or_starts_its_own(story):
    [joined], [alone] = story.spans("branch", "joined"), story.spans("branch", "B")
    assert (int(joined.trace, 16), int(joined.parent, 16)) == (CALLER.trace_id, CALLER.span_id)
    assert story.tree("joined") == ["branch committed", "  attempt", "    merge committed"]
    assert not alone.parent and alone.trace != joined.trace


def test_children_nest_under_their_parents_attempt(story):
    assert story.tree("family") == [
        "branch committed",
        "  attempt",
        "    branch committed",
        "      attempt",
        "        merge committed",
        "    branch committed",
        "      attempt",
        "        merge stale",
        "      attempt",
        "        merge committed",
        "    merge committed",
    ]


def test_a_group_shows_its_loser_and_the_undo(story):
    assert story.tree("auction") == [
        "branch committed",
        "  attempt",
        "    branch cancelled",
        "      attempt",
        "        step hold_room",
        "        merge cancelled",
        "    branch committed",
        "      attempt",
        "        step hold_room",
        "        merge committed",
        "    merge committed",
        "  effect",
    ]
    [undo] = story.spans("effect", "auction")
    assert undo.attributes["anabranch.effect.kind"] == "undo"


def test_user_spans_of_concurrent_steps_stay_under_their_own(story):
    assert story.tree("ponder")[2:6] == [
        "    step think",
        "      about tea",
        "    step think",
        "      about milk",
    ]


def test_a_rebase_shows_its_phantoms(story):
    for kind in "branch", "merge":
        [span] = story.spans(kind, story.rebased)
        assert span.attributes["anabranch.status"] == "rebased"
        assert span.attributes["anabranch.phantoms"] == ["epoch", "other_keys"]


def test_a_held_branch_that_is_stale_links_to_its_rival(story):
    [stale], [rival] = story.spans("merge", story.stale), story.spans("merge", "expire")
    assert stale.links == [(rival.trace, rival.id)]


def test_a_failure_is_an_error_and_a_cancellation_is_none(story):
    [failed], [cancelled] = story.spans("branch", "pay"), story.spans("branch", "cancelled")
    [attempt] = story.spans("attempt", "pay")
    assert failed.error == story.children(attempt)[0].error == "ValueError"
    assert (cancelled.attributes["anabranch.status"], cancelled.error) == ("cancelled", None)


def test_no_span_is_lost_repeated_or_orphaned(story):
    spans = story.collector.spans()
    ids = Counter(span.id for span in spans)
    assert set(ids.values()) == {1}
    assert {span.parent for span in spans} - ids.keys() == {"", f"{CALLER.span_id:016x}"}
    assert {span.name for span in spans if not span.parent} == {"anabranch.branch"}


def test_values_and_messages_stay_out(story):
    sent = b"".join(request.body for request in story.collector.requests)
    assert b"card" in sent and SECRET.encode() not in sent


def test_metrics_agree_with_stats(story):
    metrics, stats = story.collector.metrics(), story.stats
    assert metrics["anabranch.outcomes"] == {(it,): n for it, n in stats.outcomes.items()}
    assert metrics["anabranch.replays"] == {(): stats.replays}
    assert metrics["anabranch.steps"] == {(False,): stats.steps_run, (True,): stats.steps_reused}
    assert metrics["anabranch.cost.spent"] == {("usd",): stats.spent["usd"]}
    assert metrics["anabranch.cost.wasted"] == {("usd",): 1}
    assert metrics["anabranch.cost.saved"] == {("usd",): 0.25}
    assert metrics["anabranch.queue.depth"] == {(): 0}
    assert metrics["anabranch.merge.latency"][("stale",)].count == 2


def application_exporter():
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    return exporter


def test_inline_the_applications_provider_gets_every_span(signals):
    exporter = application_exporter()
    with (
        trace.get_tracer("shop").start_as_current_span("request") as request,
        ab.open(address="inline", initial=INITIAL) as rt,
    ):
        collide(rt, signals)
    spans = exporter.get_finished_spans()
    assert {span.context.trace_id for span in spans} == {request.context.trace_id}
    assert Counter(span.name.removeprefix("anabranch.") for span in spans) == {
        "request": 1, "branch": 2, "attempt": 3, "step": 2, "ask model": 1, "merge": 3,
        "effect": 1, "send mail": 1,
    }  # fmt: skip
    [link] = [link for span in spans for link in span.links]
    [rival] = [span for span in spans if span.context.span_id == link.context.span_id]
    assert (rival.name, rival.attributes["anabranch.branch.id"]) == ("anabranch.merge", "B")


def test_on_ray_workers_continue_the_trace_of_the_applications_provider():
    with Collector() as collector, environment(collector.settings):
        exporter = application_exporter()
        with (
            trace.get_tracer("shop").start_as_current_span("request") as request,
            ab.open(address="local", workers=1, initial=INITIAL) as rt,
        ):
            rt.run(reserve, 1)
    branch, _ = exporter.get_finished_spans()
    attempt, merge = collector.span("anabranch.attempt"), collector.span("anabranch.merge")
    assert branch.parent.span_id == request.context.span_id
    assert (int(attempt.parent, 16), merge.parent) == (branch.context.span_id, attempt.id)
    assert not collector.spans("anabranch.branch")


def test_without_an_endpoint_nothing_is_traced():
    with ab.open(address="inline") as rt:
        handle = rt.submit(lambda b: b.update(traced=trace.get_current_span().is_recording()))
        handle.result()
        assert rt.snapshot()["traced"] is False
        assert rt.explain(handle.id).attempts[0].trace_id is None


@contextmanager
def hanging_collector():
    with Collector() as collector:
        collector.gate.clear()
        yield collector.endpoint


@contextmanager
def missing_collector():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # The port is ours, and refuses connections.
        yield f"http://127.0.0.1:{deaf.getsockname()[1]}"


@pytest.mark.parametrize("broken", [hanging_collector, missing_collector])
def test_a_broken_collector_holds_up_neither_merges_nor_close(open_runtime, broken, caplog):
    eager = {"OTEL_BSP_SCHEDULE_DELAY": "1", "OTEL_METRIC_EXPORT_INTERVAL": "10"}
    with (
        broken() as endpoint,
        environment(PATIENT | eager | {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint}),
        open_runtime() as rt,
    ):
        assert [rt.run(increment, "n") for _ in range(20)] == [*range(1, 21)]
    assert f"dropped traces meant for {endpoint}" in caplog.text
