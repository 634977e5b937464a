"""More input for a running task, and tasks that take turns in one conversation."""

from dataclasses import dataclass
from uuid import UUID

import orjson

from bus.errors import BusError, Conflict, Refused, UnknownTask
from bus.ledger.rows import CallRow, InputRow, TaskRow
from bus.rules.ids import task_ref
from bus.transactions import reports
from bus.transactions.tx import Tx
from bus.wire.envelope import AgentMessage, expires_at
from bus.wire.names import folded
from bus.wire.notes import Steer

MAX_STEERING = 1000
MAX_EXCHANGES = 100
MAX_EXCHANGE_BYTES = 32 * 1024 * 1024
_TURN = "turn"


@dataclass(frozen=True)
class Stored:
    """An earlier task of a conversation."""

    request: bytes
    result: bytes
    steering: tuple[str, ...]


def ended_subject(task_id: str) -> str:
    return f"ended:{task_id}"


def steering_subject(ref: str) -> str:
    return f"steering:{ref}"


def take_turn(tx: Tx, row: TaskRow, follows: UUID | None) -> list[Stored] | str:
    """The earlier exchanges, the same on every replay; or the id of the task to wait for."""
    assert row.conversation
    memo = tx.store.memo(row.ref, _TURN)
    if memo is None:
        if blocker := _blocker(tx, row, follows):
            tx.store.add_notice(blocker, reports.AWAITED, "", row.expires_at)
            return blocker
        ended = tx.store.ended_in_conversation(row.conversation, row.sender, MAX_EXCHANGES)
        memo = orjson.dumps([task.ref for task in ended])
        tx.store.set_memo(row.ref, _TURN, memo)
    exchanges, room = [], MAX_EXCHANGE_BYTES
    for ref in orjson.loads(memo):
        request, result = tx.store.request(ref), tx.store.result(ref)
        steering = tuple(text.text for text in tx.store.inputs(ref))
        if (room := room - len(request) - len(result) - sum(map(len, steering))) < 0:
            break
        if request and result:
            exchanges.append(Stored(request, result, steering))
    return exchanges[::-1]


def send_steering(tx: Tx, call: CallRow, message_id: UUID, text: str, reply_to: str | None) -> bool:
    """False if it was sent before."""
    name = f"steer:{message_id}"
    known = tx.store.memo(call.id, name)
    if known and orjson.loads(known)["bus"]["text"] != text:
        raise Conflict("this key was used to steer with other text; use a new key")
    if known:
        return False
    if call.ended_at is not None or call.canceled_at is not None:
        raise _too_late(call.id)
    if tx.store.count_memos(call.id, "steer:") >= MAX_STEERING:
        raise _too_much(call.id)
    message = tx.note(Steer(text=text), call.agent, call.id, call.expires_at)
    message = message.model_copy(update={"id": message_id})
    tx.store.set_memo(call.id, name, message.to_json())
    tx.post(message, tx.seat.topology.address(call.agent, "mail"), reply_to)
    return True


def on_steer(tx: Tx, task_id: str, message: AgentMessage, note: Steer) -> BusError | None:
    """Kept under its sender's name, so it can reach no other caller's task."""
    ref = task_ref(task_id, folded(message.sender.agent_id))
    if tx.store.get(InputRow, ref, str(message.id)):
        return None
    rows = tx.store.tasks_with_id(task_id)
    row = next((row for row in rows if row.ref == ref), None)
    if rows and row is None:
        return UnknownTask("this caller has no such task", task_id=task_id)
    if row and row.ended_at is not None:
        return _too_late(task_id)
    if (count := tx.store.count_inputs(ref)) >= MAX_STEERING:
        return _too_much(task_id)
    until = max(expires_at(message), row.expires_at if row else 0)
    tx.store.insert(
        InputRow(
            record=ref, id=str(message.id), number=count, body=note.text.encode(), expires_at=until
        )
    )
    tx.store.add_notice(task_id, reports.STEERED, "", until)
    tx.touch(steering_subject(ref))
    return None


def read_steering(tx: Tx, row: TaskRow, memo: str, *, or_nothing: bool) -> list[str] | None:
    """Take what is unread, and record that. `None` if there is none, and the task will wait."""
    unread = tx.store.inputs(row.ref, unread_only=True)
    if not (unread or or_nothing):
        return None
    for text in unread:
        tx.store.update(text, taken=1)
    texts = [text.text for text in unread]
    tx.store.set_memo(row.ref, memo, orjson.dumps(texts))
    return texts


def _blocker(tx: Tx, row: TaskRow, follows: UUID | None) -> str | None:
    assert row.conversation
    if follows and str(follows) != row.id:
        before = tx.store.task(f"{follows}/{row.sender}")
        if before is None or before.ended_at is None:  # It may still be on its way.
            return str(follows)
    place = row.turn, row.created_at, row.id
    for other in tx.store.open_in_conversation(row.conversation, row.sender):
        if (other.turn, other.created_at, other.id) < place or tx.store.memo(other.ref, _TURN):
            return other.id
    return None


def _too_late(task_id: str) -> Refused:
    why = "the task has ended, so it reads no more; use follow_up"
    return Refused(why, code="ended", task_id=task_id)


def _too_much(task_id: str) -> Refused:
    why = f"a task can be steered {MAX_STEERING:,} times; use follow_up"
    return Refused(why, code="too_much_steering", task_id=task_id)
