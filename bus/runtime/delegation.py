"""From a target and some text to a task on record: as a root, or as another task's child."""

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, TypedDict
from uuid import UUID

from pydantic import ValidationError

from bus.errors import BusError, DeadlineExceeded, InvalidMessage, NoRoute
from bus.ledger.rows import CallRow, TaskRow
from bus.rules import ids, routing
from bus.rules.admission import capped, shape_refusal
from bus.runtime import tracing
from bus.runtime.attempt import Attempt, current_step
from bus.runtime.handle import Handle, admitted, waiting_note
from bus.runtime.participant import Participant
from bus.runtime.session import Session
from bus.transactions import attempts, caller, reports
from bus.transactions.caller import Draft
from bus.transactions.tx import Tx
from bus.transport.base import Unroutable
from bus.wire.artifacts import Artifact
from bus.wire.codec import digest, dump
from bus.wire.context import Hop, Limits, Origin, State
from bus.wire.envelope import AgentEndpoint, MessageType, Party, compose, endpoint, invalid
from bus.wire.failures import revive
from bus.wire.names import is_name
from bus.wire.notes import Terms
from bus.wire.payloads import ExecutionContext, ExecutionRequest
from bus.wire.traces import Trace

log = logging.getLogger("bus")
When = float | timedelta | datetime
_NO_LIMITS = Limits()
_LONGEST = 3650 * 86_400


class Options(TypedDict, total=False):
    data: Any
    key: str | None
    deadline: When | None
    budget: Limits | None
    artifacts: Sequence[Artifact]
    context: ExecutionContext | None


class RootOptions(Options, total=False):
    origin: Origin | None
    requester: str | None
    timeout: float | None


class ChildOptions(Options, total=False):
    detached: bool


@dataclass(frozen=True)
class _Lineage:
    """What a task takes from where it stands."""

    above: tuple[Hop, ...]
    origin: Origin
    requester: str | None
    trace: Trace
    interactive: bool
    deadline: float
    detached: bool = False
    parent: str | None = None
    parents_deadline: float = 0  # Until then a replay may ask for this child again.


async def delegate_root(
    participant: Participant, target: Party, text: str, options: RootOptions
) -> Handle:
    """Returns once the broker has confirmed the request."""
    _check(options, RootOptions, text)
    task_id = ids.root_id(participant.seat.topology.team, participant.name, options.get("key"))
    above = tracing.ambient() or Trace(task_id.hex)
    with tracing.delegating(endpoint(target).agent_id, task_id, above) as span:
        return await _open_root(participant, task_id, target, text, options, span.trace or above)


async def _open_root(
    participant: Participant,
    task_id: UUID,
    target: Party,
    text: str,
    options: RootOptions,
    trace: Trace,
) -> Handle:
    session, seat = participant.session, participant.seat
    deadline = options.get("deadline")
    lineage = _Lineage(
        above=(),
        origin=(options.get("origin") or Origin()).model_copy(update={"agent": seat.name}),
        requester=options.get("requester"),
        trace=trace,
        interactive=True,
        deadline=moment(seat.tuning.deadline if deadline is None else deadline, "deadline"),
    )
    ticket, on_record = seat.ticket(), False

    def record(tx: Tx) -> tuple[CallRow, bool]:
        row, is_new = caller.open_call(tx, draft, ticket)
        # The process that first recorded it may have died before the broker had it.
        return row, is_new or (row.ended_at is None and caller.send_again(tx, row, ticket))

    try:
        async with asyncio.timeout(options.get("timeout") or seat.tuning.timeout):
            await session.transport.connected()
            draft = await _draft(participant, task_id, target, text, options, lineage)
            with participant.outbox.watching(ticket) as confirmed:
                on_record = True
                row, sent = await participant.transact(record)
                if sent:
                    await confirmed
    except TimeoutError:
        why = participant.ledger.problem
        error = await session.post.unreachable("the task", may_arrive=on_record, why=why)
        if on_record:
            error.message = error.message.replace("may still arrive", "may still arrive and run")
        error.task_id = str(task_id)
        raise error from None
    except Unroutable:
        raise no_route(session, endpoint(target).agent_id) from None
    _warn_if_offline(participant, row, trace)
    return Handle(participant, row.id)


async def delegate_child(
    attempt: Attempt, target: Party, text: str, options: ChildOptions
) -> Handle:
    """Returns once the tree's keeper has admitted it; the outbox rides out any outage."""
    _check(options, ChildOptions, text)
    work, key = attempt.work, options.get("key")
    if key is None:
        request = _request(work.id, endpoint(target), text, options)
        identity = attempt.identify("call", _fingerprint(endpoint(target), request, options))
    else:
        identity = f"key:{key}"
    task_id = ids.child_id(work.id, work.caller, identity)
    attempt.claimed.add(str(task_id))
    above = tracing.within(work)
    if str(task_id) in attempt.sent_before:  # A replay sends nothing, so it has no span.
        return await _open_child(attempt, task_id, target, text, options, above)
    with tracing.delegating(endpoint(target).agent_id, task_id, above) as span:
        return await _open_child(attempt, task_id, target, text, options, span.trace or above)


async def _open_child(
    attempt: Attempt, task_id: UUID, target: Party, text: str, options: ChildOptions, trace: Trace
) -> Handle:
    participant, work = attempt.participant, attempt.work
    deadline, detached = options.get("deadline"), bool(options.get("detached"))
    lineage = _Lineage(
        above=work.chain,
        origin=work.origin,
        requester=work.requester,
        trace=trace,
        interactive=work.interactive and not detached,
        deadline=min(
            attempt.deadline, math.inf if deadline is None else moment(deadline, "deadline")
        ),
        detached=detached,
        parent=attempt.ref,
        parents_deadline=attempt.deadline,
    )
    if options.get("context") is None:
        inherited = {"task_id": str(task_id), "phase": endpoint(target).phase}
        options = {**options, "context": work.request.context.model_copy(update=inherited)}

    def record(tx: Tx, parent: TaskRow) -> tuple[CallRow, bool]:
        row, is_new = caller.open_call(tx, draft)
        if is_new:
            attempts.made_progress(tx, parent)
        if is_new and note and is_news:
            reports.report(tx, parent, note, None)
        return row, is_new

    with attempt.interruptible():
        draft = await _draft(participant, task_id, target, text, options, lineage)
        note = waiting_note(participant, draft.row.agent, queued=False)
        is_news = bool(note) and attempt.claim(f"offline:{draft.row.agent}")
        row, is_new = await attempt.commit(record)
    if is_new:
        attempt.occupant.cleared()
        _warn_if_offline(participant, row, trace)
    handle = Handle(participant, row.id)
    if not row.admitted:
        await admitted(handle)
    return handle


async def find_agent(
    session: Session, target: str, task_id: UUID, chain: Sequence[str] = ()
) -> str | None:
    """The agent that a name, `role:x` or `skill:x` means."""
    directory = session.directory
    if routing.is_selector(target):
        if found := routing.select(target, directory.agents(), task_id, chain):
            return found
        # It may have started a moment ago. A miss counts only against a directory that is current.
        while not await directory.sync():
            await asyncio.sleep(0.1)
        return routing.select(target, directory.agents(), task_id, chain)
    if not is_name(target):
        return None
    name = target.lower()
    if (member := directory.member(name)) and not member.retired:
        return name
    for lane in ("tasks", "inbox"):  # An agent in another language need not publish a card.
        if await session.transport.inspect(session.topology.queue_name(name, lane)):
            return name
    return None


def no_route(session: Session, target: str) -> NoRoute:
    others = [agent for agent in session.directory.agents() if agent.name != target.lower()]
    return routing.no_route(target, session.topology.team, others)


def moment(when: When, what: str) -> float:
    if isinstance(when, datetime):
        seconds = when.timestamp() - time.time()
    else:
        seconds = when.total_seconds() if isinstance(when, timedelta) else when
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds < _LONGEST:
        raise InvalidMessage(f"{what} takes seconds, a timedelta or a datetime, within ten years")
    return time.time() + max(seconds, 0)


def _check(options: Options, kind: type[Any], text: str) -> None:
    if unknown := options.keys() - kind.__optional_keys__:
        known = ", ".join(sorted(kind.__optional_keys__))
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {known}")
    if not isinstance(text, str):
        raise InvalidMessage(f"a task's text is a str, not a {type(text).__name__}; use data=")
    if not isinstance(options.get("key"), str | None) or options.get("key") == "":
        raise InvalidMessage("a key is text that is not empty")
    dump(options.get("key"))
    for option, cls, name in (("budget", Limits, "Budget"), ("origin", Origin, "Origin")):
        if not isinstance(options.get(option), cls | None):
            raise InvalidMessage(f"{option}= takes {name}(...)")


def _request(task_id: UUID, to: AgentEndpoint, text: str, options: Options) -> ExecutionRequest:
    context = options.get("context") or ExecutionContext(
        task_id=to.task_id or str(task_id),
        item_id=to.item_id or "",
        cycle=0,
        phase=to.phase,
        workspace_root="",
        workspace_id="",
    )
    try:
        artifacts = list(options.get("artifacts") or ())
        return ExecutionRequest(command=text, context=context, input_artifacts=artifacts)
    except ValidationError as error:
        raise invalid(error) from None


def _fingerprint(to: AgentEndpoint, request: ExecutionRequest, options: Options) -> str:
    return digest(to.agent_id.lower(), ids.fingerprint(request, options.get("data"), to.phase))


async def _draft(
    participant: Participant,
    task_id: UUID,
    target: Party,
    text: str,
    options: Options,
    lineage: _Lineage,
) -> Draft:
    session, seat, to = participant.session, participant.seat, endpoint(target)
    found = await find_agent(session, to.agent_id, task_id, [hop.agent for hop in lineage.above])
    agent, now = found or "unknown", time.time()
    request = _request(task_id, to, text, options)
    try:
        budget = options.get("budget") or _NO_LIMITS
        hop = Hop(task=task_id, agent=agent, budget=budget, detached=lineage.detached)
        terms = Terms(
            data=options.get("data"),
            deadline=datetime.fromtimestamp(lineage.deadline, UTC),
            chain=(*lineage.above, hop),
            origin=lineage.origin,
            requester=lineage.requester,
            trace=lineage.trace.id,
            traceparent=lineage.trace.traceparent,
            tracestate=lineage.trace.state,
            interactive=lineage.interactive,
        )
    except ValidationError as error:
        raise invalid(error) from None
    message = compose(
        MessageType.REQUEST,
        seat.name,
        to if to.agent_id == agent else to.model_copy(update={"agent_id": agent}),
        request,
        ttl=max(0, lineage.deadline - now),
        message_id=task_id,
        note=terms,
    )
    member, step = session.directory.member(agent), current_step.get()
    row = CallRow(
        id=str(task_id),
        caller=seat.name,
        parent=lineage.parent,
        step=step.memo if step and lineage.parent else None,
        agent=agent,
        epoch=max(1, member.owner.epoch if member else 1),
        fingerprint=_fingerprint(to, request, options),
        detached=int(lineage.detached),
        admitted=int(not lineage.above),
        counted=int(bool(capped(lineage.above, "open_tasks", "tokens"))),
        hide_text=int(member is not None and member.owner.hide_text),
        requester=lineage.requester,
        origin=lineage.origin.model_dump_json(exclude_none=True),
        state=State.SUBMITTED.value,
        deadline=terms.deadline.timestamp(),
        collected=int(bool(lineage.above) and not lineage.detached),
        expires_at=max(lineage.deadline, lineage.parents_deadline) + seat.tuning.retention,
    )
    refusal: BusError | None = None
    if found is None:
        refusal = no_route(session, to.agent_id)
    elif shape := shape_refusal(terms.chain):
        refusal = revive([shape])
    elif now >= lineage.deadline:
        refusal = DeadlineExceeded("the deadline had passed before the task was sent", agent=agent)
    return Draft(row, message, session.post.encode(message), refusal)


def _warn_if_offline(participant: Participant, row: CallRow, trace: Trace) -> None:
    if row.ended_at is None and (note := waiting_note(participant, row.agent, queued=False)):
        about = {"agent": row.agent, "task_id": row.id, "trace_id": trace.id}
        log.warning("%s (task %s)", note, row.id, extra={"bus_fields": about})
