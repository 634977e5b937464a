"""Finding a task by its id: in this ledger, or else in the team's events."""

import contextlib
import time
from uuid import UUID

from bus.errors import UnknownTask
from bus.ledger.rows import CallRow
from bus.runtime.events import backwards, end_of_events, following
from bus.runtime.handle import Handle, heard_from
from bus.runtime.outbox import EVENTS_EVERY
from bus.runtime.participant import Participant
from bus.runtime.session import Session
from bus.transactions import caller
from bus.transactions.tx import Tx
from bus.wire.context import State
from bus.wire.events import Event, events_in


async def find_task(participant: Participant, task_id: UUID | str) -> Handle:
    try:
        task_id = str(UUID(str(task_id).strip()))
    except ValueError:
        raise UnknownTask(f"{str(task_id)[:60]!r} is not a task id, which is a UUID") from None

    def follow(tx: Tx) -> CallRow | None:
        row = tx.store.get(CallRow, task_id)
        if row and row.ended_at is None:
            caller.attach(tx, row, row.seq)
        return row

    session = participant.session
    async with session.in_time("cannot look the task up", participant.ledger):
        row = await participant.transact(follow)
    if row and (row.fingerprint or row.ended_at):
        return Handle(participant, task_id)
    submitted = await _submission(session, task_id)
    if row is None:
        deadline = submitted and submitted.deadline
        if not (submitted and deadline and time.time() < deadline + session.tuning.retention):
            raise UnknownTask(
                f"team {session.topology.team!r} has no such task, or keeps it no longer",
                task_id=task_id,
            )
        adopted = CallRow(
            id=task_id,
            caller=submitted.caller,
            agent=submitted.agent,
            state=State.SUBMITTED.value,
            deadline=deadline,
            collected=1,
            expires_at=deadline + session.tuning.retention,
        )
        await participant.transact(lambda tx: caller.adopt(tx, adopted))
    handle = Handle(participant, task_id, submitted.reply_to if submitted else None)
    await heard_from(handle, session.tuning.grace)
    return handle


async def _submission(session: Session, task_id: str) -> Event | None:
    def search(body: bytes | None) -> Event | None:
        for event in events_in(body) if body and task_id.encode() in body else ():
            if (event.event, event.task) == (State.SUBMITTED, task_id):
                return event
        return None

    end = await end_of_events(session)
    async with contextlib.aclosing(backwards(session, end)) as bodies:
        async for body in bodies:
            if event := search(body):
                return event
    give_up = time.monotonic() + 4 * EVENTS_EVERY  # Its caller may not have sent it yet.
    async with following(session, end + 1) as reader:
        while (left := give_up - time.monotonic()) > 0 and (found := await reader.next(left)):
            if event := search(found[1].body):
                return event
    return None
