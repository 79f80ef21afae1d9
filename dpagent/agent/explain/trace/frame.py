"""A traced packet on one segment, and the text in which one host hands it to the next."""

from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import quote as escape
from urllib.parse import unquote

from dpagent.common.errors import BadInput
from dpagent.common.text import quote
from dpagent.model import values
from dpagent.model.packet import Packet
from dpagent.model.resources import Address

# For a machine that the model does not know, as a sender and as a receiver.
OUTSIDERS_MAC, STRANGERS_MAC = "02:ff:ff:ff:ff:fd", "02:ff:ff:ff:ff:fe"
BROADCAST_MAC = "ff:ff:ff:ff:ff:ff"
MOST_ROUTERS = 16


class Frame(NamedTuple):
    packet: Packet
    segment_id: str
    next_hop: Address
    source_mac: str
    # None while only the next hop's address is known.
    destination_mac: str | None = None
    # The local port that sends it. None if it comes in by the segment's uplink.
    sender: str | None = None
    # The far end of the tunnel that it comes by.
    peer: Address | None = None
    routers_passed: int = 0
    # The hosts that have not taken it. A tunnel's frame has none unless it is flooded.
    tried: tuple[str, ...] = ()


class Arrival(NamedTuple):
    """What `--arriving` says. With no segment, the packet has yet to find the host that sends it."""

    segment: str | None = None
    hop: Address | None = None
    src: str | None = None
    dst: str | None = None
    peer: Address | None = None
    routers: int | None = None
    tried: tuple[str, ...] = ()

    @classmethod
    def of(cls, frame: Frame) -> "Arrival":
        return cls(
            frame.segment_id,
            None if frame.next_hop == frame.packet.destination else frame.next_hop,
            None if frame.source_mac == OUTSIDERS_MAC else frame.source_mac,
            frame.destination_mac,
            frame.peer,
            frame.routers_passed or None,
            frame.tried,
        )

    def frame(self, packet: Packet) -> Frame:
        assert self.segment
        hop, sender = self.hop or packet.destination, self.src or OUTSIDERS_MAC
        return Frame(
            packet, self.segment, hop, sender, self.dst, None, self.peer, self.routers or 0, self.tried
        )

    def __str__(self) -> str:
        hosts = "+".join(escape(host, safe="") for host in self.tried) or None
        fields = self._asdict() | {"tried": hosts}
        return ",".join(f"{name}={value}" for name, value in fields.items() if value is not None)

    @classmethod
    def parse(cls, text: str) -> "Arrival":
        fields = {}
        for name, _, value in (each.partition("=") for each in text.split(",")):
            if name not in _READERS or name in fields:
                raise BadInput(f"--arriving can't have {quote(name)} there; copy it as trace printed it")
            try:
                fields[name] = _READERS[name](value)
            except ValueError as error:
                raise BadInput(f"--arriving: {name} {quote(value)} {error}") from None
        return cls(**fields)


_READERS: dict[str, Callable[[str], Any]] = {
    "segment": values.identifier,
    "hop": values.address,
    "src": values.mac,
    "dst": values.mac,
    "peer": values.unicast_address,
    "routers": values.number(0, MOST_ROUTERS),
    "tried": lambda text: tuple(map(unquote, text.split("+"))),
}
