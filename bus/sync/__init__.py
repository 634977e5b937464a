"""The caller's side of the bus for code with no `await`: Django, Flask, scripts, notebooks."""

from bus.sync.client import Bus, connect
from bus.sync.handle import Handle

__all__ = ["Bus", "Handle", "connect"]
