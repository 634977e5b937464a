"""The PostgreSQL driver: one schema for each team and participant."""

import contextlib
import re
import time
from collections.abc import Sequence
from functools import cache
from hashlib import sha256
from itertools import chain
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from bus.errors import SetupError
from bus.ledger.driver import Driver, StorageFault, Values
from bus.settings import state_folder

_KEPT_BACK = re.compile(
    r"(?:\s|;|--[^\n]*+|/\*.*?\*/)*+(?:begin|start|commit|end|rollback|abort|savepoint|release"
    r"|prepare|deallocate|discard|reset|set(?!\s+constraints))\b",
    re.IGNORECASE | re.DOTALL,
)
_PASSING = ("08", "40", "53100")  # The link is lost, a deadlock, or the disk is full.
_TOO_LARGE = "54"  # The statement's own fault: waiting would hold up the whole ledger for ever.

_FEW_ROWS, _FEW_BYTES = 16, 16_384


class PostgresDriver(Driver):
    def __init__(self, url: str, name: str, lease: float) -> None:
        digest = sha256(name.encode()).digest()
        readable = "".join(char if char.isalnum() else "_" for char in name)
        self._schema = f"bus_{readable[:49]}_{digest[:4].hex()}"
        self._lock = int.from_bytes(digest[:8], signed=True)
        self._lease_ms = max(1000, round(lease * 1000))
        self._options = _options(url)
        self._db: psycopg.Connection[tuple[Any, ...]] | None = None
        # One for each statement: it keeps its converters, which are a third of a statement's cost.
        self._cursors: dict[str, psycopg.Cursor[tuple[Any, ...]]] = {}
        self._transaction = ""
        self._closed = False
        where = "{host}:{port}/{dbname}".format(
            **{"host": "", "port": 5432, "dbname": ""} | self._options
        )
        self.label = f"postgresql://{where} (schema {self._schema})"
        self.lock_folder = state_folder() / "locks"

    def connect(self) -> None:
        try:
            self.begin()
            if not self.execute("SELECT 1 FROM pg_namespace WHERE nspname = ?", (self._schema,)):
                self.execute(f"CREATE SCHEMA {self._schema}")
            self.commit()
        except (StorageFault, psycopg.Error) as error:
            self.close()
            raise SetupError(
                f"cannot open the ledger {self.label}: {self._one_line(error)}; "
                "check BUS_LEDGER, and that its user may create a schema",
                code="ledger_unusable",
            ) from None

    def begin_at_once(self) -> bool:
        return False

    def begin(self) -> None:
        self._ensure_connected()
        self.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
        lock = f"SELECT pg_advisory_xact_lock({self._lock}), pg_current_xact_id()::text"
        self._transaction = self.execute(lock)[0][1]

    def execute(self, sql: str, values: Sequence[object] = ()) -> list[tuple[Any, ...]]:
        assert self._db
        # PostgreSQL text cannot hold NUL. Only labels are stored raw, never keys or content.
        values = [v.replace("\0", "\ufffd") if isinstance(v, str) else v for v in values]
        try:
            cursor = self._cursors.pop(sql, None) or self._db.cursor()
            cursor.execute(_placeholders(sql), values or None)
            rows = [] if cursor.rownumber is None else cursor.fetchall()
        except (psycopg.OperationalError, psycopg.InternalError, psycopg.InterfaceError) as error:
            if (error.sqlstate or "").startswith(_TOO_LARGE):
                raise
            raise StorageFault(self._one_line(error)) from None
        if len(rows) <= _FEW_ROWS and not any(map(_is_bulky, chain(values, *rows))):
            self._cursors[sql] = cursor  # It holds on to these values and rows.
        return rows

    def execute_foreign(self, sql: str, values: Values) -> list[tuple[Any, ...]]:
        assert self._db
        if _KEPT_BACK.match(sql):
            raise psycopg.ProgrammingError("the bus begins, sets up and ends the transaction")
        # Without a savepoint, an error that the application catches would spoil the whole commit.
        patience = f"SET LOCAL lock_timeout = {self._lease_ms // 3}"
        self.execute(f"SAVEPOINT app; SET LOCAL search_path TO DEFAULT; {patience}")
        try:
            with self._db.pipeline():  # Which takes one statement at a time.
                cursor = self._db.execute(sql.encode(), values or None)
            rows = cursor.fetchall() if cursor.description else []
        except Exception as error:
            if isinstance(error, psycopg.Error) and (error.sqlstate or "").startswith(_PASSING):
                raise StorageFault(self._one_line(error)) from None
            self.execute("ROLLBACK TO app; RELEASE app")
            raise
        self.execute(f"RELEASE app; SET LOCAL search_path = {self._schema}")
        return rows

    def check_foreign(self) -> None:
        self.execute_foreign("SET CONSTRAINTS ALL IMMEDIATE", ())

    def commit(self) -> None:
        try:
            self.execute("COMMIT")
        except StorageFault:
            if not self._committed_after_all():
                raise

    def rollback(self) -> None:
        if self._db:
            with contextlib.suppress(StorageFault):
                self.execute("ROLLBACK")

    def tables(self) -> set[str]:
        rows = self.execute("SELECT tablename FROM pg_tables WHERE schemaname = ?", (self._schema,))
        return {name for (name,) in rows}

    def close(self) -> None:
        self._closed = True
        if self._db:
            self._db.close()

    def _committed_after_all(self) -> bool:
        """A commit whose answer was lost may have landed; only the server knows."""
        while not self._closed:
            try:
                self._ensure_connected()
                ((status,),) = self.execute("SELECT pg_xact_status(?::xid8)", (self._transaction,))
            except StorageFault:
                status = "in progress"
            except psycopg.DataError:  # The server came back from before that id.
                return False
            if status != "in progress":
                return bool(status == "committed")
            time.sleep(0.2)
        return False

    def socket(self) -> int | None:
        return self._db.fileno() if self._db and not self._db.closed else None

    def _ensure_connected(self) -> None:
        if self._db and not self._db.closed:
            return
        self._cursors.clear()
        try:
            self._db = psycopg.connect(autocommit=True, **self._options)
        except psycopg.Error as error:
            raise StorageFault(self._one_line(error)) from None
        self.execute(f"SET search_path = {self._schema}")
        # A frozen process must not hold the ledger's lock for longer than its lease.
        self.execute(f"SET idle_in_transaction_session_timeout = {self._lease_ms}")

    def _one_line(self, error: Exception) -> str:
        line = (str(error).splitlines() or [type(error).__name__])[0]
        password = self._options.get("password")
        return line.replace(password, "***") if password else line


def _options(url: str) -> dict[str, Any]:
    try:
        given = conninfo_to_dict(url)
    except psycopg.Error:
        given = None
    if given is None or "@" in f"{given.get('host')}{given.get('port')}{given.get('dbname')}":
        # The URL is left out: in a broken one, any part might be the password.
        raise SetupError(
            "the ledger URL is not valid; write postgresql://USER:PASSWORD@HOST:5432/DATABASE, "
            "and percent-encode any / ? # @ in the password"
        )
    patience = {"connect_timeout": 5, "keepalives_idle": 10, "tcp_user_timeout": 30_000}
    return patience | given


def _is_bulky(value: object) -> bool:
    return isinstance(value, bytes | str) and len(value) > _FEW_BYTES


@cache
def _placeholders(sql: str) -> bytes:
    return sql.replace("?", "%s").encode()
