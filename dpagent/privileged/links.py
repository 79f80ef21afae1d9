"""The veth pair that plugs a namespace into the switch. For use inside verbs."""

import array
import contextlib
import fcntl
import os
import secrets
import socket
import struct
from collections.abc import Collection
from ipaddress import IPv4Address, IPv4Interface, IPv6Address, IPv6Interface, ip_interface
from pathlib import Path
from typing import Any

from dpagent.common.errors import Failure
from dpagent.common.files import opened
from dpagent.privileged import netns

INNER_DEVICE = "eth0"

_LONGEST_NAME = 15
_SIOCETHTOOL = 0x8946
_SET_TX_CHECKSUM = 0x17
_IFF_UP, _IFF_NOARP = 0x1, 0x80
_IFA_F_NODAD = 0x2
_SCOPE_LINK = 253
_MAIN_TABLE = 254
_FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}


def _find(ip: Any, name: str) -> Any:
    try:
        index = socket.if_nametoindex(name)
    except OSError:
        return None
    return ip.link("get", index=index)[0]


def _sysctl(name: str, value: int) -> None:
    # A kernel without IPv6 lacks that half of the settings.
    with contextlib.suppress(FileNotFoundError):
        Path("/proc/sys/net", name).write_text(str(value))


def _compute_checksums(device: str) -> None:
    """The userspace datapath would deliver an offloaded checksum unfilled."""
    command = array.array("I", [_SET_TX_CHECKSUM, 0])
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SIOCETHTOOL, struct.pack("16sP16x", device.encode(), command.buffer_info()[0]))


def _named(prefix: str) -> dict[int, str]:
    return {index: name for index, name in socket.if_nameindex() if name.startswith(prefix)}


def remove(prefix: str) -> None:
    for index in _named(prefix):
        with netns.netlink() as ip:
            if ip.link("get", index=index)[0].get(("linkinfo", "kind")) == "veth":
                ip.link("del", index=index)


def _pair(namespace: str, prefix: str) -> str:
    """The outer end of the namespace's pair, made if need be."""
    with netns.inside(namespace), netns.netlink() as ip:
        inner = _find(ip, INNER_DEVICE)
        for name in ("ipv4/ip_forward", "ipv6/conf/default/accept_ra", "ipv6/conf/default/accept_dad"):
            _sysctl(name, 0)
    if inner:
        if outer := _named(prefix).get(inner.get("link")):
            return outer
        raise Failure(f"namespace {namespace} is plugged into something else; stop that, and delete it")
    remove(prefix)
    # The userspace datapath stays bound to a deleted device, even when another takes its name.
    outer = prefix + secrets.token_hex(_LONGEST_NAME)[: _LONGEST_NAME - len(prefix)]
    with netns.netlink() as ip, opened(netns.FOLDER / namespace, os.O_RDONLY) as target:
        ip.link("add", ifname=outer, kind="veth", peer={"ifname": INNER_DEVICE, "net_ns_fd": target})
    return outer


def ensure(
    namespace: str,
    prefix: str,
    mac: str,
    mtu: int,
    addresses: Collection[IPv4Interface | IPv6Interface],
    gateways: Collection[IPv4Address | IPv6Address],
) -> str:
    """Returns the name of the outer device, which starts with `prefix`."""
    outer = _pair(namespace, prefix)
    _compute_checksums(outer)
    # Under the userspace datapath, the host's own stack hears this device too.
    _sysctl(f"ipv6/conf/{outer}/disable_ipv6", 1)
    _sysctl(f"ipv4/conf/{outer}/forwarding", 0)
    _sysctl(f"ipv4/conf/{outer}/rp_filter", 1)
    with netns.netlink() as ip:
        link = _find(ip, outer)
        if link.get("mtu") != mtu or not link["flags"] & _IFF_UP:
            flags = _IFF_UP | _IFF_NOARP
            ip.link("set", index=link["index"], mtu=mtu, flags=flags, change=flags)

    with netns.inside(namespace), netns.netlink() as ip:
        link = _find(ip, INNER_DEVICE)
        _compute_checksums(INNER_DEVICE)
        if (link.get("address"), link.get("mtu")) != (mac, mtu) or not link["flags"] & _IFF_UP:
            ip.link("set", index=link["index"], address=mac, mtu=mtu, state="up")
        _set_addresses(ip, link["index"], set(addresses))
        _set_default_routes(ip, link["index"], gateways)
    return outer


def _set_addresses(ip: Any, index: int, wanted: set[IPv4Interface | IPv6Interface]) -> None:
    def present() -> set[IPv4Interface | IPv6Interface]:
        entries = [entry for entry in ip.addr("dump", index=index) if entry["scope"] != _SCOPE_LINK]
        return {ip_interface((entry.get("address"), entry["prefixlen"])) for entry in entries}

    for address in present() - wanted:
        ip.addr("del", index=index, address=str(address.ip), prefixlen=address.network.prefixlen)
    for address in wanted - present():
        flags = {"flags": _IFA_F_NODAD} if address.version == 6 else {}
        ip.addr("replace", index=index, address=str(address.ip), prefixlen=address.network.prefixlen, **flags)


def _set_default_routes(ip: Any, index: int, gateways: Collection[IPv4Address | IPv6Address]) -> None:
    for version, family in _FAMILIES.items():
        wanted = [str(gateway) for gateway in gateways if gateway.version == version][:1]
        routes = ip.route("dump", family=family, table=_MAIN_TABLE)
        present = [route.get("gateway") for route in routes if route["dst_len"] == 0 and route.get("gateway")]
        if present != wanted:
            for gateway in present:
                ip.route("del", family=family, dst_len=0, gateway=gateway)
            for gateway in wanted:
                ip.route("add", family=family, dst_len=0, gateway=gateway, oif=index)
