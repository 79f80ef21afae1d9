"""Ending tracked connections in the calling thread's namespace. For use inside verbs."""

import contextlib
from collections.abc import Mapping, Sequence
from ipaddress import ip_address, ip_network
from typing import Any

_SEEN_REPLY = 0x2


def _holds(name: str, wanted: Any, value: Any) -> bool:
    if name.endswith("_ports"):
        return value is not None and bool(wanted[0] <= value <= wanted[1])
    if name == "leaves":
        return not any(ip_address(value) in ip_network(each) for each in wanted)
    if name.endswith(("source", "destination")):
        return ip_address(value) in ip_network(wanted)
    return bool(wanted == value)


def end(selections: Sequence[Mapping[str, Any]]) -> None:
    from pyroute2 import Conntrack, NetlinkError

    with Conntrack() as table:
        for entry in list(table.dump_entries()):
            first, reply = entry.tuple_orig, entry.tuple_reply
            facts = {
                "protocol": first.proto,
                "source": first.saddr,
                "destination": first.daddr,
                "source_ports": first.sport,
                "destination_ports": first.dport,
                "translated_source": reply.daddr,
                "translated_destination": reply.saddr,
                "translated_destination_ports": reply.sport,
                "is_dnat": (first.daddr, first.dport) != (reply.saddr, reply.sport),
                "is_snat": (first.saddr, first.sport) != (reply.daddr, reply.dport),
                "is_answered": bool(entry.status & _SEEN_REPLY),
                "leaves": first.daddr,
            }
            if any(
                all(_holds(name, wanted, facts[name]) for name, wanted in each.items()) for each in selections
            ):
                # It may have ended by itself.
                with contextlib.suppress(NetlinkError):
                    table.entry("del", tuple_orig=first)
