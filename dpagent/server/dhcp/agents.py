"""Telling DHCP agents, ours and Neutron's, what they serve. It takes only messages that Neutron has."""

import contextlib
from collections.abc import Mapping, Set

import oslo_messaging
from neutron.common.utils import get_dhcp_agent_device_id
from neutron.db.agentschedulers_db import services_available
from neutron_lib import constants, exceptions, rpc
from neutron_lib.context import Context
from neutron_lib.plugins import directory

from dpagent.server.dhcp import plan
from dpagent.server.dhcp.store import DhcpAgent
from dpagent.server.hosts import Record

# Neutron's agent sorts its queue by priority. With one for all, a removal and an addition keep their order.
_PRIORITY = 0


def announce(context: Context, old: plan.Network, new: plan.Network, agents: Mapping[str, DhcpAgent]) -> None:
    had, has = plan.adopt(old).hosted(), new.hosted()
    changes = [
        (agents[name], name in new.agents, {pair.segment for pair in had - has if pair.agent == name})
        for name in sorted({pair.agent for pair in had ^ has} | (old.agents ^ new.agents))
    ]
    # Ports first, so that a successor finds its predecessor's.
    for agent, stays, lost in changes:
        if lost or not stays:
            _reserve_ports(context, new.id, agent.host, lost if stays else None)
    for agent, stays, lost in changes:
        # A dead agent asks for everything when it is back, and a queued message would be stale by then.
        if not agent.is_alive:
            continue
        # Neutron's agent can only drop a network whole.
        if not stays or (lost and agent.binary != "dpagent"):
            _cast(context, agent, "network_delete_end", {"network_id": new.id})
        if stays and services_available(agent.is_enabled):
            _cast(context, agent, "network_create_end", {"network": {"id": new.id}})


def _cast(context: Context, agent: DhcpAgent, method: str, payload: Record) -> None:
    client = rpc.get_client(oslo_messaging.Target(topic=agent.topic, server=agent.host, version="1.0"))
    client.cast(context, method, payload=payload | {"priority": _PRIORITY})


def _reserve_ports(context: Context, network_id: str, host: str, segment_ids: Set[str] | None) -> None:
    """The next server takes the port over, so guests can renew their leases at the same address."""
    core = directory.get_plugin()
    filters = {"network_id": [network_id], "device_owner": [constants.DEVICE_OWNER_DHCP]}
    ports = core.get_ports(context, filters=filters | {"binding:host_id": [host]})
    if ports and segment_ids is not None:
        subnets = {
            each["id"] for each in core.get_subnets(context, filters={"segment_id": list(segment_ids)})
        }
        ports = [port for port in ports if any(ip["subnet_id"] in subnets for ip in port["fixed_ips"])]
    for port in ports:
        if port["device_id"].startswith(get_dhcp_agent_device_id(network_id, host)):
            # The agent may release it at the same moment.
            with contextlib.suppress(exceptions.PortNotFound):
                reserved = {"device_id": constants.DEVICE_ID_RESERVED_DHCP_PORT}
                core.update_port(context, port["id"], {"port": reserved})


def narrow(info: Record, segment_ids: Set[str]) -> Record:
    """Cut Neutron's description of a routed network down to what one agent should serve."""
    subnets = info["subnets"] + info["non_local_subnets"]
    local = [subnet for subnet in info["subnets"] if subnet["segment_id"] in segment_ids]
    local_ids = {subnet["id"] for subnet in local}

    def is_spare_elsewhere(port: Record) -> bool:
        # Neutron's agent would take the first reserved port that it sees, of whichever segment.
        is_reserved = port["device_id"] == constants.DEVICE_ID_RESERVED_DHCP_PORT
        return is_reserved and local_ids.isdisjoint(ip["subnet_id"] for ip in port["fixed_ips"])

    return info | {
        "subnets": local,
        "non_local_subnets": sorted(
            (subnet for subnet in subnets if subnet["id"] not in local_ids), key=lambda subnet: subnet["id"]
        ),
        "ports": [port for port in info["ports"] if not is_spare_elsewhere(port)],
        "dhcp_segment_ids": sorted(segment_ids),
    }
