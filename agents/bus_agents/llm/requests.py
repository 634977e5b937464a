"""One call to a model: tried again while that can help, and failing with no key in its error."""

import logging
import os
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar
from urllib.parse import urlsplit

import tenacity
from pydantic_ai import exceptions as errors
from pydantic_ai.durable_exec import model_error_retry_after
from pydantic_ai.exceptions import FallbackExceptionGroup, ModelAPIError, ModelHTTPError

from bus import Retry

T = TypeVar("T")
log = logging.getLogger("bus")
_SHORTEST_SECRET = 8
_MOST_DETAIL = 1000
_PASSING = (
    errors.ModelRateLimitError,
    errors.ModelUnavailableError,
    errors.ModelServerError,
    errors.ModelConnectionError,
    errors.ModelRequestTimeout,
)
# Fallback and compaction go by these classes, so a recorded failure keeps its own.
_KINDS = (
    errors.ModelContextWindowExceededError,
    errors.ModelAuthenticationError,
    errors.ModelNotFoundError,
    errors.ModelRequestRejectedError,
    errors.ModelQuotaExceededError,
    errors.ModelOverloadedError,
    errors.ModelTimeoutError,
    *_PASSING[:-1],
)


async def request_patiently(
    request: Callable[[], Awaitable[T]],
    retry: Retry,
    *,
    deadline: float,
    secrets: Callable[[], list[str]],
    report: Callable[[str], object],
) -> T:
    backoff = tenacity.wait_exponential(retry.delay, retry.max_delay)
    jitter = tenacity.wait_random(0, retry.delay / 4)
    ending = ""

    def pause(state: tenacity.RetryCallState) -> float:
        asked = model_error_retry_after(_error_of(state), maximum=float("inf"))
        return max(asked or 0, backoff(state)) + jitter(state)

    def give_up(state: tenacity.RetryCallState) -> bool:
        nonlocal ending
        if state.attempt_number >= retry.attempts:
            ending = f"; gave up after {state.attempt_number} attempts (model_retry)"
        elif time.time() + state.upcoming_sleep >= deadline:
            ending = f"; waiting {state.upcoming_sleep:.0f} s to try again would pass the deadline"
        return bool(ending)

    def announce(state: tenacity.RetryCallState) -> None:
        news = f"{_summary(_error_of(state))}; trying again in {state.upcoming_sleep:.1f} s"
        log.warning("%s", news)
        report(news)

    async def attempt() -> T:
        return await request()

    try:
        return await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_may_pass),
            wait=pause,
            stop=give_up,
            before_sleep=announce,
            reraise=True,
        )(attempt)
    except (ModelAPIError, FallbackExceptionGroup) as error:
        model = getattr(error, "model_name", "fallback")
        failure = _kind_of(error)(model, _words(error, secrets()) + ending)
    raise failure  # Out here, so that the provider's own error is not chained to it.


def describe_failure(error: ModelAPIError) -> dict[str, str]:
    message = error.message.encode(errors="replace").decode()
    return {"kind": _kind_of(error).__name__, "model": error.model_name, "message": message}


def failure_from(described: dict[str, str]) -> ModelAPIError:
    kind = next((kind for kind in _KINDS if kind.__name__ == described["kind"]), ModelAPIError)
    return kind(described["model"], described["message"])


def secrets_of(model: object) -> list[str]:
    """What a server may have been sent, and so may echo."""
    found = [value for name, value in os.environ.items() if name.endswith(("_KEY", "_TOKEN"))]
    found.append(getattr(getattr(model, "client", None), "api_key", None) or "")
    found.append(urlsplit(getattr(model, "base_url", None) or "").password or "")
    for inner in [*getattr(model, "models", ()), *filter(None, [getattr(model, "wrapped", None)])]:
        found += secrets_of(inner)
    return [text for text in found if isinstance(text, str) and len(text) >= _SHORTEST_SECRET]


def _kind_of(error: BaseException) -> type[ModelAPIError]:
    return next((kind for kind in _KINDS if isinstance(error, kind)), ModelAPIError)


def _error_of(state: tenacity.RetryCallState) -> BaseException:
    error = state.outcome.exception() if state.outcome else None
    assert error is not None, "only a failure is tried again"
    return error


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, FallbackExceptionGroup):
        return any(map(_may_pass, error.exceptions))
    if isinstance(error, errors.ModelQuotaExceededError):
        return False
    if isinstance(error, ModelHTTPError) and not error.in_stream:
        return error.status_code in (408, 429) or error.status_code >= 500
    return isinstance(error, _PASSING)


def _summary(error: BaseException) -> str:
    if isinstance(error, ModelHTTPError):
        return f"model {error.model_name} answered HTTP {error.status_code}"
    if isinstance(error, errors.ModelConnectionError):
        how = "broke off its reply" if error.phase == "read" else "could not be reached"
        return f"model {error.model_name} {how}"
    return f"model {error.model_name} failed" if isinstance(error, ModelAPIError) else "it failed"


def _words(error: BaseException, secrets: list[str]) -> str:
    if isinstance(error, FallbackExceptionGroup):
        return "; ".join(_words(inner, secrets) for inner in error.exceptions)
    if isinstance(error, ModelHTTPError) and error.status_code in (401, 403):
        # Providers quote the key here, in part, which no search for the whole would find.
        return f"{_summary(error)}: its API key is missing or was refused (see api_key_env)"
    body = error.body if isinstance(error, ModelHTTPError) else error
    detail = str(body.get("message", body) if isinstance(body, dict) else body)
    for secret in sorted(secrets, key=len, reverse=True):
        detail = detail.replace(secret, "***")
    return f"{_summary(error)}: {detail[:_MOST_DETAIL]}"
