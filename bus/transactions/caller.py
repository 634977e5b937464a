"""A task on its caller's side: opened, admitted, updated, ended, canceled."""

from dataclasses import dataclass
from uuid import UUID

from bus.errors import BusError, Conflict, NoRoute, TaskCanceled
from bus.ledger.rows import CallRow
from bus.rules.lifecycle import takes_update
from bus.transactions import reports
from bus.transactions.tx import Tx
from bus.wire.codec import clip
from bus.wire.context import Failure, State
from bus.wire.envelope import AgentMessage, MessageType, compose, stored
from bus.wire.events import MAX_TEXT
from bus.wire.notes import Admit, Attach, Closed, Outcome, Progress, Stop, Terms, Verdict
from bus.wire.parcels import parcel_for
from bus.wire.payloads import ControlSignal, ExecutionRequest, Signal
from bus.wire.results import Ending, deadline_passed, ending_of, result_message, stopped

_AT_ONCE = 200
_MOST_TOKENS = 10**12  # A foreign agent's count must not overflow a sum.


@dataclass(frozen=True, slots=True)
class Draft:
    """A delegation, ready to be recorded."""

    row: CallRow
    message: AgentMessage
    body: bytes
    refusal: BusError | None = None  # Stands unless the task turns out to be on record.


def open_call(tx: Tx, draft: Draft, ticket: str | None = None) -> tuple[CallRow, bool]:
    """Record a delegation and send it on its way. Returns it, and whether it is new."""
    row = draft.row
    known = tx.store.get(CallRow, row.id)
    if known and known.fingerprint == row.fingerprint:
        return known, False
    if known and known.fingerprint and not _lost_to_conflict(tx, known):
        raise Conflict(
            "this key already names a task with another target or content; use a new key",
            agent=known.agent,
            task_id=known.id,
        )
    if draft.refusal:
        raise draft.refusal
    if known:  # Only its agent knows what the id first stood for.
        tx.store.forget(known)
    tx.store.insert(row)
    tx.store.set_body(row.id, draft.body)
    _note_submission(tx, row, draft.message)
    if row.admitted:
        _send_request(tx, row, draft.message, draft.body, ticket)
    else:
        _ask_keeper(tx, row, draft.message)
    return row, True


def adopt(tx: Tx, row: CallRow) -> None:
    """Follow a task that was sent from another ledger."""
    if tx.store.get(CallRow, row.id) is None:
        tx.store.insert(row)
    attach(tx, row, 0)


def attach(tx: Tx, row: CallRow, after: int) -> None:
    if row.admitted:
        note = Attach(caller=row.caller, after=max(after, 0))
        message = tx.note(note, row.agent, row.id, row.expires_at)
        tx.post(message, tx.seat.topology.address(row.agent, "mail"), tx.seat.mailbox)


def send_again(tx: Tx, row: CallRow, ticket: str | None = None) -> bool:
    """For an open task that its agent may never have had, or has lost. True if the request left."""
    if row.canceled_at is not None or tx.now >= row.deadline:
        cancel(tx, row, row.cancel_reason, out_of_time=row.canceled_at is None)
    elif row.fingerprint is None:
        attach(tx, row, row.seq)
    else:
        body = tx.store.body(row.id)
        if row.admitted:
            _send_request(tx, row, stored(body), body, ticket)
            return True
        _ask_keeper(tx, row, stored(body))
    return False


def send_all_again(tx: Tx) -> None:
    for row in tx.store.open_calls():
        send_again(tx, row)


def follow_takeover(tx: Tx, agent: str, epoch: int) -> None:
    for row in tx.store.calls_before_epoch(agent, epoch):
        tx.store.update(row, epoch=epoch, answered="[]")
        send_again(tx, row)
    for row in tx.store.unadmitted_calls():  # That agent may be their keeper.
        send_again(tx, row)


def cancel(
    tx: Tx, row: CallRow, reason: str | None, *, out_of_time: bool = False, home: str | None = None
) -> None:
    if row.ended_at is not None:
        return
    if not row.admitted:
        why = TaskCanceled(f"canceled before it was admitted: {reason or 'no reason given'}")
        ending = stopped(State.CANCELED, why, row.agent, row.id)
        _end_here(tx, row, deadline_passed(row.agent, row.id) if out_of_time else ending)
        return
    if row.canceled_at is None and not out_of_time:
        tx.store.update(row, canceled_at=tx.now, cancel_reason=reason)
        tx.event("canceling", row)
        tx.touch(row.id)
    _send_stop(tx, row, out_of_time=out_of_time, home=home)


def give_up(tx: Tx, row: CallRow) -> None:
    """A parent stops waiting. Whatever comes later, its replay will see the same."""
    if not row.given_up:
        tx.store.update(row, given_up=1)
        _settle(tx, row, row.tokens, "[]")


def call_time(tx: Tx, row: CallRow) -> None:
    """A request that expired in its queue never reached its agent, which must still end it."""
    if not row.overdue:
        tx.store.update(row, overdue=1)
        cancel(tx, row, None, out_of_time=True)


def call_time_on_all(tx: Tx) -> bool:
    """Returns whether more may be overdue."""
    rows = tx.store.calls_past_deadline(tx.now, _AT_ONCE)
    for row in rows:
        call_time(tx, row)
    return len(rows) == _AT_ONCE


def on_verdict(tx: Tx, call_id: str, verdict: Verdict) -> None:
    row = tx.store.get(CallRow, call_id)
    if row is None or row.admitted:
        return
    if row.ended_at is not None:
        if verdict.refusal is None:  # A repeated question was admitted after we had withdrawn.
            tx.tell(verdict.chain[0].agent, Closed(chain=verdict.chain), row.id, row.expires_at)
    elif verdict.refusal:
        refuse(tx, row, verdict.refusal)
    else:
        tx.store.update(row, admitted=1)
        body = tx.store.body(row.id)
        _send_request(tx, row, stored(body), body, None)
        tx.event("admitted", row)
        tx.touch(row.id)


def on_update(tx: Tx, call_id: str, note: Progress) -> None:
    row = tx.store.get(CallRow, call_id)
    if row is None:
        return
    if note.seq:
        tx.store.add_update(row.id, note.seq, note.model_dump_json().encode())
    if takes_update(row.state, row.seq, note.state, note.seq):
        tx.store.update(row, state=note.state.value, seq=note.seq)
        _settle(tx, row, note.tokens, reports.write_prompts(note.prompts))
    elif row.seq < 0 and row.ended_at is None:
        tx.store.update(row, seq=0)
    tx.touch(row.id)


def on_result(tx: Tx, call_id: str, message: AgentMessage, body: bytes) -> bool:
    """Returns whether the task is one of ours."""
    row = tx.store.get(CallRow, call_id)
    if row and row.ended_at is None:
        _end(tx, row, message, body)
    elif row:
        tx.touch(row.id)  # The process that stored the first copy may have died before saying so.
    return row is not None


def on_unroutable(tx: Tx, row: CallRow) -> None:
    error = NoRoute(f"the queue of {row.agent!r} is gone; start that agent again")
    ending = stopped(State.REJECTED, error, row.agent, row.id)
    if row.parent is None:
        tx.store.forget(row)  # Its key is free again.
        tx.touch(row.id)
        _note_ending(tx, row, ending)
    else:
        _end_here(tx, row, ending)


def refuse(tx: Tx, row: CallRow, refusal: Failure) -> None:
    refusal = refusal.model_copy(update={"agent": row.agent, "task_id": row.id})
    tx.store.update(row, counted=0)
    _end_here(tx, row, Ending(State.REJECTED, errors=(refusal,)))


def _end_here(tx: Tx, row: CallRow, ending: Ending) -> None:
    """For a task that never reached its agent."""
    message = result_message(ending, row.id, row.agent, row.caller, ttl=0)
    _note_ending(tx, row, ending)
    _end(tx, row, message, message.to_json())


def _note_ending(tx: Tx, row: CallRow, ending: Ending) -> None:
    """For an ending that the task's agent does not put into the events."""
    error = ending.errors[0] if ending.errors else None
    tokens = ending.output and ending.output.metrics.tokens_consumed
    tx.event(
        ending.state,
        row,
        text=error and error.message,
        code=error and clip(error.code, MAX_TEXT),
        tokens=min(tokens, _MOST_TOKENS) if tokens else None,
    )


def _end(tx: Tx, row: CallRow, message: AgentMessage, body: bytes) -> None:
    if row.counted:
        chain = _terms(stored(tx.store.body(row.id))).chain
        tx.tell(chain[0].agent, Closed(chain=chain), row.id, row.expires_at)
    ending = ending_of(message)
    if not (isinstance(message.bus, Outcome) and message.bus.in_events):
        _note_ending(tx, row, ending)
    seq = message.bus.seq if isinstance(message.bus, Outcome) else max(row.seq, 0) + 1
    keep_until = max(row.expires_at, tx.now + tx.seat.tuning.retention)
    tx.store.update(row, state=ending.state.value, seq=seq, ended_at=tx.now, expires_at=keep_until)
    tx.store.set_body(row.id, body)
    _settle(tx, row, (ending.output and ending.output.metrics.tokens_consumed) or 0, "[]")
    tx.touch(row.id)


def _settle(tx: Tx, row: CallRow, tokens: int, prompts: str) -> None:
    """Take a call's new token count and questions, and pass what changed to its parent."""
    spent = max(0, min(tokens, _MOST_TOKENS) - row.tokens)
    asks_otherwise = prompts != row.prompts
    if not (spent or asks_otherwise):
        return
    answered = "[]" if prompts == "[]" else row.answered
    tx.store.update(row, tokens=row.tokens + spent, prompts=prompts, answered=answered)
    parent = tx.store.task(row.parent) if row.parent else None
    if parent and parent.ended_at is None:
        if spent:
            tx.store.update(parent, child_tokens=parent.child_tokens + spent)
        if asks_otherwise:
            reports.show_prompts(tx, parent, reports.own_prompts(parent))


def _note_submission(tx: Tx, row: CallRow, message: AgentMessage) -> None:
    terms, request = _terms(message), message.payload
    assert isinstance(request, ExecutionRequest)
    tx.event(
        State.SUBMITTED,
        row,
        keeper=None if row.admitted else terms.chain[0].agent,
        parent=terms.chain[-2].task if row.parent else None,
        root=terms.chain[0].task,
        detached=bool(row.detached) or None,
        trace=terms.trace,
        reply_to=tx.seat.mailbox,
        deadline=row.deadline,
        text=request.command,
    )


def _send_request(
    tx: Tx, row: CallRow, message: AgentMessage, body: bytes, ticket: str | None
) -> None:
    address = tx.seat.topology.address(row.agent, "tasks")
    tx.send(parcel_for(message, body, address, tx.seat.mailbox), ticket)


def _ask_keeper(tx: Tx, row: CallRow, message: AgentMessage) -> None:
    chain = _terms(message).chain
    tx.tell(chain[0].agent, Admit(chain=chain), row.id, row.expires_at)


def _send_stop(tx: Tx, row: CallRow, *, out_of_time: bool = False, home: str | None = None) -> None:
    message = compose(
        MessageType.REQUEST,
        tx.seat.name,
        row.agent,
        ControlSignal(signal=Signal.CANCEL, reason=row.cancel_reason),
        ttl=tx.ttl_until(row.expires_at),
        correlation_id=UUID(row.id),
        note=Stop(caller=row.caller, reply_to=home, deadline_passed=out_of_time),
    )
    tx.post(message, tx.seat.topology.address(row.agent, "mail"), tx.seat.mailbox)


def _terms(message: AgentMessage) -> Terms:
    assert isinstance(message.bus, Terms)
    return message.bus


def _lost_to_conflict(tx: Tx, row: CallRow) -> bool:
    if row.state != State.REJECTED:
        return False
    return isinstance(ending_of(stored(tx.store.body(row.id))).error, Conflict)
