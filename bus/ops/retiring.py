"""Taking an agent out of a team for good."""

import asyncio
import time

from bus.errors import Refused
from bus.ops.queues import LANES, read_queues
from bus.ops.reading import Reader
from bus.rules.routing import no_route
from bus.runtime.connection import Bus, session_of
from bus.runtime.session import Session
from bus.runtime.streams import reading
from bus.wire.fields import now
from bus.wire.names import checked_name
from bus.wire.topology import Queue

_QUIET = 0.3


async def forget_agent(bus: Bus, name: str, *, force: bool = False) -> int:
    """Returns how many of its messages became dead letters, which takes `force`."""
    session, name = session_of(bus), checked_name(name)
    agents = await bus.directory()
    member = session.directory.member(name)
    queues = [queue for queue in await read_queues(bus, [name]) if queue.agent == name]
    if not queues and (member is None or member.retired):
        raise no_route(name, bus.team, agents)
    if any(queue.consumers for queue in queues) or (member and any(member.live(time.time()))):
        raise Refused(f"{name} is running; stop all its processes first", code="agent_running")
    held = [f"{queue.ready:,} in {queue.name}" for queue in queues if queue.ready]
    if not force and (held := held or await _work_in_ledger(bus, name)):
        raise Refused(
            f"{name} still holds work ({', '.join(held)}); start it and let that end, or use "
            "--force, which makes dead letters of its messages and abandons its tasks",
            code="agent_has_work",
        )
    topics = member.owner.topics if member else ()
    own = [session.topology.agent_queue(name, k, topics if k == "inbox" else ()) for k in LANES]
    buried = sum(await asyncio.gather(*(_remove(session, name, queue) for queue in own)))
    if member:
        card = member.owner.model_copy(
            update={"status": "retired", "at": max(now(), member.owner.at), "open": 0, "topics": ()}
        )
        if not await session.directory.publish(card, session.tuning.timeout):
            raise await session.post.unreachable(f"the notice about {name}", may_arrive=True)
    return buried


async def _work_in_ledger(bus: Bus, name: str) -> list[str]:
    member = session_of(bus).directory.member(name)
    if member and member.owner.status == "left" and member.owner.open:
        return [f"{member.owner.open:,} open tasks or unsent messages in its ledger"]
    reader = await Reader.open(bus)
    await reader.read_back()
    tasks = [task for task in reader.history.open.values() if task.agent == name]
    count = sum(time.time() < (task.deadline or 0) for task in tasks)
    return [f"{count:,} open tasks"] if count else []


async def _remove(session: Session, agent: str, queue: Queue) -> int:
    """Unbound and emptied first, so that a message that has just arrived is not lost."""
    transport, buried = session.transport, 0
    async with session.in_time(f"cannot remove {queue.name}"):
        if await transport.inspect(queue.name) is None:
            return 0
        for binding in queue.bindings:
            await transport.unbind(queue.name, binding)
    async with reading(transport, Queue(queue.name, queue.arguments), None) as reader:
        while True:
            if delivery := await reader.delivery(_QUIET):
                async with session.in_time(f"cannot empty {queue.name}"):
                    await session.post.bury(
                        delivery.parcel, agent, "retired", "its agent was forgotten"
                    )
                delivery.ack()
                buried += 1
                continue
            async with session.in_time(f"cannot empty {queue.name}"):
                state = await transport.inspect(queue.name)
            if not (state and state.ready):
                break
    async with session.in_time(f"cannot remove {queue.name}"):
        await transport.delete(queue.name)
    return buried
