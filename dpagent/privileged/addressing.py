"""Addresses and routes in the calling thread's namespace, changed where they differ. For use inside verbs."""

import contextlib
import errno
import functools
import socket
from collections import defaultdict
from collections.abc import Mapping, Set
from ipaddress import (
    IPv4Address,
    IPv4Interface,
    IPv4Network,
    IPv6Address,
    IPv6Interface,
    IPv6Network,
    ip_interface,
    ip_network,
)
from typing import Any

from dpagent.privileged import dumps

Interface = IPv4Interface | IPv6Interface
Prefix = IPv4Network | IPv6Network
# By device index.
Addresses = Mapping[int, set[Interface]]
# Each next hop is an address, or None for on-link, and a device's index.
Routes = Mapping[Prefix, Set[tuple[str | None, int]]]

_NO_DAD, _PERMANENT = 0x2, 0x80
_GET_ADDRESSES, _GET_ROUTES = 22, 26
# Which byte of a route's message names its table.
_TABLE_AT, _MAIN_TABLE = dumps.HEADER.size + 4, 254
# The origins of the routes that are ours to change: `ip route add`, and this module.
_BOOT, _STATIC = 3, 4
_SCOPE_LINK = 253
_ON_LINK = 4
_FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
_remembered = functools.lru_cache(maxsize=16_384)


def _is_the_kernels(address: Interface, flags: int) -> bool:
    is_derived = address.version == 6 and address.is_link_local and address.packed[11:13] == b"\xff\xfe"
    return is_derived or address.ip.is_loopback or not flags & _PERMANENT


@_remembered
def _address_in(message: bytes) -> tuple[int, Interface] | None:
    from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg

    (entry := ifaddrmsg(message)).decode()
    address = ip_interface((entry.get("address"), entry["prefixlen"]))
    return None if _is_the_kernels(address, entry["flags"]) else (entry["index"], address)


def addresses() -> Addresses:
    found: defaultdict[int, set[Interface]] = defaultdict(set)
    for index, address in filter(None, map(_address_in, dumps.dump(socket.NETLINK_ROUTE, _GET_ADDRESSES))):
        found[index].add(address)
    return found


def still_held(index: int, wanted: set[Interface]) -> set[Interface]:
    """Those that the device has. An IPv4 one is asked for alone, since there may be thousands."""

    def is_local(address: Interface) -> bool:
        with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.bind((str(address.ip), 0))
            return True
        return False

    return (
        wanted & addresses()[index]
        if any(each.version == 6 for each in wanted)
        else set(filter(is_local, wanted))
    )


def set_addresses(ip: Any, wanted: Addresses, spared: Addresses, known: Addresses | None = None) -> Addresses:
    """Returns those that were added. With `known`, only those are taken to be present."""
    present = addresses() if known is None else known
    stale = [(index, address) for index in wanted for address in present[index] - wanted[index]]
    stale = [(index, address) for index, address in stale if address not in spared.get(index, ())]
    for index, address in stale:
        ip.addr("del", index=index, address=str(address.ip), prefixlen=address.network.prefixlen)
    # Deleting an address may have taken others of its subnet along.
    present = addresses() if stale and known is None else present
    added = {index: each - present[index] for index, each in wanted.items()}
    for index, each in added.items():
        # The shortest prefix first, so that a floating IP never becomes the device's first address.
        for address in sorted(each, key=lambda address: address.network.prefixlen):
            flags = {"flags": _NO_DAD} if address.version == 6 else {}
            ip.addr(
                "replace", index=index, address=str(address.ip), prefixlen=address.network.prefixlen, **flags
            )
    return added


@_remembered
def _route_in(message: bytes) -> tuple[Prefix, frozenset[tuple[str | None, int]]] | None:
    from pyroute2.netlink.rtnl.rtmsg import rtmsg

    (entry := rtmsg(message)).decode()
    first = {socket.AF_INET: "0.0.0.0", socket.AF_INET6: "::"}.get(entry["family"])
    if not first or entry["proto"] not in (_BOOT, _STATIC):
        return None
    hops = [(hop.get("gateway"), hop["oif"]) for hop in entry.get("multipath") or ()]
    destination = ip_network((entry.get("dst") or first, entry["dst_len"]))
    return destination, frozenset(hops or [(entry.get("gateway"), entry.get("oif"))])


def routes() -> Routes:
    found: defaultdict[Prefix, set[tuple[str | None, int]]] = defaultdict(set)
    messages = (
        each for each in dumps.dump(socket.NETLINK_ROUTE, _GET_ROUTES) if each[_TABLE_AT] == _MAIN_TABLE
    )
    for destination, hops in filter(None, map(_route_in, messages)):
        found[destination].update(hops)
    return found


def set_routes(ip: Any, wanted: Routes, known: Routes | None = None) -> None:
    """With `known`, only those are taken to be present."""

    def place(destination: Prefix) -> dict[str, object]:
        return {
            "family": _FAMILIES[destination.version],
            "dst": str(destination.network_address),
            "dst_len": destination.prefixlen,
        }

    present = routes() if known is None else known
    for destination in present.keys() - wanted.keys():
        ip.route("del", **place(destination), scope=255 if destination.version == 4 else 0, proto=0)
    # On-link routes first: the others may lead through them.
    for destination, hops in sorted(wanted.items(), key=lambda route: any(via for via, _ in route[1])):
        if present.get(destination) == hops:
            continue
        [(via, index), *others] = ordered = sorted(hops, key=str)
        way: dict[str, object] = {"oif": index, "scope": _SCOPE_LINK}
        if others:
            way = {"multipath": [{"gateway": address, "oif": device} for address, device in ordered]}
        elif via:
            # A subnet's gateway need not be inside it.
            way = {"gateway": via, "oif": index, "flags": _ON_LINK if destination.version == 4 else 0}
        ip.route("replace", **place(destination), proto=_STATIC, **way)


def forget_neighbour(ip: Any, index: int, address: IPv4Address | IPv6Address) -> None:
    from pyroute2 import NetlinkError

    try:
        ip.neigh("del", ifindex=index, family=_FAMILIES[address.version], dst=str(address))
    except NetlinkError as error:
        if error.code != errno.ENOENT:
            raise
