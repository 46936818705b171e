import os

import anabranch as ab


class Client:
    def __init__(self, signals):
        self.signals, self.pid = signals, os.getpid()
        signals.note("built", self.pid)

    def close(self):
        self.signals.note("closed", self.pid)


def test_a_resource_is_built_once_per_worker_and_closed(open_runtime, signals):
    client = ab.resource(lambda: Client(signals))

    @ab.step
    def call(client):
        return client.pid

    with open_runtime() as rt:
        pids = {str(outcome.value) for outcome in rt.map(lambda b, n: call(client), range(8))}
    assert pids <= set(signals.lines("built"))
    assert len(set(signals.lines("built"))) == signals.count("built")
    assert sorted(signals.lines("closed")) == sorted(signals.lines("built"))
