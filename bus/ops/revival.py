"""What replaying a dead letter means. No I/O."""

from dataclasses import dataclass, replace
from datetime import datetime

from bus.errors import InvalidMessage
from bus.ops.letters import DeadLetter
from bus.rules.assignment import Assignment, assignment_of
from bus.rules.routing import lane_of, subject_of
from bus.wire.envelope import AgentEndpoint, AgentMessage, stored
from bus.wire.names import is_name
from bus.wire.notes import Terms
from bus.wire.parcels import TOPIC_HEADER, Parcel, parcel_for
from bus.wire.stamps import restamped
from bus.wire.topology import REPLAY_HEADER, Address, Topology, to_queue


@dataclass(frozen=True)
class NewTask:
    """Its agent has ended the old id, and would only repeat that ending."""

    to: AgentEndpoint
    work: Assignment
    seconds_allowed: float


@dataclass(frozen=True)
class Stays:
    why: str


def revival(letter: DeadLetter, topology: Topology, now: datetime) -> Parcel | NewTask | Stays:
    try:
        message = stored(letter.body)
    except InvalidMessage as error:
        return Stays(
            f"it is no envelope ({error.message}); save it with `bus dead show {letter.ref} "
            "--body`, mend it, and use `bus send`"
        )
    address = _destination(letter, topology)
    if address is None:
        return Stays("it does not say where in this team it was going; use `bus send`")
    lane = "inbox" if letter.topic is not None else lane_of(message)
    if lane == "mail" and letter.reason == "handler_failed":
        return Stays(
            "its caller has this result on record, and would drop a copy; "
            f"read it with `bus result {subject_of(message)}`"
        )
    if lane == "tasks" and _has_ended(letter, message, now):
        return _new_task(letter, message)
    headers = {REPLAY_HEADER: letter.ref} | (letter.trace.headers if letter.trace else {})
    if letter.topic is not None:
        headers[TOPIC_HEADER] = letter.topic
    fresh = message.model_copy(update={"timestamp": now})
    parcel = parcel_for(fresh, restamped(letter.body, now), address, letter.reply_to)
    # With no mark of a broadcast, the broker gives it back if it expires again.
    return replace(parcel, persistent=True, headers=headers)


def _destination(letter: DeadLetter, topology: Topology) -> Address | None:
    if letter.queue:
        return to_queue(letter.queue) if letter.queue.startswith(f"{topology.prefix}.") else None
    if letter.topic is not None:  # The other subscribers have had theirs.
        return topology.address(letter.agent, "inbox") if is_name(letter.agent) else None
    if letter.key and letter.exchange in ("", topology.agents):
        return Address(letter.exchange, letter.key)
    return None


def _has_ended(letter: DeadLetter, message: AgentMessage, now: datetime) -> bool:
    if isinstance(message.bus, Terms) and message.bus.deadline <= now:
        return True
    return letter.reason == "poison"


def _new_task(letter: DeadLetter, message: AgentMessage) -> NewTask | Stays:
    if not is_name(letter.agent):
        return Stays("it does not say which agent it was for; use `bus ask`")
    agent = letter.agent.lower()
    # A chain's last hop holds the budget as the caller asked for it, before any default.
    work = assignment_of(message, agent, None)
    if isinstance(message.bus, Terms):
        work = replace(work, chain=message.bus.chain)
    allowed = work.deadline - message.timestamp.timestamp() if work.deadline else 0
    return NewTask(AgentEndpoint(agent_id=agent, phase=work.phase), work, allowed)
