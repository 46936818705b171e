"""A traced conflict between two branches, and the environment in which to trace it."""

import os
from contextlib import contextmanager

import pytest
from opentelemetry import trace
from opentelemetry.util._once import Once

import anabranch as ab

SECRET = "4111-1111-1111-1111"
INITIAL = {"stock": 40, "card": SECRET}


@contextmanager
def environment(settings):
    """Just these `OTEL_*` variables, and no global provider."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trace, "_TRACER_PROVIDER", None)
        patch.setattr(trace, "_TRACER_PROVIDER_SET_ONCE", Once())
        for name in [name for name in os.environ if name.startswith("OTEL_")]:
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(name, value)
        yield


@ab.step
def quote(card, units):
    with trace.get_tracer("shop").start_as_current_span("ask model"):
        ab.charge(usd=0.25)
        return f"{units} units on {card}"


def notify(receipt):
    with trace.get_tracer("shop").start_as_current_span("send mail"):
        pass


def ship(b, units, signals):
    b["receipt"] = receipt = quote(b["card"], units)
    units = min(units, b["stock"])
    signals.pause("ship")
    b["stock"] -= units
    b.after_commit(notify, receipt)
    return receipt


def reserve(b, units):
    b["stock"] -= units


def collide(rt, signals):
    """Branch B merges between A's read and A's merge, so that A is replayed."""
    first = rt.submit(ab.task(ship, 30, signals).options(id="A"))
    signals.reached("ship")
    rt.run(ab.task(reserve, 35).options(id="B"))
    signals.resume("ship")
    assert first.outcome().attempts == 2 and rt.snapshot()["stock"] == 0
