"""What happens around each call to the model: the cap, steering, and a role's confines."""

from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_ai import (
    InstructionPart,
    ModelMessage,
    ModelRequest,
    ModelRequestNode,
    ModelResponse,
    RunContext,
    SystemPromptPart,
    ToolCallPart,
    ToolDefinition,
    UserPromptPart,
)
from pydantic_ai.capabilities import AbstractCapability, AgentNode
from pydantic_ai.models import ModelRequestContext

from bus import TaskFailed
from bus_agents.llm.forks import Role
from bus_agents.llm.journal import Journal


@dataclass
class Rounds(AbstractCapability[Any]):
    journal: Journal
    max_rounds: int
    role: Role | None
    extra_rounds: int = 0
    tools: set[str] = field(default_factory=set)  # Those that the model has now.
    messages: list[ModelMessage] = field(default_factory=list)  # Up to the reply being acted on.

    async def before_node_run(
        self, ctx: RunContext[Any], *, node: "AgentNode[Any]"
    ) -> "AgentNode[Any]":
        if isinstance(node, ModelRequestNode):
            if self.journal.round >= self.max_rounds + self.extra_rounds:
                raise TaskFailed(
                    f"the model had not finished after {self.journal.round} rounds; "
                    f"raise max_rounds (now {self.max_rounds}), or give it a smaller task",
                    code="max_rounds",
                )
            steering = map(UserPromptPart, await self.journal.task.steering())
            node.request.parts = [*node.request.parts, *steering]
        return node

    async def prepare_tools(
        self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        given = [tool for tool in tool_defs if not self.role or tool.name in self.role.tools]
        self.tools.clear()
        self.tools.update(tool.name for tool in given)
        return given

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if self.role:
            request_context.messages = [_without_system(m) for m in request_context.messages]
            request_context.model_request_parameters = replace(
                request_context.model_request_parameters,
                instruction_parts=[InstructionPart(self.role.base_prompt)],
                native_tools=[],
            )
        return request_context

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        """Some servers give all of a reply's calls one id, which would end the run."""
        calls = response.tool_calls
        if len({call.tool_call_id for call in calls}) < len(calls):
            for number, call in enumerate(calls, 1):
                call.tool_call_id = f"call_{self.journal.round}_{number}"
        return response

    async def before_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
    ) -> dict[str, Any]:
        self.messages = ctx.messages
        await self.journal.task.progress(f"calling {call.tool_name}")
        return args


def _without_system(message: ModelMessage) -> ModelMessage:
    if not isinstance(message, ModelRequest):
        return message
    parts = [part for part in message.parts if not isinstance(part, SystemPromptPart)]
    return replace(message, parts=parts)
