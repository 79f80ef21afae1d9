"""Who should serve which segment. Pure: it knows neither Neutron nor the database."""

from collections import Counter
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace
from typing import NamedTuple


@dataclass(frozen=True)
class Agent:
    id: str
    host: str
    zone: str | None = None
    # The segments and whole networks bound to it, in all the cloud.
    load: int = 0
    reported_load: int = 0
    # An agent that is neither keeps what it has, and is given no more.
    is_available: bool = True
    is_lost: bool = False


@dataclass(frozen=True)
class Segment:
    id: str
    # The agents whose hosts reach it.
    reached_by: frozenset[str]
    needs_dhcp: bool = True


class Pair(NamedTuple):
    segment: str
    agent: str


@dataclass(frozen=True)
class Network:
    """A routed network is bound segment by segment. Any other is one broadcast domain, and is bound whole."""

    id: str
    segments: tuple[Segment, ...]
    is_routed: bool
    zones: frozenset[str] = frozenset()
    # Neutron's own bindings. On a routed network they are kept equal to the agents in `bound`.
    agents: frozenset[str] = frozenset()
    bound: frozenset[Pair] = frozenset()
    # What an administrator took apart.
    removed: frozenset[Pair] = frozenset()

    def all_pairs(self, agent: str) -> frozenset[Pair]:
        return frozenset(Pair(segment.id, agent) for segment in self.segments)

    def reached_pairs(self, agent: str) -> frozenset[Pair]:
        return frozenset(Pair(each.id, agent) for each in self.segments if agent in each.reached_by)

    def hosted(self) -> frozenset[Pair]:
        if self.is_routed:
            return self.bound
        return frozenset(
            pair for agent in self.agents for pair in self.reached_pairs(agent) or self.all_pairs(agent)
        )

    def binding(self, pairs: Set[Pair]) -> "Network":
        agents = {pair.agent for pair in pairs}
        if self.is_routed:
            return replace(self, agents=self.agents | agents, bound=self.bound | pairs)
        return replace(self, agents=self.agents | agents)

    def unbinding(self, pairs: Set[Pair]) -> "Network":
        if not self.is_routed:
            return replace(self, agents=self.agents - {pair.agent for pair in pairs})
        bound = self.bound - pairs
        return replace(self, agents=frozenset(pair.agent for pair in bound), bound=bound)

    def added_by_hand(self, pairs: Set[Pair]) -> "Network":
        return replace(self.binding(pairs), removed=self.removed - self._widened(pairs))

    def removed_by_hand(self, pairs: Set[Pair]) -> "Network":
        return replace(self.unbinding(pairs), removed=self.removed | self._widened(pairs))

    def _widened(self, pairs: Set[Pair]) -> Set[Pair]:
        return pairs if self.is_routed else {each for pair in pairs for each in self.all_pairs(pair.agent)}


def adopt(network: Network) -> Network:
    """Take in what happened without us: Neutron's own bindings, and segments or subnets coming and going."""
    segments = {segment.id for segment in network.segments}
    removed = frozenset(pair for pair in network.removed if pair.segment in segments)
    if not network.is_routed:
        removed = frozenset(pair for pair in removed if pair.agent not in network.agents)
        return replace(network, bound=frozenset(), removed=removed)
    bound = {pair for pair in network.bound if pair.segment in segments and pair.agent in network.agents}
    for newcomer in network.agents - {pair.agent for pair in network.bound}:
        bound |= network.reached_pairs(newcomer)
    agents = frozenset(pair.agent for pair in bound)
    return replace(network, agents=agents, bound=frozenset(bound), removed=removed - bound)


class _Domain(NamedTuple):
    """What one DHCP server covers."""

    network: str
    segments: tuple[str, ...]
    reached_by: frozenset[str]
    needs_dhcp: bool

    def pairs(self, agents: Iterable[str]) -> set[Pair]:
        return {Pair(segment, agent) for agent in agents for segment in self.segments}


def _domains(network: Network) -> list[_Domain]:
    groups: list[tuple[Segment, ...]]
    if network.is_routed:
        groups = [(segment,) for segment in network.segments]
    else:
        groups = [network.segments] if network.segments else []
    return [
        _Domain(
            network.id,
            tuple(segment.id for segment in group),
            frozenset(agent for segment in group for agent in segment.reached_by),
            any(segment.needs_dhcp for segment in group),
        )
        for group in groups
    ]


def schedule(networks: Iterable[Network], agents: Mapping[str, Agent], wanted: int) -> dict[str, Network]:
    """Bring each domain of the adopted networks up to `wanted` agents. A sound binding is never moved."""
    result = {network.id: network for network in networks}
    added: Counter[str] = Counter()
    domains = [domain for network in result.values() for domain in _domains(network)]
    # Those with the least choice go first, so that the others can even out the load.
    for domain in sorted(domains, key=lambda domain: (len(domain.reached_by), domain.segments)):
        network = result[domain.network]
        serving = set(network.agents)
        if network.is_routed:
            serving = {agent for agent in serving if Pair(domain.segments[0], agent) in network.bound}
        leaving = serving - domain.reached_by if network.is_routed else set()
        lost = sorted(agent for agent in serving - leaving if agents[agent].is_lost)
        sound = [agents[agent] for agent in serving - leaving - set(lost)]
        needed = wanted if domain.needs_dhcp else 0
        if len(sound) < needed:
            candidates = [each for each in _candidates(network, domain, agents) if each.id not in serving]
            chosen = _choose(candidates, sound, needed - len(sound), added)
            added.update(agent.id for agent in chosen)
            sound += chosen
            network = network.binding(domain.pairs(agent.id for agent in chosen))
        # A lost agent stays until another takes its place: it may be cut off from us, and still serving.
        leaving.update(lost[max(needed - len(sound), 0) :])
        result[network.id] = network.unbinding(domain.pairs(leaving)) if leaving else network
    return result


def _candidates(network: Network, domain: _Domain, agents: Mapping[str, Agent]) -> list[Agent]:
    reaching = [agents[agent] for agent in domain.reached_by]
    hinted = [agent for agent in reaching if not network.zones or agent.zone in network.zones]
    # The hints are the whole network's. A segment that lies outside them all still needs a server.
    return [
        agent
        for agent in (reaching if network.is_routed and not hinted else hinted)
        if agent.is_available and network.removed.isdisjoint(domain.pairs([agent.id]))
    ]


def _choose(candidates: list[Agent], serving: list[Agent], count: int, added: Counter[str]) -> list[Agent]:
    zones = Counter(agent.zone for agent in serving)

    def rank(agent: Agent) -> tuple[int, int, int, str]:
        # A report lags behind the bindings, but may count ports or subnets (dhcp_load_type).
        load = agent.load + added[agent.id]
        return zones[agent.zone], max(load, agent.reported_load), load, agent.host

    chosen: list[Agent] = []
    while candidates and len(chosen) < count:
        best = min(candidates, key=rank)
        candidates = [agent for agent in candidates if agent is not best]
        zones[best.zone] += 1
        chosen.append(best)
    return chosen
