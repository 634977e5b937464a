"""One large task: many children, many steps, or the largest message."""

import asyncio
import secrets
import time

from benchmarks.figures import Figure, expect
from benchmarks.lab import Lab, echoed
from benchmarks.processes import Meter
from bus import Budget

OPEN_AT_ONCE = 64
ROUND_TRIPS = 10
ENVELOPE = 4096  # What is left of a message's size for all but its text.


async def children(lab: Lab, count: int) -> list[Figure]:
    """A parent gathers its children: as a root, then beneath a root that caps the open tasks."""
    team, figures = lab.team(), []
    agents = await asyncio.gather(*map(team.serve, ("grandparent", "parent", "echo")))
    cases = (
        ("of a root", "parent", Budget(turns=count + 1)),
        ("nested, capped", "grandparent", Budget(turns=count + 2, open_tasks=OPEN_AT_ONCE)),
    )
    async with team.caller() as bus:
        for done, (case, root, budget) in enumerate(cases):
            lab.show(case, done / len(cases))
            meter = Meter(*agents)
            answers = await bus.ask(root, "echo", data=count, budget=budget)
            figures += meter.figures(case)
            expect(answers, [str(n) for n in range(count)], "the children's answers")
    return figures


async def steps(lab: Lab, count: int) -> list[Figure]:
    """A task takes its steps in turn; its agent is killed, and a new one replays them."""
    team = lab.team()
    first = await team.serve("stepper")
    async with team.caller() as bus:
        lab.show("stepping", 0)
        meter = Meter(first)
        handle = await bus.delegate("stepper", "then ask", data=count)
        status = await handle.wait()
        figures = meter.figures("running")
        expect(status.state, "input-required", "the state after the last step")
        first.kill()
        second = await team.serve("stepper")
        await handle.answer(status.prompts[0].id, "yes")
        result = await handle.result()
        replayed = time.monotonic() - second.began
    expect(result, {"sum": sum(n * n for n in range(count)), "ran in": [first.pid]}, "the result")
    return [*figures, Figure("restart and replay: time", replayed, "s", grows=True)]


async def messages(lab: Lab, size: int) -> list[Figure]:
    """Ten tasks, then ten requests, each of this many bytes both ways."""
    team, text = lab.team(), secrets.token_hex((size - ENVELOPE) // 2)
    agent = await team.serve("echo")

    async def request(_: int) -> None:
        expect((await bus.request("echo", {"text": text})).value, {"text": text}, "the reply")

    async with team.caller() as bus:
        meter = Meter(agent)
        await lab.each("tasks", ROUND_TRIPS, lambda _: echoed(bus, text), at_once=1)
        figures = meter.figures("tasks")
        meter = Meter(agent)
        await lab.each("requests", ROUND_TRIPS, request, at_once=1)
        return figures + meter.figures("requests")
