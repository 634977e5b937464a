"""What all the participants of one `connect` share: the broker, and this process's own queue."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import TYPE_CHECKING
from urllib.parse import urlsplit
from uuid import UUID, uuid4

from bus.background import Background
from bus.checks import Checker
from bus.errors import InvalidMessage, SetupError, Unreachable
from bus.ledger.committer import Committer
from bus.runtime.directory import Directory
from bus.runtime.places import Suspects
from bus.runtime.post import Post
from bus.runtime.wakeups import Wakeups
from bus.settings import Settings
from bus.transactions.figures import Figures
from bus.transactions.tx import EVERYTHING, Tx
from bus.transport import transport_for
from bus.transport.base import Consumer, Delivery, Subscription
from bus.trust.seals import Seals
from bus.wire.envelope import AgentMessage, MessageType, compose, decode
from bus.wire.names import folded
from bus.wire.notes import Receipt, Wake
from bus.wire.parcels import Parcel, parcel_for
from bus.wire.topology import Topology, to_queue

if TYPE_CHECKING:
    from bus.runtime.participant import Participant
    from bus.trust.folder import Trust

log = logging.getLogger("bus")
MAX_REQUESTS = 100_000
_PREFETCH = 256
_MAX_SUBJECTS = 10_000


class Session:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.tuning = settings.tuning
        self.trust = _trust_in(settings)
        team = self.trust.manifest.id if self.trust else settings.team
        self.topology = Topology(team, on_cluster=len(settings.urls) > 1)
        self.seals = Seals(self.trust, self.topology) if self.trust else None
        self.member = self._logged_in_as()
        # The name is in the id, so that the broker can keep its queues to that member.
        self.process = (f"{self.member}." if self.member else "") + uuid4().hex[:16]
        self.queue = self.topology.process_queue(self.process)
        self.background = Background()
        self.wakeups = Wakeups()
        self.checker = Checker()
        self.suspects = Suspects()
        self.transport = transport_for(settings, self.topology)
        self.figures: dict[str, Figures] = {}  # For each agent that is served here.
        self.post = Post(
            self.transport, self.topology, self.tuning, self.background, self.figures, self.seals
        )
        self.directory = Directory(
            self.transport, self.post, self.topology, self.tuning, self.seals
        )
        self.participants: list[Participant] = []  # Those that have opened their ledgers.
        self.closed = False
        self._replies: dict[UUID, asyncio.Future[AgentMessage]] = {}
        self._asked: dict[UUID, tuple[str, set[str]]] = {}  # By whom, and of whom.
        self._wakes: dict[str, set[str]] = {}
        self._consumer: Consumer | None = None

    def _logged_in_as(self) -> str | None:
        if not self.trust:
            return None
        user = urlsplit(self.settings.urls[0]).username or ""
        return self.topology.member_of(user) or self.trust.default_name()

    async def open(self) -> None:
        await self.transport.open()
        self._consumer = self.transport.consume(Subscription(self.queue, self._receive, _PREFETCH))
        async with self.in_time("cannot read the directory"):
            await self._consumer.started()
            await self.directory.open()
        self.transport.on_reconnect.append(lambda: self.wakeups.fire([EVERYTHING]))
        self.background.spawn(self._watch_loop())
        if self.trust:
            self.background.spawn(self._watch_trust(self.trust))

    async def close(self) -> None:
        self.closed = True
        for reply in self._replies.values():
            if not reply.done():
                reply.set_exception(closed_error())
        self.wakeups.fire([EVERYTHING])
        await self.directory.close()
        await self.checker.close()
        await self.background.cancel()
        if self._consumer:
            await self._consumer.close()
            await self.remove(self.queue.name)
        await self.transport.close()

    @contextlib.asynccontextmanager
    async def in_time(self, what: str, ledger: Committer[Tx] | None = None) -> AsyncIterator[None]:
        """For set-up that would otherwise wait out an outage of any length."""
        try:
            async with asyncio.timeout(3 * self.tuning.timeout):
                yield
        except TimeoutError:
            why = (ledger and ledger.problem) or await self.transport.diagnose()
            raise Unreachable(f"{what}: {why}") from None

    async def remove(self, queue: str) -> None:
        """Delete a queue of this process. If the broker is away, it expires by itself."""
        if self.transport.connected_since is not None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self.transport.delete(queue)

    @contextlib.contextmanager
    def expecting(self, message_id: UUID) -> Iterator[asyncio.Future[AgentMessage]]:
        if len(self._replies) >= MAX_REQUESTS:
            raise Unreachable(f"{MAX_REQUESTS:,} requests await a reply already", code="queue_full")
        reply = self._replies[message_id] = asyncio.get_running_loop().create_future()
        try:
            yield reply
        finally:
            del self._replies[message_id]
            self._asked.pop(message_id, None)

    def note_asked(self, message: AgentMessage, agent: str) -> None:
        """Under a manifest, a reply to this message then counts only from that agent."""
        if self.seals and message.id in self._replies:
            asker = folded(message.sender.agent_id)
            self._asked.setdefault(message.id, (asker, set()))[1].add(agent)

    def may_call(self, caller: str, agent: str) -> bool:
        return self.trust is None or self.trust.manifest.may_call(caller, agent)

    def check_can_act_as(self, name: str) -> None:
        """Raises SetupError at once, for what would otherwise fail at the first message."""
        if self.trust:
            self.trust.sign(name, b"")

    def wake(self, peers: Iterable[str], subjects: set[str]) -> None:
        """Signal the other processes on a ledger. Whatever piles up meanwhile goes as one."""
        for peer in peers:
            if peer not in self._wakes:
                self._wakes[peer] = set()
                self.background.spawn(self._send_wake(peer))
            pending = self._wakes[peer]
            pending |= subjects
            if len(pending) > _MAX_SUBJECTS:
                self._wakes[peer] = {EVERYTHING}

    async def wakes_sent(self) -> None:
        give_up = time.monotonic() + 1
        while self._wakes and self.transport.connected_since and time.monotonic() < give_up:
            await asyncio.sleep(0.005)

    async def _send_wake(self, peer: str) -> None:
        await self.transport.connected()
        subjects = self._wakes.pop(peer)
        note = Wake(subjects=None if EVERYTHING in subjects else tuple(subjects))
        message = compose(MessageType.ACK, self.process, [], note=note, mode="FireAndForget")
        address = to_queue(self.topology.process_queue(peer).name)
        # If it is lost with the link, the reconnection wakes everything instead.
        await self.transport.publish(parcel_for(message, message.to_json(), address))

    def _receive(self, delivery: Delivery) -> None:
        parcel = delivery.parcel
        try:
            limits = self.tuning.message_bytes, self.tuning.message_depth
            message = decode(parcel.body, *limits, reply_to=parcel.reply_to)
            if self.seals and not isinstance(message.bus, Wake):  # Which only says "look again".
                message = self._checked_reply(self.seals, parcel, message)
        except InvalidMessage as error:
            self.post.discard(delivery, self.process, error.code, error.message)
            return
        delivery.ack()
        if isinstance(message.bus, Wake):
            self.wakeups.fire(message.bus.subjects or [EVERYTHING])
        elif message.msg_type is MessageType.RESPONSE or isinstance(message.bus, Receipt):
            reply = self._replies.get(message.correlation_id or message.id)
            if reply and not reply.done():
                reply.set_result(message)

    def _checked_reply(self, seals: Seals, parcel: Parcel, reply: AgentMessage) -> AgentMessage:
        reply = seals.checked(parcel, reply, None)
        if asked := self._asked.get(reply.correlation_id or reply.id):
            seals.check_reply(reply, *asked)
        return reply

    async def _watch_trust(self, trust: "Trust") -> None:
        while True:
            await asyncio.sleep(min(self.tuning.heartbeat, 1))
            trust.refresh()

    async def _watch_loop(self) -> None:
        pause = min(self.tuning.heartbeat / 4, 1)
        while True:
            before = time.monotonic()
            await asyncio.sleep(pause)
            lag = time.monotonic() - before - pause
            if self.figures and lag > max(self.tuning.heartbeat, 0.5):  # It serves agents.
                log.warning(
                    "the event loop was blocked for %.1f s, which can cost the broker connection; "
                    "put blocking code in a plain `def` handler or step, which runs in a thread",
                    lag,
                )


def _trust_in(settings: Settings) -> "Trust | None":
    if settings.trust is None:
        return None
    from bus.trust.folder import Trust

    trust = Trust(settings.trust)
    if settings.team not in ("", trust.manifest.id):
        raise SetupError(
            f"the manifest in {settings.trust} is team {trust.manifest.id}'s, not "
            f"{settings.team}'s; unset BUS_TEAM, or give that team's folder"
        )
    return trust


def closed_error() -> Unreachable:
    return Unreachable("the connection is closed; use it inside `async with connect(...)`")
