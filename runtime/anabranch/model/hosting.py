"""What the runtime asks of a host, which is Ray or this process.

A host moves opaque bytes and keeps processes alive. `anabranch_actors` meets these protocols
without importing them.
"""

from collections.abc import Callable, Mapping
from typing import Protocol


class Service(Protocol):
    """The coordinator. Many threads call it at once, and a call may wait up to a second."""

    def call(self, request: bytes) -> bytes: ...

    def close(self) -> None: ...


class Endpoint(Protocol):
    """The way to a coordinator. Any thread may use it, and a host can send it to a worker."""

    def call(self, request: bytes) -> bytes:
        """Raise `ConnectionAbortedError` if it is gone for good, else `ConnectionError` on a fault.

        After either, the call may or may not have run.
        """


class Worker(Protocol):
    """Works on threads of its own from the moment it is built."""

    def close(self) -> None: ...


# Takes the coordinator, a name that no other worker has had, and the pool ("" is the general one).
WorkerFactory = Callable[[Endpoint, str, str], Worker]


class Host(Protocol):
    """One job's processes."""

    def start(
        self,
        service: Callable[[], Service],
        worker: WorkerFactory,
        on_lost: Callable[[str], None],
    ) -> Endpoint:
        """Start or find the coordinator and start the general workers, waiting for none of them.

        `service` is called anew each time the coordinator restarts. `on_lost` is told the name of
        each worker that dies; the host replaces it.
        """

    def general_workers(self) -> int:
        """How many general workers the host means to keep now."""

    def lost_for_good(self) -> str | None:
        """The reason, if general workers cannot be started at all."""

    def staff(self, pool: str, resources: Mapping[str, float], count: int) -> str | None:
        """Keep `count` workers that each hold `resources`, or as many as fit.

        Return the reason if none can ever be placed. A lower count stops none: see `dismiss`.
        """

    def dismiss(self, worker: str) -> None:
        """End a worker, even a hung one. It is replaced if its pool is then short."""

    def renew(self, *, busy: bool) -> str | None:
        """See that branches submitted from now on run the modules that the driver has reloaded.

        `on_lost` is told of each worker that is replaced before this returns. If it cannot be done,
        or would disturb the unfinished branches of a `busy` job, return the reason and the remedy.
        """

    def close(self, *, end_coordinator: bool) -> None:
        """Close the workers, and the coordinator if asked, and release what was held."""
