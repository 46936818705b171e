"""A script that outlives the driver just long enough to clear away its private Ray.

It reads the ids of Ray's sessions from its input. When that ends, as it does however the driver
dies, it kills every process in them and removes Ray's folder. It is run by path, without Ray.
"""

import contextlib
import os
import shutil
import signal
import sys
import time

PATIENCE_SECONDS = 5


def sweep(folder: str, psutil_home: str) -> None:
    sys.path.append(psutil_home)
    import psutil  # type: ignore[import-untyped]

    sessions = {int(line) for line in sys.stdin}
    deadline = time.monotonic() + PATIENCE_SECONDS
    found = True
    while found and time.monotonic() < deadline:  # Again, for any that forked meanwhile.
        found = False
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(pid) in sessions and psutil.Process(pid).status() != "zombie":
                    os.kill(pid, signal.SIGKILL)
                    found = True
        time.sleep(0.005)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sweep(*sys.argv[1:])
