"""A participant that only delegates: a connection's own name, or an owner's."""

import asyncio

from bus.background import Background, unwatched
from bus.runtime.agent import Handler
from bus.runtime.late import hand_over_late_results
from bus.runtime.mailroom import Mailroom
from bus.runtime.participant import Kind, Participant
from bus.runtime.retry import Retry
from bus.runtime.session import Session, closed_error


class Caller:
    """Opened on first use: a process that only serves or sends needs no ledger of its own."""

    def __init__(
        self, session: Session, name: str, kind: Kind, on_result: Handler | None = None
    ) -> None:
        self._session = session
        self._participant = Participant(session, name, kind)
        self._mailroom = Mailroom(self._participant)
        self._on_result = on_result
        self._opening: asyncio.Future[None] | None = None
        self._background = Background()

    async def participant(self, timeout: float | None) -> Participant:
        if self._session.closed:
            raise closed_error()
        if self._opening is None:
            self._opening = unwatched(asyncio.ensure_future(self._open()))
        if not self._opening.done():
            await asyncio.wait([self._opening], timeout=timeout or self._session.tuning.timeout)
        if not self._opening.done():
            why = self._participant.ledger.problem
            raise await self._session.post.unreachable("the task", may_arrive=False, why=why)
        self._opening.result()
        return self._participant

    async def close(self) -> None:
        if self._opening:
            self._opening.cancel()
            await asyncio.wait([self._opening])
            await self._background.cancel()
            await self._mailroom.stop()
            await self._participant.close()

    async def _open(self) -> None:
        await self._participant.open()
        await self._mailroom.declare()
        self._participant.activate()
        await self._mailroom.start()
        if self._on_result:
            late = hand_over_late_results(self._participant, self._on_result, Retry())
            self._background.spawn(late)
