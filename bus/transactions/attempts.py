"""What a running handler commits. All of it passes the fence first."""

from collections.abc import Sequence

from bus.ledger.rows import TaskRow
from bus.rules.admission import Spent, capped, token_refusal
from bus.transactions import reports
from bus.transactions.tx import Tx
from bus.wire.context import Failure, Hop
from bus.wire.notes import Usage

EXHAUSTED = "exhausted"


class Fenced(Exception):
    """The task has ended, or another attempt has it now."""


def fence(tx: Tx, ref: str, attempt: int) -> TaskRow:
    row = tx.store.task(ref)
    if row and row.ended_at is None and (row.owner, row.attempt) == (tx.seat.process.id, attempt):
        return row
    raise Fenced


def made_progress(tx: Tx, row: TaskRow) -> None:
    """Finished work clears a task of the crashes that it was present at."""
    reports.announce(tx, row)
    if row.crashes:
        tx.store.update(row, crashes=0, company=None)


def record_step(tx: Tx, row: TaskRow, memo: str, name: str, body: bytes) -> None:
    made_progress(tx, row)
    tx.store.set_memo(row.ref, memo, body)
    tx.event("step", row.id, tx.seat.name, row.caller, text=name, attempt=row.attempt)


def record_usage(tx: Tx, row: TaskRow, chain: Sequence[Hop], in_step: int, loose: int) -> None:
    """`in_step` was really spent just now; `loose` is a total that each replay reaches again."""
    tx.store.update(
        row, step_tokens=row.step_tokens + in_step, loose_tokens=max(row.loose_tokens, loose)
    )
    if capped(chain, "tokens"):
        usage = Usage(chain=chain, tokens=row.step_tokens + row.loose_tokens)
        tx.tell(chain[0].agent, usage, row.id, row.expires_at)


def step_refusal(tx: Tx, row: TaskRow, chain: Sequence[Hop]) -> Failure | None:
    """Whether the tokens have run out, by the keeper's word or by this task's own count."""
    if notices := tx.store.notices(row.id, EXHAUSTED):
        return Failure.model_validate_json(notices[0])
    return token_refusal(chain, {hop.task: Spent(tokens=row.tokens) for hop in chain})
