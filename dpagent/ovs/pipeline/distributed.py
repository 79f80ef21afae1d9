"""A distributed router's interfaces. Every host has their MACs and addresses, so neither may leave a host.

Routed frames leave from the host's routing MAC, as Neutron's agent expects. That agent drops broadcasts from
a routing MAC, so ARP and neighbour discovery use the interface's probing MAC, which it takes for any guest's.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dpagent.model.resources import Address, Prefix, derived_mac, link_local_of
from dpagent.ovs.actions import BACK_TO_SENDER, FORGET_ARRIVAL, clone, goto, load, move, set_field
from dpagent.ovs.flow import Flow
from dpagent.ovs.match import Masked, match
from dpagent.ovs.pipeline import arp
from dpagent.ovs.pipeline.headers import (
    ARP,
    ARP_REPLY_OP,
    ARP_REQUEST,
    GROUP_MAC,
    NEIGHBOUR_ADVERT,
    NEIGHBOUR_SOLICIT,
    Fields,
    addressed,
)
from dpagent.ovs.pipeline.layout import (
    FORWARD,
    FROM_UPLINK,
    NEIGHBOUR_ANSWER,
    NEIGHBOURS,
    REMOTE,
    RESTORE,
    ROUTED_ELSEWHERE,
    SEGMENT,
    STRANGERS,
    TO_UPLINK,
    Priority,
)

# The routing MACs of all hosts that no Neutron has given one.
_DERIVED_PREFIX, DERIVED_ROUTING_MACS = "0e:da", Masked(0x0EDA << 32, 0xFFFF << 32)


class Interface(NamedTuple):
    mac: str
    probing_mac: str
    # All that it answers for.
    addresses: tuple[Address, ...]
    cidrs: tuple[Prefix, ...]


class DistributedSegment(NamedTuple):
    network_id: str
    local_vlan: int
    routing_mac: str
    interfaces: tuple[Interface, ...]
    # False if some guest may take any address, so that only the guests can say where one is.
    trusts_model: bool


class Neighbour(NamedTuple):
    local_vlan: int
    mac: str
    addresses: tuple[Address, ...]


def derived_routing_mac(host: str) -> str:
    return _DERIVED_PREFIX + derived_mac(f"routing:{host}")[len(_DERIVED_PREFIX) :]


def leave(*changes: bytes) -> list[bytes]:
    """Change the copy for the uplink alone. Its new source MAC makes it meet the segment's own flow."""
    return [clone([*changes, goto(TO_UPLINK)])]


def from_peer(routing_mac: str | Masked) -> Iterator[Flow]:
    yield Flow(FROM_UPLINK, Priority.CLASS, match(eth_src=routing_mac), [goto(RESTORE)])
    yield Flow(RESTORE, Priority.MISS, match(), [goto(FORWARD)])


def segment(local: DistributedSegment) -> Iterator[Flow]:
    yield from from_peer(DERIVED_ROUTING_MACS)
    yield from _restore(local)
    reply = [move(arp.TARGET_IP, REMOTE), *arp.REPLY, BACK_TO_SENDER]
    yield Flow(NEIGHBOUR_ANSWER, Priority.CLASS, match(**ARP_REQUEST), reply)
    for interface in local.interfaces:
        yield from _outward(local, interface)
        yield from _inward(local, interface)


def _restore(local: DistributedSegment) -> Iterator[Flow]:
    """Guests see their own gateway as the sender. Of two routers on a subnet, the first stands for both."""
    here = SEGMENT.holds(local.local_vlan)

    def sent_by(interface: Interface) -> list[bytes]:
        return [load(ROUTED_ELSEWHERE), set_field("eth_src", interface.mac), goto(FORWARD)]

    yield Flow(RESTORE, Priority.CLASS, match(here), sent_by(local.interfaces[0]))
    gateways = {cidr: each for each in reversed(local.interfaces) for cidr in each.cidrs}
    for cidr, interface in gateways.items():
        if interface != local.interfaces[0]:
            yield Flow(RESTORE, Priority.RESOURCE, match(here, **addressed("dst", cidr)), sent_by(interface))


def _questions_for(addresses: Iterable[Address]) -> Iterator[Fields]:
    for address in addresses:
        yield (
            ARP | {"arp_tpa": address}
            if address.version == 4
            else NEIGHBOUR_SOLICIT | {"ipv6_nd_target": address}
        )


def _outward(local: DistributedSegment, interface: Interface) -> Iterator[Flow]:
    here, own = SEGMENT.holds(local.local_vlan), interface.probing_mac

    def sending(priority: Priority, kind: Fields, actions: list[bytes]) -> Flow:
        return Flow(TO_UPLINK, priority, match(here, eth_src=interface.mac, **kind), actions)

    yield sending(Priority.EXCEPTION, {}, leave(set_field("eth_src", local.routing_mac)))
    yield sending(Priority.OVERRIDE, {"eth_dst": GROUP_MAC}, [])
    for question in _questions_for(interface.addresses):
        yield Flow(TO_UPLINK, Priority.OWN_ADDRESS, match(here, **question), [])

    probe = leave(*arp.probe_from(own))
    yield sending(Priority.ANNOUNCEMENT, ARP_REQUEST, [goto(NEIGHBOURS)] if local.trusts_model else probe)
    yield Flow(NEIGHBOURS, Priority.CLASS, match(here, eth_src=interface.mac, **ARP_REQUEST), probe)
    soliciting = [set_field("ipv6_src", link_local_of(own)), set_field("ipv6_nd_sll", own)]
    yield sending(Priority.ANNOUNCEMENT, NEIGHBOUR_SOLICIT, leave(set_field("eth_src", own), *soliciting))

    # A machine that the model does not know gets an answer from each host, and then uses one of them.
    to_one: Fields = NEIGHBOUR_ADVERT | {"eth_dst": GROUP_MAC._replace(value=0)}
    advertising = [set_field("eth_src", own), set_field("ipv6_nd_tll", own)]
    for kind, changes in ((ARP | {"arp_op": ARP_REPLY_OP}, arp.sent_by(own)), (to_one, advertising)):
        yield sending(Priority.ANNOUNCEMENT, kind, [goto(STRANGERS)])
        yield Flow(STRANGERS, Priority.CLASS, match(here, eth_src=interface.mac, **kind), leave(*changes))


def _inward(local: DistributedSegment, interface: Interface) -> Iterator[Flow]:
    here, own = SEGMENT.holds(local.local_vlan), interface.probing_mac
    onward = [set_field("eth_dst", interface.mac), FORGET_ARRIVAL, goto(FORWARD)]
    yield Flow(FROM_UPLINK, Priority.RESOURCE, match(here, eth_dst=own), onward)
    answer = match(here, eth_dst=own, **NEIGHBOUR_ADVERT, ipv6_dst=link_local_of(own))
    yield Flow(
        FROM_UPLINK,
        Priority.EXCEPTION,
        answer,
        [set_field("ipv6_dst", link_local_of(interface.mac)), *onward],
    )


def neighbour(known: Neighbour) -> Iterator[Flow]:
    # A guest that asks before its own host has the router would stay with ours for good.
    yield Flow(STRANGERS, Priority.RESOURCE, match(SEGMENT.holds(known.local_vlan), eth_dst=known.mac), [])
    # A guest that is checking its new address would take a probe for a conflict, so the model answers.
    for address in known.addresses:
        request = match(SEGMENT.holds(known.local_vlan), **ARP_REQUEST, arp_tpa=address)
        yield Flow(NEIGHBOURS, Priority.RESOURCE, request, [arp.carry(known.mac), goto(NEIGHBOUR_ANSWER)])
