"""Makes the AMQP parser read the properties that any client may write.

pamqp raises on a binary id, a timestamp in nanoseconds or a binary header name, and that closes
the connection. The message then comes again, for ever. pamqp has no setting for this, so we
replace three of its decoders. They differ only on input that would have closed the connection.
"""

from collections.abc import Callable
from typing import Any

from pamqp import decode

Decoder = Callable[[bytes], tuple[int, Any]]


def _text(data: bytes) -> tuple[int, str]:
    # One "?" for each bad byte, so that it still fits a short string when it is sent on.
    end = 1 + data[0]
    return end, data[1:end].decode(errors="surrogateescape").encode(errors="replace").decode()


def _no_table(data: bytes) -> tuple[int, dict[str, Any]]:
    return 4 + int.from_bytes(data[:4]), {}


def _no_timestamp(_: bytes) -> tuple[int, None]:
    return 8, None


def _either(strict: Decoder, lenient: Decoder) -> Decoder:
    def read(data: bytes) -> tuple[int, Any]:
        try:
            return strict(data)
        except (ValueError, ArithmeticError, OSError, RecursionError):
            return lenient(data)

    return read


def tolerate_odd_properties() -> None:
    decode.METHODS["shortstr"] = _either(decode.short_str, _text)
    decode.METHODS["table"] = _either(decode.field_table, _no_table)
    decode.METHODS["timestamp"] = _either(decode.timestamp, _no_timestamp)
