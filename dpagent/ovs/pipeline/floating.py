"""A distributed router's floating IPs: only the host that serves one may speak for it."""

from collections.abc import Iterator
from typing import NamedTuple

from dpagent.model.resources import Address
from dpagent.ovs.actions import FORGET_ARRIVAL, goto, load, move, set_field
from dpagent.ovs.flow import Flow
from dpagent.ovs.match import match
from dpagent.ovs.pipeline import arp
from dpagent.ovs.pipeline.distributed import leave
from dpagent.ovs.pipeline.headers import ARP, ARP_REQUEST, ETH_DST, ETH_SRC, addressed
from dpagent.ovs.pipeline.layout import FORWARD, FROM_UPLINK, PORT, REMOTE, SEGMENT, TO_UPLINK, Priority


class Outside(NamedTuple):
    """This host's copy of the router's port on the external network."""

    local_vlan: int
    mac: str
    probing_mac: str
    # What the external network knows this host by. Under Neutron, all routers share the agent gateway's.
    host_mac: str
    host_addresses: tuple[Address, ...]
    served: tuple[Address, ...]
    # Those of them whose guests are migrating, and are bound to another host.
    muted: tuple[Address, ...]


class Gateway(NamedTuple):
    """The SNAT part's port on the external network."""

    local_vlan: int
    number: int
    mac: str


class Consent(NamedTuple):
    """A floating IP that the SNAT part serves only if its guest's host can't.

    No model file says which hosts reach the outside. So the SNAT part's ARP for the address makes a detour
    to the guest's host, which sends it back if it has no way out itself, and otherwise drops it.
    """

    address: Address
    # Of the guest's segment.
    local_vlan: int
    probing_mac: str
    guest_mac: str
    is_guest_here: bool
    reaches_outside: bool
    # Set on the SNAT host.
    gateway: Gateway | None


def outside(port: Outside) -> Iterator[Flow]:
    here = SEGMENT.holds(port.local_vlan)
    yield Flow(
        TO_UPLINK,
        Priority.EXCEPTION,
        match(here, eth_src=port.mac),
        leave(set_field("eth_src", port.host_mac)),
    )
    yield Flow(
        TO_UPLINK, Priority.OVERRIDE, match(here, eth_src=port.mac, **ARP), leave(*arp.sent_by(port.host_mac))
    )
    inward = [set_field("eth_dst", port.mac), goto(FORWARD)]
    yield Flow(FROM_UPLINK, Priority.RESOURCE, match(here, eth_dst=port.probing_mac), inward)
    for address in port.served if port.host_mac != port.probing_mac else ():
        for kind in (addressed("dst", address), ARP | {"arp_tpa": address}):
            yield Flow(FROM_UPLINK, Priority.RESOURCE, match(here, eth_dst=port.host_mac, **kind), inward)
    for address in port.muted:
        claim = ARP | {"eth_src": port.mac, "arp_spa": address}
        yield Flow(FORWARD, Priority.ANNOUNCEMENT, match(here, **claim), [])
        yield Flow(FORWARD, Priority.OWN_ADDRESS + 1, match(here, **claim, arp_tpa=address), [])
        asking = match(here, **claim | ARP_REQUEST)
        yield Flow(FORWARD, Priority.OWN_ADDRESS, asking, leave(*arp.probe_from(port.probing_mac)))
    # BGP names the agent gateway as the next hop for this host's floating IPs.
    for address in port.host_addresses:
        reply = [
            arp.carry(port.host_mac),
            move(arp.TARGET_IP, REMOTE),
            *arp.REPLY,
            FORGET_ARRIVAL,
            goto(TO_UPLINK),
        ]
        yield Flow(FROM_UPLINK, Priority.EXCEPTION, match(here, **ARP_REQUEST, arp_tpa=address), reply)


def consent(floating: Consent) -> Iterator[Flow]:
    inside, claim = SEGMENT.holds(floating.local_vlan), ARP | {"arp_spa": floating.address}
    from_here = [set_field("eth_src", floating.probing_mac), goto(TO_UPLINK)]
    if floating.is_guest_here:
        answer = [] if floating.reaches_outside else [move(ETH_SRC, ETH_DST), FORGET_ARRIVAL, *from_here]
        yield Flow(
            FROM_UPLINK, Priority.EXCEPTION, match(inside, eth_dst=floating.guest_mac, **claim), answer
        )
    if gateway := floating.gateway:
        external = SEGMENT.holds(gateway.local_vlan)
        # The target's MAC keeps the frame's destination meanwhile.
        detour = [
            move(ETH_DST, arp.TARGET_MAC),
            load(inside),
            set_field("eth_dst", floating.guest_mac),
            *from_here,
        ]
        speaking = match(external, PORT.holds(gateway.number), **claim)
        yield Flow(FORWARD, Priority.ANNOUNCEMENT, speaking, [] if floating.is_guest_here else detour)
        onward = [
            move(arp.TARGET_MAC, ETH_DST),
            load(external),
            *arp.sent_by(gateway.mac),
            FORGET_ARRIVAL,
            goto(FORWARD),
        ]
        yield Flow(
            FROM_UPLINK, Priority.EXCEPTION, match(inside, eth_dst=floating.probing_mac, **claim), onward
        )
