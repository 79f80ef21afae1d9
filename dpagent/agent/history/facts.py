"""A resource as a set of facts, so that any change is some facts gained and some lost."""

import zlib
from collections.abc import Iterator, Sequence, Set
from itertools import chain, islice
from typing import NamedTuple

from dpagent.agent.history.journal import Event
from dpagent.common.sequences import gone_and_came
from dpagent.common.text import quote
from dpagent.model.resources import FloatingIp, Port, Route, Router, Rule, SecurityGroup, SubPort
from dpagent.model.rule_words import in_yaml
from dpagent.model.store import Store

Facts = Set[object]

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


class _Lists(Set[object]):
    """Facts in long lists. Two versions are compared without hashing each fact."""

    def __init__(self, *lists: Sequence[object]) -> None:
        self._lists = lists

    def __iter__(self) -> Iterator[object]:
        return chain(*self._lists)

    def __len__(self) -> int:
        return sum(map(len, self._lists))

    def __contains__(self, fact: object) -> bool:
        return any(fact in each for each in self._lists)

    def __sub__(self, other: Set[object]) -> Facts:
        assert isinstance(other, _Lists)
        return {fact for gone, _ in map(gone_and_came, self._lists, other._lists) for fact in gone}


def of_router(router: Router) -> Facts:
    words = {f"port {name}" for name in router.port_ids} | (set() if router.enable_snat else {"no SNAT"})
    return _Lists(sorted(words), router.floating_ips, router.routes)


def _words(fact: object, store: Store | None = None) -> str:
    match fact:
        case Rule():
            return f"rule {in_yaml(fact, store)}"
        case SubPort(port_id, tag):
            return f"subport {port_id} on VLAN {tag}"
        case FloatingIp(_, address, port_id, _):
            return f"floating IP {address}" + (f" for port {port_id}" if port_id else "")
        case Route(destination, nexthop):
            return f"route to {destination} by {nexthop}"
    return str(fact)


def _listed(facts: Facts, store: Store | None) -> str:
    more = f" and {len(facts) - _MOST_NAMED:,} more" if len(facts) > _MOST_NAMED else ""
    return ", ".join(sorted(_words(each, store) for each in islice(facts, _MOST_NAMED))) + more


def _digest(facts: Facts) -> int:
    return sum(zlib.crc32(_words(each).encode(errors="replace")) for each in facts)


class Known(NamedTuple):
    """What was last recorded of a resource. Of an earlier agent's record, only the digest is left."""

    digest: int
    facts: Facts | None = None


def compare(known: Known | None, facts: Facts, store: Store | None = None) -> tuple[Known, Event | None, str]:
    """Only the facts that differ are put into words."""
    if known and known.facts is not None:
        gained, lost = facts - known.facts, known.facts - facts
        now = Known(known.digest + _digest(gained) - _digest(lost), facts)
        changes = [
            f"{verb} {_listed(each, store)}" for verb, each in (("gained", gained), ("lost", lost)) if each
        ]
        return now, Event.CHANGED if changes else None, "; ".join(changes)
    now = Known(_digest(facts), facts)
    if known and known.digest == now.digest:
        return now, None, ""
    text = _listed(facts, store) or "nothing"
    if known:
        return now, Event.CHANGED, f"while the agent was away; it now has {text}"
    return now, Event.ADDED, f"it has {text}"
