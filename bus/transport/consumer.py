"""A supervised consumer on a channel of its own, with batched acks."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

import aiormq
from aiormq.abc import DeliveredMessage
from tenacity import AsyncRetrying, retry_if_exception_type

from bus.background import Background, unwatched
from bus.errors import SetupError
from bus.transport.base import Delivery, Subscription
from bus.transport.link import BACKOFF, CLOSE_PATIENCE, FAULTS, Link, close_quietly, guarded
from bus.wire.parcels import Parcel
from bus.wire.topology import Address

log = logging.getLogger("bus")
_TAG = "bus"


class Acks:
    """The acks of one channel. Those made in one turn of the loop share a frame."""

    def __init__(self, channel: aiormq.Channel, background: Background) -> None:
        self._channel = channel
        self._background = background
        self._open: dict[int, None] = {}  # In delivery order.
        self._settled: list[int] = []
        self._flushing: asyncio.Task[None] | None = None

    def expect(self, tag: int) -> Callable[[], None]:
        self._open[tag] = None
        return partial(self._settle, tag)

    async def flushed(self) -> None:
        if self._flushing:
            await asyncio.wait([self._flushing], timeout=CLOSE_PATIENCE)

    def _settle(self, tag: int) -> None:
        if tag in self._open and not self._channel.is_closed:
            del self._open[tag]
            self._settled.append(tag)
            self._flushing = self._flushing or self._background.spawn(self._flush())

    async def _flush(self) -> None:
        # On a closed channel the messages come again, which every receiver allows for.
        with contextlib.suppress(aiormq.ChannelInvalidStateError):
            while self._settled:
                tags, self._settled = self._settled, []
                oldest_open = next(iter(self._open), None)
                run = [tag for tag in tags if oldest_open is None or tag < oldest_open]
                if run:
                    await self._channel.basic_ack(max(run), multiple=True, wait=False)
                for tag in set(tags).difference(run):
                    await self._channel.basic_ack(tag, wait=False)
        self._flushing = None


class RabbitConsumer:
    """`prepare` declares the queue, and says whether it was missing."""

    def __init__(
        self, link: Link, subscription: Subscription, prepare: Callable[[], Awaitable[bool]]
    ) -> None:
        self._link = link
        self._subscription = subscription
        self._prepare = prepare
        self._offset = subscription.offset
        self._channel: aiormq.Channel | None = None
        self._acks: Acks | None = None
        self._consuming = False
        self._queue_was_lost = False
        self._problem = ""
        self._background = Background()
        self._first: asyncio.Future[None] = unwatched(asyncio.get_running_loop().create_future())
        self._supervisor = self._background.spawn(self._supervise())

    @property
    def active(self) -> bool:
        return self._consuming and self._channel is not None and not self._channel.is_closed

    async def started(self) -> None:
        await asyncio.shield(self._first)

    async def pause(self) -> None:
        consuming = self.active
        self._stop()
        if consuming and self._channel:
            with contextlib.suppress(TimeoutError, *FAULTS):  # Then nothing more arrives anyway.
                async with asyncio.timeout(CLOSE_PATIENCE):
                    await guarded(self._channel.basic_cancel(_TAG))

    async def close(self) -> None:
        self._stop()
        if self._acks:
            await self._acks.flushed()
        if self._channel:
            await close_quietly(self._channel)
        await self._background.cancel()

    def _stop(self) -> None:
        self._consuming = False
        self._supervisor.cancel()

    async def _supervise(self) -> None:
        while True:
            retrying = AsyncRetrying(retry=retry_if_exception_type(FAULTS), wait=BACKOFF)
            ended: asyncio.Event = await retrying(self._start)
            await ended.wait()
            self._consuming = False
            if self._link.since is not None:
                log.warning("lost the consumer of %s; starting it again", self._name)

    async def _start(self) -> asyncio.Event:
        try:
            ended = await self._consume()
        except FAULTS as error:
            if isinstance(error, SetupError):
                if not self._first.done():
                    self._first.set_exception(error)
                elif str(error) != self._problem:
                    log.error("cannot consume %s: %s", self._name, error)
                self._problem = str(error)
            raise
        self._consuming, self._problem = True, ""
        if self._queue_was_lost and self._subscription.on_created:
            self._subscription.on_created()
        self._queue_was_lost = False
        if not self._first.done():
            self._first.set_result(None)
        return ended

    async def _consume(self) -> asyncio.Event:
        if self._channel:
            self._background.spawn(close_quietly(self._channel))
            self._channel = None
        self._queue_was_lost |= await self._prepare()
        channel = self._channel = await self._link.channel()
        acks = self._acks = Acks(channel, self._background)
        ended = asyncio.Event()
        channel.closing.add_done_callback(lambda _: ended.set())

        def on_cancel(_: object) -> None:
            # The broker says this before it has finished deleting, so the queue may seem there.
            self._queue_was_lost = True
            ended.set()

        # Without this, a deleted queue would stop its consumer in silence.
        channel.on_consumer_cancel_callbacks.add(on_cancel)

        async def on_message(message: DeliveredMessage) -> None:
            self._deliver(message, acks)

        arguments: Any = None if self._offset is None else {"x-stream-offset": self._offset}
        await guarded(channel.basic_qos(prefetch_count=self._subscription.prefetch))
        await guarded(
            channel.basic_consume(self._name, on_message, consumer_tag=_TAG, arguments=arguments)
        )
        return ended

    def _deliver(self, message: DeliveredMessage, acks: Acks) -> None:
        frame = cast(aiormq.spec.Basic.Deliver, message.delivery)
        properties = message.header.properties
        headers = properties.headers or {}
        offset = None
        if self._offset is not None:
            expected = self._offset if isinstance(self._offset, int) else 0
            offset = cast(int, headers.get("x-stream-offset", expected))  # If they were unreadable.
            self._offset = offset + 1
        parcel = Parcel(
            Address(frame.exchange or "", frame.routing_key or ""),
            message.body,
            message_id=properties.message_id,
            correlation_id=properties.correlation_id,
            reply_to=properties.reply_to,
            type=properties.message_type,
            headers=headers,
        )
        ack = acks.expect(cast(int, frame.delivery_tag))
        self._subscription.deliver(Delivery(parcel, bool(frame.redelivered), ack, offset))

    @property
    def _name(self) -> str:
        return self._subscription.queue.name
