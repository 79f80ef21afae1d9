"""The tunnel bridge: local VLANs on one side, tunnel ids and peers on the other."""

import functools
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address

from dpagent.model.locality import TunnelPath
from dpagent.model.resources import Address
from dpagent.model.share import LocalSegment, OnSegment, RemotePort
from dpagent.ovs.actions import (
    BACK_TO_SENDER,
    POP_VLAN,
    goto,
    load,
    move,
    output,
    output_to,
    push_vlan,
    set_field,
    whole,
)
from dpagent.ovs.flow import Flow
from dpagent.ovs.match import UNTAGGED, match, tagged
from dpagent.ovs.pipeline import arp
from dpagent.ovs.pipeline.flooding import MOST_PEERS, flood_apart, start_flood
from dpagent.ovs.pipeline.headers import (
    ARP_REQUEST,
    BROADCAST_MAC,
    GROUP_MAC,
    Fields,
)
from dpagent.ovs.pipeline.layout import (
    FOUND,
    PORT,
    REMOTE,
    SEGMENT,
    TUN_ARP_ANSWER,
    TUN_ARP_OWNERS,
    TUN_ARP_SENDER,
    TUN_CLASSIFY,
    TUN_DISPATCH,
    TUN_FLOOD,
    TUN_FORWARD,
    TUN_FROM_TUNNEL,
    TUN_KNOWN_MACS,
    TUN_LEARNT_MACS,
    TUN_PEERS,
    Priority,
)
from dpagent.ovs.pipeline.learning import Place, learn_from_uplink

_FLOOD = [start_flood(TUN_FLOOD)]


def _aim_at(peer: Address) -> bytes:
    return set_field(f"tun_ipv{peer.version}_dst", peer)


@functools.lru_cache(maxsize=2 * MOST_PEERS)
def _send_to(version: int, peer: int, tunnel: int) -> bytes:
    """Each segment asks this for each of its peers, and an address is slow to hash."""
    return _aim_at(IPv4Address(peer) if version == 4 else IPv6Address(peer)) + output(tunnel)


def base() -> Iterator[Flow]:
    # Frames from the patch port have no tunnel source, so they end here too.
    yield Flow(TUN_CLASSIFY, Priority.MISS, match(), [goto(TUN_PEERS)])
    for table in (TUN_PEERS, TUN_FROM_TUNNEL):
        yield Flow(table, Priority.MISS, match(), [])
    yield Flow(
        TUN_FORWARD, Priority.MISS, match(), [goto(TUN_LEARNT_MACS), goto(TUN_KNOWN_MACS), goto(TUN_DISPATCH)]
    )
    yield Flow(TUN_FORWARD, Priority.CLASS, match(eth_dst=GROUP_MAC), _FLOOD)
    yield Flow(TUN_DISPATCH, Priority.MISS, match(), _FLOOD)
    yield from _arp_responder()


def _arp_responder() -> Iterator[Flow]:
    """Answer for remote ports. Probes go on, as do requests from their addresses: gratuitous ones."""
    look_up_sender = [move(arp.SENDER_IP, REMOTE), goto(TUN_ARP_OWNERS), goto(TUN_ARP_SENDER)]
    yield Flow(TUN_FORWARD, Priority.RESOURCE, match(eth_dst=BROADCAST_MAC, **ARP_REQUEST), look_up_sender)
    yield Flow(
        TUN_FORWARD, Priority.EXCEPTION, match(eth_dst=BROADCAST_MAC, **ARP_REQUEST, arp_spa=0), _FLOOD
    )
    yield Flow(TUN_ARP_SENDER, Priority.RESOURCE, match(FOUND), _FLOOD)
    look_up_target = [move(arp.TARGET_IP, REMOTE), goto(TUN_ARP_OWNERS), goto(TUN_ARP_ANSWER)]
    yield Flow(TUN_ARP_SENDER, Priority.CLASS, match(**ARP_REQUEST), look_up_target)
    yield Flow(TUN_ARP_ANSWER, Priority.MISS, match(), _FLOOD)


def peer(address: Address) -> Iterator[Flow]:
    """Accept from a peer and send to it. A MAC learnt behind one that has since gone is flooded again."""
    source, destination = ({f"tun_ipv{address.version}_{end}": address} for end in ("src", "dst"))
    yield Flow(TUN_PEERS, Priority.RESOURCE, match(**source), [goto(TUN_FROM_TUNNEL)])
    yield Flow(TUN_DISPATCH, Priority.RESOURCE, match(FOUND, **destination), [output_to(PORT)])


def from_tunnel(local: OnSegment, path: TunnelPath) -> Fields:
    arrival: Fields = {"in_port": path.tunnel, "tunnel_id": local.segment.segmentation_id or 0}
    return (
        arrival
        if isinstance(local, LocalSegment) and local.is_transparent
        else arrival | {"vlan_vid": UNTAGGED}
    )


def enter_from_tunnel(local: OnSegment, path: TunnelPath, learning: list[bytes]) -> list[bytes]:
    return [load(SEGMENT.holds(local.local_vlan)), *learning, push_vlan(local.local_vlan), output(path.patch)]


def at_the_sending_peer(underlay_version: int) -> Place:
    return [FOUND, (whole(f"tun_ipv{underlay_version}_src"), whole(f"tun_ipv{underlay_version}_dst"))]


def segment(local: LocalSegment, underlay_version: int) -> Iterator[Flow]:
    path, tunnel_id = local.uplink.tunnel, local.segment.segmentation_id
    if path is None or tunnel_id is None:
        return
    here = SEGMENT.holds(local.local_vlan)
    outward = [load(here), load(PORT.holds(path.tunnel)), set_field("tunnel_id", tunnel_id)]
    # A mark left by the host's own rules must not steer the encapsulated packet. But clearing it makes the
    # datapath's flow match on it, which no NIC can.
    outward += [] if path.is_offloaded else [set_field("pkt_mark", 0)]
    from_patch = match(in_port=path.patch, vlan_vid=tagged(local.local_vlan))
    yield Flow(TUN_CLASSIFY, Priority.RESOURCE, from_patch, [POP_VLAN, *outward, goto(TUN_FORWARD)])
    to_peers = [_send_to(underlay_version, int(ip), path.tunnel) for ip in local.flood_peers]
    yield from flood_apart(TUN_FLOOD, here, set_field("tunnel_id", tunnel_id), to_peers)

    place = at_the_sending_peer(underlay_version)
    learning = [learn_from_uplink(TUN_LEARNT_MACS, place, local.local_vlan)]
    inward = enter_from_tunnel(local, path, learning)
    yield Flow(TUN_FROM_TUNNEL, Priority.RESOURCE, match(**from_tunnel(local, path)), inward)

    answer = [*arp.REPLY, push_vlan(local.local_vlan), BACK_TO_SENDER]
    askers: list[Fields] = (
        [{}] if local.arp_askers is None else [{"eth_src": mac} for mac in local.arp_askers]
    )
    for asker in askers:
        yield Flow(TUN_ARP_ANSWER, Priority.RESOURCE, match(here, FOUND, **ARP_REQUEST, **asker), answer)


def remote_port(remote: RemotePort) -> Iterator[Flow]:
    here = SEGMENT.holds(remote.local_vlan)
    location = [load(FOUND), _aim_at(remote.tunnel_ip)]
    yield Flow(TUN_KNOWN_MACS, Priority.RESOURCE, match(here, eth_dst=remote.mac_address), location)
    owner = [load(FOUND), arp.carry(remote.mac_address)]
    for address in remote.arp_addresses:
        yield Flow(TUN_ARP_OWNERS, Priority.RESOURCE, match(here, REMOTE.holds(int(address))), owner)
