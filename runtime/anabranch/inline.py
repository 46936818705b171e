"""The host for `address="inline"`: the same coordinator and workers, on threads of this process."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping

from anabranch.model.hosting import Endpoint, Service, Worker, WorkerFactory


class InlineHost:
    """Meets the `Host` protocol. Every request for resources counts as met."""

    _service: Service
    _factory: WorkerFactory

    def __init__(self, workers: int | None) -> None:
        self._counts = {"": workers or 1}
        self._workers: dict[str, tuple[str, Worker]] = {}
        self._numbers = itertools.count(1)

    def start(
        self, service: Callable[[], Service], worker: WorkerFactory, on_lost: Callable[[str], None]
    ) -> Endpoint:
        self._service, self._factory = service(), worker
        self._fill("")
        return self._service

    def general_workers(self) -> int:
        return self._counts[""]

    def lost_for_good(self) -> str | None:
        return None

    def staff(self, pool: str, resources: Mapping[str, float], count: int) -> str | None:
        self._counts[pool] = min(count, 1)
        self._fill(pool)
        return None

    def dismiss(self, worker: str) -> None:
        if worker in self._workers:
            pool, dismissed = self._workers.pop(worker)
            dismissed.close()
            self._fill(pool)

    def renew(self, *, busy: bool) -> str | None:
        return None  # Its workers share the driver's modules.

    def close(self, *, end_coordinator: bool) -> None:
        while self._workers:
            self._workers.popitem()[1][1].close()
        self._service.close()

    def _fill(self, pool: str) -> None:
        while sum(its == pool for its, _ in self._workers.values()) < self._counts[pool]:
            name = f"inline-{next(self._numbers)}"
            self._workers[name] = pool, self._factory(self._service, name, pool)
