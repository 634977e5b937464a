"""Real servers for tests and trials. The pytest fixtures are in `bus.testing.plugin`."""

from bus.testing.postgres import PrivatePostgres
from bus.testing.rabbitmq import PrivateBroker

__all__ = ["PrivateBroker", "PrivatePostgres"]
