"""Choosing where a frame goes on the integration bridge.

A segment has one uplink, and OVS never sends a frame back where it came from, so nothing passes
from one physnet or tunnel to another.
"""

from collections.abc import Iterable, Iterator
from ipaddress import IPv4Address, IPv4Network, IPv6Network

from dpagent.model.share import Attachment, Audience, LocalPort, LocalSegment
from dpagent.ovs.actions import (
    FORGET_ARRIVAL,
    NORMAL,
    POP_VLAN,
    clone,
    goto,
    load,
    output,
    output_to,
    push_vlan,
)
from dpagent.ovs.flow import Flow
from dpagent.ovs.match import match
from dpagent.ovs.pipeline.classify import uplink_vlan
from dpagent.ovs.pipeline.flooding import flood_chain, start_flood
from dpagent.ovs.pipeline.headers import ESSENTIAL_INGRESS, GROUP_MAC, IP, VLAN_TAGS, Fields
from dpagent.ovs.pipeline.layout import (
    AUDIENCE,
    BEYOND_UPLINK,
    DELIVER,
    DISPATCH,
    FLOOD,
    FLOOD_ONE,
    FORWARD,
    FOUND,
    KNOWN_MACS,
    LEARNT_MACS,
    NOT_FOUND,
    PHYSNET_SWITCHING,
    PORT,
    RECEIVER,
    SEGMENT,
    TO_PORT,
    TO_UPLINK,
    Priority,
)

_GROUP_DESTINATIONS: list[Fields] = [
    IP[4] | {"ipv4_dst": IPv4Network("224.0.0.0/4")},
    IP[4] | {"ipv4_dst": IPv4Address("255.255.255.255")},
    IP[6] | {"ipv6_dst": IPv6Network("ff00::/8")},
]


def _flood(audiences: Iterable[Audience]) -> list[bytes]:
    return [*(load(AUDIENCE[audience]) + start_flood(FLOOD) for audience in audiences), goto(TO_UPLINK)]


# A known location overwrites a learnt one.
LOOK_UP = goto(LEARNT_MACS), goto(KNOWN_MACS), goto(DISPATCH)
_TO_ALL = _flood(Audience)
TO_ALL_OPEN = _flood([Audience.PROMISCUOUS, Audience.UNFILTERED, Audience.FILTERED])
_TO_UNFILTERED = _flood([Audience.PROMISCUOUS, Audience.UNFILTERED])
_TO_POSSIBLE_OWNERS = _flood([Audience.PROMISCUOUS])


def base() -> Iterator[Flow]:
    yield Flow(FORWARD, Priority.MISS, match(), LOOK_UP)
    for kind in ESSENTIAL_INGRESS:
        yield Flow(FORWARD, Priority.OVERRIDE, match(eth_dst=GROUP_MAC, **kind), _TO_ALL)
    for kind in _GROUP_DESTINATIONS:
        yield Flow(FORWARD, Priority.EXCEPTION, match(eth_dst=GROUP_MAC, **kind), TO_ALL_OPEN)
    # Guests accept a packet for their own address under a broadcast MAC, which would get round their rules.
    for ip in IP.values():
        yield Flow(FORWARD, Priority.RESOURCE, match(eth_dst=GROUP_MAC, **ip), _TO_UNFILTERED)
    yield Flow(FORWARD, Priority.CLASS, match(eth_dst=GROUP_MAC), TO_ALL_OPEN)

    yield Flow(DISPATCH, Priority.CLASS, match(FOUND), [goto(TO_PORT.entry)])
    yield Flow(DISPATCH, Priority.CLASS, match(BEYOND_UPLINK), [goto(TO_UPLINK)])
    yield Flow(DISPATCH, Priority.MISS, match(), _TO_POSSIBLE_OWNERS)
    yield Flow(DELIVER, Priority.MISS, match(), [output_to(PORT)])


def locate(local: LocalPort) -> Iterator[Flow]:
    if local.port.mac_address not in local.roaming_macs:
        destination = match(SEGMENT.holds(local.local_vlan), eth_dst=local.port.mac_address)
        yield Flow(KNOWN_MACS, Priority.RESOURCE, destination, [load(FOUND), load(PORT.holds(local.number))])
    # Delivery takes a port's number for its ofport, unless a flow says otherwise.
    if local.attachment.is_shared:
        own, receiving = PORT.holds(local.number), RECEIVER.holds(local.number)
        sending = clone([FORGET_ARRIVAL, _send(local.attachment)])
        yield Flow(DELIVER, Priority.RESOURCE, match(own), [sending])
        yield Flow(FLOOD_ONE, Priority.RESOURCE, match(receiving), [sending])
        yield Flow(FLOOD_ONE, Priority.OVERRIDE, match(receiving, own), [])


def _send(attachment: Attachment) -> bytes:
    ofport, tag, _ = attachment
    return push_vlan(tag) + output(ofport) + POP_VLAN if tag else output(ofport)


def _past_the_extensions(number: int) -> bytes:
    return clone([load(PORT.holds(number)), goto(DELIVER)])


def flood_output(local: LocalSegment, number: int, attachment: Attachment) -> bytes:
    """OVS skips the interface that a frame came from. If ports share it, a lookup skips only the sender."""
    if attachment.is_shared:
        return load(RECEIVER.holds(number)) + goto(FLOOD_ONE)
    return _past_the_extensions(number) if number in local.watched else _send(attachment)


def segment(local: LocalSegment) -> Iterator[Flow]:
    here = SEGMENT.holds(local.local_vlan)
    for audience, ports in local.ports.items():
        outputs = [flood_output(local, *port) for port in ports.items()]
        yield from flood_chain(FLOOD, [here, AUDIENCE[audience]], outputs)
        for number in local.watched & ports.keys():
            if ports[number].is_shared:
                yield Flow(
                    FLOOD_ONE,
                    Priority.EXCEPTION,
                    match(RECEIVER.holds(number)),
                    [_past_the_extensions(number)],
                )
            else:
                yield Flow(
                    DELIVER,
                    Priority.HOOK_OVERRIDE,
                    match(PORT.holds(number), in_port=ports[number].ofport),
                    [],
                )
    # The switch can't look behind a second tag, so no rule could judge what is there.
    for tag in VLAN_TAGS if local.is_transparent else ():
        yield Flow(FORWARD, Priority.RESOURCE, match(here, eth_dst=GROUP_MAC, **tag), _TO_UNFILTERED)
    for address in local.broadcast_addresses:
        broadcast = match(here, eth_dst=GROUP_MAC, **IP[4], ipv4_dst=address)
        yield Flow(FORWARD, Priority.EXCEPTION, broadcast, TO_ALL_OPEN)
    for mac, numbers in local.roaming_macs.items():
        to_each = [load(PORT.holds(number)) + goto(TO_PORT.entry) for number in numbers]
        yield Flow(
            DISPATCH, Priority.RESOURCE, match(here, NOT_FOUND, eth_dst=mac), _TO_POSSIBLE_OWNERS + to_each
        )
    if local.uplink.ofport is not None:
        uplink = Attachment(local.uplink.ofport, uplink_vlan(local))
        yield Flow(TO_UPLINK, Priority.RESOURCE, match(here), [_send(uplink)])


def physnet_bridge() -> Iterator[Flow]:
    """Provider VLANs are pushed and popped on the integration bridge, so plain switching is enough."""
    yield Flow(PHYSNET_SWITCHING, Priority.MISS, match(), [NORMAL])
