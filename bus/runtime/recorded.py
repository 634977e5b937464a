"""A step's outcome as bytes. The first run passes through here too, so a replay gives the same."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, get_type_hints

import orjson
from pydantic import BaseModel, TypeAdapter

from bus.errors import BusError, InvalidMessage
from bus.wire import codec
from bus.wire.failures import describe, is_ours, revive
from bus.wire.task import Failure

Function = Callable[..., Any]


def record_value(function: Function, value: object, arguments: str) -> bytes:
    """Raises InvalidMessage for a value that would not come back equal."""
    with contextlib.suppress(InvalidMessage):
        body = codec.dump({"arguments": arguments, "value": value})
        if _same(orjson.loads(body)["value"], value):
            return body
    if adapter := _adapter(function):
        with contextlib.suppress(ValueError):
            text = adapter.dump_json(value, warnings="error", by_alias=True, round_trip=True)
            if _same(adapter.validate_json(text), value):
                return codec.dump({"arguments": arguments, "typed": text.decode()})
    raise InvalidMessage(
        f"a {type(value).__name__} like this would not come back the same after a restart; "
        "return JSON, or annotate the function's return type with one that pydantic can read",
        code="not_json",
    )


def record_failure(error: Exception, arguments: str, agent: str, task_id: str) -> bytes:
    failures = describe(error, agent, task_id)
    record: dict[str, object] = {"arguments": arguments, "errors": failures}
    if isinstance(error, BusError):
        if not is_ours(type(error)):
            record["class"] = _nearest_revivable(type(error), failures)
    else:
        with contextlib.suppress(InvalidMessage):
            cls = type(error)
            recipe = codec.plain([cls.__module__, cls.__qualname__, _arguments_of(error)])
            twin = _rebuild(*recipe)
            if type(twin) is cls and (str(twin), vars(twin)) == (str(error), vars(error)):
                record["raise"] = recipe
    return codec.dump(record)


def arguments_in(body: bytes) -> str:
    return str(orjson.loads(body)["arguments"])


def replay(function: Function, body: bytes, original: Exception | None = None) -> Any:
    """Return the value, or raise the error: of its own class where that can be rebuilt."""
    record = orjson.loads(body)
    if "value" in record:
        return record["value"]
    if "typed" in record:
        adapter = _adapter(function)
        return adapter.validate_json(record["typed"]) if adapter else orjson.loads(record["typed"])
    if "raise" in record and (error := original or _rebuild(*record["raise"])):
        raise error
    top = _loaded_class(*record["class"]) if "class" in record else None
    failures = [Failure.model_validate(failure) for failure in record["errors"]]
    failure = revive(failures, top if top and issubclass(top, BusError) else None)
    if original and is_ours(type(original)):
        raise original
    if original:  # Its traceback helps whoever reads the log.
        failure.__context__, failure.__suppress_context__ = original, False
    raise failure


def _same(copy: object, value: object) -> bool:
    if type(copy) is not type(value):
        return False
    if isinstance(copy, list | tuple) and isinstance(value, list | tuple):
        return len(copy) == len(value) and all(map(_same, copy, value))
    if isinstance(copy, dict) and isinstance(value, dict):
        return copy.keys() == value.keys() and all(_same(copy[key], value[key]) for key in copy)
    if isinstance(copy, BaseModel):  # Private attributes are no part of a model's value.
        return vars(copy) == vars(value)
    return bool(copy == value)


def _adapter(function: Function) -> TypeAdapter[Any] | None:
    while isinstance(function, functools.partial):
        function = function.func
    if not (inspect.isroutine(function) or inspect.isclass(function)):
        function = type(function).__call__
    try:
        hint: Any = (
            function if inspect.isclass(function) else get_type_hints(function).get("return")
        )
        return adapter_for(hint) if hint else None
    except Exception:  # A name that is not in scope, or a type that pydantic cannot read.
        return None


@functools.lru_cache(maxsize=512)
def adapter_for(hint: Any) -> TypeAdapter[Any]:
    return TypeAdapter(hint)


def _arguments_of(error: Exception) -> object:
    """What its class must be called with; an OSError keeps its file name outside `args`."""
    with contextlib.suppress(Exception):
        return error.__reduce__()[1]
    return error.args


def _nearest_revivable(cls: type[BusError], failures: tuple[Failure, ...]) -> tuple[str, str]:
    """An application's own class, or the closest base that takes a BusError's arguments."""
    for base in cls.__mro__:
        name = base.__module__, base.__qualname__
        if issubclass(base, BusError) and _loaded_class(*name) is base:
            with contextlib.suppress(Exception):
                if revive(failures, base).message == failures[0].message:
                    return name
    return BusError.__module__, BusError.__qualname__


def _rebuild(module: str, name: str, arguments: list[Any]) -> Exception | None:
    with contextlib.suppress(Exception):
        if cls := _loaded_class(module, name):
            return cls(*arguments)
    return None


def _loaded_class(module: str, name: str) -> type[Exception] | None:
    """Only an exception class, and only from a module that is loaded already."""
    with contextlib.suppress(Exception):
        cls: Any = functools.reduce(getattr, name.split("."), sys.modules[module])
        if isinstance(cls, type) and issubclass(cls, Exception):
            return cls
    return None
