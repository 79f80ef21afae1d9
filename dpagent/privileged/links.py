"""The veth pair that plugs a namespace into the switch. For use inside verbs."""

import array
import contextlib
import fcntl
import os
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

_SIOCETHTOOL = 0x8946
_SET_TX_CHECKSUM = 0x17
_IFF_UP, _IFF_NOARP = 0x1, 0x80
_IFA_F_NODAD = 0x2
_SCOPE_LINK = 253
_MAIN_TABLE = 254
_FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}


def _find(ip: Any, name: str) -> Any:
    indices = ip.link_lookup(ifname=name)
    return ip.link("get", index=indices[0])[0] if indices else None


def _sysctl(name: str, value: int) -> None:
    # A kernel without IPv6 lacks that half of the settings.
    with contextlib.suppress(FileNotFoundError):
        Path("/proc/sys/net", name).write_text(str(value))


def _compute_checksums(device: str) -> None:
    """The userspace datapath would deliver an offloaded checksum unfilled."""
    command = array.array("I", [_SET_TX_CHECKSUM, 0])
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SIOCETHTOOL, struct.pack("16sP16x", device.encode(), command.buffer_info()[0]))


def remove(outer: str) -> None:
    with netns.netlink() as ip:
        if link := _find(ip, outer):
            if link.get(("linkinfo", "kind")) != "veth":
                raise Failure(f"device {outer} exists and belongs to something else; rename it")
            ip.link("del", index=link["index"])


def ensure(
    namespace: str,
    outer: str,
    mac: str,
    mtu: int,
    addresses: Collection[IPv4Interface | IPv6Interface],
    gateways: Collection[IPv4Address | IPv6Address],
) -> None:
    with contextlib.ExitStack() as stack:
        host = stack.enter_context(netns.netlink())
        with netns.inside(namespace), netns.netlink() as ip:
            is_paired = _find(ip, INNER_DEVICE) is not None
            for name in ("ipv4/ip_forward", "ipv6/conf/default/accept_ra", "ipv6/conf/default/accept_dad"):
                _sysctl(name, 0)
        if not is_paired:
            remove(outer)
            target = stack.enter_context(opened(netns.FOLDER / namespace, os.O_RDONLY))
            host.link("add", ifname=outer, kind="veth", peer={"ifname": INNER_DEVICE, "net_ns_fd": target})
        link = _find(host, outer)
        if link is None:
            raise Failure(f"namespace {namespace} is plugged into something else; stop that, and delete it")
        _compute_checksums(outer)
        # Under the userspace datapath, the host's own stack hears this device too.
        _sysctl(f"ipv6/conf/{outer}/disable_ipv6", 1)
        _sysctl(f"ipv4/conf/{outer}/forwarding", 0)
        _sysctl(f"ipv4/conf/{outer}/rp_filter", 1)
        if link.get("mtu") != mtu or not link["flags"] & _IFF_UP:
            flags = _IFF_UP | _IFF_NOARP
            host.link("set", index=link["index"], mtu=mtu, flags=flags, change=flags)

    with netns.inside(namespace), netns.netlink() as ip:
        link = _find(ip, INNER_DEVICE)
        _compute_checksums(INNER_DEVICE)
        if (link.get("address"), link.get("mtu")) != (mac, mtu) or not link["flags"] & _IFF_UP:
            ip.link("set", index=link["index"], address=mac, mtu=mtu, state="up")
        _set_addresses(ip, link["index"], set(addresses))
        _set_default_routes(ip, link["index"], gateways)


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
