"""The runtime that `ab.open` gives: a parent of branches, and a window on the log."""

from __future__ import annotations

import warnings
from collections.abc import AsyncIterable, Callable, Coroutine, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Any, Literal, NoReturn, ParamSpec, Self, TypeVar, Unpack, overload

import msgspec

from anabranch.branch import builtin
from anabranch.branch.attempt import Attempt
from anabranch.branch.branch import Branch, HeldBranch
from anabranch.branch.parent import AsyncFunction, Function, Parent, as_task
from anabranch.branch.scope import Scope
from anabranch.branch.site import Site
from anabranch.client.handle import Handle
from anabranch.client.mapping import Mapper, Progress
from anabranch.client.remote import revisions
from anabranch.client.session import Session
from anabranch.client.snapshot import Snapshot
from anabranch.client.waiting import AWAITING, BLOCKING, Mode, drive
from anabranch.model import requests
from anabranch.model.errors import AnabranchError, LogError, TravelError, UsageError
from anabranch.model.history import EffectReport, Explanation, Revision, Stats, net_changes
from anabranch.model.outcome import ABSENT, Cause, Outcome
from anabranch.model.records import EffectRecord, Record, Stored, Totals
from anabranch.model.shipping import code
from anabranch.model.task import Call, Contract, SharedOptions, Task, freeze_arguments, held_options
from anabranch.model.validation import check_key, check_not_async, check_settings
from anabranch.model.values import codec, large

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")

# How long a runtime that is left by an exception waits for its verdicts, and then for its undos.
_HURRIED_SECONDS = 2.0


class Runtime(Parent):
    """A state, its log and the workers that run branches of it. Get one from `ab.open`."""

    def __init__(self, session: Session, site: Site, release: Callable[[bool], None]) -> None:
        self._session, self._site, self._link = session, site, session.link
        self._release: Callable[[bool], None] | None = release

    def _start(self, call: Call, after: Handle[Any] | None) -> Handle[Any]:
        handle = self._session.submit(call, after)
        self._session.make_way()
        return handle

    @overload
    def run(self, fn: Task[T], /) -> T: ...
    @overload
    def run(self, fn: AsyncFunction[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def run(self, fn: Function[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    def run(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Submit a branch and wait for its value."""
        return self.submit(fn, *args, **kwargs).result()

    @overload
    def map(
        self,
        fn: Callable[[Branch, Item], Coroutine[Any, Any, T]],
        items: Iterable[Item],
        *,
        ordered: bool = False,
        progress: Progress | bool | None = None,
        id: str | Callable[[Item], str] | None = None,
        **options: Unpack[SharedOptions],
    ) -> list[Outcome[T]]: ...
    @overload
    def map(
        self,
        fn: Callable[[Branch, Item], T],
        items: Iterable[Item],
        *,
        ordered: bool = False,
        progress: Progress | bool | None = None,
        id: str | Callable[[Item], str] | None = None,
        **options: Unpack[SharedOptions],
    ) -> list[Outcome[T]]: ...
    def map(
        self,
        fn: Callable[[Branch, Item], Any],
        items: Iterable[Item],
        *,
        ordered: bool = False,
        progress: Progress | bool | None = None,
        id: str | Callable[[Item], str] | None = None,
        **options: Unpack[SharedOptions],
    ) -> list[Outcome[Any]]:
        """Run `fn(b, item)` for each item, and give the outcomes in the items' order.

        With `ordered`, the result is that of a plain loop. `progress` is `True` for a bar, or a
        function of the number done and the total. `id` is a function of the item, or a string.
        """
        return drive(self._mapper(fn, id, ordered, options).run(items, progress, BLOCKING))

    @overload
    async def amap(
        self,
        fn: Callable[[Branch, Item], Coroutine[Any, Any, T]],
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        ordered: bool = False,
        progress: Progress | bool | None = None,
        id: str | Callable[[Item], str] | None = None,
        **options: Unpack[SharedOptions],
    ) -> list[Outcome[T]]: ...
    @overload
    async def amap(
        self,
        fn: Callable[[Branch, Item], T],
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        ordered: bool = False,
        progress: Progress | bool | None = None,
        id: str | Callable[[Item], str] | None = None,
        **options: Unpack[SharedOptions],
    ) -> list[Outcome[T]]: ...
    async def amap(
        self,
        fn: Callable[[Branch, Item], Any],
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        ordered: bool = False,
        progress: Progress | bool | None = None,
        id: str | Callable[[Item], str] | None = None,
        **options: Unpack[SharedOptions],
    ) -> list[Outcome[Any]]:
        """`map`, for async callers."""
        return await self._mapper(fn, id, ordered, options).run(items, progress, AWAITING)

    def _mapper(self, fn: Any, id: Any, ordered: bool, options: SharedOptions) -> Mapper:
        task = as_task(fn).options(**options) if options else as_task(fn)
        id = task.settings.get("id") if id is None else id
        if callable(id):
            check_not_async("map", "id", id)
        else:
            check_settings("map", {"id": id})
        return Mapper(self._session, task, id, ordered)

    def branch(self, *, tag: str | None = None, contract: Contract | None = None) -> HeldBranch:
        """A branch in the caller's hands, on the state as of now."""
        session, options = self._session, held_options(tag, contract)
        view, handle = session.pinned_view(None), session.hold()
        attempt = Attempt(Scope(self._site, handle.id, handle.id), view, view, 1)

        async def merge(mode: Mode) -> Outcome[None]:
            output = attempt.conclude(codec.encode(None), None), attempt.uses, attempt.broken
            arguments = freeze_arguments((msgspec.msgpack.encode(output),), {})
            session.submit(Call(code.pack(builtin.adopt), arguments, options), held=(handle, view))
            return await handle._ended(mode, None)

        return HeldBranch(attempt, options, merge, lambda proposal: handle.cancel())

    def snapshot(self, at: int | None = None) -> Snapshot:
        """The state at a revision, by default the newest."""
        check_settings("snapshot", {"at": at})
        return Snapshot(self._session.pinned_view(at), self._session.blobs)

    def history(self, key: str | None = None) -> list[Revision]:
        """The revisions that the log keeps, or those that wrote one key, oldest first."""
        return list(
            self._revisions(requests.Revisions(None, key=key if key is None else check_key(key)))
        )

    def watch(self, prefix: str = "", since: int | None = None) -> Iterator[Revision]:
        """The revisions after `since` that write under the prefix, until the runtime closes."""
        check_settings("watch", {"since": since})
        place = self._session.pinned_view(since)  # Compaction keeps what it has yet to yield.

        def move_on(reached: int) -> None:
            nonlocal place
            if reached > place.revision:
                with suppress(AnabranchError):  # Below the floor, the old pin has to serve.
                    place = self._session.pinned_view(reached)

        asked = requests.Revisions(place.revision, prefix=check_key(prefix, "prefix"), wait=True)
        return self._revisions(asked, move_on)

    def _revisions(
        self, asked: requests.Revisions, on_page: Callable[[int], None] | None = None
    ) -> Iterator[Revision]:
        return (Revision.of(it, self._load) for it in revisions(self._link, asked, on_page))

    def diff(self, a: int, b: int) -> dict[str, tuple[Any, Any]]:
        """For each key that differs between two revisions, its value at `a` and at `b`."""
        for revision in a, b:
            check_settings("diff", {"revision": revision})
        changes = net_changes(
            revisions(self._link, requests.Revisions(min(a, b), max(a, b))), a > b
        )
        return {key: (self._load(then), self._load(now)) for key, (then, now) in changes.items()}

    def revert(self, revision: int) -> Outcome[None]:
        """Roll one revision back, in a new one. Asked again, it gives the same outcome.

        Only a merge is final, though: once what stood in its way has been reverted, it goes ahead.
        """
        check_settings("revert", {"revision": revision})
        if not revision:
            raise UsageError("revision 0 is the initial state. Revert a revision from 1 on.")
        # No arguments have this identity, so a user's branch cannot pass for it under any id.
        task: Task[None] = Task(builtin.revert, (revision,), identity=b"revert")
        outcome = self.submit(task.options(id=f"anabranch.revert-{revision}")).outcome()
        if isinstance(outcome.error, UsageError):
            raise outcome.error
        return outcome

    def compact(self, keep: int | None = None) -> None:
        """Bump the epoch. With `keep`, drop all history but the last `keep` revisions."""
        check_settings("compact", {"keep": keep})
        self._link.ask(requests.Compact(keep), object)

    def stats(self) -> Stats:
        """What has merged, been replayed and been spent, over the whole life of the log."""
        return Stats.of(self._link.ask(requests.GetTotals(), Totals))

    def explain(self, branch_id: str) -> Explanation:
        """Each attempt of a branch that has ended: its causes, its steps and their cost."""
        records = self._link.ask(requests.Explain(check_key(branch_id, "branch id")), list[Record])
        if not records:
            raise UsageError(
                f"the log has no branch {branch_id!r}. It has not ended yet, or was compacted away."
            )
        return Explanation.of(records, partial(Cause.of, blobs=self._session.blobs))

    def effects(self, status: Literal["pending", "dead"] | None = None) -> list[EffectReport]:
        """The effects and undos that have not succeeded yet."""
        check_settings("effects", {"status": status})
        found = self._link.ask(requests.GetEffects(), list[EffectRecord])
        return [EffectReport.of(effect) for effect in found if status in (None, effect.status)]

    def retry_effects(self) -> int:
        """Try the dead effects and undos again. Gives their number."""
        return self._link.ask(requests.RetryEffects(self._session.job), int)

    def _load(self, stored: Stored) -> Any:
        return ABSENT if stored is None else large.load(stored, self._session.blobs)

    def close(self) -> None:
        """Wait for the submitted branches and their effects, then stop the workers."""
        drive(self._close(BLOCKING, hurried=False))

    async def aclose(self) -> None:
        await self._close(AWAITING, hurried=False)

    def shutdown(self) -> None:
        """Close, and end the coordinator even if it has a name."""
        drive(self._close(BLOCKING, hurried=False, shutdown=True))

    async def _close(self, mode: Mode, *, hurried: bool, shutdown: bool = False) -> None:
        release, self._release, session = self._release, None, self._session
        if release is None:
            return
        was_sound = session.error is None
        try:
            if not hurried:
                session.cancel_all(held_only=True)
                await mode.wait(session.all_ended())
                await mode.wait(session.leave(at_once=False))
        finally:
            try:
                if not session.left.is_set:
                    await self._hurry(mode)
            finally:
                await mode.call(release, shutdown)
        _report(session.undone_effects)
        if session.error is not None and not hurried:
            if session.unfinished:
                raise session.error
            if was_sound and isinstance(cause := session.error.__cause__, LogError):
                raise cause  # Closing met it first, so no other call has told of it.

    async def _hurry(self, mode: Mode) -> None:
        session = self._session
        session.cancel_all(held_only=False)
        await mode.wait(session.all_ended(), _HURRIED_SECONDS)
        if not await mode.wait(session.leave(at_once=False), _HURRIED_SECONDS):
            await mode.wait(session.leave(at_once=True), _HURRIED_SECONDS / 2)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        drive(self._close(BLOCKING, hurried=error is not None))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        await self._close(AWAITING, hurried=error is not None)

    def __repr__(self) -> str:
        state = f"{len(self._session.unfinished)} unfinished" if self._release else "closed"
        return f"<Runtime {self._session.job}: {state}>"

    def __reduce__(self) -> NoReturn:
        raise TravelError("a runtime stays in its driver. Inside a branch, use b.submit.")


def _report(effects: list[EffectRecord]) -> None:
    for status, remedy in (
        ("dead", "Open the log again and call rt.retry_effects()."),
        ("pending", "They resume when the log is next opened."),
    ):
        if left := [effect for effect in effects if effect.status == status]:
            named = "; ".join(
                f"{it.name} of {it.branch!r} ({it.error or 'not run'})" for it in left[:5]
            )
            message = (
                f"the runtime closed with {len(left)} {status} effects or undos: {named}. {remedy}"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=5)
