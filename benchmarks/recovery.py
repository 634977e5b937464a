"""How long recovery takes in the default settings: `python -m benchmarks.recovery`."""

import asyncio
import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from uuid import uuid4

from rich.progress import track

from bus import Agent, Bus, Handle, Task, connect
from bus.testing import PrivateBroker

ROUNDS = 3
worker, lead = Agent("worker", concurrency=1), Agent("lead")


@worker.task
async def work(task: Task) -> None:
    task.progress(f"in process {os.getpid()}")
    await asyncio.Event().wait()


@lead.task
async def plan(task: Task) -> None:
    children = [await task.delegate("worker", text) for text in ("running", "queued")]
    task.progress(" ".join(child.id for child in children))
    await children[0].result()


@contextlib.asynccontextmanager
async def process(agent: str) -> AsyncIterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", "bus", "run", f"benchmarks.recovery:{agent}"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as child:
        try:
            yield child
        finally:
            child.kill()


async def replicas(bus: Bus, count: int) -> None:
    while sum(agent.replicas for agent in await bus.directory()) < count:
        await asyncio.sleep(0.05)


async def progress(handle: Handle, ending: str = "") -> str:
    async for update in handle.updates():
        if update.text and update.text.endswith(ending):
            return update.text
    raise RuntimeError("the task ended without that update")


async def restart(bus: Bus) -> float:
    """SIGKILL, then from starting a new process until the task runs in it"""
    async with process("worker"):
        await replicas(bus, 1)
        await progress(handle := await bus.delegate("worker"))
    started = time.monotonic()
    async with process("worker") as second:
        await progress(handle, f" {second.pid}")
        return time.monotonic() - started


async def _replica_after(bus: Bus, blow: signal.Signals) -> float:
    async with process("worker") as first:
        await replicas(bus, 1)
        await progress(handle := await bus.delegate("worker"))
        async with process("worker") as second:
            await replicas(bus, 2)
            started = time.monotonic()
            first.send_signal(blow)
            await progress(handle, f" {second.pid}")
            return time.monotonic() - started


async def killed(bus: Bus) -> float:
    """From SIGKILL until the task runs in a replica on the same machine"""
    return await _replica_after(bus, signal.SIGKILL)


async def frozen(bus: Bus) -> float:
    """From SIGSTOP, which looks like death on another machine, until it runs in a replica"""
    return await _replica_after(bus, signal.SIGSTOP)


async def cancel(bus: Bus) -> float:
    """From cancelling a root until it, a running child and a queued one have all ended"""
    async with process("worker"), process("lead"):
        await replicas(bus, 2)
        root = await bus.delegate("lead")
        children = [await bus.handle(c, operator=True) for c in (await progress(root)).split()]
        started = time.monotonic()
        await asyncio.gather(root.cancel(), *(child.wait() for child in children))
        return time.monotonic() - started


async def directory(bus: Bus) -> float:
    """From connect() until directory() has listed the team"""
    async with process("worker"):
        await replicas(bus, 1)
        started = time.monotonic()
        async with connect() as newcomer:
            await replicas(newcomer, 1)
            return time.monotonic() - started


async def measure(case: Callable[[Bus], Awaitable[float]]) -> float:
    os.environ["BUS_TEAM"] = uuid4().hex
    async with asyncio.timeout(120), connect() as bus:
        return await case(bus)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, PrivateBroker(Path(folder, "broker")) as broker:
        os.environ.update(BUS_URL=broker.url, BUS_LEDGER=folder, BUS_TUNING="")
        for case in track((restart, killed, frozen, cancel, directory), "measuring"):
            times = [asyncio.run(measure(case)) for _ in range(ROUNDS)]
            print(f"{statistics.median(times):6.2f} s (worst {max(times):.2f})  {case.__doc__}")


if __name__ == "__main__":
    main()
