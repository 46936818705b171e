"""A shortcut to the coordinator for callers on its own node, at a tenth of a Ray call's cost.

It is a Unix socket in Linux's abstract namespace, so it has no file and no network address. Its
name and key are handed out by a Ray call, and each side proves to the other that it has the key.
"""

import os
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import NamedTuple

# Sent in place of a reply, before the traceback of what the service raised.
_RAISED = b""


class Door(NamedTuple):
    node: str
    name: str
    key: bytes


def open_door(node: str, serve: Callable[[bytes], bytes | str]) -> Door:
    """Serve each caller on a thread of its own, for as long as this process lives."""
    door = Door(node, f"\0anabranch-{os.urandom(12).hex()}", os.urandom(32))
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(door.name)
    listener.listen(socket.SOMAXCONN)

    def attend(line: Connection) -> None:
        with line, suppress(EOFError, OSError, AuthenticationError):
            deliver_challenge(line, door.key)
            answer_challenge(line, door.key)
            while True:
                reply = serve(line.recv_bytes())
                if isinstance(reply, str):
                    line.send_bytes(_RAISED)
                    reply = reply.encode(errors="replace")
                line.send_bytes(reply)

    def admit() -> None:
        while True:
            with suppress(ConnectionError):
                line = Connection(listener.accept()[0].detach())
                threading.Thread(target=attend, args=(line,), daemon=True).start()

    threading.Thread(target=admit, name="anabranch-door", daemon=True).start()
    return door


class Lines:
    """A caller's lines through one door: one for each call that is under way."""

    def __init__(self, door: Door, seconds: float) -> None:
        self._door, self._timeout = door, struct.pack("ll", int(seconds), 0)
        self._idle = [self._connect()]

    def call(self, request: bytes) -> bytes | str:
        """Raise `ConnectionError` if the other side has gone, or stays silent."""
        try:
            try:
                line = self._idle.pop()
            except IndexError:
                line = self._connect()
            line.send_bytes(request)
            reply = line.recv_bytes() or line.recv_bytes().decode()
        except (EOFError, OSError) as error:
            raise ConnectionError(f"the coordinator gave no answer ({error!r})") from None
        self._idle.append(line)
        return reply

    def _connect(self) -> Connection:
        with socket.socket(socket.AF_UNIX) as plug:
            for direction in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
                plug.setsockopt(socket.SOL_SOCKET, direction, self._timeout)
            plug.setblocking(True)
            plug.connect(self._door.name)
            line = Connection(plug.detach())
        answer_challenge(line, self._door.key)
        deliver_challenge(line, self._door.key)
        return line
