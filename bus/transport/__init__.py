"""Moving bytes: one narrow interface, over RabbitMQ or in memory."""

from bus.settings import Settings
from bus.transport.base import Transport
from bus.wire.topology import Topology


def transport_for(settings: Settings, topology: Topology) -> Transport:
    if settings.in_memory:
        from bus.transport.memory import MemoryTransport

        return MemoryTransport(settings.urls[0], topology)
    from bus.transport.rabbitmq import RabbitTransport

    return RabbitTransport(settings.urls, topology, settings.tuning)
