"""Reading a frame's addresses and ports. The frame may be cut short, or made to mislead."""

import contextlib
import struct
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address

from dpagent.model import protocols
from dpagent.model.resources import Address

ARP, IPV4, IPV6 = 0x0806, 0x0800, 0x86DD
VLAN_TAGS = 0x8100, 0x88A8
_FRAGMENT_HEADER, _AUTHENTICATION_HEADER = 44, 51
# Those that the switch looks behind.
_IPV6_EXTENSIONS = 0, 43, _FRAGMENT_HEADER, _AUTHENTICATION_HEADER, 60
_PROTOCOL_NAMES = {number: name for name, number in reversed(protocols.BY_NAME.items())}


@dataclass(slots=True)
class Headers:
    """What the frame lacks is None."""

    source_mac: str | None = None
    destination_mac: str | None = None
    vlan: int | None = None
    ethertype: int | None = None
    # For ARP, the sender's address and the target's.
    source: Address | None = None
    destination: Address | None = None
    protocol: int | None = None
    source_port: int | None = None
    destination_port: int | None = None
    icmp_type: int | None = None
    icmp_code: int | None = None
    is_later_fragment: bool = False
    # The sender's MAC inside ARP.
    carried_mac: str | None = None

    @property
    def protocol_name(self) -> str:
        if self.protocol is not None:
            return _PROTOCOL_NAMES.get(self.protocol, str(self.protocol))
        return "arp" if self.ethertype == ARP else f"{self.ethertype or 0:#06x}"


def read_headers(frame: bytes) -> Headers:
    headers = Headers()
    with contextlib.suppress(struct.error):
        destination, source, headers.ethertype = struct.unpack_from("!6s6sH", frame)
        headers.source_mac, headers.destination_mac, payload = (
            source.hex(":"),
            destination.hex(":"),
            frame[14:],
        )
        # The switch looks behind one tag, and no further.
        if headers.ethertype in VLAN_TAGS:
            tag, headers.ethertype = struct.unpack_from("!HH", payload)
            headers.vlan, payload = tag & 0xFFF, payload[4:]
        if read := _READERS.get(headers.ethertype):
            read(headers, payload)
    return headers


def _read_arp(headers: Headers, data: bytes) -> None:
    mac, sender, target = struct.unpack_from("!8x6s4s6x4s", data)
    headers.carried_mac = mac.hex(":")
    headers.source, headers.destination = IPv4Address(sender), IPv4Address(target)


def _read_ipv4(headers: Headers, data: bytes) -> None:
    first, fragment, headers.protocol, source, destination = struct.unpack_from("!B5xHxB2x4s4s", data)
    headers.source, headers.destination = IPv4Address(source), IPv4Address(destination)
    headers.is_later_fragment = bool(fragment & 0x1FFF)
    if (length := (first & 0xF) * 4) >= 20:
        _read_transport(headers, data[length:])


def _read_ipv6(headers: Headers, data: bytes) -> None:
    headers.protocol, source, destination = struct.unpack_from("!6xBx16s16s", data)
    headers.source, headers.destination = IPv6Address(source), IPv6Address(destination)
    start = 40
    while (kind := headers.protocol) in _IPV6_EXTENSIONS and not headers.is_later_fragment:
        headers.protocol, length, offset = struct.unpack_from("!BBH", data, start)
        if kind == _FRAGMENT_HEADER:
            headers.is_later_fragment, length = bool(offset & 0xFFF8), 0
        start += (length + 2) * 4 if kind == _AUTHENTICATION_HEADER else (length + 1) * 8
    _read_transport(headers, data[start:])


def _read_transport(headers: Headers, data: bytes) -> None:
    if headers.is_later_fragment:
        return
    if headers.protocol in protocols.WITH_PORTS:
        headers.source_port, headers.destination_port = struct.unpack_from("!HH", data)
    elif headers.protocol == (protocols.ICMP if headers.ethertype == IPV4 else protocols.ICMPV6):
        headers.icmp_type, headers.icmp_code = struct.unpack_from("!BB", data)


_READERS = {ARP: _read_arp, IPV4: _read_ipv4, IPV6: _read_ipv6}
