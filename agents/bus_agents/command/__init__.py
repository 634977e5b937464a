"""Any program as an agent."""

from bus_agents.command.agent import command_agent

__all__ = ["command_agent"]
