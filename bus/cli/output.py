"""Writing to stdout and stderr, so that no text from outside can steer a terminal."""

import json
import re
import sys
from collections.abc import Iterable, Sequence

# C0 and C1 controls, Unicode's line breaks and direction overrides, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_URL_PASSWORD = re.compile(r"(://[^\s:/@]{0,256}:)\S{0,1024}@")
_UNWRAPPED = 100_000


def harmless(text: str) -> str:
    """Control characters become visible escapes. Newlines and tabs stay."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return " ".join(harmless(text).replace("\t", " ").split("\n")).strip()


def without_passwords(text: str) -> str:
    return _URL_PASSWORD.sub(r"\1***@", text)


def say(line: str) -> None:
    """One line on stderr."""
    sys.stderr.write(without_passwords(one_line(line)) + "\n")
    sys.stderr.flush()


def write_text(text: str) -> None:
    """A file or a pipe gets exactly this text; a terminal gets harmless, whole lines."""
    if sys.stdout.isatty():
        write(harmless(text).removesuffix("\n") + "\n")
    else:
        write(text)


def write_json(value: object) -> None:
    text = json.dumps(value, ensure_ascii=False, indent=2 if sys.stdout.isatty() else None)
    write(_UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text) + "\n")


def write_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, folding: Sequence[str]
) -> None:
    """Only the `folding` columns wrap to fit a terminal. Anywhere else a row is one line."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, padding=(0, 1), header_style="bold")
    for heading in headings:
        table.add_column(heading.upper(), overflow="fold", no_wrap=heading not in folding)
    for row in rows:
        table.add_row(*(Text(one_line(str(cell))) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _UNWRAPPED)
    with console.capture() as drawn:
        console.print(table)
    write("".join(line.rstrip() + "\n" for line in drawn.get().splitlines()))


def write(text: str) -> None:
    """As UTF-8 whatever the locale, and with no newline translated."""
    unwritten = memoryview(text.encode(errors="replace"))
    while unwritten:  # An unbuffered stdout may take only a part.
        unwritten = unwritten[sys.stdout.buffer.write(unwritten) :]
    sys.stdout.buffer.flush()
