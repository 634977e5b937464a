"""Gives a run the tools for working with other agents."""

from dataclasses import dataclass
from typing import Any

from pydantic_ai import AbstractToolset, RunContext, ToolCallPart, ToolDefinition
from pydantic_ai.capabilities import AbstractCapability


@dataclass
class Team(AbstractCapability[Any]):
    toolset: AbstractToolset[Any]

    def get_toolset(self) -> AbstractToolset[Any]:
        return self.toolset

    async def before_tool_validate(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: str | dict[str, Any],
    ) -> str | dict[str, Any]:
        """These tools explain broken JSON themselves, but a recorded call must have a dict."""
        tool = (await self.toolset.get_tools(ctx)).get(call.tool_name)
        if tool is None or not isinstance(args, str):
            return args
        return dict(tool.args_validator.validate_json(args or "{}"))
