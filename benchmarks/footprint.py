"""What it costs to start, and to stand idle."""

import asyncio
import os
import statistics
import subprocess
import sys
import time

from benchmarks.figures import Figure, Wrong
from benchmarks.lab import Lab, echoed
from benchmarks.processes import ROOT

# `import pydantic` alone loads almost nothing of it, so both are shown.
BARE = "import aio_pika; from pydantic import BaseModel"
PLAIN = "import aio_pika, pydantic"
_PROGRAMS = {
    BARE: ("-c", BARE),
    PLAIN: ("-c", PLAIN),
    "import bus": ("-c", "import bus"),
    "bus --help": ("-m", "bus", "--help"),
    "from bus import Agent, connect": ("-c", "from bus import Agent, connect"),
}


async def imports(lab: Lab, rounds: int) -> list[Figure]:
    """Each program in a new interpreter, with bytecode cached; medians of interleaved rounds."""
    times: dict[str, list[float]] = {name: [] for name in _PROGRAMS}
    for done in range(rounds):
        lab.show("importing", done / rounds)
        for name, arguments in _PROGRAMS.items():
            times[name].append(await asyncio.to_thread(_seconds_to_run, arguments))
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    figures = [Figure(name, seconds, "s") for name, seconds in medians.items()]
    for name in ("import bus", "bus --help"):
        for label, floor in ("with BaseModel", BARE), ("plain", PLAIN):
            ratio = medians[name] / medians[floor]
            figures.append(Figure(f"{name}, to the bare import {label}", ratio, "times", 1.3))
    return figures


def _seconds_to_run(arguments: tuple[str, ...]) -> float:
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    began = time.monotonic()
    ran = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=env, capture_output=True)
    if ran.returncode:
        raise Wrong(f"`{' '.join(arguments)}` failed: {ran.stderr.decode()[-2000:]}")
    return time.monotonic() - began


async def idle(lab: Lab, seconds: int) -> list[Figure]:
    """An agent starts, answers one task, and is left alone."""
    team = lab.team()
    agent = await team.serve("echo")
    ready = Figure("from `bus run` until ready", time.monotonic() - agent.began, "s")
    async with team.caller() as bus:
        await echoed(bus, "before")
        lab.show("idling", 0)
        share = await agent.share_of_a_core(seconds)
        await echoed(bus, "after")
    return [
        ready,
        Figure("CPU", share, "% of a core", at_most=1),
        Figure("peak memory", agent.peak, "MB", grows=True),
    ]
