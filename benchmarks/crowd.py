"""Many agents for one `bus run`: one for each name in the variable CROWD."""

import os

from bus import Agent, Task


def _member(name: str) -> Agent:
    agent = Agent(name, skills=["crowd"])

    @agent.task
    async def sign(task: Task) -> str:
        return f"{name}: {task.text}"

    return agent


# `bus run` serves the agents that it finds at a module's top level.
globals().update({name: _member(name) for name in os.environ["CROWD"].split()})
