"""What a caller can see of a task."""

from dataclasses import dataclass, field
from typing import Any

from bus.errors import BusError, DeadlineExceeded, TaskCanceled
from bus.ledger.rows import CallRow
from bus.rules.lifecycle import is_final
from bus.transactions.prompts import open_prompts
from bus.wire.context import Origin, Prompt, State
from bus.wire.envelope import stored
from bus.wire.payloads import Output
from bus.wire.results import Ending, ending_of


@dataclass(frozen=True)
class Update:
    """`seq` is the cursor to give to `updates(after=)`."""

    seq: int
    state: State
    text: str | None = None
    prompts: tuple[Prompt, ...] = ()


@dataclass(frozen=True)
class Status:
    """`unconfirmed` means that the caller gave up on an agent that stayed silent."""

    id: str
    agent: str
    state: State
    prompts: tuple[Prompt, ...]
    tokens: int
    requester: str | None
    note: str | None = None  # Why it waits, if the directory shows a reason.
    unconfirmed: bool = False
    _origin: str = field(default="{}", repr=False)
    _ending: Ending | None = field(default=None, repr=False)
    _canceled: bool = field(default=False, repr=False)

    @property
    def done(self) -> bool:
        return is_final(self.state)

    @property
    def conversation(self) -> str | None:
        return Origin.model_validate_json(self._origin).conversation

    @property
    def output(self) -> Output | None:
        return self._ending.output if self._ending else None

    @property
    def value(self) -> Any:
        """What the handler returned, once the task is completed."""
        return self._ending.value if self._ending and self.state is State.COMPLETED else None

    @property
    def error(self) -> BusError | None:
        if not self.unconfirmed:
            return self._ending.error if self._ending else None
        what, cls = (
            ("canceled", TaskCanceled)
            if self._canceled
            else ("the deadline passed", DeadlineExceeded)
        )
        error = cls(f"{what}, unconfirmed: its agent is silent", agent=self.agent, task_id=self.id)
        error.unconfirmed = True
        return error


def ends_by(row: CallRow) -> float:
    """When the callee should have ended the task, at the latest."""
    return min(row.deadline, row.canceled_at or row.deadline)


def status_of(row: CallRow, result: bytes, *, given_up: bool, note: str | None = None) -> Status:
    canceled = ends_by(row) < row.deadline
    state, prompts = State(row.state), open_prompts(row)
    if given_up:
        state, prompts = State.CANCELED if canceled else State.FAILED, ()
    elif state is State.INPUT_REQUIRED and not prompts:  # Answered; the agent's word is on its way.
        state = State.WORKING
    return Status(
        id=row.id,
        agent=row.agent,
        state=state,
        prompts=prompts,
        tokens=row.tokens,
        requester=row.requester,
        note=note,
        unconfirmed=given_up,
        _origin=row.origin,
        _ending=ending_of(stored(result)) if result and not given_up else None,
        _canceled=canceled,
    )
