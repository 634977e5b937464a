"""Asyncio tasks that have an owner, and whose failures are logged."""

import asyncio
import logging
from collections.abc import Coroutine
from contextvars import Context
from typing import Any, TypeVar

log = logging.getLogger("bus")
T = TypeVar("T")


class Background:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        # An empty context: the task must not inherit the step or handler that set it off.
        task = asyncio.get_running_loop().create_task(work, context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._done)
        return task

    async def finish(self, timeout: float) -> None:
        """Wait for the tasks to end by themselves, for a while."""
        give_up = asyncio.get_running_loop().time() + timeout
        while self._tasks and (left := give_up - asyncio.get_running_loop().time()) > 0:
            await asyncio.wait(self._tasks, timeout=left)

    async def cancel(self, patience: float = 2) -> None:
        for task in self._tasks:
            task.cancel()
        await self.finish(patience)

    def _done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("background work failed: %s", task.get_coro(), exc_info=error)


async def within(seconds: float, future: asyncio.Future[T]) -> T:
    """A lighter `asyncio.timeout`, for a future that nobody else awaits."""
    if future.done():
        return await future
    timer = future.get_loop().call_later(seconds, _time_out, future)
    try:
        return await future
    finally:
        timer.cancel()


def _time_out(future: asyncio.Future[Any]) -> None:
    if not future.done():
        future.set_exception(TimeoutError())


async def happens(event: asyncio.Event, seconds: float | None) -> bool:
    try:
        async with asyncio.timeout(seconds):
            await event.wait()
    except TimeoutError:
        return False
    return True


def unwatched(future: asyncio.Future[T]) -> asyncio.Future[T]:
    """Mark a future whose error is reported some other way, so asyncio does not log it too."""
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future
