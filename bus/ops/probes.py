"""What `bus run --http` serves: whether this process is alive and ready, and its own metrics."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from bus.runtime.agent import Agent
from bus.runtime.session import Session
from bus.transactions.figures import DURATION_BOUNDS, Figures
from bus.wire.context import State

_READY = "ready"
_STANDBY = "standing by: its tasks live in another ledger"
_FINAL_STATES = State.COMPLETED, State.FAILED, State.CANCELED, State.REJECTED
_OUTCOMES = "completed", "failed"
_BOUNDS = [*map(floatToGoString, DURATION_BOUNDS), "+Inf"]


class Probes(Collector):
    """Anyone who reaches the port may read it all, so no answer names a path, a URL or a task."""

    def __init__(self, agents: Sequence[Agent], team: str) -> None:
        self.session: Session | None = None  # Until every agent has started.
        self.draining = False
        self._agents = agents
        self._team = team
        self._registry = CollectorRegistry()
        self._registry.register(self)
        routes = {"/healthz": self._health, "/readyz": self._readiness, "/metrics": self._metrics}
        self.app = Starlette(routes=[Route(path, answer) for path, answer in routes.items()])

    def collect(self) -> Iterator[Metric]:
        labels = ["team", "agent"]

        def counter(name: str, meaning: str, *more: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"bus_agent_{name}", meaning, labels=[*labels, *more])

        def gauge(name: str, meaning: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"bus_agent_{name}", meaning, labels=labels)

        tasks = counter("tasks", "Tasks that ended in this process.", "state")
        steps = counter("steps", "Steps that ran to their end; replays do not count.", "outcome")
        messages = counter("messages", "Plain messages and publishes handled.", "outcome")
        tokens = counter("tokens", "Tokens that its own tasks reported.")
        dead = counter("dead_letters", "Messages and tasks that it dead-lettered.")
        running = gauge("tasks_running", "Tasks that hold a place.")
        waiting = gauge(
            "tasks_waiting", "Tasks that wait for a child, a person, a time or a place."
        )
        places = gauge("concurrency", "Places for tasks.")
        ready = gauge("ready", "1 if it serves, as /readyz judges.")
        standby = gauge("standby", "1 if it stands by while another ledger has its tasks.")
        connected = gauge("broker_connected", "1 if the process is connected to the broker.")
        durations = HistogramMetricFamily(
            "bus_agent_task_duration_seconds", "From a task's acceptance to its end.", labels=labels
        )
        for agent in self._agents:
            own, figures = [self._team, agent.name], self._figures(agent)
            condition, verdict = figures.condition(), self._verdict(agent)
            for state in _FINAL_STATES:
                tasks.add_metric([*own, state.value], figures.tasks[state])
            for outcome in _OUTCOMES:
                steps.add_metric([*own, outcome], figures.steps[outcome])
                messages.add_metric([*own, outcome], figures.messages[outcome])
            tokens.add_metric(own, figures.tokens)
            dead.add_metric(own, figures.dead_letters)
            running.add_metric(own, condition.running)
            waiting.add_metric(own, condition.waiting)
            places.add_metric(own, agent.concurrency)
            ready.add_metric(own, verdict == _READY)
            standby.add_metric(own, verdict == _STANDBY)
            connected.add_metric(own, self._connected)
            counts = accumulate(figures.durations[index] for index in range(len(_BOUNDS)))
            durations.add_metric(own, list(zip(_BOUNDS, counts, strict=True)), figures.seconds)
        yield from (tasks, durations, steps, messages, tokens, dead)
        yield from (running, waiting, places, ready, standby, connected)

    @property
    def _connected(self) -> bool:
        return self.session is not None and self.session.transport.connected_since is not None

    def _figures(self, agent: Agent) -> Figures:
        return self.session.figures[agent.name] if self.session else Figures()

    def _verdict(self, agent: Agent) -> str:
        condition = self._figures(agent).condition()
        if self.draining:
            return "draining"
        if self.session is None:
            return "starting"
        if not self._connected:
            return "not connected to the broker"
        if condition.ledger_problem:
            return "its ledger cannot be written; the log says why"
        if condition.standby:
            return _STANDBY
        return _READY if agent.ready else "not consuming its queues; the log says why"

    async def _health(self, _: Request) -> Response:
        """Answered on the agents' own loop. A restart would cure no other fault."""
        return PlainTextResponse("ok\n")

    async def _readiness(self, request: Request) -> Response:
        choice = request.query_params.get("standby")
        if choice not in (None, "ok"):
            return PlainTextResponse("standby takes one value: /readyz?standby=ok\n", 400)
        verdicts = {agent.name: self._verdict(agent) for agent in self._agents}
        good = {_READY, _STANDBY} if choice else {_READY}
        lines = "".join(f"{name}: {verdict}\n" for name, verdict in verdicts.items())
        return PlainTextResponse(lines, 200 if good.issuperset(verdicts.values()) else 503)

    async def _metrics(self, request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._registry), headers={"content-type": content_type})
