"""What a chain is, and which sets of chains can't work."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from ipaddress import IPv4Network, IPv6Network
from typing import NamedTuple

from dpagent.extensions.api import Location

Prefix = IPv4Network | IPv6Network
Locate = Callable[[str], Location | None]


class End(NamedTuple):
    """One end of a connection. None is any."""

    prefix: Prefix | None = None
    ports: range | None = None

    def overlaps(self, other: "End") -> bool:
        if self.prefix and other.prefix and not self.prefix.overlaps(other.prefix):
            return False
        if self.ports and other.ports:
            return self.ports[0] <= other.ports[-1] and other.ports[0] <= self.ports[-1]
        return True


class Traffic(NamedTuple):
    versions: tuple[int, ...]
    protocol: int | None
    source: End
    destination: End

    def replies(self) -> "Traffic":
        return self._replace(source=self.destination, destination=self.source)

    def overlaps(self, other: "Traffic") -> bool:
        return (
            not set(self.versions).isdisjoint(other.versions)
            and (None in (self.protocol, other.protocol) or self.protocol == other.protocol)
            and self.source.overlaps(other.source)
            and self.destination.overlaps(other.destination)
        )


class Pair(NamedTuple):
    """The ports of one instance of a service."""

    ingress: str
    egress: str


class Hop(NamedTuple):
    pairs: tuple[Pair, ...]
    is_routed: bool
    # Its place in the chain, from 1, whichever way the traffic goes.
    number: int


class Leg(NamedTuple):
    """One direction of a chain, with its hops and their ports in the order that the traffic meets them."""

    chain: str
    source: str
    is_reply: bool
    traffic: Traffic
    hops: tuple[Hop, ...]
    may_bypass: bool

    @property
    def exits(self) -> set[str]:
        return {pair.egress for hop in self.hops for pair in hop.pairs}


class Chain(NamedTuple):
    name: str
    source: str
    traffic: Traffic
    hops: tuple[Hop, ...]
    is_symmetric: bool
    may_bypass: bool

    @property
    def hop_ports(self) -> list[str]:
        return [port for hop in self.hops for pair in hop.pairs for port in dict.fromkeys(pair)]

    def legs(self) -> Iterator[Leg]:
        yield Leg(self.name, self.source, False, self.traffic, self.hops, self.may_bypass)
        if self.is_symmetric:
            hops = tuple(
                hop._replace(pairs=tuple(Pair(pair.egress, pair.ingress) for pair in hop.pairs))
                for hop in reversed(self.hops)
            )
            yield Leg(self.name, self.source, True, self.traffic.replies(), hops, self.may_bypass)


def faults(chains: Mapping[str, Chain]) -> Iterator[tuple[str, str]]:
    """The chains that would loop or be mistaken for another, wherever their ports are, each with why."""
    sources = {chain.source: name for name, chain in chains.items()}
    roles: dict[str, tuple[str, frozenset[str], bool]] = {}
    for name, chain in chains.items():
        ports = chain.hop_ports
        for port in dict.fromkeys(ports):
            if ports.count(port) > 1:
                yield name, f"it would loop, since it passes port {port!r} twice; use each port in one hop"
            if port in sources:
                whose = "its source" if port == chain.source else f"the source of chain {sources[port]!r}"
                yield name, f"it would loop, since port {port!r} is both a hop and {whose}; use another port"
        for hop in chain.hops:
            for pair in hop.pairs:
                role = frozenset(pair), hop.is_routed
                for port in dict.fromkeys(pair):
                    other, *its_role = roles.setdefault(port, (name, *role))
                    if other != name and tuple(its_role) != role:
                        yield name, f"port {port!r} is in a different hop in chain {other!r}; make them alike"
    for earlier, later in _meeting(chains):
        if why := _confusion(chains[earlier], chains[later]):
            yield later, why


def _meeting(chains: Mapping[str, Chain]) -> Iterator[tuple[str, str]]:
    """Each two chains that have one source, or that leave one port in opposite directions."""
    by_source: defaultdict[str, list[str]] = defaultdict(list)
    by_exit: defaultdict[tuple[str, bool], list[str]] = defaultdict(list)
    for name, chain in chains.items():
        exits = [(port, leg.is_reply) for leg in chain.legs() for port in sorted(leg.exits)]
        opposed = (other for port, is_reply in exits for other in by_exit[port, not is_reply])
        yield from ((earlier, name) for earlier in dict.fromkeys((*by_source[chain.source], *opposed)))
        by_source[chain.source].append(name)
        for each in exits:
            by_exit[each].append(name)


def _confusion(first: Chain, second: Chain) -> str | None:
    if first.source == second.source:
        if first.traffic.overlaps(second.traffic):
            return f"chain {first.name!r} takes some of the same traffic; narrow one of the classifiers"
        return None
    for one, other in itertools.product(first.legs(), second.legs()):
        shared = one.exits & other.exits
        if shared and one.is_reply != other.is_reply and one.traffic.overlaps(other.traffic):
            return (
                f"it would loop, since at port {min(shared)!r} the replies of one of it and chain "
                f"{first.name!r} look like the other's traffic; narrow a classifier, or use two-port hops"
            )
    return None


def twins(chains: Mapping[str, Chain], locate: Locate) -> Iterator[tuple[str, str]]:
    """A shared hop tells its sources apart by their MACs, which two networks may both have."""
    seen: dict[tuple[str, str], str] = {}
    for name, chain in chains.items():
        source = locate(chain.source)
        for port in chain.hop_ports if source else ():
            assert source
            if (other := seen.setdefault((port, source.mac_address), chain.source)) != chain.source:
                yield name, f"ports {chain.source!r} and {other!r} share a MAC and the hop at {port!r}"
                break


def misplacement(chain: Chain, hop: Hop, pair: Pair, locate: Locate) -> str | None:
    source, ingress, egress = map(locate, (chain.source, *pair))
    if not (ingress and egress):
        return None
    if ingress.host and egress.host and ingress.host != egress.host:
        return f"ports {pair.ingress} and {pair.egress} are on different hosts"
    if hop.is_routed and source and {ingress.network_id, egress.network_id} != {source.network_id}:
        return f"the ports of a routed hop must be on network {source.network_id}, as {chain.source} is"
    return None
