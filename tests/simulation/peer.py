"""A peer's end of a connection, as `Link` keeps it, over a network that fails."""

from functools import partial

from anabranch.model import messages as m
from anabranch.model import requests
from anabranch.model.shipping.code import Code

CODES = [Code(bytes([number]), f"code{number}", f"kind{number}", False, b"") for number in range(2)]


class Peer:
    """Subclasses are the link's listener: `connected`, `receive`, `sending` and `lost`."""

    def __init__(self, world, service, name):
        self.world, self.service, self.name = world, service, name
        self.alive = True
        self.heard = 0
        self.cut_until = 0.0
        self.connection = self.incarnation = self._failures = 0
        self._call_due = False

    def post(self, message):
        self._outbox.append(message)
        self.flush()

    def post_task(self, submit):
        if submit.code not in self._codes.codes:
            self.post(self._codes.define(CODES[submit.code[0]]))
        self.post(submit)

    def flush(self):
        if not self._call_due:
            self._call_due = True
            pause = min(0.03 * (2**self._failures - 1), 4)
            self.world.after(pause + self.world.between(0, 0.01), self._call)

    def sending(self):
        pass

    def connect(self):
        self._outbox, self._codes, self._replies = [], m.CodeTable(), requests.Reorderer()
        self._sent = self._flying = 0
        self.connected()

    def _call(self):
        world = self.world
        if self.alive and self._flying < (2 if self._replies.expected else 1):
            self.sending()
            if self._outbox or not self._flying:
                self._send(world)
        self._call_due = False

    def _send(self, world):
        frame = requests.Frame(
            self.name, self.connection, self._sent, self.heard, self._outbox, self.incarnation
        )
        request, answer = requests.encode(frame), partial(self._answer, self.connection)
        self._outbox = []
        self._sent += 1
        self._flying += 1
        if world.now < self.cut_until:
            world.after(self.cut_until - world.now, answer, ConnectionError())
        elif world.suffers("lost request"):
            answer(ConnectionError())
        elif world.suffers("late request"):
            answer(ConnectionError())
            world.after(world.between(0, 0.5), self._arrive, request, _unheard)
        elif world.suffers("repeated request"):
            for listener in answer, _unheard:
                world.after(world.between(0, 0.3) * world.random(), self._arrive, request, listener)
        else:
            world.after(self._latency(), self._arrive, request, answer)

    def _latency(self):
        return self.world.random() * (0.2 if self.world.suffers("slow call") else 0.01)

    def _arrive(self, request, answer):
        self.service.route().call(request, answer)

    def _answer(self, connection, reply):
        if self.world.suffers("lost reply"):
            reply = ConnectionError()
        self.world.after(self._latency(), self._answered, connection, reply)

    def _answered(self, connection, reply):
        if not self.alive or connection != self.connection:
            return
        if isinstance(reply, ConnectionError):
            self.connection += 1
            self._failures += 1
            self.connect()
        elif isinstance(reply, Exception):
            self.lost()
        else:
            self._flying -= 1
            self._failures, self.incarnation = 0, reply.incarnation
            for ready in self._replies.accept(reply.number, reply):
                if ready.messages and self.alive:
                    self.world.say(self.name, "gets", ready.messages)
                    self.receive(ready.messages)
            self.flush()


def _unheard(reply):
    pass
