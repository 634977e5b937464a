"""A task's request as its agent understands it, with defaults and the agent's own limits."""

from dataclasses import dataclass
from typing import Any
from uuid import UUID

from bus.rules import ids
from bus.rules.admission import granted
from bus.wire.context import Hop, Limits, Origin
from bus.wire.envelope import AgentMessage, asked_id
from bus.wire.names import folded
from bus.wire.notes import Terms
from bus.wire.payloads import ExecutionRequest
from bus.wire.traces import Trace, trace_of


@dataclass(frozen=True, slots=True)
class Assignment:
    id: UUID
    caller: str
    request: ExecutionRequest
    data: Any
    phase: str | None
    chain: tuple[Hop, ...]
    origin: Origin
    requester: str | None
    trace: Trace
    interactive: bool
    deadline: float | None  # `None` for a bare request.

    @property
    def bare(self) -> bool:
        return self.deadline is None

    @property
    def fingerprint(self) -> str:
        return ids.fingerprint(self.request, self.data, self.phase)


def assignment_of(message: AgentMessage, agent: str, ceiling: Limits | None) -> Assignment:
    request = message.payload
    assert isinstance(request, ExecutionRequest)
    task_id, caller = asked_id(message), folded(message.sender.agent_id)
    terms = message.bus if isinstance(message.bus, Terms) else None
    *above, own = terms.chain if terms else (Hop(task=task_id, agent=agent),)
    budget = granted(own.budget, ceiling, root=not above)
    chain = (*above, Hop(task=task_id, agent=agent, budget=budget, detached=own.detached))
    trace = trace_of(terms.traceparent, terms.tracestate, terms.trace) if terms else None
    return Assignment(
        id=task_id,
        caller=caller,
        request=request,
        data=terms.data if terms else None,
        phase=next(iter(phases_for(message, agent)), None),
        chain=chain,
        origin=terms.origin if terms else Origin(agent=caller),
        requester=terms.requester if terms else None,
        trace=trace or Trace(chain[0].task.hex),
        interactive=terms.interactive if terms else False,
        deadline=terms.deadline.timestamp() if terms else None,
    )


def phases_for(message: AgentMessage, agent: str) -> list[str | None]:
    return [to.phase for to in message.receivers if to.agent_id.lower() == agent]
