"""The team's queues, by passive declares."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass

from bus.rules.routing import AgentInfo
from bus.runtime.connection import Bus, session_of
from bus.wire.topology import LANES


@dataclass(frozen=True)
class QueueInfo:
    """`kind` is inbox, tasks, mail or dead. `unserved` is a backlog that nobody will take."""

    name: str
    agent: str | None
    kind: str
    ready: int
    consumers: int
    unserved: bool


async def read_queues(bus: Bus, others: Iterable[str] = ()) -> list[QueueInfo]:
    """Those of the directory's agents and of `others`, which may have no card; then `dead`."""
    session = session_of(bus)
    topology = session.topology
    agents = {agent.name: agent for agent in session.directory.agents()}
    wanted: list[tuple[str, str | None, str]] = [
        (topology.queue_name(name, lane), name, lane)
        for name in sorted({*agents, *others})
        for lane in LANES
    ]
    wanted.append((topology.dead, None, "dead"))
    async with session.in_time("cannot read the queues"):
        states = await asyncio.gather(*(session.transport.inspect(name) for name, *_ in wanted))
    return [
        QueueInfo(
            name,
            agent,
            kind,
            state.ready,
            state.consumers,
            bool(state.ready and not state.consumers) and _needs_one(kind, agents.get(agent or "")),
        )
        for (name, agent, kind), state in zip(wanted, states, strict=True)
        if state
    ]


def _needs_one(kind: str, agent: AgentInfo | None) -> bool:
    """A live agent lets go of its tasks queue whenever it has no room."""
    return kind != "dead" and not (kind == "tasks" and agent is not None and agent.live)
