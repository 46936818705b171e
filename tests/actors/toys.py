"""A toy service and worker. Requests are pickled functions, run wherever the test wants to look."""

import os
import pickle
import queue
import threading
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path

import cloudpickle
import psutil
import ray

from anabranch_actors import RayHost


class Service:
    def __init__(self, closed_marker=None, ballast=b""):
        self.closed_marker, self.ballast = closed_marker, ballast
        self.workers = {}
        self.boxes = defaultdict(queue.SimpleQueue)

    def call(self, request):
        return cloudpickle.dumps(pickle.loads(request)(self))

    def end_process(self):
        os._exit(1)

    def take(self, box):
        with suppress(queue.Empty):
            return self.boxes[box].get(timeout=1)

    def close(self):
        if self.closed_marker:
            Path(self.closed_marker).touch()


class Worker:
    def __init__(self, endpoint, name, pool):
        self.endpoint, self.name = endpoint, name
        self.on_close = lambda: None
        self.about = {"pid": os.getpid(), "pool": pool, "node": node_id()}
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        while True:
            try:
                self.serve_one(self.endpoint, self.name, self.about)
            except ConnectionError:
                time.sleep(0.05)

    def serve_one(self, endpoint, name, about):
        if chore := ask(endpoint, lambda s: s.workers.update({name: about}) or s.take(name)):
            answer = [chore(self)]
            ask(endpoint, lambda s: s.boxes["answers"].put(answer))

    def close(self):
        self.on_close()


def node_id():
    return ray.get_runtime_context().get_node_id()


def ask(endpoint, function):
    return pickle.loads(endpoint.call(cloudpickle.dumps(function)))


def until(condition, seconds=40):
    """Wait for a true value, riding out a coordinator's restart."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if value := condition():
                return value
        except ConnectionAbortedError:
            raise
        except ConnectionError:
            pass
        time.sleep(0.02)
    raise TimeoutError("the condition never held")


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Job:
    def __init__(self, service=Service, worker=Worker, **options):
        defaults = {"address": None, "name": None, "workers": 1, "most_workers": 8}
        self.host = RayHost(**defaults | {"runtime_env": None, "pin_coordinator": True} | options)
        self.lost = []
        self.endpoint = self.host.start(service, worker, self.lost.append)

    def ask(self, function):
        return ask(self.endpoint, function)

    def workers(self, count, pool=""):
        """Wait until exactly that many of the pool have reported and are not lost."""

        def living():
            known = self.ask(lambda s: dict(s.workers)).items()
            found = {name: it for name, it in known if it["pool"] == pool and name not in self.lost}
            return len(found) == count and [found]

        return until(living)[0]

    def on_worker(self, name, chore):
        self.ask(lambda s: s.boxes[name].put(chore))
        return until(lambda: self.ask(lambda s: s.take("answers")))[0]


@contextmanager
def open_job(**options):
    job = Job(**options)
    try:
        yield job
    finally:
        job.host.close(end_coordinator=True)
