"""Flags that several commands share."""

import os
import shlex
from typing import TypeVar

import click

C = TypeVar("C", bound=click.Command)
_SETTINGS = {
    "url": ("URL", "The broker, or several with commas."),
    "team": ("NAME", "The team to join."),
    "ledger": ("PLACE", "A folder, or a postgresql:// URL."),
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
