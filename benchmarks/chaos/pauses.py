"""How long each kind of work had to wait, from the prober's entries in the journal."""

from collections.abc import Sequence

from benchmarks.chaos.journal import Entry
from benchmarks.chaos.plan import AGENTS, CLUSTER_FAULTS

# A new connection makes a queue, for which RabbitMQ waits for a frozen node again, 7 s at a time.
LONGEST_PAUSE = {"task": 30, "request": 30, "stream": 30, "connect": 45}
WORK = tuple(LONGEST_PAUSE)
PROBES = (*(f"{work}:{agent}" for work in WORK[:2] for agent in AGENTS), *WORK[2:])


def has_resumed(entries: Sequence[Entry]) -> bool:
    """Whether every probe has both begun and ended since the last fault came into force."""
    ended: set[str] = set()
    whole: set[str] = set()
    for event, probe, _, _ in reversed(entries):
        if event == "struck":
            return whole == set(PROBES)
        if event == "probed":
            ended.add(probe)
        elif event == "probing" and probe in ended:
            whole.add(probe)
    return False


def pauses(entries: Sequence[Entry]) -> list[tuple[str, dict[str, float]]]:
    """For each fault, the slowest probe of each kind that ended between it and the next."""
    found: list[tuple[str, dict[str, float]]] = []
    began: dict[str, float] = {}

    def end(probe: str, at: float) -> None:
        seconds, work = at - began.pop(probe), probe.partition(":")[0]
        if found:
            found[-1][1][work] = max(found[-1][1][work], seconds)

    for event, subject, _, at in entries:
        if event == "killed" and subject in CLUSTER_FAULTS:
            found.append((subject, dict.fromkeys(WORK, 0)))
        elif event == "probing":
            began[subject] = at
        elif event == "probed":
            end(subject, at)
    for probe in list(began):  # These never ended.
        end(probe, entries[-1].at)
    return found
