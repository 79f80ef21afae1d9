"""The Neutron ports of this host's DHCP servers. A server runs wherever this host holds such a port."""

import uuid
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from dpagent.model.locality import Locality
from dpagent.model.resources import DHCP_OWNER
from dpagent.sources.neutron import conversions
from dpagent.sources.neutron.mirror import Mirror
from dpagent.sources.neutron.records import Fields, Network, Port, PortHead, Record, Segment
from dpagent.sources.neutron.rpc import Refused, Rpc, checked

_RESERVED = "reserved_dhcp_port"


class _Address(Struct):
    ip_address: str
    subnet_id: str


class _Step(NamedTuple):
    """Release `old`, create a port with `fields`, or with both turn the one into the other."""

    old: Port | None
    fields: Fields | None


class _ApiPort(PortHead, frozen=True):
    fixed_ips: list[_Address]


class _NetworkInfo(Struct):
    dhcp_segment_ids: list[str] | None = None
    ports: list[_ApiPort] = []


def _device_id(host: str, network_id: str) -> str:
    return f"dhcp{uuid.uuid5(uuid.NAMESPACE_DNS, host.partition('.')[0])}-{network_id}"


def _is_routed(network: Network) -> bool:
    return any(subnet.segment_id for subnet in network.subnets)


def _wanted(network: Network, locality: Locality) -> list[tuple[Segment | None, set[str]]]:
    """For each server, its segment on a routed network, and the subnets that it needs an address in."""
    served = [
        record
        for record in network.segments
        if (segment := conversions.segment(record)) and not locality.uplink(segment).problem
    ]
    subnets = [subnet for subnet in network.subnets if subnet.enable_dhcp]
    if _is_routed(network):
        servers = [(each, {s.id for s in subnets if s.segment_id == each.id}) for each in served]
        return [(segment, ids) for segment, ids in servers if ids]
    return [(None, {subnet.id for subnet in subnets})] if served and subnets else []


def reconcile(rpc: Rpc, mirror: Mirror, locality: Locality) -> Iterator[str]:
    """Create, extend and release ports as needed. Yields what the server refused."""
    dhcp_ports = mirror.ports.owned_by(DHCP_OWNER)
    mirror.dhcp_segments = {
        name: ids for name, ids in mirror.dhcp_segments.items() if name in mirror.dhcp_networks
    }
    for network_id in sorted(mirror.dhcp_networks & mirror.networks.keys()):
        ports = [port for port in dhcp_ports if port.network_id == network_id]
        try:
            _reconcile_network(rpc, mirror, mirror.networks[network_id], ports, locality)
        except Refused as error:
            yield f"network {network_id} has no DHCP port here: {error}"


def _reconcile_network(
    rpc: Rpc, mirror: Mirror, network: Network, ports: list[Port], locality: Locality
) -> None:
    name, host = network.id, mirror.host
    steps = list(_steps(host, network, ports, locality, mirror.dhcp_segments.get(name)))
    # The news of a segment that moved and the news of its port come in either order, so ask before acting.
    if _is_routed(network) and (steps or name not in mirror.dhcp_segments):
        reply = rpc.plugin("get_network_info", "1.9", network_id=name, host=host, enable_dhcp=None)
        info = checked(reply, _NetworkInfo) if reply else _NetworkInfo([])
        mirror.dhcp_segments[name] = info.dhcp_segment_ids
        spare = {each.id: _spare(each) for each in info.ports if each.device_id == _RESERVED}
        held = [port for port in ports if port.id not in spare and port.device_id != _RESERVED]
        steps = list(_steps(host, network, [*held, *spare.values()], locality, mirror.dhcp_segments[name]))
    for old, fields in steps:
        # The server updates only ports with these two ids.
        if old and fields and old.device_id in (_device_id(host, name), _RESERVED):
            reply = rpc.plugin("update_dhcp_port", "1.1", port_id=old.id, port={"port": fields}, host=host)
        else:
            if old:
                rpc.plugin("release_dhcp_port", "1.0", network_id=name, device_id=old.device_id, host=host)
                mirror.needs_resync = True
            if not fields:
                continue
            new = fields | {"name": "", "admin_state_up": True, "project_id": network.project_id}
            reply = rpc.plugin("create_dhcp_port", "1.1", port={"port": new}, host=host)
        if not reply:
            raise Refused("neutron-server made none")
        mirror.refetch_ports([checked(reply, Record).id])


def _spare(port: _ApiPort) -> Port:
    """From the API's form of a port to as much of the mirror's as is needed here."""
    addresses = tuple((each.ip_address, each.subnet_id) for each in port.fixed_ips)
    return Port(port.id, port.network_id, _RESERVED, DHCP_OWNER, "", True, addresses)


def _steps(
    host: str, network: Network, ports: list[Port], locality: Locality, bound: list[str] | None
) -> Iterator[_Step]:
    plain_id = _device_id(host, network.id)
    own = [port for port in ports if port.device_id.startswith(plain_id)]
    spare = [port for port in ports if port.device_id == _RESERVED]
    taken_ids = {port.device_id for port in own}
    bound = bound if _is_routed(network) else None

    # A segment that is merely out of reach for now keeps its port and address.
    unbound = {each.id for each in network.subnets if bound is not None and each.segment_id not in bound}
    for port in own:
        is_unbound = port.active_host == host and any(ip[1] in unbound for ip in port.fixed_ips)
        if is_unbound or not any(subnet.enable_dhcp for subnet in network.subnets):
            yield _Step(port, None)

    for segment, subnet_ids in _wanted(network, locality):
        if segment and bound is not None and segment.id not in bound:
            continue
        here = {subnet.id for subnet in network.subnets if not segment or subnet.segment_id == segment.id}
        old = next((each for each in own + spare if all(ip[1] in here for ip in each.fixed_ips)), None)
        own, spare = ([each for each in pool if each is not old] for pool in (own, spare))
        kept = [{"ip_address": ip, "subnet_id": subnet} for ip, subnet in (old.fixed_ips if old else ())]
        kept = [address for address in kept if address["subnet_id"] in subnet_ids]
        missing = subnet_ids - {address["subnet_id"] for address in kept}
        if old and old.device_id != _RESERVED:
            if not missing and old.active_host == host:
                continue
            taken_ids.discard(old.device_id)
        # A release goes by this id, so no two of our ports may share one.
        suffixes = [segment.segmentation_id, segment.id] if segment else []
        ids = [plain_id, *(f"{plain_id}-{suffix}" for suffix in suffixes if suffix)]
        device_id = next((each for each in ids if each not in taken_ids), ids[-1])
        taken_ids.add(device_id)
        fixed_ips = kept + [{"subnet_id": subnet} for subnet in sorted(missing)]
        yield _Step(old, {"network_id": network.id, "device_id": device_id, "fixed_ips": fixed_ips})
