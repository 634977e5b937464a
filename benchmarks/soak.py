"""A steady load for a long time, under which nothing may pile up."""

import asyncio
import statistics
import time
from pathlib import Path

import psutil

from benchmarks.figures import Figure, expect
from benchmarks.lab import Lab
from benchmarks.processes import MB
from bus import Bus

KEPT = "deadline=10,retention=5"
ROUNDS_A_SECOND = 10
FLAT = 1.1
_SAMPLES = 60
_OPEN_ROUNDS = 16


async def soak(lab: Lab, seconds: int) -> list[Figure]:
    """Ten times a second: a tree of four tasks, a task of steps, a question and a request."""
    team = lab.team(KEPT)
    agents = await asyncio.gather(*map(team.serve, ("parent", "echo", "stepper", "asker")))
    samples: list[tuple[float, ...]] = []

    async def sample() -> None:
        while True:
            ledgers = sum(file.stat().st_size for file in Path(team.ledger).glob("*.sqlite3*"))
            caller = psutil.Process().memory_info().rss
            samples.append((sum(agent.memory for agent in agents), caller / MB, ledgers / MB))
            await asyncio.sleep(seconds / _SAMPLES)

    async def paced(number: int) -> None:
        await asyncio.sleep(began + number / ROUNDS_A_SECOND - time.monotonic())
        await _round(bus, number)

    async with team.caller() as bus, asyncio.TaskGroup() as group:
        began, sampling = time.monotonic(), group.create_task(sample())
        await lab.each("soaking", seconds * ROUNDS_A_SECOND, paced, _OPEN_ROUNDS)
        rate = seconds * ROUNDS_A_SECOND / (time.monotonic() - began)
        sampling.cancel()
    figures = [Figure("rounds", rate, "a second")]
    names = "memory of the four agents", "memory of the caller", "ledgers on disk"
    for name, series in zip(names, zip(*samples, strict=True), strict=True):
        third = max(1, len(series) // 3)  # The first is for filling up.
        middle, last = (
            statistics.mean(series[-2 * third : -third]),
            statistics.mean(series[-third:]),
        )
        figures.append(Figure(f"{name}: last third", last, "MB", grows=True))
        figures.append(Figure(f"{name}: to the middle third", last / middle, "times", FLAT))
    return figures


async def _round(bus: Bus, number: int) -> None:
    expect(await bus.ask("parent", "echo", data=3), ["0", "1", "2"], "the children's answers")
    expect((await bus.ask("stepper", data=3))["sum"], 5, "the sum of the steps")
    expect((await bus.request("echo", {"n": number})).value, {"n": number}, "the reply")
    handle = await bus.delegate("asker", str(number))
    await handle.answer((await handle.wait()).prompts[0].id, "yes")
    expect(await handle.result(), f"{number}: yes", "the answer")
