"""The Neutron ports of this host's DHCP servers."""

import uuid
from collections.abc import Iterator

from dpagent.model.locality import Locality
from dpagent.model.resources import DHCP_OWNER
from dpagent.sources.neutron import records, translate
from dpagent.sources.neutron.mirror import Mirror
from dpagent.sources.neutron.records import Record
from dpagent.sources.neutron.rpc import Refused, Rpc

_RESERVED = "reserved_dhcp_port"


def _device_id(host: str, network_id: str) -> str:
    return f"dhcp{uuid.uuid5(uuid.NAMESPACE_DNS, host.partition('.')[0])}-{network_id}"


def _wanted(network: Record, locality: Locality) -> list[tuple[Record | None, set[str]]]:
    """For each server, its segment on a routed network, and the subnets that it needs an address in."""
    served = [
        record
        for record in network["segments"]
        if (segment := translate.segment(record)) and not locality.uplink(segment).problem
    ]
    subnets = [subnet for subnet in network["subnets"] if subnet["enable_dhcp"]]
    if any(subnet["segment_id"] for subnet in network["subnets"]):
        servers = [(each, {s["id"] for s in subnets if s["segment_id"] == each["id"]}) for each in served]
        return [(segment, ids) for segment, ids in servers if ids]
    return [(None, {subnet["id"] for subnet in subnets})] if served and subnets else []


def reconcile(rpc: Rpc, mirror: Mirror, locality: Locality) -> Iterator[str]:
    """Create, extend and release ports as needed. Yields what the server refused."""
    dhcp_ports = [port for port in mirror.ports.values() if port["device_owner"] == DHCP_OWNER]
    for network_id in sorted(mirror.dhcp_networks & mirror.networks.keys()):
        ports = [port for port in dhcp_ports if port["network_id"] == network_id]
        try:
            _reconcile_network(rpc, mirror, mirror.networks[network_id], ports, locality)
        except Refused as error:
            yield f"network {network_id} has no DHCP port here: {error}"


def _reconcile_network(
    rpc: Rpc, mirror: Mirror, network: Record, ports: list[Record], locality: Locality
) -> None:
    host, plain_id = mirror.host, _device_id(mirror.host, network["id"])
    wanted = _wanted(network, locality)
    own = [port for port in ports if port["device_id"].startswith(plain_id)]
    spare = [port for port in ports if port["device_id"] == _RESERVED]

    def release(port: Record) -> None:
        rpc.plugin(
            "release_dhcp_port", "1.0", network_id=network["id"], device_id=port["device_id"], host=host
        )
        mirror.needs_resync = True

    # A segment that is merely out of reach for now keeps its port and address.
    if not any(subnet["enable_dhcp"] for subnet in network["subnets"]):
        for unused in own:
            release(unused)
    for segment, subnet_ids in wanted:
        here = {
            subnet["id"]
            for subnet in network["subnets"]
            if not segment or subnet["segment_id"] == segment["id"]
        }
        fitting = [each for each in own + spare if all(subnet in here for _, subnet in each["fixed_ips"])]
        port = fitting[0] if fitting else None
        kept = [{"ip_address": ip, "subnet_id": subnet} for ip, subnet in (port["fixed_ips"] if port else ())]
        kept = [address for address in kept if address["subnet_id"] in subnet_ids]
        missing = subnet_ids - {address["subnet_id"] for address in kept}
        if port and port in own and not missing and records.active_host(port) == host:
            continue
        # The server updates only ports with the plain id, so a suffix is used only where one is needed.
        needs_suffix = segment and segment["segmentation_id"] and any(each is not port for each in own)
        fields = {
            "network_id": network["id"],
            "device_id": f"{plain_id}-{segment['segmentation_id']}" if segment and needs_suffix else plain_id,
            "fixed_ips": kept + [{"subnet_id": subnet} for subnet in sorted(missing)],
        }
        if port and port["device_id"] in (plain_id, _RESERVED):
            reply = rpc.plugin(
                "update_dhcp_port", "1.1", port_id=port["id"], port={"port": fields}, host=host
            )
        else:
            if port:
                release(port)
            fields |= {"name": "", "admin_state_up": True, "project_id": network["project_id"]}
            reply = rpc.plugin("create_dhcp_port", "1.1", port={"port": fields}, host=host)
        if not reply:
            raise Refused("neutron-server made none")
        mirror.suspect_ports([reply["id"]])
        spare = [each for each in spare if each is not port]
        own.append({"device_id": fields["device_id"], "fixed_ips": [[None, subnet] for subnet in subnet_ids]})
