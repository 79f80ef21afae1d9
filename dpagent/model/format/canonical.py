"""A model as plain data in the file's own shape: sorted, with defaults filled in."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from dpagent.model import protocols
from dpagent.model.format.document import VERSION
from dpagent.model.resources import (
    Model,
    Network,
    Port,
    RemoteSet,
    Router,
    Rule,
    SecurityGroup,
    Subnet,
    is_derived,
)

_Data = dict[str, Any]
_PROTOCOL_NAMES = {number: name for name, number in protocols.BY_NAME.items()}


# By section: how to write the entry with an id.
WRITERS: Mapping[str, Callable[[Model, str], Any]] = {
    "hosts": lambda model, name: _fields(tunnel_ip=model.hosts[name].tunnel_ip),
    "networks": lambda model, name: _network(model.networks[name]),
    "ports": lambda model, name: _port(model.ports[name]),
    "security_groups": lambda model, name: _security_group(model.security_groups[name]),
    "address_groups": lambda model, name: {"addresses": sorted(_texts(model.address_groups[name].addresses))},
    "routers": lambda model, name: _router(
        model.routers[name], model.ports.get(model.routers[name].gateway or "")
    ),
    "extensions": lambda model, name: model.extensions[name].canonical,
}


def canonical(model: Model) -> _Data:
    return {"version": VERSION} | {
        section: {
            name: write(model, name) for name in sorted(getattr(model, section)) if not is_derived(name)
        }
        for section, write in WRITERS.items()
    }


def _fields(**fields: object) -> _Data:
    return {
        name: value if isinstance(value, int | list | dict) else str(value)
        for name, value in fields.items()
        if value is not None
    }


def _texts(items: Iterable[object]) -> list[str]:
    return [str(item) for item in items]


def _network(network: Network) -> _Data:
    # Segments keep their order: a port takes the first one that its host serves.
    segments = {
        segment.id: _fields(
            network_type=segment.network_type,
            physical_network=segment.physical_network,
            segmentation_id=segment.segmentation_id,
        )
        for segment in network.segments
    }
    return _fields(
        segments=segments,
        subnets={subnet.id: _subnet(subnet) for subnet in network.subnets},
        mtu=network.mtu,
        dns_domain=network.dns_domain,
        project_id=network.project_id,
        admin_state_up=network.admin_state_up,
        vlan_transparent=network.vlan_transparent or None,
    )


def _subnet(subnet: Subnet) -> _Data:
    return _fields(
        cidr=subnet.cidr,
        gateway_ip=subnet.gateway_ip,
        segment=subnet.segment,
        dhcp_servers={host: str(address) for host, address in subnet.dhcp_servers},
        dhcp_pools=[_fields(**pool._asdict()) for pool in subnet.dhcp_pools] or None,
        dns_nameservers=_texts(subnet.dns_nameservers),
        host_routes=[_fields(**route._asdict()) for route in subnet.host_routes],
        ipv6_address_mode=subnet.ipv6_address_mode,
        address_scope=subnet.address_scope,
    )


def _port(port: Port) -> _Data:
    return _fields(
        network=port.network,
        host=port.host,
        mac_address=port.mac_address,
        fixed_ips=_texts(port.fixed_ips),
        port_security_enabled=port.port_security_enabled,
        security_groups=None if port.security_groups is None else list(port.security_groups),
        allowed_address_pairs=[_fields(**pair._asdict()) for pair in port.allowed_address_pairs],
        admin_state_up=port.admin_state_up,
        dns_name=port.dns_name,
        extra_dhcp_opts=[option._asdict() for option in port.extra_dhcp_opts],
        sub_ports=[{"port": name, "segmentation_id": tag} for name, tag in port.sub_ports] or None,
    )


def _router(router: Router, gateway: Port | None) -> _Data:
    return _fields(
        host=None if router.ha else router.host or None,
        distributed=True if router.distribution else None,
        hosts=router.ha and [member.host for member in router.ha.members],
        ha_network=router.ha and router.ha.network_id,
        project_id=router.project_id,
        interfaces=sorted(name for interface in router.interfaces for name in interface.subnet_ids),
        external_gateway=gateway
        and _fields(
            network=gateway.network,
            fixed_ips=_texts(gateway.fixed_ips),
            enable_snat=router.enable_snat,
            dhcp=router.gateway_dhcp or None,
            mac_address=gateway.mac_address if router.gateway_dhcp else None,
        ),
        floating_ips={str(each.address): each.port_id for each in router.floating_ips},
        routes=[_fields(**route._asdict()) for route in router.routes],
    )


def _security_group(group: SecurityGroup) -> _Data:
    return {"stateful": group.stateful, "rules": sorted(map(rule_fields, group.rules), key=str)}


def rule_fields(rule: Rule) -> _Data:
    fields = _fields(direction=rule.direction, ethertype=f"IPv{rule.ip_version}")
    if rule.service:
        fields |= _fields(**rule.service._asdict())
        fields["protocol"] = _PROTOCOL_NAMES.get(rule.service.protocol, rule.service.protocol)
    if isinstance(rule.remote, RemoteSet):
        fields["remote_address_group" if rule.remote.is_address_group else "remote_group"] = rule.remote.id
    elif rule.remote:
        fields["remote_ip_prefix"] = str(rule.remote)
    return fields
