"""Reading where a router runs: on one host, or on several that take turns."""

import dataclasses
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from ipaddress import IPv4Interface
from typing import NamedTuple

from dpagent.common.text import quote
from dpagent.model import values
from dpagent.model.format.ports import service_port
from dpagent.model.format.record import Record, reference
from dpagent.model.resources import (
    HA_OWNER,
    HA_PREFIX,
    VIRTUAL_PREFIX,
    HaGroup,
    HaMember,
    Host,
    Network,
    NetworkType,
    Port,
    Subnet,
)

KEYS = ("host", "hosts", "ha_network")
MOST_HOSTS = 8


class Placement(NamedTuple):
    host: str
    other_hosts: tuple[str, ...] = ()
    ha: HaGroup | None = None
    ha_ports: tuple[Port, ...] = ()

    def with_ha_ports(self, ports: Iterable[Port]) -> list[Port]:
        """All the ports of the router, given those of its interfaces and its gateway."""
        return [*(dataclasses.replace(port, other_hosts=self.other_hosts) for port in ports), *self.ha_ports]


def read_placement(record: Record, router_id: str, networks: Mapping[str, Network | None]) -> Placement:
    if not record.has("hosts"):
        if record.has("ha_network"):
            record.fail(record.at("ha_network"), "ha_network needs hosts; write hosts in place of host")
            return Placement("")
        return Placement(record.need("host", values.identifier) or "")
    if record.has("host"):
        record.fail(record.at("host"), "host and hosts are both given; keep one")
    hosts, network = _read_hosts(record), _read_network(record, networks)
    if not hosts or not network:
        return Placement("")
    ports = [service_port(f"ha:{router_id}:{host}", network.id, host, (), None, HA_OWNER) for host in hosts]
    addresses = dict(_addresses(hosts))
    members = (HaMember(port.host, port.id, port.mac_address, addresses[port.host]) for port in ports)
    return Placement(hosts[0], tuple(hosts[1:]), HaGroup(network.id, tuple(members)), tuple(ports))


def _read_hosts(record: Record) -> list[str]:
    hosts: list[str] = []
    for host, node in record.each("hosts", values.identifier):
        if host in hosts:
            record.fail(node, f"hosts names {quote(host)} twice; keep one")
        else:
            hosts.append(host)
    if len(record.items("hosts")) < 2:
        record.fail(record.at("hosts"), "hosts needs at least two; for a router on one host, write host")
    elif len(hosts) > MOST_HOSTS:
        record.fail(record.at("hosts"), f"hosts has {len(hosts)}, and the limit is {MOST_HOSTS}")
        return []
    return hosts


def _read_network(record: Record, networks: Mapping[str, Network | None]) -> Network | None:
    place = record.at("ha_network")
    if not record.has("ha_network"):
        record.fail(record.at("hosts"), "ha_network is missing; name a network that reaches all the hosts")
    name = record.get("ha_network", reference("network", networks))
    network = networks[name] if name else None
    if network and len(network.segments) > 1:
        record.fail(place, f"ha_network {quote(name)} has several segments, and the hosts must share one")
    elif network and not network.admin_state_up:
        record.fail(place, f"ha_network {quote(name)} has admin_state_up false, so no host could be master")
    return network


def _addresses(hosts: Sequence[str]) -> Iterator[tuple[str, IPv4Interface]]:
    """Each host keeps its address as others come and go. Routers share addresses, and never ask by ARP."""
    taken, usable = set(), HA_PREFIX.num_addresses - 2
    for host in sorted(hosts):
        offset = zlib.crc32(host.encode()) % usable
        while offset in taken:
            offset = (offset + 1) % usable
        taken.add(offset)
        yield host, IPv4Interface((HA_PREFIX[1 + offset], HA_PREFIX.prefixlen))


def check_reach(
    record: Record,
    group: HaGroup,
    ports: Iterable[Port],
    subnets: Iterable[Subnet],
    networks: Mapping[str, Network | None],
    hosts: Mapping[str, Host],
) -> None:
    """Any of the hosts may be the master, so each must reach all that the router does."""
    names = [member.host for member in group.members]
    cut_off = [name for name in names if not (name in hosts and hosts[name].tunnel_ip)]
    for network_id, port in {port.network: port for port in ports}.items():
        network = networks[network_id]
        segments = network.segments_for(port) if network else ()
        is_ha = network_id == group.network_id
        place = record.at("ha_network" if is_ha else "hosts")
        what = f"{'ha_network' if is_ha else 'network'} {quote(network_id)}"
        if segments and all(segment.network_type is NetworkType.LOCAL for segment in segments):
            record.fail(place, f"{what} is local, so it can't reach all of {', '.join(names)}")
        elif segments and cut_off and all(segment.is_overlay for segment in segments):
            record.fail(place, f"{what} can't reach {quote(cut_off[0])}, which has no tunnel_ip under hosts")
            break
    for subnet in subnets:
        for prefix in (HA_PREFIX, VIRTUAL_PREFIX):
            if subnet.cidr.version == 4 and subnet.cidr.overlaps(prefix):
                record.fail(
                    record.at("hosts"), f"subnet {quote(subnet.id)} overlaps {prefix}, which VRRP uses"
                )
