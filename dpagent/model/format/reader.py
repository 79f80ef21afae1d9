"""From the files of a model to a checked Model."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from dpagent.common.text import quote
from dpagent.model import values
from dpagent.model.format.document import DocumentParser, Node, Nothing
from dpagent.model.format.groups import read_address_group, read_security_group
from dpagent.model.format.networks import read_network
from dpagent.model.format.ports import dhcp_ports, read_port
from dpagent.model.format.problems import Problem, Problems
from dpagent.model.format.record import Claims, Record
from dpagent.model.resources import Host, Model

VERSION = 1

_SECTIONS = ("hosts", "networks", "ports", "security_groups", "address_groups", "routers", "extensions")
_Sections = dict[str, dict[str, Node]]


class Reading(NamedTuple):
    model: Model
    warnings: list[Problem]


def read_model(files: Iterable[tuple[str, bytes]]) -> Reading:
    """Merge and check (name, content) pairs. Raises ModelError with every fault found."""
    problems, claims = Problems(), Claims()
    sections = _merge(files, problems)
    hosts = {name: _read_host(name, node, claims, problems) for name, node in sections["hosts"].items()}
    underlay_version = max((host.tunnel_ip.version for host in hosts.values() if host.tunnel_ip), default=4)
    networks = {
        name: read_network(name, node, underlay_version, claims, problems)
        for name, node in sections["networks"].items()
    }
    address_groups = {
        name: read_address_group(name, node, problems) for name, node in sections["address_groups"].items()
    }
    groups = {
        name: read_security_group(name, node, sections["security_groups"], address_groups, problems)
        for name, node in sections["security_groups"].items()
    }
    ports = {
        name: port
        for name, node in sections["ports"].items()
        if (port := read_port(name, node, networks, groups, claims, problems))
    }
    for name, node in sections["routers"].items():
        problems.error(node, f"router {quote(name)}: routers are not supported by this version; remove it")
    for name, node in sections["extensions"].items():
        problems.warn(node, f"extension {quote(name)} is not installed, so its section is ignored")
    problems.raise_if_any()

    sound_networks = {name: network for name, network in networks.items() if network}
    ports |= {port.id: port for network in sound_networks.values() for port in dhcp_ports(network)}
    model = Model(hosts, sound_networks, ports, groups, address_groups)
    _warn_of_hosts_without_tunnels(model, sections["networks"], problems)
    return Reading(model, sorted(problems.warnings))


def _merge(files: Iterable[tuple[str, bytes]], problems: Problems) -> _Sections:
    parser = DocumentParser(problems)
    sections: _Sections = {name: {} for name in _SECTIONS}
    roots = []
    for file, data in files:
        root = Record(parser.parse(file, data), "model", ("version", *_SECTIONS), problems)
        roots.append(root)
        if isinstance(root.node.value, Nothing):
            root.fail(root.node, "the file is empty; to delete everything, write 'networks: {}'")
        root.get("version", _version)
        for name in ("networks", "ports"):
            root.refuse_blank(name, f"to delete them all, write '{name}: {{}}'")
        for name, section in sections.items():
            for key, node in root.entries(name).items():
                if (first := section.setdefault(key, node)) is not node:
                    root.fail(node, f"{name}: duplicate id {quote(key)}, first at {first.file}:{first.line}")
    if all(root.sound for root in roots):
        if not any(root.has("networks") for root in roots):
            message = "it is empty, with no networks key; to delete everything, write 'networks: {}'"
            roots[0].fail(roots[0].node, message)
        if not any(root.has("version") for root in roots):
            roots[0].fail(roots[0].node, f"version is missing; add 'version: {VERSION}'")
    return sections


def _version(text: str) -> int:
    try:
        return values.number(VERSION, VERSION)(text)
    except ValueError:
        raise ValueError(f"is not supported; this dpagent reads version {VERSION}") from None


def _read_host(name: str, node: Node, claims: Claims, problems: Problems) -> Host:
    record = Record(node, f"host {quote(name)}", ("tunnel_ip",), problems)
    if tunnel_ip := record.get("tunnel_ip", values.unicast_address):
        claims.claim(("tunnel_ip", tunnel_ip), record, record.at("tunnel_ip"), "tunnel_ip", tunnel_ip)
    return Host(name, tunnel_ip)


def _warn_of_hosts_without_tunnels(model: Model, nodes: dict[str, Node], problems: Problems) -> None:
    hosts_on_overlay: defaultdict[str, set[str]] = defaultdict(set)
    for port in model.ports.values():
        if all(segment.is_overlay for segment in model.networks[port.network].segments_for(port)):
            hosts_on_overlay[port.network].add(port.host)
    reachable = {host.id for host in model.hosts.values() if host.tunnel_ip}
    for network, hosts in hosts_on_overlay.items():
        if len(hosts) > 1 and (cut_off := hosts - reachable):
            problems.warn(
                nodes[network],
                f"network {quote(network)} spans hosts, but {quote(', '.join(sorted(cut_off)))} "
                "has no tunnel_ip under hosts and can't be reached",
            )
