"""What a fork needs of a connection's ledgers and files.

SQLite tracks its locks per process. A child that inherited an open database would believe that it
held its parent's locks, even on connections of its own, and could lose commits. So the parent shuts
its databases for the moment of the fork. All else stays open, and the child drops its copies.
"""

import asyncio
import contextlib
import os
import threading
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import partial

from bus.background import unwatched
from bus.ledger.sqlite import SqliteDriver
from bus.runtime.connection import Bus, session_of
from bus.runtime.participant import Participant
from bus.transactions.tx import Tx


def participants_of(bus: Bus) -> list[Participant]:
    """Each one with an open ledger listens for its session's reconnections."""
    sessions = [session_of(one) for one in bus._teams.values()]
    listeners = [call for session in sessions for call in session.transport.on_reconnect]
    owners = (getattr(call, "__self__", None) for call in listeners)
    return [owner for owner in owners if isinstance(owner, Participant)]


@contextlib.asynccontextmanager
async def database_shut(participant: Participant) -> AsyncIterator[None]:
    """Both connections to a SQLite ledger are closed within the block. Transactions wait."""
    driver, lease = participant.ledger._driver, participant._lease
    if not isinstance(driver, SqliteDriver):
        yield
        return
    loop, shut, over = asyncio.get_running_loop(), asyncio.Event(), threading.Event()

    def stand_aside(tx: Tx) -> None:
        for row in tx.store.processes():
            if row.id == lease.row.id:  # Frequent forks leave the lease's thread no time for this.
                tx.store.update(row, beat=row.beat + 1)
        driver.commit()
        driver.close()
        loop.call_soon_threadsafe(shut.set)
        over.wait()
        driver.connect()
        driver.begin()

    assert lease._thread
    try:
        lease._stopping.set()
        await asyncio.to_thread(lease._thread.join)
        unwatched(participant.transact(stand_aside, alone=True))
        await shut.wait()
        yield
    finally:
        over.set()
        lease._stopping.clear()
        if not lease._thread.is_alive():
            on_loop = loop.call_soon_threadsafe
            lease.start(
                partial(on_loop, participant._on_dead),  # type: ignore[arg-type]
                partial(on_loop, participant._on_lost),  # type: ignore[arg-type]
            )


def descriptors_of(participant: Participant) -> Iterator[int]:
    """Its lock file, and its sockets to PostgreSQL."""
    lease = participant._lease
    drivers = (lease._driver, participant.ledger._driver)
    servers = [getattr(one, "_db", None) for one in drivers if not isinstance(one, SqliteDriver)]
    for file in (lease._lock, *servers):
        if file and not file.closed:
            yield file.fileno()


def let_go(descriptors: Iterable[int]) -> None:
    """Drop a child's copies, which would keep a dead parent's locks and consumers alive.

    The numbers stay taken, since the parent's objects in this process still point at them.
    """
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in descriptors:
        os.dup2(nothing, descriptor, inheritable=False)
    os.close(nothing)
