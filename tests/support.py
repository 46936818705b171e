"""Orders and counts events across processes, through files."""

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path

PATIENCE = 60


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.003)
    return value


@dataclass(frozen=True)
class Signals:
    """Named tallies that any process can raise and wait for. It travels, and compares by value."""

    folder: str

    def note(self, name, text=""):
        with Path(self.folder, name).open("a") as file:
            file.write(f"{text}\n")

    def lines(self, name):
        path = Path(self.folder, name)
        return path.read_text().splitlines() if path.exists() else []

    def count(self, name):
        return len(self.lines(name))

    def wait(self, name, count=1):
        until(lambda: self.count(name) >= count)

    async def await_(self, name, count=1):
        await asyncio.to_thread(self.wait, name, count)

    def pause(self, name):
        """Say that this point was reached, and stay until `resume`."""
        self.note(f"{name}.reached")
        self.wait(f"{name}.resumed")

    def reached(self, name, count=1):
        self.wait(f"{name}.reached", count)

    def resume(self, name):
        self.note(f"{name}.resumed")


def put(b, key, value):
    b[key] = value


def increment(b, key):
    b[key] = b.get(key, 0) + 1
    return b[key]
