"""Installs programs from conda-forge, once per user."""

import asyncio
import importlib.util
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from bus.errors import SetupError

INSTALL_SECONDS = 900
_COMPLETE = ".complete"


def install(package: str, version: str, *, for_other_users: bool = False) -> Path:
    """Return the prefix that holds `package`, downloading it the first time."""
    refuse_windows()
    if not version.replace(".", "").isdecimal():
        raise SetupError(f"{version!r} is not a version of {package}: write digits and dots only")
    cache = user_cache_path("agent-bus")
    # Start-up scripts split their own path at spaces, and a home may be closed to other users.
    if for_other_users or " " in str(cache):
        cache = _cache_outside_home()
    prefix = cache / f"{package}-{version}"
    if (prefix / _COMPLETE).exists():
        return prefix
    if importlib.util.find_spec("rattler") is None:
        raise SetupError(
            f"installing {package} needs the broker extra: pip install 'amqp-agent-bus[broker]'"
        )
    # A process of its own can be timed out, and does not mind the caller's event loop.
    command = [sys.executable, "-P", __file__, f"{package} {version}.*", str(prefix)]
    try:
        done = subprocess.run(
            command, stdout=subprocess.PIPE, text=True, timeout=INSTALL_SECONDS, umask=0o022
        )
        cause = " ".join(done.stdout.split()) or f"exit status {done.returncode}"
    except subprocess.TimeoutExpired:
        cause = f"not done after {INSTALL_SECONDS} s"
    if not (prefix / _COMPLETE).exists():
        raise SetupError(
            f"could not install {package} {version} from conda-forge into {prefix}: {cause}; "
            "check the version, the network and the disk, then try again"
        )
    return prefix


def refuse_windows() -> None:
    if os.name == "nt":
        raise SetupError("private servers do not run on Windows: use WSL or docker compose")


def _cache_outside_home() -> Path:
    cache = Path(f"/var/tmp/agent-bus-{os.geteuid()}")
    with suppress(FileExistsError):
        cache.mkdir()
        cache.chmod(0o755)
    found = cache.lstat()
    if cache.is_symlink() or found.st_uid != os.geteuid() or found.st_mode & 0o022:
        raise SetupError(f"another user could have put programs in {cache}: remove it")
    return cache


async def _download(spec: str, prefix: Path) -> None:
    import rattler

    prefix.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{prefix}.lock"):
        if (prefix / _COMPLETE).exists():
            return
        # The prefix is written into the files, so it cannot be built aside and renamed.
        shutil.rmtree(prefix, ignore_errors=True)
        on_terminal = sys.stderr.isatty()
        if on_terminal:
            print(f"Installing {spec} into {prefix} (first use only)", file=sys.stderr)
        system = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], [spec], virtual_packages=system)
        await rattler.install(records, prefix, show_progress=on_terminal)
        (prefix / _COMPLETE).touch()


if __name__ == "__main__":
    try:
        asyncio.run(_download(sys.argv[1], Path(sys.argv[2])))
    except (Exception, KeyboardInterrupt) as failure:
        print(failure)
        sys.exit(1)
