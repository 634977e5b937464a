"""The dashboard on a long history: `python -m benchmarks.dashboard [TASKS]`."""

import asyncio
import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from uuid import uuid4

import httpx
import orjson

from bus import Agent, Task, connect
from bus.runtime.connection import session_of
from bus.testing import PrivateBroker
from bus.wire.parcels import Parcel
from bus.wire.topology import to_queue

WORKERS = ("researcher", "writer", "reviewer", "translator")
BATCHES = (1, 2, 5, 10, 20, 50, 100)  # Events in a message: an agent sends ten messages a second.
LEFT_OPEN = 0.01
DAY = 86_400
ROUNDS = 15
ROUTES = (
    "api/status",
    "api/overview",
    "api/overview?window=24h",
    "api/queues",
    "api/questions",
    "api/tasks",
    "api/tasks?page=1000",
    "api/tasks?stuck=1",
    "api/tasks?agent=writer&state=failed",
    "api/tasks?q=report+77",
    "api/tasks?sort=tokens",
    "api/task?id={task}",
    "metrics",
)


def task_events(at: float, ends: bool, **task: Any) -> Iterator[dict[str, Any]]:
    common = {"v": 1, "task": task["task"], "agent": task["agent"], "caller": task["caller"]}
    yield common | task | {"event": "submitted", "at": at, "deadline": at + 2 * DAY}
    common |= {"attempt": 1, "accepted": at + 0.01, "tokens": random.randrange(5000)}
    yield common | {"event": "working", "at": at + 0.01, "seq": 1, "tokens": 0}
    yield common | {"event": "step", "at": at + 1, "step": "1", "text": "think", "seconds": 0.9}
    yield common | {"event": "usage", "at": at + 1}
    if ends and random.random() < 0.03:
        yield common | {"event": "failed", "at": at + 2, "code": "task_failed", "text": "timeout"}
    elif ends:
        yield common | {"event": "completed", "at": at + 2}


def events(tasks: int) -> Iterator[dict[str, Any]]:
    """A day of trees, each a lead and four workers."""
    trees, start = tasks // (1 + len(WORKERS)), time.time() - DAY
    for number in range(trees):
        at, root, ends = start + DAY * number / trees, str(uuid4()), random.random() > LEFT_OPEN
        tree = {"root": root, "trace": uuid4().hex, "text": f"Write report {number} on the market"}
        yield from task_events(at, ends, task=root, agent="lead", caller="api", **tree)
        for agent in WORKERS:
            child = {"task": str(uuid4()), "agent": agent, "caller": "lead", "parent": root}
            yield from task_events(at, ends, **child, **tree)


async def idle(_: Task) -> None:
    return None


async def fill(tasks: int) -> None:
    agents = [Agent(name) for name in ("lead", *WORKERS)]
    for agent in agents:
        agent.task(idle)
    async with connect(agents=agents) as bus:
        session, pending, confirms, count = session_of(bus), events(tasks), [], 0
        while batch := list(itertools.islice(pending, random.choice(BATCHES))):
            body = b"".join(orjson.dumps(event) + b"\n" for event in batch)
            parcel = Parcel(to_queue(session.topology.events), body)
            confirms.append(await session.transport.publish(parcel))
            count += len(batch)
        await asyncio.gather(*confirms)
    print(f"{tasks:,} tasks: {count:,} events in {len(confirms):,} messages")


def measure() -> None:
    began = time.monotonic()
    command = [sys.executable, "-m", "bus", "dashboard", "--port", "0", "--read-only"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        try:
            url = server.stdout.readline().split()[-1]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                task = load(http, began)
                rss = subprocess.check_output(["ps", "-o", "rss=", "-p", str(server.pid)])
                print(f"{int(rss) / 1024:7.0f} MB resident")
                for route in ROUTES:
                    report(route, [timed(http, route.format(task=task)) for _ in range(ROUNDS)])
        finally:
            server.terminate()


def load(http: httpx.Client, began: float) -> str:
    """Gives the start of a task's id."""
    while not (newest := http.get("api/tasks").json()["tasks"]):
        time.sleep(0.05)
    print(f"{time.monotonic() - began:7.1f} s from the command to the first tasks")
    meanwhile = []
    while not (status := http.get("api/status").json()["status"])["loaded"]:
        meanwhile.append(timed(http, "api/overview"))
        time.sleep(1)
    print(f"{time.monotonic() - began:7.1f} s to all {status['tasks']:,}, {status['open']:,} open")
    if meanwhile:
        report("api/overview, while loading", meanwhile)
    return str(newest[0]["id"][:8])


def timed(http: httpx.Client, route: str) -> float:
    return http.get(route).raise_for_status().elapsed.total_seconds() * 1000


def report(what: str, times: list[float]) -> None:
    print(f"{statistics.median(times):7.0f} ms (worst {max(times):4.0f})  {what}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, PrivateBroker(Path(folder, "broker")) as broker:
        os.environ.update(BUS_URL=broker.url, BUS_LEDGER=folder, BUS_TUNING="")
        asyncio.run(fill(int(sys.argv[1]) if sys.argv[1:] else 100_000))
        measure()


if __name__ == "__main__":
    main()
