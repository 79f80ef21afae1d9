"""Reading ports, and deriving those of the DHCP servers."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from dpagent.common.text import quote
from dpagent.model import dhcp_options, values
from dpagent.model.format import keys
from dpagent.model.format.document import Node
from dpagent.model.format.networks import is_host_address, why_pooled
from dpagent.model.format.problems import Problems
from dpagent.model.format.record import Claims, Record, reference
from dpagent.model.format.trunks import read_sub_ports
from dpagent.model.resources import (
    DHCP_OWNER,
    Address,
    AddressPair,
    DhcpOption,
    Network,
    Port,
    SecurityGroup,
    derived_mac,
)


def read_port(
    port_id: str,
    node: Node,
    networks: Mapping[str, Network | None],
    groups: Mapping[str, SecurityGroup],
    claims: Claims,
    problems: Problems,
) -> Port | None:
    """`networks` holds None for a network whose own faults are already reported."""
    record = Record(node, f"port {quote(port_id)}", keys.PORT, problems)
    network_id = record.need("network", reference("network", networks))
    network = networks[network_id] if network_id else None
    host = record.need("host", values.identifier)
    mac = _read_mac(record, port_id, network_id, claims)
    fixed_ips = dict(record.each("fixed_ips", values.unicast_address))
    segment = place_addresses(record, network, fixed_ips, claims) if network else None

    secured = record.switch("port_security_enabled")
    group_ids = _read_group_ids(record, groups)
    pairs = _read_pairs(record, mac or "", network)
    for key, given in (("security_groups", group_ids), ("allowed_address_pairs", pairs)):
        if given and not secured:
            record.fail(record.at(key), f"{key} has no effect with port_security_enabled false; remove one")

    port = Port(
        port_id,
        network_id or "",
        host or "",
        mac or "",
        tuple(fixed_ips),
        secured,
        group_ids if secured else None,
        pairs,
        record.switch("admin_state_up"),
        record.get("dns_name", values.dns_name),
        _read_dhcp_options(record),
        segment,
        sub_ports=read_sub_ports(record, claims),
    )
    return port if network and record.sound else None


def default_mac(port_id: str) -> str:
    """Guests keep it in their own configuration, so it may never change.

    The first octet differs from that of the agent's own ports, so it can't collide with theirs.
    """
    return (b"\x0a" + hashlib.sha256(port_id.encode()).digest()[:5]).hex(":")


def _read_mac(record: Record, port_id: str, network_id: str | None, claims: Claims) -> str | None:
    record.refuse_blank("mac_address", "give one, or remove the key to derive it from the port's id")
    if record.has("mac_address"):
        name, mac = "mac_address", record.get("mac_address", values.mac)
    else:
        name, mac = "the derived mac_address", default_mac(port_id)
    if network_id and mac:
        claims.claim((network_id, mac), record, record.at("mac_address"), name, mac)
    return mac


def place_addresses(
    record: Record, network: Network, addresses: dict[Address, Node], claims: Claims
) -> str | None:
    """Check the addresses against the network. Returns the segment that they put the port on."""
    segments = set()
    for address, node in addresses.items():
        subnet = network.subnet_of(address)
        if subnet is None:
            record.fail(node, f"fixed_ips {quote(address)} is in no subnet of network {quote(network.id)}")
        elif not is_host_address(address, subnet.cidr):
            record.fail(node, f"fixed_ips {quote(address)} is not a host address in {subnet.cidr}")
        elif pooled := why_pooled(address, network):
            record.fail(node, f"fixed_ips {quote(address)} {pooled}")
        else:
            claims.claim((network.id, address), record, node, "the address", address)
            segments.add(subnet.segment)
    named = sorted(filter(None, segments))
    if len(named) > 1:
        record.fail(record.at("fixed_ips"), f"fixed_ips span the segments {' and '.join(named)}; keep to one")
    if not record.items("fixed_ips") and len(network.segments) > 1 and network.is_routed:
        record.fail(record.node, "fixed_ips is missing; on a routed network an address picks the segment")
    return named[0] if named else None


def _read_group_ids(record: Record, groups: Mapping[str, SecurityGroup]) -> tuple[str, ...] | None:
    record.refuse_blank("security_groups", "write [] to allow nothing, or remove the key to filter nothing")
    if not record.has("security_groups"):
        return None
    ids = sorted({name for name, _ in record.each("security_groups", reference("security group", groups))})
    stateless = [name for name in ids if not groups[name].stateful]
    if 0 < len(stateless) < len(ids):
        record.fail(
            record.at("security_groups"),
            f"security group {quote(stateless[0])} is stateless and another is stateful; use one kind",
        )
    return tuple(ids)


def _read_pairs(record: Record, own_mac: str, network: Network | None) -> tuple[AddressPair, ...]:
    pairs = set()
    for pair in record.records("allowed_address_pairs", keys.ADDRESS_PAIR):
        prefix, mac = pair.need("ip_address", values.prefix), pair.get("mac_address", values.mac)
        # A wider prefix only lets the port forward for others.
        if prefix and network and prefix.num_addresses == 1 and (pooled := why_pooled(prefix[0], network)):
            pair.fail(pair.at("ip_address"), f"ip_address {quote(prefix[0])} {pooled}")
        elif prefix:
            pairs.add(AddressPair(prefix, mac or own_mac))
    return tuple(sorted(pairs, key=str))


def _read_dhcp_options(record: Record) -> tuple[DhcpOption, ...]:
    options: dict[tuple[int, int, tuple[str, ...]], DhcpOption] = {}
    for item in record.records("extra_dhcp_opts", keys.DHCP_OPTION):
        version = item.get("ip_version", _ip_version) or 4
        name, value = item.need("opt_name", values.printable), item.need("opt_value", values.printable)
        if name is None or value is None:
            continue
        option = DhcpOption(name.strip().lower(), value, version)
        try:
            code, _, conditions = dhcp_options.parse(option)
        except dhcp_options.BadOption as error:
            item.fail(item.at(error.field), str(error))
            continue
        if options.setdefault((version, code, conditions), option) != option:
            item.fail(item.at("opt_name"), f"opt_name {quote(name)} is given twice; keep one")
    return tuple(option for _, option in sorted(options.items()))


def _ip_version(text: str) -> int:
    if text.strip() not in ("4", "6"):
        raise ValueError("is neither 4 nor 6")
    return int(text)


def dhcp_ports(network: Network) -> Iterator[Port]:
    """A port for each DHCP server. Every host derives the same ids and MACs."""
    addresses: defaultdict[tuple[str, str | None], list[Address]] = defaultdict(list)
    for subnet in network.subnets:
        for host, address in subnet.dhcp_servers:
            addresses[host, subnet.segment].append(address)
    for (host, segment), fixed_ips in addresses.items():
        port_id = f"dhcp:{segment or network.segments[0].id}:{host}"
        yield service_port(port_id, network.id, host, fixed_ips, segment, DHCP_OWNER)


def service_port(
    port_id: str, network_id: str, host: str, addresses: Iterable[Address], segment: str | None, owner: str
) -> Port:
    """Its id holds a colon, as none in a model file does, and gives it its MAC."""
    return Port(
        port_id,
        network_id,
        host,
        derived_mac(port_id),
        tuple(addresses),
        port_security_enabled=False,
        segment=segment,
        device_owner=owner,
    )
