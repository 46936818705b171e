"""Real histories in a fixed order, and the command run on them."""

import json

from click.testing import CliRunner

import anabranch as ab
from anabranch.cli import main
from tests.support import put


def run(*arguments, code=0, color=False):
    result = CliRunner().invoke(
        main, list(map(str, arguments)), catch_exceptions=False, color=color
    )
    assert result.exit_code == code, result.output
    return result


def run_json(*arguments, code=0):
    return json.loads(run(*arguments, "--json", code=code).stdout)


def overtake(rt, signals, slow, rival, ids=("slow", "rival"), **options):
    """`slow` runs, `rival` merges, and only then does `slow` return."""

    def held(b):
        value = slow(b)
        if b.attempt == 1:
            signals.pause(gate)
        return value

    signals.note("races")
    gate = f"race{signals.count('races')}"
    options = {"id": ids[0], "name": slow.__name__} | options
    handle = rt.submit(ab.task(held).options(**options))
    signals.reached(gate)
    try:
        rt.submit(ab.task(rival).options(id=ids[1])).result()
    finally:
        signals.resume(gate)
    return handle.outcome()


def setting(key, value):
    def set_key(b):
        put(b, key, value)

    return set_key


@ab.step
def quote(product):
    ab.charge(usd=0.25)
    return f"a quote for {product}"


def reserve(b):
    b["order"] = quote("kettle")
    b["stock/a"] -= 30


def write_shop(log, signals):
    """Revision 1 is `rival`, 2 is `slow` after a replay, and 3 deletes `note`."""
    initial = {"stock/a": 40, "note": None}
    with ab.open(log, address="inline", initial=initial) as rt:
        overtake(rt, signals, reserve, setting("stock/a", 35))
        rt.submit(ab.task(lambda b: b.pop("note")).options(id="tidy", tag="nightly")).result()
    return log
