"""A task's messages, kept in the client's ledger beside the bus's own record of the task."""

import json
from collections.abc import Sequence

from a2a import types
from google.protobuf.json_format import MessageToDict, ParseDict

from bus import Bus, Status, Transaction

_MOST_MESSAGES = 100
_MOST_BYTES = 512 * 1024
_MESSAGE_BYTES = 64 * 1024


async def history_of(bus: Bus, task_id: str) -> list[types.Message]:
    kept = await bus.transact(lambda tx: tx.get(f"a2a/{task_id}", []))
    return [ParseDict(json.loads(text), types.Message()) for text in kept]


async def earlier_use(bus: Bus, task_id: str, key: str) -> str | None:
    """What `remember` was told of this message, if it has come before."""
    use: str | None = await bus.transact(lambda tx: tx.get(f"a2a/{task_id}/{key}"))
    return use


async def remember(
    bus: Bus, status: Status, key: str, use: str, messages: Sequence[types.Message]
) -> tuple[str, bool]:
    """Adds to the history once for each key. Gives the use on record, and whether it is new."""
    name, texts = f"a2a/{status.id}", [_stored(message, status) for message in messages]

    def add(tx: Transaction) -> tuple[str, bool]:
        if earlier := tx.get(f"{name}/{key}"):
            return earlier, False
        kept = [*tx.get(name, []), *texts][-_MOST_MESSAGES:]
        while len(json.dumps(kept)) > _MOST_BYTES:
            del kept[0]
        tx.put(name, kept)
        tx.put(f"{name}/{key}", use)
        return use, True

    return await bus.transact(add)


def _stored(message: types.Message, status: Status) -> str:
    place = {"taskId": status.id, "contextId": status.conversation}
    text = json.dumps(MessageToDict(message) | place)
    if len(text) <= _MESSAGE_BYTES:
        return text
    note = types.Part(text=f"[a message of {len(text):,} bytes, too large for the history]")
    short = types.Message(message_id=message.message_id, role=message.role, parts=[note])
    return json.dumps(MessageToDict(short) | place)
