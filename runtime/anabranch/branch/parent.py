"""The calls that start branches, written once for both kinds of parent: a runtime and a branch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeAlias, TypeVar, Unpack, overload

from anabranch.branch import groups
from anabranch.client.handle import Handle
from anabranch.model.errors import UsageError
from anabranch.model.task import (
    Call,
    Task,
    TaskOptions,
    digest_for_id,
    freeze_call,
    identified,
    pack_calls,
)
from anabranch.model.validation import check_settings

if TYPE_CHECKING:
    from anabranch.branch.branch import Branch

P = ParamSpec("P")
T = TypeVar("T")

AsyncFunction: TypeAlias = "Callable[Concatenate[Branch, P], Coroutine[Any, Any, T]]"
Function: TypeAlias = "Callable[Concatenate[Branch, P], T]"
AsyncMember: TypeAlias = "Task[T] | Callable[[Branch], Coroutine[Any, Any, T]]"
Member: TypeAlias = "Task[T] | Callable[[Branch], T]"


@overload
def task(fn: AsyncFunction[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Task[T]: ...
@overload
def task(fn: Function[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Task[T]: ...
def task(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Task[Any]:
    """A function and its arguments, to be given options or put in a group."""
    if not callable(fn):
        raise UsageError(f"a task needs a function of the branch, not {fn!r:.80}")
    return Task(fn, args, kwargs)


def as_task(member: Task[Any] | Callable[..., Any]) -> Task[Any]:
    return member if isinstance(member, Task) else task(member)


class Parent(ABC):
    __slots__ = ()

    @abstractmethod
    def _start(self, call: Call, after: Handle[Any] | None) -> Handle[Any]: ...

    def _start_watching(self, call: Call, after: Handle[Any] | None) -> Handle[Any]:
        """Start a group that must see this parent's changes while it runs."""
        return self._start(call, after)

    def _start_gather(self, call: Call, after: Handle[Any] | None) -> Handle[Any]:
        return self._start(call, after)

    def _identified(self, call: Call, fn: Callable[..., Any]) -> Call:
        """Only a child is known by its call, so others skip the cost."""
        return call

    @overload
    def submit(self, fn: Task[T], /) -> Handle[T]: ...
    @overload
    def submit(
        self, fn: AsyncFunction[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Handle[T]: ...
    @overload
    def submit(self, fn: Function[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Handle[T]: ...
    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Handle[Any]:
        """Run `fn(b, *args, **kwargs)`, or a task, on a worker, and merge it into this parent."""
        if not isinstance(fn, Task):
            return self._start(self._identified(freeze_call(fn, args, kwargs), fn), None)
        if args or kwargs:
            raise UsageError("a task has its arguments already. Give them to ab.task(fn, ...).")
        return self._start(self._identified(fn.freeze(), fn.fn), fn.settings.get("after"))

    @overload
    def best_of(
        self,
        tasks: Iterable[AsyncMember[T]],
        *,
        score: Callable[[T], Any] | None = None,
        critic: Callable[[list[groups.Candidate[T]]], Any] | None = None,
        **options: Unpack[TaskOptions],
    ) -> Handle[T]: ...
    @overload
    def best_of(
        self,
        tasks: Iterable[Member[T]],
        *,
        score: Callable[[T], Any] | None = None,
        critic: Callable[[list[groups.Candidate[T]]], Any] | None = None,
        **options: Unpack[TaskOptions],
    ) -> Handle[T]: ...
    def best_of(
        self,
        tasks: Iterable[Member[Any]],
        *,
        score: Callable[[Any], Any] | None = None,
        critic: Callable[[list[groups.Candidate[Any]]], Any] | None = None,
        **options: Unpack[TaskOptions],
    ) -> Handle[Any]:
        """Run all from one snapshot, and merge the best by `score(value)` or by the critic."""
        check_settings("best_of", {"score": score, "critic": critic})
        if score is not None and critic is not None:
            raise UsageError("best_of takes a score or a critic, not both")
        replays = options.get("on_stale") != "report"
        extras = score, critic, replays
        return self._start_watching(*_group(groups.best_of, tasks, extras, options))

    @overload
    def race(
        self, tasks: Iterable[AsyncMember[T]], **options: Unpack[TaskOptions]
    ) -> Handle[T]: ...
    @overload
    def race(self, tasks: Iterable[Member[T]], **options: Unpack[TaskOptions]) -> Handle[T]: ...
    def race(self, tasks: Iterable[Member[Any]], **options: Unpack[TaskOptions]) -> Handle[Any]:
        """Merge the first that can merge, and cancel the rest."""
        replays = options.get("on_stale") != "report"
        return self._start_watching(*_group(groups.race, tasks, (replays,), options))

    @overload
    def gather(
        self, tasks: Iterable[AsyncMember[T]], **options: Unpack[TaskOptions]
    ) -> Handle[list[T]]: ...
    @overload
    def gather(
        self, tasks: Iterable[Member[T]], **options: Unpack[TaskOptions]
    ) -> Handle[list[T]]: ...
    def gather(
        self, tasks: Iterable[Member[Any]], **options: Unpack[TaskOptions]
    ) -> Handle[list[Any]]:
        """Run all side by side, and merge all or none, in one revision, as if run in order."""
        return self._start_gather(*_group(groups.gather, tasks, (), options))


def _group(
    fn: Callable[..., Any],
    tasks: Iterable[Member[Any]],
    extras: tuple[Any, ...],
    options: TaskOptions,
) -> tuple[Call, Handle[Any] | None]:
    """The call that runs a group, and the branch that it comes after."""
    if not isinstance(tasks, Iterable):
        raise UsageError(f"{fn.__name__} takes a list of tasks, not {tasks!r:.80}")
    members = [as_task(member) for member in tasks]
    if not members:
        raise UsageError(f"{fn.__name__} needs at least one task")
    calls = [identified(member.freeze(), member.fn) for member in members]
    if options.get("id") is not None:
        identity = digest_for_id([member.arguments() for member in members])
    else:
        identity = blake2b(b"".join(call.digest() for call in calls), digest_size=16).digest()
    group: Task[Any] = Task(fn, (pack_calls(calls), *extras), identity=identity)
    if options:
        group = group.options(**options)
    if fn is groups.gather:  # A replay of it runs every member again.
        limits = [limit for it in (group, *members) if (limit := _attempts_max(it))]
        group = group.options(max_attempts=min(limits)) if limits else group
    return group.freeze(), _predecessor(group, members)


def _attempts_max(task: Task[Any]) -> int | None:
    return 1 if task.settings.get("on_stale") == "report" else task.settings.get("max_attempts")


def _predecessor(group: Task[Any], members: list[Task[Any]]) -> Handle[Any] | None:
    """A group starts and merges as one, so what its members come after, it comes after."""
    name, own = group.fn.__name__, group.settings.get("after")
    given: list[Handle[Any] | None] = [member.settings.get("after") or own for member in members]
    after = own or next(filter(None, given), None)
    if any(it is not None and it is not after for it in given):
        raise UsageError(
            f"{name} merges as one, so it can come after only one branch. "
            f"Chain those branches with after, and give the last to {name}."
        )
    if after is not None and None in given and group.fn is not groups.gather:
        raise UsageError(
            f"the tasks of {name} run from one snapshot, so give after to all of them, "
            f"or to {name} itself."
        )
    return after
