"""What a database must provide. One transaction at a time runs on a ledger, across processes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bus.errors import SetupError

Values = Sequence[object] | Mapping[str, object]


class StorageFault(Exception):
    """The database cannot serve just now: it is full, locked, damaged or away."""


class RolledBack(Exception):
    """An application's statement has ended the transaction."""


class Driver(ABC):
    label: str  # Where it is, with no password.
    lock_folder: Path | None  # Where processes on this machine leave their lock files.

    def check(self) -> None:  # noqa: B027
        """Refuse a damaged or newer ledger, where connecting would already write to it."""

    @abstractmethod
    def connect(self) -> None:
        """Raises SetupError for a place that cannot hold a ledger."""

    @abstractmethod
    def begin_at_once(self) -> bool:
        """Begin, if that and the statements to come take no waiting. Otherwise return False."""

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def execute(self, sql: str, values: Sequence[object] = ()) -> list[tuple[Any, ...]]:
        """Run one statement with `?` placeholders."""

    @abstractmethod
    def execute_foreign(self, sql: str, values: Values) -> list[tuple[Any, ...]]:
        """Run an application's statement in the open transaction, which it cannot commit.

        Its mistakes raise the database's own errors, never a StorageFault.
        """

    def check_foreign(self) -> None:  # noqa: B027
        """Raise now whatever those statements would make the commit raise."""

    @abstractmethod
    def commit(self) -> None:
        """Raises StorageFault only when nothing was committed."""

    @abstractmethod
    def rollback(self) -> None:
        """Never raises."""

    @abstractmethod
    def tables(self) -> set[str]: ...

    @abstractmethod
    def close(self) -> None: ...

    def socket(self) -> int | None:
        """The descriptor of its connection, if it has one to a server."""
        return None

    def damaged(self, why: str) -> SetupError:
        return SetupError(
            f"the ledger {self.label} is damaged or is no ledger ({why}); restore it from a "
            "backup, or move it away to start empty. It was left untouched",
            code="ledger_damaged",
        )
