"""An application's own statements, inside one of the ledger's transactions."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from bus.errors import InvalidMessage, Vetoed
from bus.ledger.driver import Execute, StorageFault, Values
from bus.transactions.tx import Tx

T = TypeVar("T")


class Transaction:
    """Valid only inside the function that was given it. `task_id` is the task that it opens."""

    def __init__(self, execute: Execute, task_id: str | None) -> None:
        self.task_id = task_id
        self._execute: Execute | None = execute
        self._fault: StorageFault | None = None

    def execute(self, sql: str, values: Values = ()) -> list[tuple[Any, ...]]:
        """Run one statement, and give its rows. Placeholders: `?` in SQLite, `%s` in PostgreSQL."""
        if self._execute is None:
            raise InvalidMessage("this transaction has ended; use it only inside its function")
        try:
            return self._execute(sql, values)
        except StorageFault as fault:
            self._fault = fault
            raise


def run_in(tx: Tx, function: Callable[[Transaction], T], task_id: str | None = None) -> T:
    with tx.store.lend() as execute:
        transaction = Transaction(execute, task_id)
        try:
            result = function(transaction)
        except BaseException as error:
            if isinstance(error, Exception) and not isinstance(error, StopIteration):
                raise
            # Any of these would end the ledger's own loop.
            raise RuntimeError(f"the function raised {error!r}") from error
        finally:
            transaction._execute = None
            if transaction._fault:  # Caught or not, the whole commit must be tried again.
                raise transaction._fault
        if inspect.iscoroutine(result) or inspect.isgenerator(result):
            result.close()
            raise InvalidMessage("give a plain function: a transaction cannot await or yield")
    return result


def write_or_veto(tx: Tx, write: Callable[[Transaction], object], task_id: str) -> None:
    try:
        run_in(tx, write, task_id)
    except (Vetoed, StorageFault):
        raise
    except Exception as error:
        raise Vetoed(f"the caller's write failed: {type(error).__name__}: {error}") from error
