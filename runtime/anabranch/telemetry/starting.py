"""Decides whether telemetry is on, and loads OpenTelemetry only if it is."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, TypeAlias
from uuid import uuid4

from anabranch.telemetry.environment import applied, exported
from anabranch.telemetry.spans import Telemetry

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource

Role: TypeAlias = Literal["driver", "worker", "coordinator"]


def start(role: Role, settings: Mapping[str, str]) -> Telemetry | None:
    """Telemetry for one role of one runtime, or `None` if it would have nowhere to go."""
    if settings.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    traces, metrics = exported(settings, "traces"), exported(settings, "metrics")
    if not (traces or metrics or _application_traces()):
        return None

    from anabranch.telemetry.recorder import Recorder
    from anabranch.telemetry.sender import connect, warn_of_bad_headers

    with applied(settings):
        if role == "driver":  # The other roles have the same settings.
            warn_of_bad_headers(settings)
        resource = _resource(role)
        recorder = Recorder(resource, connect(settings, "traces") if traces else None)
        if metrics and role == "coordinator" and (sender := connect(settings, "metrics")):
            from anabranch.telemetry.metrics import Metrics

            return Telemetry(recorder, Metrics(resource, sender))
        return Telemetry(recorder, None)


def _application_traces() -> bool:
    if "opentelemetry.trace" not in sys.modules:
        return False
    from anabranch.telemetry.providers import application_provider

    return application_provider() is not None


def _resource(role: Role) -> Resource:
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource

    # Without an instance id, the counters of two runtimes would read as one series.
    ours = {
        "service.name": "anabranch",
        "service.instance.id": str(uuid4()),
        "anabranch.role": role,
    }
    return Resource.create({**ours, **OTELResourceDetector().detect().attributes})
