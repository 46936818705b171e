"""Anabranch as a user would write it: the task is one branch and the paid call is a step.

A durable log, real Ray and default settings. Variants: `natural` is a plain function under `map`;
`async` an async one under `amap`; `submit` and `async-submit` use a loop of `submit`; `ordered` is
`map(ordered=True)`; and `no-steps` leaves the step out.
`inline` and `postgres` change where it runs and logs, and `traced` exports every span.
"""

import asyncio
import contextlib
import os
import time

import anabranch as ab
from tests.benchmarks.harness import Meter, now
from tests.benchmarks.workloads import PAID_S, answer_to, paid_call

WAKE_UPS = 8  # Like the peers' connections, the workers' imports are ready before the clock starts.
quote = ab.step(paid_call)


@ab.step
async def aquote(request):
    await asyncio.sleep(PAID_S)
    return answer_to(request)


def transact(b, task):
    values = [b[key] for key in task.reads]
    request = task.request(values)
    b.update(task.writes(values, None if request is None else quote(request)))


async def atransact(b, task):
    values = [b[key] for key in task.reads]
    request = task.request(values)
    b.update(task.writes(values, None if request is None else await aquote(request)))


def transact_without_steps(b, task):
    values = [b[key] for key in task.reads]
    request = task.request(values)
    if request is not None:
        ab.charge(calls=1)
    b.update(task.writes(values, None if request is None else paid_call(request)))


def alternative(b, task):
    score, writes = task.run([b[key] for key in task.reads])
    b.update(writes)
    return score


def drive(rt, workload, variant):
    tasks = workload.tasks
    if workload.name == "bestof":
        return [rt.best_of([ab.task(alternative, a) for a in task]).outcome() for task in tasks]
    if variant == "async":
        return asyncio.run(rt.amap(atransact, tasks))
    if variant.endswith("submit"):
        fn = transact if variant == "submit" else atransact
        return [handle.outcome() for handle in [rt.submit(fn, task) for task in tasks]]
    fn = transact_without_steps if variant == "no-steps" else transact
    return rt.map(fn, tasks, ordered=variant == "ordered")


@contextlib.contextmanager
def log_for(variant, folder):
    if variant != "postgres":
        yield os.path.join(folder, "log.db")
        return
    from tests.services.postgres import PostgresServer

    with PostgresServer() as server:
        yield server.url()


@contextlib.contextmanager
def tracing_for(variant, workload):
    if variant != "traced":
        yield
        return
    from tests.telemetry.collector import Collector

    with Collector() as collector:
        os.environ.update(collector.settings)
        yield
        spans = collector.spans()
    branches = sum(span.name == "anabranch.branch" for span in spans)
    attempts = sum(span.name == "anabranch.attempt" for span in spans)
    merges = sum(span.name == "anabranch.merge" for span in spans)
    assert attempts >= merges >= branches == len(workload.tasks) + WAKE_UPS, "spans were dropped"


def wake(b, n):
    time.sleep(0.02)


def run(workload, options, folder):
    address = "inline" if options.variant == "inline" else "local"
    with (
        tracing_for(options.variant, workload),
        log_for(options.variant, folder) as log,
        ab.open(log, address=address, initial=workload.state) as rt,
    ):
        rt.map(wake, range(WAKE_UPS))
        meter = Meter()
        outcomes = drive(rt, workload, options.variant)
        meter.end = now()
        stats = rt.stats()
        meter.paid, meter.retries = stats.steps_run, stats.replays
        meter.latencies = {n: 0.0 for n, outcome in enumerate(outcomes) if outcome.merged}
        return meter, dict(rt.snapshot())
