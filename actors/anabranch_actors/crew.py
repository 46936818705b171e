"""Keeps a job's workers alive.

One thread does all the talking to Ray, so that no caller waits on it. Each worker has exactly one
call outstanding (placed, built, then watched), whose failure is the news of its death.
"""

import logging
import queue
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from anabranch_actors.cluster import Cluster, Resources, actor_options
from anabranch_actors.connection import Connection
from anabranch_actors.output import PATIENCE_SECONDS, Levels, Output, levels_touched
from anabranch_actors.pool import TRIES_AFTER_DEATH, TRIES_AFTER_ERROR, Member, Pool, Stage
from anabranch_actors.runtime_env import keep_uploads
from anabranch_actors.worker import AnabranchWorker, WorkerPlan

CLOSE_SECONDS = 3.0
_SURVEY_SECONDS = 1.0
_KEEP_UPLOADS_SECONDS = 120.0

_logger = logging.getLogger("anabranch")
_ACTOR: Any = ray.remote(  # type: ignore[call-overload]
    max_restarts=0, max_concurrency=2, enable_task_events=False
)(AnabranchWorker)


class Crew:
    def __init__(
        self,
        plan: WorkerPlan,
        on_lost: Callable[[str], None],
        *,
        workers: int | None,
        most_workers: int,
    ) -> None:
        self._plan, self._on_lost = plan, on_lost
        self._workers, self._most_workers = workers, most_workers
        self._connection = Connection()
        self._cluster = Cluster.survey()
        self._survey_at = time.monotonic() + _SURVEY_SECONDS
        self._keep_uploads_at = time.monotonic() + _KEEP_UPLOADS_SECONDS
        self.general = Pool("", {})
        self.general.count = self._general_count()
        self._pools = {"": self.general}
        self._living: dict[str, Member] = {}  # Those told to go as well.
        self._closing = False
        self._levels, self._mark, self._sharing = plan.levels, object(), threading.Lock()
        self._chores: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._chores.put(self._fill)
        self._thread = threading.Thread(target=self._run, name="anabranch-crew", daemon=True)
        self._thread.start()

    def staff(self, name: str, resources: Resources, count: int) -> str | None:
        if refusal := self._cluster.refusal(resources):
            return refusal
        pool = self._pools.setdefault(name, Pool(name, dict(resources)))
        self._chores.put(partial(setattr, pool, "count", count))
        return pool.given_up()

    def dismiss(self, name: str) -> None:
        self._chores.put(partial(self._dismiss, name))

    def spans_nodes(self) -> bool:
        return len(self._cluster.nodes) > 1

    def renew(self) -> None:
        """Replace every worker. They are reported lost at once, so that none gets more work."""
        for name in list(self._living):
            self._on_lost(name)
            self._chores.put(partial(self._dismiss, name, gently=True))

    def share_levels(self) -> None:
        """If the driver's log levels have changed, wait a while for the workers to have them."""
        with self._sharing:  # A second frame must not leave while the first waits.
            if not levels_touched(self._mark) or (levels := Levels()) == self._levels:
                return
            self._levels, deadline = levels, time.monotonic() + PATIENCE_SECONDS
            answers: Future[list[Future[None]]] = Future()
            self._chores.put(lambda: answers.set_result(self._tell_levels(levels)))
            with suppress(TimeoutError):
                wait(answers.result(PATIENCE_SECONDS), deadline - time.monotonic())

    def close(self) -> None:
        self._chores.put(self._retire_all)
        if threading.current_thread() is not self._thread:
            self._thread.join(CLOSE_SECONDS + 2)  # Bounded, in case Ray's head is not answering.

    def _run(self) -> None:
        while self._living or not self._closing:
            try:
                chore = self._chores.get(timeout=self._idle_seconds())
            except queue.Empty:
                chore = self._fill
            for step in (chore, self._kill_overdue, self._survey, self._fill):
                if not self._connection.alive():
                    self.general.fault = "Ray was shut down while the runtime was open"
                    self.general.members.clear()
                    return
                try:
                    step()
                except Exception:
                    _logger.exception("Fault while looking after the workers")

    def _idle_seconds(self) -> float:
        now = time.monotonic()
        pauses = [pool.paused_until for pool in list(self._pools.values())]
        kills = [it.kill_at for it in self._living.values() if it.kill_at is not None]
        return max(0, min([self._survey_at, *kills, *(it for it in pauses if it > now)]) - now)

    def _survey(self) -> None:
        now = time.monotonic()
        if now >= self._survey_at:
            self._survey_at = now + _SURVEY_SECONDS
            if not self._closing:
                self._cluster = Cluster.survey()
                self.general.count = self._general_count()
        if now >= self._keep_uploads_at:
            self._keep_uploads_at = now + _KEEP_UPLOADS_SECONDS
            keep_uploads(self._plan.runtime_env)

    def _general_count(self) -> int:
        if self._workers is not None:
            return self._workers
        cpus, home = self._cluster.cpus(), self._cluster.home
        # One that was started at home for want of any CPU takes no other node's place.
        stopgap = home not in cpus and any(it.node == home for it in self.general.members)
        return max(1, min(self._most_workers, sum(cpus.values()) + stopgap))

    def _fill(self) -> None:
        if self._closing:
            return
        for pool in list(self._pools.values()):
            wanted = self._cluster.fitting(pool.resources, pool.count)
            while len(pool.members) < wanted and pool.may_start():
                self._hire(pool)
            # Nobody else knows of a worker that still waits for room, so nobody could dismiss it.
            if surplus := len(pool.members) - wanted:
                waiting = [it for it in reversed(pool.members) if it.stage is Stage.PLACING]
                for member in waiting[: max(0, surplus)]:
                    self._bury(member)

    def _hire(self, pool: Pool) -> None:
        node = None
        strategy: object = "SPREAD"
        if pool is self.general:
            node = self._cluster.emptiest(Counter(it.node for it in pool.members))
            strategy = NodeAffinitySchedulingStrategy(node, soft=False)
        try:
            actor = _ACTOR.options(
                scheduling_strategy=strategy,
                runtime_env=self._plan.runtime_env or None,
                **actor_options(pool.resources),
            ).remote()
        except (TypeError, ValueError) as error:
            pool.fault = f"Ray refuses to start workers: {error}"
            return
        member = Member(f"worker-{uuid.uuid4().hex[:12]}", pool, actor, node, pool.failures)
        pool.members.append(member)
        self._living[member.name] = member
        self._expect(member, actor.__ray_ready__.remote(), self._placed)

    def _expect(self, member: Member, reply: Any, then: Callable[[Member, Any], None]) -> None:
        def settle(future: Future[Any]) -> None:
            if member.name not in self._living:
                return
            if error := future.exception():
                self._died(member, error)
            else:
                then(member, future.result())

        reply.future().add_done_callback(lambda done: self._chores.put(partial(settle, done)))

    def _placed(self, member: Member, _: object) -> None:
        member.stage = Stage.BUILDING
        reply = member.actor.build.remote(self._plan, member.name, member.pool.name)
        self._expect(member, reply, self._built)

    def _built(self, member: Member, traceback: str | None) -> None:
        if traceback is None:
            member.pool.started(member)
            self._expect(member, member.actor.watch.remote(), self._heard)
        else:
            member.pool.failed(member, traceback, TRIES_AFTER_ERROR)
            self._bury(member)

    def _heard(self, member: Member, news: tuple[Output, bool]) -> None:
        output, last = news
        try:
            output.show()
        finally:
            if last:
                self._bury(member)
            else:  # The call tells the worker that its output has been shown.
                self._expect(member, member.actor.watch.remote(), self._heard)

    def _tell_levels(self, levels: Levels) -> list[Future[None]]:
        """Give the answers that are worth waiting for: not those of workers that owe one."""
        self._plan, answers = replace(self._plan, levels=levels), []
        for member in self._living.values():
            if member.stage is not Stage.PLACING and member.kill_at is None:
                prompt = member.told is None or member.told.done()
                member.told = answer = member.actor.set_levels.remote(levels).future()
                if prompt:
                    answers.append(answer)
        return answers

    def _died(self, member: Member, error: BaseException) -> None:
        self._survey_at = 0  # Its node may have gone with it.
        if isinstance(error, exceptions.RuntimeEnvSetupError):
            member.pool.failed(member, f"put runtime_env right. {error}", tries=1)
        elif member.stage is not Stage.RUNNING:
            member.pool.failed(member, str(error), TRIES_AFTER_DEATH)
        self._bury(member)

    def _dismiss(self, name: str, *, gently: bool = False) -> None:
        member = self._living.get(name)
        if member is None or member.kill_at is not None:
            return
        spare = len(member.pool.members) > member.pool.count
        if member.stage is not Stage.PLACING and (gently or spare):
            self._retire(member)  # It is sound, so it may close what it holds.
        else:
            self._bury(member)

    def _retire_all(self) -> None:
        self._closing = True
        for member in list(self._living.values()):
            if member.stage is Stage.PLACING:
                self._bury(member)
            elif member.kill_at is None:
                self._retire(member)

    def _retire(self, member: Member) -> None:
        member.pool.members.remove(member)
        member.kill_at = time.monotonic() + CLOSE_SECONDS
        member.actor.close.remote()

    def _kill_overdue(self) -> None:
        now = time.monotonic()
        for member in list(self._living.values()):
            if member.kill_at is not None and member.kill_at <= now:
                self._bury(member)

    def _bury(self, member: Member) -> None:
        del self._living[member.name]
        if member.kill_at is None:
            member.pool.members.remove(member)
        ray.kill(member.actor)
        if member.stage is not Stage.PLACING and not self._closing:
            self._on_lost(member.name)
