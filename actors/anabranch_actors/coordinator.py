"""The actor that hosts the coordinator, and the way to it."""

import contextlib
import pickle
import sys
import threading
import traceback
import uuid
from collections.abc import Callable
from typing import Any

import ray
from ray import exceptions
from ray.experimental import internal_kv
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from anabranch_actors.connection import Connection
from anabranch_actors.door import Door, Lines, open_door
from anabranch_actors.overrides import do_nothing
from anabranch_actors.process import Surroundings, tune_memory

NAMESPACE = "anabranch"
CALL_SECONDS = 30.0
# A large request or reply gets longer, as if it moved no faster than this.
_BYTES_PER_SECOND = 10e6
_LARGE_REPLY_SECONDS = 120
_CLOSE_SECONDS = 10
_CALLS_AT_ONCE = 768  # Three parked calls for each of 256 peers.
_INLINE_BYTES_MAX = 90_000  # Ray moves an argument over 100 KB to the object store.


class AnabranchCoordinator:
    """Ray never restarts an actor whose constructor raised, so a failed build is retried later."""

    def __init__(self, plan: bytes | str) -> None:
        self._plan = plan
        self._service: Any = None
        self._building = threading.Lock()
        node = ray.get_runtime_context().get_node_id()
        self._door = open_door(node, self.call) if sys.platform == "linux" else None
        with contextlib.suppress(Exception):  # The first call tries again, and reports.
            self._build()

    def _build(self) -> Any:
        with self._building:
            if self._service is None:
                surroundings, factory = pickle.loads(_fetch(self._plan))
                surroundings.adopt({})
                self._service = pickle.loads(factory)()
                tune_memory()
            return self._service

    def call(self, request: bytes) -> bytes | str:
        """Return the reply, or a traceback: the exception itself might not load in the caller."""
        try:
            service = self._build() if self._service is None else self._service
            reply: bytes = service.call(request)
        except BaseException:
            return traceback.format_exc()
        return reply

    def door(self) -> Door | None:
        return self._door

    def close(self) -> None:
        _forget(self._plan)
        if self._service is not None:
            self._service.close()


class RayEndpoint:
    def __init__(self, actor: Any) -> None:
        self.before_call: Callable[[], None] = do_nothing  # It stays in this process.
        self._actor = actor
        self._submit = actor.call.remote
        self._connection = Connection()
        self._lines: Lines | None = None
        self._knocked = False  # Whether it has looked for a door since the last failure.

    def __reduce__(self) -> tuple[Any, ...]:
        return RayEndpoint, (self._actor,)

    def call(self, request: bytes) -> bytes:
        self.before_call()
        if not self._connection.alive():
            raise ConnectionAbortedError("Ray was shut down while the runtime was open")
        try:
            reply = self._send(request)
        except ConnectionError:
            self._lines, self._knocked = None, False  # It may come back on another node.
            raise
        if isinstance(reply, str):
            raise RuntimeError(f"the coordinator raised an exception:\n{reply}")
        return reply

    def _knock(self) -> None:
        door = ray.get(self._actor.door.remote(), timeout=CALL_SECONDS)
        if door is not None and door.node == ray.get_runtime_context().get_node_id():
            with contextlib.suppress(OSError, EOFError):  # Such as from another container.
                self._lines = Lines(door, CALL_SECONDS)
        self._knocked = True

    def _send(self, request: bytes) -> bytes | str:
        try:
            if not self._knocked:
                self._knock()
            if (lines := self._lines) is not None:
                return lines.call(request)
            return _await(self._submit(request), CALL_SECONDS + len(request) / _BYTES_PER_SECOND)
        except (exceptions.ActorDiedError, exceptions.ActorUnschedulableError) as error:
            raise ConnectionAbortedError(f"the coordinator is gone for good: {error}") from None
        except exceptions.GetTimeoutError:
            raise ConnectionError(f"the coordinator gave no answer in {CALL_SECONDS:g} s") from None
        except exceptions.RayError as error:
            raise ConnectionError(f"the coordinator cannot be reached: {error}") from None


def _await(reply: Any, seconds: float) -> bytes | str:
    try:
        return ray.get(reply, timeout=seconds)  # type: ignore[no-any-return]
    except exceptions.GetTimeoutError:
        if not ray.wait([reply], timeout=0, fetch_local=False)[0]:
            raise
    return ray.get(reply, timeout=_LARGE_REPLY_SECONDS)  # type: ignore[no-any-return]


_ACTOR: Any = ray.remote(  # type: ignore[call-overload]
    num_cpus=0,
    max_restarts=-1,
    max_task_retries=0,
    max_concurrency=_CALLS_AT_ONCE,
    enable_task_events=False,
)(AnabranchCoordinator)


class Coordinator:
    """Starts the actor, or finds the one of that name."""

    def __init__(
        self, factory: bytes, surroundings: Surroundings, *, name: str | None, pinned: bool
    ) -> None:
        options: dict[str, Any] = {}
        if pinned:
            here = ray.get_runtime_context().get_node_id()
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(here, soft=False)
        plan = pickle.dumps((surroundings, factory))
        if name is None:
            self._actor = _ACTOR.options(**options).remote(_stow(plan))
        else:
            self._actor = _find_or_start(name, plan, options)
        self.endpoint = RayEndpoint(self._actor)

    def end(self) -> None:
        """Close the service, if it answers, and kill the actor, which frees its name."""
        try:
            ray.get(self._actor.close.remote(), timeout=_CLOSE_SECONDS)
        except exceptions.RayTaskError as error:
            raise RuntimeError(f"the coordinator failed to close:\n{error.traceback_str}") from None
        except exceptions.RayError:
            pass
        finally:
            ray.kill(self._actor)


def _find_or_start(name: str, plan: bytes, options: dict[str, Any]) -> Any:
    named = _ACTOR.options(name=name, namespace=NAMESPACE, lifetime="detached", **options)
    while True:
        with contextlib.suppress(ValueError):
            return ray.get_actor(name, namespace=NAMESPACE)
        stowed = _stow(plan)
        try:
            return named.remote(stowed)
        except exceptions.ActorAlreadyExistsError:  # Another job was quicker.
            _forget(stowed)


def _stow(plan: bytes) -> bytes | str:
    """Leave a large plan with Ray's head, under a key. As an argument it would die with its job."""
    if len(plan) <= _INLINE_BYTES_MAX:
        return plan
    key = uuid.uuid4().hex
    internal_kv._internal_kv_put(key, plan, namespace=NAMESPACE)
    return key


def _fetch(plan: bytes | str) -> Any:
    return (
        internal_kv._internal_kv_get(plan, namespace=NAMESPACE) if isinstance(plan, str) else plan
    )


def _forget(plan: bytes | str) -> None:
    if isinstance(plan, str):
        internal_kv._internal_kv_del(plan, namespace=NAMESPACE)
