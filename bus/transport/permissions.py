"""Finds out what a user may do, without the management plugin and without changing anything.

RabbitMQ checks a name against the user's patterns before it looks the name up, whatever kind of
thing it names. So deleting or unbinding what does not exist tests a permission.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from functools import partial
from uuid import uuid4

import aiormq

from bus.errors import SetupError
from bus.wire.topology import Topology

Probe = Callable[[aiormq.Channel], Awaitable[object]]
_REFUSED = re.compile(r"(configure|write|read) access to (?:exchange|queue) '([^']*)'")


async def denied(topology: Topology, run: Callable[[Probe], Awaitable[object]]) -> tuple[str, ...]:
    nobody = uuid4().hex
    queues = [
        f"{topology.prefix}.{kind}.{nobody}" for kind in ("inbox", "tasks", "mail", "mailbox")
    ]
    written = [*queues, topology.agents, topology.topics, "amq.default"]
    read = [*queues, topology.agents, topology.topics, topology.events]
    probes: list[Probe] = [partial(_delete, name) for name in queues]
    # Connecting has bound the dead queue, which proves both permissions on its name.
    probes += [partial(_unbind, topology.dead, name, nobody) for name in written]
    probes += [partial(_unbind, name, topology.dead, nobody) for name in read]

    async def refusal(probe: Probe) -> str | None:
        try:
            await run(probe)
        except aiormq.ChannelNotFoundEntity:
            return None
        except SetupError as error:
            # A refusal of our made-up topic says nothing about real ones.
            found = _REFUSED.search(error.message)
            return found and f"{found[1]} on {found[2].replace(nobody, '*')}"
        return None

    return tuple(filter(None, await asyncio.gather(*map(refusal, probes))))


async def _delete(queue: str, channel: aiormq.Channel) -> None:
    await channel.queue_delete(queue)


async def _unbind(source: str, destination: str, key: str, channel: aiormq.Channel) -> None:
    """Needs read on the source and write on the destination."""
    await channel.exchange_unbind(destination, source, key)
