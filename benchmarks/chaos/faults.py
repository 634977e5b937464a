"""What is done to a cluster. A fault lasts until work has resumed in spite of it."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Awaitable, Callable
from typing import Self

from benchmarks.chaos.cluster import Cluster, ClusterNode, Placement
from benchmarks.chaos.journal import Journal
from benchmarks.chaos.plan import AGENTS, NODES
from benchmarks.chaos.proxy import Proxy

_REJOIN_SECONDS = 30


class ClusterFaults:
    """Every process reaches every node through a proxy."""

    def __init__(self, cluster: Cluster, team: str, journal: Journal) -> None:
        self._cluster = cluster
        self._prefix = f"bus.{team}."
        self._journal = journal
        self._proxies = [Proxy(node.url) for node in cluster.nodes]
        self._placements: dict[str, Placement] = {}
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        for proxy in self._proxies:
            await self._stack.enter_async_context(proxy)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def urls(self, first: int) -> str:
        return ",".join(self._proxies[(first + n) % NODES].url for n in range(NODES))

    async def note_members(self) -> None:
        """Gives a node that has just come back the time to rejoin its queues."""
        give_up = time.monotonic() + _REJOIN_SECONDS
        while True:
            found = await asyncio.to_thread(self._cluster.placements)
            self._placements = {
                name.removeprefix(self._prefix): placement
                for name, placement in found.items()
                if name.startswith(self._prefix) and ".scratch." not in name
            }
            whole = all(len(each.running_on) == NODES for each in self._placements.values())
            if whole or time.monotonic() > give_up:
                break
        for name, placement in self._placements.items():
            self._journal.write("members", name, placement.running_on)

    async def inflict(self, fault: str, resumed: Callable[[], Awaitable[None]]) -> None:
        async def hold(what: str) -> None:
            self._journal.write("struck", fault, what)
            await resumed()
            self._journal.write("healing", fault)

        self._journal.write("killed", fault)
        match fault:
            case "kill-leader":
                node = self._leader_of(f"tasks.{AGENTS[-1]}")
                await asyncio.to_thread(node.kill)
                await hold(node.name)
                await asyncio.to_thread(node.start)
            case "freeze":
                node = self._leader_of("directory")  # Streams are the slowest to get a new leader.
                node.signal(signal.SIGSTOP)
                await hold(node.name)
                node.signal(signal.SIGCONT)
            case "restart-all":
                for node in self._cluster.nodes:
                    await asyncio.to_thread(node.stop)
                    await hold(node.name)
                    await asyncio.to_thread(node.start)
                    await self.note_members()
            case "stall":
                for proxy in self._proxies:
                    proxy.silence()
                await hold("every connection")
        self._journal.write("ready", fault)

    def _leader_of(self, queue: str) -> ClusterNode:
        leader = self._placements[queue].leader
        return next(node for node in self._cluster.nodes if node.name == leader)
