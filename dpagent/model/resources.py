"""The model's resources: frozen values, named as Neutron names them."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from ipaddress import IPv4Address, IPv4Interface, IPv4Network, IPv6Address, IPv6Network
from typing import NamedTuple

Address = IPv4Address | IPv6Address
Prefix = IPv4Network | IPv6Network
Addresses = Address | Prefix

DHCP_OWNER = "network:dhcp"
ROUTER_OWNER, GATEWAY_OWNER = "network:router_interface", "network:router_gateway"
HA_OWNER, HA_INTERFACE_OWNER = "network:router_ha_interface", "network:ha_router_replicated_interface"
DISTRIBUTED_OWNER, SNAT_OWNER = "network:router_interface_distributed", "network:router_centralized_snat"
# A distributed router's port on the external network, on each host that serves floating IPs itself.
OUTSIDE_OWNER = "network:router_outside"
# Under Neutron, the port that holds the MAC and the address of a host on an external network.
AGENT_GATEWAY_OWNER = "network:floatingip_agent_gateway"
INTERFACE_OWNERS = ROUTER_OWNER, HA_INTERFACE_OWNER, DISTRIBUTED_OWNER
ANY_HOST = "*"
LOWEST_IPV6_MTU = 1280
# As Neutron has them by default: for the hosts of an HA router, and for the address that VRRP advertises.
HA_PREFIX, VIRTUAL_PREFIX = IPv4Network("169.254.192.0/18"), IPv4Network("169.254.0.0/24")


def is_derived(port_id: str) -> bool:
    """Whether a model file implies the port, for a DHCP server or a router. No written id has a colon."""
    return ":" in port_id


def link_local_of(mac: str) -> IPv6Address:
    octets = bytes.fromhex(mac.replace(":", ""))
    return IPv6Address(
        b"\xfe\x80" + bytes(6) + bytes([octets[0] ^ 2]) + octets[1:3] + b"\xff\xfe" + octets[3:]
    )


def derived_mac(name: str) -> str:
    return (b"\x06" + hashlib.blake2s(name.encode(), digest_size=5).digest()).hex(":")


def probing_mac(port_id: str, host: str) -> str:
    """What one host asks its neighbours from, for a port whose own MAC other hosts have too."""
    return derived_mac(f"probe:{port_id}:{host}")


class NetworkType(StrEnum):
    LOCAL = "local"
    FLAT = "flat"
    VLAN = "vlan"
    VXLAN = "vxlan"
    GENEVE = "geneve"
    GRE = "gre"


HIGHEST_SEGMENTATION_ID = {
    NetworkType.VLAN: 4094,
    NetworkType.VXLAN: 2**24 - 1,
    NetworkType.GENEVE: 2**24 - 1,
    NetworkType.GRE: 2**32 - 1,
}
# What each tunnel adds to a guest's IP packet, besides the outer IP header.
_TUNNEL_HEADER_BYTES = {NetworkType.VXLAN: 30, NetworkType.GENEVE: 30, NetworkType.GRE: 22}
TUNNEL_TYPES = frozenset(_TUNNEL_HEADER_BYTES)


def encapsulation_bytes(network_type: NetworkType, underlay_version: int) -> int:
    if network_type not in TUNNEL_TYPES:
        return 0
    return _TUNNEL_HEADER_BYTES[network_type] + (20 if underlay_version == 4 else 40)


class Ipv6Mode(StrEnum):
    SLAAC = "slaac"
    STATELESS = "dhcpv6-stateless"
    STATEFUL = "dhcpv6-stateful"


class Direction(StrEnum):
    """As the guest sees it: ingress is towards the guest."""

    INGRESS = "ingress"
    EGRESS = "egress"


@dataclass(frozen=True, slots=True)
class Host:
    id: str
    tunnel_ip: Address | None = None
    # Under Neutron: the source MAC of the frames that its distributed routers send to other hosts.
    routing_mac: str | None = None


@dataclass(frozen=True, slots=True)
class Segment:
    id: str
    network_type: NetworkType
    physical_network: str | None = None
    segmentation_id: int | None = None

    @property
    def is_overlay(self) -> bool:
        return self.network_type in TUNNEL_TYPES


class Route(NamedTuple):
    destination: Prefix
    nexthop: Address


class Pool(NamedTuple):
    """Addresses for devices that the model doesn't list. Both ends are in it."""

    start: IPv4Address
    end: IPv4Address

    def __str__(self) -> str:
        return f"{self.start}-{self.end}"

    @property
    def size(self) -> int:
        return int(self.end) - int(self.start) + 1

    def holds(self, address: Address) -> bool:
        return isinstance(address, IPv4Address) and self.start <= address <= self.end


@dataclass(frozen=True, slots=True)
class Subnet:
    id: str
    cidr: Prefix
    gateway_ip: Address | None = None
    segment: str | None = None
    dhcp_servers: tuple[tuple[str, Address], ...] = ()
    dns_nameservers: tuple[Address, ...] = ()
    host_routes: tuple[Route, ...] = ()
    ipv6_address_mode: Ipv6Mode | None = None
    # What a router says of it. With none, the prefix is not advertised.
    ipv6_ra_mode: Ipv6Mode | None = None
    address_scope: str | None = None
    dhcp_pools: tuple[Pool, ...] = ()
    # Under Neutron: whether it should have a DHCP server, on any host.
    enable_dhcp: bool = False

    def pool_of(self, address: Address) -> Pool | None:
        return next((pool for pool in self.dhcp_pools if pool.holds(address)), None)


@dataclass(frozen=True, slots=True)
class Network:
    id: str
    segments: tuple[Segment, ...]
    subnets: tuple[Subnet, ...] = ()
    mtu: int = 1500
    dns_domain: str | None = None
    project_id: str | None = None
    admin_state_up: bool = True
    # False for one that Neutron has disabled, which stops its DHCP and nothing else.
    wants_dhcp: bool = True
    vlan_transparent: bool = False

    @property
    def is_routed(self) -> bool:
        return any(subnet.segment for subnet in self.subnets)

    def subnet_of(self, address: Address) -> Subnet | None:
        return next((subnet for subnet in self.subnets if address in subnet.cidr), None)

    def subnets_on(self, segment_id: str) -> tuple[Subnet, ...]:
        return tuple(subnet for subnet in self.subnets if subnet.segment in (None, segment_id))

    def segments_for(self, port: "Port") -> tuple[Segment, ...]:
        """The segments that a port could be on. Its own host takes the first one it serves."""
        return tuple(segment for segment in self.segments if port.segment in (None, segment.id))


class AddressPair(NamedTuple):
    ip_address: Prefix
    mac_address: str


class DhcpOption(NamedTuple):
    opt_name: str
    opt_value: str
    ip_version: int = 4


class SubPort(NamedTuple):
    """A port, and the VLAN tag under which it shares a trunk's interface."""

    port_id: str
    segmentation_id: int


@dataclass(frozen=True, slots=True)
class Port:
    id: str
    network: str
    host: str
    mac_address: str
    fixed_ips: tuple[Address, ...] = ()
    port_security_enabled: bool = True
    # None filters nothing; an empty tuple lets nothing through.
    security_groups: tuple[str, ...] | None = None
    allowed_address_pairs: tuple[AddressPair, ...] = ()
    admin_state_up: bool = True
    dns_name: str | None = None
    extra_dhcp_opts: tuple[DhcpOption, ...] = ()
    # Set where the source knows it, as on a routed network.
    segment: str | None = None
    # Set for the ports of DHCP servers and routers only.
    device_owner: str = ""
    # Where else it may be, as during a migration or with an HA router.
    other_hosts: tuple[str, ...] = ()
    # Why the source says that it must not be wired.
    problem: str | None = None
    # Under Neutron: its own policy, or else its network's.
    qos_policy_id: str | None = None
    # Under Neutron: the instance that it belongs to.
    device_id: str = ""
    project_id: str = ""
    # Under Neutron: the domain of its `dns_assignment`.
    dns_domain: str | None = None
    sub_ports: tuple[SubPort, ...] = ()
    # Under Neutron: what its owner calls it, which may be any text.
    name: str = ""

    @property
    def macs(self) -> set[str]:
        return {self.mac_address, *(pair.mac_address for pair in self.allowed_address_pairs)}

    @property
    def is_replicated(self) -> bool:
        """Whether several hosts wire it at once and take turns in using it, as for an HA router."""
        return bool(self.other_hosts) and "router" in self.device_owner and not self.is_distributed

    @property
    def is_distributed(self) -> bool:
        """Whether each host uses a copy of its own, whose MAC never leaves that host."""
        return self.device_owner in (DISTRIBUTED_OWNER, OUTSIDE_OWNER)

    def is_arriving_at(self, host: str) -> bool:
        return host in self.other_hosts and not self.is_replicated


class Service(NamedTuple):
    """An IP protocol and a port range. For ICMP the two numbers are the type and the code."""

    protocol: int
    port_range_min: int | None = None
    port_range_max: int | None = None


class RemoteSet(NamedTuple):
    """The members of a security group or an address group."""

    is_address_group: bool
    id: str


@dataclass(frozen=True, slots=True)
class Rule:
    direction: Direction
    ip_version: int
    service: Service | None = None
    remote: Prefix | RemoteSet | None = None


@dataclass(frozen=True, slots=True)
class SecurityGroup:
    id: str
    rules: frozenset[Rule] = frozenset()
    stateful: bool = True

    @property
    def named_sets(self) -> set[RemoteSet]:
        return {rule.remote for rule in self.rules if isinstance(rule.remote, RemoteSet)}


@dataclass(frozen=True, slots=True)
class AddressGroup:
    id: str
    addresses: frozenset[Prefix] = frozenset()
    # Under Neutron: whether it stands for the members of the security group with this id.
    is_security_group: bool = False


class FloatingIp(NamedTuple):
    """One with no port is held for port forwarding."""

    id: str
    address: Address
    port_id: str | None
    fixed_ip: Address | None


class RouterInterface(NamedTuple):
    port_id: str
    # Where the port's addresses don't tell.
    subnet_ids: tuple[str, ...] = ()


class HaMember(NamedTuple):
    """One host of an HA router, with its own port on the HA network."""

    host: str
    port_id: str
    mac_address: str
    address: IPv4Interface


@dataclass(frozen=True, slots=True)
class HaGroup:
    """The hosts that take turns in running a router."""

    network_id: str
    members: tuple[HaMember, ...]
    # Neutron's number for the VRRP group. With none, the members address each other directly.
    vr_id: int | None = None
    # False until Neutron has told the other hosts of this one's port.
    is_announced: bool = True

    def member_on(self, host: str) -> HaMember | None:
        return next((member for member in self.members if member.host == host), None)


@dataclass(frozen=True, slots=True)
class Distribution:
    """What a distributed router has besides a plain one's ports."""

    # The id of each interface's port, with that of the SNAT part's port on the same subnets.
    snat_ports: tuple[tuple[str, str], ...] = ()
    outside_port: str | None = None
    # Under Neutron, which says what each host does: the floating IPs that the SNAT part serves.
    central_floating_ips: frozenset[str] | None = None
    agent_gateway: str | None = None

    @property
    def is_scheduled(self) -> bool:
        return self.central_floating_ips is not None


@dataclass(frozen=True, slots=True)
class Router:
    id: str
    host: str
    project_id: str | None = None
    interfaces: tuple[RouterInterface, ...] = ()
    # A port's id.
    gateway: str | None = None
    enable_snat: bool = True
    floating_ips: tuple[FloatingIp, ...] = ()
    routes: tuple[Route, ...] = ()
    # Why the source says that it can't be served.
    problem: str | None = None
    # With this, `host` is only one of its hosts.
    ha: HaGroup | None = None
    # Each port's id with an IP version and its address scope there, unless that is the default one.
    scopes: tuple[tuple[str, int, str], ...] = ()
    # Under Neutron: the QoS policies of the gateway and, by their ids, of floating IPs.
    qos_policy_id: str | None = None
    floating_ip_policies: tuple[tuple[str, str], ...] = ()
    # Under Neutron: each helper with its protocol and port.
    conntrack_helpers: tuple[tuple[str, str, int], ...] = ()
    # With this, `host` and `ha` are those of its SNAT part.
    distribution: Distribution | None = None
    # Whether the gateway's IPv4 address and default route come from a DHCP server outside.
    gateway_dhcp: bool = False

    def runs_on(self, host: str) -> bool:
        return host == self.host or bool(self.ha and self.ha.member_on(host))

    @property
    def port_ids(self) -> list[str]:
        own = [*(each.port_id for each in self.interfaces), *filter(None, [self.gateway])]
        if spread := self.distribution:
            own += [*dict(spread.snat_ports).values(), *filter(None, [spread.outside_port])]
        members = self.ha.members if self.ha else ()
        return [*own, *(member.port_id for member in members)]


class ExtensionSection(NamedTuple):
    # In the file's own shape.
    canonical: object
    # What the extension made of it.
    value: object
    named_ports: frozenset[str]


@dataclass(frozen=True, slots=True)
class Model:
    """Complete and consistent: what is absent does not exist, and every reference resolves."""

    hosts: Mapping[str, Host] = field(default_factory=dict)
    networks: Mapping[str, Network] = field(default_factory=dict)
    ports: Mapping[str, Port] = field(default_factory=dict)
    security_groups: Mapping[str, SecurityGroup] = field(default_factory=dict)
    address_groups: Mapping[str, AddressGroup] = field(default_factory=dict)
    routers: Mapping[str, Router] = field(default_factory=dict)
    extensions: Mapping[str, ExtensionSection] = field(default_factory=dict)
