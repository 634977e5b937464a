"""One pass over the dead-letter queue.

AMQP cannot look at a message without taking it. So a pass takes each one and leaves it unacked,
and the broker puts back whatever is still unacked when the pass ends, or its process does.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Self

from bus.background import happens
from bus.errors import Unreachable
from bus.runtime.session import Session
from bus.transport.base import Consumer, Delivery, QueueState, Subscription

_PER_CONSUMER = 1000  # A quorum queue hands one consumer at most 2,000 unacked messages.
_QUIET = 1.0
_TURN = 3.0  # How long to wait for another reader to finish.
_POLL = 0.02
_ACKS_LEAVE = 0.05  # The transport lets acks linger for less than this.
_WHAT = "cannot read the dead letters"


class Walk:
    """`total` letters were there at the start, and `seen` of them have been taken.

    `shared` means that another reader held some, so this pass may have missed them.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._queue = session.topology.shared_queue(session.topology.dead)
        self._connected_since = session.transport.connected_since
        self._consumers: list[Consumer] = []
        self.total = self.seen = self.removed = 0
        self.shared = self._dry = False

    async def __aenter__(self) -> Self:
        async with self._session.in_time(_WHAT):
            await self._session.transport.declare(self._queue)
        state = await self._until(lambda state: not state.consumers)
        self._connected_since = self._session.transport.connected_since
        self.total, self.shared = state.ready, bool(state.consumers)
        return self

    async def __aexit__(self, error: object, *_: object) -> None:
        try:
            if error is None and self.removed:
                await self._see_acks_through()
        finally:
            await asyncio.gather(*(consumer.close() for consumer in self._consumers))
        if error is None and self.seen:
            self._check_link()
            # The broker puts letters back a moment later, and the next pass must find them.
            left = self.total - self.removed
            await self._until(lambda state: self.shared or state.ready >= left)

    async def take(self, visit: Callable[[Delivery], None], most: int = _PER_CONSUMER) -> bool:
        """Visit the next batch. Returns False if there was none to take."""
        batch = min(self.total - self.seen, most, _PER_CONSUMER)
        if batch <= 0 or self._dry:
            return False
        before, arrived = self.seen, asyncio.Event()

        def deliver(delivery: Delivery) -> None:
            self.seen += 1
            arrived.set()
            visit(delivery)

        consumer = self._session.transport.consume(Subscription(self._queue, deliver, batch))
        self._consumers.append(consumer)
        async with self._session.in_time(_WHAT):
            await consumer.started()
        while self.seen < before + batch:
            arrived.clear()
            async with self._session.in_time(_WHAT):
                while not await happens(arrived, _QUIET) and (await self._state()).ready:
                    self._check_link()
            if not arrived.is_set():  # Someone else has the rest.
                self.shared = self._dry = True
                break
        self._check_link()
        return True

    async def hold(self) -> None:
        """Call before acking any of a batch, or each ack would let another letter in."""
        await self._consumers[-1].pause()

    def remove(self, ack: Callable[[], None]) -> None:
        ack()
        self.removed += 1

    async def _see_acks_through(self) -> None:
        """A channel keeps a burst of acks until its quorum queue has logged the first of them.

        Closed before that, it drops those of a canceled consumer, and the letters come back.
        Nothing confirms an ack, but a new consumer starts only after all that the queue has logged.
        """
        await asyncio.sleep(_ACKS_LEAVE)
        last = self._session.transport.consume(Subscription(self._queue, lambda _: None, 1))
        self._consumers.append(last)
        async with self._session.in_time(_WHAT):
            await last.started()

    def _check_link(self) -> None:
        """After a reconnection, letters come a second time and acks go nowhere."""
        if self._session.transport.connected_since != self._connected_since:
            raise Unreachable(
                "the broker connection broke while the dead letters were read; "
                "none is lost, so try again"
            )

    async def _until(self, condition: Callable[[QueueState], bool]) -> QueueState:
        give_up = time.monotonic() + _TURN
        while not condition(state := await self._state()) and time.monotonic() < give_up:
            await asyncio.sleep(_POLL)
        return state

    async def _state(self) -> QueueState:
        async with self._session.in_time(_WHAT):
            return await self._session.transport.inspect(self._queue.name) or QueueState(0, 0)
