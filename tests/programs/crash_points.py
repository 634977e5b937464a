"""Runs one nested job again and again, dying at its first, second, third… commit, confirm or ack.

After each death a new process finishes the job.
"""

import asyncio
import itertools
import json
import os
import sys

from bus import Agent, Budget, Tuning, connect
from bus.ledger.committer import Committer
from bus.runtime.outbox import Outbox
from bus.transport.consumer import Acks
from support import Journal

DIED = 77
NO_LEASE_ENDS = Tuning(heartbeat=600)  # So every ledger must see the death by its lock file.
journal = Journal()
lead, middle, leaf = Agent("lead"), Agent("middle"), Agent("leaf")


async def paid(task, name):
    async def step():
        journal.write(f"{task.text} began {name}")
        return name

    value = await task.step(name, step)
    journal.write(f"{task.text} recorded {name}")
    return value


@lead.task
async def plan(task):
    return [await paid(task, "plan"), await task.ask("middle", task.text)]


@middle.task
async def draft(task):
    return [await task.ask("leaf", task.text), await paid(task, "draft")]


@leaf.task
async def search(task):
    return await paid(task, "search")


def die_at(point):
    passed = itertools.count(1)

    def trip(cls, method, kind, counts=lambda *_: True):
        original = getattr(cls, method)

        def wrapper(*arguments):
            if counts(*arguments) and next(passed) == point:
                journal.write(f"{point} died at {kind}")
                os._exit(DIED)
            return original(*arguments)

        setattr(cls, method, wrapper)

    trip(Committer, "_deliver", "commit", lambda _, batch, *rest: batch.store.writes)
    trip(Outbox, "_settled", "publish")
    trip(Acks, "_settle", "ack")


async def run(point, *, dies):
    async with connect(name="api", agents=[lead, middle, leaf], tuning=NO_LEASE_ENDS) as bus:
        if dies:
            die_at(point)
        # Exactly the turns that it needs: one counted twice would fail the job.
        budget = Budget(turns=3, open_tasks=3)
        answer = await bus.ask("lead", str(point), key=str(point), budget=budget, deadline=60)
        journal.write(f"{point} answered {json.dumps(answer)}")
        os._exit(0)


def in_a_process(point, *, dies):
    if (child := os.fork()) == 0:
        try:
            asyncio.run(run(point, dies=dies))
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


first, stride = map(int, sys.argv[1:])
for point in range(first, 500, stride):
    if (code := in_a_process(point, dies=True)) != DIED:
        sys.exit(code)  # Past the last point, the job simply finishes.
    if code := in_a_process(point, dies=False):
        sys.exit(code)
sys.exit("the job never finished undisturbed")
