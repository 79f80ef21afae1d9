"""Whether the network under the tunnels can carry them."""

import contextlib
import fcntl
import socket
import struct
from collections.abc import Callable, Iterable, Iterator
from ipaddress import ip_address

from dpagent.agent.loop import Component, Step
from dpagent.model.resources import Address, encapsulation_bytes
from dpagent.model.view import HostView

_SIOCGIFMTU = 0x8921
_MTU_REQUEST = struct.Struct("16si20x")

# Its name and its MTU.
Device = tuple[str, int]


def device_with(address: Address) -> Device | None:
    # It is first needed once the ports are wired, and would only delay that.
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        texts = (entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6))
        has_it = any(ip_address(text.partition("%")[0]) == address for text in texts)
        if has_it and (device := _device_named(name)):
            return device
    return None


def _device_named(name: str) -> Device | None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        reply = fcntl.ioctl(control, _SIOCGIFMTU, _MTU_REQUEST.pack(name.encode(), 0))
        return name, _MTU_REQUEST.unpack(reply)[1]
    return None


def underlay_warnings(
    view: HostView, *, reports_absence: bool = True, find: Callable[[Address], Device | None] = device_with
) -> Iterator[str]:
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
    device = find(local_ip)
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
        self._device: Device | None = None

    def warnings(self) -> Iterable[str]:
        return self._warnings

    def check(self) -> None:
        self._device = None
        self._check_model()

    def _check_model(self) -> None:
        self._warnings, self.is_stale = list(underlay_warnings(self._view, find=self._find_again)), False

    def _find_again(self, address: Address) -> Device | None:
        """A search goes through every guest's device too."""
        self._device = (self._device and _device_named(self._device[0])) or device_with(address)
        return self._device

    async def follow(self, step: Step) -> None:
        if self.is_stale and step.is_committed and not step.is_wiring:
            self._check_model()
