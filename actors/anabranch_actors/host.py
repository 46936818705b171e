"""One job's processes on Ray."""

import atexit
import os
from collections.abc import Callable, Mapping
from typing import Any

from ray import cloudpickle

from anabranch_actors.connection import connect, disconnect
from anabranch_actors.coordinator import Coordinator, RayEndpoint
from anabranch_actors.crew import Crew
from anabranch_actors.output import Levels
from anabranch_actors.private import private_node
from anabranch_actors.process import Surroundings
from anabranch_actors.runtime_env import prepare
from anabranch_actors.worker import WorkerPlan


class RayHost:
    """Meets the runtime's `Host` protocol, which documents the methods.

    Making one connects to Ray, or starts a private one; `private` says which it is.
    """

    _coordinator: Coordinator
    _crew: Crew

    def __init__(
        self,
        *,
        address: str | None,
        name: str | None,
        workers: int | None,
        most_workers: int,
        runtime_env: dict[str, Any] | None,
        pin_coordinator: bool,
    ) -> None:
        self._name, self._pinned = name, pin_coordinator
        self._workers, self._most_workers = workers, most_workers
        folder = os.getcwd()  # Once connected, a node on this machine may unpack it anew.
        self._connection = connect(address)
        node = private_node()
        self.private = node is not None
        inherited = node.variables_at_start if node else frozenset()
        self._surroundings = Surroundings.capture(folder, inherited)
        self._runtime_env = prepare(runtime_env)

    def start(
        self,
        service: Callable[[], object],
        worker: Callable[[RayEndpoint, str, str], object],
        on_lost: Callable[[str], None],
    ) -> RayEndpoint:
        service_factory, worker_factory = map(cloudpickle.dumps, (service, worker))
        self._coordinator = Coordinator(
            service_factory, self._surroundings, name=self._name, pinned=self._pinned
        )
        endpoint = self._coordinator.endpoint
        plan = WorkerPlan(worker_factory, endpoint, self._surroundings, self._runtime_env, Levels())
        self._crew = Crew(plan, on_lost, workers=self._workers, most_workers=self._most_workers)
        endpoint.before_call = self._crew.share_levels
        _started.add(self)
        return endpoint

    def general_workers(self) -> int:
        return self._crew.general.count

    def lost_for_good(self) -> str | None:
        """The reason, if general workers cannot be started at all."""
        return self._crew.general.given_up()

    def staff(self, pool: str, resources: Mapping[str, float], count: int) -> str | None:
        return self._crew.staff(pool, resources, count)

    def dismiss(self, worker: str) -> None:
        self._crew.dismiss(worker)

    def renew(self, *, busy: bool) -> str | None:
        if self._runtime_env.keys() & {"working_dir", "py_modules"} or self._crew.spans_nodes():
            return (
                "the workers import from a copy, in runtime_env or on other nodes. Close this "
                "runtime, bring any copy on another node up to date, and open a new one."
            )
        if busy:
            return (
                "the workers have the old code, and cannot be replaced while branches are "
                "unfinished. Wait for those or cancel them, held ones too, and submit again."
            )
        self._crew.renew()
        return None

    def close(self, *, end_coordinator: bool) -> None:
        try:
            _started.remove(self)
        except KeyError:
            return
        self._crew.close()
        if end_coordinator and self._connection.alive():
            self._coordinator.end()


_started: set[RayHost] = set()


def _close_all() -> None:
    try:
        for host in list(_started):
            host.close(end_coordinator=host._name is None)
    finally:
        disconnect()


atexit.register(_close_all)
os.register_at_fork(after_in_child=lambda: atexit.unregister(_close_all))
