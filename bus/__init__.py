"""Agent Bus: agents in separate processes hand work to each other over RabbitMQ."""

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
)
from bus.rules.routing import AgentInfo
from bus.runtime.agent import Agent
from bus.runtime.connection import Bus
from bus.runtime.handle import Handle
from bus.runtime.lifetime import connect
from bus.runtime.logs import add_log_fields
from bus.runtime.retry import Retry
from bus.runtime.status import Status, Update
from bus.runtime.task import Task
from bus.settings import Tuning
from bus.wire.context import Budget, Origin, Prompt, State
from bus.wire.envelope import AgentEndpoint, AgentMessage, DeliveryMode, MessageType

__all__ = [
    "Agent",
    "AgentEndpoint",
    "AgentInfo",
    "AgentMessage",
    "Budget",
    "Bus",
    "BusError",
    "Conflict",
    "DeadlineExceeded",
    "DeliveryMode",
    "Handle",
    "InvalidMessage",
    "MessageType",
    "NoRoute",
    "Origin",
    "Prompt",
    "Refused",
    "Retry",
    "SetupError",
    "State",
    "Status",
    "Task",
    "TaskCanceled",
    "TaskFailed",
    "Tuning",
    "UnknownTask",
    "Unreachable",
    "Update",
    "add_log_fields",
    "connect",
]
