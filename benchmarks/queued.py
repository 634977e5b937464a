"""Many tasks at one agent: in its queue, or waiting on a person."""

import time

from benchmarks.figures import Figure, expect
from benchmarks.lab import Lab, until
from benchmarks.processes import Meter
from bus import Bus, Handle


async def backlog(lab: Lab, tasks: int) -> list[Figure]:
    """Tasks are queued while their agent is away; it starts, and drains them."""
    team = lab.team()
    await (await team.serve("echo")).stop()
    async with team.caller() as bus:
        began = time.monotonic()
        handles = await lab.each("queueing", tasks, lambda n: bus.delegate("echo", str(n)))
        queueing = Figure("queueing: time", time.monotonic() - began, "s", grows=True)
        meter = Meter(team.start("echo"))
        answers = await lab.each("draining", tasks, lambda n: handles[n].result())
        figures = meter.figures("draining", most_memory=200)
    expect(answers, [str(n) for n in range(tasks)], "the answers")
    return [queueing, *figures]


async def waiting(lab: Lab, tasks: int) -> list[Figure]:
    """Tasks wait on a person in one agent, which is killed and started again; all are answered."""
    team = lab.team()
    agent = await team.serve("asker")
    async with team.caller() as bus:
        meter = Meter(agent)
        handles = await lab.each("delegating", tasks, lambda n: bus.delegate("asker", str(n)))
        await lab.each("asking", tasks, lambda n: handles[n].wait())
        figures = meter.figures("asking", most_memory=300)
        lab.show("idling", 0)
        idle = await agent.share_of_a_core(lab.scaled(20))
        figures.append(Figure("waiting: CPU", idle, "% of a core", at_most=1))

        lab.show("restarting", 0)
        agent.kill()
        agent = await team.serve("asker")
        await until(lambda: _all_ask(bus, tasks), every=0.1)
        await _answer(handles[-1], tasks - 1)
        resumed = time.monotonic() - agent.began
        figures.append(Figure("resuming: time", resumed, "s", at_most=30, grows=True))
        figures.append(Figure("resuming: agent's CPU", agent.cpu, "s", grows=True))

        meter = Meter(agent)
        await lab.each("answering", tasks - 1, lambda n: _answer(handles[n], n))
        return figures + meter.figures("answering", most_memory=300)


async def _all_ask(bus: Bus, tasks: int) -> bool:
    return bool((await bus.request("asker", ttl=120)).value == tasks)


async def _answer(handle: Handle, number: int) -> None:
    prompts = (await handle.status()).prompts
    expect([prompt.question for prompt in prompts], [f"Approve {number}?"], "the questions")
    await handle.answer(prompts[0].id, f"yes to {number}")
    expect(await handle.result(), f"{number}: yes to {number}", "the answer")
