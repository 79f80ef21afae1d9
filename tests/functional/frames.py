"""Hand-made frames on a guest's interface."""

import contextlib
import logging
import socket
import struct

logging.getLogger("scapy").setLevel(logging.ERROR)

from scapy.layers.inet import IP, UDP  # noqa: E402
from scapy.layers.inet6 import IPv6  # noqa: E402
from scapy.layers.l2 import Dot1Q, Ether  # noqa: E402

BROADCAST = "ff:ff:ff:ff:ff:ff"

_ALL_PROTOCOLS = 3
_SOL_PACKET, _PACKET_AUXDATA = 263, 8
_VLAN_VALID = 0x10
_SO_RCVBUFFORCE = 33


def ip(source, destination, **fields):
    return (IPv6 if ":" in source else IP)(src=source, dst=destination, **fields)


def udp(sender, receiver, dport=9, *, sport=4000, src=None, dst=None, src_mac=None, dst_mac=None):
    link = Ether(src=src_mac or sender.mac, dst=dst_mac or receiver.mac)
    return link / ip(src or sender.address, dst or receiver.address) / UDP(sport=sport, dport=dport)


def tagged(frame, *tags):
    head = Ether(src=frame.src, dst=frame.dst)
    for tag in tags:
        head /= Dot1Q(vlan=tag)
    return head / frame.payload


def broadcast(sender, **fields):
    return udp(sender, None, dst="255.255.255.255", dst_mac=BROADCAST, **fields)


class Tap:
    """A packet socket. It sees what arrives after it is opened."""

    def __init__(self, node, device="eth0"):
        self._socket = node.open_socket(socket.AF_PACKET, socket.SOCK_RAW)
        self._socket.setsockopt(_SOL_PACKET, _PACKET_AUXDATA, 1)
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 23)
        with node.entered():
            self._socket.bind((device, _ALL_PROTOCOLS))
        self._socket.setblocking(False)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._socket.close()

    def send(self, frame):
        self._socket.send(bytes(frame))

    def raw_frames(self):
        frames = []
        with contextlib.suppress(BlockingIOError):
            while True:
                data, ancillary, _, address = self._socket.recvmsg(65535, 64)
                if address[2] == socket.PACKET_OUTGOING:
                    continue
                # The kernel has moved the outer VLAN tag out of the frame.
                status, tci = struct.unpack_from("I12xH", ancillary[0][2])
                tag = struct.pack("!HH", 0x8100, tci) if status & _VLAN_VALID else b""
                frames.append(data[:12] + tag + data[12:])
        return frames

    def frames(self):
        return [Ether(data) for data in self.raw_frames()]
