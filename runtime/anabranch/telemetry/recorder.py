"""Starts our spans: in the application's provider if it has one, else for our own outbox."""

from __future__ import annotations

import copy
import random
import threading
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Final

from opentelemetry import context as contexts
from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, Tracer, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import Decision

from anabranch.telemetry import wire
from anabranch.telemetry.context import FLAGS, SPAN, TRACE, merge_of
from anabranch.telemetry.open_span import (
    Attributes,
    LeanSpan,
    OpenSpan,
    ProviderSpan,
    pack,
    present,
    unpack,
)
from anabranch.telemetry.outbox import Outbox
from anabranch.telemetry.providers import application_provider, install_stand_in
from anabranch.telemetry.sender import Sender

_MERGE: Final = "anabranch.merge"
_random: Final = random.Random()  # Not the shared one, which user code seeds and draws from.


class _Ids(IdGenerator):
    def __init__(self, span_id: int | None = None) -> None:
        self._span_id = span_id

    def generate_span_id(self) -> int:
        return self._span_id or _random.getrandbits(64) or 1

    def generate_trace_id(self) -> int:
        return _random.getrandbits(128) or 1


class _UserSpans(SpanProcessor):
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox

    def on_end(self, span: ReadableSpan) -> None:
        encoded = wire.sdk_span(span)  # Too slow for a slice, and a failure must stay its own.
        self._outbox.put(lambda: encoded)


class Recorder:
    def __init__(self, resource: Resource, sender: Sender | None) -> None:
        self._ids = _Ids()
        self._users = TracerProvider(
            resource=resource, id_generator=self._ids, shutdown_on_exit=False
        )
        self._outbox = Outbox(resource, sender) if sender else None
        if self._outbox:
            self._users.add_span_processor(_UserSpans(self._outbox))
            install_stand_in()
        # A provider's flush may outlast its timeout, and no thread can be started during exit.
        self._closing = threading.Event()
        self._flusher = threading.Thread(
            target=self._flush_application, name="anabranch-flush", daemon=True
        )
        self._flusher.start()

    def start(
        self, name: str, parent: bytes | None, attributes: Attributes, start: int | None = None
    ) -> OpenSpan:
        """Without a parent, the span goes under the current one."""
        if provider := application_provider():
            span = _tracer(provider).start_span(
                name, _under(parent), attributes=attributes, start_time=start
            )
            return ProviderSpan(span)
        if not parent:
            current = trace.get_current_span()
            parent = current.context if type(current) is LeanSpan else self._enter(name, current)
        context = parent[TRACE] + self._ids.generate_span_id().to_bytes(8) + parent[FLAGS:]
        parent_id = parent[SPAN] if any(parent[SPAN]) else b""
        return LeanSpan(self._outbox, self._users, name, context, parent_id, attributes, (), start)

    def start_merge(
        self, attempt: bytes, attributes: Attributes, rivals: Sequence[bytes], start: int
    ) -> OpenSpan:
        """Starts an attempt's merge span, linked to the merge spans of the rival attempts."""
        context, links = merge_of(attempt), [merge_of(rival) for rival in rivals]
        if not (provider := application_provider()):
            return LeanSpan(
                self._outbox, None, _MERGE, context, attempt[SPAN], attributes, links, start
            )
        tracer = _tracer(provider)
        if isinstance(tracer, Tracer):
            tracer = copy.copy(tracer)  # The application's own tracer stays as it is.
            tracer.id_generator = _Ids(int.from_bytes(context[SPAN]))
        else:
            links = list(rivals)  # Other providers choose their ids, so link to the attempts.
        span = tracer.start_span(
            _MERGE,
            _under(attempt),
            attributes=present(attributes),
            links=[trace.Link(unpack(link, remote=True)) for link in links],
            start_time=start,
        )
        return ProviderSpan(span)

    def flush(self) -> None:
        """Begins the last flush, which `close` waits for."""
        self._closing.set()
        if self._outbox:
            self._outbox.flush()

    def close(self, deadline: float) -> None:
        if self._outbox:
            self._outbox.close(deadline - time.monotonic())
        self._flusher.join(deadline - time.monotonic())

    def _enter(self, name: str, current: trace.Span) -> bytes:
        """The parent for our first span in a trace. The sampler's word holds for all below it."""
        caller = current.get_span_context()
        trace_id = caller.trace_id if caller.is_valid else self._ids.generate_trace_id()
        decision = self._users.sampler.should_sample(None, trace_id, name).decision
        sampled = decision is Decision.RECORD_AND_SAMPLE
        return pack(trace.SpanContext(trace_id, caller.span_id, False, trace.TraceFlags(sampled)))

    def _flush_application(self) -> None:
        self._closing.wait()
        if flush := getattr(application_provider(), "force_flush", None):
            flush()


@lru_cache(maxsize=1)
def _tracer(provider: trace.TracerProvider) -> trace.Tracer:
    return provider.get_tracer("anabranch")


def _under(parent: bytes | None) -> contexts.Context | None:
    if not parent:
        return None
    return trace.set_span_in_context(trace.NonRecordingSpan(unpack(parent, remote=True)))
