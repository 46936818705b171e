"""Spans that wait for the collector, in bounded memory, and the thread that sends them."""

import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Final, TypeAlias

from opentelemetry.sdk.resources import Resource

from anabranch.telemetry import wire
from anabranch.telemetry.environment import milliseconds
from anabranch.telemetry.sender import Sender

Encode: TypeAlias = Callable[[], tuple[bytes, bytes]]  # Gives a span's scope, and the span.

# Whoever ends the last span of a slice encodes it. That takes under a millisecond, costs less than
# one at a time on cold caches, and keeps a burst from outrunning the encoder.
SLICE_SPANS: Final = 64
# Well under the 4 MiB that a collector takes over gRPC.
REQUEST_BYTES: Final = 1 << 20
# About 300,000 of our spans. Past it, the oldest request is dropped with a warning.
REQUESTS_MAX: Final = 64
# Inline, a runtime closes an outbox for each worker in turn. Once one has given up on a collector,
# those that close this soon afterwards do not wait for it again.
GIVEN_UP_SECONDS: Final = 2.0

_given_up_at: Final[dict[str, float]] = {}  # By endpoint.


class Outbox:
    def __init__(self, resource: Resource, sender: Sender) -> None:
        self._resource = wire.resource(resource)
        self._sender = sender
        self._delay = milliseconds("OTEL_BSP_SCHEDULE_DELAY", 1000) / 1000
        self._lock = threading.RLock()  # The garbage collector may end a span while it is held.
        self._ended: deque[Encode] = deque()
        self._scopes: dict[bytes, bytearray] = defaultdict(bytearray)
        self._size = 0
        self._requests: deque[bytes] = deque(maxlen=REQUESTS_MAX)
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="anabranch-spans", daemon=True)
        self._thread.start()

    def put(self, encode: Encode) -> None:
        self._ended.append(encode)
        if len(self._ended) >= SLICE_SPANS:
            self._encode()

    def flush(self) -> None:
        """Has the thread send what there is, and then end."""
        self._sender.closing.set()
        self._wake.set()

    def close(self, timeout: float) -> None:
        endpoint = self._sender.endpoint
        if time.monotonic() > _given_up_at.get(endpoint, -math.inf) + GIVEN_UP_SECONDS:
            self._thread.join(timeout)
            if self._thread.is_alive():
                _given_up_at[endpoint] = time.monotonic()
                self._sender.warn("it had not taken them all when the runtime closed")
        if self._thread.is_alive():
            with self._lock:
                self._seal()
                self._requests.clear()

    def _encode(self) -> None:
        overflowed = False
        with self._lock:
            while self._ended:
                scope, span = self._ended.popleft()()
                self._scopes[scope] += span
                self._size += len(span)
                if self._size >= REQUEST_BYTES:
                    overflowed |= len(self._requests) == REQUESTS_MAX
                    self._seal()
                    self._wake.set()
        if overflowed:
            self._sender.warn("it takes them more slowly than they are made")

    def _seal(self) -> None:
        if self._size:
            scopes, self._scopes, self._size = self._scopes, defaultdict(bytearray), 0
            self._requests.append(wire.request(self._resource, scopes))

    def _take(self, *, partial: bool) -> bytes | None:
        with self._lock:
            if partial and not self._requests:
                self._seal()
            return self._requests.popleft() if self._requests else None

    def _run(self) -> None:
        closing = False
        while not closing:
            self._wake.wait(self._delay)
            self._wake.clear()
            closing = self._sender.closing.is_set()
            self._encode()
            request = self._take(partial=True)
            while request:
                self._sender.send(request)
                request = self._take(partial=closing)
        self._sender.close()
