"""Sends encoded OTLP. The stock exporters take only the SDK's objects, and log each retry."""

from __future__ import annotations

import gzip
import threading
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from http import HTTPStatus
from typing import Final

import requests
from opentelemetry.util.re import parse_env_headers

from anabranch.telemetry.environment import Signal, logger, option, positive

FIRST_RETRY_SECONDS: Final = 0.25
_TRANSIENT: Final = frozenset({429, 502, 503, 504})
_COMPRESSORS: Final[dict[str, Callable[[bytes], bytes]]] = {
    "gzip": partial(gzip.compress, compresslevel=1),
    "deflate": partial(zlib.compress, level=1),
}


class SendError(Exception):
    def __init__(self, reason: str, *, transient: bool = False, unserved: bool = False) -> None:
        super().__init__(reason)
        self.transient = transient
        self.unserved = unserved  # The collector does not take this signal.


class Sender(ABC):
    """One signal's way to its collector. It warns of lost data once."""

    def __init__(self, settings: Mapping[str, str], signal: Signal) -> None:
        self.closing = threading.Event()  # Once it is set, nothing is retried.
        self._signal = signal
        self._option = partial(option, settings, signal)
        self.endpoint = self._option("ENDPOINT")
        self._shared = not settings.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_ENDPOINT")
        self._headers = dict(parse_env_headers(self._option("HEADERS"), liberal=True))
        self._compression = self._option("COMPRESSION").strip().lower()
        # In seconds, as Python's stock exporters read it.
        self._timeout = positive("OTEL_EXPORTER_OTLP_TIMEOUT", self._option("TIMEOUT"), 10)
        self._warned = False

    @abstractmethod
    def _post(self, request: bytes) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def send(self, request: bytes) -> None:
        deadline, pause = time.monotonic() + self._timeout, FIRST_RETRY_SECONDS
        while True:
            try:
                return self._post(request)
            except SendError as error:
                if error.unserved and self._shared and self._signal == "metrics":
                    return None  # A collector for traces alone, such as Jaeger.
                if not error.transient or self.closing.is_set() or time.monotonic() > deadline:
                    return self.warn(str(error))
            self.closing.wait(pause)
            pause *= 2

    def warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(
                "Anabranch dropped %s meant for %s: %s. Check the collector and "
                "the OTEL_EXPORTER_OTLP_* variables.",
                self._signal,
                self.endpoint.rpartition("@")[2].partition("?")[0],  # Without credentials.
                reason,
            )


class HttpSender(Sender):
    def __init__(self, settings: Mapping[str, str], signal: Signal) -> None:
        super().__init__(settings, signal)
        if self._shared:
            self.endpoint = f"{self.endpoint.removesuffix('/')}/v1/{signal}"
        self._headers["content-type"] = "application/x-protobuf"
        if self._compression in _COMPRESSORS:
            self._headers["content-encoding"] = self._compression
        self._session = requests.Session()
        if certificate := self._option("CLIENT_CERTIFICATE"):
            key = self._option("CLIENT_KEY")
            self._session.cert = (certificate, key) if key else certificate

    def _post(self, request: bytes) -> None:
        try:
            status = self._session.post(
                self.endpoint,
                _COMPRESSORS.get(self._compression, bytes)(request),
                headers=self._headers,
                timeout=self._timeout,
                verify=self._option("CERTIFICATE") or True,
                allow_redirects=False,
            ).status_code
        except (OSError, ValueError) as error:  # Its message may quote a secret header.
            transient = isinstance(error, requests.ConnectionError)
            raise SendError(type(error).__name__, transient=transient) from None
        if status >= HTTPStatus.MULTIPLE_CHOICES:
            raise SendError(
                f"it answered {status}",
                transient=status in _TRANSIENT,
                unserved=status == HTTPStatus.NOT_FOUND,
            )

    def close(self) -> None:
        self._session.close()


def warn_of_bad_headers(settings: Mapping[str, str]) -> None:
    for name, text in settings.items():
        if fnmatchcase(name, "OTEL_EXPORTER_OTLP_*HEADERS") and not all(
            parse_env_headers(entry, liberal=True) for entry in text.split(",") if entry.strip()
        ):
            logger.warning(
                "Anabranch leaves out a malformed entry of %s. Write name=value, with commas "
                "between entries and the value URL-encoded.",
                name,
            )


def connect(settings: Mapping[str, str], signal: Signal) -> Sender | None:
    protocol = option(settings, signal, "PROTOCOL").strip().lower()
    if protocol == "grpc":
        try:
            from anabranch.telemetry.grpc_sender import GrpcSender

            return GrpcSender(settings, signal)
        except ImportError:
            logger.warning(
                "Anabranch exports no %s: the protocol grpc needs `pip install grpcio`. Or set "
                "OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf and use the collector's port 4318.",
                signal,
            )
        except (OSError, ValueError) as error:
            logger.warning("Anabranch exports no %s: bad OTLP settings for grpc: %s", signal, error)
        return None
    if protocol not in ("", "http/protobuf"):
        logger.warning("Anabranch cannot export %s as %r. Using http/protobuf.", signal, protocol)
    return HttpSender(settings, signal)
