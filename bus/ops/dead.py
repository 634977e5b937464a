"""Reading the dead-letter queue."""

import asyncio
import math
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

import orjson

from bus.background import happens
from bus.runtime.connection import Bus, session_of
from bus.transport.base import Delivery, Subscription
from bus.wire.parcels import Parcel

DEFAULT_LIMIT = 1000
_PER_CONSUMER = 1000  # A quorum queue hands one consumer at most 2,000 unacked messages.
_QUIET = 2.0


@dataclass(frozen=True)
class DeadLetter:
    """`exchange` and `key` are where it was going; `body` is its original bytes."""

    reason: str
    detail: str
    agent: str
    exchange: str
    key: str
    at: datetime | None
    message_id: str | None
    body: bytes


async def list_dead(bus: Bus, limit: int = DEFAULT_LIMIT) -> tuple[list[DeadLetter], int]:
    """Up to `limit` dead letters by time, and how many there are in all. All stay in the queue."""
    letters, total = await _peek(bus, limit)
    # The broker's own order changes with each reading.
    letters.sort(key=lambda letter: letter.at.timestamp() if letter.at else math.inf)
    return letters, total


async def _peek(bus: Bus, limit: int) -> tuple[list[DeadLetter], int]:
    session = session_of(bus)
    queue = session.topology.shared_queue(session.topology.dead)
    letters: list[DeadLetter] = []
    arrived = asyncio.Event()

    def take(delivery: Delivery) -> None:
        letters.append(_letter(delivery.parcel))
        arrived.set()

    async with session.in_time("cannot read the dead letters"):
        total = (await session.transport.declare(queue)).ready
    async with AsyncExitStack() as stack:
        while (batch := min(min(total, limit) - len(letters), _PER_CONSUMER)) > 0:
            goal = len(letters) + batch
            consumer = session.transport.consume(Subscription(queue, take, batch))
            stack.push_async_callback(consumer.close)
            async with session.in_time("cannot read the dead letters"):
                await consumer.started()
            while len(letters) < goal:
                arrived.clear()
                if not await happens(arrived, _QUIET):  # Someone else is reading them too.
                    return letters, total
    return letters, total


def _letter(parcel: Parcel) -> DeadLetter:
    headers: Any = parcel.headers
    deaths = headers.get("x-death")
    death = deaths[0] if isinstance(deaths, list) and deaths else None
    if "bus-reason" not in headers and isinstance(death, dict):  # The broker's own doing.
        keys = death.get("routing-keys")
        reason, queue = str(death.get("reason")), str(death.get("queue"))
        headers = {
            "bus-reason": reason,
            "bus-detail": f"{'its TTL ran out' if reason == 'expired' else reason} in {queue}",
            "bus-agent": queue.rpartition(".")[2],
            "bus-exchange": death.get("exchange", ""),
            "bus-key": keys[0] if isinstance(keys, list) and keys else "",
            "bus-at": death.get("time"),
        }
    at = headers.get("bus-at")
    if isinstance(at, int) and 0 <= at < 2**37:
        at = datetime.fromtimestamp(at, UTC)
    return DeadLetter(
        reason=str(headers.get("bus-reason", "unknown")),
        detail=str(headers.get("bus-detail", "")),
        agent=str(headers.get("bus-agent", "")),
        exchange=str(headers.get("bus-exchange", "")),
        key=str(headers.get("bus-key", "")),
        at=at if isinstance(at, datetime) else None,
        message_id=_envelope_id(parcel.body) or parcel.message_id,
        body=parcel.body,
    )


def _envelope_id(body: bytes) -> str | None:
    """The AMQP property is optional, and the client library makes one up where it is missing."""
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        return str(UUID(orjson.loads(body)["id"]))
    return None
