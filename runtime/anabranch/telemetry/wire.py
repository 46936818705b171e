"""OTLP's protobuf, built in pieces.

Encoded messages of one type merge when they are joined. So a piece that recurs, as most attributes
do, is encoded once, and a request is put together from encoded spans without parsing them.
"""

# Protobuf ships no types.
# mypy: warn-return-any=false

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Final

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span, Status
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan

from anabranch.telemetry.context import SPAN, TRACE

OUR_SCOPE: Final = ScopeSpans(scope=InstrumentationScope(name="anabranch")).SerializeToString()


def span(
    name: str, context: bytes, parent_id: bytes, start: int, end: int, attributes: Mapping[str, Any]
) -> bytes:
    head = Span(
        trace_id=context[TRACE],
        span_id=context[SPAN],
        parent_span_id=parent_id,
        name=name,
        kind=Span.SPAN_KIND_INTERNAL,
        start_time_unix_nano=start,
        end_time_unix_nano=end,
    )
    pieces = [_recurring_attribute(*item) for item in attributes.items() if item[1] is not None]
    return head.SerializeToString() + b"".join(pieces)


def link(context: bytes) -> bytes:
    target = Span.Link(trace_id=context[TRACE], span_id=context[SPAN])
    return Span(links=[target]).SerializeToString()


def error(message: str) -> bytes:
    return Span(status=Status(code=Status.STATUS_CODE_ERROR, message=message)).SerializeToString()


def event(name: str, attributes: Mapping[str, Any], time: int) -> bytes:
    piece = Span()
    added = piece.events.add(name=name, time_unix_nano=time)
    for key, value in attributes.items():
        _fill(added.attributes.add(key=key).value, value)
    return piece.SerializeToString()


def attribute(key: str, value: object) -> bytes:
    piece = Span()
    _fill(piece.attributes.add(key=_text(key)).value, value)
    return piece.SerializeToString()


_recurring_attribute: Final = lru_cache(maxsize=4096, typed=True)(attribute)


def in_scope(*pieces: bytes) -> bytes:
    return _field(ScopeSpans.SPANS_FIELD_NUMBER, b"".join(pieces))


def sdk_span(span: ReadableSpan) -> tuple[bytes, bytes]:
    """The scope of a span that user code made, and the span as it lies within that scope."""
    scope = encode_spans([span]).resource_spans[0].scope_spans[0]
    encoded = scope.spans.pop().SerializeToString()
    return scope.SerializeToString(), in_scope(encoded)


def resource(resource: Resource) -> bytes:
    piece = ResourceSpans(schema_url=resource.schema_url)
    for key, value in resource.attributes.items():
        _fill(piece.resource.attributes.add(key=key).value, value)
    return piece.SerializeToString()


def request(resource: bytes, scopes: Mapping[bytes, bytearray]) -> bytes:
    number = ResourceSpans.SCOPE_SPANS_FIELD_NUMBER
    body = b"".join(_field(number, scope + spans) for scope, spans in scopes.items())
    return _field(1, resource + body)  # A request's only field.


def _fill(target: AnyValue, value: object) -> None:
    if isinstance(value, bool):
        target.bool_value = value
    elif isinstance(value, int) and value.bit_length() < 64:
        target.int_value = value
    elif isinstance(value, float):
        target.double_value = value
    elif isinstance(value, tuple | list):
        for item in value:
            _fill(target.array_value.values.add(), item)
    else:
        target.string_value = _text(value)


def _text(value: object) -> str:
    return str(value).encode(errors="replace").decode()  # Protobuf refuses a lone surrogate.


def _field(number: int, body: bytes) -> bytes:
    """A length-delimited field."""
    head, size = [number << 3 | 2], len(body)
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    head.append(size)
    return bytes(head) + body
