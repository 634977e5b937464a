"""`bus dead`."""

from base64 import b64encode

import click

from bus.cli.options import as_json, with_settings
from bus.cli.output import say, write_json, write_table
from bus.cli.stopping import Stopping
from bus.ops.dead import DEFAULT_LIMIT, DeadLetter, list_dead
from bus.ops.words import iso
from bus.runtime.lifetime import connect


@with_settings
@click.group()
def dead() -> None:
    """Look at messages that could not be delivered or handled."""


@with_settings
@dead.command("list")
@as_json
@click.option(
    "--limit",
    type=click.IntRange(1),
    default=DEFAULT_LIMIT,
    show_default=True,
    metavar="N",
    help="The most to list.",
)
def list_letters(as_json: bool, limit: int) -> None:
    """List dead letters, by time. All stay in the queue."""

    async def read() -> tuple[list[DeadLetter], int]:
        async with connect() as bus:
            return await list_dead(bus, limit)

    letters, total = Stopping().run(read())
    if as_json:
        write_json([_letter_facts(letter) for letter in letters])
    elif letters:
        write_table([_letter_row(letter) for letter in letters])
    elif not total:
        say("there are no dead letters")
    if total > len(letters):
        fix = "raise --limit" if len(letters) >= limit else "someone is reading them; try again"
        say(f"showing {len(letters):,} of {total:,}; there are more: {fix}")


def _letter_row(letter: DeadLetter) -> dict[str, object]:
    return {
        "time": iso(letter.at.timestamp()) if letter.at else "",
        "agent": letter.agent,
        "reason": letter.reason,
        "id": letter.message_id or "",
        "detail": letter.detail,
    }


def _letter_facts(letter: DeadLetter) -> dict[str, object]:
    try:
        body, encoding = letter.body.decode(), "utf-8"
    except UnicodeDecodeError:
        body, encoding = b64encode(letter.body).decode(), "base64"
    facts = {name: value or None for name, value in _letter_row(letter).items()}
    address = {"exchange": letter.exchange, "key": letter.key}
    return {**facts, **address, "body": body, "body_encoding": encoding}
