import time

import pytest

import anabranch as ab
from tests.cli.histories import overtake, quote, run, run_json, setting
from tests.support import put

INITIAL = {"n": 10, "items": [1], "long": list(range(5000)), "doc": {"a": 1, "b": 1}, "k/1": 1}


def counts(b):
    b["n"] += 1


def takes(b):
    b["n"] -= 1


def compares(b):
    b["ok"] = b["n"] > 0


def copies(b):
    b["copy"] = b["n"]


def pays_and_counts(b):
    quote(b["n"])
    b["n"] += 1


def thinks(b):
    time.sleep(0.06)
    copies(b)


def thinks_in_a_step(b):
    ab.step(lambda: time.sleep(0.06))()
    copies(b)


def sets_a_field(b):
    b["doc"]["a"] += 1


def test_stats_sets_real_divergence_against_phantoms(log, signals):
    with ab.open(log, address="inline", initial=INITIAL) as rt:
        overtake(rt, signals, setting("x", 1), setting("y", 1), ids="ab")
        overtake(rt, signals, setting("x", 2), setting("x", 3), ids="cd")
        overtake(rt, signals, compares, setting("n", 20), ids="ef")
        overtake(rt, signals, pays_and_counts, setting("n", 30), ids="gh")
        expected = rt.stats()
    stats = run_json("stats", log)
    assert (stats["real_divergence"], stats["phantoms_absorbed"]) == (1, 1)
    assert (stats["replays"], stats["identical_replays"]) == (2, 1)
    assert stats["outcomes"] == expected.outcomes
    assert list(stats["hot_keys"].items()) == [("n", 2), ("x", 1)]
    lines = [line.split() for line in run("stats", log).stdout.splitlines()]
    assert ["usd", "0.5", "0.25", "0"] in lines
    assert [it["kind"] for it in stats["advice"] if it["kind"] != "step"] == [
        "inputs",
        "at_least",
        "conflict",
    ]
    assert "quote ran again once for 0.25 usd, since product" in stats["advice"][0]["evidence"]


@pytest.mark.parametrize(
    ("slow", "rival", "options", "kinds"),
    [
        (counts, setting("n", 20), {}, ["add"]),
        (takes, setting("n", 20), {}, ["take"]),
        (compares, setting("n", 20), {}, ["at_least"]),
        (copies, setting("n", 20), {}, []),
        (pays_and_counts, setting("n", 20), {}, ["inputs"]),
        (thinks, setting("n", 20), {}, ["step"]),
        (thinks_in_a_step, setting("n", 20), {}, []),
        (lambda b: b["items"].append(3), setting("items", [1, 2]), {}, ["append"]),
        (lambda b: b["long"].append(3), lambda b: b.append("long", 2), {}, ["append"]),
        (lambda b: b["items"].insert(0, 3), setting("items", [1, 2]), {}, []),
        (sets_a_field, setting("doc", {"a": 1, "b": 2}), {}, ["patch"]),
        (sets_a_field, setting("doc", {"a": 5, "b": 1}), {}, []),
        (lambda b: put(b, "x", b["doc"]["a"]), setting("doc", {"a": 1, "b": 2}), {}, ["same"]),
        (lambda b: put(b, "x", b.scan("k/")["k/1"]), setting("k/2", 2), {}, ["scan"]),
        (copies, setting("other", 1), {"contract": ab.Contract(revision=True)}, ["contract"]),
        (copies, setting("n", 20), {"on_stale": "report"}, ["stale"]),
        (copies, setting("other", 1), {"verify": lambda b, value: False}, ["rejected"]),
        (lambda b: 1 / (b["n"] - 20), setting("n", 20), {}, ["failed"]),
        (lambda b: b.add("n", 1), setting("n", 20), {}, []),
    ],
)
def test_advice_follows_from_the_evidence(log, signals, slow, rival, options, kinds):
    with ab.open(log, address="inline", initial=INITIAL) as rt:
        overtake(rt, signals, slow, rival, **options)
    advice = run_json("stats", log)["advice"]
    if slow not in (thinks, thinks_in_a_step):  # On a busy machine, any replay can be slow.
        advice = [it for it in advice if it["kind"] != "step"]
    assert [(it["kind"], it["example"]) for it in advice] == [(kind, "slow") for kind in kinds]


def test_keys_of_one_family_share_their_advice(log, signals):
    with ab.open(log, address="inline") as rt:
        for key in "hits/a", "hits/b":
            slow = lambda b, key=key: put(b, key, b.get(key, 0) + 1)  # noqa: E731
            overtake(rt, signals, slow, setting(key, 5), ids=(f"{key} 1", f"{key} 2"))
    text = run("stats", log).stdout
    assert "at hits/*, and was replayed for it 2 times" in text
    assert f"anabranch explain {log} 'hits/b 1'" in text
