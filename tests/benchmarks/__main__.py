"""Runs Anabranch beside its peers, checks every final state, and rewrites the tables and the plot
of docs/performance.md. It exits with 1 if a state is wrong or a target is missed."""

import argparse
import itertools
import json
import os
import random
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from tests.benchmarks import scale
from tests.benchmarks.plot import plot
from tests.benchmarks.workloads import make
from tests.services.postgres import program_folder

PAGE = Path("docs/performance.md")
WORKLOADS = ["tiny", "orders", "edits", "bestof"]
SLOW = "--scale 0.25"  # Natural code on a peer would take minutes over all of `orders`.

# For each row, the arguments of `run.py` by workload. A row with a star is a median of `--repeats`.
TABLE = {
    "*Anabranch": ("anabranch", dict.fromkeys(WORKLOADS, "")),
    "*Redis, WATCH, fsync always": (
        "redis", {"tiny": "--clients 128 --procs 2", "orders": SLOW, "edits": "", "bestof": ""},
    ),
    "*PostgreSQL, FOR UPDATE": (
        "postgres-lock", {"tiny": "--clients 8", "orders": SLOW, "edits": ""},
    ),
    "PostgreSQL, SERIALIZABLE": (
        "postgres", {"tiny": "--clients 8", "orders": SLOW, "edits": "", "bestof": ""},
    ),
    "ZODB": (
        "zodb", {"tiny": "--clients 1 --scale 0.3", "orders": SLOW, "edits": "", "bestof": ""},
    ),
    "Plain Ray, not durable": (
        "ray", {"tiny": "--clients 256 --scale 0.3", "orders": SLOW, "edits": "", "bestof": ""},
    ),
    "LangGraph, not serializable": (
        "langgraph-delta", {"tiny": "--variant expert --clients 256 --scale 0.3", "bestof": ""},
    ),
    "Redis, rewritten by an expert": ("redis --variant expert", {"orders": "", "edits": ""}),
    "PostgreSQL, rewritten by an expert": ("postgres-lock --variant expert", {"orders": ""}),
    "Plain Ray, rewritten by an expert": ("ray --variant expert", {"orders": ""}),
}  # fmt: skip
THREE = dict.fromkeys(WORKLOADS[:3], "")
VARIANTS = {
    "*async functions, `amap`": ("anabranch --variant async", THREE),
    "*plain functions, a loop of `submit`": ("anabranch --variant submit", THREE),
    "*async functions, a loop of `submit`": ("anabranch --variant async-submit", THREE),
    "*keys spelled as hashes": ("anabranch --twist scrambled", {"edits": ""}),
    "*the hot keys move halfway": ("anabranch --twist moving", {"orders": "", "edits": ""}),
    "*no steps at all": ("anabranch --variant no-steps", {"orders": SLOW, "edits": ""}),
    "`ordered=True`": ("anabranch --variant ordered", THREE),
    "the log on PostgreSQL": ("anabranch --variant postgres", {"tiny": "", "orders": ""}),
    "tracing on": ("anabranch --variant traced", {"tiny": "", "orders": ""}),
    "inline": ("anabranch --variant inline", dict.fromkeys(WORKLOADS, "")),
}


def run(workload, arguments, seed):
    command = ["-m", "tests.benchmarks.run", workload, *arguments.split(), "--seed", str(seed)]
    result = json.loads(subprocess.check_output([sys.executable, *command]).splitlines()[-1])
    print(workload, arguments, seed, cell(result), flush=True)
    if not result["correct"]:
        sys.exit(f"wrong final state: {result['problems']}")
    return result


def median(results):
    """By the rate against the limit, where there is one, since seeds differ."""
    return sorted(results, key=share)[len(results) // 2]


def share(result):
    return result["merges_per_s"] / (result["limit_per_s"] or 1)


def cell(result):
    if result is None:
        return ""
    if "ms_per_round" in result:
        return f"{result['ms_per_round']:.1f} ms"
    rate = f"{result['merges_per_s']:,.0f}"
    if not result["limit_per_s"]:
        return rate
    return f"{rate} ({share(result):.0%}, {result['paid_calls_per_merge']:.2f})"


def measure(tables, seeds):
    """The rows take turns at each workload, since a shared host's speed drifts by the minute."""
    runs = defaultdict(list)
    for workload, seed, table in itertools.product(WORKLOADS, seeds, tables):
        for name, (peer, more) in table.items():
            if workload in more and ("*" in name or seed == seeds[0]):
                runs[name, workload].append(run(workload, f"{peer} {more[workload]}", seed))
    return [
        {
            name.lstrip("*"): {workload: median(runs[name, workload]) for workload in workloads}
            for name, (_, workloads) in table.items()
        }
        for table in tables
    ]


def targets(peers, variants, counter):
    def rate(results, workload):
        return results[workload]["merges_per_s"]

    def ratio(what, measured, least):
        return what, f"{measured:.2f}x", f"{least:g}x", measured >= least

    def near_limit(what, result, least, most_paid=None):
        met = share(result) >= least and result["paid_calls_per_merge"] <= (most_paid or 99)
        wanted = f"{least:.0%}" + (f", {most_paid} calls" if most_paid else "")
        return what, f"{share(result):.0%}, {result['paid_calls_per_merge']:.2f} calls", wanted, met

    ours, locks = peers["Anabranch"], peers["PostgreSQL, FOR UPDATE"]
    redis = rate(peers["Redis, WATCH, fsync always"], "tiny")
    moving = variants["the hot keys move halfway"]
    spellings = [ours, *list(variants.values())[:4], {"orders": moving["orders"]}]
    slowest = min(rate(results, "tiny") for results in spellings if "tiny" in results)
    postgres = max(rate(locks, "tiny"), rate(peers["PostgreSQL, SERIALIZABLE"], "tiny"))
    yield ratio("`tiny` against PostgreSQL", rate(ours, "tiny") / postgres, 2)
    yield ratio("`tiny` against Redis", rate(ours, "tiny") / redis, 1.2)
    yield ratio("The same, in the slowest way of writing it", slowest / redis, 1.2)
    yield ratio("5,000 increments of one key against `tiny`", counter / rate(ours, "tiny"), 0.25)
    for workload, least, most_paid in ("orders", 0.9, 1.02), ("edits", 0.85, 1.1):
        worst = min((results[workload] for results in spellings if workload in results), key=share)
        what = f"`{workload}` against its limit, in the slowest way of writing it"
        yield near_limit(what, worst, least, most_paid)
    ideal = make("edits", moving["edits"]["seed"], twist="moving").ideal_queue()
    what = "`edits` whose hot keys move, against an ideal queue"
    yield near_limit(what, moving["edits"] | {"limit_per_s": ideal}, 0.85, 1.1)
    yield near_limit("`orders` in order", variants["`ordered=True`"]["orders"], 0.75)
    yield near_limit("`orders` on PostgreSQL", variants["the log on PostgreSQL"]["orders"], 0.85)
    for workload in "orders", "edits":
        bare = share(variants["no steps at all"][workload]) / share(locks[workload])
        yield ratio(f"`{workload}` with no steps against row locks", bare, 0.9)
    traced = share(variants["tracing on"]["orders"]) / share(ours["orders"])
    yield ratio("`orders` with tracing against without", traced, 0.9)
    rivals = (peers[name] for name in ("Plain Ray, not durable", "LangGraph, not serializable"))
    fastest = max(rate(results, "bestof") for results in rivals)
    yield ratio("`bestof` against plain Ray or LangGraph", rate(ours, "bestof") / fastest, 1.2)


def publish(name, header, rows):
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    block = "\n".join([f"<!-- {name} -->", *lines, "<!-- end -->"])
    print(block, flush=True)
    pattern = f"<!-- {name} -->.*?<!-- end -->"
    PAGE.write_text(re.sub(pattern, lambda _: block, PAGE.read_text(), count=1, flags=re.DOTALL))


def publish_rates(name, first, results):
    rows = [[row, *(cell(by.get(each)) for each in WORKLOADS)] for row, by in results.items()]
    publish(name, [first, *(f"`{workload}`" for workload in WORKLOADS)], rows)


def publish_targets(name, checks):
    rows = [[*texts, "yes" if met else "**no**"] for *texts, met in checks]
    publish(name, ["", "measured", "target", "met"], rows)
    return all(met for *_, met in checks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["peers", "scale"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    os.environ["PATH"] += os.pathsep + str(program_folder())
    met = True
    if options.only != "scale":
        seeds = random.sample(range(1000, 10**6), options.repeats)
        peers, variants = measure([TABLE, VARIANTS], seeds)
        counter = run("counter", "anabranch", seeds[0])["merges_per_s"]
        publish_rates("peers", "", peers)
        publish_rates("variants", "Anabranch with", variants)
        met &= publish_targets("targets", list(targets(peers, variants, counter)))
        plot(peers, PAGE.parent / "images" / "performance.png")
    if options.only != "peers":
        met &= publish_targets("scale", [row for each in scale.MEASURES for row in each()])
        publish("calls", ["", "inline", "Ray"], scale.calls())
    sys.exit(not met)


main()
