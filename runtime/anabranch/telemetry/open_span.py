"""A span of ours that has started, in the application's provider or on its way to our outbox."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

from opentelemetry import context as contexts
from opentelemetry import trace

from anabranch.telemetry import wire
from anabranch.telemetry.context import FLAGS, SAMPLED, SPAN, TRACE
from anabranch.telemetry.outbox import Outbox
from anabranch.telemetry.providers import USER_PROVIDER

Attributes: TypeAlias = dict[str, Any]  # One that is `None` is left out.


def pack(span: trace.SpanContext) -> bytes:
    return span.trace_id.to_bytes(16) + span.span_id.to_bytes(8) + span.trace_flags.to_bytes()


def unpack(span: bytes, *, remote: bool) -> trace.SpanContext:
    flags = trace.TraceFlags(span[FLAGS])
    return trace.SpanContext(int.from_bytes(span[TRACE]), int.from_bytes(span[SPAN]), remote, flags)


class OpenSpan(ABC):
    """As a `with` block it is the current span, and finishes on exit."""

    context: bytes
    attributes: Attributes
    _error: str | None = None

    @abstractmethod
    def finish(self, end: int | None = None) -> None: ...

    @abstractmethod
    def _as_current(self) -> contexts.Context: ...

    def fail(self, error_type: str) -> None:
        self._error = self.attributes["anabranch.error.type"] = error_type

    def __enter__(self) -> Self:
        self._token = contexts.attach(self._as_current())
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        contexts.detach(self._token)
        if kind and issubclass(kind, Exception):  # The others restart or cancel a branch.
            self.fail(kind.__name__)
        self.finish()


class ProviderSpan(OpenSpan):
    """Recorded by the application's provider."""

    def __init__(self, span: trace.Span) -> None:
        self._span = span
        self.context = pack(span.get_span_context())
        self.attributes = {}

    def finish(self, end: int | None = None) -> None:
        self._span.set_attributes(present(self.attributes))
        if self._error:
            self._span.set_status(trace.StatusCode.ERROR, self._error)
        self._span.end(end)

    def _as_current(self) -> contexts.Context:
        return trace.set_span_in_context(self._span)


class LeanSpan(OpenSpan, trace.NonRecordingSpan):
    """Encoded straight into the outbox, at a small part of what the SDK takes for a span.

    User code that finds it as the current span can add attributes and events to it.
    """

    def __init__(
        self,
        outbox: Outbox | None,
        users: trace.TracerProvider | None,
        name: str,
        context: bytes,
        parent_id: bytes,
        attributes: Attributes,
        links: Sequence[bytes] = (),
        start: int | None = None,
    ) -> None:
        self._outbox = outbox if context[FLAGS] & SAMPLED else None
        self._users = users
        self._name = name
        self.context = context
        self._parent_id = parent_id
        self.attributes = attributes
        self._extras = [*map(wire.link, links)]
        self._added: dict[str, bytes] = {}
        self._start = start or time.time_ns()

    def finish(self, end: int | None = None) -> None:
        outbox, self._outbox = self._outbox, None
        if outbox:
            self._end = end or time.time_ns()
            outbox.put(self._encode)

    def _encode(self) -> tuple[bytes, bytes]:
        times = self._start, self._end
        span = wire.span(self._name, self.context, self._parent_id, *times, self.attributes)
        status = wire.error(self._error) if self._error else b""
        return wire.OUR_SCOPE, wire.in_scope(span, status, *self._extras, *self._added.values())

    def _as_current(self) -> contexts.Context:
        return trace.set_span_in_context(self, contexts.set_value(USER_PROVIDER, self._users))

    def get_span_context(self) -> trace.SpanContext:
        return unpack(self.context, remote=False)

    def is_recording(self) -> bool:
        return self._outbox is not None

    def set_attribute(self, key: str, value: Any) -> None:
        self._added[key] = wire.attribute(key, value)

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        for key, value in attributes.items():
            self.set_attribute(key, value)

    def add_event(
        self, name: str, attributes: Mapping[str, Any] | None = None, timestamp: int | None = None
    ) -> None:
        self._extras.append(wire.event(name, attributes or {}, timestamp or time.time_ns()))

    def __repr__(self) -> str:
        return f"LeanSpan({self._name!r}, {self.get_span_context()!r})"


def present(attributes: Attributes) -> Attributes:
    return {key: value for key, value in attributes.items() if value is not None}
