"""`bus run`: serve agents until a signal comes."""

import contextlib
import logging
import signal

import click

from bus.background import happens
from bus.cli.exits import Exit, located
from bus.cli.loading import load_agents
from bus.cli.logs import log_everything
from bus.cli.options import with_settings
from bus.cli.stopping import SIGNALS, Stopping
from bus.errors import BusError
from bus.runtime.agent import Agent
from bus.runtime.connection import session_of
from bus.runtime.lifetime import connect

log = logging.getLogger("bus")
_LOOK_EVERY = 0.25
_THREADS_PATIENCE = 5


@with_settings
@click.command()
@click.argument("sources", metavar="FILE_OR_MODULE[:AGENT]...", nargs=-1, required=True)
@click.option("--take-over", is_flag=True, help="Serve at once, though another ledger had them.")
def run(sources: tuple[str, ...], take_over: bool) -> None:
    """Serve the agents of Python files or modules.

    SIGTERM or Ctrl-C lets running work finish first. A second one stops at once.
    """
    log_everything()
    for number in SIGNALS:
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):  # While loading, there is nothing to drain.
        agents = [agent for source in sources for agent in load_agents(source)]
        stopping = Stopping(exit_code=0)
        stopping.run(_serve(list(dict.fromkeys(agents)), take_over, stopping))


async def _serve(agents: list[Agent], take_over: bool, stopping: Stopping) -> None:
    # One agent may have work in hand while the others are still starting.
    stopping.is_graceful = lambda: any(agent.ready for agent in agents)
    try:
        async with connect(agents=agents, take_over=take_over) as bus:
            stopping.is_graceful = lambda: True
            await _report_readiness(agents, bus.team, stopping)
            drain = session_of(bus).tuning.drain
            log.info("stopping; running work has %g s to finish (signal again to stop now)", drain)
    except BusError:
        raise
    except Exception as error:  # From a lifespan.
        raise Exit(f"cannot serve: {located(error)}") from None
    finally:
        # Python would wait for ever for a thread that a handler left behind.
        stopping.exit_within(_THREADS_PATIENCE)
    log.info("stopped")


async def _report_readiness(agents: list[Agent], team: str, stopping: Stopping) -> None:
    """Until a signal comes. An agent that stands by, or is cut off, says why by itself."""
    reported: list[Agent] = []
    while not stopping.asked.is_set():
        ready = [agent for agent in agents if agent.ready]
        for agent in ready:
            if agent not in reported:
                log.info("%s is ready in team %s", agent.name, team)
        reported = ready
        await happens(stopping.asked, _LOOK_EVERY)
