import asyncio
import os
import random
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from anabranch import telemetry
from anabranch.model.records import (
    AttemptRecord,
    EffectRecord,
    Failure,
    Mismatch,
    Phantom,
    Totals,
    Verdict,
)
from anabranch.telemetry import outbox
from tests.telemetry.collector import Collector, decode_spans

PATIENCE = 30
EFFECT = EffectRecord("e1", "b", 0, "effect", "notify", b"secret call", "job")


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture
def traced(collector):
    traced = telemetry.start("coordinator", collector.settings)
    yield traced
    traced.close(PATIENCE)


def application_provider():
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter


def run_branch(traced, id="b", status="committed", causes=()):
    """Returns the attempt's context."""
    branch = traced.branch(id, "reserve")
    with traced.attempt(branch.context, id, 1) as span, traced.step("quote") as report:
        report(False, {"usd": 1})
    record = AttemptRecord(0, 1.0, 2.0, causes=list(causes), span=span)
    traced.merge(id, record, status, 0, None, 2.5)
    branch.end(Verdict(id, status, None))
    return span


def python(script, settings):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OTEL_")} | settings
    command = [sys.executable, "-c", textwrap.dedent(script)]
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE, check=True
    )


def test_off_loads_nothing():
    script = """
        import sys
        from anabranch.telemetry import Telemetry, settings, start, trace_id
        on = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:0"}
        none = {"OTEL_TRACES_EXPORTER": "none", "OTEL_METRICS_EXPORTER": "none"}
        for given in settings(), on | {"OTEL_SDK_DISABLED": "TRUE"}, on | none:
            print(start("driver", given))
        print(settings(), trace_id(bytes(range(25))))
        print([name for name in sys.modules if name.startswith("opentelemetry")])
    """
    assert python(script, {"OTEL_SERVICE_NAME": "shop"}).stdout.splitlines() == [
        *["None"] * 3,
        "{'OTEL_SERVICE_NAME': 'shop'} 000102030405060708090a0b0c0d0e0f",
        "[]",
    ]


def test_three_roles_make_one_tree(collector):
    roles = [telemetry.start(r, collector.settings) for r in ("driver", "worker", "coordinator")]
    driver, worker, coordinator = roles
    phantoms = Phantom.OTHER_KEYS | Phantom.EPOCH
    started = driver.branch("b", "reserve")
    assert trace.get_current_span() is trace.INVALID_SPAN
    with worker.attempt(started.context, "b", 2) as context:
        with worker.step("quote") as report:
            report(True, {"usd": 0.5, "tokens": 7})
        worker.branch("child", "helper").end(Verdict("child", "committed", None))
    coordinator.merge("b", AttemptRecord(0, 1.0, 2.0, span=context), "rebased", phantoms, 4, 2.5)
    started.end(Verdict("b", "rebased", 4, b"secret value", phantoms, attempts=2))
    with worker.effect(started.context, EFFECT):
        pass
    for role in roles:
        role.close(PATIENCE)

    branch, child = sorted(collector.spans("anabranch.branch"), key=lambda span: span.parent)
    attempt, step, merge, effect = (
        collector.span(f"anabranch.{name}") for name in ("attempt", "step", "merge", "effect")
    )
    assert {span.trace for span in collector.spans()} == {telemetry.trace_id(context)}
    assert branch.parent == ""
    assert attempt.parent == effect.parent == branch.id
    assert step.parent == merge.parent == child.parent == attempt.id
    assert branch.start <= attempt.start <= step.start <= step.end <= attempt.end <= branch.end
    assert (merge.start, merge.end) == (2_000_000_000, 2_500_000_000)
    assert merge.attributes == {
        "anabranch.branch.id": "b",
        "anabranch.status": "rebased",
        "anabranch.phantoms": ["epoch", "other_keys"],
        "anabranch.revision": 4,
    }
    assert branch.attributes == merge.attributes | {
        "anabranch.branch.name": "reserve",
        "anabranch.attempts": 2,
    }
    assert step.attributes == {
        "anabranch.step.name": "quote",
        "anabranch.step.reused": True,
        "anabranch.cost.usd": 0.5,
        "anabranch.cost.tokens": 7.0,
    }
    assert (step.resource["service.name"], step.resource["anabranch.role"]) == (
        "anabranch",
        "worker",
    )
    assert b"secret" not in b"".join(collector.bodies("traces"))


def test_a_stale_merge_links_to_each_rivals_merge_once(traced, collector):
    first, second = run_branch(traced, "first"), run_branch(traced, "second")
    causes = [
        Mismatch("epoch", None),
        Mismatch("value", "stock/a", b"secret", b"secret", 1, "first", first),
        Mismatch("value", "stock/b", span=first),
        Mismatch("scan", "order/", span=second),
    ]
    run_branch(traced, "late", "stale", causes)
    traced.close(PATIENCE)

    *rivals, stale = collector.spans("anabranch.merge")
    assert stale.links == [(rival.trace, rival.id) for rival in rivals]
    cause = [
        stale.attributes[f"anabranch.cause.{x}"] for x in ("key", "kind", "branch", "revision")
    ]
    assert cause == ["stock/a", "value", "first", 1]
    assert b"secret" not in b"".join(collector.bodies("traces"))


def test_errors_give_their_type_alone_and_control_flow_is_none(traced, collector):
    branch = traced.branch("b", "reserve")
    for error in KeyError("secret"), asyncio.CancelledError("secret"):
        with pytest.raises(type(error)), traced.attempt(branch.context, "b", 1), traced.step("s"):
            raise error
    branch.end(Verdict("b", "failed", None, failure=Failure("KeyError", "secret", "secret")))
    cancelled = Verdict("c", "cancelled", None, failure=Failure("CancelledError", "secret"))
    traced.branch("c", "reserve").end(cancelled)
    traced.close(PATIENCE)

    for name in "step", "attempt", "branch":
        assert [span.error for span in collector.spans(f"anabranch.{name}")] == ["KeyError", None]
    assert b"secret" not in b"".join(collector.bodies("traces"))


def test_user_spans_nest_under_their_own_step_in_async_code(traced, collector):
    @trace.get_tracer("shop").start_as_current_span("ask")
    async def ask(name, everyone):
        trace.get_current_span().set_attribute("for", name)
        await everyone.wait()

    async def attempt(name, everyone):
        with traced.attempt(traced.branch(name, "f").context, name, 1), traced.step(name):
            await ask(name, everyone)

    async def main():
        everyone = asyncio.Barrier(3)
        await asyncio.gather(*(attempt(name, everyone) for name in "abc"))

    asyncio.run(main())
    traced.close(PATIENCE)

    steps = {s.attributes["anabranch.step.name"]: s.id for s in collector.spans("anabranch.step")}
    assert {span.attributes["for"]: span.parent for span in collector.spans("ask")} == steps
    assert [span.scope for span in collector.spans("ask")] == ["shop"] * 3


def test_user_code_can_annotate_our_span(traced, collector):
    with traced.step("lone \ud800"):
        span = trace.get_current_span()
        span.set_attributes({"models": ["a", "b"], "huge": 2**70, "tries": 1})
        span.set_attribute("tries", 2)
        span.add_event("retry", {"after": 0.5})
    traced.close(PATIENCE)

    step = collector.span("anabranch.step")
    assert step.attributes == {
        "anabranch.step.name": "lone ?",
        "models": ["a", "b"],
        "huge": str(2**70),
        "tries": 2,
    }
    assert step.events == {"retry": {"after": 0.5}}


def test_runtimes_open_at_once_keep_their_spans_apart(traced, collector):
    tracer = trace.get_tracer("shop")
    with Collector() as other:
        second = telemetry.start("worker", other.settings)
        with traced.step("s"):
            tracer.start_span("first").end()
        traced.close(PATIENCE)
        with second.step("s"):
            tracer.start_span("second").end()
        second.close(PATIENCE)
    assert {span.name for span in collector.spans()} == {"anabranch.step", "first"}
    assert {span.name for span in other.spans()} == {"anabranch.step", "second"}


def test_a_branch_joins_a_propagated_trace(traced, collector):
    caller = trace.SpanContext(0xABC, 0xDEF, True, trace.TraceFlags(trace.TraceFlags.SAMPLED))
    with trace.use_span(trace.NonRecordingSpan(caller)):
        run_branch(traced)
    traced.close(PATIENCE)
    branch = collector.span("anabranch.branch")
    assert (int(branch.trace, 16), int(branch.parent, 16)) == (0xABC, 0xDEF)


def test_the_applications_provider_gets_our_spans_and_stays_as_it_was():
    provider, exporter = application_provider()
    trace.set_tracer_provider(provider)
    traced = telemetry.start("driver", {})
    with trace.get_tracer("shop").start_as_current_span("request") as request:
        rival = run_branch(traced, "rival")
    run_branch(traced, "late", "stale", [Mismatch("value", "k", span=rival)])
    with pytest.raises(KeyError), traced.effect(None, EFFECT):
        raise KeyError("secret")
    traced.close(PATIENCE)
    trace.get_tracer("shop").start_span("afterwards").end()

    spans = exporter.get_finished_spans()
    step, attempt, merge, branch, _, _, _, stale, _, effect, afterwards = spans
    assert branch.parent.span_id == request.get_span_context().span_id
    assert step.parent.span_id == merge.parent.span_id == attempt.context.span_id
    assert [link.context.span_id for link in stale.links] == [merge.context.span_id]
    assert step.attributes["anabranch.cost.usd"] == 1
    assert (effect.status.description, effect.events) == ("KeyError", ())
    assert afterwards.name == "afterwards"
    assert len({span.context.span_id for span in spans}) == len(spans)
    assert trace.get_tracer_provider() is provider
    assert provider.get_tracer("anabranch").id_generator is provider.id_generator


def test_under_a_provider_that_chooses_its_ids_the_link_is_to_the_rivals_attempt():
    provider, exporter = application_provider()

    class Wrapper(trace.Tracer):
        start_span = provider.get_tracer("vendor").start_span
        start_as_current_span = provider.get_tracer("vendor").start_as_current_span

    class Vendor(trace.TracerProvider):
        def get_tracer(self, *args, **kwargs):
            return Wrapper()

    trace.set_tracer_provider(Vendor())
    traced = telemetry.start("coordinator", {})
    run_branch(traced, "late", "stale", [Mismatch("value", "k", span=run_branch(traced))])
    traced.close(PATIENCE)
    _, attempt, *_, stale, _ = exporter.get_finished_spans()
    assert [link.context.span_id for link in stale.links] == [attempt.context.span_id]


def test_the_application_can_set_its_provider_later(traced, collector):
    tracer = trace.get_tracer("shop")
    with traced.step("s"):
        tracer.start_span("before").end()
    provider, exporter = application_provider()
    trace.set_tracer_provider(provider)
    with traced.step("s"):
        tracer.start_span("after").end()
    traced.close(PATIENCE)

    assert trace.get_tracer_provider() is provider
    assert [span.name for span in exporter.get_finished_spans()] == ["after", "anabranch.step"]
    assert [span.name for span in collector.spans()] == ["before", "anabranch.step"]


def test_standard_variables_come_from_the_settings_alone(collector, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    before = dict(os.environ)
    settings = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{collector.endpoint}/my/traces",
        "OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer%20x",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
        "OTEL_SERVICE_NAME": "shop",
        "OTEL_RESOURCE_ATTRIBUTES": "team=agents",
    }
    traced = telemetry.start("coordinator", settings)
    run_branch(traced)
    traced.close(PATIENCE)

    assert dict(os.environ) == before
    [request] = collector.requests
    assert request.path == "/my/traces"
    assert request.headers["authorization"] == "Bearer x"
    assert request.headers["content-encoding"] == "gzip"
    resource = collector.span("anabranch.step").resource
    assert (resource["service.name"], resource["team"]) == ("shop", "agents")


def test_a_malformed_header_is_reported_once_and_not_quoted(collector, caplog):
    headers = {"OTEL_EXPORTER_OTLP_HEADERS": "Authorization: Bearer tok123,team=agents"}
    for role in "driver", "worker", "coordinator":
        traced = telemetry.start(role, collector.settings | headers)
        run_branch(traced)
        traced.close(PATIENCE)
    [warning] = caplog.messages
    assert "OTEL_EXPORTER_OTLP_HEADERS" in warning and "tok123" not in warning
    assert {request.headers["team"] for request in collector.requests} == {"agents"}


@pytest.mark.parametrize(("off", "left"), [("TRACES", "metrics"), ("METRICS", "traces")])
def test_a_signal_can_be_turned_off(collector, off, left):
    traced = telemetry.start("coordinator", collector.settings | {f"OTEL_{off}_EXPORTER": "none"})
    run_branch(traced)
    traced.close(PATIENCE)
    assert {request.path for request in collector.requests} == {f"/v1/{left}"}


def test_the_sampler_keeps_or_drops_whole_traces(collector):
    half = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.5"}
    traced = telemetry.start("driver", collector.settings | half)
    contexts = [run_branch(traced) for _ in range(100)]
    traced.close(PATIENCE)
    # A dropped trace leaves no id for `explain` to give.
    kept = [telemetry.trace_id(context) for context in contexts if context]
    assert 0 < len(kept) < len(contexts)
    assert all(int(id[16:], 16) < 2**63 for id in kept)
    assert sorted(span.trace for span in collector.spans()) == sorted(kept * 4)


def test_ids_leave_the_users_random_numbers_alone(traced):
    state = random.getstate()
    with traced.step("s"):
        trace.get_tracer("shop").start_span("ask").end()
    assert random.getstate() == state


def test_metrics(traced, collector):
    totals = Totals({"committed": 3}, replays=2, steps_run=5, steps_reused=1, spent={"usd": 1.5})
    totals.wasted, totals.saved = {"usd": 0.25}, {"tokens": 9}
    traced.watch(lambda: (totals, 7))
    traced.merge("b", AttemptRecord(0, 1.0, 2.0), "stale", 0, None, 2.5)
    traced.close(PATIENCE)

    metrics = collector.metrics()
    latency = metrics.pop("anabranch.merge.latency")["stale",]
    assert (latency.count, latency.sum) == (1, 0.5)
    assert metrics == {
        "anabranch.outcomes": {("committed",): 3},
        "anabranch.replays": {(): 2},
        "anabranch.steps": {(False,): 5, (True,): 1},
        "anabranch.cost.spent": {("usd",): 1.5},
        "anabranch.cost.wasted": {("usd",): 0.25},
        "anabranch.cost.saved": {("tokens",): 9},
        "anabranch.queue.depth": {(): 7},
    }
    assert collector.spans() == []


def test_a_collector_for_traces_alone_causes_no_noise(caplog):
    with Collector(metrics=False) as collector:
        traced = telemetry.start("coordinator", collector.settings)
        run_branch(traced)
        traced.close(PATIENCE)
    assert len(collector.spans()) == 4
    assert caplog.messages == []


def test_spans_go_out_before_close_and_outlast_a_passing_refusal(collector, caplog):
    collector.refusals.append(503)
    traced = telemetry.start("worker", collector.settings | {"OTEL_BSP_SCHEDULE_DELAY": "10"})
    with traced.step("s"):
        pass
    assert collector.accepted.wait(PATIENCE)
    traced.close(PATIENCE)
    assert (len(collector.spans()), collector.refusals, caplog.messages) == (1, [], [])


def test_a_missing_collector_gets_one_warning_without_credentials(caplog):
    with Collector() as gone:
        endpoint = gone.endpoint.replace("//", "//user:secret@")
    traced = telemetry.start("worker", {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint})
    for _ in range(3000):
        run_branch(traced)
    traced.close(PATIENCE)
    [message] = caplog.messages
    assert "dropped traces meant for 127.0.0.1" in message
    assert "secret" not in message


def test_a_collector_that_hangs_holds_up_neither_close_nor_exit(collector):
    collector.gate.clear()
    script = """
        from anabranch.model.records import Totals
        from anabranch.telemetry import settings, start
        traced = start("coordinator", settings())
        traced.watch(lambda: (Totals(), 0))
        with traced.step("s"):
            pass
        traced.close(0.1)
    """
    ended = python(script, collector.settings | {"OTEL_EXPORTER_OTLP_TIMEOUT": "600"})
    assert "when the runtime closed" in ended.stderr


def test_roles_in_one_process_wait_for_a_hanging_collector_once(collector, caplog, monkeypatch):
    monkeypatch.setattr(outbox, "GIVEN_UP_SECONDS", 3600)
    monkeypatch.setattr(outbox, "_given_up_at", {})
    collector.gate.clear()
    settings = collector.settings | {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600"}
    first, second = (telemetry.start("worker", settings) for _ in range(2))
    run_branch(first)
    run_branch(second)
    first.close(0.01)
    second.close(3600)
    assert caplog.text.count("had not taken them all") == 1


def test_an_applications_flush_that_hangs_does_not_hold_up_close():
    flushing, released = threading.Event(), threading.Event()

    class Stuck(TracerProvider):
        def force_flush(self, timeout_millis=None):
            flushing.set()
            released.wait()

    trace.set_tracer_provider(Stuck(shutdown_on_exit=False))
    telemetry.start("worker", {}).close(0.05)
    assert flushing.wait(PATIENCE)
    released.set()


def count_spans(collector):
    requests = map(ExportTraceServiceRequest.FromString, collector.bodies("traces"))
    return sum(len(r.resource_spans[0].scope_spans[0].spans) for r in requests)


def test_a_burst_from_many_threads_waits_whole_for_a_stalled_collector(collector, caplog):
    collector.gate.clear()
    traced = telemetry.start("worker", collector.settings | {"OTEL_EXPORTER_OTLP_TIMEOUT": "600"})

    def burst(thread):
        for number in range(6250):
            run_branch(traced, f"{thread}-{number}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(burst, range(4)))
    collector.gate.set()
    traced.close(PATIENCE)
    assert (count_spans(collector), caplog.messages) == (100_000, [])


def test_past_its_bound_the_outbox_drops_the_oldest_and_says_so(collector, caplog, monkeypatch):
    monkeypatch.setattr(outbox, "REQUEST_BYTES", 1)
    collector.gate.clear()
    traced = telemetry.start("worker", collector.settings)
    for number in range(200):
        with traced.step(str(number)):
            pass
    collector.gate.set()
    traced.close(PATIENCE)

    spans = collector.spans()
    assert outbox.REQUESTS_MAX <= len(spans) <= outbox.REQUESTS_MAX + outbox.SLICE_SPANS < 200
    assert spans[-1].attributes["anabranch.step.name"] == "199"
    [message] = caplog.messages
    assert "more slowly" in message


def test_grpc_to_a_collector_for_traces_alone(caplog):
    grpc = pytest.importorskip("grpc")
    received = []

    def export(body, call):
        received.append((body, dict(call.invocation_metadata())))
        return b""

    service = grpc.method_handlers_generic_handler(
        "opentelemetry.proto.collector.trace.v1.TraceService",
        {"Export": grpc.unary_unary_rpc_method_handler(export)},
    )
    server = grpc.server(ThreadPoolExecutor(1), [service])
    settings = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        "OTEL_EXPORTER_OTLP_HEADERS": "team=agents",
    }
    server.start()
    traced = telemetry.start("coordinator", settings)
    with traced.step("s"):
        traced.watch(lambda: (Totals(), 0))
    traced.close(PATIENCE)
    server.stop(None).wait()

    [(body, metadata)] = received
    assert [span.name for span in decode_spans(body)] == ["anabranch.step"]
    assert (metadata["team"], caplog.messages) == ("agents", [])


def test_grpc_that_is_not_installed_gets_a_warning_with_the_remedy(collector, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc", None)
    monkeypatch.delitem(sys.modules, "anabranch.telemetry.grpc_sender", raising=False)
    traced = telemetry.start("worker", collector.settings | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"})
    run_branch(traced)
    traced.close(PATIENCE)
    [message] = caplog.messages
    assert "pip install grpcio" in message
    assert collector.requests == []


def test_a_bad_number_is_named_and_tracing_goes_on(collector, caplog):
    traced = telemetry.start("worker", collector.settings | {"OTEL_BSP_SCHEDULE_DELAY": "soon"})
    run_branch(traced)
    traced.close(PATIENCE)
    [message] = caplog.messages
    assert "OTEL_BSP_SCHEDULE_DELAY must be a positive number" in message
    assert len(collector.spans()) == 4
