"""Telling neighbours where an address now is. For use inside verbs."""

import socket
import struct
import time
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Address, IPv6Address

_ARP = 0x0806
_BROADCAST = b"\xff" * 6
_NEIGHBOUR_ADVERT, _TARGET_MAC = 136, 2
_ROUTER_AND_OVERRIDE = 0xA0
# A thousand at once would overflow the switch's queue.
_SECONDS_BETWEEN_ADDRESSES = 0.002


def send(device: str, addresses: Iterable[IPv4Address | IPv6Address]) -> None:
    # One socket for all, since the kernel takes over 10 ms to close one of these.
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as link:
        link.bind((device, 0))
        mac = link.getsockname()[4]
        for address in addresses:
            if address.version == 4:
                for packet in _gratuitous_arps(mac, address):
                    link.sendto(packet, (device, _ARP, 0, 0, _BROADCAST))
            else:
                _advertise(device, mac, address)
            time.sleep(_SECONDS_BETWEEN_ADDRESSES)


def _gratuitous_arps(mac: bytes, address: IPv4Address) -> Iterator[bytes]:
    """Some neighbours heed only a request, and some only a reply."""
    for operation, target in ((1, bytes(6)), (2, mac)):
        head = struct.pack("!HHBBH", 1, 0x0800, 6, 4, operation)
        yield head + mac + address.packed + target + address.packed


def _advertise(device: str, mac: bytes, address: IPv6Address) -> None:
    index = socket.if_nametoindex(device)
    with socket.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6) as sender:
        sender.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
        sender.bind((str(address), 0, 0, index))
        head = struct.pack("!B3xB3x", _NEIGHBOUR_ADVERT, _ROUTER_AND_OVERRIDE)
        sender.sendto(head + address.packed + bytes((_TARGET_MAC, 1)) + mac, ("ff02::1", 0, 0, index))
