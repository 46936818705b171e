"""The coordinator's metrics. All but the merge latency are read from its totals when exported."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Final

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.metrics import Observation
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics.export import (
    MetricExportResult,
    MetricsData,
    PeriodicExportingMetricReader,
)
from opentelemetry.sdk.resources import Resource

from anabranch.model.records import Totals
from anabranch.telemetry.environment import milliseconds
from anabranch.telemetry.sender import Sender

LATENCY_BOUNDS_SECONDS: Final = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5, 30)


def _by(label: str, amounts: Mapping[Any, float]) -> list[Observation]:
    # Copied in one go, since the coordinator may be adding to it.
    return [Observation(n, {f"anabranch.{label}": key}) for key, n in dict(amounts).items()]


_COUNTERS: Final[dict[str, tuple[str, Callable[[Totals], list[Observation]]]]] = {
    "outcomes": ("Branches that ended", lambda totals: _by("status", totals.outcomes)),
    "replays": ("Attempts after the first", lambda totals: [Observation(totals.replays)]),
    "steps": (
        "Calls of steps",
        lambda totals: _by("step.reused", {False: totals.steps_run, True: totals.steps_reused}),
    ),
    "cost.spent": ("What steps charged", lambda totals: _by("unit", totals.spent)),
    "cost.wasted": ("Cost that no merged attempt used", lambda totals: _by("unit", totals.wasted)),
    "cost.saved": ("Cost that reuse avoided", lambda totals: _by("unit", totals.saved)),
}


class _Exporter(OTLPMetricExporter):
    """Keeps the stock exporter's choice of temporality and aggregation, and sends our way."""

    def __init__(self, sender: Sender) -> None:
        super().__init__()
        self._sender = sender

    def export(self, metrics_data: MetricsData, *_: Any, **__: Any) -> MetricExportResult:
        self._sender.send(encode_metrics(metrics_data).SerializeToString())
        return MetricExportResult.SUCCESS


class Metrics:
    def __init__(self, resource: Resource, sender: Sender) -> None:
        self._sender = sender
        interval = milliseconds("OTEL_METRIC_EXPORT_INTERVAL", 60_000)
        self._reader = PeriodicExportingMetricReader(_Exporter(sender), interval)
        self._provider = MeterProvider(
            [self._reader], resource, AlwaysOffExemplarFilter(), shutdown_on_exit=False
        )
        self._meter = self._provider.get_meter("anabranch")
        self._latency = self._meter.create_histogram(
            "anabranch.merge.latency",
            "s",
            "From the end of an attempt until its verdict is durable",
            explicit_bucket_boundaries_advisory=LATENCY_BOUNDS_SECONDS,
        )

    def merged(self, status: str, seconds: float) -> None:
        self._latency.record(seconds, {"anabranch.status": status})

    def watch(self, read: Callable[[], tuple[Totals, int]]) -> None:
        def count(name: str, text: str, observe: Callable[[Totals], list[Observation]]) -> None:
            self._meter.create_observable_counter(
                f"anabranch.{name}", [lambda _: observe(read()[0])], description=text
            )

        for name, (text, observe) in _COUNTERS.items():
            count(name, text, observe)
        self._meter.create_observable_gauge(
            "anabranch.queue.depth",
            [lambda _: [Observation(read()[1])]],
            description="Attempts that wait for a verdict",
        )

    def close(self, timeout: float) -> None:
        if not self._sender.closing.is_set():
            self._sender.closing.set()
            self._reader.shutdown(timeout * 1000)  # Its thread exports once more.
            self._sender.close()
