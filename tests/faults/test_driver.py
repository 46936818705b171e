"""The driver is killed, interrupted or terminated, or forgets to close."""

import os
import signal
import tempfile
from pathlib import Path

import pytest

import anabranch as ab
from tests.faults import jobs
from tests.faults.processes import Driver, alive, kill
from tests.faults.work import assert_each_once, submit_orders
from tests.support import until


@pytest.fixture
def log(tmp_path):
    return str(tmp_path / "state.db")


@pytest.fixture
def temporary():
    with tempfile.TemporaryDirectory(dir="/tmp") as path:  # Short enough to hold Ray's sockets.
        yield Path(path)


def test_a_killed_job_resumes_its_branches_effects_and_undos(log, signals):
    with Driver(jobs.half_done, log, signals) as driver:
        for gate, count in ("notice", 1), ("booking", 1), ("gate", 3):
            signals.reached(gate, count)
        family = driver.children(recursive=True)
        kill(driver)
    until(lambda: not any(map(alive, family)))
    assert signals.count("noticed") == signals.count("released") == 0
    signals.resume("notice")
    signals.resume("gate")

    with ab.open(log, address="local", workers=1) as rt:
        handles = submit_orders(rt, signals, range(3))
        handles += submit_orders(rt, signals, range(3, 6), "gate")
        assert_each_once(rt, signals, 6, [handle.result() for handle in handles])

    first_key, second_key = signals.lines("keys")
    assert first_key == second_key
    assert signals.count("noticed") == 1
    assert signals.lines("released") == ["room"]
    assert set(signals.lines("notified")) == set("012345")


@pytest.mark.parametrize(
    ("job", "address", "number", "code"),
    [
        (jobs.stuck, "local", signal.SIGINT, -signal.SIGINT),
        (jobs.stuck, "local", signal.SIGTERM, 143),
        (jobs.stuck_unclosed, "inline", signal.SIGTERM, 143),
        (jobs.stuck_unclosed, "inline", signal.SIGINT, -signal.SIGINT),
        (jobs.stuck_async, "inline", signal.SIGINT, -signal.SIGINT),
        (jobs.stuck_async, "inline", signal.SIGTERM, 143),
    ],
)
def test_a_signal_cancels_undoes_and_leaves_nothing(job, address, number, code, log, signals):
    with Driver(job, log, address, signals) as driver:
        signals.reached("booking")
        family = driver.children(recursive=True)
        os.killpg(driver.pid, number)  # As a terminal does.
        ended, output = driver.finish()

    assert ended == code, output
    if number == signal.SIGTERM:
        assert output == ""
    else:
        assert output.endswith("KeyboardInterrupt\n")
    assert not any(map(alive, family))
    assert signals.lines("released") == ["room"]
    with ab.open(log, address="inline") as rt:
        assert dict(rt.snapshot()) == {"merged": True}
        assert rt.stats().outcomes == {"committed": 1, "cancelled": 1}


def test_a_runtime_left_open_finishes_its_work_at_exit(log, address, signals):
    with Driver(jobs.forgetful, log, address, signals) as driver:
        signals.wait("returned")
        signals.reached("gate")
        signals.resume("gate")
        assert driver.finish() == (0, "")
    assert signals.lines("notified") == ["0"]
    with ab.open(log, address="inline") as rt:
        assert rt.snapshot()["orders"] == 1


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, -signal.SIGINT)]
)
def test_a_signal_ends_the_wait_at_exit_quietly(number, code, log, signals):
    logs = [log, log + "2"]
    with Driver(jobs.stuck_at_exit, logs, signals) as driver:
        signals.wait("closing")
        driver.send_signal(number)
        assert driver.finish() == (code, "tidied\n")
    assert signals.lines("released") == ["room", "room"]


def test_a_temporary_log_goes_even_when_its_driver_is_killed(address, temporary, signals):
    with Driver(jobs.stuck, None, address, signals, TMPDIR=str(temporary)) as driver:
        signals.reached("booking")
        assert list(temporary.glob("anabranch-*/log.db"))
        os.killpg(driver.pid, signal.SIGKILL)
        until(lambda: not list(temporary.iterdir()))


def test_a_temporary_log_is_gone_once_the_runtime_has_closed(temporary, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    with ab.open(address="inline"):
        [folder] = temporary.iterdir()
        assert folder.stat().st_mode & 0o077 == 0
    assert not folder.exists()


def test_the_applications_own_sigterm_handler_stays_in_charge(signals):
    with Driver(jobs.with_own_handler, signals) as driver:
        signals.reached("gate")
        driver.terminate()
        assert driver.finish() == (0, "1\n")


def test_sigterm_is_as_it_was_in_a_fork_and_after_closing(signals):
    with Driver(jobs.with_a_fork, signals, PYTHONWARNINGS="ignore") as driver:
        assert driver.finish() == (0, "-15 1\nSIG_DFL\n")
