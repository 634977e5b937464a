"""Which agent a target means, and whether it is there to take work."""

import asyncio
import time
from collections.abc import Sequence
from uuid import UUID

from bus.errors import NoRoute
from bus.rules import routing
from bus.runtime.session import Session
from bus.wire.names import is_name


async def find_agent(
    session: Session, target: str, task_id: UUID, chain: Sequence[str] = ()
) -> str | None:
    """The agent that a name, `role:x` or `skill:x` means."""
    directory = session.directory
    if routing.is_selector(target):
        if found := routing.select(target, directory.agents(), task_id, chain):
            return found
        # It may have started a moment ago. A miss counts only against a directory that is current.
        while not await directory.sync():
            await asyncio.sleep(0.1)
        return routing.select(target, directory.agents(), task_id, chain)
    if not is_name(target):
        return None
    name = target.lower()
    if (member := directory.member(name)) and not member.retired:
        return name
    for lane in ("tasks", "inbox"):  # An agent in another language need not publish a card.
        if await session.transport.inspect(session.topology.queue_name(name, lane)):
            return name
    return None


def no_route(session: Session, target: str) -> NoRoute:
    others = [agent for agent in session.directory.agents() if agent.name != target.lower()]
    return routing.no_route(target, session.topology.team, others)


def waiting_note(session: Session, agent: str, *, queued: bool) -> str | None:
    directory = session.directory
    member = directory.member(agent)
    serving = member.serving(time.time()) if member and directory.is_current else None
    if serving == []:
        return f"{agent} is offline; the task waits until it is back"
    for status in ("full", "paused") if serving and queued else ():
        if all(card.status == status for card in serving or ()):
            return f"{agent} is {status}; the task waits in its queue"
    return None
