"""Reading `extensions.bgpvpn`."""

import re
from ipaddress import IPv4Address
from typing import NamedTuple

from dpagent.extensions.api import Section

_BGP_PORT = 179
_USUAL_GRACE_SECONDS, _LONGEST_GRACE_SECONDS = 120, 4095
_USUAL_ROUTE_LIMIT = 20_000
# So that a route fits a BGP message.
_MOST_TARGETS = 256
_AS_NUMBER = Section.number(1, 0xFFFF_FFFE)


class Peer(NamedTuple):
    address: str
    port: int
    remote_as: int
    # None is all.
    hosts: frozenset[str] | None


class Vpn(NamedTuple):
    network: str
    vni: int
    imports: frozenset[str]
    exports: tuple[str, ...]


class Settings(NamedTuple):
    local_as: int
    peers: dict[str, Peer]
    vpns: dict[str, Vpn]
    grace_seconds: int = _USUAL_GRACE_SECONDS
    route_limit: int = _USUAL_ROUTE_LIMIT


def route_target(text: str) -> str:
    """A converter to the usual spelling."""
    if found := re.fullmatch(r"([0-9]{1,10}|[0-9.]{7,15}):([0-9]{1,10})", text.strip()):
        administrator, number = found[1], int(found[2])
        if "." in administrator:
            try:
                if number <= 0xFFFF:
                    return f"{IPv4Address(administrator)}:{number}"
            except ValueError:
                pass
        elif max(int(administrator), number) <= 0xFFFF_FFFF and min(int(administrator), number) <= 0xFFFF:
            return f"{int(administrator)}:{number}"
    raise ValueError(
        "is not a route target; write AS:NUMBER or IPV4:NUMBER, with one part of 32 bits and one of 16"
    )


def read(section: Section) -> Settings:
    return Settings(
        section.need("local_as", _AS_NUMBER) or 0,
        _peers(section),
        _vpns(section),
        section.get("grace_seconds", section.number(1, _LONGEST_GRACE_SECONDS)) or _USUAL_GRACE_SECONDS,
        section.get("route_limit", section.number(1, 1_000_000)) or _USUAL_ROUTE_LIMIT,
    )


def _peers(section: Section) -> dict[str, Peer]:
    peers: dict[str, Peer] = {}
    for name, entry in section.entries("peers").items():
        address, remote_as = entry.need("address", entry.address), entry.need("remote_as", _AS_NUMBER)
        port = entry.get("port", entry.number(1, 0xFFFF)) or _BGP_PORT
        hosts = frozenset(entry.each("hosts", str.strip)) if entry.has("hosts") else None
        if not (address and remote_as):
            continue
        for other_name, other in peers.items():
            shares_a_host = hosts is None or other.hosts is None or hosts & other.hosts
            if (other.address, other.port) == (str(address), port) and shares_a_host:
                entry.fail(f"peer {other_name!r} has address {address} too; remove one", "address")
        peers[name] = Peer(str(address), port, remote_as, hosts)
    return peers


def _vpns(section: Section) -> dict[str, Vpn]:
    vpns: dict[str, Vpn] = {}
    holders: dict[tuple[str, object], str] = {}
    overlays = {
        number: network
        for network in section.find_networks()
        for kind, number in section.find_segments(network)
        if kind == "vxlan"
    }
    for name, entry in section.entries("vpns").items():
        network, vni = entry.need("network", entry.network), entry.need("vni", entry.number(1, 0xFF_FFFF))
        both = entry.each("route_targets", route_target)
        imports, exports = (
            {*both, *entry.each(f"{way}_targets", route_target)} for way in ("import", "export")
        )
        for way, targets in (("import", imports), ("export", exports)):
            if not 0 < len(targets) <= _MOST_TARGETS:
                entry.fail(
                    f"it has {len(targets)} targets to {way}; give 1 to {_MOST_TARGETS} "
                    f"in route_targets or {way}_targets"
                )
        if not (network and vni):
            continue
        if vni in overlays:
            entry.fail(
                f"vni {vni} is a segmentation_id of network {overlays[vni]!r}; change one of them", "vni"
            )
        if len(section.find_segments(network)) > 1:
            entry.fail(f"network {network!r} has several segments, which is not supported", "network")
        for key, value in (("network", network), ("vni", vni)):
            if (holder := holders.setdefault((key, value), name)) != name:
                entry.fail(f"vpn {holder!r} has {key} {value!r} too; give each its own", key)
        vpns[name] = Vpn(network, vni, frozenset(imports), tuple(sorted(exports)))
    return vpns
