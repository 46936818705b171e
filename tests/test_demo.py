import re
import shlex

import pytest
from click.testing import CliRunner

from anabranch.cli import main


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def anabranch(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_the_demo_tells_both_stories_and_leaves_no_files(tmp_path):
    result = anabranch("demo")
    assert result.exit_code == 0
    for line in (
        "Merging A's plan now would leave -25.",
        "A is stale: stock/bolts was 40, and B made it 5 in revision 1.",
        "with its model call reused, and answers: backorder.",
        "Stock is 5.",
        "C is rebased over epoch, other_keys, provenance, same_value.",
        "Reruns: 0.",
        "200/200",
        "150 shipped, 50 on backorder, 0 gears left.",
    ):
        assert line in result.output
    assert re.search(r"Model calls: 200 run \(\$2\.00\), [1-9]\d* reused", result.output)
    assert not list(tmp_path.iterdir())


def test_the_commands_that_it_suggests_work_on_its_log():
    told = anabranch("demo", "--log", "my [demo].db").output
    commands = [shlex.split(line) for line in re.findall(r"(?m)^ +anabranch (.*)", told)]
    results = {command[0]: anabranch(*command) for command in commands}
    assert [result.exit_code for result in results.values()] == [0, 0, 0]
    assert "stock/bolts" in results["explain"].output


def test_an_existing_file_is_refused_and_kept(tmp_path):
    (tmp_path / "shop.db").write_text("mine")
    result = anabranch("demo", "--log", "shop.db")
    assert result.exit_code == 2 and "Name a new file" in result.output
    assert (tmp_path / "shop.db").read_text() == "mine"


def test_a_log_that_cannot_be_written_is_a_plain_error(tmp_path):
    (tmp_path / "file").touch()
    result = anabranch("demo", "--log", "file/demo.db")
    assert result.exit_code == 1 and "file/demo.db" in result.output
