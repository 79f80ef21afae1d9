"""A resource as a set of facts, so that any change is some facts gained and some lost."""

import heapq
import json
import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from dpagent.agent.history.journal import Event
from dpagent.common.text import quote
from dpagent.model.format.canonical import rule_fields
from dpagent.model.resources import FloatingIp, Port, Route, Router, Rule, SecurityGroup, SubPort

Facts = frozenset[object]

_MOST_NAMED = 20


def of_port(port: Port) -> Facts:
    def each() -> Iterator[object]:
        yield f"network {port.network}"
        yield f"host {port.host or 'none'}"
        yield f"MAC {port.mac_address}"
        yield from (f"address {address}" for address in port.fixed_ips)
        yield from (f"security group {group}" for group in port.security_groups or ())
        yield from (f"address pair {prefix} {mac}" for prefix, mac in port.allowed_address_pairs)
        yield from (f"DHCP option {name} {quote(value)}" for name, value, _ in port.extra_dhcp_opts)
        yield from port.sub_ports
        yield port.security_groups is None and "no filtering"
        yield not port.port_security_enabled and "no port security"
        yield port.qos_policy_id and f"QoS policy {port.qos_policy_id}"
        yield port.name and f"name {quote(port.name)}"

    return frozenset(filter(None, each()))


def of_group(group: SecurityGroup) -> Facts:
    return group.rules if group.stateful else group.rules | {"stateless"}


def of_router(router: Router) -> Facts:
    ports = (f"port {name}" for name in router.port_ids)
    return frozenset(
        [*ports, *router.floating_ips, *router.routes, *(() if router.enable_snat else ["no SNAT"])]
    )


def _words(fact: object) -> str:
    match fact:
        case Rule():
            return "rule " + json.dumps(rule_fields(fact)).replace('"', "")
        case SubPort(port_id, tag):
            return f"subport {port_id} on VLAN {tag}"
        case FloatingIp(_, address, port_id, _):
            return f"floating IP {address}" + (f" for port {port_id}" if port_id else "")
        case Route(destination, nexthop):
            return f"route to {destination} by {nexthop}"
    return str(fact)


def _listed(words: Collection[str]) -> str:
    more = f" and {len(words) - _MOST_NAMED:,} more" if len(words) > _MOST_NAMED else ""
    return ", ".join(heapq.nsmallest(_MOST_NAMED, words)) + more


def _digest(words: Iterable[str]) -> int:
    return sum(zlib.crc32(each.encode(errors="replace")) for each in words)


class Known(NamedTuple):
    """What was last recorded of a resource. Of an earlier agent's record, only the digest is left."""

    digest: int
    facts: Facts | None = None


def compare(known: Known | None, facts: Facts) -> tuple[Known, Event | None, str]:
    """Only the facts that differ are put into words."""
    if known and known.facts is not None:
        gained, lost = ([*map(_words, each)] for each in (facts - known.facts, known.facts - facts))
        text = "; ".join(
            f"{verb} {_listed(each)}" for verb, each in (("gained", gained), ("lost", lost)) if each
        )
        return (
            Known(known.digest + _digest(gained) - _digest(lost), facts),
            Event.CHANGED if text else None,
            text,
        )
    words = [*map(_words, facts)]
    now, text = Known(_digest(words), facts), _listed(words) or "nothing"
    if known is None:
        return now, Event.ADDED, f"it has {text}"
    event = None if known.digest == now.digest else Event.CHANGED
    return now, event, f"while the agent was away; it now has {text}"
