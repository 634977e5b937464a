"""Serves one agent until standard input closes, which it does however the demo ends."""

import asyncio
import sys
import threading
from pathlib import Path

from bus import BusError, connect
from bus_agents.demo.journal import Journal
from bus_agents.demo.team import TEAM


async def serve(name: str, journal: str | None = None) -> None:
    permits = threading.Semaphore(0)
    if journal:
        Journal(Path(journal)).witness(permits)
    async with connect(agents=[agent for agent in TEAM if agent.name == name]):
        while line := await asyncio.to_thread(sys.stdin.readline):
            permits.release(int(line))
        permits.release(1000)  # No step that is held may delay the exit.


if __name__ == "__main__":
    try:
        asyncio.run(serve(*sys.argv[1:]))
    except BusError as error:
        sys.exit(str(error))
