"""Telling a chain's frames from all others."""

from collections.abc import Iterator
from typing import Any

from dpagent.extensions.api import Location
from dpagent.extensions.builtin.sfc.chains import Leg
from dpagent.extensions.builtin.sfc.section import PORT_FIELDS

Match = dict[Any, Any]

_ETH_TYPES = {4: 0x0800, 6: 0x86DD}
_ICMPV6 = {"eth_type": _ETH_TYPES[6], "ip_proto": 58}
_LISTENERS_AND_NEIGHBOURS = (*range(130, 137), 143)

# A guest needs these to have an address and neighbours, even while its chain is broken.
ESSENTIALS: list[Match] = [
    *(_ICMPV6 | {"icmpv6_type": kind} for kind in _LISTENERS_AND_NEIGHBOURS),
    *(
        {"eth_type": _ETH_TYPES[version], "ip_proto": 17, "udp_src": source, "udp_dst": destination}
        for version, source, destination in ((4, 68, 67), (4, 67, 68), (6, 546, 547), (6, 547, 546))
    ),
]


def classified(leg: Leg) -> Iterator[Match]:
    return (_classified(leg, version) for version in leg.traffic.versions)


def _classified(leg: Leg, version: int) -> Match:
    traffic = leg.traffic
    match: Match = {"eth_type": _ETH_TYPES[version]}
    if traffic.protocol is not None:
        match["ip_proto"] = traffic.protocol
    for side, end in (("src", traffic.source), ("dst", traffic.destination)):
        if end.prefix:
            match[f"ipv{version}_{side}"] = end.prefix
        if end.ports and traffic.protocol:
            match[f"{PORT_FIELDS[traffic.protocol]}_{side}"] = end.ports
    return match


def mac_field(leg: Leg) -> str:
    """Where a frame has the MAC of the chain's source port."""
    return "eth_dst" if leg.is_reply else "eth_src"


def by_address(leg: Leg, source: Location) -> Iterator[Match]:
    """Those of the classified frames that have one of the source port's fixed addresses."""
    side, end = ("dst", leg.traffic.destination) if leg.is_reply else ("src", leg.traffic.source)
    for address in source.fixed_ips:
        if address.version in leg.traffic.versions and (end.prefix is None or address in end.prefix):
            yield _classified(leg, address.version) | {f"ipv{address.version}_{side}": address}
