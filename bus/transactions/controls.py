"""Sends each ControlSignal that reaches an agent to what handles it, and says how that went."""

from uuid import UUID

from bus.errors import BusError, Refused
from bus.transactions import callee, holds, reports, retries
from bus.transactions.tx import Tx
from bus.wire.envelope import AgentMessage, MessageType, answering, via
from bus.wire.failures import describe
from bus.wire.names import folded
from bus.wire.notes import Control, Receipt
from bus.wire.parcels import parcel_for
from bus.wire.payloads import ControlSignal, Signal
from bus.wire.topology import to_queue


def on_control(tx: Tx, subject: UUID | None, message: AgentMessage, signal: ControlSignal) -> None:
    if subject is None:
        holds.on_intake_signal(tx, message, signal)
        send_receipt(tx, message)
        return
    task_id = str(subject)
    if signal.signal in (Signal.CANCEL, Signal.SKIP):
        callee.stop(tx, task_id, message, signal)
        return
    note = message.bus if isinstance(message.bus, Control) else None
    sender, named = folded(message.sender.agent_id), note.caller if note else None
    row = callee.find(tx, task_id, sender, named)
    error = new_task = None
    if signal.signal is Signal.RETRY:
        try:
            new_task = retries.on_retry(tx, row, message)
        except Refused as refusal:
            error = refusal
    else:
        record = row.ref if row else callee.early_record(tx, task_id, sender, named)
        holds.on_signal(tx, record, message, signal)
        if row and row.ended_at is None:
            tx.touch(row.ref)
            if not holds.refresh(tx, row) and note and note.source == "own":
                reports.restate(tx, row)  # Its sender has guessed at the outcome.
    if note:  # A bare sender's reply queue may be meant for the task's one result.
        send_receipt(tx, message, error, new_task)
    elif error:
        address = tx.seat.topology.address(tx.seat.name, "mail")
        tx.bury(parcel_for(message, message.to_json(), address), "refused", error.message)


def send_receipt(
    tx: Tx, message: AgentMessage, error: BusError | None = None, task: UUID | None = None
) -> None:
    if queue := via(message).reply_to:
        about = message.correlation_id
        receipt = Receipt(errors=describe(error, tx.seat.name, about) if error else (), task=task)
        tx.post(answering(message, MessageType.ACK, None, tx.seat.name, receipt), to_queue(queue))
