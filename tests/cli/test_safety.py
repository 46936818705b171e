"""Mistakes, hostile text, and what a command must never load or print."""

import json
import os
import re
import subprocess
import sys

import pytest

import anabranch as ab
from tests.cli.histories import overtake, run, run_json, setting
from tests.support import put

COMMANDS = [
    ["log"], ["show"], ["diff", 0, 1], ["explain", "slow"], ["stats"], ["effects"], ["verify"],
    ["revert", 1], ["compact"], ["report"],
]  # fmt: skip
PROGRAM = [sys.executable, "-m", "anabranch.cli"]
HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b1m\r\n\u202e[bold]x[/nothing]"


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_a_missing_or_foreign_log_is_an_error_and_nothing_is_written(command, log, tmp_path):
    name, *rest = command
    assert "there is no log at" in run(name, log, *rest, code=1).stderr
    assert not list(tmp_path.iterdir())
    for content in "", "notes\n" * 500:
        log.write_text(content)
        assert str(log) in run(name, log, *rest, code=1).stderr
        assert (list(tmp_path.iterdir()), log.read_text()) == ([log], content)


def test_mistakes_get_a_message_and_the_right_code(shop):
    for code, message, name, *rest in (
        (2, "Missing argument 'B'", "diff", 1),
        (2, "not in the range", "show", "--at", -1),
        (2, "not both", "show", "k", "--prefix", "k"),
        (2, "not in the range", "revert", 0),
        (1, "does not exist yet", "show", "--at", 10**30),
        (1, "no branch 'nobody'", "explain", "nobody"),
        (1, "not valid Unicode", "show", "\udcff"),
        (1, "not valid Unicode", "log", "--prefix", "\udcff"),
        (1, "cannot write", "report", "-o", "no/folder/r.html"),
        (1, "cannot write", "report", "-o", "~no-such-user/r.html"),
    ):
        assert message in run(name, shop, *rest, code=code).stderr


def test_a_report_is_private_and_never_replaces_the_log(shop, tmp_path):
    (tmp_path / "link.html").symlink_to(shop)
    for output in shop, "link.html":
        assert "the log itself" in run("report", shop, "-o", output, code=2).stderr
    assert run_json("report", shop, "--last", 2) == {
        "output": "report.html", "branches": 2, "left_out": 1,
    }  # fmt: skip
    assert (tmp_path / "report.html").stat().st_mode & 0o077 == 0


def test_a_report_never_replaces_another_log(shop, tmp_path):
    other = tmp_path / "other.db"
    ab.open(other, address="inline", initial={"k": 1}).close()
    for output in other, f"{other}-wal":
        assert "SQLite database" in run("report", shop, "-o", output, code=2).stderr
    assert run_json("show", other) == {"k": 1}
    for _ in range(2):
        run("report", shop, "-o", "again.html")


def test_a_password_among_keyword_settings_is_hidden():
    for code, *arguments in (
        (1, "log", "host=127.0.0.1 password=hunter2"),
        (2, "log", "host=127.0.0.1", "password=hunter2"),
        (1, "demo", "--log", "host=127.0.0.1 password=hunter2"),
    ):
        assert "hunter2" not in run(*arguments, code=code).output


def test_a_url_in_the_wrong_place_keeps_its_password_hidden(shop):
    url = "postgresql://me:hunter2@127.0.0.1/shop"
    for code, *arguments in (
        (2, url),
        (2, "stats", shop, url),
        (2, "revert", 3, url),
        (1, "explain", shop, url),
        (1, "show", url.replace("postgresql", "mysql")),
    ):
        assert "me:***@" in (output := run(*arguments, code=code).output)
        assert "hunter2" not in output


def test_stored_text_reaches_the_terminal_as_text(log, signals):
    key, slow, value = f"k{HOSTILE}", f"s{HOSTILE}", f"{HOSTILE}\ud800"

    def fail(*_):
        raise ValueError(value)

    def count(b):
        ab.step(lambda: ab.charge(**{HOSTILE: 1}))()
        b[key] = [*b.get(key, []), {value: value}]
        b.after_commit(fail)

    with pytest.warns(RuntimeWarning), ab.open(log, address="inline", effect_attempts=1) as rt:
        ids = slow, f"r{HOSTILE}"
        overtake(rt, signals, count, setting(key, [value]), ids, name=HOSTILE, tag=HOSTILE)
        rt.submit(ab.task(fail).options(id="failing")).outcome()
    for name, *rest in (
        ["log"], ["show"], ["show", key], ["diff", 0, 2], ["explain", slow],
        ["explain", "failing"], ["stats"], ["effects"], ["revert", 1],
    ):  # fmt: skip
        code = int(name == "revert")
        output = run(name, log, *rest, code=code, color=True).output
        plain = re.sub(r"\x1b\[(0|1|3[123])m", "", output)
        assert plain.replace("\n", "").isprintable()
        assert "[bold]x" in plain
        assert run(name, log, *rest, "--json", code=code).stdout.replace("\n", "").isprintable()
    assert run_json("show", log) == {key: [value, {value: value}]}
    run("report", log)


WRITER = """
import dataclasses, enum, pathlib, sys
import anabranch as ab

class Trap:
    def __reduce__(self):
        return pathlib.Path.touch, (pathlib.Path("unpickled"),)

@dataclasses.dataclass
class Item:
    name: str

class Size(enum.Enum):
    BIG = 1

with ab.open(sys.argv[1], address="inline") as rt:
    first, second = rt.branch(), rt.branch()
    first.update(trap=Trap(), item=Item("kettle"), size=Size.BIG)
    second["trap"] = 1
    first.merge()
    print(second.merge().id)
"""
READER = """
import json, sys
from anabranch.cli import main

for arguments in json.loads(sys.argv[1]):
    for form in [], ["--json"]:
        try:
            main([*arguments, *form])
        except SystemExit as end:
            assert not end.code
assert not {"ray", "anabranch_actors", "numpy", "pydantic"} & sys.modules.keys()
"""


def test_reading_unpickles_nothing_and_needs_neither_ray_nor_the_classes(log, tmp_path):
    loser = subprocess.check_output([sys.executable, "-c", WRITER, log], text=True).strip()
    (tmp_path / "unpickled").unlink(missing_ok=True)
    commands = [["log"], ["show"], ["show", "trap"], ["diff", "0", "1"], ["explain", loser]]
    commands += ["stats"], ["effects"], ["verify"], ["report"]
    listed = json.dumps([[name, str(log), *rest] for name, *rest in commands])
    subprocess.run([sys.executable, "-c", READER, listed], check=True, capture_output=True)
    assert not (tmp_path / "unpickled").exists()
    state = {"item": {"name": "kettle"}, "size": "Size.BIG", "trap": "<pickled Trap>"}
    assert run_json("show", log) == state


def test_a_closed_pipe_or_a_narrow_encoding_brings_no_traceback(log):
    with ab.open(log, address="inline") as rt:
        rt.run(put, "tea", "茶")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed:
        assert not subprocess.run(
            [*PROGRAM, "log", log], stdout=closed, stderr=subprocess.PIPE
        ).stderr
    narrow = os.environ | {"PYTHONIOENCODING": "latin-1"}
    assert subprocess.check_output([*PROGRAM, "show", log, "tea"], env=narrow) == b'"\\u8336"\n'


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_brings_no_traceback(shop):
    with open("/dev/full", "w") as full:
        result = subprocess.run([*PROGRAM, "show", shop], stdout=full, stderr=subprocess.PIPE)
    [line] = result.stderr.splitlines()
    assert line.startswith(b"Error: cannot write the output")
    assert result.returncode == 1


def test_help_lists_every_command():
    listed = re.findall(r"^  ([a-z]+)  +\w", run("--help").stdout, re.MULTILINE)
    assert sorted(listed) == sorted(["demo", "submit", *(name for name, *_ in COMMANDS)])
