"""Pause and Resume: for a task and all beneath it, or for an agent's intake.

A task has a switch for each source, and is paused while any is on. Each switch keeps its latest
stamp, so signals may come twice, in any order, and before the task does.
"""

from uuid import UUID

import orjson

from bus.ledger.rows import CallRow, HoldRow, TaskRow
from bus.transactions import reports
from bus.transactions.tx import Tx
from bus.wire.codec import clip
from bus.wire.envelope import AgentMessage, MessageType, compose, expires_at
from bus.wire.names import folded
from bus.wire.notes import Control, Source
from bus.wire.payloads import ControlSignal, Signal

INTAKE = ""  # In place of a task's id.
_FOR_EVER = 2.0**40
_CLOCKS_DIFFER = 60


def micros(moment: float) -> int:
    return round(moment * 1_000_000)


def on_signal(tx: Tx, subject: str, message: AgentMessage, signal: ControlSignal) -> bool:
    """Set a switch. False if it has had a later signal."""
    note = message.bus if isinstance(message.bus, Control) else Control()
    # A sender whose clock is far ahead must not outrank everyone from now on.
    sent = micros(min(message.timestamp.timestamp(), tx.now + _CLOCKS_DIFFER))
    tuning = tx.seat.tuning
    until = max(expires_at(message), tx.now + tuning.deadline + tuning.retention)
    hold = HoldRow(
        record=subject,
        source=note.source,
        why=note.words or _why(note.source, folded(message.sender.agent_id), signal),
        stamp=note.stamp or sent,
        answers=note.answers,
        expires_at=until if subject else _FOR_EVER,
    )
    if old := tx.store.get(HoldRow, subject, note.source):
        if (hold.stamp, hold.why is None) <= (old.stamp, old.why is None):
            return False
        tx.store.delete(HoldRow, subject, note.source)
    tx.store.insert(hold)
    return True


def on_intake_signal(tx: Tx, message: AgentMessage, signal: ControlSignal) -> None:
    on_signal(tx, INTAKE, message, signal)
    look_at_intake(tx)
    tx.touch(tx.seat.intake)


def look_at_intake(tx: Tx) -> None:
    paused = _first_reason(tx, INTAKE)
    tx.after(lambda: setattr(tx.seat, "paused", paused))


def refresh(tx: Tx, row: TaskRow) -> bool:
    """Bring an open task in line with its switches. Returns whether that changed it."""
    why, was_paused = _first_reason(tx, row.id), row.paused is not None
    if why == row.paused:
        return False
    tx.store.update(row, paused=why)
    reports.restate(tx, row)
    tx.event("resumed" if why is None else "paused", row, seq=row.seq, text=why)
    tx.touch(row.ref)
    if was_paused != (why is not None):
        for child in tx.store.children(row.ref):
            pass_down(tx, row, child)
    return True


def pass_down(tx: Tx, parent: TaskRow, child: CallRow) -> None:
    held = parent.paused is not None and parent.ended_at is None
    stamp = 2 * parent.seq + (parent.ended_at is not None)
    send(tx, child, held, Control(caller=child.caller, source="above", stamp=stamp + 1))


def send(
    tx: Tx,
    call: CallRow,
    held: bool,
    note: Control,
    reason: str | None = None,
    receipt: tuple[UUID, str] | None = None,
) -> None:
    """`receipt` is the message's id, and the queue that awaits word of it."""
    if call.ended_at is None:
        signal = ControlSignal(signal=Signal.PAUSE if held else Signal.RESUME, reason=reason)
        message = control_message(tx, call, signal, note, receipt and receipt[0])
        tx.store.set_memo(call.id, f"hold:{note.source}", message.to_json())
        tx.post(message, tx.seat.topology.address(call.agent, "mail"), receipt and receipt[1])


def remember(tx: Tx, call: CallRow, stamp: int, why: str | None) -> None:
    """Keep a switch as its agent reported it, to be sent along if the request goes again."""
    name = "hold:reported"
    known = tx.store.memo(call.id, name)
    if stamp > (orjson.loads(known)["bus"]["stamp"] if known else 0):
        signal = ControlSignal(signal=Signal.RESUME if why is None else Signal.PAUSE)
        note = Control(caller=call.caller, stamp=stamp, words=why)
        tx.store.set_memo(call.id, name, control_message(tx, call, signal, note, None).to_json())


def control_message(
    tx: Tx, call: CallRow, signal: ControlSignal, note: Control, message_id: UUID | None
) -> AgentMessage:
    return compose(
        MessageType.REQUEST,
        tx.seat.name,
        call.agent,
        signal,
        ttl=tx.ttl_until(call.expires_at),
        message_id=message_id,
        correlation_id=UUID(call.id),
        note=note,
    )


def _first_reason(tx: Tx, subject: str) -> str | None:
    return next((hold.why for hold in tx.store.holds(subject) if hold.why is not None), None)


def _why(source: Source, sender: str, signal: ControlSignal) -> str | None:
    if signal.signal is not Signal.PAUSE:
        return None
    who = {"own": "paused by {}", "above": "paused with its parent at {}", "owner": "held by {}"}
    reason = f": {clip(signal.reason, 1000)}" if signal.reason else ""
    return who[source].format(clip(sender, 80)) + reason
