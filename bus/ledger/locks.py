"""Lock files that the kernel releases when their process dies, however it dies.

They let a restart on the same machine resume at once. Without one, a lease runs out instead.
"""

import contextlib
import sys
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4


def hold_lock(folder: Path | None) -> BinaryIO | None:
    if folder is None:
        return None
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = (folder / f"{uuid4().hex}.lock").open("wb")
    except OSError:
        return None
    if _take(file, shared=False):
        return file
    file.close()
    return None


def is_released(lock: str | None) -> bool:
    """True only if the lock's process was on this machine, and is certainly gone."""
    if lock:
        with contextlib.suppress(OSError), Path(lock).open("rb") as file:
            return _take(file, shared=True)
    return False


def remove_lock(lock: str | None) -> None:
    if lock and lock.endswith(".lock"):
        with contextlib.suppress(OSError):
            Path(lock).unlink()


def _take(file: BinaryIO, *, shared: bool) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
