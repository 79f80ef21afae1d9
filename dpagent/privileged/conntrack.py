"""Ending tracked connections in the calling thread's namespace. For use inside verbs."""

import contextlib
import socket
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from ipaddress import ip_address, ip_network
from typing import Any

from dpagent.privileged import daemons

_Selection = dict[str, Any]
# What the kernel is asked to compare in each connection's first packet.
_Filter = tuple[tuple[str, object], ...]

_SEEN_REPLY = 0x2
_FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
_PLACES = "source", "destination", "translated_source", "translated_destination"
# For each filter, the kernel walks its whole table. That costs as much as reading some dozens of entries.
_ENTRIES_WORTH_A_FILTER = 30


def _parsed(selection: Mapping[str, Any]) -> _Selection:
    places = {name: ip_network(selection[name]) for name in _PLACES if name in selection}
    leaves = {"leaves": list(map(ip_network, selection["leaves"]))} if "leaves" in selection else {}
    return {**selection, **places, **leaves}


def _versions(selection: _Selection) -> set[int]:
    return {selection[name].version for name in _PLACES if name in selection} or (
        {4} if "leaves" in selection else {4, 6}
    )


def _filter(selection: _Selection) -> _Filter:
    """Only IPv4, and only the first packet: some kernels compare the rest wrongly. Before 5.8, all come."""
    fields: list[tuple[str, object]] = [
        (field, str(place[0]))
        for field, name in (("saddr", "source"), ("daddr", "destination"))
        if (place := selection.get(name)) and place.version == 4 and place.num_addresses == 1
    ]
    low, high = selection.get("destination_ports", (0, None))
    if fields and low == high and selection.get("protocol") in (socket.IPPROTO_TCP, socket.IPPROTO_UDP):
        fields += [("proto", selection["protocol"]), ("dport", low)]
    return tuple(fields)


def _holds(name: str, wanted: Any, value: Any) -> bool:
    if name.endswith("_ports"):
        return value is not None and bool(wanted[0] <= value <= wanted[1])
    if name == "protocol" and wanted == socket.IPPROTO_ICMP:
        return value in (socket.IPPROTO_ICMP, socket.IPPROTO_ICMPV6)
    if name == "leaves":
        return not any(value in each for each in wanted)
    return bool(value in wanted if name in _PLACES else wanted == value)


def _chosen(table: Any, narrowing: _Filter, selections: Sequence[_Selection]) -> Iterator[Any]:
    from pyroute2.netlink.nfnetlink.nfctsocket import NFCTAttrTuple

    for entry in table.dump_entries(tuple_orig=NFCTAttrTuple(**dict(narrowing)) if narrowing else None):
        first, reply = entry.tuple_orig, entry.tuple_reply
        facts = {
            "protocol": first.proto,
            "source": ip_address(first.saddr),
            "destination": (destination := ip_address(first.daddr)),
            "source_ports": first.sport,
            "destination_ports": first.dport,
            "translated_source": ip_address(reply.daddr),
            "translated_destination": ip_address(reply.saddr),
            "translated_destination_ports": reply.sport,
            "is_dnat": (first.daddr, first.dport) != (reply.saddr, reply.sport),
            "is_snat": (first.saddr, first.sport) != (reply.daddr, reply.dport),
            "is_answered": bool(entry.status & _SEEN_REPLY),
            "leaves": destination,
        }
        if any(
            all(_holds(name, wanted, facts[name]) for name, wanted in each.items()) for each in selections
        ):
            yield first


def end(selections: Sequence[Mapping[str, Any]]) -> None:
    from pyroute2 import Conntrack, NetlinkError

    parsed = list(map(_parsed, selections))
    # Even for a namespace that has none, the kernel would walk the table that all share.
    if daemons.read_proc("sys/net/netfilter/nf_conntrack_count").strip() == b"0":
        return
    for version, family in _FAMILIES.items():
        if not (own := [each for each in parsed if version in _versions(each)]):
            continue
        groups: defaultdict[_Filter, list[_Selection]] = defaultdict(list)
        for each in own:
            groups[_filter(each)].append(each)
        with Conntrack(nfgen_family=family) as table:
            is_worth_it = () not in groups and len(groups) * _ENTRIES_WORTH_A_FILTER < table.count()
            for narrowing, group in groups.items() if is_worth_it else [((), own)]:
                for first in list(_chosen(table, narrowing, group)):
                    # It may have ended by itself.
                    with contextlib.suppress(NetlinkError):
                        table.entry("del", tuple_orig=first)
