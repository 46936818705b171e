"""The textbook design on Ray: one coordinator actor checks read versions. In memory, NOT durable.

`ray`: one actor call per branch, sent with its read values. `ray-task`: the same as a Ray task.
`ray-pull`: the branch fetches its values from the coordinator, as when reads are not declared.
"""

import asyncio
import gc
import itertools
import os
from collections import Counter

import ray

from tests.benchmarks.harness import Meter, backoff, drain
from tests.benchmarks.workloads import PAID_S, Alternative, answer_to, best


def compute(task, values):
    return task.run(values) if isinstance(task, Alternative) else task.writes(values)


branch_task = ray.remote(compute)


@ray.remote(num_cpus=0)
class Worker:
    def __init__(self, coordinator):
        self.coordinator = coordinator

    def branch(self, task, values):
        return compute(task, values)


@ray.remote(num_cpus=0)
class AsyncWorker:
    """Holds many waiting branches at once, at a higher cost per call than Worker."""

    def __init__(self, coordinator):
        self.coordinator = coordinator

    async def branch(self, task, values):
        if (request := task.request(values)) is None:
            return task.writes(values, None)
        return task.writes(values, await self.pay(request))

    async def pay(self, request):
        await asyncio.sleep(PAID_S)
        return answer_to(request)

    async def pull(self, task):
        values, versions = await self.coordinator.read.remote(task.reads)
        return compute(task, values), versions


@ray.remote(num_cpus=0)
class Coordinator:
    def read(self, keys):
        return [self.state[k] for k in keys], [self.versions[k] for k in keys]

    def merge(self, keys, versions, writes):
        if [self.versions[k] for k in keys] != versions:
            return False
        self.state.update(writes)
        self.versions.update(writes.keys())
        return True

    async def branch(self, task):
        if self.options.peer == "ray-pull":
            return await next(self.workers).pull.remote(task)
        values, versions = self.read(task.reads)
        if self.options.workload != "bestof" and task.request(values) is not None:
            self.meter.paid += 1
        target = branch_task if self.options.peer == "ray-task" else next(self.workers).branch
        return await target.remote(task, values), versions

    async def natural(self, task):
        for attempt in itertools.count():
            if self.meter.expired():
                return False
            writes, versions = await self.branch(task)
            if self.merge(task.reads, versions, writes):
                return True
            self.meter.retries += 1
            await asyncio.sleep(backoff(attempt, self.options))
        return None

    async def expert(self, task):
        """Only the paid call is remote; the short transaction runs here, free of conflicts."""
        request = answer = None
        while not self.meter.expired():
            values, versions = self.read(task.reads)
            if (wanted := task.request(values)) is None or wanted == request:
                return self.merge(task.reads, versions, task.writes(values, wanted and answer))
            self.meter.paid += 1
            request, answer = wanted, await next(self.workers).pay.remote(wanted)
        return False

    async def round(self, alternatives):
        results = await asyncio.gather(*map(self.branch, alternatives))
        writes = best([result for result, _ in results])
        keys = [k for a in alternatives for k in a.reads]
        return self.merge(keys, [v for _, versions in results for v in versions], writes)

    async def run(self, workload, options, workers):
        self.options, self.workers = options, itertools.cycle(workers)
        execute = self.round if workload.name == "bestof" else getattr(self, options.variant)
        gc.freeze()
        for tasks in workload.tasks[: options.clients * 2], workload.tasks:  # warm up, then measure
            self.state, self.versions = dict(workload.state), Counter()
            queue, self.meter = iter(list(enumerate(tasks))), Meter()
            await asyncio.gather(
                *(drain(queue, self.meter, execute) for _ in range(options.clients))
            )
        return self.meter, self.state


def run(workload, options, folder):
    waits = workload.limit() is not None
    if waits and options.peer != "ray":
        raise SystemExit(f"{options.peer} runs tiny and bestof only")
    os.environ["PYTHONPATH"] = os.getcwd()
    ray.init(
        address="local",
        num_cpus=options.procs,
        include_dashboard=False,
        log_to_driver=False,
        logging_level="ERROR",
        object_store_memory=200 * 2**20,
        _temp_dir=folder,
    )
    try:
        coordinator = Coordinator.remote()
        kind = AsyncWorker if waits or options.peer == "ray-pull" else Worker
        workers = [kind.remote(coordinator) for _ in range(options.procs)]
        ray.get([actor.__ray_ready__.remote() for actor in (coordinator, *workers)])
        return ray.get(coordinator.run.remote(workload, options, workers))
    finally:
        ray.shutdown()
