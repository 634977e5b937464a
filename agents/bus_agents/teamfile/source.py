"""A team file as text: reading it, and pointing at a place in it. No error quotes a whole line."""

import bisect
import contextlib
import json
import re
import tomllib
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bus import SetupError

Key = Sequence[str]
CODE = "team_file"
_LARGEST = 1024 * 1024
# Only such lines begin or end a value of many lines. Parsing up to each of the rest takes minutes.
_OPENS = re.compile(r"""(?:^|=)\s*(?:"{3}|['\[{])""")
_CLOSES = re.compile(r"""\]|"{3}|'{3}""")
_SYNTAX_FIXES = {
    r"^\s*```": "remove the ``` lines, which are Markdown",
    r"[\u2018-\u201f«»]": 'it has curly quotes; type straight ones (")',
    r"=\s*(True|False|TRUE|FALSE)\b": "write true and false in lower case",
    r'"[^"]*\\[^"\\btnfruU]|"[^"]*\\[uU][^0-9]': "put text with a backslash in single quotes",
    r"^\s*[\w-]+\s*:": "write key = value, with = in place of the colon",
    r"=\s*\d+,\d": "write a number with no comma, as in 50_000 or 1.5",
    r"=\s*[\d.]+\s*[A-Za-z]": "write a number with no unit; times are in seconds",
    r"""=\s*\[?\s*(?!true|false)[^\s"'\[\]{\d+-]""": 'put text in "quotes"',
}


class Source:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines = self._read().replace("\r\n", "\n").split("\n")

    def parse(self) -> dict[str, Any]:
        try:
            return tomllib.loads("\n".join(self._lines))
        except RecursionError:
            raise self._error("its brackets are nested too deep; remove some") from None
        except tomllib.TOMLDecodeError as error:
            what, _, where = str(error).rpartition(" (at ")
            found = re.match(r"line (\d+)", where)
            number = int(found[1]) if found else self._last_valid_line() + 1
            fix = _syntax_fix(what, self._lines[number - 1])
            raise self._error(f"not valid TOML ({what}); {fix}", number) from None
        except ValueError:
            raise self._error("a number has thousands of digits; shorten it") from None

    def mistake(self, key: Key, problem: str, code: str = CODE) -> SetupError:
        name = ".".join(map(_bare, key))
        return self._error(f"{name}: {problem}", self._line_of(key), code)

    def _error(self, text: str, line: int | None = None, code: str = CODE) -> SetupError:
        return SetupError(f"{self._path}{f', line {line}' if line else ''}: {text}", code=code)

    def _read(self) -> str:
        try:
            with self._path.open("rb") as file:
                data = file.read(_LARGEST + 1)
        except OSError as error:
            raise self._error(f"cannot read it: {error.strerror}") from None
        if len(data) > _LARGEST:
            raise self._error("a team file is at most 1 MiB; use instructions_file for long texts")
        try:
            return decoded(data)
        except UnicodeError:
            raise self._error("it is not UTF-8 text; save it as UTF-8") from None

    def _line_of(self, key: Key) -> int | None:
        """The parser keeps no positions, so find the shortest start of the file with that key."""

        def holds_it(count: int) -> bool:
            later = enumerate(self._lines[count:], count + 1)
            starts = map(self._start, [count, *(n for n, line in later if _CLOSES.search(line))])
            return _has(next(start for start in starts if start is not None), key)

        if not holds_it(len(self._lines)):
            return self._line_of(key[:-1])
        return bisect.bisect_left(range(len(self._lines)), True, key=holds_it) or None

    def _last_valid_line(self) -> int:
        last = len(self._lines) - 1
        ends = (n for n in range(last, 0, -1) if n == last or _OPENS.search(self._lines[n]))
        return next((n for n in ends if self._start(n) is not None), 0)

    def _start(self, lines: int) -> dict[str, Any] | None:
        with contextlib.suppress(tomllib.TOMLDecodeError):
            return tomllib.loads("\n".join(self._lines[:lines]))
        return None


def decoded(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    return data.decode(json.detect_encoding(data))


def _has(value: Any, key: Key) -> bool:
    for part in key:
        if not isinstance(value, dict) or part not in value:
            return False
        value = value[part]
    return True


def _bare(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name[:80])


def _syntax_fix(what: str, line: str) -> str:
    if "overwrite" in what or "twice" in what:
        return "a key or an agent is given twice; remove or rename one"
    if "\r" in line:
        return "its lines end in a lone carriage return; save it with LF or CRLF line ends"
    if odd := next((c for c in line if not c.isprintable() and c != "\t"), None):
        name = unicodedata.name(odd, "control character").lower()
        return f"it has an invisible {name} (U+{ord(odd):04X}); remove it, or type a plain space"
    fixes = (fix for sign, fix in _SYNTAX_FIXES.items() if re.search(sign, line))
    return next(fixes, "check the quotes, commas and brackets on this line and the one before")
