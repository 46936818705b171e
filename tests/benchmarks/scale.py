"""Latency, scale and start-up, on real Ray with a durable log. Each measure yields table rows."""

import asyncio
import itertools
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from time import perf_counter

import numpy as np
import psutil

import anabranch as ab
from tests.benchmarks import workloads
from tests.benchmarks.peers.anabranch import alternative, transact
from tests.support import increment, put


@contextmanager
def opened(**arguments):
    arguments = {"address": "local", **arguments}
    with tempfile.TemporaryDirectory() as folder, ab.open(f"{folder}/log.db", **arguments) as rt:
        rt.map(nap, [0.02] * 8)
        yield rt, folder


def nap(b, seconds):
    time.sleep(seconds)


def seconds(call):
    began = perf_counter()
    call()
    return perf_counter() - began


def typical_ms(call, times=300):
    return 1000 * statistics.median(seconds(call) for _ in range(times))


def actors_mb():
    """The largest coordinator or worker."""
    children = psutil.Process().children(recursive=True)
    actors = [child for child in children if "ray::Anabranch" in "".join(child.cmdline()[:1])]
    return max(actor.memory_info().rss for actor in actors) / 1e6


def lone_branch():
    import ray

    class Empty:
        def call(self):
            pass

    with opened() as (rt, _):
        actor = ray.remote(num_cpus=0)(Empty).remote()
        calls = lambda: ray.get(actor.call.remote()), lambda: rt.run(increment, "n")
        rounds = [[typical_ms(call, 100) for call in calls] for _ in range(10)]
        trip, lone = map(statistics.median, zip(*rounds, strict=True))
    measured = f"{lone:.2f} ms, or {lone / trip:.1f} round trips of {trip:.2f} ms"
    yield "One lone branch, submit to result", measured, "5 round trips", lone <= 5 * trip


def slow_reader():
    def read_slowly(b):
        b["copy"] = b["n"]
        time.sleep(0.2)

    most = 0
    with opened(initial={"n": 0}) as (rt, _):
        for write in increment, lambda b, key: b.add(key, 1):
            reader = rt.submit(read_slowly)
            while not reader.done():
                rt.map(write, ["n"] * 20)
            most = max(most, reader.outcome().attempts)
    yield "A slow reader against a stream of writes or adds", f"{most} attempts", "6", most <= 6


def siblings():
    def sibling(b, n):
        b[f"out/{n}"] = b[f"in/{n}"], b["shared"]
        time.sleep(0.05)

    initial = {"shared": 0, **{f"in/{n}": n for n in range(1024)}}
    with opened(initial=initial, concurrency=1024) as (rt, _):
        for count in 2, 8, 64, 256, 1024:
            handles = [rt.submit(sibling, n) for n in range(count)]
            while not all(handle.done() for handle in handles):
                rt.compact()
                rt.run(put, "shared", 0)
        replays = rt.stats().replays
    what = "2 to 1,024 siblings, with compactions and equal rewrites"
    yield what, f"{replays} replays", "none", replays == 0


def drafts():
    def draft(b):
        time.sleep(0.02)
        b.append("story", len(b.get("story", [])))

    def verify(b, value):
        return time.sleep(0.1) or True

    def chain():
        handle = None
        for _ in range(10):
            handle = rt.submit(ab.task(draft).options(verify=verify, after=handle))
        handle.result()

    with opened() as (rt, _):
        gain = 1200 / typical_ms(chain, 5)
    what = "Ten stages of a 20 ms draft and a 100 ms verification"
    yield what, f"{gain:.1f}x sooner than in sequence", "3x (limit 4x)", gain >= 3


def many_keys():
    rng, sizes = random.Random(0), (1000, 100_000, 1_000_000)

    def one_round(rt, keys):
        tasks = (workloads.Alternative(rng.sample(keys, 10), n) for n in range(8))
        rt.best_of([ab.task(alternative, task) for task in tasks]).result()

    def scan(rt, keys):
        prefix = rng.choice(keys)[:-2]
        assert rt.run(lambda b: len(b.scan(prefix))) == 100

    def batch(rt, keys):
        rt.map(transact, [workloads.Transfer(*rng.sample(keys, 2), 0) for _ in range(5000)])

    measures = {  # Each with how many samples it gets, and how many branches are in one.
        "a lone branch": (lambda rt, keys: rt.run(increment, rng.choice(keys)), 300, 1),
        "a branch in a batch": (batch, 5, 5000),
        "a snapshot and a read": (lambda rt, keys: rt.snapshot()[rng.choice(keys)], 1000, 1),
        "a branch that scans 100 keys": (scan, 300, 1),
        "a `best_of` round": (one_round, 100, 1),
    }
    with ExitStack() as stack:
        states = {}
        for size in sizes:
            log = f"{stack.enter_context(tempfile.TemporaryDirectory())}/log.db"
            initial = {f"cell/{n:07}": n for n in range(size)}
            began = perf_counter()
            ab.open(log, address="local", initial=initial).close()
            created = perf_counter()
            rt = stack.enter_context(ab.open(log, address="local"))
            rt.run(increment, "first")
            opening = max(created - began, perf_counter() - created)
            states[size] = rt, list(initial)
        for name, (call, samples, count) in measures.items():
            pair = sizes[0 if call is one_round else 1], sizes[-1]
            # The two take turns, since the machine's speed drifts.
            rounds = [[seconds(partial(call, *states[n])) for n in pair] for _ in range(samples)]
            base, cost = (1000 * statistics.median(it) / count for it in zip(*rounds, strict=True))
            what = f"From {pair[0]:,} to {pair[1]:,} keys: {name}"
            yield what, f"{base:.3g} to {cost:.3g} ms", "under 1.5x", cost < 1.5 * base
        memory = actors_mb()
    yield "Creating or reopening a million keys", f"{opening:.1f} s", "10 s", opening < 10
    yield "Largest actor with a million keys", f"{memory:.0f} MB", "400 MB", memory < 400


def many_merges():
    def source():
        for n in range(1_000_000):
            if not n % 100_000:
                sizes.append(actors_mb())
            if not n % 1000:
                lead.append(n - done[0])
            yield f"n/{n % 10_000}"

    def progress(count, total):
        done[0] = count

    sizes, lead, done = [], [], [0]
    with opened() as (rt, _):
        rate = 1e6 / seconds(lambda: rt.map(increment, source(), progress=progress))
        sizes.append(actors_mb())
    measured = (
        f"{sizes[2]:.0f} MB after 200,000, {sizes[-1]:.0f} MB at the end; {rate:,.0f} a second"
    )
    yield "Largest actor over a million merges", measured, "flat", sizes[-1] < 1.15 * sizes[2]
    what = "How far `map` reads ahead in a generator of a million"
    yield what, f"{max(lead):,} items", "bounded", max(lead) < 10_000


def appends():
    def append(b, n):
        b.append("list", f"message number {n}")

    def cost():
        def log_bytes():
            return sum(
                entry.stat().st_size for entry in os.scandir(folder) if "wal" not in entry.name
            )

        before = log_bytes()
        took = seconds(lambda: rt.map(append, range(20_000)))
        return took * 50, (log_bytes() - before) / 20_000

    with opened() as (rt, folder):
        costs = [cost() for _ in range(10)]
    (early_us, early_bytes), (late_us, late_bytes) = costs[1], costs[-1]
    measured = f"{early_us:.0f} and {late_us:.0f} µs; {early_bytes:.0f} and {late_bytes:.0f} bytes"
    flat = late_us < 1.5 * early_us and late_bytes < 1.5 * early_bytes
    yield "`append` to 20,000 and to 200,000 items: time; log", measured, "flat", flat


def waiting_branches():
    async def wait(b, n):
        began = time.time()
        await asyncio.sleep(2)
        return began, time.time()

    with opened(concurrency=2000) as (rt, _):
        spans = [outcome.value for outcome in rt.map(wait, range(2000))]
    first_end = min(ended for _, ended in spans)
    at_once = sum(began < first_end for began, _ in spans)
    yield "Async branches waiting at once", f"{at_once:,}", "2,000", at_once == 2000


def large_array():
    with opened() as (rt, _):
        before = typical_ms(lambda: rt.run(increment, "n"))
        rt.run(lambda b: put(b, "array", np.ones(12_500_000)))
        after = typical_ms(lambda: rt.run(increment, "n"))
        read = typical_ms(lambda: rt.run(lambda b: float(b["array"][7])), 5)
    measured = f"{before:.2f} ms without, {after:.2f} ms with; {read:.0f} ms if it reads it"
    yield "A lone branch beside a 100 MB array", measured, "no cost", after < 1.25 * before


def spin(b, turns):
    for _ in range(turns):
        pass


def cores():
    work = [2_000_000] * 60
    alone = seconds(lambda: [spin(None, turns) for turns in work])
    with multiprocessing.get_context("spawn").Pool() as pool:
        pool.starmap(spin, [(None, 2_000_000)] * 8)
        best = alone / seconds(lambda: pool.starmap(spin, [(None, turns) for turns in work], 1))
    with opened() as (rt, _):
        rt.map(spin, [0] * 100)  # It must notice that the function is quick no longer.
        gain = alone / seconds(lambda: rt.map(spin, work))
    measured = f"{gain:.1f}x one core; a process pool reaches {best:.1f}x"
    yield "CPU-bound branches", measured, "every core", gain > 0.85 * best


def start_up():
    def run(script):
        timed = f"import time; t = time.perf_counter()\n{script}\nprint(time.perf_counter() - t)"
        outputs = [subprocess.check_output([sys.executable, "-c", timed]) for _ in range(3)]
        return statistics.median(float(output.split()[-1]) for output in outputs)

    merge = "import anabranch as ab; rt = ab.open(address={!r}); rt.run(lambda b: b.add('n', 1))"
    imported, inline = run("import anabranch"), run(merge.format("inline"))
    local = run(merge.format("local"))
    bare = run("import ray; ray.init('local', include_dashboard=False, logging_level='ERROR')")
    yield "`import anabranch`", f"{imported:.2f} s", "0.3 s", imported < 0.3
    yield "From import to a first merge, inline", f"{inline:.2f} s", "0.5 s", inline < 0.5
    measured = f"{local:.1f} s; a bare `ray.init` takes {bare:.1f} s"
    yield (
        "From import to a first merge, on a private Ray",
        measured,
        "1.5 s more",
        local < bare + 1.5,
    )


def calls():
    """Milliseconds for each call, inline and on Ray, with 1,000 keys and 1,000 revisions."""

    def held(rt):
        with rt.branch() as b:
            increment(b, "n")

    async def bump(b):
        return increment(b, "n")

    async def awaited(rt):
        return await rt.submit(bump)

    loop, eight = asyncio.new_event_loop(), [ab.task(increment, f"k{n}") for n in range(8)]
    ids, step = itertools.count(), ab.step(abs)
    table = {
        "`history(key)`": lambda rt: rt.history("key/7"),
        "`history()`": lambda rt: rt.history(),
        "`diff(0, 1000)`": lambda rt: rt.diff(0, 1000),
        "`next(watch(since=999))`": lambda rt: next(rt.watch(since=999)),
        "`snapshot()[key]`": lambda rt: rt.snapshot()["key/7"],
        "`snapshot(at=500)[key]`": lambda rt: rt.snapshot(at=500)["key/7"],
        "`dict(snapshot())`": lambda rt: dict(rt.snapshot()),
        "`run`": lambda rt: rt.run(increment, "n"),
        "`await submit`, async": lambda rt: loop.run_until_complete(awaited(rt)),
        "`run` with an `id` and a step": lambda rt: rt.run(
            ab.task(lambda b: put(b, "n", step(-1))).options(id=str(next(ids)))
        ),
        "`run` with a child": lambda rt: rt.run(lambda b: b.submit(increment, "n").result()),
        "`run` with an effect": lambda rt: rt.run(lambda b: b.after_commit(abs, 1)),
        "`with branch()`": held,
        "`best_of` of 8": lambda rt: rt.best_of(eight).result(),
        "`best_of` of 8 with a critic": lambda rt: rt.best_of(
            eight, critic=lambda c: c[0]
        ).result(),
        "`race` of 8": lambda rt: rt.race(eight).result(),
        "`gather` of 8": lambda rt: rt.gather(eight).result(),
        "`run`, then `revert`": lambda rt: rt.revert(rt.submit(increment, "n").outcome().revision),
        "`run`, then `explain`": lambda rt: rt.explain(rt.submit(increment, "n").outcome().id),
        "`stats`": lambda rt: rt.stats(),
        "`effects`": lambda rt: rt.effects(),
        "`compact()`": lambda rt: rt.compact(),
    }
    columns = []
    for address in "inline", "local":
        with opened(address=address) as (rt, _):
            rt.map(increment, [f"key/{n}" for n in range(1000)])
            columns.append([typical_ms(lambda c=call: c(rt), 40) for call in table.values()])
    return [(name, f"{a:.2f}", f"{b:.2f}") for name, a, b in zip(table, *columns, strict=True)]


MEASURES = [
    lone_branch, slow_reader, siblings, drafts, many_keys, many_merges, appends, waiting_branches,
    large_array, cores, start_up,
]  # fmt: skip

if __name__ == "__main__":
    for name in sys.argv[1:]:
        for row in globals()[name]():
            print(*row, sep=" | ")
