import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import anabranch as ab
from anabranch.log import open_log
from anabranch.model.records import Batch
from tests.cli.histories import run, run_json
from tests.support import put


def test_revert_rolls_back_once(shop):
    for _ in range(2):
        assert run_json("revert", shop, 2)["revision"] == 4
    assert run_json("show", shop) == {"stock/a": 35}


def test_revert_names_the_later_change_and_exits_1(shop):
    assert "changed by slow in revision 2" in run("revert", shop, 1, code=1).stdout
    refusal = run_json("revert", shop, 1, code=1)
    assert (refusal["status"], refusal["causes"][0]["key"]) == ("conflict", "stock/a")
    assert run_json("show", shop, "stock/a") == {"stock/a": 5}
    assert "does not exist yet" in run("revert", shop, 9, code=1).stderr


def test_revert_keeps_the_stored_rules(log):
    with ab.open(log, address="inline", initial={"n": -1}) as rt:
        rt.run(put, "n", 1)
    ab.open(log, address="inline", rules=[ab.Rule("n", at_least=0)]).close()
    assert "at_least=0" in run("revert", log, 1, code=1).stdout
    assert run_json("show", log) == {"n": 1}


def test_revert_says_how_to_supply_the_module_of_a_rule(log, tmp_path):
    (tmp_path / "shop_rules.py").write_text("def anything(value): return True")
    program = """
import sys, anabranch as ab, shop_rules
rules = [ab.Rule("n", check=shop_rules.anything)]
with ab.open(sys.argv[1], address="inline", initial={"n": 0}, rules=rules) as rt:
    rt.run(lambda b: b.add("n", 1))
"""
    with_module = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program, log], env=with_module, check=True)
    message = run("revert", log, 1, code=1).stderr
    assert "shop_rules" in message and "PYTHONPATH" in message
    command = [sys.executable, "-m", "anabranch.cli", "revert", log, "1"]
    subprocess.run(command, env=with_module, check=True)


def test_compact_drops_history_only_with_keep(shop):
    state, first = run_json("show", shop), run_json("compact", shop)
    second = run_json("compact", shop, "--keep", 1)
    assert (first["floor"], second["floor"]) == (0, 2)
    assert second["epoch"] > first["epoch"]
    assert run_json("show", shop) == state
    assert "sound" in run("verify", shop).stdout


def test_writing_commands_refuse_a_log_in_use(shop):
    with ab.open(shop, address="inline"):
        assert "Call rt.revert" in run("revert", shop, 3, code=1).stderr
        assert "Call rt.compact" in run("compact", shop, code=1).stderr


def send(signals):
    signals.note("tries")
    raise OSError("no mail server")


@pytest.fixture
def with_dead_effect(log, signals):
    with pytest.warns(RuntimeWarning), ab.open(log, address="inline", effect_attempts=1) as rt:
        rt.run(lambda b: (put(b, "k", 1), b.after_commit(send, signals)))
    return log


def test_effects_lists_by_status(with_dead_effect):
    [effect] = run_json("effects", with_dead_effect, "--status", "dead")
    assert (effect["name"], effect["error"]) == ("send", "OSError: no mail server")
    assert run_json("effects", with_dead_effect, "--status", "pending") == []
    assert "no mail server" in run("effects", with_dead_effect).stdout


def test_writing_commands_leave_pending_effects_alone(with_dead_effect, signals):
    with closing(open_log(str(with_dead_effect), "a job that crashed")) as log:
        [effect], head = log.effects(), log.head()
        effect.status, head.batch = "pending", head.batch + 1
        log.commit(Batch(head, effects={effect.id: effect}))
    before = run_json("effects", with_dead_effect)
    run("revert", with_dead_effect, 1)
    run("compact", with_dead_effect, "--keep", 0)
    assert signals.count("tries") == 1
    assert run_json("effects", with_dead_effect, "--status", "pending") == before


def test_verify_finds_damage(shop):
    with closing(sqlite3.connect(shop)) as database, database:
        database.execute("UPDATE anabranch_batches SET body = x'90' WHERE revision = 2")
    assert "checksum" in run("verify", shop, code=1).stdout
    assert run_json("verify", shop, code=1)["ok"] is False
    assert "damaged" in run("stats", shop, code=1).stderr
