"""Group commit: all the transactions asked for meanwhile share one write to disk."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from bus.background import Background, happens, unwatched
from bus.errors import SetupError, Unreachable
from bus.ledger.driver import Driver, StorageFault
from bus.ledger.schema import migrate
from bus.ledger.store import Store
from bus.worker import Worker

log = logging.getLogger("bus")
MAX_BATCH = 32  # Larger ones cost less, but then caller and agent take turns to be idle.
LINGER = 0.1
_RETRY_AFTER = 0.25
_CROWDED = 1.5  # Awaited jobs in a batch. Past it, the loop has better things to do than wait.
_QUICK_DISK = 0.003  # A commit holds the event loop no longer than this.


class Batch(Protocol):
    store: Store

    def seal(self) -> None:
        """Last writes, before the commit."""

    def committed(self) -> None:
        """Effects, on the event loop, once the commit is on disk."""


B = TypeVar("B", bound=Batch)
T = TypeVar("T")
_Job = tuple[Callable[[B], Any], "asyncio.Future[Any] | None"]
_Outcome = tuple[Any, Exception | None]


@dataclass(frozen=True)
class _Alone:
    job: Callable[[Any], Any]

    def __call__(self, batch: Any) -> Any:
        return self.job(batch)


class Committer(Generic[B]):
    """A job may be run again after a rollback, so it acts only through its batch."""

    def __init__(self, driver: Driver, new_batch: Callable[[Store], B]) -> None:
        self.driver = driver
        self._new_batch = new_batch
        self.worker = Worker("bus-ledger")
        self._jobs: deque[_Job[B]] = deque()
        self._wanted = asyncio.Event()
        self._idle = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._background = Background()
        self._connected = self._closed = False
        self._crowd = 1.0  # A running mean of the awaited jobs in a batch.
        self.problem: str | None = None

    async def open(self) -> str:
        """Returns the ledger's id."""
        try:
            ledger_id = await self._off_loop(self._prepare)
        except BaseException:
            self._closed = True
            self.worker.stop()
            raise
        # When the loop cancels all its tasks at once, nothing may go on waiting for this one.
        self._background.spawn(self._serve()).add_done_callback(lambda _: self._refuse_jobs())
        self._connected = True
        return ledger_id

    def transact(self, job: Callable[[B], T], *, alone: bool = False) -> asyncio.Future[T]:
        """Run a job in a transaction. While the database is away, it waits.

        An application's code runs `alone`: off the loop, and where its failure undoes no other job.
        """
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        if self._closed:
            unwatched(done).set_exception(self._gone())
        else:
            self._add(_Alone(job) if alone else job, done)
            self._wanted.set()
        return done

    def later(self, job: Callable[[B], object]) -> None:
        """For bookkeeping that nobody awaits: it rides with the next commit, or goes soon."""
        if not self._closed:
            self._add(job, None)
            self._timer = self._timer or asyncio.get_running_loop().call_later(LINGER, self._ring)

    async def close(self, patience: float) -> None:
        if not self._connected:
            return
        self._connected = False
        self._wanted.set()
        await happens(self._idle, patience if self.problem is None else 0)
        await self._background.cancel()
        closing = unwatched(self._off_loop(self.driver.close))
        if not (await asyncio.wait([closing], timeout=patience))[0]:
            self.driver.close()  # The thread waits for a server that is away; this frees it.
        self.worker.stop()

    def _refuse_jobs(self) -> None:
        self._closed = True
        self._idle.set()
        while self._jobs:
            if (done := self._jobs.popleft()[1]) and not done.done():
                unwatched(done).set_exception(self._gone())

    def _add(self, job: Callable[[B], Any], done: "asyncio.Future[Any] | None") -> None:
        self._jobs.append((job, done))
        self._idle.clear()

    def _ring(self) -> None:
        self._timer = None
        self._wanted.set()

    def _prepare(self) -> str:
        self.driver.check()
        self.driver.connect()
        try:
            self.driver.begin()
            ledger_id = migrate(self.driver)
            self.driver.commit()
        except (StorageFault, SetupError) as error:
            self.driver.close()
            if isinstance(error, SetupError):
                raise
            problem = f"cannot use the ledger {self.driver.label}: {error}"
            raise SetupError(problem, code="ledger_unusable") from None
        return ledger_id

    async def _serve(self) -> None:
        while True:
            if not self._jobs:
                self._idle.set()
            await self._wanted.wait()
            jobs = self._next_batch()
            self._crowd += (sum(done is not None for _, done in jobs) - self._crowd) / 8
            if not self._jobs:
                self._wanted.clear()
            if not jobs:
                continue
            try:
                batch, outcomes = await self._commit(jobs)
            except asyncio.CancelledError:
                self._jobs.extendleft(reversed(jobs))
                raise
            except Exception as fault:
                await self._off_loop(self.driver.rollback)
                self._jobs.extendleft(reversed(jobs))
                self._wanted.set()
                self._report(fault)
                await asyncio.sleep(_RETRY_AFTER)
            else:
                self._deliver(batch, jobs, outcomes)
                await asyncio.sleep(0)  # Let those just woken add to the next batch.

    def _next_batch(self) -> list[_Job[B]]:
        jobs: list[_Job[B]] = []
        while self._jobs and len(jobs) < MAX_BATCH:
            if type(self._jobs[0][0]) is _Alone:
                return jobs or [self._jobs.popleft()]
            jobs.append(self._jobs.popleft())
        return jobs

    async def _commit(self, jobs: list[_Job[B]]) -> tuple[B, list[_Outcome]]:
        failed: dict[int, Exception] = {}
        while True:
            # Local statements take microseconds, and in a thread each would queue for the GIL.
            # The wait for the disk, or for a lock, always happens off the loop.
            if type(jobs[0][0]) is _Alone or not self.driver.begin_at_once():
                ran = await self._off_loop(lambda: self._whole(jobs, failed))
            elif ran := self._run(jobs, failed):
                if ran[0].store.writes:
                    await self._write_out()
                else:
                    self.driver.commit()
            if ran:
                return ran

    async def _write_out(self) -> None:
        writing = self.worker.submit(self.driver.commit)
        if self._crowd < _CROWDED:  # Standing by for a moment is quicker than being woken.
            with contextlib.suppress(TimeoutError):
                return writing.result(_QUICK_DISK)
        await asyncio.wrap_future(writing)

    def _whole(
        self, jobs: list[_Job[B]], failed: dict[int, Exception]
    ) -> tuple[B, list[_Outcome]] | None:
        self.driver.begin()
        if ran := self._run(jobs, failed):
            self.driver.commit()
        return ran

    def _run(
        self, jobs: list[_Job[B]], failed: dict[int, Exception]
    ) -> tuple[B, list[_Outcome]] | None:
        """`None` means rolled back: a job raised after writing, and the rest must run again."""
        batch = self._new_batch(Store(self.driver))
        outcomes: list[_Outcome] = []
        for index, (job, _) in enumerate(jobs):
            writes = batch.store.writes
            try:
                outcomes.append((None, failed[index]) if index in failed else (job(batch), None))
            except StorageFault:
                raise
            except Exception as error:
                if batch.store.writes != writes:
                    failed[index] = error
                    self.driver.rollback()
                    return None
                outcomes.append((None, error))
        batch.seal()
        return batch, outcomes

    def _deliver(self, batch: B, jobs: list[_Job[B]], outcomes: list[_Outcome]) -> None:
        if self.problem:
            log.warning("the ledger %s works again", self.driver.label)
            self.problem = None
        batch.committed()
        for (_, done), (value, error) in zip(jobs, outcomes, strict=True):
            if done is None:
                if error:
                    log.error("a ledger transaction failed", exc_info=error)
            elif not done.done():
                done.set_exception(error) if error else done.set_result(value)

    def _report(self, fault: Exception) -> None:
        problem = f"cannot write to the ledger {self.driver.label}: {fault}"
        if problem != self.problem:
            unexpected = not isinstance(fault, StorageFault)
            log.error("%s; work waits until it can", problem, exc_info=unexpected)
        self.problem = problem

    def _gone(self) -> Unreachable:
        return Unreachable(self.problem or "the connection is closed; use it inside `async with`")

    def _off_loop(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(self.worker.submit(work))
