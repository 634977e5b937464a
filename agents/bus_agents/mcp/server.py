"""The MCP server, for any transport."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from mcp import types
from mcp.server import Server
from mcp.server.context import ServerRequestContext

from bus import Bus
from bus_agents.mcp.call import Call
from bus_agents.mcp.questions import OpenForms
from bus_agents.mcp.toolbox import ClientToolbox
from bus_agents.tools.delegation import WAIT

BusOf = Callable[[Any], Bus]  # From the HTTP request, if there is one.
_READ_ONLY = ("list_agents", "read_task")
_INSTRUCTIONS = (
    "These tools reach a team of agents. Find them with list_agents, and give them work with "
    f"delegate. A call waits at most {WAIT} seconds; a longer task goes on, and read_task collects "
    "it by its task_id. Give new work a fresh idempotency_key, and if the call is cut off, repeat "
    "it with the same one."
)


def server_for(bus_of: BusOf) -> Server[OpenForms]:
    async def list_tools(
        context: ServerRequestContext[OpenForms], _: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        tools = [
            types.Tool(
                name=tool.name,
                description=tool.description,
                input_schema=tool.parameters,
                annotations=types.ToolAnnotations(read_only_hint=tool.name in _READ_ONLY),
            )
            for tool in ClientToolbox(bus_of(context.request)).definitions
        ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(
        context: ServerRequestContext[OpenForms], params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        return await Call(bus_of(context.request), context, params).run()

    return Server(
        "agent-bus",
        version=version("amqp-agent-bus"),
        instructions=_INSTRUCTIONS,
        lifespan=OpenForms.lifespan,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
