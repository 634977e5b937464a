"""Many agents in a team, and several replicas of one."""

import asyncio
import time

from benchmarks.figures import Figure, expect
from benchmarks.lab import Lab, Team, echoed, milliseconds
from benchmarks.processes import Meter, Process
from bus.testing import PrivatePostgres

PROCESSES = 4
REPLICAS = 4
TASKS_EACH = 5


async def agents(lab: Lab, count: int) -> list[Figure]:
    """A team in four processes: it starts, is listed, answers tasks, and idles beside one more."""
    team, names = lab.team(), [f"member-{n:04}" for n in range(count)]
    shares = [share for n in range(PROCESSES) if (share := names[n::PROCESSES])]
    lab.show("starting", 0)
    crowd = [_start_crowd(team, share) for share in shares]
    meter = Meter(*crowd)
    for process, share in zip(crowd, shares, strict=True):
        await process.says(" is ready ", times=len(share))
    figures = meter.figures("starting")

    async def ask(number: int) -> None:
        name = names[number % count]
        expect(await bus.ask(name, str(number)), f"{name}: {number}", "the answer")

    began = time.monotonic()
    async with team.caller() as bus:
        listed = [agent.name for agent in await bus.directory() if agent.live]
        figures.append(Figure("connect and list: time", time.monotonic() - began, "s", grows=True))
        expect(listed, names, "the live agents")
        meter = Meter(*crowd)
        await lab.each("asking", TASKS_EACH * count, ask)
        figures += meter.figures(f"{TASKS_EACH} tasks each")
        by_skill = [await milliseconds(bus.ask("skill:crowd")) for _ in range(20)]
        figures.append(Figure("a task by skill: fastest", min(by_skill), "ms", grows=True))
    lone, seconds = await team.serve("echo"), lab.scaled(30)
    lab.show("idling", 0)
    alone, *loads = await asyncio.gather(*(p.share_of_a_core(seconds) for p in (lone, *crowd)))
    return [
        *figures,
        Figure("idle: CPU for each agent", sum(loads) / count, "% of a core", at_most=1),
        Figure("idle: CPU of one more, which hears them", alone, "% of a core", grows=True),
    ]


def _start_crowd(team: Team, names: list[str]) -> Process:
    for name in names:
        team.owns_queues_of(name)
    return team.command("run", "benchmarks.crowd", CROWD=" ".join(names))


async def replicas_sqlite(lab: Lab, tasks: int) -> list[Figure]:
    """One replica, then four, on SQLite: 50 ms handlers at concurrency 2, this many tasks each."""
    return await _replicas(lab.team(), tasks)


async def replicas_postgres(lab: Lab, tasks: int) -> list[Figure]:
    """The same, with the replicas' ledger in a private PostgreSQL."""
    lab.show("starting PostgreSQL", 0)
    with PrivatePostgres(lab.folder / "postgres") as server:
        team = lab.team()
        team.agents_ledger = server.url
        return await _replicas(team, tasks)


async def _replicas(team: Team, tasks: int) -> list[Figure]:
    async def rate(stage: str, count: int) -> float:
        began = time.monotonic()
        await team.lab.each(stage, count, lambda n: echoed(bus, str(n), "napper"))
        return count / (time.monotonic() - began)

    replicas = [await team.serve("napper")]
    async with team.caller() as bus:
        await rate("warming up", 4)
        one = await rate("one replica", tasks)
        replicas += await asyncio.gather(*(team.serve("napper") for _ in range(REPLICAS - 1)))
        await rate("warming up", 4 * REPLICAS)
        before = sum(replica.cpu for replica in replicas)
        four = await rate("four replicas", tasks * REPLICAS)
        cpu = sum(replica.cpu for replica in replicas) - before
    return [
        Figure("one replica", one, "tasks/s"),
        Figure("four replicas", four, "tasks/s"),
        Figure("four to one", four / one, "times", at_least=3.5),
        Figure("replicas' CPU for a task", 1000 * cpu / (tasks * REPLICAS), "ms"),
        Figure("peak memory", max(replica.peak for replica in replicas), "MB", grows=True),
    ]
