"""Working with a long history. Real tasks are run, and then their rows are copied in SQL."""

import asyncio
import contextlib
import hashlib
import sqlite3
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.figures import Figure, expect
from benchmarks.lab import Lab, echoed, milliseconds, per_second, until
from benchmarks.processes import MB, Meter
from bus import Bus

REAL_TASKS = 1000
LOOKUPS = 100
# For each table that a finished task has rows in, the column that begins with the task's id.
_ID_COLUMNS = {
    "bus_tasks": "id",
    "bus_calls": "id",
    "bus_bodies": "record",
    "bus_updates": "record",
}
_ROOMY = "PRAGMA cache_size = -500000"  # In KiB.
_COPY = "c0b1ed00"  # Ends the id of each copy.


async def ledger(lab: Lab, tasks: int) -> list[Figure]:
    """With this many finished tasks in the agent's ledger and the caller's: start, work, prune."""
    team, real = lab.team(), min(REAL_TASKS, tasks // 2)
    agent = await team.serve("echo")
    async with team.caller() as bus:
        handles = await lab.each(
            "running", real, lambda n: bus.delegate("echo", str(n), key=str(n))
        )
        await lab.each("running", real, lambda n: handles[n].result())
        young = await _rate(bus, lab, "on a young ledger")
    await agent.stop()
    files = sorted(Path(team.ledger).glob("*.sqlite3"))
    ids = [handle.id for handle in handles]
    await asyncio.gather(*(asyncio.to_thread(_fill, file, ids, tasks, lab.show) for file in files))
    size = max(file.stat().st_size for file in files) / MB

    agent = await team.serve("echo")
    figures = [
        Figure("the larger ledger", size, "MB", grows=True),
        Figure("from `bus run` until ready", time.monotonic() - agent.began, "s", grows=True),
    ]
    async with team.caller() as bus, team.caller("stranger") as stranger:
        await _rate(bus, lab, "warming up")
        old = await _rate(bus, lab, "on the old ledger")
        figures += [young, old, *await _lookups(bus, stranger, ids[:LOOKUPS])]
        lab.show("idling", 0)
        idle = await agent.share_of_a_core(lab.scaled(20))
        figures.append(Figure("idle: CPU", idle, "% of a core", at_most=1))
    await agent.stop()

    lab.show("expiring", 0)
    await asyncio.gather(*(asyncio.to_thread(_expire_copies, file) for file in files))
    agent = await team.serve("echo")
    meter = Meter(agent)
    async with team.caller() as bus:
        figures.append(await _rate(bus, lab, "while pruning"))
        await until(lambda: not any(map(_has_expired_rows, files)), every=0.1)
        figures += meter.figures("pruning")
        expect(await (await bus.handle(ids[0])).result(), "0", "a task that has not expired")
    expect([_copies_in(file) for file in files], [0, 0], "the copies that are left")
    return figures


async def _rate(bus: Bus, lab: Lab, when: str) -> Figure:
    lab.show(when, 0)
    rate = await per_second(lambda n: echoed(bus, str(n)), 3 * max(lab.scale, 0.05))
    return Figure(f"throughput {when}", rate, "tasks/s")


async def _lookups(bus: Bus, stranger: Bus, ids: list[str]) -> list[Figure]:
    async def by_key(number: int) -> None:
        handle = await bus.delegate("echo", str(number), key=str(number))
        expect((handle.id, await handle.result()), (ids[number], str(number)), "the same task")

    async def by_id(number: int) -> None:
        handle = await stranger.handle(ids[number], scope="team")
        expect(await handle.result(), str(number), "the stored result")

    figures = []
    for name, look_up in ("by key, at its caller", by_key), ("by id, from another caller", by_id):
        times = [await milliseconds(look_up(number)) for number in range(len(ids))]
        figures.append(
            Figure(f"an old task {name}: p50", statistics.median(times), "ms", grows=True)
        )
    return figures


def _open(file: Path) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(sqlite3.connect(file, isolation_level=None, timeout=60))


def _fill(file: Path, ids: list[str], tasks: int, show: Callable[[str, float], None]) -> None:
    with _open(file) as database:
        database.executescript(f"{_ROOMY}; BEGIN")
        database.create_function("copied", 2, _copied, deterministic=True)
        database.execute("CREATE TEMP TABLE wanted (id TEXT PRIMARY KEY)")
        database.executemany("INSERT INTO wanted VALUES (?)", [(one,) for one in ids])
        inserts = []
        for table, key in _ID_COLUMNS.items():
            originals = f"SELECT * FROM {table} WHERE substr({key}, 1, 36) IN wanted"
            database.execute(f"CREATE TEMP TABLE real_{table} AS {originals}")
            columns = [row[1] for row in database.execute(f"PRAGMA table_info({table})")]
            values = ", ".join(f"copied({key}, ?)" if name == key else name for name in columns)
            inserts.append(f"INSERT INTO {table} SELECT {values} FROM real_{table}")
        copies = range(1, tasks // len(ids))
        for copy in copies:
            show("copying rows", copy / copies.stop)
            for insert in inserts:
                database.execute(insert, (copy,))
        database.commit()
    expect(_copies_in(file), len(copies) * len(ids), f"the copies in {file.name}")


def _copied(record: str, copy: int) -> str:
    """Spread as real ids are, so that the indexes are as scattered."""
    digits = hashlib.sha1(f"{record[:36]}{copy}".encode(), usedforsecurity=False).hexdigest()
    groups = digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:24] + _COPY
    return "-".join(groups) + record[36:]


def _copies_in(file: Path) -> int:
    with _open(file) as database:
        counts = (
            f"SELECT count(*) FROM {t} WHERE id LIKE '%{_COPY}'" for t in ("bus_tasks", "bus_calls")
        )
        return sum(database.execute(count).fetchone()[0] for count in counts)


def _expire_copies(file: Path) -> None:
    with _open(file) as database:
        database.execute(_ROOMY)
        for table in ("bus_tasks", "bus_calls"):
            database.execute(f"UPDATE {table} SET expires_at = rowid WHERE id LIKE '%{_COPY}'")


def _has_expired_rows(file: Path) -> bool:
    with _open(file) as database:
        queries = (
            f"SELECT 1 FROM {t} WHERE expires_at < ? LIMIT 1" for t in ("bus_tasks", "bus_calls")
        )
        return any(database.execute(query, (time.time(),)).fetchall() for query in queries)
