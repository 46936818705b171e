"""The examples check their own results. They run in this process, so that they share one Ray."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
SAYS = {
    "beam_search": "7 *2 +5 +5 = 24",
    "booking": "{'station': 'confirmed'}",
    "contended_batch": "150 shipped, 0 left",
    "draft_then_verify": "rejected, cancelled, cancelled",
    "phantom_commit": "The plan to ship 30 is stale",
    "phantom_divergence": "The executor is rebased",
    "router": "rejected, from nowhere",
    "task_board": "risks: rejected",
}


@pytest.mark.parametrize("name", SAYS)
def test_example(name, capsys, monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert SAYS[name] in capsys.readouterr().out
    assert not list(tmp_path.iterdir())
