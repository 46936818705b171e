"""Runs a group in the driver, where it can watch a parent that is in its caller's hands.

Only the choice is made here. The group's members run on workers, like any children.
"""

from __future__ import annotations

import threading
from contextlib import nullcontext
from time import time
from typing import TYPE_CHECKING

from anabranch.branch.execution import perform
from anabranch.branch.order import Order, Stop
from anabranch.branch.scope import Scope
from anabranch.client.waiting import BLOCKING, drive
from anabranch.model.records import AttemptRecord

if TYPE_CHECKING:
    from anabranch.branch.site import Site


def run_beside(site: Site, order: Order) -> Stop:
    call, fork, telemetry = order.call, order.fork, site.telemetry
    attempt = order.begin(Scope(site, fork.id, fork.root))

    def run() -> None:
        started = time()
        with (
            telemetry.attempt(order.span, fork.id, fork.attempt)
            if telemetry is not None and order.span is not None
            else nullcontext()
        ) as attempt.span:
            proposal = drive(perform(attempt, call.code, call.arguments, order.options, BLOCKING))
        record = AttemptRecord(
            order.view.revision, started, time(), attempt.uses, span=attempt.span
        )
        order.report(attempt, proposal, record)

    threading.Thread(target=run, name="anabranch-group", daemon=True).start()
    return lambda at_once: attempt.signal(at_once=at_once)
