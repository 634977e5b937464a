"""Agent Bus: agents in separate processes hand work to each other over RabbitMQ."""

from importlib import import_module
from typing import TYPE_CHECKING

from bus.errors import (
    BusError,
    Conflict,
    DeadlineExceeded,
    InvalidMessage,
    NoRoute,
    Refused,
    SetupError,
    TaskCanceled,
    TaskFailed,
    UnknownTask,
    Unreachable,
    Vetoed,
)

if TYPE_CHECKING:
    from bus.rules.routing import AgentInfo
    from bus.runtime.agent import Agent
    from bus.runtime.connect import connect
    from bus.runtime.connection import Bus
    from bus.runtime.conversation import EarlierTask
    from bus.runtime.handle import Handle
    from bus.runtime.logs import add_log_fields
    from bus.runtime.owner import Admission, Outcome, Owner
    from bus.runtime.retry import Retry
    from bus.runtime.rulings import OwnedTask
    from bus.runtime.status import Status, Update
    from bus.runtime.task import Task
    from bus.runtime.writes import Transaction
    from bus.settings import Tuning
    from bus.wire.envelope import AgentEndpoint, AgentMessage, DeliveryMode, MessageType
    from bus.wire.payloads import Expectations
    from bus.wire.task import Assignment, Budget, Button, ModelRoute, Origin, Prompt, State

__all__ = [
    "Admission",
    "Agent",
    "AgentEndpoint",
    "AgentInfo",
    "AgentMessage",
    "Assignment",
    "Budget",
    "Bus",
    "BusError",
    "Button",
    "Conflict",
    "DeadlineExceeded",
    "DeliveryMode",
    "EarlierTask",
    "Expectations",
    "Handle",
    "InvalidMessage",
    "MessageType",
    "ModelRoute",
    "NoRoute",
    "Origin",
    "Outcome",
    "OwnedTask",
    "Owner",
    "Prompt",
    "Refused",
    "Retry",
    "SetupError",
    "State",
    "Status",
    "Task",
    "TaskCanceled",
    "TaskFailed",
    "Transaction",
    "Tuning",
    "UnknownTask",
    "Unreachable",
    "Update",
    "Vetoed",
    "add_log_fields",
    "connect",
]

_ON_USE = {
    "bus.rules.routing": ("AgentInfo",),
    "bus.runtime.agent": ("Agent",),
    "bus.runtime.connection": ("Bus",),
    "bus.runtime.conversation": ("EarlierTask",),
    "bus.runtime.handle": ("Handle",),
    "bus.runtime.connect": ("connect",),
    "bus.runtime.logs": ("add_log_fields",),
    "bus.runtime.owner": ("Admission", "Outcome", "Owner"),
    "bus.runtime.retry": ("Retry",),
    "bus.runtime.rulings": ("OwnedTask",),
    "bus.runtime.status": ("Status", "Update"),
    "bus.runtime.task": ("Task",),
    "bus.runtime.writes": ("Transaction",),
    "bus.settings": ("Tuning",),
    "bus.wire.task": ("Assignment", "Budget", "Button", "Origin", "Prompt", "ModelRoute", "State"),
    "bus.wire.envelope": ("AgentEndpoint", "AgentMessage", "DeliveryMode", "MessageType"),
    "bus.wire.payloads": ("Expectations",),
}

if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name):
        for module, names in _ON_USE.items():
            if name in names:
                value = globals()[name] = getattr(import_module(module), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
