"""What needs someone now, each with why and the fix. One cause makes one finding. No I/O."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from bus.ops.monitor import Census
from bus.ops.queues import QueueInfo
from bus.ops.records import TaskRecord
from bus.ops.waits import Wait
from bus.ops.words import span
from bus.rules.routing import AgentInfo

_UNSENT_TOO_LONG = 30


@dataclass(frozen=True)
class Finding:
    """`level` is bad or warn. `link` is the query of the page that shows more."""

    level: str
    title: str
    why: str
    fix: str | None
    link: dict[str, str]


def findings(
    agents: list[AgentInfo], queues: list[QueueInfo], census: Census, now: float
) -> list[Finding]:
    found = [*_absences(agents, queues, census, now), *_stuck(census), *_upkeep(agents, queues)]
    return sorted(found, key=lambda finding: finding.level != "bad")


def _absences(
    agents: list[AgentInfo], queues: list[QueueInfo], census: Census, now: float
) -> Iterator[Finding]:
    for agent in agents:
        name, held = agent.name, census.stuck[agent.name]
        backlog = sum(queue.ready for queue in queues if queue.agent == name and queue.unserved)
        effects = [f"{_count(held, 'task')} stuck"] if held else []
        effects += [f"{_count(backlog, 'message')} queued with no consumer"] if backlog else []
        why = ", and ".join(effects)
        link = {"view": "tasks", "agent": name, "stuck": "1"} if held else {"view": "queues"}
        if agent.problem:
            fix = f"make the ledger of {name} writable again"
            yield Finding("bad", f"{name} {agent.problem}", why, fix, link)
        elif not agent.live:
            title = f"{name} has been offline for {span(now - agent.last_seen)}"
            fix = f"start {name} with `bus run`"
            if agent.standby:
                fix = f"start {name} on its own ledger; if that is lost, `bus run --take-over`"
            elif not effects:
                fix += f", or retire it with `bus agents forget {name}`"
            yield Finding("bad" if why else "warn", title, why or "nothing waits for it", fix, link)
        elif backlog:
            fix = f"see the log of {name}, and `bus doctor`"
            yield Finding("bad", f"{name} is not reading its queues", why, fix, link)


def _stuck(census: Census) -> Iterator[Finding]:
    groups: defaultdict[tuple[str, str], list[tuple[TaskRecord, Wait]]] = defaultdict(list)
    for record, wait in census.troubles:
        if wait.kind not in ("offline", "ledger"):  # Told as the agent's absence.
            agent = "" if wait.kind == "question" else record.agent  # One page has them all.
            groups[agent, wait.kind].append((record, wait))
    for (agent, kind), group in sorted(groups.items()):
        oldest, wait = min(group, key=lambda pair: pair[0].submitted_at)
        if kind == "question":
            title = f"{_count(len(group), 'task')} waiting for a person's answer"
            yield Finding("warn", title, wait.why, wait.fix, {"view": "questions"})
            continue
        link = {"view": "tasks", "agent": agent, "stuck": "1"}
        link = link if group[1:] else {"view": "task", "id": oldest.id}
        title = f"{agent} has {_count(len(group), 'stuck task')}"
        yield Finding("bad", title, wait.why, wait.fix, link)


def _upkeep(agents: list[AgentInfo], queues: list[QueueInfo]) -> Iterator[Finding]:
    for agent in (agent for agent in agents if agent.live):
        name, link = agent.name, {"view": "tasks", "agent": agent.name, "state": "open"}
        if agent.unsent_age > _UNSENT_TOO_LONG:
            title = f"{name} holds {_count(agent.unsent, 'unsent message')}"
            why = f"the oldest has waited for {span(agent.unsent_age)}"
            yield Finding("bad", title, why, "`bus doctor` shows alarms and full queues", link)
        if agent.standby:
            title = f"{name} has {_count(agent.standby, 'replica')} standing by"
            fix = "give every replica the same BUS_LEDGER"
            yield Finding("warn", title, "a replica on another ledger takes no work", fix, link)
    for queue in queues:
        if queue.kind == "dead" and queue.ready:
            title, why = _count(queue.ready, "dead letter"), "messages that could not be handled"
            fix = "mend the cause, then replay them; or purge them"
            yield Finding("warn", title, why, fix, {"view": "dead"})


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
