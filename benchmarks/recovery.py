"""How long recovery takes."""

import asyncio
import signal
import statistics
import time

from benchmarks.figures import Figure, Wrong, expect
from benchmarks.lab import Lab, Team
from bus import Bus, Handle


async def recovery(lab: Lab, rounds: int) -> list[Figure]:
    """One task is handed on through a restart, a kill and a freeze; then a tree is canceled."""
    times: dict[str, list[float]] = {}
    for done in range(rounds):
        lab.show("recovering", done / rounds)
        team = lab.team()
        async with team.caller() as bus:
            for case, seconds in (await _cases(team, bus)).items():
                times.setdefault(case, []).append(seconds)
    return [
        Figure(f"{case}: {name}", summary(seconds), "s")
        for case, seconds in times.items()
        for name, summary in (("median", statistics.median), ("worst", max))
    ]


async def _cases(team: Team, bus: Bus) -> dict[str, float]:
    times = {}
    worker, lead = await asyncio.gather(team.serve("worker"), team.serve("lead"))
    await _progress(handle := await bus.delegate("worker"))
    worker.kill()
    worker = team.start("worker")
    await _progress(handle, f" {worker.pid}")
    times["a new process, until a killed one's task runs"] = time.monotonic() - worker.began

    # A frozen process looks like one that has died on another machine.
    for blow in signal.SIGKILL, signal.SIGSTOP:
        replica = await team.serve("worker")
        began = time.monotonic()
        worker.kill() if blow is signal.SIGKILL else worker.signal(blow)
        await _progress(handle, f" {replica.pid}")
        times[f"{blow.name}, until the task runs in a replica"] = time.monotonic() - began
        worker.kill()
        worker = replica
    await handle.cancel()

    times["cancel, until a root and two children have ended"] = await _cancel(bus)
    began = time.monotonic()
    async with team.caller() as newcomer:
        listed = [agent.name for agent in await newcomer.directory()]
        times["connect(), until the team is listed"] = time.monotonic() - began
    expect(listed, ["lead", "worker"], "the team")
    worker.kill()
    lead.kill()
    return times


async def _cancel(bus: Bus) -> float:
    """One child is running, and the other is queued."""
    root = await bus.delegate("lead")
    children = [await bus.handle(one, scope="team") for one in (await _progress(root)).split()]
    began = time.monotonic()
    ended = await asyncio.gather(root.cancel(), *(child.wait() for child in children))
    expect([status.state for status in ended], ["canceled"] * 3, "the states")
    return time.monotonic() - began


async def _progress(handle: Handle, ending: str = "") -> str:
    async for update in handle.updates():
        if update.text and update.text.endswith(ending):
            return update.text
    raise Wrong("the task ended without saying where it runs")
