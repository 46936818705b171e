"""Drivers to kill, and the actors' processes among one's own descendants."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import PATIENCE, until

COORDINATOR, WORKER = "ray::AnabranchCoordinator", "ray::AnabranchWorker"


def actors(title, ancestor=None):
    """The living ones under `ancestor`, by default this process, so never another's Ray."""
    found = []
    for process in (ancestor or psutil.Process()).children(recursive=True):
        with suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith(title):
                found.append(process)
    return found


def coordinator(ancestor=None):
    """Waits until there is just one, as that of a closed runtime takes a moment to end."""
    return until(lambda: len(found := actors(COORDINATOR, ancestor)) == 1 and found[0])


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill(process):
    with suppress(psutil.NoSuchProcess):
        process.kill()
    until(lambda: not alive(process))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Driver(psutil.Popen):
    """Runs `job(*args)`, a function of a module under `tests`, in a process of its own."""

    def __init__(self, job, *args, **variables):
        script = f"""
from tests.support import Signals
from {job.__module__} import {job.__name__} as job
job(*{args!r})
"""
        super().__init__(
            [sys.executable, "-uc", script],
            env=os.environ | variables,
            cwd=Path(__file__).parents[2],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def finish(self):
        """Its exit code, and all that it printed."""
        output = self.communicate(timeout=PATIENCE)[0]
        return self.returncode, output

    def __exit__(self, *_):
        kill(self)
        self.stdout.close()
        self.wait()
