"""`bus dashboard`: serve the web page and the team's metrics until a signal comes."""

from functools import partial

import click

from bus.cli.logs import log_everything
from bus.cli.options import with_settings
from bus.cli.output import write
from bus.cli.stopping import Stopping
from bus.ops.dashboard.app import dashboard as serving
from bus.ops.guard import Access
from bus.runtime.connect import connect
from bus.wire.names import checked_name

PORT = 8377


@with_settings
@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="Others need a token.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    default=PORT,
    show_default=True,
    help="0 takes any free one.",
)
@click.option(
    "--token",
    envvar="BUS_DASHBOARD_TOKEN",
    metavar="SECRET",
    help="Ask everyone for this.  [env: BUS_DASHBOARD_TOKEN]",
)
@click.option(
    "--allow-host",
    "allowed_hosts",
    metavar="NAME",
    multiple=True,
    help="Another name that it is reached by, such as a proxy's.",
)
@click.option("--read-only", is_flag=True, help="Refuse every action.")
@click.option("--as", "caller", metavar="NAME", default="dashboard", help="The name it acts under.")
def dashboard(
    host: str,
    port: int,
    token: str | None,
    allowed_hosts: tuple[str, ...],
    read_only: bool,
    caller: str,
) -> None:
    """Serve a live web page of the team, and Prometheus metrics at /metrics."""
    access = Access(host=host, token=token, allowed_hosts=allowed_hosts)
    acting = None if read_only else partial(connect, name=checked_name(caller))
    log_everything()
    stopping = Stopping(exit_code=0)

    async def serve() -> None:
        async with connect() as bus, serving(bus, access, port, acting=acting) as url:
            stopping.is_graceful = lambda: True
            write(f"The dashboard of team {bus.team} is at {url}/\n")
            await stopping.asked.wait()

    stopping.run(serve())
