"""Requests and tasks, beside a durable loop written by hand on aio-pika."""

import statistics
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from benchmarks import floor
from benchmarks.chart import Panel, bar_chart
from benchmarks.figures import Figure, Row, expect
from benchmarks.lab import IN_FLIGHT, Lab, milliseconds, per_second

FLOOR = "aio-pika by hand"
SECONDS = 2
_PADDING = "x" * 1000  # A job is 1 KiB of JSON.
# The least throughput and the most latency, as ratios to the floor.
_TARGETS = {"bus.request": (1.5, 1.0), "bus.ask": (1.0, 1.5)}


async def speed(lab: Lab, rounds: int) -> list[Figure]:
    """1 KiB is echoed between two processes, 64 at once and then singly; medians of the rounds."""
    team, seconds = lab.team(), SECONDS * max(lab.scale, 0.05)
    jobs, replies = f"{team.name}.jobs", f"{team.name}.replies"
    lab.queues |= {jobs, replies}
    worker = lab.start("-m", "benchmarks.floor", jobs)
    await team.serve("echo")
    await worker.says("ready")

    async def request(job: Any) -> Any:
        return (await bus.request("echo", job)).value

    async with team.caller() as bus, floor.caller(lab.url, jobs, replies) as by_hand:
        calls: dict[str, floor.Call] = {
            FLOOR: by_hand,
            "bus.request": request,
            "bus.ask": lambda job: bus.ask("echo", data=job),
        }
        for call in calls.values():
            await per_second(partial(_checked, call), seconds / 2)
        rates: dict[str, list[float]] = {name: [] for name in calls}
        delays: dict[str, list[float]] = {name: [] for name in calls}
        for done in range(rounds):
            for name, call in calls.items():
                lab.show(name, done / rounds)
                rates[name].append(await per_second(partial(_checked, call), seconds))
                delays[name].append(await _median_delay(call, seconds))
    rate = {name: statistics.median(values) for name, values in rates.items()}
    delay = {name: statistics.median(values) for name, values in delays.items()}
    figures = [Figure(f"{name}: throughput", rate[name], "a second") for name in calls]
    figures += [Figure(f"{name}: p50", delay[name], "ms") for name in calls]
    for name, (least, most) in _TARGETS.items():
        faster, slower = rate[name] / rate[FLOOR], delay[name] / delay[FLOOR]
        figures.append(Figure(f"{name}: throughput, to by hand", faster, "times", at_least=least))
        figures.append(Figure(f"{name}: p50, to by hand", slower, "times", at_most=most))
    return figures


def chart(rows: Sequence[Row]) -> str:
    values = {row.name: row.value for row in rows}

    def bars(figure: str) -> dict[str, float]:
        return {name: values[f"{name}: {figure}"] for name in (FLOOR, *_TARGETS)}

    return bar_chart(
        Panel(f"Round trips a second, {IN_FLIGHT} at once (more is better)", bars("throughput"), 0),
        Panel("Median round trip in ms, one at a time (less is better)", bars("p50"), 1),
    )


async def _checked(call: floor.Call, number: int) -> None:
    job = {"number": number, "padding": _PADDING}
    expect(await call(job), job, "the echo")


async def _median_delay(call: floor.Call, seconds: float) -> float:
    stop_at, delays = time.monotonic() + seconds, list[float]()
    while not delays or time.monotonic() < stop_at:
        delays.append(await milliseconds(_checked(call, len(delays))))
    return statistics.median(delays)
