"""Bytes with their address and AMQP properties, ready for a transport."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from bus.wire.codec import clip
from bus.wire.envelope import AgentMessage, DeliveryMode, expires_at
from bus.wire.topology import MODE_HEADER, Address, Topology, to_queue

Headers = Mapping[str, object]


@dataclass(frozen=True, slots=True)
class Parcel:
    address: Address
    body: bytes
    message_id: str | None = None
    correlation_id: str | None = None
    reply_to: str | None = None
    type: str | None = None
    expires_at: float | None = None
    persistent: bool = True
    headers: Headers = field(default_factory=dict)


def parcel_for(
    message: AgentMessage, body: bytes, address: Address, reply_to: str | None = None
) -> Parcel:
    """The AMQP properties mirror the envelope."""
    mode = message.delivery_mode
    return Parcel(
        address,
        body,
        message_id=str(message.id),
        correlation_id=str(message.correlation_id) if message.correlation_id else None,
        reply_to=reply_to,
        type=message.msg_type.value,
        expires_at=expires_at(message),
        persistent=mode is not DeliveryMode.FIRE_AND_FORGET,
        headers={MODE_HEADER: mode.value} if mode is DeliveryMode.BROADCAST else {},
    )


def dead_letter(
    topology: Topology, parcel: Parcel, reason: str, detail: str, agent: str, at: float
) -> Parcel:
    """The original bytes, with the reason and the original address in headers."""
    headers = {
        "bus-v": 1,
        "bus-reason": reason,
        "bus-detail": clip(detail, 2000),
        "bus-agent": agent,
        "bus-exchange": parcel.address.exchange,
        "bus-key": parcel.address.key,
        "bus-at": int(at),
    }
    return replace(
        parcel, address=to_queue(topology.dead), expires_at=None, persistent=True, headers=headers
    )
