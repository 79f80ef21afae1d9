"""The devices of guests, for `dpagent plug`.

These are not verbs. The command runs them as root itself, so the helper never enters a guest's namespace.
"""

import contextlib
import itertools
import os
import re
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from ipaddress import ip_address, ip_interface, ip_network
from pathlib import Path
from typing import Any, NamedTuple

from dpagent.common import linux, names
from dpagent.common.errors import Failure
from dpagent.common.files import opened
from dpagent.common.text import quote, suggestion
from dpagent.privileged import addressing, links, netns

_IFF_LOOPBACK = 0x8
_SECONDS_TO_RISE = 5
_MAIN_TABLE = 254
# The origin of our routes. `ip route add` gives another, so a guest's own routes stay.
_STATIC = 4
_SCOPE_LINK, _ANY_SCOPE = 253, 255
_ON_LINK = 4
_FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
_USUAL_METRIC = {4: 0, 6: 1024}


class Settings(NamedTuple):
    mac_address: str
    mtu: int
    addresses: Sequence[str]
    # Next hops by destination.
    routes: Mapping[str, str]


@contextlib.contextmanager
def namespace(text: str) -> Iterator[Path]:
    """By name, or else by a process id. The path stays true even if that process ends."""
    known = os.listdir(netns.FOLDER) if netns.FOLDER.is_dir() else []
    if text in known:
        if not netns.is_live(text) and not (netns.FOLDER / text).is_symlink():
            raise Failure(f"namespace {quote(text)} is gone but for its name; delete it and add it again")
        path = netns.FOLDER / text
    elif text.isascii() and text.isdigit():
        path = Path("/proc", text[:20], "ns/net")
    else:
        hint = suggestion(text, known, "make it with 'ip netns add'")
        raise Failure(f"there is no network namespace {quote(text)}; {hint}")
    if not path.exists():
        raise Failure(f"there is no network namespace or process {quote(text)}")
    with opened(path, os.O_RDONLY) as descriptor:
        held = Path(f"/proc/self/fd/{descriptor}")
        if held.samefile("/proc/thread-self/ns/net"):
            raise Failure(f"{quote(text)} is the host's own network; give the guest a namespace of its own")
        for name in filter(_is_the_agents, known):
            if held.samefile(netns.FOLDER / name):
                raise Failure(f"namespace {name} is the agent's own; give the guest a namespace of its own")
        yield held


def _is_the_agents(name: str) -> bool:
    return name.startswith((names.DHCP_NAMESPACE, names.ROUTER_NAMESPACE, names.SNAT_NAMESPACE))


class Cable:
    """A port's veth pair. The name of the end on the switch says whose it is."""

    def __init__(self, port_id: str) -> None:
        self._prefix = "pl" + names.digest(port_id, 9)

    def _link(self, ip: Any) -> Any:
        found = (links.find(ip, name) for name in device_names() if name.startswith(self._prefix))
        return next((link for link in found if link and link.get(("linkinfo", "kind")) == "veth"), None)

    def outer_end(self) -> str | None:
        with netns.netlink() as ip:
            link = self._link(ip)
        return str(link.get("ifname")) if link else None

    def leads_to(self, namespace: Path) -> bool:
        with netns.netlink() as ip, opened(namespace, os.O_RDONLY) as target:
            link = self._link(ip)
            return bool(link) and link.get("link_netnsid") == ip.get_netnsid(fd=target)["nsid"]

    def make(self, namespace: Path, settings: Settings) -> str:
        """Returns the outer end's name. The guest's end stays down."""
        with linux.entered("net", namespace):
            taken = device_names()
        inner = next(name for number in itertools.count() if (name := f"eth{number}") not in taken)
        with netns.netlink() as ip:
            return links.add(ip, namespace, links.Pair(inner, self._prefix, *settings[:2]))

    def raise_outer_end(self, mtu: int) -> None:
        with netns.netlink() as ip:
            link = self._link(ip)
            links.raise_outer_end(ip, link.get("ifname"), mtu, link)

    def configure(self, namespace: Path, settings: Settings, earlier_addresses: Sequence[str]) -> str:
        """Changes only what differs. Returns the name of the guest's end."""
        with netns.netlink() as ip:
            if not (outer := self._link(ip)):
                raise Failure("the guest's device has been deleted meanwhile")
        with linux.entered("net", namespace), netns.netlink() as ip:
            index = outer.get("link")
            name = socket.if_indextoname(index)
            links.compute_checksums(name)
            if any(":" in address for address in settings.addresses):
                links.sysctl(f"ipv6/conf/{name}/disable_ipv6", 0)
            # Port security drops what comes from an address that the kernel has made up.
            links.sysctl(f"ipv6/conf/{name}/addr_gen_mode", 0)
            links.sysctl(f"ipv6/conf/{name}/autoconf", 0)
            if links.find(ip, name).get("address") != settings.mac_address:
                # Only by coming up again does it get the link-local address of its new MAC.
                ip.link("set", index=index, state="down")
            ip.link("set", index=index, address=settings.mac_address, mtu=settings.mtu, state="up")
            ip.link("set", index=socket.if_nametoindex(links.LOOPBACK), state="up")
            _await_carrier(ip, name)
            wanted, earlier = (
                set(map(ip_interface, each)) for each in (settings.addresses, earlier_addresses)
            )
            addressing.set_addresses(ip, {index: wanted}, {index: addressing.addresses()[index] - earlier})
            _set_routes(ip, index, settings)
        with netns.netlink() as ip:
            _await_carrier(ip, outer.get("ifname"))
        return name

    def remove(self) -> None:
        with netns.netlink() as ip:
            links.remove(ip, re.compile(self._prefix))


def _await_carrier(ip: Any, name: str) -> None:
    """The kernel may take a second to notice that both ends are up, and drops packets until then."""
    deadline = time.monotonic() + _SECONDS_TO_RISE
    while not (link := links.find(ip, name)) or link.get("operstate") != "UP":
        if time.monotonic() > deadline:
            raise Failure(f"device {name} does not come up")
        time.sleep(0.005)


def _set_routes(ip: Any, index: int, settings: Settings) -> None:
    """A route that the guest has already, as through another port, keeps its precedence."""
    subnets = [ip_interface(address).network for address in settings.addresses]
    missing = {ip_network(to): ip_address(via) for to, via in settings.routes.items()}
    metrics = {destination: _USUAL_METRIC[destination.version] for destination in missing}
    for version, family in _FAMILIES.items():
        for entry in list(ip.route("dump", family=family, table=_MAIN_TABLE)):
            nowhere, metric = "0.0.0.0" if version == 4 else "::", entry.get("priority") or 0
            destination = ip_network((entry.get("dst") or nowhere, entry["dst_len"]))
            if (entry.get("oif"), entry["proto"]) != (index, _STATIC):
                metrics[destination] = max(metrics.get(destination, 0), metric + 1)
            elif missing.get(destination) == ip_address(entry.get("gateway") or nowhere):
                del missing[destination]
            else:
                place = {"family": family, "dst": str(destination[0]), "dst_len": destination.prefixlen}
                ip.route("del", **place, oif=index, priority=metric, proto=_STATIC, scope=_ANY_SCOPE)
    for destination, via in missing.items():
        way: dict[str, object] = {"scope": _SCOPE_LINK}
        if not via.is_unspecified:
            is_near = (via.version == 6 and via.is_link_local) or any(via in subnet for subnet in subnets)
            way = {"gateway": str(via), "flags": 0 if is_near else _ON_LINK}
        family = _FAMILIES[destination.version]
        place = {"family": family, "dst": str(destination[0]), "dst_len": destination.prefixlen}
        ip.route("add", **place, **way, oif=index, priority=metrics[destination], proto=_STATIC)


class Device(NamedTuple):
    """A tap or a NIC that someone else has made."""

    # Tells it from an earlier device of its name.
    number: int
    is_up: bool
    # What the host would lose if the switch took the device.
    use: str | None


def device_names() -> list[str]:
    return [name for _, name in socket.if_nameindex()]


def device(name: str) -> Device | None:
    if name not in device_names():
        return None
    with netns.netlink() as ip:
        link, use = links.find(ip, name), None
        held = [entry.get("address") for entry in ip.addr("dump", index=link["index"]) if not entry["scope"]]
    if link["flags"] & _IFF_LOOPBACK:
        use = "is the host's loopback device"
    elif held:
        use = f"has the host's address {held[0]}"
    elif link.get("master") and link.get(("linkinfo", "slave_kind")) != "openvswitch":
        use = f"is part of {socket.if_indextoname(link.get('master'))}"
    return Device(link["index"], bool(link["flags"] & links.IFF_UP), use)


def set_state(number: int, *, is_up: bool) -> None:
    with netns.netlink() as ip:
        ip.link("set", index=number, state="up" if is_up else "down")
