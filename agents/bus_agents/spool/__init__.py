"""A file bridge, through which a sandboxed agent with no network asks the team."""

from bus_agents.spool.bridge import Report, Spool

__all__ = ["Report", "Spool"]
