"""Log records on stderr: a full log for agents, bare warnings for the other commands."""

import logging
import sys
from collections import deque
from textwrap import indent

from bus.cli.output import harmless, one_line, say, without_passwords


def log_warnings() -> None:
    _install(_Warnings(), logging.WARNING)


def log_everything() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Harmless())
    _install(handler, logging.INFO)


def _install(handler: logging.Handler, level: int) -> None:
    logging.basicConfig(handlers=[handler], level=level, force=True)
    # They log a traceback for each fault that the bus reports in one line.
    for library in ("aiormq", "aio_pika"):
        logging.getLogger(library).setLevel(logging.CRITICAL + 1)


class _Warnings(logging.Handler):
    """Says each warning once, with no traceback."""

    def __init__(self) -> None:
        super().__init__()
        self._said: deque[str] = deque(maxlen=100)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            error = record.exc_info and record.exc_info[1]
            line = record.getMessage() + (f": {error!r}" if error else "")
            if line not in self._said:
                self._said.append(line)
                say(line)
        except Exception:
            self.handleError(record)


class _Harmless(logging.Formatter):
    """A traceback is indented, so that no text in it can pass for a record of its own."""

    def format(self, record: logging.LogRecord) -> str:
        when = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        text = one_line(f"{when} {record.levelname} {record.name}: {record.getMessage()}")
        for detail in (
            record.exc_info and self.formatException(record.exc_info),
            record.stack_info,
        ):
            if detail:
                text += "\n" + indent(harmless(detail), "  ")
        return without_passwords(text)
