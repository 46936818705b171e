"""`map`: many branches of one function, with only so many out at once."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from anabranch.client.session import Session, Submitted
from anabranch.client.waiting import BLOCKING, Latch, Mode
from anabranch.model.errors import UsageError
from anabranch.model.outcome import Outcome
from anabranch.model.task import NO_OPTIONS, Call, Task, digest_for_id, freeze_arguments
from anabranch.model.validation import check_answer, check_key, check_settings

Progress = Callable[[int, int | None], object]

# Enough to keep every stage of the pipeline busy with the quickest branches.
_WINDOW_BRANCHES = 8192
_WINDOW_BYTES = 64 * 2**20
_BREATHE_EVERY = 256


class Mapper:
    def __init__(
        self,
        session: Session,
        task: Task[Any],
        id: str | Callable[[Any], str] | None,
        ordered: bool,
    ) -> None:
        self._session, self._task, self._id = session, task, id
        self._call = task.freeze()
        self._after = task.settings.get("after")
        if ordered and self._after is not None:
            raise UsageError("an ordered map cannot take after=. Wait for that branch first.")
        self._lane = session.new_id() if ordered else None
        self._least_window = 2 * session.settings.concurrency
        self._handles: list[Submitted[Any]] = []
        self._bytes = self._ended = self._told = self._wake_at = 0
        self._news = Latch()
        self._progress: Progress | None = None
        self._total: int | None = None

    async def run(
        self,
        items: Iterable[Any] | AsyncIterable[Any],
        progress: Progress | bool | None,
        mode: Mode,
    ) -> list[Outcome[Any]]:
        check_settings("map", {"progress": progress})
        self._total = len(items) if isinstance(items, Sized) else None
        try:
            with _reporter(progress, self._call.code.name) as self._progress:
                if isinstance(items, AsyncIterable) and mode is not BLOCKING:
                    async for item in items:
                        if self._submit(item):
                            await self._make_room(mode)
                else:
                    for item in _iterable(items):
                        if self._submit(item):
                            await self._make_room(mode)
                await self._wait_for(len(self._handles), mode)
        except BaseException as error:
            if not isinstance(error, Exception):  # Interrupted or cancelled.
                for handle in self._handles:
                    self._session.cancel(handle, leaving=True)
            raise
        return [handle.outcome() for handle in self._handles]

    def _submit(self, item: Any) -> bool:
        """Whether it is time to look at the window."""
        task, template = self._task, self._call
        args = (*task.args, item)
        call = Call(template.code, freeze_arguments(args, task.kwargs), template.options)
        if self._id is not None:
            digest = digest_for_id(task.arguments(item))
            id = self._id(item) if callable(self._id) else f"{self._id}:{digest_for_id(item).hex()}"
            call.options = replace(call.options or NO_OPTIONS, id=check_key(id, "branch id"))
            call.options.arguments = digest
        with self._session.lock:
            handle = self._session.submit(call, self._after, self._lane)
            if handle.on_end is None:
                handle.on_end = self._count
            elif latch := handle._poll():  # An id that was submitted twice has one handle.
                latch.subscribe(self._count)
        self._session.make_way()
        self._handles.append(handle)
        self._bytes += len(call.arguments)
        count, big = len(self._handles), len(call.arguments) > _WINDOW_BYTES // _WINDOW_BRANCHES
        return big or self._progress is not None or not count % _BREATHE_EVERY

    async def _make_room(self, mode: Mode) -> None:
        submitted = len(self._handles)
        window = min(_WINDOW_BRANCHES, _WINDOW_BYTES * submitted // self._bytes)
        window = max(window, self._least_window)
        full = submitted - self._ended >= window
        await self._wait_for(submitted - window * 3 // 4 if full else 0, mode)
        await mode.breathe()

    async def _wait_for(self, count: int, mode: Mode) -> None:
        while True:
            with self._session.lock:
                ended, self._news = self._ended, Latch()
                self._wake_at = ended + 1 if self._progress else count
            if self._session.error is not None:
                self._session.check_open()
            while self._progress is not None and self._told < ended:
                self._told += 1
                # It may well return a task or a handle, which runs without being awaited.
                if inspect.iscoroutine(answer := self._progress(self._told, self._total)):
                    check_answer(answer, "`progress`")
            if ended >= count:
                return
            await mode.wait(self._news)

    def _count(self) -> None:
        self._ended += 1
        if self._ended == self._wake_at:
            self._news.set()


def _iterable(items: Any) -> Any:
    if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
        raise UsageError(
            f"map takes an iterable of items, and amap an async one too, not {items!r:.80}"
        )
    return items


@contextmanager
def _reporter(progress: Progress | bool | None, name: str) -> Iterator[Progress | None]:
    if progress is not True:
        yield progress or None
        return
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn
    from rich.progress import Progress as Bar

    with Bar(*Bar.get_default_columns(), MofNCompleteColumn()) as bar:
        row = bar.add_task(escape(name), total=None)
        yield lambda done, total: bar.update(row, completed=done, total=total)
