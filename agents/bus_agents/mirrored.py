"""What the bus fixes but does not export. A test holds each equal to the bus's own."""

import re

UNNAMED = "anonymous"
MAX_STEERING_TEXT = 65_536
URL_PASSWORD = re.compile(r"(://[^\s:/@]{0,256}:)\S{0,1024}@")
_SPAN = re.compile(r"\s*(\d+(?:\.\d+)?|\.\d+)\s*(s|m|min|h|d|)\s*", re.IGNORECASE)
_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}


def seconds_in(text: str) -> float | None:
    """From `90`, `5m`, `2h` or `7d`, as the bus's own flags take them."""
    found = _SPAN.fullmatch(text)
    return float(found[1]) * _UNITS[found[2].lower()] if found else None
