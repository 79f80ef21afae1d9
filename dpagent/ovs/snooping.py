"""Reading IGMP and MLD reports, and writing the queries that ask for them. Pure."""

import struct
from collections.abc import Iterator
from ipaddress import ip_address
from typing import Any

from os_ken.lib.packet import ethernet, icmpv6, igmp, ipv4, ipv6, packet

from dpagent.model import protocols
from dpagent.model.resources import Address, derived_mac
from dpagent.model.share import EVERY_GROUP
from dpagent.ovs.pipeline.multicast import GROUPS, LINK_GROUPS

_MAC = derived_mac("querier")
_ROUTER_ALERT = bytes((0x94, 4, 0, 0))
# The kinds of record that are the same in IGMPv3 and MLDv2.
_INCLUDING, _BLOCKING = (igmp.MODE_IS_INCLUDE, igmp.CHANGE_TO_INCLUDE_MODE), igmp.BLOCK_OLD_SOURCES


def _frame(*layers: Any) -> bytes:
    frame = packet.Packet()
    for layer in layers:
        frame.add_protocol(layer)
    frame.serialize()
    return bytes(frame.data)


def _mld_query() -> bytes:
    # The highest address loses every election of a querier.
    ends = {"src": "fe80::ffff:ffff:ffff:ffff", "dst": "ff02::1"}
    query = icmpv6.icmpv6(icmpv6.MLD_LISTENER_QUERY, data=icmpv6.mldv2_query(maxresp=1000))
    # os-ken gets the checksum wrong behind an extension header.
    body = bytes(query.serialize(b"", ipv6.ipv6(nxt=protocols.ICMPV6, **ends)))
    alert = ipv6.hop_opts(protocols.ICMPV6, data=[ipv6.option(5, 2, bytes(2)), ipv6.option(1, 0)])
    header = ipv6.ipv6(nxt=0, hop_limit=1, ext_hdrs=[alert], **ends)
    return _frame(ethernet.ethernet("33:33:00:00:00:01", _MAC, 0x86DD), header, body)


# Guests answer within a second. No querier yields to the address 0.0.0.0, nor takes it for a router.
QUERIES = (
    _frame(
        ethernet.ethernet("01:00:5e:00:00:01", _MAC, 0x0800),
        ipv4.ipv4(
            header_length=6, ttl=1, proto=protocols.IGMP, src="0.0.0.0", dst="224.0.0.1", option=_ROUTER_ALERT
        ),
        igmp.igmpv3_query(maxresp=10),
    ),
    _mld_query(),
)


def _claims(layer: object) -> Iterator[tuple[object, bool]]:
    body = layer.data if isinstance(layer, icmpv6.icmpv6) else layer
    kind = layer.type_ if isinstance(layer, icmpv6.icmpv6) else getattr(layer, "msgtype", None)
    if isinstance(body, igmp.igmpv3_report | icmpv6.mldv2_report):
        for record in body.records:
            yield (
                record.address,
                record.type_ != _BLOCKING and bool(record.srcs or record.type_ not in _INCLUDING),
            )
    elif isinstance(body, igmp.igmp | icmpv6.mld):
        if kind in (igmp.IGMP_TYPE_QUERY, icmpv6.MLD_LISTENER_QUERY):
            yield EVERY_GROUP, True
        else:
            yield body.address, kind not in (igmp.IGMP_TYPE_LEAVE, icmpv6.MLD_LISTENER_DONE)


def read_report(frame: bytes) -> dict[Address, bool]:
    """For each group that is snooped, whether the sender wants any of it. A malformed frame says nothing."""
    try:
        claims = {
            ip_address(str(group)): wants for layer in packet.Packet(frame) for group, wants in _claims(layer)
        }
    except (struct.error, AssertionError, LookupError, TypeError, ValueError):
        return {}
    return {
        group: wants
        for group, wants in claims.items()
        if group == EVERY_GROUP
        or (any(group in each for each in GROUPS) and not any(group in each for each in LINK_GROUPS))
    }
