"""`connect`: opens a session, its caller and its agents, and closes them in good order."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager

from bus.errors import SetupError, Unreachable
from bus.runtime.agent import Agent, Handler, Running, running_of, takes
from bus.runtime.callers import Caller
from bus.runtime.connection import Bus
from bus.runtime.host import Host
from bus.runtime.participant import Participant
from bus.runtime.session import Session, closed_error
from bus.settings import Settings, Tuning
from bus.wire.names import UNNAMED, checked_name


@asynccontextmanager
async def connect(
    url: str | None = None,
    *,
    name: str | None = None,
    agents: Iterable[Agent] = (),
    team: str | None = None,
    ledger: str | os.PathLike[str] | None = None,
    tuning: Tuning | None = None,
    trust: str | os.PathLike[str] | None = None,
    on_result: Handler | None = None,
    take_over: bool = False,
) -> AsyncIterator[Bus]:
    """Join a team, and serve `agents` in this process until the block ends.

    url, team, ledger, tuning and trust default to the variables BUS_URL, BUS_TEAM and so on.
    `on_result` gets the Status of each of this caller's tasks that ends with nobody waiting.
    `take_over` makes this ledger the agents' own at once, when another is known to be lost.
    """
    settings = Settings.resolve(url, team, ledger, tuning, trust)
    served = _distinct([agents] if isinstance(agents, Agent) else agents)
    own_name = UNNAMED if name is None else checked_name(name, "caller")
    if on_result and (name is None or own_name in served):
        raise SetupError("on_result needs a name= that is no agent's; agents use @agent.on_result")
    async with AsyncExitStack() as stack:
        session = Session(settings)
        stack.push_async_callback(session.close)
        if name is None and session.trust:
            own_name = session.trust.default_name() or own_name
        await session.open()
        caller = Caller(session, own_name, "caller", on_result)
        stack.push_async_callback(caller.close)
        owners: dict[str, Caller] = {}
        stack.push_async_callback(lambda: _together(owner.close() for owner in owners.values()))
        hosts = [Host(session, agent, take_over=take_over) for agent in served.values()]
        stack.push_async_callback(lambda: _together(host.participant.close() for host in hosts))
        await _together(host.participant.open() for host in hosts)
        for host in hosts:
            await _install(stack, session, host, owners)
        stack.push_async_callback(lambda: _together(host.stop() for host in hosts))
        await _together(host.start() for host in hosts)
        stack.push_async_callback(lambda: _together(host.drain() for host in hosts))
        if own_name in served:
            yield served[own_name].bus
        else:
            if name is not None:
                await caller.participant(3 * session.tuning.timeout)
            yield Bus(session, own_name, caller.participant, owners, unnamed=name is None)


async def _install(
    stack: AsyncExitStack, session: Session, host: Host, owners: dict[str, Caller]
) -> None:
    agent = host.agent

    async def participant(_: float | None) -> Participant:
        if session.closed:
            raise closed_error()
        if not host.participant.active:
            raise Unreachable(
                host.standby_reason or f"{agent.name} is not serving; see agent.ready"
            )
        return host.participant

    running = Running(Bus(session, agent.name, participant, owners), host.is_ready)
    running_of(agent).append(running)
    stack.callback(running_of(agent).remove, running)
    if agent.lifespan:
        arguments = () if takes(agent.lifespan, 0) and not takes(agent.lifespan, 1) else (agent,)
        await stack.enter_async_context(agent.lifespan(*arguments))


async def _together(work: Iterable[Awaitable[None]]) -> None:
    """Let all of it end before the first error is raised."""
    for outcome in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome


def _distinct(agents: Iterable[Agent]) -> dict[str, Agent]:
    served: dict[str, Agent] = {}
    for agent in agents:
        if not isinstance(agent, Agent):
            raise SetupError(f"agents= takes Agent objects, not a {type(agent).__name__}")
        if served.setdefault(agent.name, agent) is not agent:
            raise SetupError(f"two agents are called {agent.name!r}; give each a name of its own")
    return served
