"""`bus agents` and `bus dead`."""

import time
from dataclasses import asdict
from datetime import UTC, datetime

import click

from bus.cli.options import as_json, with_settings
from bus.cli.output import say, write_json, write_table
from bus.cli.stopping import Stopping
from bus.rules.routing import AgentInfo
from bus.runtime.lifetime import connect


@with_settings
@click.command()
@as_json
def agents(as_json: bool) -> None:
    """List the team's agents, live or not."""

    async def read() -> tuple[str, list[AgentInfo]]:
        async with connect() as bus:
            return bus.team, await bus.directory()

    team, known = Stopping().run(read())
    if as_json:
        write_json([{**asdict(agent), "last_seen": _iso(agent.last_seen)} for agent in known])
    elif known:
        write_table([_agent_row(agent) for agent in known])
    else:
        say(f"team {team} has no agents; start some with: bus run FILE")


def _agent_row(agent: AgentInfo) -> dict[str, object]:
    return {
        "name": agent.name,
        "status": agent.status,
        "replicas": agent.replicas,
        "standby": agent.standby,
        "running": agent.running,
        "waiting": agent.waiting,
        "last seen": _ago(time.time() - agent.last_seen),
        "roles": ", ".join(agent.roles),
        "skills": ", ".join(agent.skills),
        "description": agent.description,
    }


def _iso(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _ago(seconds: float) -> str:
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit} ago"
    return f"{max(0, seconds):.0f} s ago"
