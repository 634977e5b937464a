"""Finding a task by its id: in this ledger, or else in the team's events."""

import time
from collections.abc import Iterator
from typing import cast
from uuid import UUID

import orjson

from bus.errors import UnknownTask
from bus.ledger.rows import CallRow
from bus.runtime.handle import Handle, heard_from
from bus.runtime.outbox import EVENTS_EVERY
from bus.runtime.participant import Participant
from bus.runtime.session import Session
from bus.runtime.streams import last_offset, reading
from bus.transactions import caller
from bus.transactions.tx import Tx
from bus.wire.context import State
from bus.wire.events import VERSION, Event
from bus.wire.names import is_name

_RECENT = 200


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
        deadline = submitted and submitted.get("deadline")
        if not (submitted and deadline and time.time() < deadline + session.tuning.retention):
            raise UnknownTask(
                f"team {session.topology.team!r} has no such task, or keeps it no longer",
                task_id=task_id,
            )
        adopted = CallRow(
            id=task_id,
            caller=submitted["caller"],
            agent=submitted["agent"],
            state=State.SUBMITTED.value,
            deadline=deadline,
            collected=1,
            expires_at=deadline + session.tuning.retention,
        )
        await participant.transact(lambda tx: caller.adopt(tx, adopted))
    handle = Handle(participant, task_id, submitted and submitted.get("reply_to"))
    await heard_from(handle, session.tuning.grace)
    return handle


def events_in(body: bytes) -> Iterator[Event]:
    """Anyone can write to the stream, so what is no event of this version is passed over."""
    for line in body.split(b"\n"):
        try:
            event = orjson.loads(line)
        except orjson.JSONDecodeError:
            continue
        if isinstance(event, dict) and event.get("v") == VERSION:
            texts = (event.get(name) for name in ("event", "task", "agent", "caller"))
            if all(isinstance(text, str) for text in texts):
                yield cast(Event, event)


async def _submission(session: Session, task_id: str) -> Event | None:
    """Most tasks that are looked up are recent, so the stream's end is searched first."""
    stream, wanted = session.topology.shared_queue(session.topology.events), task_id.encode()
    async with session.in_time("cannot read the events"):
        end = await last_offset(session.transport, stream, session.tuning.timeout)
    recent = max(0, end - _RECENT)
    # The last pass waits a moment for events that their caller has not sent yet.
    for start, stop in ((recent, end), (0, recent - 1), (end + 1, None)):
        if stop is not None and stop < start:
            continue
        give_up = time.monotonic() + 4 * EVENTS_EVERY
        async with reading(session.transport, stream, start or "first") as reader:
            while found := await reader.next(
                give_up - time.monotonic() if stop is None else session.tuning.timeout
            ):
                offset, parcel = found
                for event in events_in(parcel.body) if wanted in parcel.body else ():
                    is_submission = (event["event"], event["task"]) == (State.SUBMITTED, task_id)
                    if is_submission and is_name(event["agent"]):
                        return event
                if time.monotonic() > give_up if stop is None else offset >= stop:
                    break
    return None
