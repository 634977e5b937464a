"""Judging a team's health from what was observed. No I/O."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from bus.errors import BusError
from bus.ops.queues import QueueInfo
from bus.ops.words import span
from bus.rules.routing import AgentInfo
from bus.transport.base import BrokerFacts

Status = Literal["ok", "warning", "critical"]
STATUSES: tuple[Status, ...] = ("ok", "warning", "critical")  # Each at its exit code.
OLDEST_VERSION, NEWEST_MAJOR = (3, 13), 4
SKEW_WARNING = 2.0
SKEW_CRITICAL = 60.0  # A publish's default TTL.
UNSENT_WARNING = 30.0


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str
    fix: str | None = None


@dataclass
class Observed:
    """`None` is what a `failure` kept us from seeing. `skews` is how far each clock is ahead."""

    team: str = ""
    where: str = ""
    failure: BusError | None = None
    broker: BrokerFacts | None = None
    blocked: bool | None = None
    skews: dict[str, float] | None = None
    agents: Sequence[AgentInfo] = field(default_factory=tuple)
    queues: Sequence[QueueInfo] | None = None


def judge(seen: Observed) -> list[Finding]:
    findings = [_connection(seen)]
    if seen.broker:
        findings += _version(seen.broker), _permissions(seen.broker, seen.team)
    if seen.blocked is not None:
        findings.append(_alarms(seen.blocked))
    if seen.skews is not None:
        compared = f"within {SKEW_WARNING:g} s of this machine's" if seen.skews else None
        findings += _or_ok("clocks", _clocks(seen.skews), compared or "no live agent to compare")
    if seen.queues is not None:
        live = f"{sum(agent.live for agent in seen.agents)} of {len(seen.agents)} are live"
        findings += _or_ok("agents", _agents(seen.agents), live if seen.agents else "none yet")
        findings += _or_ok("standby", _standby(seen.agents), "no replica stands by")
        findings += _or_ok("queues", _unserved(seen.queues), "no backlog lacks a consumer")
        findings += _or_ok("dead letters", _dead(seen.queues), "there are none")
    return findings


def exit_code(findings: Sequence[Finding]) -> int:
    return max(STATUSES.index(finding.status) for finding in findings)


def _or_ok(check: str, problems: Iterator[Finding], otherwise: str) -> list[Finding]:
    return list(problems) or [Finding(check, "ok", otherwise)]


def _connection(seen: Observed) -> Finding:
    if seen.failure is None:
        return Finding("connection", "ok", f"team {seen.team} at {seen.where}")
    message = seen.failure.message
    detail, _, fix = message.rpartition("; ")  # Errors end in their fix.
    if "refused access" in message:
        return Finding("permissions", "critical", detail or message, _grant(seen.team))
    if not detail:
        detail, fix = message, "check BUS_URL, BUS_TEAM and BUS_TUNING, and the broker's log"
    return Finding("connection", "critical", detail, fix)


def _version(broker: BrokerFacts) -> Finding:
    name = f"{broker.product} {broker.version}".strip()
    number = tuple(map(int, re.findall(r"\d{1,9}", broker.version)[:2]))
    fix = "use RabbitMQ {}.{} to {}.x".format(*OLDEST_VERSION, NEWEST_MAJOR)
    if not broker.version:
        return Finding("version", "ok", name)
    if broker.product != "RabbitMQ" or not number or number[0] > NEWEST_MAJOR:
        return Finding("version", "warning", f"the bus is not tested with {name}", fix)
    if number < OLDEST_VERSION:
        return Finding("version", "critical", f"{name} is too old", fix)
    return Finding("version", "ok", name)


def _permissions(broker: BrokerFacts, team: str) -> Finding:
    if broker.denied:
        detail = f"this user lacks {', '.join(broker.denied)}"
        return Finding("permissions", "critical", detail, _grant(team))
    return Finding("permissions", "ok", f"configure, write and read on bus.{team}.*")


def _grant(team: str) -> str:
    own = rf"bus\.{team}\."
    return rf"rabbitmqctl set_permissions -p VHOST USER '^{own}' '^({own}|amq\.default$)' '^{own}'"


def _alarms(blocked: bool) -> Finding:
    if not blocked:
        return Finding("alarms", "ok", "the broker takes messages")
    detail = "the broker has a memory or disk alarm, and takes no messages until it clears"
    fix = "see which with `rabbitmq-diagnostics alarms`; free disk or memory, or drain the queues"
    return Finding("alarms", "critical", detail, fix)


def _clocks(skews: dict[str, float]) -> Iterator[Finding]:
    for agent, skew in sorted(skews.items()):
        if abs(skew) > SKEW_WARNING:
            side = "ahead of" if skew > 0 else "behind"
            yield Finding(
                "clocks",
                "critical" if abs(skew) >= SKEW_CRITICAL else "warning",
                f"{agent}'s clock is {span(abs(skew))} {side} this machine's, "
                "so TTLs and deadlines end at the wrong time",
                "turn on time synchronization (NTP) on both machines",
            )


def _agents(agents: Sequence[AgentInfo]) -> Iterator[Finding]:
    for agent in agents:
        if agent.problem:
            fix = "restore its ledger's disk or database; the agent goes on by itself"
            yield Finding("agents", "critical", f"{agent.name}: {agent.problem}", fix)
        if agent.unsent and agent.unsent_age >= UNSENT_WARNING:
            yield Finding(
                "agents",
                "warning",
                f"{agent.name} holds {agent.unsent:,} unsent messages, "
                f"the oldest for {span(agent.unsent_age)}",
                "look for a full queue with `bus queues`, and read the agent's log",
            )


def _standby(agents: Sequence[AgentInfo]) -> Iterator[Finding]:
    for agent in agents:
        if agent.standby:
            yield Finding(
                "standby",
                "warning",
                f"{agent.name} has {agent.standby} on standby: another ledger holds its tasks",
                "give its replicas one BUS_LEDGER; if that ledger is lost, `bus run --take-over`",
            )


def _unserved(queues: Sequence[QueueInfo]) -> Iterator[Finding]:
    for queue in queues:
        if queue.unserved:
            yield Finding(
                "queues",
                "critical",
                f"{queue.name} holds {queue.ready:,} and has no consumer",
                f"start {queue.agent} with `bus run`, or see `bus agents forget {queue.agent}`",
            )


def _dead(queues: Sequence[QueueInfo]) -> Iterator[Finding]:
    for queue in queues:
        if queue.kind == "dead" and queue.ready:
            fix = "see why with `bus dead list`, then `bus dead replay` or `bus dead purge`"
            yield Finding("dead letters", "warning", f"{queue.name} holds {queue.ready:,}", fix)
