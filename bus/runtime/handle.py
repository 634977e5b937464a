"""A caller's hold on one task."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar, overload
from uuid import UUID

from pydantic import ValidationError

from bus.background import happens
from bus.errors import InvalidMessage, Refused, UnknownTask
from bus.ledger.rows import CallRow
from bus.runtime.attempt import awaiting_the_bus
from bus.runtime.participant import Participant
from bus.runtime.recorded import adapter_for
from bus.runtime.status import Status, Update, ends_by, status_of
from bus.runtime.threads import blocking_in_threads
from bus.transactions import caller, prompts
from bus.transactions.tx import Tx
from bus.wire import codec
from bus.wire.context import Prompt, State
from bus.wire.failures import revive
from bus.wire.notes import Answer, Progress, Receipt

log = logging.getLogger("bus")
T = TypeVar("T")


class Handle:
    """Cancelling an `await` on any of these methods leaves the task running."""

    def __init__(self, participant: Participant, task_id: str, home: str | None = None) -> None:
        self.id = task_id
        self._participant = participant
        self._session = participant.session
        self._mentioned: tuple[Prompt, ...] = ()
        self._home = home  # Its first caller's mailbox, when that is not ours.

    def __repr__(self) -> str:
        return f"<Handle {self.id}>"

    @blocking_in_threads
    async def status(self) -> Status:
        return (await self._look())[1]

    @blocking_in_threads
    async def wait(self, timeout: float | None = None) -> Status:
        """Until the task ends, asks a question, or the timeout passes. Cancels nothing."""
        return await self._until(lambda _, status: bool(status.prompts), timeout)

    @overload
    async def result(self, *, returns: type[T]) -> T: ...
    @overload
    async def result(self, *, returns: None = None) -> Any: ...
    @blocking_in_threads
    async def result(self, *, returns: Any = None) -> Any:
        """What the handler returned, validated as `returns` if given; or raise what ended it."""
        status = await self._until(self._mention_questions)
        if error := status.error:
            raise error
        try:
            if returns is None:
                return status.value
            return adapter_for(returns).validate_json(codec.dump(status.value))
        except ValidationError as mismatch:
            why = f"the result is not a valid {mismatch.title}: {codec.explain(mismatch)}"
            raise InvalidMessage(why, agent=status.agent, task_id=self.id) from None

    async def updates(self, after: int = 0) -> AsyncIterator[Update]:
        """Each update after the cursor, once and in order. The last one has the final state."""
        grace = self._session.tuning.grace
        gap_since: float | None = None
        with self._session.signals.watch(self.id) as changed:
            while True:
                changed.clear()
                row, status = await self._look()
                skip = gap_since is not None and time.time() - gap_since >= grace
                for seq, body in await self._read_updates(after):
                    if seq > after + 1 and not skip:
                        break
                    note = Progress.model_validate_json(body)
                    after, gap_since, skip = seq, None, False
                    yield Update(seq, note.state, note.text, note.prompts)
                last_update = row.seq - (row.ended_at is not None)
                if status.done and (after >= last_update or skip or status.unconfirmed):
                    self._collect(row)
                    yield Update(max(row.seq, last_update + 1, 1), status.state)
                    return
                if after < last_update and gap_since is None:  # One is late, or was lost.
                    gap_since = time.time()
                    self._participant.soon(lambda tx: caller.attach(tx, row, after))  # noqa: B023
                patience = self._looks_again_at(row) - time.time()
                async with awaiting_the_bus():
                    await happens(changed, grace if gap_since else patience)

    @blocking_in_threads
    async def cancel(self, reason: str | None = None) -> Status:
        """Stop the task and all beneath it. Returns how it ended, which may be by completing."""
        reason = None if reason is None else codec.clip(str(reason), 1000)
        await self._commit(lambda tx: caller.cancel(tx, self._row(tx), reason, home=self._home))
        return await self._until(lambda *_: False)

    @blocking_in_threads
    async def answer(self, prompt_id: UUID | str, value: str) -> None:
        """Raises Refused unless that question is open and takes this value."""
        try:
            prompt = UUID(str(prompt_id))
        except ValueError:
            raise Refused("no open question has that id", code="prompt_closed") from None
        if not isinstance(value, str):
            raise InvalidMessage("an answer is text: a button's id, or free text")
        session = self._session
        row, _ = await self._look()
        note = Answer(caller=row.caller, prompt=prompt, value=value)
        message = self._participant.seat.note(note, row.agent, row.id, row.expires_at - time.time())
        session.post.encode(message)
        with session.expecting(message.id) as receipt:
            await self._commit(
                lambda tx: prompts.send_answer(tx, self._row(tx), message, session.queue.name)
            )
            # With the asker away no receipt comes, and the answer waits in its queue.
            with contextlib.suppress(TimeoutError):
                verdict = (await asyncio.wait_for(receipt, session.tuning.grace)).bus
                if isinstance(verdict, Receipt) and verdict.errors:
                    raise revive(verdict.errors)

    def _mention_questions(self, row: CallRow, status: Status) -> bool:
        """Whoever only awaits a root's result would never learn why it does not come."""
        for prompt in () if row.parent else status.prompts:
            if prompt not in self._mentioned:
                how = f"handle.answer(), or `bus answer {self.id}`"
                about = {"bus_fields": {"task_id": self.id, "agent": row.agent}}
                log.warning(
                    "%s asks %r; answer with %s",
                    prompt.agent,
                    prompt.question[:200],
                    how,
                    extra=about,
                )
        self._mentioned = status.prompts
        return False

    async def _until(
        self,
        enough: Callable[[CallRow, Status], bool],
        timeout: float | None = None,
    ) -> Status:
        stop_at = math.inf if timeout is None else time.time() + timeout
        async with contextlib.AsyncExitStack() as stack:
            changed = stack.enter_context(self._session.signals.watch(self.id))
            lent = False
            while True:
                changed.clear()
                row, status = await self._look(as_first_seen=True)
                if status.done:
                    self._collect(row)
                if status.done or enough(row, status) or time.time() >= stop_at:
                    return status
                if not lent:
                    await stack.enter_async_context(awaiting_the_bus())
                    lent = True
                await happens(changed, min(stop_at, self._looks_again_at(row)) - time.time())

    async def _look(self, *, as_first_seen: bool = False) -> tuple[CallRow, Status]:
        def read(tx: Tx) -> tuple[CallRow, bytes]:
            row = self._row(tx)
            if row.ended_at is None and tx.now >= row.deadline:
                caller.call_time(tx, row)
            if row.ended_at is not None:
                return row, tx.store.body(row.id)
            if row.parent and tx.now >= self._gives_up_at(row):
                caller.give_up(tx, row)
            return row, b""

        row, result = await self._participant.transact(read)
        if row.ended_at is None:
            given_up = bool(row.given_up) or (
                not row.parent and time.time() >= self._gives_up_at(row)
            )
        else:
            given_up = bool(row.given_up) and as_first_seen
        return row, status_of(row, result, given_up=given_up, note=self._note(row))

    async def _read_updates(self, after: int) -> list[tuple[int, bytes]]:
        return await self._participant.transact(lambda tx: tx.store.updates(self.id, after))

    async def _commit(self, job: Callable[[Tx], None]) -> None:
        async with self._session.in_time("nothing was sent yet", self._participant.ledger):
            await self._participant.transact(job)

    def _row(self, tx: Tx) -> CallRow:
        if row := tx.store.get(CallRow, self.id):
            return row
        raise UnknownTask("this task is no longer kept", task_id=self.id)

    def _gives_up_at(self, row: CallRow) -> float:
        """After a reconnection, the agent's word gets its grace again to come through."""
        since = self._session.transport.connected_since or 0
        return max(ends_by(row), since) + self._session.tuning.grace

    def _looks_again_at(self, row: CallRow) -> float:
        return min(self._gives_up_at(row), math.inf if row.overdue else row.deadline)

    def _collect(self, row: CallRow) -> None:
        if not row.collected and row.ended_at is not None:
            self._participant.soon(lambda tx: tx.store.mark_collected(row.id))

    def _note(self, row: CallRow) -> str | None:
        if row.ended_at is not None:
            return None
        if not row.admitted:
            return "it waits to be admitted to its tree"
        return waiting_note(self._participant, row.agent, queued=row.state == State.SUBMITTED)


async def admitted(handle: Handle) -> None:
    """Wait for the keeper's verdict on a child. Raises if it will not run."""
    status = await handle._until(lambda row, _: bool(row.admitted))
    row, _ = await handle._look()
    if not row.admitted and (error := status.error):
        raise error


async def heard_from(handle: Handle, within: float) -> None:
    await handle._until(lambda row, _: row.seq >= 0, within)


def waiting_note(participant: Participant, agent: str, *, queued: bool) -> str | None:
    directory = participant.session.directory
    member = directory.member(agent)
    serving = member.serving(time.time()) if member and directory.is_current else None
    if serving == []:
        return f"{agent} is offline; the task waits until it is back"
    if serving and queued and all(card.status == "full" for card in serving):
        return f"{agent} is full; the task waits in its queue"
    return None
