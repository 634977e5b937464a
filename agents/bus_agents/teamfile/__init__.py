"""A team of command, LLM and outside A2A agents, from a TOML file."""

from bus_agents.teamfile.team import load_team

__all__ = ["load_team"]
