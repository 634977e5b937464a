"""Confirmed publishing on one channel, with back-pressure."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any, cast

import aiormq
from aiormq import spec
from tenacity import AsyncRetrying, retry_if_exception_type

from bus.background import Background, unwatched
from bus.transport.base import LinkLost, Nacked, NotSent, Unroutable
from bus.transport.link import BACKOFF, FAULTS, Link
from bus.wire.parcels import Parcel

MAX_UNCONFIRMED = 1024
MAX_UNCONFIRMED_BYTES = 64 * 1024 * 1024
_LONGEST_TTL_MS = 315_360_000_000  # One more closes the channel.


class Publisher:
    def __init__(self, link: Link, restore: Callable[[], Awaitable[None]]) -> None:
        self._link = link
        self._restore = restore
        self._channel: aiormq.Channel | None = None
        self._opening: asyncio.Task[None] | None = None
        self._background = Background()
        self._ids: set[str] = set()
        self._count = self._bytes = 0
        self._room = asyncio.Event()
        self.problem: str | None = None

    async def publish(self, parcel: Parcel) -> asyncio.Future[None]:
        while True:
            if self._channel is None or self._channel.is_closed:
                await self.ready()
            elif self._must_wait(parcel):
                self._room.clear()
                await self._room.wait()
            else:
                break
        self._count += 1
        self._bytes += len(parcel.body)
        if parcel.message_id:
            self._ids.add(parcel.message_id)
        # A task of its own: cancelling a publish as its return arrives crashes aiormq's reader.
        confirm = unwatched(asyncio.get_running_loop().create_future())
        self._background.spawn(self._send(self._channel, parcel, confirm))
        return confirm

    async def ready(self) -> None:
        while self._channel is None or self._channel.is_closed:
            if self._opening is None or self._opening.done():
                self._opening = self._background.spawn(self._open())
            await asyncio.shield(self._opening)

    async def close(self, patience: float) -> None:
        if self._opening:
            self._opening.cancel()
        await self._background.finish(patience)

    def _must_wait(self, parcel: Parcel) -> bool:
        # aiormq matches a return to its publish by message id, so two with one id would swap.
        return (
            self._count >= MAX_UNCONFIRMED
            or self._bytes >= MAX_UNCONFIRMED_BYTES
            or parcel.message_id in self._ids
        )

    async def _open(self) -> None:
        retrying = AsyncRetrying(retry=retry_if_exception_type(FAULTS), wait=BACKOFF)
        async for attempt in retrying:
            with attempt:
                if self._channel:  # It may have closed because an exchange was deleted.
                    await self._restore()
                self._channel = await self._link.channel(confirms=True)

    async def _send(
        self, channel: aiormq.Channel, parcel: Parcel, confirm: asyncio.Future[None]
    ) -> None:
        failure: NotSent | None = None
        try:
            await channel.basic_publish(
                parcel.body,
                exchange=parcel.address.exchange,
                routing_key=parcel.address.key,
                properties=_properties(parcel),
                mandatory=True,
                wait=False,
            )
            self.problem = None
        except (aiormq.PublishError, ValueError, TypeError):  # The last two: no such key can exist.
            failure = Unroutable(parcel.address.key)
        except aiormq.DeliveryError:
            failure = Nacked("the broker refused the message: its queue is full")
        except (Exception, asyncio.CancelledError) as error:  # A lost link cancels, too.
            failure = LinkLost(str(error) or "the connection was lost")
            if isinstance(error, aiormq.ChannelClosed):
                self.problem = f"the broker closed the channel: {error}"
        finally:
            self._count -= 1
            self._bytes -= len(parcel.body)
            self._ids.discard(parcel.message_id or "")
            self._room.set()
        if confirm.done():
            return
        if failure:
            confirm.set_exception(failure)
        else:
            confirm.set_result(None)


def _properties(parcel: Parcel) -> spec.Basic.Properties:
    expiration = None
    if parcel.expires_at is not None:
        left = math.ceil((parcel.expires_at - time.time()) * 1000)
        expiration = str(min(max(left, 0), _LONGEST_TTL_MS))
    return spec.Basic.Properties(
        content_type="application/json",
        headers=cast(Any, dict(parcel.headers) or None),
        delivery_mode=2 if parcel.persistent else 1,
        correlation_id=parcel.correlation_id,
        reply_to=parcel.reply_to,
        expiration=expiration,
        message_id=parcel.message_id,
        message_type=parcel.type,
    )
