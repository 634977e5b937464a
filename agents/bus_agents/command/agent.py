"""The agent: one run of its program for each task, as one recorded step."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from uuid import uuid4

from bus import Agent, Task, TaskFailed
from bus.payloads import Output
from bus_agents.command.program import Program
from bus_agents.command.running import run


class ProgramFailed(Exception):
    """Fails the step, which a retry would otherwise keep. Its `args` are the program's outcome."""

    def __str__(self) -> str:
        return f"exit code {self.args[0]}"


def command_agent(
    name: str,
    argv: Sequence[str | os.PathLike[str]],
    *,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    caller_env: Collection[str] = (),
    bus_env: bool = False,
    rerun: bool = True,
    max_output: int = 1_000_000,
    kill_after: float = 5,
    **options: Any,
) -> Agent:
    """An agent that runs a program, with no shell. `options` are those of `bus.Agent`.

    argv        the task's text replaces the argument "{text}"; with none, it goes to stdin
    cwd         the program's working folder
    env         variables for the program, besides this process's own
    caller_env  the names that a task's `environment` may set
    bus_env     whether the program gets BUS_URL and the other BUS_ variables
    rerun       if false, a run that was cut off fails its task instead of starting again
    max_output  bytes kept of stdout, and of stderr, as they count in JSON
    kill_after  seconds between SIGTERM and SIGKILL
    """
    agent = Agent(name, **options)
    program = Program.checked(argv, cwd, env or {}, caller_env, bus_env, max_output, kill_after)

    @agent.task(check=program.check)
    async def handle(task: Task) -> Output:
        async def run_once() -> list[int | str]:
            if not rerun:
                await _claim_the_only_run(task)
            outcome = await run(program, task)
            if outcome.exit_code:
                raise ProgramFailed(*outcome)
            return list(outcome)

        try:
            exit_code, stdout, stderr = await task.step("run", run_once)
        except ProgramFailed as failure:
            exit_code, stdout, stderr = failure.args
        return Output.new(stdout, stderr=stderr, exit_code=exit_code)

    return agent


async def _claim_the_only_run(task: Task) -> None:
    ours = uuid4().hex

    async def mark(task_id: str) -> str:
        return ours

    # The retry of a failed task has another id, so it does not inherit the mark.
    if await task.step("start", mark, task.id) != ours:
        raise TaskFailed(
            "the program was cut off midway, and this agent never reruns it by itself; "
            f"check what it had done, and to run it again: bus retry {task.id}",
            code="interrupted",
        )
