"""All that the page can change. Each is a row of a table, and read-only mode refuses them all."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from pydantic import BaseModel, Field

from bus.errors import Refused, Unreachable
from bus.ops.dead import purge_dead, replay_dead
from bus.ops.views import Facts
from bus.runtime.connection import Bus, session_of
from bus.runtime.handle import Handle
from bus.wire.context import Prompt, State

MOST_LETTERS = 5000
_LOOK_EVERY = 0.05


class TaskOrder(BaseModel, extra="forbid"):
    reason: str = ""
    prompt: str = ""
    value: str = ""


class LetterOrder(BaseModel, extra="forbid"):
    refs: list[str] = Field(min_length=1, max_length=MOST_LETTERS)


@dataclass(frozen=True)
class TaskAction:
    """With a `label`, a task in one of `states` has a button, which first shows `warning`."""

    run: Callable[[Bus, Handle, TaskOrder], Awaitable[Facts]]
    label: str | None = None
    warning: str = ""
    states: tuple[State, ...] = (State.SUBMITTED, State.WORKING, State.INPUT_REQUIRED)


async def _cancel(_: Bus, handle: Handle, order: TaskOrder) -> Facts:
    status = await handle.status()
    if not status.done or status.unconfirmed:
        status = await handle.cancel(order.reason or "canceled from the dashboard")
        if status.unconfirmed:
            why = f"{status.agent} is silent, and gets it when it is back"
            return {"ok": False, "message": f"The cancel is sent but unconfirmed: {why}."}
        if status.state is State.CANCELED:
            return {"ok": True, "message": "The task is canceled."}
    return {"ok": False, "message": f"The task had already ended: {status.state}."}


async def _answer(bus: Bus, handle: Handle, order: TaskOrder) -> Facts:
    await handle.answer((await _open_prompt(bus, handle, order.prompt)).id, order.value)
    return {"ok": True, "message": "The answer is sent."}


async def _reveal(bus: Bus, handle: Handle, order: TaskOrder) -> Facts:
    """A question that its agent keeps out of the events."""
    prompt = await _open_prompt(bus, handle, order.prompt)
    return prompt.model_dump(mode="json", include={"question", "buttons"})


async def _open_prompt(bus: Bus, handle: Handle, prompt_id: str) -> Prompt:
    """Our ledger may know only an earlier question, while news of this one is on its way."""
    give_up = time.monotonic() + session_of(bus).tuning.grace
    while True:
        status = await handle.status()
        if found := next((p for p in status.prompts if str(p.id) == prompt_id), None):
            return found
        if status.done or time.monotonic() > give_up:
            break
        await asyncio.sleep(_LOOK_EVERY)
    if status.note:
        raise Unreachable(f"nothing was done, as that question cannot be had now: {status.note}")
    why = "the question is closed: it was answered, it timed out, or its task ended"
    raise Refused(why, code="prompt_closed")


async def _replay(bus: Bus, order: LetterOrder) -> Facts:
    outcomes = await replay_dead(bus, order.refs)
    stayed = Counter(each.outcome for each in outcomes if not each.ok)
    message = f"Replayed {len(outcomes) - stayed.total():,} of {len(outcomes):,}."
    message += "".join(f" {count:,} not: {why}." for why, count in stayed.most_common(3))
    return {"ok": not stayed, "message": message}


async def _purge(bus: Bus, order: LetterOrder) -> Facts:
    count, wanted = await purge_dead(bus, order.refs), len(order.refs)
    rest = " The rest were gone, or someone is reading them." if count < wanted else ""
    return {"ok": not rest, "message": f"Purged {count:,} of {wanted:,}.{rest}"}


ON_TASKS = {
    "cancel": TaskAction(
        _cancel, "Cancel task", "This stops the task and all beneath it. It cannot be undone."
    ),
    "answer": TaskAction(_answer),
    "reveal": TaskAction(_reveal),
}
ON_LETTERS = {"replay": _replay, "purge": _purge}
BUTTONS = [
    {"name": name, "label": action.label, "warning": action.warning, "states": action.states}
    for name, action in ON_TASKS.items()
    if action.label
]
