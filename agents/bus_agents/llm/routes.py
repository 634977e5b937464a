"""What a caller's route may choose. It picks among models that the agent's owner has listed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, cast

from pydantic_ai.models import Model
from pydantic_ai.settings import ModelSettings

from bus import ModelRoute, Refused, SetupError
from bus_agents.llm.models import Endpoint

EFFORTS = ("none", "low", "medium", "high", "max")


@dataclass(frozen=True)
class Choice:
    provider: str
    name: str
    model: Model | None  # None for the agent's own.

    def __str__(self) -> str:
        return f"{self.provider}:{self.name}"

    def fits(self, route: ModelRoute) -> bool:
        named = route.model in (None, self.name, str(self))
        return named and (route.provider or self.provider).lower() == self.provider.lower()


class Routes:
    def __init__(
        self, own: Model | str | None, endpoint: Endpoint, allow: Mapping[str, Collection[str]]
    ) -> None:
        _check(allow)
        self._efforts = [effort for effort in EFFORTS if effort in allow.get("thinking_effort", ())]
        self._compatible = endpoint.base_url is not None
        self._choices = [Choice(*_identity(own), None)]
        for name in allow.get("model", ()):
            try:
                model = endpoint.model(name)
            except SetupError as error:
                raise SetupError(f"allow: {error.message}", code=error.code) from None
            self._choices.append(Choice(*_identity(model), model))

    def choose(self, route: ModelRoute | None) -> tuple[Model | None, ModelSettings]:
        """The model, unless it is the agent's own, and the settings that go with the route."""
        route = route or ModelRoute()
        choice = next((choice for choice in self._choices if choice.fits(route)), None)
        if choice is None or route.thinking_effort not in (None, *self._efforts):
            asked = ", ".join(f"{key}={value!r}" for key, value in route if value)
            raise Refused(
                f"this agent does not allow the route {asked}. "
                f"Its models: {', '.join(map(str, self._choices))}. "
                f"Its thinking_effort: {', '.join(self._efforts) or 'leave it unset'}",
                code="route",
            )
        return choice.model, cast(ModelSettings, self._thinking(route.thinking_effort))

    def _thinking(self, effort: str | None) -> dict[str, Any]:
        if effort is None:
            return {}
        if self._compatible:  # pydantic-ai drops `thinking` for a model that it does not know.
            return {"openai_reasoning_effort": effort}
        return {"thinking": effort != "none" and effort}


def _identity(model: Model | str | None) -> tuple[str, str]:
    if isinstance(model, Model):
        return model.system, model.model_name
    provider, _, name = (model or "its own").partition(":")
    return provider, name or provider


def _check(allow: Mapping[str, Collection[str]]) -> None:
    if not isinstance(allow, Mapping) or set(allow) - {"model", "thinking_effort"}:
        raise SetupError('allow takes the keys "model" and "thinking_effort", each with a list')
    for key, values in allow.items():
        listed = isinstance(values, Collection) and not isinstance(values, str)
        if not listed or not all(isinstance(value, str) for value in values):
            raise SetupError(f"allow.{key} takes a list of names")
    if unknown := set(allow.get("thinking_effort", ())) - set(EFFORTS):
        raise SetupError(f"allow.thinking_effort has no {min(unknown)!r}; use {', '.join(EFFORTS)}")
