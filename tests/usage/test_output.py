"""When the prints and log records of a branch on Ray reach the driver."""

import logging
import sys
import threading

import pytest

import anabranch as ab
from anabranch_actors import crew, output
from tests.support import PATIENCE, increment, until

log = logging.getLogger("usage.output")


@pytest.fixture
def rt():
    with ab.open(address="local", workers=1) as rt:
        yield rt


@pytest.fixture
def patient(rt, monkeypatch):
    """Keeps a slow machine from passing for a frozen one."""
    monkeypatch.setattr(crew, "PATIENCE_SECONDS", PATIENCE)
    rt.run(lambda b: setattr(output, "PATIENCE_SECONDS", PATIENCE))


def test_output_is_shown_before_the_outcome_is_heard(rt, patient, capsys, caplog):
    for n in range(10):
        rt.run(lambda b, n: print(n, end=""), n)
        assert capsys.readouterr().out == str(n)
        rt.run(lambda b, n: print(n, file=sys.stderr), n)
        assert capsys.readouterr().err == f"{n}\n"
        rt.submit(lambda b, n: (log.warning("%d", n), 1 / 0), n).outcome()
        assert caplog.messages[-1:] == [str(n)]


def test_branches_merge_while_the_driver_cannot_show_output(rt, monkeypatch):
    thaw, shown = threading.Event(), []

    def stuck(record):
        thaw.wait()
        shown.append(record.getMessage())

    monkeypatch.setattr(log, "filters", [stuck])
    try:
        for n in range(1, 4):
            handle = rt.submit(lambda b, n: (log.warning("%d", n), increment(b, "n"))[1], n)
            assert handle.result(PATIENCE) == n
    finally:
        thaw.set()
    until(lambda: shown == ["1", "2", "3"])


def test_a_branch_obeys_the_log_levels_at_its_submission(rt, patient, caplog):
    def level(b):
        log.debug("fine")
        return log.getEffectiveLevel()

    for name in log.name, "":
        for wanted in logging.DEBUG, logging.ERROR:
            with caplog.at_level(wanted, name):
                assert rt.run(level) == wanted
            assert rt.run(level) == log.getEffectiveLevel()
    assert caplog.messages.count("fine") == 2
