"""Neutron's versioned objects, cut down to the fields that we use. Unset fields are absent on the wire."""

import json
from typing import Any

from dpagent.model.resources import DHCP_OWNER, GATEWAY_OWNER

Record = dict[str, Any]

ACTIVE = "ACTIVE"
# What using a reply of a shape that we don't expect raises.
MALFORMED = LookupError, TypeError, ValueError, AttributeError
# Any other binding belongs to another agent, such as SR-IOV's, and we must not report its port as down.
_OUR_VIF_TYPES = ("ovs", "vhostuser", "distributed", "unbound", "binding_failed")
# We pin the first of each, which Neutron 28 has and later servers convert to. A server always publishes its
# own version too, and for a minute after a pin is first reported, only that.
VERSIONS = {
    "Port": ("1.10", "1.11"),
    "Network": ("1.2", "1.3"),
    "Subnet": ("1.2",),
    "SecurityGroup": ("1.6",),
    "SecurityGroupRule": ("1.3",),
    "AddressGroup": ("1.2",),
}
PINNED_VERSIONS = {kind: versions[0] for kind, versions in VERSIONS.items()}


def data(primitive: Record | None) -> Record:
    fields: Record = primitive["versioned_object.data"] if primitive else {}
    return fields


def _each(fields: Record, name: str) -> list[Record]:
    return [data(item) for item in fields.get(name) or ()]


def _pick(fields: Record, *names: str) -> Record:
    return {name: fields.get(name) for name in names}


def embedded_json(value: object) -> Record:
    parsed = json.loads(value) if isinstance(value, str) and value else value
    return parsed if isinstance(parsed, dict) else {}


def _segment(fields: Record) -> Record:
    return _pick(fields, "id", "network_type", "physical_network", "segmentation_id")


def port(fields: Record) -> Record:
    levels = sorted(_each(fields, "binding_levels"), key=lambda level: level["level"])
    segments = {level["host"]: level.get("segment_id") for level in levels}
    bindings = {}
    for binding in _each(fields, "bindings"):
        if binding.get("vif_type") not in _OUR_VIF_TYPES:
            continue
        profile, details = embedded_json(binding.get("profile")), embedded_json(binding.get("vif_details"))
        bindings[binding["host"]] = _pick(binding, "status", "vif_type", "vnic_type") | {
            "segment": segments.get(binding["host"]),
            "migrating_to": profile.get("migrating_to"),
            "is_trunk": str(details.get("bridge_name")).startswith("tbr-"),
        }
    plain = ("id", "network_id", "mac_address", "admin_state_up", "device_id", "device_owner", "status")
    return _pick(fields, *plain) | {
        "revision": fields.get("revision_number") or 0,
        "bindings": bindings,
        "fixed_ips": sorted([ip["ip_address"], ip["subnet_id"]] for ip in _each(fields, "fixed_ips")),
        "is_secured": data(fields.get("security")).get("port_security_enabled", True),
        "groups": sorted(fields.get("security_group_ids") or ()),
        "pairs": sorted(
            [pair["ip_address"], pair["mac_address"]] for pair in _each(fields, "allowed_address_pairs")
        ),
        "dhcp_options": sorted(
            [option["opt_name"], option["opt_value"], option["ip_version"]]
            for option in _each(fields, "dhcp_options")
        ),
        "dns_name": data(fields.get("dns")).get("dns_name"),
        "qos_policy_id": fields.get("qos_policy_id"),
        "project_id": fields.get("project_id"),
        "unbuilt": ["hints"] if embedded_json(data(fields.get("hints")).get("hints")) else [],
    }


def hosts_of(record: Record) -> set[str]:
    """Where a port is bound, or is migrating to."""
    bindings = record["bindings"]
    return set(filter(None, [*bindings, *(binding["migrating_to"] for binding in bindings.values())]))


def migration_target(record: Record) -> str | None:
    """The host that Nova says it is moving the port to."""
    binding = record["bindings"].get(active_host(record))
    return binding["migrating_to"] if binding else None


def qos_policy_id(record: Record, its_network: Record) -> str | None:
    owner = record["device_owner"] or ""
    takes_networks = not owner.startswith(("network:", "neutron:")) or owner == GATEWAY_OWNER
    # A copy saved by an earlier version has no policies.
    return record.get("qos_policy_id") or (its_network.get("qos_policy_id") if takes_networks else None)


def is_unicast(mac: str) -> bool:
    return not int(mac[:2], 16) & 1


def is_held_dhcp_port(record: Record) -> bool:
    """One that an agent serves from, and not one that is reserved for the next."""
    return bool(record["device_owner"] == DHCP_OWNER and record["device_id"].startswith("dhcp"))


def active_host(record: Record) -> str:
    return next((host for host, binding in record["bindings"].items() if binding["status"] == ACTIVE), "")


def network(fields: Record, subnets: list[Record]) -> Record:
    segments = sorted(
        _each(fields, "segments"), key=lambda segment: (segment.get("segment_index") or 0, segment["id"])
    )
    return _pick(fields, "id", "mtu", "admin_state_up", "project_id", "dns_domain", "qos_policy_id") | {
        "segments": [_segment(segment) for segment in segments],
        "subnets": sorted(map(_subnet, subnets), key=lambda subnet: subnet["id"]),
        "unbuilt": [name for name in ("pvlan", "qinq", "vlan_transparent") if fields.get(name)],
    }


def _subnet(fields: Record) -> Record:
    servers = sorted(_each(fields, "dns_nameservers"), key=lambda server: server["order"])
    return _pick(
        fields, "id", "cidr", "gateway_ip", "segment_id", "enable_dhcp", "ipv6_address_mode", "ipv6_ra_mode"
    ) | {
        "dns_nameservers": [server["address"] for server in servers],
        "host_routes": sorted(
            [route["destination"], route["nexthop"]] for route in _each(fields, "host_routes")
        ),
    }


def security_group(fields: Record) -> Record:
    names = ("id", "direction", "ethertype", "protocol", "port_range_min", "port_range_max")
    remotes = ("remote_ip_prefix", "remote_group_id", "remote_address_group_id")
    rules = sorted(
        (_pick(rule, *names, *remotes) for rule in _each(fields, "rules")), key=lambda rule: rule["id"]
    )
    return {"id": fields["id"], "stateful": fields.get("stateful", True), "rules": rules}


def address_group(fields: Record) -> Record:
    return {"id": fields["id"], "addresses": sorted(entry["address"] for entry in _each(fields, "addresses"))}
