"""Whether the network under the tunnels can carry them."""

import contextlib
import fcntl
import socket
import struct
from collections.abc import Iterable, Iterator
from ipaddress import ip_address

from dpagent.agent.loop import Component, Step
from dpagent.model.resources import Address, encapsulation_bytes
from dpagent.model.view import HostView

_SIOCGIFMTU = 0x8921
_MTU_REQUEST = struct.Struct("16si20x")


def device_with(address: Address) -> tuple[str, int] | None:
    # It is first needed once the ports are wired, and would only delay that.
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        texts = (entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6))
        if any(ip_address(text.partition("%")[0]) == address for text in texts):
            with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
                return name, _MTU_REQUEST.unpack(
                    fcntl.ioctl(control, _SIOCGIFMTU, _MTU_REQUEST.pack(name.encode(), 0))
                )[1]
    return None


def underlay_warnings(view: HostView, *, reports_absence: bool = True) -> Iterator[str]:
    """`reports_absence` is whether to say so if `local_ip` is on no device."""
    locality = view.locality
    local_ip = locality.local_ip
    overlays = [
        (network, segment)
        for network in view.store.networks.values()
        for segment in network.segments
        if segment.network_type in locality.tunnels
    ]
    if not overlays or local_ip is None:
        return
    for host in view.store.hosts.values():
        if host.tunnel_ip and host.id == locality.host and host.tunnel_ip != local_ip:
            yield f"local_ip {local_ip} is not this host's tunnel_ip {host.tunnel_ip}; peers will refuse it"
        elif host.tunnel_ip and host.id != locality.host and not locality.is_peer(host.tunnel_ip):
            yield f"host {host.id} has the tunnel_ip {host.tunnel_ip}, which local_ip {local_ip} can't reach"
    device = device_with(local_ip)
    if device is None:
        if reports_absence:
            yield f"local_ip {local_ip} is on no device of this host"
        return
    name, mtu = device
    for network, segment in overlays:
        needed = network.mtu + encapsulation_bytes(segment.network_type, local_ip.version)
        if needed > mtu:
            yield (
                f"network {network.id} has the mtu {network.mtu}, so segment {segment.id} needs an underlay "
                f"MTU of {needed}, but {name} has {mtu}; lower the one or raise the other"
            )


class Underlay(Component):
    def __init__(self, view: HostView) -> None:
        self.is_stale = True
        self._view = view
        self._warnings: list[str] = []

    def warnings(self) -> Iterable[str]:
        return self._warnings

    def check(self) -> None:
        self._warnings, self.is_stale = list(underlay_warnings(self._view)), False

    async def follow(self, step: Step) -> None:
        if self.is_stale and step.is_committed and not step.is_wiring:
            self.check()
