"""A connection to a team, under one name."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, Unpack, overload
from uuid import UUID

from bus.rules.routing import AgentInfo
from bus.runtime import messaging
from bus.runtime.delegation import RootOptions, delegate_root
from bus.runtime.handle import Handle
from bus.runtime.lookup import find_task
from bus.runtime.participant import Participant
from bus.runtime.session import Session
from bus.runtime.threads import blocking_in_threads
from bus.wire.envelope import (
    PUBLISH_TTL,
    REQUEST_TTL,
    AgentMessage,
    DeliveryMode,
    Lifetime,
    Party,
)

T = TypeVar("T")


class Bus:
    """Made by `connect`. A `timeout=` here bounds the wait for the broker, never for the work."""

    def __init__(
        self,
        session: Session,
        name: str,
        participant: Callable[[float | None], Awaitable[Participant]],
    ) -> None:
        self.name = name
        self.team = session.topology.team
        self._session = session
        self._participant = participant

    def __repr__(self) -> str:
        return f"<Bus {self.name} in team {self.team}>"

    @blocking_in_threads
    async def delegate(
        self, target: Party, text: str = "", **options: Unpack[RootOptions]
    ) -> Handle:
        """Open a task on an agent, a `role:x` or a `skill:x`. Once this returns, it is accepted.

        data       any JSON value or pydantic model
        key        the same key again gives the same task
        deadline   seconds, a timedelta or a datetime
        budget     caps on the whole tree
        origin     the conversation and person behind it
        requester  any text; it comes back with a late result
        """
        participant = await self._participant(options.get("timeout"))
        return await delegate_root(participant, target, text, options)

    @overload
    async def ask(
        self, target: Party, text: str = "", *, returns: type[T], **options: Unpack[RootOptions]
    ) -> T: ...
    @overload
    async def ask(
        self, target: Party, text: str = "", *, returns: None = None, **options: Unpack[RootOptions]
    ) -> Any: ...
    @blocking_in_threads
    async def ask(
        self,
        target: Party,
        text: str = "",
        *,
        returns: type[Any] | None = None,
        **options: Unpack[RootOptions],
    ) -> Any:
        """Delegate, then wait for the result."""
        handle = await self.delegate(target, text, **options)
        return await handle.result(returns=returns)

    @blocking_in_threads
    async def handle(self, task_id: UUID | str) -> Handle:
        """A task by its id: after a restart, or from another machine."""
        return await find_task(await self._participant(None), task_id)

    @blocking_in_threads
    async def send(
        self, message: AgentMessage, *, topic: str | None = None, timeout: float | None = None
    ) -> UUID:
        """Send any envelope to its receivers, or to a topic. Returns its id."""
        await messaging.send(self._session, message, topic, timeout)
        return message.id

    @blocking_in_threads
    async def request(
        self,
        target: Party,
        payload: object = None,
        *,
        ttl: Lifetime = REQUEST_TTL,
        mode: DeliveryMode | str = DeliveryMode.AT_LEAST_ONCE,
        timeout: float | None = None,
    ) -> AgentMessage:
        """Send a Request to an agent's message handler, and wait up to `ttl` for the reply."""
        message = AgentMessage.new(self.name, target, payload, ttl=ttl, mode=mode)
        return await messaging.request(self._session, message, timeout)

    @blocking_in_threads
    async def publish(
        self,
        topic: str,
        payload: object = None,
        *,
        ttl: Lifetime = PUBLISH_TTL,
        mode: DeliveryMode | str = DeliveryMode.BROADCAST,
        timeout: float | None = None,
    ) -> UUID:
        """Send a copy to each agent that subscribes to the topic, if any does."""
        message = AgentMessage.publish(self.name, payload, ttl=ttl, mode=mode)
        return await self.send(message, topic=topic, timeout=timeout)

    @blocking_in_threads
    async def directory(self) -> list[AgentInfo]:
        """Every agent that the team knows, live or not, by name."""
        await self._session.directory.sync()
        return self._session.directory.agents()


def session_of(bus: Bus) -> Session:
    return bus._session
