"""Whole jobs, for a `Driver` to run."""

import asyncio
import atexit
import os
import signal
import sys
import time

import anabranch as ab
from tests.faults.work import booking, order, slow_notice, submit_orders
from tests.support import PATIENCE, increment, put


def half_done(log, signals, address="local", name=None):
    """Gets to where there is one of everything for a rerun to pick up."""
    with ab.open(log, address=address, name=name, workers=1) as rt:
        for handle in submit_orders(rt, signals, range(3)):
            handle.result()
        rt.run(lambda b: b.after_commit(slow_notice, signals))
        rt.submit(booking, signals)
        submit_orders(rt, signals, range(3, 6), "gate")


def stuck(log, address, signals):
    with ab.open(log, address=address, workers=1) as rt:
        rt.run(put, "merged", True)
        rt.submit(booking, signals).result()


def stuck_async(log, address, signals):
    async def main():
        async with ab.open(log, address=address, workers=1) as rt:
            await rt.submit(put, "merged", True)
            await rt.submit(booking, signals)

    asyncio.run(main())


def stuck_unclosed(log, address, signals):
    rt = ab.open(log, address=address, workers=1)
    rt.run(put, "merged", True)
    rt.submit(booking, signals).result()


def forgetful(log, address, signals):
    ab.open(log, address=address, workers=1).submit(order, signals, 0, "gate")
    signals.note("returned")


def stuck_at_exit(logs, signals):
    """Two runtimes are left open, and an older exit handler waits its turn."""
    atexit.register(print, "tidied")
    for log in logs:
        rt = ab.open(log, address="inline")
        rt.submit(booking, signals)
    signals.reached("booking", len(logs))
    held = rt.branch()  # Closing cancels it first, which shows that the wait has begun.
    rt._session.unfinished[held.id].on_end = lambda: signals.note("closing")


def with_own_handler(signals):
    signal.signal(signal.SIGTERM, lambda *_: signals.resume("gate"))
    with ab.open(address="inline") as rt:
        print(rt.run(order, signals, 0, "gate"))


def with_a_fork(signals):
    with ab.open(address="inline") as rt:
        if not (child := os.fork()):
            signals.note("forked")
            time.sleep(PATIENCE)
            sys.exit()
        signals.wait("forked")
        os.kill(child, signal.SIGTERM)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), rt.run(order, signals, 0))
    print(signal.getsignal(signal.SIGTERM).name)


def tenant(address, count, signals):
    """Runs whichever `policy` is on its own path."""
    import policy

    with ab.open(address=address, name="shared", workers=1) as rt:
        signals.pause("start")
        rt.map(policy.advance, range(count))


def hog(address, signals):
    def occupy(b, _):
        signals.pause("hog")
        b["hogged"] = True

    with ab.open(address=address, name="shared", workers=2, concurrency=4) as rt:
        rt.map(occupy, range(5000))


def founder(log, address, node_folder):
    """Starts a named coordinator from the node that has this folder, and leaves it running."""
    import ray

    ray.init(address, _temp_dir=node_folder)
    with ab.open(log, name="shared", workers=1) as rt:
        rt.run(increment, "count")
