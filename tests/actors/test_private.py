"""A private Ray, seen from outside: drivers run with a bare environment and an empty home."""

import ipaddress
import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import psutil
import pytest

from tests.actors.toys import running, until

PRELUDE = """
import os, signal, sys, threading, time
import ray
from tests.actors.toys import *
"""
# Without this, a driver that joins 127.0.0.1 has Ray look for the machine's outward address.
JOINER = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class Driver(psutil.Popen):
    def hear(self):
        return self.stdout.readline().strip()

    def finish(self):
        """The exit code, and whatever else it printed."""
        rest = self.communicate(timeout=60)[0]
        return self.returncode, rest


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as path:  # Short enough to hold sockets.
        yield Path(path)


@pytest.fixture
def drive(folder):
    """Starts a driver whose home and temporary folder are both `folder`."""
    drivers = []

    def start(script, **variables):
        bare = {"PATH": os.defpath, "HOME": folder, "TMPDIR": folder, "PYTHONUNBUFFERED": "1"}
        driver = Driver(
            [sys.executable, "-B", "-c", PRELUDE + textwrap.dedent(script)],
            env=bare | variables,
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        drivers.append(driver)
        return driver

    yield start
    for driver in drivers:
        if driver.poll() is None:
            driver.kill()


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_it_is_closed_to_others_survives_ctrl_c_and_leaves_nothing(drive, folder):
    driver = drive(
        """
        signal.signal(signal.SIGTERM, handler := lambda *_: print("own handler"))
        variables = dict(os.environ)
        with open_job(address="local") as job:
            assert job.host.private and dict(os.environ) == variables
            assert signal.getsignal(signal.SIGTERM) is handler
            signal.raise_signal(signal.SIGTERM)
            [name] = job.workers(1)
            try:
                print(ray.get_runtime_context().gcs_address)
                time.sleep(60)
            except KeyboardInterrupt:
                job.on_worker(name, lambda w: print("still here"))
        """,
        RAY_ADDRESS="not an address",
        RAY_AUTH_MODE="disabled",
    )
    assert driver.hear() == "own handler"
    address = driver.hear()
    family = [driver, *driver.children(recursive=True)]
    sockets = [it for process in family for it in process.net_connections()]
    assert len([it for it in sockets if it.status == psutil.CONN_LISTEN]) >= 5
    assert all(is_loopback(end.ip) for it in sockets for end in (it.laddr, it.raddr) if end)
    commands = " ".join(word for process in family[1:] for word in process.cmdline())
    assert "raylet" in commands
    assert "dashboard.py" not in commands  # The process that makes usage and metadata requests.

    stranger = drive(f"Job(address={address!r})", RAY_AUTH_TOKEN="not the token", **JOINER)
    assert "HostError: the token for the Ray cluster" in stranger.finish()[1]

    os.killpg(driver.pid, signal.SIGINT)
    assert driver.finish() == (0, "still here\n")
    assert not any(running(process.pid) for process in family)
    assert list(folder.iterdir()) == []


def test_it_outlives_the_thread_that_started_it_but_not_a_killed_driver(drive, folder):
    driver = drive("""
        jobs = []
        openers = [threading.Thread(target=lambda: jobs.append(Job())) for _ in range(2)]
        for opener in openers:
            opener.start()
        for opener in openers:
            opener.join()
        [node] = {about["node"] for job in jobs for about in job.workers(1).values()}
        jobs[0].host.staff("still starting", {}, 1)
        time.sleep(0.1)
        print("ready")
        time.sleep(60)
    """)
    assert driver.hear() == "ready"
    family = driver.children(recursive=True)
    os.killpg(driver.pid, signal.SIGKILL)
    until(lambda: not any(running(process.pid) for process in family), seconds=10)
    assert list(folder.iterdir()) == []


def test_it_starts_again_after_a_shutdown_and_closes_what_is_left_open(drive, folder):
    driver = drive("""
        first = Job(workers=0)
        first.ask(lambda s: None)
        ray.shutdown()
        try:
            first.ask(lambda s: None)
        except ConnectionAbortedError:
            print("aborted")
        first.host.close(end_coordinator=True)
        assert not ray.is_initialized()

        second = Job()
        [name] = second.workers(1)
        second.on_worker(name, lambda w: setattr(w, "on_close", lambda: print("closed")))
    """)
    assert driver.finish() == (0, "aborted\nclosed\n")
    assert list(folder.iterdir()) == []


def test_a_wrong_address_is_named(drive):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        driver = drive(
            f"""
            from anabranch_actors import HostError
            for address in (None, "no port", "http://{address}"):
                try:
                    Job(address=address)
                except HostError as error:
                    print(str(error).splitlines()[0])
            """,
            RAY_ADDRESS=address,
            **JOINER,
        )
        refused, malformed, url = driver.finish()[1].splitlines()
    assert refused.startswith(f"cannot join a Ray cluster at {address}")
    assert malformed.startswith("cannot find a Ray cluster at 'no port'")
    assert "anabranch submit" in url
