"""Follows a conflict through a real Jaeger, by its API.

This Jaeger predates OTLP, so a bridge feeds it: the program that `OTLP_TO_JAEGER` names, which
listens on 127.0.0.1:4318 and posts to 127.0.0.1:14268.
"""

import os
import sys
from contextlib import contextmanager

import psutil
import pytest
import requests

import anabranch as ab
from tests.services.programs import CHECKOUT, program
from tests.support import Signals, until
from tests.telemetry.shop import INITIAL, SECRET, collide, environment

BRIDGE = os.environ.get("OTLP_TO_JAEGER", CHECKOUT.parent / "shared" / "bin" / "otlp-to-jaeger")
OTLP_PORT, THRIFT_PORT, QUERY_PORT = 4318, 14268, 16686
SETTINGS = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{OTLP_PORT}"}
# Jaeger binds each of these on all interfaces unless it is told otherwise.
PORTS = {
    "collector.http-server.host-port": THRIFT_PORT,
    "query.http-server.host-port": QUERY_PORT,
    "query.grpc-server.host-port": 16685,
    "collector.grpc-server.host-port": 14250,
    "admin.http.host-port": 14269,
    "http-server.host-port": 5778,
    "processor.jaeger-binary.server-host-port": 6832,
    "processor.jaeger-compact.server-host-port": 6831,
    "processor.zipkin-compact.server-host-port": 5775,
}


@contextmanager
def serving(command, *ports):
    """Runs a server, and waits until it listens on the ports itself."""
    process = psutil.Popen(command)

    def listens():
        assert process.poll() is None, f"{command[:2]} has ended"
        return {each.laddr.port for each in process.net_connections("tcp")} >= set(ports)

    try:
        until(listens)
        yield
    finally:
        process.kill()
        process.wait()


@contextmanager
def jaeger():
    flags = [f"--{name}=127.0.0.1:{port}" for name, port in PORTS.items()]
    flags += ["--reporter.grpc.host-port=127.0.0.1:14250", "--log-level=error"]
    with (
        serving([program("jaeger-all-in-one"), *flags], THRIFT_PORT, QUERY_PORT),
        serving([sys.executable, BRIDGE], OTLP_PORT),
    ):
        yield


def fetch(trace_id, count):
    """The spans of a trace in order of their start, once Jaeger has stored that many."""

    def stored():
        url = f"http://127.0.0.1:{QUERY_PORT}/api/traces/{trace_id}"
        traces = requests.get(url, timeout=30).json()["data"]
        return traces and len(traces[0]["spans"]) >= count and traces[0]["spans"]

    return sorted(until(stored), key=lambda span: span["startTime"])


def tags(span):
    return {tag["key"]: tag["value"] for tag in span["tags"]}


def references(span, kind):
    return [each for each in span["references"] if each["refType"] == kind]


def lineage(span, spans):
    """Its name, and those of its ancestors."""
    parents = {each["spanID"] for each in references(span, "CHILD_OF")}
    above = [lineage(parent, spans) for parent in spans if parent["spanID"] in parents]
    return "/".join([*above, span["operationName"].removeprefix("anabranch.")])


@pytest.fixture(scope="module")
def spans(tmp_path_factory):
    """Those of the trace that `explain` names for the branch that was replayed."""
    with jaeger():
        with environment(SETTINGS), ab.open(address="local", initial=INITIAL) as rt:
            collide(rt, Signals(str(tmp_path_factory.mktemp("signals"))))
            [trace_id] = {attempt.trace_id for attempt in rt.explain("A").attempts}
        yield fetch(trace_id, 10)


def test_explain_leads_to_the_whole_trace(spans):
    assert [lineage(span, spans) for span in spans] == [
        "branch",
        "branch/attempt",
        "branch/attempt/step",
        "branch/attempt/step/ask model",
        "branch/attempt/merge",
        "branch/attempt",
        "branch/attempt/step",
        "branch/attempt/merge",
        "branch/effect",
        "branch/effect/send mail",
    ]
    assert tags(spans[0])["anabranch.branch.id"] == "A"
    steps = [tags(span) for span in spans if span["operationName"] == "anabranch.step"]
    assert [step["anabranch.step.reused"] for step in steps] == [False, True]
    assert steps[0]["anabranch.cost.usd"] == 0.25
    assert SECRET not in str(spans)


def test_the_stale_merge_leads_to_its_rival(spans):
    [stale] = [span for span in spans if tags(span).get("anabranch.status") == "stale"]
    assert tags(stale)["anabranch.cause.key"] == "stock"
    [link] = references(stale, "FOLLOWS_FROM")
    rivals = fetch(link["traceID"], 3)
    [rival] = [span for span in rivals if span["spanID"] == link["spanID"]]
    assert lineage(rival, rivals) == "branch/attempt/merge"
    assert tags(rival)["anabranch.branch.id"] == tags(stale)["anabranch.cause.branch"] == "B"
    assert tags(rival)["anabranch.revision"] == tags(stale)["anabranch.cause.revision"] == 1
