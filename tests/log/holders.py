"""What a process that holds a log does before a test kills or freezes it."""

import os
import resource
import signal
import sys

from anabranch.log import open_log
from anabranch.model.errors import LogError
from anabranch.model.records import Claim
from tests.log.scribe import Scribe


def say(*words):
    print(*words, flush=True)


def commit_forever(scribe):
    while True:
        number = scribe.head.revision + 1
        value = str(number).encode()
        scribe.write(
            {"left": value, "right": value, f"pad/{number % 7}": value * 500},
            claims={f"b{number}": Claim(value, 0)},
        )
        say(number)
        if number % 5 == 0:
            scribe.checkpoint()


def freeze():
    say("frozen")
    os.kill(os.getpid(), signal.SIGSTOP)


def freeze_between_commits(scribe):
    freeze()
    scribe.write({"k": b"old"})


def freeze_within_commit(scribe):
    class Freezing(dict):
        def items(self):
            freeze()
            return super().items()

    scribe.write({"k": b"old"}, claims=Freezing(old=Claim(b"", 0)))


def fill_disk(scribe):
    resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
    commit_forever(scribe)


def fork(_):
    if os.fork() == 0:
        say("forked")
    sys.stdin.read()


if __name__ == "__main__":
    act, target = sys.argv[1:]
    with open_log(target, "owner") as log:
        try:
            globals()[act](Scribe(log))
        except LogError as error:
            say(type(error).__name__, error)
