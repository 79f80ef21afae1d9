"""Telling neighbours where an address now is. For use inside verbs."""

import socket
import struct
from ipaddress import IPv4Address, IPv6Address

_ARP = 0x0806
_BROADCAST = b"\xff" * 6
_NEIGHBOUR_ADVERT, _TARGET_MAC = 136, 2
_ROUTER_AND_OVERRIDE = 0xA0


def send(device: str, address: IPv4Address | IPv6Address) -> None:
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as link:
        link.bind((device, 0))
        mac = link.getsockname()[4]
        if address.version == 4:
            # Some neighbours heed only a request, and some only a reply.
            for operation, target in ((1, bytes(6)), (2, mac)):
                packet = (
                    struct.pack("!HHBBH", 1, 0x0800, 6, 4, operation)
                    + mac
                    + address.packed
                    + target
                    + address.packed
                )
                link.sendto(packet, (device, _ARP, 0, 0, _BROADCAST))
            return
    index = socket.if_nametoindex(device)
    with socket.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6) as sender:
        sender.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
        sender.bind((str(address), 0, 0, index))
        head = struct.pack("!B3xB3x", _NEIGHBOUR_ADVERT, _ROUTER_AND_OVERRIDE)
        sender.sendto(head + address.packed + bytes((_TARGET_MAC, 1)) + mac, ("ff02::1", 0, 0, index))
