"""Wakes whatever waits on a ledger record, within one process."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from bus.transactions.tx import EVERYTHING

Listener = Callable[[], object]


class Signals:
    """A signal only says "look again": the ledger holds the truth, so an extra one is harmless."""

    def __init__(self) -> None:
        self._listeners: dict[str, list[Listener]] = {}

    def listen(self, subject: str, listener: Listener) -> None:
        self._listeners.setdefault(subject, []).append(listener)

    def forget(self, subject: str, listener: Listener) -> None:
        self._listeners[subject].remove(listener)
        if not self._listeners[subject]:
            del self._listeners[subject]

    @contextmanager
    def watch(self, subject: str) -> Iterator[asyncio.Event]:
        changed = asyncio.Event()
        self.listen(subject, changed.set)
        try:
            yield changed
        finally:
            self.forget(subject, changed.set)

    def fire(self, subjects: Iterable[str]) -> None:
        for subject in list(self._listeners) if EVERYTHING in subjects else subjects:
            for listener in list(self._listeners.get(subject, ())):
                listener()
