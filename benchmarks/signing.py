"""What signatures cost: tasks a second with a manifest and without, in alternating rounds."""

import argparse
import asyncio
import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from uuid import uuid4

from rich.progress import track

from bus import Agent, Bus, Task, connect
from bus.testing import PrivateBroker
from bus.trust.editing import init_team

IN_FLIGHT = 64
echo = Agent("echo", concurrency=IN_FLIGHT)


@echo.task
async def answer(task: Task) -> str:
    return task.text


@contextlib.asynccontextmanager
async def team(url: str, folder: Path, *, signed: bool) -> AsyncIterator[Bus]:
    """A caller here, and its agent in a process of its own."""
    name, trust = uuid4().hex, folder / "trust" if signed else None
    if trust:
        init_team(trust, name, ["api", "echo"])
    settings = {"URL": url, "TEAM": name, "LEDGER": str(folder), "TRUST": str(trust or "")}
    env = os.environ | {f"BUS_{key}": value for key, value in settings.items()}
    command = sys.executable, "-m", "bus", "run", __file__, "--log-level", "error"
    agent = await asyncio.create_subprocess_exec(*command, env=env)
    try:
        async with connect(url, name="api", team=name, ledger=folder, trust=trust) as bus:
            async with asyncio.timeout(60):
                while not await bus.directory():
                    await asyncio.sleep(0.1)
            yield bus
    finally:
        agent.terminate()
        await agent.wait()


async def per_second(bus: Bus, seconds: float) -> float:
    began = time.monotonic()

    async def keep_asking() -> int:
        count = 0
        while time.monotonic() - began < seconds:
            count += await bus.ask("echo", "hello") == "hello"
        return count

    counts = await asyncio.gather(*(keep_asking() for _ in range(IN_FLIGHT)))
    return sum(counts) / (time.monotonic() - began)


async def measure(url: str, folder: Path, rounds: int, seconds: float) -> None:
    async with team(url, folder, signed=False) as plain, team(url, folder, signed=True) as signed:
        for bus in plain, signed:
            await per_second(bus, 1)
        pairs = [
            (await per_second(plain, seconds), await per_second(signed, seconds))
            for _ in track(range(rounds), "measuring", transient=True)
        ]
    without, with_ = (statistics.median(rates) for rates in zip(*pairs, strict=True))
    costs = sorted(1 - second / first for first, second in pairs)
    print(f"no manifest: {without:.0f} tasks/s; signed: {with_:.0f} tasks/s")
    print(f"cost: {statistics.median(costs):.0%} (rounds from {costs[0]:.0%} to {costs[-1]:.0%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ["XDG_STATE_HOME"] = f"{name}/state"
        os.environ.pop("BUS_TRUST", None)
        with PrivateBroker(Path(name, "broker")) as broker:
            asyncio.run(measure(broker.url, Path(name), options.rounds, options.seconds))


if __name__ == "__main__":
    main()
