"""IGMP and MLD snooping. A stream always takes the uplink, and each host gives it to those who joined."""

from collections.abc import Iterable, Iterator
from ipaddress import IPv4Network, IPv6Network

from dpagent.model.share import EVERY_GROUP, Audience, LocalPort, LocalSegment
from dpagent.ovs.actions import goto
from dpagent.ovs.flow import Flow, Meter, ToAgent
from dpagent.ovs.match import match
from dpagent.ovs.pipeline.forwarding import TO_ALL_OPEN, flood_output
from dpagent.ovs.pipeline.headers import GROUP_MAC, IGMP, MULTICAST_QUERY, MULTICAST_REPORTS, addressed
from dpagent.ovs.pipeline.layout import (
    FORWARD,
    MULTICAST,
    MULTICAST_ROUTERS,
    PORT,
    REPORTS,
    SEGMENT,
    TO_UPLINK,
    Priority,
)
from dpagent.ovs.settings import Snooping

REPORTS_PER_SECOND = 20
GROUPS = IPv4Network("224.0.0.0/4"), IPv6Network("ff00::/8")
# VRRP, neighbour discovery and the like use these without joining.
LINK_GROUPS = IPv4Network("224.0.0.0/24"), IPv6Network("ff02::/16")
_ALL_HOSTS = IPv4Network("224.0.0.1/32")


def base(settings: Snooping) -> Iterator[Flow]:
    for groups in GROUPS:
        yield Flow(
            FORWARD,
            Priority.EXCEPTION + 1,
            match(eth_dst=GROUP_MAC, **addressed("dst", groups)),
            [goto(MULTICAST)],
        )
    unregistered = TO_ALL_OPEN if settings.floods_unregistered else [goto(MULTICAST_ROUTERS), goto(TO_UPLINK)]
    yield Flow(MULTICAST, Priority.MISS, match(), unregistered)
    for groups in LINK_GROUPS:
        yield Flow(MULTICAST, Priority.EXCEPTION, match(**addressed("dst", groups)), TO_ALL_OPEN)
    # A guest that heard another's report would keep its own back.
    reporting = [
        goto(REPORTS),
        goto(MULTICAST_ROUTERS),
        *([goto(TO_UPLINK)] if settings.floods_reports else []),
    ]
    for kind in (IGMP, *MULTICAST_REPORTS):
        yield Flow(MULTICAST, Priority.OVERRIDE, match(**kind), reporting)
    # OpenFlow can't tell IGMP's types apart, and only general queries go to all hosts.
    for kind in (IGMP | {"ipv4_dst": _ALL_HOSTS}, MULTICAST_QUERY):
        yield Flow(MULTICAST, Priority.ANNOUNCEMENT, match(**kind), [goto(REPORTS), *TO_ALL_OPEN])


def listen_to(local: LocalPort) -> Iterator[Flow]:
    """Each port has a meter of its own, so that no guest can drown out another's reports."""
    meter = Meter(f"reports of {local.port.id}", pps=REPORTS_PER_SECOND, burst=5 * REPORTS_PER_SECOND)
    yield Flow(REPORTS, Priority.RESOURCE, match(PORT.holds(local.number)), [ToAgent(meter)])


def segment(local: LocalSegment) -> Iterator[Flow]:
    here = SEGMENT.holds(local.local_vlan)
    open_ports = {
        number: attachment
        for audience, ports in local.ports.items()
        if audience is not Audience.CLOSED
        for number, attachment in ports.items()
    }

    def to_each(numbers: Iterable[int]) -> list[bytes]:
        return [
            flood_output(local, number, open_ports[number])
            for number in sorted(numbers)
            if number in open_ports
        ]

    routers = local.listeners.get(EVERY_GROUP, frozenset())
    if routers:
        yield Flow(MULTICAST_ROUTERS, Priority.RESOURCE, match(here), to_each(routers))
    for group, members in local.listeners.items():
        if group != EVERY_GROUP:
            stream = match(here, **addressed("dst", group))
            yield Flow(MULTICAST, Priority.RESOURCE, stream, [*to_each(members | routers), goto(TO_UPLINK)])
