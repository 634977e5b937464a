"""The top of the command tree: the built-in commands, and those that other packages add."""

from importlib.metadata import entry_points

import click

from bus.cli.answer import answer
from bus.cli.broker import broker
from bus.cli.dead import dead
from bus.cli.exits import Exit, located
from bus.cli.options import with_settings
from bus.cli.run import run
from bus.cli.tasks import ask, cancel, result
from bus.cli.team import agents

ENTRY_POINTS = "bus.commands"


class _Extensible(click.Group):
    """An added command is imported only to run it or to list it. A built-in name wins."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *entry_points(group=ENTRY_POINTS).names})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return self.commands.get(cmd_name) or _added(cmd_name)


def _added(name: str) -> click.Command | None:
    for entry in entry_points(group=ENTRY_POINTS, name=name):
        try:
            command = entry.load()
        except Exception as error:
            return _broken(name, f"cannot load {entry.value}: {located(error)}")
        if not isinstance(command, click.Command):
            return _broken(name, f"{entry.value} is not a click command")
        return with_settings(command)
    return None


def _broken(name: str, why: str) -> click.Command:
    """Fails only when it is run, so that `bus --help` still works."""

    @click.command(
        name,
        short_help="Broken; run it to see why.",
        add_help_option=False,
        context_settings={"ignore_unknown_options": True, "allow_extra_args": True},
    )
    def fail() -> None:
        raise Exit(f"the command {name!r} is broken: {why}")

    return fail


@with_settings
@click.group(
    cls=_Extensible,
    commands=[run, ask, result, cancel, answer, agents, dead, broker],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="amqp-agent-bus", message="bus %(version)s")
def root() -> None:
    """Agents in separate processes hand work to each other over RabbitMQ."""
