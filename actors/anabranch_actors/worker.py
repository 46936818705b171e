"""The actor that hosts one worker."""

import pickle
import threading
import traceback
from dataclasses import dataclass
from typing import Any

from anabranch_actors.coordinator import RayEndpoint
from anabranch_actors.output import Capture, Levels, Output
from anabranch_actors.process import Surroundings, tune_memory


@dataclass(frozen=True)
class WorkerPlan:
    """What all of a job's workers are built from."""

    factory: bytes  # Pickled, since it may load only once the surroundings are in place.
    endpoint: RayEndpoint
    surroundings: Surroundings
    runtime_env: dict[str, Any]
    levels: Levels


class AnabranchWorker:
    def __init__(self) -> None:
        self._worker: Any = None
        self._capture = Capture()
        self._building = threading.Lock()
        self._closed = False

    def build(self, plan: WorkerPlan, name: str, pool: str) -> str | None:
        """Return the traceback if the worker cannot be built."""
        with self._building:
            if self._closed:
                return None
            try:
                self._capture.set_levels(plan.levels)
                plan.endpoint.before_call = self._capture.wait_until_shown
                plan.surroundings.adopt(plan.runtime_env)
                self._worker = pickle.loads(plan.factory)(plan.endpoint, name, pool)
            except BaseException:
                return traceback.format_exc()
            tune_memory()
            return None

    def watch(self) -> tuple[Output, bool]:
        """Wait for output, and say if it is the last. The driver learns of a death by this call."""
        return self._capture.next()

    def set_levels(self, levels: Levels) -> None:
        self._capture.set_levels(levels)

    def close(self) -> None:
        with self._building:
            try:
                if self._worker is not None:
                    self._worker.close()
            except BaseException:
                traceback.print_exc()
            self._closed = True
            self._capture.close()
