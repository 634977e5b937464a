"""Asks a person before a tool runs."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import (
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    ToolCallPart,
    ToolDefinition,
    ToolDenied,
)
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import SkipToolExecution
from pydantic_core import to_jsonable_python

from bus import Refused
from bus_agents.llm.journal import Journal

_MOST_SHOWN = 19_000  # A question holds 20,000 characters.
_GO_ON = "Do not call it again; carry on without it, and say so in your answer."


@dataclass
class Approvals(AbstractCapability[Any]):
    """For the tools in `names`, and for those that ask for approval in pydantic-ai's own way."""

    journal: Journal
    names: Collection[str]
    _granted: set[str] = field(default_factory=set)

    async def before_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
    ) -> dict[str, Any]:
        if call.tool_name in self.names and (refusal := await self._refusal(call, args)):
            raise SkipToolExecution(refusal)
        return args

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        verdicts: dict[str, Any] = {}
        for call in requests.approvals:
            with self.journal.at(self.journal.place_of(ctx, call)):
                refusal = await self._refusal(call, call.args_as_dict())
            verdicts[call.tool_call_id] = ToolDenied(refusal) if refusal else True
        return requests.build_results(approvals=verdicts) if verdicts else None

    async def _refusal(self, call: ToolCallPart, arguments: dict[str, Any]) -> str | None:
        task, tool = self.journal.task, call.tool_name
        shown = json.dumps(
            to_jsonable_python(arguments, fallback=str), indent=2, ensure_ascii=False
        )

        async def ask() -> str | None:
            if len(shown) > _MOST_SHOWN:  # Nobody should approve what they cannot read in full.
                return f"{tool} did not run: its arguments are too long to show for approval."
            question = f"May {task.agent} run {tool} with these arguments?\n{shown}"
            try:
                answer = await task.prompt(question, ["yes", "no"], key=task.step_key)
            except Refused as refused:
                if refused.code != "no_person":
                    raise
                return f"{tool} did not run: it needs approval, and nobody can answer. {_GO_ON}"
            return None if answer == "yes" else f"{tool} did not run: the person refused. {_GO_ON}"

        # A tool can need approval in both ways, and one yes is enough.
        if self.journal.place in self._granted:
            return None
        if (refusal := await self.journal.record("approval", ask)) is None:
            self._granted.add(self.journal.place)
        return refusal
