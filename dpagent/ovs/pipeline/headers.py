"""Names for the kinds of packet that stages tell apart, as arguments to `match`."""

from dpagent.model import protocols
from dpagent.model.resources import Addresses
from dpagent.ovs.actions import whole
from dpagent.ovs.match import FieldValue, Masked

Fields = dict[str, FieldValue]

ETH_SRC, ETH_DST = whole("eth_src_nxm"), whole("eth_dst_nxm")
BROADCAST_MAC = "ff:ff:ff:ff:ff:ff"
GROUP_MAC = Masked(1 << 40, 1 << 40)

IP: dict[int, Fields] = {4: {"eth_type": 0x0800}, 6: {"eth_type": 0x86DD}}
ARP: Fields = {"eth_type": 0x0806}
ARP_REQUEST: Fields = ARP | {"arp_op": 1}
ARP_REPLY_OP = 2
VLAN_TAGS: list[Fields] = [{"eth_type": 0x8100}, {"eth_type": 0x88A8}]
RARP: Fields = {"eth_type": 0x8035}

FRAGMENT: Fields = {"ip_frag": Masked(1, 1)}
NO_FRAGMENT: Fields = {"ip_frag": 0}
LATER_FRAGMENT: Fields = {"ip_frag": 3}


def addressed(end: str, prefix: Addresses) -> Fields:
    """`end` is `src` or `dst`."""
    return IP[prefix.version] | {f"ipv{prefix.version}_{end}": prefix}


def _icmpv6(icmp_type: int) -> Fields:
    return IP[6] | {"ip_proto": protocols.ICMPV6, "icmpv6_type": icmp_type}


def _udp(version: int, **ports: int) -> Fields:
    return IP[version] | {"ip_proto": protocols.UDP, **ports}


MULTICAST_REPORTS = [_icmpv6(131), _icmpv6(132), _icmpv6(143)]
MULTICAST_QUERY = _icmpv6(130)
IGMP: Fields = IP[4] | {"ip_proto": protocols.IGMP}
ROUTER_SOLICIT, ROUTER_ADVERT = _icmpv6(133), _icmpv6(134)
ANY_NEIGHBOUR_ADVERT = _icmpv6(136)
NEIGHBOUR_SOLICIT: Fields = _icmpv6(135) | {"icmpv6_code": 0}
NEIGHBOUR_ADVERT: Fields = ANY_NEIGHBOUR_ADVERT | {"icmpv6_code": 0}

DHCP_REQUEST = {4: _udp(4, udp_src=68, udp_dst=67), 6: _udp(6, udp_src=546, udp_dst=547)}
DHCP_REPLY = {4: _udp(4, udp_src=67, udp_dst=68), 6: _udp(6, udp_src=547, udp_dst=546)}
TO_DHCP_CLIENT = {4: _udp(4, udp_dst=68), 6: _udp(6, udp_dst=546)}

# What a guest needs to get an address and find its neighbours, whatever its rules say.
ESSENTIAL_INGRESS = [ARP, ROUTER_ADVERT, NEIGHBOUR_SOLICIT, NEIGHBOUR_ADVERT, *DHCP_REPLY.values()]
ESSENTIAL_EGRESS = [ARP, RARP, ROUTER_SOLICIT, NEIGHBOUR_SOLICIT, NEIGHBOUR_ADVERT, *DHCP_REQUEST.values()]

# Conntrack's state bits.
_NEW, _RELATED, _REPLY, _INVALID, _TRACKED = 0x01, 0x04, 0x08, 0x10, 0x20


def _valid(present: int = 0, absent: int = 0) -> Fields:
    return {"ct_state": Masked(_TRACKED | present, _TRACKED | _INVALID | present | absent)}


VALID = _valid()
OPENING = _valid(_NEW, absent=_RELATED)
REPLY = _valid(_REPLY)
UNRELATED_REPLY = _valid(_REPLY, absent=_RELATED)
ONWARD = _valid(absent=_REPLY)
RELATED = _valid(_RELATED)
