"""Steps: costly work that is recorded, and so not done again after a crash."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from bus.errors import BusError, Conflict, DeadlineExceeded, InvalidMessage
from bus.rules.admission import capped
from bus.runtime import recorded, threads
from bus.runtime.attempt import Attempt
from bus.runtime.retry import Retry, retrying
from bus.transactions import attempts
from bus.wire.codec import check_limits, clip, digest
from bus.wire.failures import revive


async def run_step(
    attempt: Attempt,
    thread_limit: asyncio.Semaphore,
    name: str,
    function: recorded.Function,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    retry: Retry,
    timeout: float | None,
) -> Any:
    if not isinstance(name, str) or not callable(function):
        if asyncio.iscoroutine(function):
            function.close()
        usage = 'task.step("name", function, *arguments)'
        raise InvalidMessage(f"a step takes a name and a function, not its result: {usage}")
    memo, arguments = f"step:{digest(name)}", digest(*args, *sum(sorted(kwargs.items()), ()))
    label = f"step {clip(name, 80)!r}"
    if memo in attempt.claimed:
        raise Conflict(f"{label} is used twice in one task; give each a name of its own")
    attempt.claimed.add(memo)
    if body := attempt.past.memos.get(memo):
        if recorded.arguments_in(body) != arguments:
            raise Conflict(
                f"{label} was recorded with other arguments; compute those inside a step, "
                "so that they are the same on every run, or rename this step"
            )
        return recorded.replay(function, body)

    async def once() -> Any:
        try:
            async with asyncio.timeout(timeout) as limit:
                if threads.is_async(function):
                    return await function(*args, **kwargs)
                async with thread_limit:
                    return await threads.call(function, *args, **kwargs)
        except TimeoutError:
            if not limit.expired():
                raise
            why = f"{label} took longer than its timeout of {timeout:g} s"
            raise DeadlineExceeded(why, code="step_timeout") from None

    try:
        async with attempt.stepping(memo):
            await _check_tokens(attempt)
            body, error = await _outcome(
                attempt, label, function, arguments, lambda: retrying(retry, once, label)
            )
            await attempt.commit(lambda tx, row: attempts.record_step(tx, row, memo, name, body))
    except asyncio.CancelledError:
        attempt.claimed.discard(memo)  # The handler's own timeout may try it again.
        raise
    attempt.occupant.cleared()
    return recorded.replay(function, body, error)


async def _check_tokens(attempt: Attempt) -> None:
    chain = attempt.work.chain
    if capped(chain, "tokens") and (
        refusal := await attempt.commit(lambda tx, row: attempts.step_refusal(tx, row, chain))
    ):
        raise revive([refusal])


async def _outcome(
    attempt: Attempt,
    label: str,
    function: recorded.Function,
    arguments: str,
    run: Callable[[], Awaitable[Any]],
) -> tuple[bytes, Exception | None]:
    try:
        value = await run()
        try:
            body = recorded.record_value(function, value, arguments)
            check_limits(body, attempt.participant.seat.tuning.message_bytes, len(body))
        except BusError as error:
            raise InvalidMessage(f"{label}: {error.message}", code=error.code) from None
    except Exception as error:
        place = attempt.participant.name, str(attempt.work.id)
        return recorded.record_failure(error, arguments, *place), error
    return body, None
