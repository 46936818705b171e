"""An OTLP/HTTP receiver in this process, on a free port of 127.0.0.1."""

import gzip
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status


@dataclass
class Request:
    path: str
    headers: dict
    body: bytes


@dataclass
class Span:
    """Ids are hex. `parent` is empty for a root, and `error` is None unless the span failed."""

    name: str
    trace: str
    id: str
    parent: str
    start: int
    end: int
    attributes: dict
    links: list  # Of (trace, id).
    events: dict
    error: str | None
    scope: str
    resource: dict


class Collector:
    """Use it as a `with` block, and give `settings` to what should export to it.

    `gate.clear()` makes it hang until `gate.set()`. `refusals` holds statuses to answer first.
    With `metrics=False` it answers 404 to metrics, as Jaeger does.
    """

    def __init__(self, *, metrics=True):
        self.requests = []  # Those that it accepted.
        self.refusals = []
        self.gate = threading.Event()
        self.gate.set()
        self.accepted = threading.Event()
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if self.headers["Content-Encoding"] == "gzip":
                    body = gzip.decompress(body)
                collector.gate.wait()
                if collector.refusals:
                    status = collector.refusals.pop(0)
                elif self.path.endswith("metrics") and not metrics:
                    status = 404
                else:
                    status = 200
                    headers = {name.lower(): value for name, value in self.headers.items()}
                    collector.requests.append(Request(self.path, headers, body))
                    collector.accepted.set()
                self.send_response(status)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        self.settings = {"OTEL_EXPORTER_OTLP_ENDPOINT": self.endpoint}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.gate.set()
        self._server.shutdown()
        self._server.server_close()

    def bodies(self, signal):
        return [request.body for request in self.requests if request.path.endswith(signal)]

    def spans(self, name=None):
        spans = [span for body in self.bodies("traces") for span in decode_spans(body)]
        return [span for span in spans if name in (None, span.name)]

    def span(self, name):
        [span] = self.spans(name)
        return span

    def metrics(self):
        """The newest export: by name and then by attribute values, a number or a histogram."""
        [group] = ExportMetricsServiceRequest.FromString(
            self.bodies("metrics")[-1]
        ).resource_metrics
        return {
            metric.name: {
                tuple(_plain(point.attributes).values()): _amount(point)
                for point in getattr(metric, metric.WhichOneof("data")).data_points
            }
            for scope in group.scope_metrics
            for metric in scope.metrics
        }


def decode_spans(body):
    for group in ExportTraceServiceRequest.FromString(body).resource_spans:
        resource = _plain(group.resource.attributes)
        for scope in group.scope_spans:
            for span in scope.spans:
                failed = span.status.code == Status.STATUS_CODE_ERROR
                yield Span(
                    span.name,
                    span.trace_id.hex(),
                    span.span_id.hex(),
                    span.parent_span_id.hex(),
                    span.start_time_unix_nano,
                    span.end_time_unix_nano,
                    _plain(span.attributes),
                    [(link.trace_id.hex(), link.span_id.hex()) for link in span.links],
                    {event.name: _plain(event.attributes) for event in span.events},
                    span.status.message if failed else None,
                    scope.scope.name,
                    resource,
                )


def _amount(point):
    return point if hasattr(point, "bucket_counts") else getattr(point, point.WhichOneof("value"))


def _plain(attributes):
    return {attribute.key: _value(attribute.value) for attribute in attributes}


def _value(value):
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_value(item) for item in value.array_value.values]
    return kind and getattr(value, kind)
