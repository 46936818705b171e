"""The job that is killed: rounds of transfers, hot counters, steps and effects, until told to stop.

Each branch adds 1 to a key of its own, so a lost merge leaves nothing there and a doubled one 2.
Half of them have an id. Every acknowledgement is noted outside the log.
"""

import itertools
import random
import time

import anabranch as ab

ACCOUNTS, OPENING_BALANCE = 20, 100
ROUND_SIZE = 120


def transfer(b, token, signals, life):
    source, target, amount = terms(token)
    if b[source] >= amount:
        b[source] -= amount
        b[target] += amount
        b[f"moved/{token}"] = amount


def terms(token):
    dice = random.Random(token)
    return *(f"account/{n}" for n in dice.sample(range(ACCOUNTS), 2)), dice.randint(1, 60)


def count(b, token, signals, life):
    b["counter"] += 1
    b[f"ticket/{token}"] = b["counter"]


@ab.step(key=lambda token, signals, life: token)
def pay(token, signals, life):
    signals.note("paid", f"{token} {life}")
    time.sleep(0.01)


def buy(b, token, signals, life):
    pay(token, signals, life)
    signals.note("returned", f"{token} {life}")
    b.add("purchases", 1)
    b.after_commit(signals.note, "delivered", token)


KINDS = {kind.__name__: kind for kind in (transfer, count, buy)}


def act(b, token, signals):
    KINDS[token.partition("-")[0]](b, token, signals, signals.count("lives"))
    b.add(f"done/{token}", 1)
    return time.time()


def tokens(round, life):
    """Those that end in `id` are the same in each life of the driver, and are given as ids."""
    kinds = itertools.cycle(KINDS)
    return [f"{next(kinds)}-{round}-{n}-{life if n % 2 else 'id'}" for n in range(ROUND_SIZE)]


def has_id(token):
    return token.endswith("id")


def run(log, signals, keys):
    signals.note("lives")
    life = signals.count("lives")
    initial = {f"account/{n}": OPENING_BALANCE for n in range(ACCOUNTS)} | {"counter": 0}
    initial |= {f"ballast/{n}": {"number": n, "text": "x" * 40} for n in range(keys)}
    rules = [ab.Rule("account/", at_least=0)]
    with ab.open(log, address="local", workers=2, initial=initial, rules=rules) as rt:
        # From the last finished round, so that merged ids are submitted again too.
        first = max(map(int, signals.lines("rounds")), default=0)
        for round in itertools.count(first):
            handles = {}
            for token in tokens(round, life):
                task = ab.task(act, token, signals)
                handles[rt.submit(task.options(id=token) if has_id(token) else task)] = token
            for handle in ab.as_completed(handles):
                ran_at, revision = handle.result(), handle.outcome().revision
                signals.note("acknowledged", f"{handles[handle]} {revision} {ran_at}")
            signals.note("rounds", round)
            if round > first and signals.count("stop"):
                break
