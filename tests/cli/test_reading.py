import shlex

import pytest

import anabranch as ab
from tests.cli.histories import overtake, run, run_json, setting
from tests.support import put


def numbers(*arguments):
    return [revision["number"] for revision in run_json("log", *arguments)]


def test_log_pages_newest_first(shop):
    assert numbers(shop) == numbers(shop, "-n", 1, "--all") == [3, 2, 1]
    first = run("log", shop, "-n", 2)
    assert [line[0] for line in first.stdout.splitlines()] == ["R", "3", "2", " "]
    assert "--before 2 " in first.stderr
    assert numbers(shop, "--before", 2) == [1]
    assert not run("log", shop, "--before", 2).stderr
    assert numbers(shop, "--before", 0) == []


def test_log_filters_by_key_and_prefix(shop):
    assert numbers(shop, "--key", "order") == [2]
    assert numbers(shop, "--key", "stock/") == []
    assert numbers(shop, "--prefix", "stock/") == [2, 1]
    assert "stock/a: 35 -> 5" in run("log", shop, "--key", "stock/a").stdout


def test_json_tells_absent_from_none(shop):
    newest = run_json("log", shop)[0]
    assert (newest["branch"], newest["tag"]) == ("tidy", "nightly")
    assert newest["changes"] == {"note": {"before": None}}
    assert run_json("diff", shop, 3, 2) == {"note": {"after": None}}


def test_show_and_diff_agree_with_the_runtime_while_it_holds_the_log(shop):
    with ab.open(shop, address="inline") as rt:
        rt.run(put, "long", list(range(5000)))
        rt.run(put, "stock/a", 40)
        for at in range(6):
            assert run_json("show", shop, "--at", at) == dict(rt.snapshot(at))
            changes = run_json("diff", shop, at, 4).items()
            pairs = {k: (v.get("before", ab.ABSENT), v.get("after", ab.ABSENT)) for k, v in changes}
            assert pairs == rt.diff(at, 4)
        assert run_json("show", shop) == dict(rt.snapshot())
        assert run_json("verify", shop) == {"ok": True, "problems": []}
    assert "<list of 5,000 items" in run("show", shop).stdout
    assert "4999" in run("show", shop, "long").stdout


def test_show_one_key_or_a_prefix(shop):
    assert run("show", shop, "stock/a").stdout == "5\n"
    assert run_json("show", shop, "stock/a", "--at", 1) == {"stock/a": 35}
    assert run_json("show", shop, "note", "--at", 2) == {"note": None}
    assert run_json("show", shop, "--prefix", "stock/", "--at", 0) == {"stock/a": 40}
    assert list(run_json("diff", shop, 0, 3, "--prefix", "stock/")) == ["stock/a"]
    assert "no key 'note' at revision 3" in run("show", shop, "note", code=1).stderr


def test_a_table_keeps_the_difference_between_long_values(log):
    initial = {"doc": {"text": "x" * 200, "done": 1}, "items": ["y" * 200]}
    with ab.open(log, address="inline", initial=initial) as rt:
        rt.run(lambda b: (b.patch("doc", {"done": True}), b.append("items", "new")))
    doc, items = run("diff", log, 0, 1).stdout.splitlines()[1:]
    assert '"done": 1}' in doc and '"done": true}' in doc
    assert items.endswith('[1 item, "new"]')


def test_explain_leads_from_the_stale_attempt_to_its_rival(shop):
    text = run("explain", shop, "slow").stdout
    assert "stock/a was 40 and is now 35" in text
    assert "changed by rival in revision 1" in text
    assert "spent 0.25 usd; saved 0.25 usd" in text
    _, *command = shlex.split(text.rpartition("Its rival: ")[2])
    assert run(*command).stdout.splitlines()[-1].split() == ["stock/a", "40", "35"]

    stale, replay = run_json("explain", shop, "slow")["attempts"]
    cause = {"kind": "value", "key": "stock/a", "seen": 40, "now": 35}
    assert stale["causes"] == [cause | {"revision": 1, "branch": "rival"}]
    assert (stale["status"], stale["cost"]) == ("stale", {"usd": 0.25})
    assert [step["reused"] for step in replay["steps"]] == [True]


@pytest.mark.parametrize(
    ("slow", "contract", "sentence"),
    [
        (lambda b: "k/new" in b, None, "k/new was created"),
        (lambda b: len(b.scan("k/")), None, "k/new joined the keys it scanned"),
        (lambda b: b.at_least("k/new", 1), None, "across a bound that it tested"),
        (lambda b: put(b, "k/new", 0), None, "to overwrite, went from (absent) to 5"),
        (lambda b: None, ab.Contract(revision=True), "its contract allows no change"),
    ],
)
def test_explain_words_each_kind_of_cause(log, signals, slow, contract, sentence):
    with ab.open(log, address="inline") as rt:
        overtake(rt, signals, slow, setting("k/new", 5), contract=contract)
    assert sentence in run("explain", log, "slow").stdout


def test_explain_shows_every_run_of_an_id_and_its_error(log):
    with ab.open(log, address="inline") as rt:
        for _ in range(2):
            rt.submit(ab.task(lambda b: 1 / 0).options(id="sum")).outcome()
    text = run("explain", log, "sum").stdout
    assert "failed, after 2 attempts" in text and "Traceback" in text
    assert run_json("explain", log, "sum")["error"] == "ZeroDivisionError: division by zero"


def test_history_below_the_floor_is_gone_though_a_snapshot_keeps_its_rows(shop, tmp_path):
    with ab.open(shop, address="inline") as rt:
        held = rt.snapshot(0)
        rt.compact(keep=1)
        assert numbers(shop) == [3]
        assert run_json("show", shop, "--at", 2)["stock/a"] == 5
        for arguments in ("show", shop, "--at", 1), ("diff", shop, 1, 3):
            assert "compaction has dropped it" in run(*arguments, code=1).stderr
        assert "compacted away" in run("explain", shop, "rival", code=1).stderr
        assert run_json("report", shop, "-o", tmp_path / "r.html")["branches"] == 1
        assert held["stock/a"] == 40


def test_an_empty_log_reads_as_empty(log):
    ab.open(log, address="inline").close()
    assert [run_json(name, log) for name in ("log", "show", "effects")] == [[], {}, []]
    assert "no avoidable loss" in run("stats", log).stdout
