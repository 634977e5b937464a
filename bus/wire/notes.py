"""The envelope's one extension field, `bus`: a versioned note of the task protocol."""

from typing import Annotated, Any, Literal
from uuid import UUID

from pydantic import Field, StrictBool, field_validator

from bus.wire.context import Failure, Hop, Label, Origin, Prompt, State
from bus.wire.fields import Count, Json, Model, Timestamp

VERSION = 1
Chain = Annotated[tuple[Hop, ...], Field(min_length=1)]


class _Note(Model):
    v: int = VERSION

    @field_validator("v")
    @classmethod
    def _known_version(cls, version: int) -> Any:
        if version != VERSION:
            raise ValueError(f"protocol version {version} is not {VERSION}; upgrade amqp-agent-bus")
        return version


class Terms(_Note):
    """On a task's request. The last hop of `chain` is the task itself."""

    kind: Literal["task"] = "task"
    data: Json = None
    deadline: Timestamp
    chain: Chain
    origin: Origin = Field(default_factory=Origin)
    requester: Label | None = None
    trace: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")] | None = None
    # The W3C context of the span that sent it. One that cannot be read is ignored, not refused.
    traceparent: Label | None = Field(default=None, exclude_if=lambda text: text is None)
    tracestate: Label | None = Field(default=None, exclude_if=lambda text: text is None)
    interactive: StrictBool = False


class Outcome(_Note):
    """On a task's result. With format `json`, the output's stdout holds a JSON value."""

    kind: Literal["result"] = "result"
    state: Literal[State.COMPLETED, State.FAILED, State.CANCELED, State.REJECTED]
    seq: Count = 1
    format: Literal["text", "json"] = "text"
    bare: StrictBool = False  # It answers a bare request, of which its caller has no record.
    errors: tuple[Failure, ...] = ()
    in_events: StrictBool = False  # Otherwise its caller puts the ending into the events.


class Progress(_Note):
    """A numbered update from callee to caller. Number 0 says that the task has not started."""

    kind: Literal["update"] = "update"
    state: Literal[State.SUBMITTED, State.WORKING, State.INPUT_REQUIRED]
    seq: Count
    text: str | None = None
    step: str | None = None  # The one in which the text was reported.
    prompts: tuple[Prompt, ...] = ()
    tokens: Count = 0


class Attach(_Note):
    """Repeat the updates after `after`, then the result, and keep the reply address informed."""

    kind: Literal["attach"] = "attach"
    caller: str | None = None
    after: Count = 0


class Stop(_Note):
    """On a Cancel. `caller` and `reply_to` are the task's own, for a third party's cancel."""

    kind: Literal["cancel"] = "cancel"
    caller: str | None = None
    reply_to: str | None = None
    deadline_passed: StrictBool = False


class Answer(_Note):
    kind: Literal["answer"] = "answer"
    caller: str | None = None
    prompt: UUID
    value: str


class Receipt(_Note):
    """On the reply to a plain request that failed, and to every answer."""

    kind: Literal["receipt"] = "receipt"
    errors: tuple[Failure, ...] = ()


class Admit(_Note):
    """Asks a tree's keeper whether the last hop may open."""

    kind: Literal["admit"] = "admit"
    chain: Annotated[tuple[Hop, ...], Field(min_length=2)]


class Verdict(_Note):
    """The keeper's answer: the task may open unless there is a refusal."""

    kind: Literal["verdict"] = "verdict"
    chain: Annotated[tuple[Hop, ...], Field(min_length=2)]
    refusal: Failure | None = None


class Usage(_Note):
    """The running total of the last hop's own tokens, for the keeper."""

    kind: Literal["usage"] = "usage"
    chain: Chain
    tokens: Count


class Closed(_Note):
    """Tells the keeper that the last hop no longer holds an open place."""

    kind: Literal["closed"] = "closed"
    chain: Annotated[tuple[Hop, ...], Field(min_length=2)]


class Exhausted(_Note):
    """From the keeper: the task may start no new step."""

    kind: Literal["exhausted"] = "exhausted"
    refusal: Failure


class Wake(_Note):
    """Between processes on one ledger: these records changed. `None` means any of them."""

    kind: Literal["wake"] = "wake"
    subjects: tuple[str, ...] | None = None


AnyNote = (
    Terms
    | Outcome
    | Progress
    | Attach
    | Stop
    | Answer
    | Receipt
    | Admit
    | Verdict
    | Usage
    | Closed
    | Exhausted
    | Wake
)
Note = Annotated[AnyNote, Field(discriminator="kind")]
