"""Holds a log against what its job was told, and what its steps and effects did."""

import anabranch as ab
from anabranch.log import read_log
from tests.chaos import load


def audit(log, signals):
    """The broken promises, if any."""
    with read_log(log) as reader:
        problems = reader.verify()
    with ab.open(log, address="inline") as rt:
        state = rt.snapshot()
        done = _family(state, "done/")
        merged_at = {
            key.removeprefix("done/"): revision.number
            for revision in rt.history()
            for key in revision.changes
            if key.startswith("done/")
        }
        problems += _merges(done, merged_at, signals)
        problems += _totals(state, done)
        problems += _calls(done, signals)
    return problems


def _family(state, prefix):
    return {key.removeprefix(prefix): value for key, value in state.scan(prefix).items()}


def _merges(done, merged_at, signals):
    yield from (f"{token} merged {times} times" for token, times in done.items() if times != 1)
    for token, revision, _ in map(str.split, signals.lines("acknowledged")):
        if token not in done:
            yield f"{token} was acknowledged, and is lost"
        elif merged_at[token] != int(revision):
            yield f"{token} was acknowledged as revision {revision}, and is {merged_at[token]}"


def _totals(state, done):
    balances = {f"account/{n}": load.OPENING_BALANCE for n in range(load.ACCOUNTS)}
    for token in _family(state, "moved/"):
        source, target, amount = load.terms(token)
        balances[source] -= amount
        balances[target] += amount
    if balances != state.scan("account/") or min(balances.values()) < 0:
        yield "the balances are not those of the merged transfers"
    counted = sum(token.startswith("count") for token in done)
    tickets = sorted(_family(state, "ticket/").values())
    if state["counter"] != counted or tickets != list(range(1, counted + 1)):
        yield f"the counter is not that of {counted} increments in turn"
    if state["purchases"] != sum(token.startswith("buy") for token in done):
        yield "the purchases do not add up"


def _calls(done, signals):
    bought = {token for token in done if token.startswith("buy")}
    delivered = set(signals.lines("delivered"))
    yield from (f"the effect of {token} never ran" for token in bought - delivered)
    yield from (f"the effect of {token} ran without its merge" for token in delivered - bought)
    first_returned = dict(map(str.split, reversed(signals.lines("returned"))))
    for token, life in map(str.split, signals.lines("paid")):
        if load.has_id(token) and int(life) > int(first_returned[token]):
            yield f"the finished step of {token} was paid for again by a rerun"
