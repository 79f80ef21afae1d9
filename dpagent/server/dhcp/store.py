"""Reading the scheduler's inputs and writing its result, each in a fixed number of statements."""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from neutron.agent.common.utils import is_agent_down
from neutron.db import models_v2
from neutron.db.models.agent import Agent as AgentRow
from neutron.db.models.segment import NetworkSegment
from neutron.db.network_dhcp_agent_binding.models import NetworkDhcpAgentBinding as NetworkBinding
from neutron_lib import constants
from neutron_lib.context import Context
from oslo_config import cfg
from sqlalchemy import orm

from dpagent.server import hosts
from dpagent.server.dhcp.plan import Network, Pair, Segment
from dpagent.server.tables import SchedulerTurn, SegmentBinding


@dataclass(frozen=True)
class DhcpAgent:
    id: str
    host: str
    binary: str
    topic: str
    zone: str | None
    reported_load: int
    is_enabled: bool
    is_alive: bool


@dataclass(frozen=True)
class Snapshot:
    agents: dict[str, DhcpAgent]
    networks: dict[str, Network]
    # For each network, the number that each agent has in Neutron's own table.
    indices: dict[str, dict[str, int]]


def take_turn(context: Context) -> None:
    """Must come first in its transaction, so that the reads that follow see the previous writer's work."""
    context.session.execute(sa.update(SchedulerTurn.__table__).values(turn=SchedulerTurn.turn + 1))


def read(context: Context, network_ids: Collection[str] | None, only_host: str | None = None) -> Snapshot:
    """None stands for all networks, or all hosts."""

    def by_network(key: Any, *columns: Any, where: Any = True) -> defaultdict[str, list[Any]]:
        query = sa.select(key, *columns).where(where)
        rows = defaultdict(list)
        for row in context.session.execute(
            query if network_ids is None else query.where(key.in_(network_ids))
        ):
            rows[row[0]].append(row)
        return rows

    agents, reaching = _read_agents(context, only_host)
    subnet, segment = models_v2.Subnet, NetworkSegment
    subnets = by_network(subnet.network_id, subnet.segment_id, subnet.enable_dhcp)
    segments = by_network(
        segment.network_id,
        segment.id,
        segment.network_type,
        segment.physical_network,
        where=~segment.is_dynamic,
    )
    whole = by_network(NetworkBinding.network_id, NetworkBinding.dhcp_agent_id, NetworkBinding.binding_index)
    pairs = by_network(
        SegmentBinding.network_id,
        SegmentBinding.segment_id,
        SegmentBinding.agent_id,
        SegmentBinding.is_removed,
    )
    networks, indices = {}, {}
    for name, [row] in by_network(models_v2.Network.id, models_v2.Network.availability_zone_hints).items():
        # With no subnet yet, several segments are taken for a routed network in the making.
        is_routed = (
            any(each.segment_id for each in subnets[name]) if subnets[name] else len(segments[name]) > 1
        )
        with_dhcp = {each.segment_id for each in subnets[name] if each.enable_dhcp}
        indices[name] = {each.dhcp_agent_id: each.binding_index for each in whole[name]}
        networks[name] = Network(
            name,
            tuple(
                Segment(
                    each.id,
                    reaching.get((each.network_type, each.physical_network), frozenset()),
                    each.id in with_dhcp if is_routed else bool(with_dhcp),
                )
                for each in segments[name]
            ),
            is_routed,
            frozenset(json.loads(row.availability_zone_hints or "[]") or cfg.CONF.default_availability_zones),
            frozenset(indices[name]),
            frozenset(Pair(each.segment_id, each.agent_id) for each in pairs[name] if not each.is_removed),
            frozenset(Pair(each.segment_id, each.agent_id) for each in pairs[name] if each.is_removed),
        )
    return Snapshot(agents, networks, indices)


def _read_agents(
    context: Context, host: str | None
) -> tuple[dict[str, DhcpAgent], dict[object, frozenset[str]]]:
    """The DHCP agents, and for each network type and physnet those whose host reaches it."""
    wiring = orm.aliased(AgentRow)
    query = (
        sa.select(AgentRow.__table__, wiring.configurations.label("wiring"))
        .outerjoin(wiring, (wiring.host == AgentRow.host) & (wiring.agent_type == constants.AGENT_TYPE_OVS))
        .where(AgentRow.agent_type == constants.AGENT_TYPE_DHCP)
    )
    agents, reaching = {}, defaultdict(set)
    for row in context.session.execute(query.where(AgentRow.host == host) if host else query):
        agents[row.id] = DhcpAgent(
            row.id,
            row.host,
            row.binary,
            row.topic,
            row.availability_zone,
            row.load,
            row.admin_state_up,
            not is_agent_down(row.heartbeat_timestamp),
        )
        for kind in hosts.reach(json.loads(row.wiring)) if row.wiring else ():
            reaching[kind].add(row.id)
    return agents, {kind: frozenset(ids) for kind, ids in reaching.items()}


def read_loads(context: Context) -> Counter[str]:
    """Each bound segment counts once, and so does each network that is bound whole."""
    its_segments = (
        (SegmentBinding.network_id == NetworkBinding.network_id)
        & (SegmentBinding.agent_id == NetworkBinding.dhcp_agent_id)
        & ~SegmentBinding.is_removed
    )
    query = (
        sa.select(NetworkBinding.dhcp_agent_id, sa.func.count())
        .outerjoin(SegmentBinding, its_segments)
        .group_by(NetworkBinding.dhcp_agent_id)
    )
    return Counter(dict(context.session.execute(query).all()))


def networks_of(context: Context, agent_id: str) -> list[str]:
    query = sa.select(NetworkBinding.network_id).where(NetworkBinding.dhcp_agent_id == agent_id)
    return list(context.session.scalars(query))


def write(context: Context, before: Snapshot, changed: Iterable[Network]) -> None:
    old_pairs, new_pairs, old_agents, new_agents = [], [], [], []
    for network in changed:
        had, has = _pair_rows(before.networks[network.id]), _pair_rows(network)
        old_pairs += [pair for pair, _ in had.items() - has.items()]
        new_pairs += [
            {"segment_id": segment, "agent_id": agent, "network_id": network.id, "is_removed": is_removed}
            for (segment, agent), is_removed in sorted(has.items() - had.items())
        ]
        indices = before.indices[network.id]
        old_agents += [(network.id, agent) for agent in indices.keys() - network.agents]
        taken = {index for agent, index in indices.items() if agent in network.agents}
        vacant = (index for index in itertools.count(1) if index not in taken)
        new_agents += [
            {"network_id": network.id, "dhcp_agent_id": agent, "binding_index": next(vacant)}
            for agent in sorted(network.agents - indices.keys())
        ]
    _replace_rows(context, (SegmentBinding.segment_id, SegmentBinding.agent_id), old_pairs, new_pairs)
    _replace_rows(context, (NetworkBinding.network_id, NetworkBinding.dhcp_agent_id), old_agents, new_agents)


def _pair_rows(network: Network) -> dict[Pair, bool]:
    return dict.fromkeys(network.bound, False) | dict.fromkeys(network.removed, True)


def _replace_rows(
    context: Context,
    key: tuple[Any, Any],
    old: Collection[tuple[str, str]],
    new: Collection[Mapping[str, object]],
) -> None:
    table = key[0].table
    if old:
        context.session.execute(sa.delete(table).where(sa.tuple_(*key).in_([tuple(each) for each in old])))
    if new:
        context.session.execute(sa.insert(table), new)
