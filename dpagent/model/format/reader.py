"""From the files of a model to a checked Model."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from dpagent.common.text import quote
from dpagent.model import values
from dpagent.model.format import keys, trunks
from dpagent.model.format.digest import Digest, digest_of
from dpagent.model.format.document import VERSION, DocumentParser, Node, Nothing
from dpagent.model.format.extensions import ExtensionSections, FindReader
from dpagent.model.format.groups import read_address_group, read_security_group
from dpagent.model.format.networks import read_network
from dpagent.model.format.ports import dhcp_ports, read_port
from dpagent.model.format.problems import Problem, Problems
from dpagent.model.format.record import Claims, Record
from dpagent.model.format.routers import Known, read_router
from dpagent.model.resources import Host, Model, Port

_SECTIONS = [name for name in keys.MODEL if name != "version"]
_Sections = dict[str, dict[str, Node]]
Files = Iterable[tuple[str, bytes]]


class Reading(NamedTuple):
    model: Model
    warnings: list[Problem]
    digest: Digest


class Whole(NamedTuple):
    """A reading, and what went into it."""

    reading: Reading
    parser: DocumentParser
    roots: list[Node]
    sections: _Sections
    claims: Claims
    repetitive: set[str]
    known: Known
    extensions: ExtensionSections


def read_whole(files: Files, find_reader: FindReader) -> Whole:
    """Merge and check (name, content) pairs. Raises ModelError with every fault found."""
    problems, claims = Problems(), Claims()
    parser = DocumentParser(problems)
    roots = [parser.parse(*file) for file in files]
    sections = _merge(roots, problems, is_whole=True)
    hosts = {name: read_host(name, node, claims, problems) for name, node in sections["hosts"].items()}
    underlay_version = underlay_of(hosts.values())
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
    sound_networks = {name: network for name, network in networks.items() if network}
    subnets = {
        subnet.id: (network, subnet) for network in sound_networks.values() for subnet in network.subnets
    }
    known = Known(
        networks,
        {name: subnets.get(name) for name in claims.named("subnet")},
        {name: ports.get(name) for name in sections["ports"]},
        hosts,
    )
    for port in ports.values():
        for fault in trunks.faults(port, known.ports, sound_networks) if port.sub_ports else ():
            problems.error(sections["ports"][port.id], f"port {quote(port.id)}: {fault}")
    routers = {
        name: read_router(name, node, known, claims, problems) for name, node in sections["routers"].items()
    }
    derived = [port for network in sound_networks.values() for port in dhcp_ports(network)]
    derived += [port for _, own_ports in routers.values() for port in own_ports]
    model = Model(
        hosts,
        sound_networks,
        ports | {port.id: port for port in derived},
        groups,
        address_groups,
        {name: router for name, (router, _) in routers.items()},
    )
    extensions = ExtensionSections(sections["extensions"], find_reader)
    # A resource that is wrong would be reported again as unknown, wherever an extension names it.
    read = extensions.read(None if problems.has_errors else model, problems)
    problems.raise_if_any()

    model = dataclasses.replace(model, extensions=read)
    for network, cut_off in cut_off_hosts(model, model.ports.values()).items():
        problems.warn(
            sections["networks"][network],
            f"network {quote(network)} spans hosts, but {quote(', '.join(sorted(cut_off)))} "
            "has no tunnel_ip under hosts and can't be reached",
        )
    reading = _reading(model, sections, extensions, problems)
    return Whole(reading, parser, roots, sections, claims, problems.repetitive, known, extensions)


def read_extensions_only(files: Files, find_reader: FindReader) -> Reading:
    """The model file of a host under Neutron."""
    problems = Problems()
    parser = DocumentParser(problems)
    sections = _merge([parser.parse(*file) for file in files], problems, is_whole=False)
    extensions = ExtensionSections(sections["extensions"], find_reader)
    model = Model(extensions=extensions.read(None, problems))
    problems.raise_if_any()
    return _reading(model, sections, extensions, problems)


def _reading(model: Model, sections: _Sections, extensions: ExtensionSections, problems: Problems) -> Reading:
    entries = ((section, name) for section in sections.keys() - {"extensions"} for name in sections[section])
    return Reading(model, sorted(problems.warnings), digest_of(entries, model) + extensions.digest())


def _merge(documents: list[Node], problems: Problems, *, is_whole: bool) -> _Sections:
    essential = "networks" if is_whole else "extensions"
    sections: _Sections = {name: {} for name in _SECTIONS}
    roots = []
    for document in documents:
        root = Record(document, "model", keys.MODEL, problems)
        roots.append(root)
        if isinstance(root.node.value, Nothing):
            root.fail(root.node, f"the file is empty; to delete everything, write '{essential}: {{}}'")
        root.get("version", _version)
        for name in ("networks", "ports"):
            root.refuse_blank(name, f"to delete them all, write '{name}: {{}}'")
        for name, section in sections.items():
            if not is_whole and name != essential and root.entries(name):
                root.fail(root.at(name), f"{name} come from Neutron on this host; keep only extensions here")
            for key, node in root.entries(name).items():
                if (first := section.setdefault(key, node)) is not node:
                    root.fail(node, f"{name}: duplicate id {quote(key)}, first at {first.file}:{first.line}")
    if all(root.sound for root in roots):
        if not any(root.has(essential) for root in roots):
            message = f"it is empty, with no {essential} key; to delete everything, write '{essential}: {{}}'"
            if sections["extensions"]:
                message += "; extensions alone are for a host whose --config-file has a transport_url"
            roots[0].fail(roots[0].node, message)
        if not any(root.has("version") for root in roots):
            roots[0].fail(roots[0].node, f"version is missing; add 'version: {VERSION}'")
    return sections


def _version(text: str) -> int:
    try:
        return values.number(VERSION, VERSION)(text)
    except ValueError:
        raise ValueError(f"is not supported; this dpagent reads version {VERSION}") from None


def read_host(name: str, node: Node, claims: Claims, problems: Problems) -> Host:
    record = Record(node, f"host {quote(name)}", keys.HOST, problems)
    if tunnel_ip := record.get("tunnel_ip", values.unicast_address):
        claims.claim(("tunnel_ip", tunnel_ip), record, record.at("tunnel_ip"), "tunnel_ip", tunnel_ip)
    return Host(name, tunnel_ip)


def underlay_of(hosts: Iterable[Host]) -> int:
    """The IP version whose headers the networks' MTUs leave room for."""
    return max((host.tunnel_ip.version for host in hosts if host.tunnel_ip), default=4)


def cut_off_hosts(model: Model, ports: Iterable[Port]) -> dict[str, set[str]]:
    """For each overlay network that spans hosts, those that have no tunnel_ip."""
    hosts_on_overlay: defaultdict[str, set[str]] = defaultdict(set)
    for port in ports:
        if port.host and all(
            segment.is_overlay for segment in model.networks[port.network].segments_for(port)
        ):
            hosts_on_overlay[port.network].add(port.host)
    reachable = {host.id for host in model.hosts.values() if host.tunnel_ip}
    return {
        network: hosts - reachable
        for network, hosts in hosts_on_overlay.items()
        if len(hosts) > 1 and not hosts <= reachable
    }
