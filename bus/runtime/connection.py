"""A connection to a team, under one name."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar, Unpack, overload
from uuid import UUID

from bus.errors import Refused, SetupError
from bus.rules.routing import AgentInfo
from bus.runtime import messaging
from bus.runtime.agent import Handler, takes
from bus.runtime.callers import Caller
from bus.runtime.delegation import delegate_root
from bus.runtime.handle import Handle
from bus.runtime.lookup import find_task
from bus.runtime.orders import RootOptions, order_of
from bus.runtime.owner import Owner, registration
from bus.runtime.participant import Participant
from bus.runtime.rulings import Authorize
from bus.runtime.session import Session
from bus.runtime.threads import blocking_in_threads
from bus.runtime.writes import Transaction, run_in
from bus.wire.envelope import (
    PUBLISH_TTL,
    REQUEST_TTL,
    AgentMessage,
    DeliveryMode,
    Lifetime,
    Party,
)
from bus.wire.names import checked_name

T = TypeVar("T")


class Bus:
    """Made by `connect`. A `timeout=` here bounds the wait for the broker, never for the work."""

    def __init__(
        self,
        session: Session,
        name: str,
        participant: Callable[[float | None], Awaitable[Participant]],
        owners: dict[str, Caller],
        *,
        unnamed: bool = False,
    ) -> None:
        self._unnamed = unnamed
        self.name = name
        self.team = session.topology.team
        self._session = session
        self._participant = participant
        self._owners = owners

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
        order = order_of(target, text, options, RootOptions)
        watch, _ = await delegate_root(await self._participant(options.get("timeout")), order)
        return Handle(watch)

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
    async def handle(self, task_id: UUID | str, *, operator: bool = False) -> Handle:
        """A task by its id: after a restart, or from another machine.

        A named connection finds only its own tasks, and owners', unless it acts as an `operator`.
        """
        operator = operator or self._unnamed
        return Handle(await find_task(await self._participant(None), task_id, operator=operator))

    @blocking_in_threads
    async def transact(self, function: Callable[[Transaction], T]) -> T:
        """Run your own statements in this connection's ledger, beside those of any `write=`."""
        participant = await self._participant(None)
        async with self._session.in_time("the transaction may still commit", participant.ledger):
            return await participant.transact(lambda tx: run_in(tx, function), alone=True)

    @asynccontextmanager
    async def owner(
        self, name: str, *, authorize: Authorize | None = None, on_settled: Handler | None = None
    ) -> AsyncIterator[Owner]:
        """Register as an owner until the block ends. Its tasks run only while it is registered.

        authorize   gets a task and "opening" or "running"; says allow, hold, discard or refusal
        on_settled  gets the Outcome of each of its tasks that ends
        """
        name = checked_name(name, "owner")
        for function, count in ((authorize, 2), (on_settled, 1)):
            if function is not None and not takes(function, count):
                raise SetupError("authorize takes a task and a phase; on_settled takes an outcome")
        if name not in self._owners:
            self._owners[name] = Caller(self._session, name, "owner")
        participant = await self._owners[name].participant(3 * self._session.tuning.timeout)
        async with registration(participant, authorize, on_settled) as owner:
            yield owner

    @blocking_in_threads
    async def send(
        self, message: AgentMessage, *, topic: str | None = None, timeout: float | None = None
    ) -> UUID:
        """Send any envelope to its receivers, or to a topic. Returns its id."""
        await messaging.send(self._session, self.name, message, topic, timeout)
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
        return await messaging.request(self._session, self.name, message, timeout)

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
        """The team's agents, live or not, by name. Under a manifest, those that we may call."""
        await self._session.directory.sync()
        return self._session.directory.agents(caller=self.name)


def session_of(bus: Bus) -> Session:
    return bus._session


def check_may_operate(bus: Bus) -> None:
    """Agents would refuse it anyway, but only as a dead letter."""
    trust = bus._session.trust
    if trust and not trust.manifest.may_operate(bus.name):
        why = f"the manifest does not let {bus.name} operate; use an operator's trust folder"
        raise Refused(why, code="not_allowed")
