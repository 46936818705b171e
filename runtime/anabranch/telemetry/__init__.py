"""Spans and metrics over OTLP. Without an endpoint `start` gives `None`, and nothing is loaded."""

from anabranch.telemetry.context import trace_id
from anabranch.telemetry.environment import settings
from anabranch.telemetry.spans import BranchSpan, Telemetry
from anabranch.telemetry.starting import start

__all__ = ["BranchSpan", "Telemetry", "settings", "start", "trace_id"]
