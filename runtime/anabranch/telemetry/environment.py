"""The standard `OTEL_*` variables, which a driver hands to its workers and its coordinator."""

import logging
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal, TypeAlias

Signal: TypeAlias = Literal["traces", "metrics"]

logger = logging.getLogger("anabranch.telemetry")
# It quotes each header that it cannot parse, secret and all.
_header_parser = logging.getLogger("opentelemetry.util.re")
_applying = threading.RLock()


def settings() -> dict[str, str]:
    with _applying:
        return {name: value for name, value in os.environ.items() if name.startswith("OTEL_")}


@contextmanager
def applied(given: Mapping[str, str]) -> Iterator[None]:
    """Within the block the environment, where the SDK looks, holds just these settings."""
    with _applying:
        own = settings()
        _replace(own, given)
        _header_parser.addFilter(silence := lambda _: False)
        try:
            yield
        finally:
            _header_parser.removeFilter(silence)
            _replace(given, own)


def _replace(old: Mapping[str, str], new: Mapping[str, str]) -> None:
    for name in old.keys() - new.keys():
        del os.environ[name]
    os.environ.update(new.items() - old.items())


def option(given: Mapping[str, str], signal: Signal, name: str) -> str:
    """An exporter's option: the signal's own, else the common one, else empty."""
    own = given.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}")
    return own or given.get(f"OTEL_EXPORTER_OTLP_{name}", "")


def exported(given: Mapping[str, str], signal: Signal) -> bool:
    exporters = given.get(f"OTEL_{signal.upper()}_EXPORTER") or "otlp"
    return "otlp" in exporters.lower() and bool(option(given, signal, "ENDPOINT"))


def positive(name: str, text: str | None, default: float) -> float:
    try:
        if 0 < (number := float(text or default)) < threading.TIMEOUT_MAX:
            return number
    except ValueError:
        pass
    logger.warning("%s must be a positive number, not %r. Using %s.", name, text, default)
    return default


def milliseconds(name: str, default: float) -> float:
    return positive(name, os.environ.get(name), default)
