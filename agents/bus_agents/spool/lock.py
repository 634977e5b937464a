"""One bridge for each folder, since two would each answer every request."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bus import SetupError


@contextlib.contextmanager
def only_bridge(folder: Path) -> Iterator[None]:
    """The lock is not in the folder, where the sandbox could hold it or delete it."""
    digest = hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()[:32]
    path = Path(tempfile.gettempdir(), f"bus-spool-{os.getuid()}-{digest}.lock")
    try:
        descriptor = _lock(path)
    except BlockingIOError:
        raise SetupError(
            f"another bridge is watching {str(folder)!r}; stop that one, or name another folder"
        ) from None
    except OSError as error:
        raise SetupError(
            f"cannot lock {str(path)!r}: {error.strerror}; "
            "remove it, or set TMPDIR to a folder that can be written"
        ) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()
        os.close(descriptor)


def _lock(path: Path) -> int:
    import fcntl  # Windows has none, and `bus --help` imports this.

    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        with contextlib.ExitStack() as unless_ours, contextlib.suppress(FileNotFoundError):
            unless_ours.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), path.stat()):  # Or its holder just left.
                unless_ours.pop_all()
                return descriptor
