"""Branches, steps and effects that tell a test how far they have got."""

import os

import anabranch as ab
from tests.support import increment


@ab.step
def pay(signals, item):
    signals.note("paid", item)
    return f"receipt {item}"


def release(receipt, signals, item):
    signals.note("released", item)


@ab.step(undo=release)
def reserve(signals, item):
    signals.note("reserved", item)


def notify(signals, item):
    signals.note("notified", item)


def slow_notice(signals):
    signals.note("keys", ab.idempotency_key())
    signals.pause("notice")
    signals.note("noticed")


def order(b, signals, item, gate=None):
    """Pays, waits at the gate if there is one, and counts itself."""
    b[f"order/{item}"] = pay(signals, item)
    if gate is not None:
        signals.note(f"{gate}.pids", os.getpid())
        signals.pause(gate)
    b.after_commit(notify, signals, item)
    return increment(b, "orders")


def booking(b, signals):
    reserve(signals, "room")
    signals.pause("booking")
    b["booked"] = True


def submit_orders(rt, signals, items, gate=None):
    """Each under an id, so that its step is on disk by the time it is at the gate."""
    tasks = {item: ab.task(order, signals, item, gate) for item in items}
    return [rt.submit(task.options(id=f"order-{item}")) for item, task in tasks.items()]


def assert_each_once(rt, signals, count, values):
    """Orders 0 to `count` - 1 have merged once each, in some serial order, and paid once."""
    receipts = {f"order/{item}": f"receipt {item}" for item in range(count)}
    assert dict(rt.snapshot()) == receipts | {"orders": count}
    assert sorted(values) == list(range(1, count + 1))
    assert len(rt.history()) == count
    assert sorted(map(int, signals.lines("paid"))) == list(range(count))
