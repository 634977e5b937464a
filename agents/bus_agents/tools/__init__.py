"""Tools with which a model works with its team."""

from bus_agents.tools.arguments import Definition
from bus_agents.tools.caller import Offspring
from bus_agents.tools.results import Result, result_text
from bus_agents.tools.toolbox import TOOLS, Toolbox

__all__ = ["TOOLS", "Definition", "Offspring", "Result", "Toolbox", "result_text"]
