"""A model as an agent of the bus, on pydantic-ai."""

import importlib.util

from bus import SetupError

if importlib.util.find_spec("pydantic_ai") is None:
    raise SetupError("LLM agents need an extra: install amqp-agent-bus[llm]", code="missing_extra")

from bus_agents.llm.agent import llm_agent

__all__ = ["llm_agent"]
