"""The ledger's tables, in SQL that SQLite and PostgreSQL both take.

A released migration never changes; a change to the schema is one more migration.
Applications may keep tables beside these, so the name of any later one must begin with `bus_`.
"""

import re
from uuid import uuid4

from bus.errors import SetupError
from bus.ledger.driver import Driver

MIGRATIONS = (
    """
    CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL);

    CREATE TABLE processes (
        id TEXT PRIMARY KEY, beat BIGINT NOT NULL, lease DOUBLE PRECISION NOT NULL, lock TEXT
    );

    CREATE TABLE tasks (
        id TEXT NOT NULL, sender TEXT NOT NULL, caller TEXT NOT NULL, reply_to TEXT,
        bare INTEGER NOT NULL, fingerprint TEXT,
        state TEXT NOT NULL, seq BIGINT NOT NULL, prompts TEXT NOT NULL,
        conversation TEXT, turn BIGINT NOT NULL, expects INTEGER NOT NULL,
        paused TEXT, asks BIGINT NOT NULL,
        owner TEXT, attempt INTEGER NOT NULL, running INTEGER NOT NULL,
        crashes INTEGER NOT NULL, company INTEGER,
        step_tokens BIGINT NOT NULL, loose_tokens BIGINT NOT NULL, child_tokens BIGINT NOT NULL,
        created_at DOUBLE PRECISION NOT NULL, deadline DOUBLE PRECISION NOT NULL,
        ended_at DOUBLE PRECISION, expires_at DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (id, sender)
    );
    CREATE INDEX tasks_open ON tasks (owner, created_at) WHERE ended_at IS NULL;
    CREATE INDEX tasks_talk ON tasks (conversation, sender, ended_at)
        WHERE conversation IS NOT NULL;
    CREATE INDEX tasks_expiry ON tasks (expires_at);

    CREATE TABLE calls (
        id TEXT PRIMARY KEY, caller TEXT NOT NULL, parent TEXT, step TEXT,
        agent TEXT NOT NULL, epoch BIGINT NOT NULL, fingerprint TEXT,
        detached INTEGER NOT NULL, admitted INTEGER NOT NULL, counted INTEGER NOT NULL,
        writes INTEGER NOT NULL, expects INTEGER NOT NULL, unchecked INTEGER NOT NULL,
        conversation TEXT, turn BIGINT NOT NULL, follows TEXT,
        paused TEXT, owned INTEGER NOT NULL,
        asked BIGINT NOT NULL, ruling_due INTEGER NOT NULL, ruled_at BIGINT NOT NULL,
        hide_text INTEGER NOT NULL, requester TEXT, origin TEXT NOT NULL,
        state TEXT NOT NULL, seq BIGINT NOT NULL, prompts TEXT NOT NULL, answered TEXT NOT NULL,
        tokens BIGINT NOT NULL, deadline DOUBLE PRECISION NOT NULL,
        canceled_at DOUBLE PRECISION, canceled_by TEXT, cancel_reason TEXT,
        skipped INTEGER NOT NULL,
        overdue INTEGER NOT NULL, given_up INTEGER NOT NULL,
        ended_at DOUBLE PRECISION, collected INTEGER NOT NULL, collector TEXT,
        expires_at DOUBLE PRECISION NOT NULL
    );
    CREATE INDEX calls_parent ON calls (parent) WHERE parent IS NOT NULL;
    CREATE INDEX calls_asking ON calls (parent, id) WHERE prompts <> '[]';
    CREATE INDEX calls_open ON calls (agent, epoch) WHERE ended_at IS NULL;
    CREATE INDEX calls_due ON calls (deadline) WHERE ended_at IS NULL AND overdue = 0;
    CREATE INDEX calls_late ON calls (ended_at) WHERE collected = 0 AND ended_at IS NOT NULL;
    CREATE INDEX calls_talk ON calls (conversation, turn) WHERE conversation IS NOT NULL;
    CREATE INDEX calls_rulings ON calls (ruled_at) WHERE ruling_due = 1;
    CREATE INDEX calls_expiry ON calls (expires_at);

    CREATE TABLE bodies (
        record TEXT NOT NULL, kind TEXT NOT NULL, body BYTEA NOT NULL, PRIMARY KEY (record, kind)
    );
    CREATE TABLE updates (
        record TEXT NOT NULL, seq BIGINT NOT NULL, body BYTEA NOT NULL, PRIMARY KEY (record, seq)
    );
    CREATE TABLE memos (
        record TEXT NOT NULL, name TEXT NOT NULL, body BYTEA NOT NULL, PRIMARY KEY (record, name)
    );
    CREATE TABLE notices (
        record TEXT NOT NULL, kind TEXT NOT NULL, value TEXT NOT NULL,
        expires_at DOUBLE PRECISION NOT NULL, PRIMARY KEY (record, kind, value)
    );
    CREATE INDEX notices_expiry ON notices (expires_at);

    CREATE TABLE receipts (
        id TEXT PRIMARY KEY, owner TEXT, crashes INTEGER NOT NULL, done INTEGER NOT NULL,
        reply BYTEA, expires_at DOUBLE PRECISION NOT NULL
    );
    CREATE INDEX receipts_owner ON receipts (owner) WHERE owner IS NOT NULL;
    CREATE INDEX receipts_expiry ON receipts (expires_at);

    CREATE TABLE outbox (
        id TEXT PRIMARY KEY, owner TEXT, due DOUBLE PRECISION NOT NULL,
        made_at DOUBLE PRECISION NOT NULL, label BYTEA NOT NULL, body BYTEA NOT NULL
    );
    CREATE INDEX outbox_due ON outbox (owner, due, id);

    CREATE TABLE members (
        root TEXT NOT NULL, id TEXT NOT NULL, parent TEXT,
        chain TEXT NOT NULL, state TEXT NOT NULL, tokens BIGINT NOT NULL,
        asked_at DOUBLE PRECISION NOT NULL, expires_at DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (root, id)
    );
    CREATE INDEX members_state ON members (root, state, parent, asked_at);
    CREATE INDEX members_expiry ON members (expires_at);

    CREATE TABLE scopes (
        root TEXT NOT NULL, id TEXT NOT NULL,
        turns BIGINT NOT NULL, open_tasks BIGINT NOT NULL, tokens BIGINT NOT NULL,
        expires_at DOUBLE PRECISION NOT NULL, PRIMARY KEY (root, id)
    );
    CREATE INDEX scopes_expiry ON scopes (expires_at);

    CREATE TABLE holds (
        record TEXT NOT NULL, source TEXT NOT NULL, why TEXT,
        stamp BIGINT NOT NULL, answers BIGINT NOT NULL, expires_at DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (record, source)
    );
    CREATE INDEX holds_expiry ON holds (expires_at);

    CREATE TABLE inputs (
        record TEXT NOT NULL, id TEXT NOT NULL, number INTEGER NOT NULL, taken INTEGER NOT NULL,
        expires_at DOUBLE PRECISION NOT NULL, body BYTEA NOT NULL, PRIMARY KEY (record, id)
    );
    CREATE INDEX inputs_expiry ON inputs (expires_at);

    CREATE TABLE shared (
        root TEXT NOT NULL, name TEXT NOT NULL,
        expires_at DOUBLE PRECISION NOT NULL, value BYTEA NOT NULL, PRIMARY KEY (root, name)
    );
    CREATE INDEX shared_expiry ON shared (expires_at);

    CREATE TABLE bus_values (
        name TEXT PRIMARY KEY, expires_at DOUBLE PRECISION NOT NULL, value BYTEA NOT NULL
    );
    CREATE INDEX bus_values_expiry ON bus_values (expires_at)
    """,
)
VERSION = len(MIGRATIONS)
TABLES = frozenset(re.findall(r"CREATE TABLE (\w+)", "".join(MIGRATIONS)))


def stored_version(driver: Driver) -> int:
    """Zero for an empty database. Refuses one that this release must not write to."""
    tables = driver.tables()
    if not tables:
        return 0
    found = "meta" in tables and driver.execute("SELECT value FROM meta WHERE name = 'version'")
    if not found or not str(found[0][0]).isdecimal():
        raise driver.damaged("it has no schema version")
    version = int(found[0][0])
    if version > VERSION:
        raise SetupError(
            f"the ledger {driver.label} has schema version {version}, and this release knows "
            f"up to {VERSION}; upgrade amqp-agent-bus. The ledger was left untouched",
            code="ledger_newer",
        )
    return version


def migrate(driver: Driver) -> str:
    """Bring the ledger up to date, within the open transaction, and return its id."""
    version = stored_version(driver)
    for migration in MIGRATIONS[version:]:
        for statement in migration.split(";"):
            driver.execute(statement)
    if version == 0:
        driver.execute("INSERT INTO meta VALUES ('id', ?), ('version', '0')", (uuid4().hex,))
    if version < VERSION:
        driver.execute("UPDATE meta SET value = ? WHERE name = 'version'", (str(VERSION),))
    return str(driver.execute("SELECT value FROM meta WHERE name = 'id'")[0][0])
