"""A small team that reviews source files. `bus run bus_agents.demo` serves all of it."""

from bus_agents.demo.team import lead, leftovers, python, secrets

__all__ = ["lead", "leftovers", "python", "secrets"]
