"""What an administrator asks of the DHCP bindings, by segment or by network."""

from collections.abc import Callable

from neutron.db.agentschedulers_db import services_available
from neutron_lib import constants, exceptions
from neutron_lib.api import attributes
from neutron_lib.context import Context
from neutron_lib.db import api as db_api
from neutron_lib.exceptions import dhcpagentscheduler as stock_errors
from neutron_lib.plugins import directory

from dpagent.server import errors
from dpagent.server.dhcp import plan, scheduling, store
from dpagent.server.hosts import Record


def list_segments(context: Context, agent_id: str) -> list[Record]:
    directory.get_plugin().get_agent(context, agent_id)
    with db_api.CONTEXT_READER.using(context):
        networks = store.read(context, store.networks_of(context, agent_id)).networks.values()
    ids = [pair.segment for each in networks for pair in plan.adopt(each).hosted() if pair.agent == agent_id]
    segments = directory.get_plugin("segments").get_segments(context, filters={"id": ids}) if ids else []
    visible = {key for key, spec in attributes.RESOURCES["segments"].items() if spec.get("is_visible")}
    return [{key: each[key] for key in each if key in visible} for each in segments]


def list_agents(context: Context, segment_id: str) -> list[Record]:
    network_id = _network_of(context, segment_id)
    with db_api.CONTEXT_READER.using(context):
        networks = store.read(context, [network_id]).networks.values()
    ids = [
        pair.agent for each in networks for pair in plan.adopt(each).hosted() if pair.segment == segment_id
    ]
    return list(directory.get_plugin().get_agents(context, filters={"id": ids})) if ids else []


def segments_on_host(context: Context, network_id: str, host: str) -> set[str]:
    with db_api.CONTEXT_READER.using(context):
        snapshot = store.read(context, [network_id], only_host=host)
    networks = snapshot.networks.values()
    return {
        pair.segment
        for each in networks
        for pair in plan.adopt(each).hosted()
        if pair.agent in snapshot.agents
    }


def add_segment(context: Context, agent_id: str, segment_id: str) -> None:
    _check_can_host(context, agent_id)
    pair = plan.Pair(segment_id, agent_id)

    def add(network: plan.Network) -> plan.Network:
        if pair in network.hosted():
            raise errors.SegmentHostedByDhcpAgent(agent_id=agent_id, segment_id=segment_id)
        if pair not in network.reached_pairs(agent_id):
            raise errors.SegmentNotReachedByDhcpAgent(agent_id=agent_id, segment_id=segment_id)
        return network.added_by_hand({pair})

    _edit(_network_of(context, segment_id), add)


def remove_segment(context: Context, agent_id: str, segment_id: str) -> None:
    directory.get_plugin().get_agent(context, agent_id)
    network_id, pair = _network_of(context, segment_id), plan.Pair(segment_id, agent_id)

    def remove(network: plan.Network) -> plan.Network:
        if pair not in network.hosted():
            raise errors.SegmentNotHostedByDhcpAgent(agent_id=agent_id, segment_id=segment_id)
        return network.removed_by_hand({pair})

    _edit(network_id, remove)
    scheduling.reconcile([network_id])


def add_network(context: Context, agent_id: str, network_id: str) -> None:
    directory.get_plugin().get_network(context, network_id)
    _check_can_host(context, agent_id)

    def add(network: plan.Network) -> plan.Network:
        pairs = network.reached_pairs(agent_id) if network.is_routed else network.all_pairs(agent_id)
        if not pairs:
            raise errors.NetworkNotReachedByDhcpAgent(agent_id=agent_id, network_id=network_id)
        if pairs <= network.bound if network.is_routed else agent_id in network.agents:
            raise stock_errors.NetworkHostedByDHCPAgent(agent_id=agent_id, network_id=network_id)
        return network.added_by_hand(pairs)

    _edit(network_id, add)


def remove_network(context: Context, agent_id: str, network_id: str) -> None:
    """No other agent is picked before the next round, so that a script may add the one it wants."""
    directory.get_plugin().get_agent(context, agent_id)
    not_hosted = stock_errors.NetworkNotHostedByDhcpAgent(agent_id=agent_id, network_id=network_id)

    def remove(network: plan.Network) -> plan.Network:
        if agent_id not in network.agents:
            raise not_hosted
        return network.removed_by_hand(network.all_pairs(agent_id))

    try:
        _edit(network_id, remove)
    except exceptions.NetworkNotFound:
        # As Neutron answers.
        raise not_hosted from None


def _network_of(context: Context, segment_id: str) -> str:
    return str(directory.get_plugin("segments").get_segment(context, segment_id)["network_id"])


def _check_can_host(context: Context, agent_id: str) -> None:
    agent = directory.get_plugin().get_agent(context, agent_id)
    if agent["agent_type"] != constants.AGENT_TYPE_DHCP or not services_available(agent["admin_state_up"]):
        raise stock_errors.InvalidDHCPAgent(id=agent_id)


def _edit(network_id: str, edit: Callable[[plan.Network], plan.Network]) -> None:
    def decide(context: Context, snapshot: store.Snapshot) -> dict[str, plan.Network]:
        if network_id not in snapshot.networks:
            raise exceptions.NetworkNotFound(net_id=network_id)
        return {network_id: edit(plan.adopt(snapshot.networks[network_id]))}

    scheduling.change([network_id], decide)
