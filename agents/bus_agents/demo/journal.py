"""A plain file of what really ran, so that the crash demo need not take the bus's word for it."""

import functools
import json
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from bus import Task


class Entry(NamedTuple):
    event: str  # "began", or "finished" once `task.step` has returned.
    agent: str
    step: str


class Journal:
    def __init__(self, file: Path) -> None:
        self.file = file
        file.touch()

    def entries(self) -> list[Entry]:
        *whole, _ = self.file.read_text().split("\n")
        return [Entry(*json.loads(line)) for line in whole]

    def witness(self, permits: threading.Semaphore) -> None:
        """Wrap every step in this process: write it down, and hold it until there is a permit."""
        step = Task.step

        async def witnessed(task: Task, name: str, function: Callable[..., Any], *args: Any) -> Any:
            @functools.wraps(function)
            def begin(*args: Any) -> Any:
                self._write(Entry("began", task.chain[-1], name))
                permits.acquire()
                return function(*args)

            value = await step(task, name, begin, *args)
            self._write(Entry("finished", task.chain[-1], name))
            return value

        Task.step = witnessed  # type: ignore[assignment, method-assign]

    def _write(self, entry: Entry) -> None:
        with self.file.open("ab", buffering=0) as file:
            file.write(f"{json.dumps(entry)}\n".encode())


def steps(entries: Iterable[Entry], event: str, agent: str | None = None) -> set[tuple[str, str]]:
    return {(e.agent, e.step) for e in entries if e.event == event and agent in (None, e.agent)}


def repeated(entries: Iterable[Entry]) -> list[Entry]:
    """The steps that began again after they had finished."""
    finished, again = set(), []
    for entry in entries:
        if entry.event == "finished":
            finished.add((entry.agent, entry.step))
        elif (entry.agent, entry.step) in finished:
            again.append(entry)
    return again
