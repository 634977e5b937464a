"""Real servers for tests and trials. The pytest fixtures are in `bus.testing.plugin`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bus.testing.postgres import PrivatePostgres
    from bus.testing.rabbitmq import PrivateBroker

__all__ = ["PrivateBroker", "PrivatePostgres"]

_MODULES = {"PrivateBroker": "rabbitmq", "PrivatePostgres": "postgres"}


# On use, because every pytest run imports this package for the plugin.
def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
