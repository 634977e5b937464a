"""`bus agents` and `bus dead`."""

import time
from base64 import b64encode
from dataclasses import asdict
from datetime import UTC, datetime

import click

from bus.cli.options import as_json, with_settings
from bus.cli.output import say, write_json, write_table
from bus.cli.stopping import Stopping
from bus.ops.dead import DEFAULT_LIMIT, DeadLetter, list_dead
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


@with_settings
@click.group()
def dead() -> None:
    """Look at messages that could not be delivered or handled."""


@with_settings
@dead.command("list")
@as_json
@click.option(
    "--limit",
    type=click.IntRange(1),
    default=DEFAULT_LIMIT,
    show_default=True,
    metavar="N",
    help="The most to list.",
)
def list_letters(as_json: bool, limit: int) -> None:
    """List dead letters, by time. All stay in the queue."""

    async def read() -> tuple[list[DeadLetter], int]:
        async with connect() as bus:
            return await list_dead(bus, limit)

    letters, total = Stopping().run(read())
    if as_json:
        write_json([_letter_facts(letter) for letter in letters])
    elif letters:
        write_table([_letter_row(letter) for letter in letters])
    elif not total:
        say("there are no dead letters")
    if total > len(letters):
        fix = "raise --limit" if len(letters) >= limit else "someone is reading them; try again"
        say(f"showing {len(letters):,} of {total:,}; there are more: {fix}")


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


def _letter_row(letter: DeadLetter) -> dict[str, object]:
    return {
        "time": _iso(letter.at.timestamp()) if letter.at else "",
        "agent": letter.agent,
        "reason": letter.reason,
        "id": letter.message_id or "",
        "detail": letter.detail,
    }


def _letter_facts(letter: DeadLetter) -> dict[str, object]:
    try:
        body, encoding = letter.body.decode(), "utf-8"
    except UnicodeDecodeError:
        body, encoding = b64encode(letter.body).decode(), "base64"
    facts = {name: value or None for name, value in _letter_row(letter).items()}
    address = {"exchange": letter.exchange, "key": letter.key}
    return {**facts, **address, "body": body, "body_encoding": encoding}


def _iso(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _ago(seconds: float) -> str:
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit} ago"
    return f"{max(0, seconds):.0f} s ago"
