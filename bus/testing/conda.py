"""Servers from conda-forge: installed once per user, and run out of a folder of their own."""

import asyncio
import importlib.util
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from bus.errors import SetupError

INSTALL_SECONDS = 900
START_SECONDS = 90
STOP_SECONDS = 30
_COMPLETE = ".complete"

# Installing


def install(package: str, version: str, *, for_other_users: bool = False) -> Path:
    """Return the prefix that holds `package`, downloading it the first time."""
    _refuse_windows()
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


def _refuse_windows() -> None:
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


# Telling processes apart


class _Process(NamedTuple):
    """A pid and the moment it was given out, so that a recycled pid is never taken for it."""

    pid: int
    born: str

    @classmethod
    def find(cls, pid: int) -> Self | None:
        facts = _parent_and_birth(pid)
        return cls(pid, facts[1]) if facts else None

    @property
    def alive(self) -> bool:
        return self.find(self.pid) == self

    def send(self, number: signal.Signals) -> None:
        if self.alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def family(self) -> list["_Process"]:
        """It and its descendants. A process group would miss those that start a session."""
        if sys.platform == "linux":
            pids = [path.name for path in Path("/proc").iterdir() if path.name.isdecimal()]
        else:
            pids = _ps("-A", "-o", "pid=")
        table = {pid: facts for pid in map(int, pids) if (facts := _parent_and_birth(pid))}
        family = [self] if self.alive else []
        for member in family:
            family += [_Process(pid, born) for pid, (up, born) in table.items() if up == member.pid]
        return family


def _parent_and_birth(pid: int) -> tuple[int, str] | None:
    if sys.platform != "linux":
        row = _ps("-p", str(pid), "-o", "stat=,ppid=,lstart=")
        return (int(row[1]), " ".join(row[2:])) if row and row[0][0] != "Z" else None
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    state, parent, threads, ticks = fields[0], int(fields[1]), int(fields[17]), int(fields[19])
    # A zombie keeps its ports until its last thread has gone.
    if state in b"ZX" and threads <= 1:
        return None
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return parent, f"{boot} {ticks}"


def _ps(*args: str) -> list[str]:
    env = {"LC_ALL": "C", "TZ": "UTC"}
    done = subprocess.run(["/bin/ps", *args], env=env, capture_output=True, text=True, timeout=10)
    return done.stdout.split()


# Running

# Kills its own process group when stdin closes, which happens however the owner dies.
_TETHER = 'exec 3<&0 </dev/null; (read -r _ <&3; kill -KILL 0) & exec "$@" 3<&-'


class PrivateServer(ABC):
    """A server on loopback. Any process that names the same folder can see it and stop it.

    After a bare `start()` it outlives the caller. In a `with` block it dies with the caller.
    """

    _title: ClassVar[str]
    _stop_signal: ClassVar[signal.Signals]

    def __init__(self, folder: Path, *, port: int | None = None) -> None:
        _refuse_windows()
        if port is not None and not 0 < port < 65536:
            raise SetupError(f"{port} is not a port: choose one from 1 to 65535")
        self.folder = Path(folder).resolve()
        self._log = self.folder / "server.log"
        self._wanted_port = port
        self._first_port = port or _free_port()
        self._children: list[subprocess.Popen[bytes]] = []
        self._tethered = False

    @property
    def port(self) -> int:
        return int(self._wanted_port or self._recall("port") or self._first_port)

    @property
    def pid(self) -> int | None:
        """The server's process, or None while it is down."""
        server = self._process("server")
        return server.pid if server else None

    @property
    def running(self) -> bool:
        return self.pid is not None

    def start(self) -> None:
        """Return once the server answers. Data and ports are those of the last run."""
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self.folder / "start.lock", timeout=INSTALL_SECONDS + START_SECONDS):
                self._start_alone()
        except Timeout:
            raise SetupError(f"another process is stuck starting {self.folder}: end it") from None
        except OSError as error:
            raise SetupError(f"could not run {self._title} in {self.folder}: {error}") from error

    def stop(self) -> None:
        """Shut down in good order, or by force after 30 s. The data stays."""
        self._end(gently=True)

    def kill(self) -> None:
        """Crash the server with SIGKILL, and wait until it is gone."""
        self._end(gently=False)

    def __enter__(self) -> Self:
        self._tethered = True
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._tethered = False
        self.stop()

    @abstractmethod
    def _launch(self) -> None:
        """Spawn the processes, one of them in the role "server", and wait until it is ready."""

    @abstractmethod
    def _answers(self) -> bool: ...

    @abstractmethod
    def _cause(self, log: list[str]) -> list[str]:
        """Pick the lines that say why the server did not start."""

    def _start_alone(self) -> None:
        if server := self._process("server"):
            if (port := self._recall("port")) != self.port:
                raise SetupError(f"{self._title} is already up on port {port}: stop it first")
            server.send(signal.SIGCONT)  # A fault test may have frozen it.
            if _wait(lambda: not server.alive or self._answers(), STOP_SECONDS) and server.alive:
                return
        self.kill()  # A server that does not answer, or the side processes of one that crashed.
        if problem := _bind_problem(self.port):
            raise SetupError(
                f"cannot listen on port {self.port} ({problem}): free it or choose another port"
            )
        self._remember("port", self.port)
        self._log.write_bytes(b"")
        try:
            self._launch()
        except BaseException:
            self.kill()
            raise

    def _spawn(self, role: str, command: list[str], **options: Any) -> None:
        with self._log.open("ab") as log:
            child = subprocess.Popen(
                ["/bin/sh", "-c", _TETHER, "sh", *command] if self._tethered else command,
                stdin=subprocess.PIPE if self._tethered else subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **options,
            )
        self._children.append(child)
        if process := _Process.find(child.pid):
            self._remember("processes", {**(self._recall("processes") or {}), role: process})

    def _await(self, role: str, ready: Callable[[], bool]) -> None:
        in_time = _wait(lambda: not self._process(role) or ready(), START_SECONDS)
        if not in_time or not self._process(role):
            raise self._failure("did not start" if in_time else f"was silent {START_SECONDS} s")

    def _failure(self, what: str) -> SetupError:
        log = [line.strip() for line in self._log.read_text(errors="replace").splitlines()]
        log = [line for line in log if line]
        cause = " ".join(self._cause(log) or log[-3:])[:700] or "no output"
        return SetupError(f"{self._title} {what}: {cause} (see {self._log})")

    def _end(self, *, gently: bool) -> None:
        recorded = [_Process(*entry) for entry in (self._recall("processes") or {}).values()]
        members = [member for process in reversed(recorded) for member in process.family()]
        if gently and (server := self._process("server")):
            server.send(self._stop_signal)
            server.send(signal.SIGCONT)  # A fault test may have frozen it.
            _wait(lambda: not server.alive, STOP_SECONDS)
        for member in members:
            member.send(signal.SIGKILL)
        if not _wait(lambda: not any(member.alive for member in members), STOP_SECONDS):
            stuck = [member.pid for member in members if member.alive]
            raise SetupError(f"{self._title} survived SIGKILL: look at processes {stuck}")
        while self._children:
            child = self._children.pop()
            if child.stdin:
                child.stdin.close()
            child.kill()
            child.wait(STOP_SECONDS)

    def _process(self, role: str) -> _Process | None:
        entry = (self._recall("processes") or {}).get(role)
        return _Process(*entry) if entry and _Process(*entry).alive else None

    def _side_port(self, name: str) -> int:
        """A port for the server's own use: that of the last run, unless it has been taken."""
        port = self._recall(name)
        if port is None or _bind_problem(port):
            port = _free_port()
            self._remember(name, port)
        return int(port)

    def _recall(self, name: str) -> Any:
        try:
            return json.loads((self.folder / f"{name}.json").read_text())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None

    def _remember(self, name: str, value: object) -> None:
        draft = self.folder / f"{name}.draft"
        draft.touch(mode=0o600)
        draft.write_text(json.dumps(value))
        draft.replace(self.folder / f"{name}.json")


def _wait(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def _bind_problem(port: int) -> str | None:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        return os.strerror(error.errno or 0).lower()
    return None


def _free_port() -> int:
    # Below the ephemeral range, where an outgoing connection could take it during a restart.
    for port in random.SystemRandom().sample(range(10_000, 32_000), 100):
        if not _bind_problem(port):
            return port
    raise SetupError("found no free port on 127.0.0.1: check that loopback is up")


if __name__ == "__main__":
    try:
        asyncio.run(_download(sys.argv[1], Path(sys.argv[2])))
    except (Exception, KeyboardInterrupt) as failure:
        print(failure)
        sys.exit(1)
