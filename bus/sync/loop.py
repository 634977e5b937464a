"""An event loop that still works while the interpreter exits.

Python stops every ThreadPoolExecutor as soon as the main thread ends. Other threads may go on using
the bus after that, and closing it needs the ledger too, so this loop uses daemon threads instead.
"""

import asyncio
import selectors
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from bus.ledger.committer import Committer

T = TypeVar("T")


class Worker(ThreadPoolExecutor):
    """One daemon thread."""

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._work, name=name, daemon=True)
        self.thread.start()

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        done: Future[T] = Future()
        self._jobs.put(partial(_settle, done, partial(function, *args, **kwargs)))
        return done

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            job()


class Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._watched = selectors.DefaultSelector()
        self.ledger_threads: list[threading.Thread] = []
        super().__init__(self._watched)

    def descriptors(self) -> list[int]:
        """Its sockets and pipes."""
        return list(map(int, self._watched.get_map() or ()))  # type: ignore[arg-type]

    def run_in_executor(  # type: ignore[override]
        self, executor: Any, func: Callable[..., T], *args: Any
    ) -> asyncio.Future[T]:
        if executor is None:
            return asyncio.wrap_future(_in_a_thread(partial(func, *args)), loop=self)
        ledger = getattr(func, "__self__", None)
        if isinstance(ledger, Committer) and not isinstance(executor, Worker):  # It is opening.
            executor = ledger._thread = Worker("bus-ledger")
            self.ledger_threads.append(executor.thread)
        return super().run_in_executor(executor, func, *args)


def _in_a_thread(work: Callable[[], T]) -> Future[T]:
    done: Future[T] = Future()
    try:
        threading.Thread(target=_settle, args=(done, work), name="bus-worker", daemon=True).start()
    except RuntimeError:  # Python 3.12 starts no thread in an exit handler.
        _settle(done, work)
    return done


def _settle(done: Future[T], work: Callable[[], T]) -> None:
    if done.set_running_or_notify_cancel():
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)
