"""`bus cancel`, `skip`, `pause`, `resume` and `retry`; and `bus agents pause` and `resume`."""

import click

from bus.cli.options import as_caller, task_id_argument, with_settings
from bus.cli.output import say, write
from bus.cli.stopping import Stopping
from bus.ops.reading import whole_id
from bus.ops.signals import Signaled, signal_agent, signal_task
from bus.runtime.connect import connect
from bus.wire.payloads import Signal

_reason = click.option("--reason", metavar="R", help="Why; it is sent with the signal.")


def _for_task(signal: Signal, meaning: str) -> click.Command:
    @with_settings
    @click.command(signal.value.lower(), help=f"{meaning}\n\nThe start of an ID is enough.")
    @task_id_argument
    @_reason
    @as_caller
    def command(task_id: str, reason: str | None, caller: str | None) -> None:
        async def send() -> Signaled:
            async with connect(name=caller) as bus:
                found = await whole_id(bus, task_id)
                return await signal_task(bus, found, signal, reason, f"task {found}")

        outcome = Stopping().run(send())
        say(outcome.words)
        if outcome.new_task:
            write(f"{outcome.new_task}\n")

    return command


def _for_agent(signal: Signal, meaning: str) -> click.Command:
    @with_settings
    @click.command(signal.value.lower(), help=meaning)
    @click.argument("name")
    @_reason
    @as_caller
    def command(name: str, reason: str | None, caller: str | None) -> None:
        async def send() -> Signaled:
            async with connect(name=caller) as bus:
                return await signal_agent(bus, name, signal, reason)

        say(Stopping().run(send()).words)

    return command


cancel = _for_task(Signal.CANCEL, "Stop a task and all beneath it.")
skip = _for_task(Signal.SKIP, "Stop a task as skipped, so that its parent can go on without it.")
pause = _for_task(Signal.PAUSE, "Hold a task and all beneath it at their next step or delegation.")
resume = _for_task(Signal.RESUME, "Release a paused task and all beneath it.")
retry = _for_task(
    Signal.RETRY,
    "Replay an open task. For a failed one, open a new task that keeps its finished steps, "
    "and print the new id.",
)
pause_agent = _for_agent(Signal.PAUSE, "Leave an agent's new tasks in its queue.")
resume_agent = _for_agent(Signal.RESUME, "Let a paused agent take tasks again.")
