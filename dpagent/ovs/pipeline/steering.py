"""Choosing the part of a distributed router that gets a packet: this host's own, or the SNAT part."""

from collections.abc import Iterator
from ipaddress import IPv6Network
from typing import NamedTuple

from dpagent.model.resources import Address, Prefix
from dpagent.ovs.actions import goto, load, set_field
from dpagent.ovs.flow import Flow
from dpagent.ovs.match import Bits, match
from dpagent.ovs.pipeline.forwarding import LOOK_UP
from dpagent.ovs.pipeline.headers import IP, addressed
from dpagent.ovs.pipeline.layout import (
    DISPATCH,
    FORWARD,
    FOUND,
    PORT,
    REROUTE,
    ROUTED_ELSEWHERE,
    ROUTER,
    SEGMENT,
    STEER,
    TO_PORT,
    TO_SNAT,
    Priority,
)

_LINK_LOCAL = IPv6Network("fe80::/10")


class Link(NamedTuple):
    """One interface of the router, as it is wired here."""

    local_vlan: int
    number: int
    mac: str
    # That of the SNAT part on the same subnets.
    snat_mac: str | None


class Paths(NamedTuple):
    links: tuple[Link, ...]
    # The router's routes, each with the link that it leads through, or None if it leads outside.
    routes: tuple[tuple[Prefix, Link | None], ...]
    # What each host answers for itself, and what only the SNAT part does.
    own_addresses: tuple[Address, ...]
    snat_addresses: tuple[Address, ...]
    # The fixed addresses whose floating IPs this host serves.
    floating_sources: tuple[Address, ...]
    is_stateful: bool

    @property
    def number(self) -> Bits:
        return ROUTER.holds(min(link.number for link in self.links))


def steer(paths: Paths) -> Iterator[Flow]:
    """What is for the outside never meets this host's namespace, so the SNAT part sees both directions."""
    if not any(link.snat_mac for link in paths.links):
        return
    router, to_snat = paths.number, [goto(TO_SNAT)]
    yield Flow(STEER, Priority.MISS, match(), to_snat)
    yield Flow(STEER, Priority.OWN_ADDRESS, match(**addressed("dst", _LINK_LOCAL)), LOOK_UP)
    for link in paths.links:
        if link.snat_mac:
            here = SEGMENT.holds(link.local_vlan)
            for ip in IP.values():
                yield Flow(
                    FORWARD,
                    Priority.RESOURCE,
                    match(here, eth_dst=link.mac, **ip),
                    [load(router), goto(STEER)],
                )
            as_if_routed = [set_field("eth_src", link.mac), set_field("eth_dst", link.snat_mac), *LOOK_UP]
            yield Flow(TO_SNAT, Priority.RESOURCE, match(here, eth_dst=link.mac), as_if_routed)
    for prefix, through in paths.routes:
        destination = match(router, **addressed("dst", prefix))
        yield Flow(STEER, Priority.RESOURCE + prefix.prefixlen, destination, LOOK_UP if through else to_snat)
    for address in paths.floating_sources:
        yield Flow(STEER, Priority.OVERRIDE, match(router, **addressed("src", address)), LOOK_UP)
    for address in paths.snat_addresses:
        yield Flow(STEER, Priority.ANNOUNCEMENT, match(router, **addressed("dst", address)), to_snat)
    for address in paths.own_addresses:
        yield Flow(STEER, Priority.OWN_ADDRESS, match(router, **addressed("dst", address)), LOOK_UP)


def reroute(paths: Paths) -> Iterator[Flow]:
    """A request is routed on one host and its reply on another, so each would know half of the connection.

    If a rule depends on connections, what another host has routed therefore passes this host's copy too.
    """
    if not paths.is_stateful:
        return
    router, deliver = paths.number, [goto(TO_PORT.entry)]
    yield Flow(REROUTE, Priority.MISS, match(), deliver)
    for link in paths.links:
        arrival = FOUND, ROUTED_ELSEWHERE, SEGMENT.holds(link.local_vlan)
        yield Flow(
            DISPATCH, Priority.EXCEPTION, match(*arrival, eth_src=link.mac), [load(router), goto(REROUTE)]
        )
        if link.snat_mac:
            yield Flow(DISPATCH, Priority.OVERRIDE, match(*arrival, eth_dst=link.snat_mac), deliver)
    for prefix, through in paths.routes:
        entering = through and [
            load(SEGMENT.holds(through.local_vlan)),
            load(PORT.holds(through.number)),
            set_field("eth_dst", through.mac),
        ]
        source = match(router, **addressed("src", prefix))
        yield Flow(REROUTE, Priority.RESOURCE + prefix.prefixlen, source, [*(entering or ()), *deliver])
