"""Random concurrent programs must equal a serial replay, in revision order, on a plain dict."""

import asyncio
import copy
import random
import time
from collections import Counter

import pytest

import anabranch as ab

NUMBERS = ["n/0", "n/1", "n/2", "n/3"]
SIMPLE = ["get", "exists", "scan", "len", "bound", "set", "blind", "rewrite", "delete", "add"]
SIMPLE += ["append", "in place", "patch", "pause", "hold", "effect"]


def generate(rng, name, depth=0):
    program = []
    for n in range(rng.randint(1, 5)):
        if depth < 2 and rng.random() < 0.12:
            members = [
                generate(rng, f"{name}.{n}.{i}", depth + 1) for i in range(rng.randint(1, 3))
            ]
            program.append((rng.choice(["child", "gather", "best_of"]), members, None))
        else:
            kind = "fail if even" if rng.random() < 0.04 else rng.choice(SIMPLE)
            program.append((kind, rng.choice(NUMBERS), f"{name}.{n}"))
    return program


def interpret(b, program, signals):
    """Runs on a branch and on the model alike. All that it sees feeds its writes and its value."""
    seen = 0
    for kind, key, label in program:
        match kind:
            case "get":
                seen += b.get(key, -1)
            case "exists":
                seen += key in b
            case "scan":
                seen += sum(b.scan("n/").values()) + len(b.scan("n/"))
            case "len":
                seen += len(b)
            case "bound":
                seen += b.at_least(key, 3)
            case "set":
                b[key] = (b.get(key, 0) + seen) % 7
            case "blind":
                b[key] = seen % 7
            case "rewrite" if key in b:
                b[key] = b[key]
            case "delete" if key in b:
                del b[key]
            case "add":
                b.add(key, 1)
            case "append":
                b.append("list", seen)
            case "in place":
                b.setdefault("list", []).append(len(b["list"]))
            case "patch":
                b.patch("dict", {key: seen})
            case "pause" if isinstance(b, ab.Branch):
                time.sleep(0.001)  # Stirs the interleaving. Nothing depends on it.
            case "hold":
                (hold if isinstance(b, ab.Branch) else b.hold)(signals, f"{label} {seen}")
            case "effect":
                b.after_commit(signals.note, "effects", f"{label} {seen}")
            case "fail if even" if b.get(key, 0) % 2 == 0:
                raise ValueError
            case "child":
                for member in key:
                    outcome = b.submit(interpret, member, signals).outcome()
                    seen += outcome.value if outcome.merged else 100
            case "gather" | "best_of":
                early = start(b, kind, key, signals) if isinstance(b, ab.Branch) else None
                b.append("list", seen)  # The group must end as if it had started after this.
                outcome = (early or start(b, kind, key, signals)).outcome()
                seen += total(outcome.value) if outcome.merged else 100
    return seen


async def ainterpret(b, program, signals):
    return await asyncio.to_thread(interpret, b, program, signals)


def total(value):
    return sum(value) if isinstance(value, list) else value


def start(parent, kind, programs, signals):
    return getattr(parent, kind)([ab.task(interpret, program, signals) for program in programs])


@ab.step(undo=lambda key, signals, label: signals.note("undone", f"{label}|{key}"))
def hold(signals, label):
    signals.note("held", f"{label}|{ab.idempotency_key()}")
    return ab.idempotency_key()


class Ended:
    def __init__(self, merged, value=None):
        self.merged, self.value = merged, value

    def outcome(self):
        return self


class Model(dict):
    """What a branch would be if only one ran at a time."""

    def __init__(self):
        self.effects, self.holds = [], []

    def scan(self, prefix):
        return {key: value for key, value in self.items() if key.startswith(prefix)}

    def at_least(self, key, n):
        return self.get(key, 0) >= n

    def add(self, key, n):
        self[key] = self.get(key, 0) + n

    def append(self, key, item):
        self.setdefault(key, []).append(item)

    def patch(self, key, fields):
        self.setdefault(key, {}).update(fields)

    def hold(self, signals, label):
        self.holds.append(label)

    def after_commit(self, fn, name, text):
        self.effects.append(text)

    def trial(self, fn):
        branch = copy.deepcopy(self)
        try:
            return branch, Ended(True, fn(branch))
        except ValueError:
            return self, Ended(False)

    def adopt(self, branch, ended):
        if branch is not self:
            self.clear()
            self.update(branch)
            vars(self).update(vars(branch))
        return ended

    def submit(self, fn, *args):
        return self.adopt(*self.trial(lambda b: fn(b, *args)))

    def gather(self, tasks):
        return self.submit(lambda b: [task.fn(b, *task.args) for task in tasks])

    def best_of(self, tasks):
        trials = [self.trial(lambda b, task=task: task.fn(b, *task.args)) for task in tasks]
        viable = [trial for trial in trials if trial[1].merged]
        return self.adopt(*max(viable, key=lambda it: it[1].value)) if viable else Ended(False)


def run_and_replay(rt, seed, signals):
    rng, jobs = random.Random(seed), []
    for n in range(60):
        kind = rng.choice(["plain"] * 5 + ["async", "after", "gather", "best_of", "race"])
        programs = [generate(rng, f"{seed}-{n}-{i}") for i in range(3)]
        if kind in ("gather", "best_of"):
            jobs.append((start(rt, kind, programs, signals), kind, programs, None))
        elif kind == "race":
            racers = [
                lambda b, i=i, p=p: (i, interpret(b, p, signals)) for i, p in enumerate(programs)
            ]
            jobs.append((rt.race(racers), kind, programs, None))
        else:
            before = rng.choice(jobs)[0] if kind == "after" and jobs else None
            task = ab.task(ainterpret if kind == "async" else interpret, programs[0], signals)
            verify = (lambda b, value: True) if n % 2 else None
            jobs.append(
                (rt.submit(task.options(after=before, verify=verify)), kind, programs, before)
            )
    lane = [generate(rng, f"{seed}-lane-{n}") for n in range(20)]
    in_order = rt.map(lambda b, program: interpret(b, program, signals), lane, ordered=True)
    ended = [(h.outcome(), kind, programs, before) for h, kind, programs, before in jobs]
    ended += [(outcome, "plain", [p], None) for outcome, p in zip(in_order, lane, strict=True)]

    writers = {revision.branch for revision in rt.history()}
    assert [o.revision for o in in_order if o.id in writers] == sorted(
        o.revision for o in in_order if o.id in writers
    )
    model = Model()
    merged = [job for job in ended if job[0].merged]
    for outcome, kind, programs, before in sorted(
        merged, key=lambda job: (job[0].revision, job[0].id not in writers)
    ):
        if kind == "race":
            index, _ = outcome.value
            expected = index, model.submit(interpret, programs[index], signals).value
        elif kind in ("gather", "best_of"):
            expected = start(model, kind, programs, signals).value
        else:
            expected = model.submit(interpret, programs[0], signals).value
        assert outcome.value == expected, f"seed {seed}"
        assert before is None or before.outcome().revision <= outcome.revision, f"seed {seed}"
    assert dict(rt.snapshot()) == model, f"seed {seed}"
    unmerged = [job[0] for job in ended if not job[0].merged]
    assert all(o.status != "failed" or type(o.error) is ValueError for o in unmerged), unmerged
    assert len(merged) > 20
    assert max(job[0].attempts for job in ended) < 100, f"seed {seed}: a branch spun"
    return model


def check(open_runtime, seed, signals):
    with open_runtime() as rt:
        model = run_and_replay(rt, seed, signals)
    assert Counter(signals.lines("effects")) == Counter(model.effects), f"seed {seed}"
    held, undone = Counter(signals.lines("held")), Counter(signals.lines("undone"))
    assert set(undone) <= set(held) and max(undone.values(), default=1) == 1, f"seed {seed}"
    kept = [line.partition("|")[0] for line in held.keys() - undone.keys()]
    assert Counter(kept) == Counter(model.holds), f"seed {seed}"


@pytest.mark.parametrize("seed", range(6))
def test_concurrent_branches_equal_a_serial_replay(open_runtime, signals, seed):
    check(open_runtime, seed, signals)


@pytest.mark.parametrize("seed", range(6, 16))
def test_the_same_with_three_workers(signals, seed):
    check(lambda: ab.open(address="inline", workers=3), seed, signals)


def test_the_check_fails_with_validation_switched_off(monkeypatch, signals):
    monkeypatch.setattr("anabranch.state.rebase.moved", lambda *_: [])
    with pytest.raises(AssertionError, match="seed 0"):
        check(lambda: ab.open(address="inline"), 0, signals)
