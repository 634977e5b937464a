"""One task as the events tell it. They may come twice and in any order, and add up the same."""

from dataclasses import dataclass, field
from sys import intern

from bus.errors import NoRoute
from bus.rules.lifecycle import is_final
from bus.wire.context import Button, State
from bus.wire.events import Event

KEPT_STEPS = 200
KEPT_QUESTIONS = 200
KEPT_ATTEMPTS = 50


@dataclass(slots=True)
class StepRecord:
    """`name` is `None` if the agent hides its text, and `ended_at` while the step runs."""

    name: str | None
    attempt: int
    began_at: float
    ended_at: float | None
    error: str | None


@dataclass(slots=True)
class QuestionRecord:
    id: str
    text: str | None = None
    buttons: tuple[Button, ...] = ()
    asked_at: float | None = None
    closed_at: float | None = None


@dataclass(slots=True)
class Details:
    """What most tasks never have."""

    steps: dict[tuple[str | None, int], StepRecord] = field(default_factory=dict)
    older_steps: int = 0
    questions: dict[str, QuestionRecord] = field(default_factory=dict)
    resumed: dict[int, float] = field(default_factory=dict)
    progress: tuple[float, str] | None = None
    sleeps_until: float = 0
    canceling_since: float | None = None


_NO_DETAILS = Details()


@dataclass(slots=True, eq=False)
class TaskRecord:
    """`tokens` are the task's own. `whole` is false until its submission has been read."""

    id: str
    agent: str
    caller: str
    submitted_at: float
    last_event_at: float
    whole: bool = False
    state: State = State.SUBMITTED
    parent: str | None = None
    root: str | None = None
    trace: str | None = None
    text: str | None = None
    keeper: str | None = None
    admitted: bool = False
    deadline: float | None = None
    accepted_at: float | None = None
    ended_at: float | None = None
    attempts: int = 0
    seq: int = 0
    tokens: int = 0
    code: str | None = None
    error: str | None = None
    cause: str | None = None
    details: Details = field(default_factory=lambda: _NO_DETAILS)

    @property
    def is_open(self) -> bool:
        return self.ended_at is None

    @property
    def awaits_admission(self) -> bool:
        return self.keeper is not None and not self.admitted and not self.attempts

    @property
    def steps(self) -> list[StepRecord]:
        return sorted(self.details.steps.values(), key=lambda step: step.began_at)

    @property
    def finished_steps(self) -> int:
        done = (step.ended_at is not None for step in self.details.steps.values())
        return self.details.older_steps + sum(done)

    @property
    def running_steps(self) -> list[StepRecord]:
        """A step of an earlier attempt died with its process."""
        running = (s for s in self.steps if s.ended_at is None and s.attempt == self.attempts)
        return list(running) if self.is_open else []

    @property
    def open_questions(self) -> list[QuestionRecord]:
        asked = (q for q in self.details.questions.values() if q.closed_at is None)
        return sorted(asked, key=lambda question: question.asked_at or 0) if self.is_open else []


def new_record(event: Event) -> TaskRecord:
    return TaskRecord(event.task, intern(event.agent), intern(event.caller), event.at, event.at)


def apply(record: TaskRecord, event: Event) -> None:
    record.last_event_at = max(record.last_event_at, event.at)
    record.attempts = max(record.attempts, event.attempt)
    record.tokens = max(record.tokens, event.tokens)
    if event.accepted is not None:
        record.accepted_at = min(event.accepted, record.accepted_at or event.accepted)
    if not record.whole:
        record.submitted_at = min(record.submitted_at, event.accepted or event.at)
    if event.event == State.SUBMITTED:
        _submit(record, event)
    elif is_final(event.event):
        _end(record, event)
    elif event.event in (State.WORKING, State.INPUT_REQUIRED):
        if event.seq > record.seq and record.is_open:
            record.seq, record.state = event.seq, State(event.event)
    elif event.event == "admitted":
        record.admitted = True
    elif event.event != "usage":
        if record.details is _NO_DETAILS:
            record.details = Details()
        _add_detail(record.details, event)


def _submit(record: TaskRecord, event: Event) -> None:
    # A root that found no queue never ran, and its key may be used again.
    again = _found_no_queue(record) and event.at > (record.ended_at or 0)
    if again:
        record.state, record.ended_at, record.code, record.error = State.SUBMITTED, None, None, None
    earlier_try = record.whole and event.at < record.submitted_at
    if again or earlier_try or not record.whole:
        record.whole, record.submitted_at, record.deadline = True, event.at, event.deadline
        record.parent, record.root, record.keeper = event.parent, event.root, event.keeper
        record.agent, record.caller = intern(event.agent), intern(event.caller)
        record.text, record.trace = event.text, event.trace


def _end(record: TaskRecord, event: Event) -> None:
    if event.code == NoRoute.default_code and event.at < record.last_event_at and not record.parent:
        return
    if record.is_open or _found_no_queue(record) or event.at < (record.ended_at or 0):
        record.state, record.ended_at = State(event.event), event.at
        record.code, record.error, record.cause = event.code, event.text, event.cause


def _found_no_queue(record: TaskRecord) -> bool:
    return record.state is State.REJECTED and record.code == NoRoute.default_code


def _add_detail(details: Details, event: Event) -> None:
    match event.event:
        case "step" | "step-running":
            _add_step(details, event)
        case "question" | "answered" if event.prompt:
            _add_question(details, event.prompt, event)
        case "resumed" if len(details.resumed) < KEPT_ATTEMPTS:
            details.resumed[event.attempt] = event.at
        case "progress" if event.text is not None:
            details.progress = max(details.progress or (0, ""), (event.at, event.text))
        case "sleep":
            details.sleeps_until = max(details.sleeps_until, event.until or 0)
        case "canceling":
            details.canceling_since = min(details.canceling_since or event.at, event.at)


def _add_step(details: Details, event: Event) -> None:
    steps, key = details.steps, (event.step, event.attempt)
    ended_at = event.at if event.event == "step" else None
    if key not in steps or event.at > (steps[key].ended_at or 0):
        began_at = event.at - event.seconds
        steps[key] = StepRecord(event.text, event.attempt, began_at, ended_at, event.code)
    if len(steps) > 2 * KEPT_STEPS:
        by_age = sorted(steps, key=lambda key: (steps[key].ended_at is None, steps[key].began_at))
        for oldest in by_age[:KEPT_STEPS]:
            details.older_steps += steps.pop(oldest).ended_at is not None


def _add_question(details: Details, prompt: str, event: Event) -> None:
    questions = details.questions
    question = questions.setdefault(prompt, QuestionRecord(prompt))
    if event.event == "question":
        question.text, question.buttons, question.asked_at = event.text, event.buttons, event.at
    else:
        question.closed_at = event.at
    if len(questions) > KEPT_QUESTIONS:
        # Settled ones go first: half of a pair must stay until the other half has come.
        settled = (q.id for q in questions.values() if q.asked_at and q.closed_at)
        del questions[next(settled, next(iter(questions)))]
