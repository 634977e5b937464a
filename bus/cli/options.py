"""Flags that several commands share."""

import contextlib
import os
import re
import shlex
from typing import TypeVar
from uuid import UUID

import click

from bus.ops.words import seconds_in

C = TypeVar("C", bound=click.Command)
_SETTINGS = {
    "url": ("URL", "The broker, or several with commas."),
    "team": ("NAME", "The team to join."),
    "ledger": ("PLACE", "A folder, or a postgresql:// URL."),
    "trust": ("DIR", "A folder with the team's manifest and keys."),
    "tuning": ("PAIRS", "Intervals and limits, as in heartbeat=1,drain=30."),
}
_LONGEST = 3650 * 86_400

as_caller = click.option("--as", "caller", metavar="NAME", help="The caller's name.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def with_settings(command: C) -> C:
    """Add the settings flags that a command does not have already.

    Each sets its variable, so it also reaches users' modules, added commands and child processes.
    """
    taken = {flag for parameter in command.params for flag in parameter.opts}
    for name, (metavar, meaning) in _SETTINGS.items():
        if f"--{name}" not in taken:
            option = click.Option(
                [f"--{name}"],
                metavar=metavar,
                help=f"{meaning}  [env: {_variable(name)}]",
                callback=_export,
                expose_value=False,
            )
            command.params.append(option)
    return command


def seconds(_: click.Context, __: click.Parameter, value: float | None) -> float | None:
    """A callback for float options; click's own range lets NaN through."""
    if value is not None and not 0 <= value <= _LONGEST:
        raise click.BadParameter(f"give seconds, from 0 to {_LONGEST:,}.")
    return value


def length_of_time(_: click.Context, __: click.Parameter, value: str | None) -> float | None:
    try:
        return None if value is None else seconds_in(value)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None


def _id_or_its_start(_: click.Context, __: click.Parameter, value: str) -> str:
    with contextlib.suppress(ValueError):
        return str(UUID(value.strip()))
    if not re.fullmatch(r"[0-9a-f][0-9a-f-]{0,35}", start := value.strip().lower()):
        raise click.BadParameter(f"{value[:60]!r} is not a task id, or the start of one.")
    return start


task_id_argument = click.argument("task_id", metavar="ID", callback=_id_or_its_start)


def command_line(*words: str) -> str:
    """Another bus command for a person to type, with the flags that lead to the same task."""
    context = click.get_current_context()
    flags = {
        "--as": context.params.get("caller"),
        "--team": context.meta.get("bus.team"),
        "--url": context.meta.get("bus.url") and "URL",  # It may hold a password.
    }
    given = [word for flag, value in flags.items() if value for word in (flag, value)]
    return shlex.join(["bus", *words, *given])


def _export(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value:
        os.environ[_variable(str(option.name))] = context.meta[f"bus.{option.name}"] = value


def _variable(setting: str) -> str:
    return f"BUS_{setting.upper()}"
