"""What the events stream carries: JSON Lines, one event a line."""

from typing import Literal, NotRequired, TypedDict

VERSION: Literal[1] = 1
MAX_TEXT = 200


class Event(TypedDict):
    """`event` is one of the seven states, or `progress`, `step` or `resumed`."""

    v: Literal[1]
    at: float
    event: str
    task: str
    agent: str
    caller: str
    parent: NotRequired[str]
    root: NotRequired[str]
    trace: NotRequired[str]
    reply_to: NotRequired[str]
    deadline: NotRequired[float]
    text: NotRequired[str]
    code: NotRequired[str]
    attempt: NotRequired[int]
    tokens: NotRequired[int]
