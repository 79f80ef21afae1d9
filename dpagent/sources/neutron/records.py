"""Neutron's data, checked and cut down to the fields that we use. Unset fields are absent on the wire."""

import json
from collections.abc import Callable, Iterable, Set
from operator import attrgetter
from typing import Any, TypeVar

from msgspec import Struct, ValidationError, convert

from dpagent.common.errors import explain
from dpagent.model.resources import DHCP_OWNER, GATEWAY_OWNER

# An object or a message as it came, and not yet checked.
Fields = dict[str, Any]
# A message's method and arguments.
Notice = tuple[str, Fields]
_T = TypeVar("_T")

_id_of = attrgetter("id")

ACTIVE = "ACTIVE"
# What reading fields of a shape that we don't expect raises.
MALFORMED = ValidationError, LookupError, TypeError, ValueError, AttributeError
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


class Record(Struct, frozen=True):
    """Saved as it is, so a field that is added needs a default."""

    id: str


class Binding(Struct, frozen=True):
    status: str | None = None
    vif_type: str | None = None
    vnic_type: str | None = None
    segment: str | None = None
    migrating_to: str | None = None
    is_trunk: bool = False


class PortHead(Record, frozen=True):
    """What a port's versioned object and its form in the API have in common."""

    network_id: str
    device_id: str
    device_owner: str

    @property
    def is_of_a_service(self) -> bool:
        return self.device_owner.startswith("network:")

    @property
    def is_held_dhcp_port(self) -> bool:
        """One that an agent serves from, and not one that is reserved for the next."""
        return self.device_owner == DHCP_OWNER and self.device_id.startswith("dhcp")


class ListedPort(PortHead, frozen=True):
    """From the API's form, which costs the server less than the versioned object."""

    revision_number: int | None = None
    updated_at: str | None = None


class Port(PortHead, frozen=True):
    mac_address: str
    admin_state_up: bool
    # Each address with its subnet.
    fixed_ips: tuple[tuple[str, str], ...] = ()
    bindings: dict[str, Binding] = {}
    is_secured: bool = True
    groups: tuple[str, ...] = ()
    # Each address with its MAC.
    pairs: tuple[tuple[str, str], ...] = ()
    # Each name with its value and IP version.
    dhcp_options: tuple[tuple[str, str | int | None, int | str | None], ...] = ()
    dns_name: str | None = None
    current_dns_domain: str | None = None
    qos_policy_id: str | None = None
    project_id: str | None = None
    unbuilt: tuple[str, ...] = ()
    status: str | None = None
    revision: int = -1
    name: str | None = None

    @property
    def hosts(self) -> set[str]:
        """Where it is bound, or is migrating to."""
        hosts = set(self.bindings)
        for binding in self.bindings.values():
            if binding.migrating_to:
                hosts.add(binding.migrating_to)
        hosts.discard("")
        return hosts

    @property
    def active_host(self) -> str:
        for host, binding in self.bindings.items():
            if binding.status == ACTIVE:
                return host
        return ""

    @property
    def migration_target(self) -> str | None:
        """The host that Nova says it is moving the port to."""
        binding = self.bindings.get(self.active_host)
        return binding.migrating_to if binding else None

    def is_parent_on(self, host: str) -> bool:
        """A migration's target may be known by name before it has a binding."""
        for binding in self.bindings.values():
            if binding.is_trunk:
                return host in self.hosts
        return False

    def qos_policy_on(self, network: "Network") -> str | None:
        owner = self.device_owner
        inherits = not owner.startswith(("network:", "neutron:")) or owner == GATEWAY_OWNER
        return self.qos_policy_id or (network.qos_policy_id if inherits else None)


class Segment(Record, frozen=True):
    network_type: str
    physical_network: str | None = None
    segmentation_id: int | None = None


class Subnet(Record, frozen=True):
    cidr: str
    gateway_ip: str | None = None
    segment_id: str | None = None
    enable_dhcp: bool | None = None
    ipv6_address_mode: str | None = None
    ipv6_ra_mode: str | None = None
    dns_nameservers: tuple[str, ...] = ()
    host_routes: tuple[tuple[str, str], ...] = ()


class Network(Record, frozen=True):
    segments: tuple[Segment, ...]
    subnets: tuple[Subnet, ...]
    mtu: int | None = None
    admin_state_up: bool | None = None
    project_id: str | None = None
    qos_policy_id: str | None = None
    unbuilt: tuple[str, ...] = ()
    # By id, a warning for each malformed subnet.
    skipped: dict[str, str] = {}

    @property
    def part_ids(self) -> set[str]:
        return {each.id for each in (*self.segments, *self.subnets)} | self.skipped.keys()


class Rule(Record, frozen=True):
    direction: str
    ethertype: str
    protocol: str | int | None = None
    port_range_min: int | None = None
    port_range_max: int | None = None
    remote_ip_prefix: str | None = None
    remote_group_id: str | None = None
    remote_address_group_id: str | None = None


class SecurityGroup(Record, frozen=True):
    rules: tuple[Rule, ...]
    stateful: bool = True
    # By id, a warning for each malformed rule.
    skipped: dict[str, str] = {}

    @property
    def part_ids(self) -> set[str]:
        return {each.id for each in self.rules} | self.skipped.keys()

    def amended(self, gone: Set[str], new: Iterable[Rule] = ()) -> "SecurityGroup":
        """Without the rules that have these ids, and then with the new ones."""
        rules = sorted([*(rule for rule in self.rules if rule.id not in gone), *new], key=_id_of)
        skipped = {name: warning for name, warning in self.skipped.items() if name not in gone}
        return SecurityGroup(self.id, tuple(rules), self.stateful, skipped)


class AddressGroup(Record, frozen=True):
    addresses: tuple[str, ...]


class Trunk(Record, frozen=True):
    """Its id is that of its parent port."""

    trunk_id: str
    # Each port's id with its tag.
    sub_ports: tuple[tuple[str, int], ...]
    status: str | None = None


class Ha(Struct, frozen=True):
    # The server makes these a moment after it has scheduled the router.
    vr_id: int | None
    port_id: str | None
    is_port_active: bool


class Distribution(Struct, frozen=True):
    # Of an HA router, any one of those that it is scheduled to.
    snat_host: str | None
    is_ha: bool
    # As the model has them.
    snat_ports: tuple[tuple[str, str], ...]
    central_floating_ips: tuple[str, ...]
    agent_gateway: str | None
    external_network: str | None


class Router(Record, frozen=True):
    project_id: str | None
    # Set by release 20a255e for the kinds that it did not support, and of which it saved too little.
    kind: str | None
    interfaces: tuple[str, ...]
    gateway: str | None
    enable_snat: bool
    # Each id with its address, its port and that port's address. One with port forwardings has no port.
    floating_ips: tuple[tuple[str, str, str | None, str | None], ...]
    routes: tuple[tuple[str, str], ...]
    unbuilt: tuple[str, ...] = ()
    ha: Ha | None = None
    # As the model's router has them.
    scopes: tuple[tuple[str, int, str], ...] = ()
    qos_policy_id: str | None = None
    floating_ip_policies: tuple[tuple[str, str], ...] = ()
    conntrack_helpers: tuple[tuple[str, str, int], ...] = ()
    distribution: Distribution | None = None

    @property
    def is_ha(self) -> bool:
        return bool(self.ha or (self.distribution and self.distribution.is_ha))

    @property
    def masters_ports(self) -> list[str]:
        """Those that are bound to the host that runs it, or its SNAT part."""
        inner = dict(self.distribution.snat_ports).values() if self.distribution else self.interfaces
        return list(filter(None, [*inner, self.gateway]))

    @property
    def port_ids(self) -> list[str]:
        others = [self.ha and self.ha.port_id, self.distribution and self.distribution.agent_gateway]
        named = [*self.interfaces, *self.masters_ports, *others]
        return [] if self.kind else list(dict.fromkeys(name for name in named if isinstance(name, str)))


class Agent(Struct, frozen=True):
    host: str
    binary: str
    agent_type: str
    admin_state_up: bool
    configurations: Fields


def sift(kind: str, items: Iterable[Any], read: Callable[[Fields], _T]) -> tuple[list[_T], dict[str, str]]:
    """The sound records, and by id a warning for each malformed one."""
    sound, skipped = [], {}
    for item in items:
        try:
            sound.append(read(item))
        except MALFORMED as error:
            name = str(item.get("id") if isinstance(item, dict) else None)
            cause = f"it has no {error}" if isinstance(error, KeyError) else explain(error)
            skipped[name] = f"{kind} {name} is skipped, as neutron-server sent it malformed: {cause}"
    return sound, skipped


def data(primitive: object) -> Fields:
    """The fields of a versioned object, and none of anything else."""
    fields = primitive.get("versioned_object.data") if isinstance(primitive, dict) else None
    return fields if isinstance(fields, dict) else {}


def _each(fields: Fields, name: str, order: str = "id") -> list[Fields]:
    return sorted(map(data, fields.get(name) or ()), key=lambda each: each.get(order) or 0)


def _rows(fields: Fields, name: str, *columns: str) -> list[list[Any]]:
    return sorted([data(item)[column] for column in columns] for item in fields.get(name) or ())


def _embedded_json(value: object) -> Fields:
    parsed = json.loads(value) if isinstance(value, str) and value else value
    return parsed if isinstance(parsed, dict) else {}


def port(fields: Fields) -> Port:
    segments = {level["host"]: level.get("segment_id") for level in _each(fields, "binding_levels", "level")}
    bindings = {
        binding["host"]: {
            **binding,
            "segment": segments.get(binding["host"]),
            "migrating_to": _embedded_json(binding.get("profile")).get("migrating_to"),
            "is_trunk": str(_embedded_json(binding.get("vif_details")).get("bridge_name")).startswith("tbr-"),
        }
        for binding in map(data, fields.get("bindings") or ())
        if binding.get("vif_type") in _OUR_VIF_TYPES
    }
    derived = {
        "revision": fields.get("revision_number") or 0,
        "bindings": bindings,
        "fixed_ips": _rows(fields, "fixed_ips", "ip_address", "subnet_id"),
        "is_secured": data(fields.get("security")).get("port_security_enabled", True),
        "groups": sorted(convert(fields.get("security_group_ids") or (), list[str])),
        "pairs": _rows(fields, "allowed_address_pairs", "ip_address", "mac_address"),
        "dhcp_options": _rows(fields, "dhcp_options", "opt_name", "opt_value", "ip_version"),
        "dns_name": data(fields.get("dns")).get("dns_name"),
        "current_dns_domain": data(fields.get("dns")).get("current_dns_domain") or None,
        "unbuilt": ["hints"] if _embedded_json(data(fields.get("hints")).get("hints")) else [],
    }
    return convert(fields | derived, Port)


def network(fields: Fields, all_subnets: list[Fields]) -> Network:
    own = (each for each in all_subnets if each.get("network_id") == fields["id"])
    subnets, skipped = sift("subnet", own, _subnet)
    derived = {
        "segments": sorted(_each(fields, "segments"), key=lambda segment: segment.get("segment_index") or 0),
        "subnets": sorted(subnets, key=lambda subnet: subnet.id),
        "unbuilt": [name for name in ("pvlan", "qinq", "vlan_transparent") if fields.get(name)],
        "skipped": skipped,
    }
    return convert(fields | derived, Network)


def _subnet(fields: Fields) -> Subnet:
    derived = {
        "dns_nameservers": [server["address"] for server in _each(fields, "dns_nameservers", "order")],
        "host_routes": _rows(fields, "host_routes", "destination", "nexthop"),
    }
    return convert(fields | derived, Subnet)


def rule(fields: Fields) -> Rule:
    return convert(fields, Rule)


def security_group(fields: Fields) -> SecurityGroup:
    rules, skipped = sift("rule", map(data, fields.get("rules") or ()), rule)
    derived = {"rules": sorted(rules, key=_id_of), "skipped": skipped}
    return convert(fields | derived, SecurityGroup)


def address_group(fields: Fields) -> AddressGroup:
    addresses = [address for [address] in _rows(fields, "addresses", "address")]
    return convert(fields | {"addresses": addresses}, AddressGroup)


def trunk(fields: Fields) -> Trunk:
    derived = {
        "id": fields["port_id"],
        "trunk_id": fields["id"],
        "sub_ports": _rows(fields, "sub_ports", "port_id", "segmentation_id"),
    }
    return convert(fields | derived, Trunk)


def agent(fields: Fields) -> Agent:
    return convert(fields | {"configurations": _embedded_json(fields.get("configurations"))}, Agent)
