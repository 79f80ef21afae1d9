"""An extension's own section of the model, which the extension reads and so validates."""

from collections.abc import Callable, Collection, Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from dpagent.common.text import quote, suggestion
from dpagent.model import protocols, values
from dpagent.model.format.document import Node, Nothing
from dpagent.model.format.needs import Fact, Need
from dpagent.model.format.problems import Problems
from dpagent.model.format.record import Record, reference
from dpagent.model.locality import Location, locate
from dpagent.model.resources import Address, ExtensionSection, Model, Prefix
from dpagent.model.routers import RouterInfo, resolve

_T = TypeVar("_T")
_Convert = Callable[[str], _T]

SectionReader = Callable[["Section"], object]


class _Item(NamedTuple):
    """What came of reading one entry or child on its own."""

    node: Node
    value: Any
    canonical: dict[str, Any]
    findings: "Findings"


@dataclass(frozen=True, slots=True)
class Findings:
    """What a reading rests on, and the items that the next one need not read again."""

    needs: set[Need] = field(default_factory=set)
    # By the ids of their nodes, at any depth.
    items: dict[int, _Item] = field(default_factory=dict)

    def take_in(self, items: Iterable[_Item]) -> None:
        for item in items:
            self.items[id(item.node)] = item
            self.needs.update(item.findings.needs)
            if item.findings.items:
                self.items.update(item.findings.items)

    def without(self, stale: Set[Need]) -> Mapping[int, _Item]:
        if self.needs.isdisjoint(stale):
            return self.items
        return {key: item for key, item in self.items.items() if item.findings.needs.isdisjoint(stale)}


class SectionReading:
    def __init__(
        self, model: Model | None, problems: Problems, earlier: Mapping[int, _Item] | None = None
    ) -> None:
        self.model = model
        self.problems = problems
        self.earlier = earlier or {}
        self.findings = Findings()
        self.sections: list[Section] = []
        self._routers: dict[str, RouterInfo] = {}
        self._holders: dict[str, dict[Address, str]] = {}

    def note(self, fact: Fact, subject: object) -> None:
        self.findings.needs.add((fact, subject))

    def router(self, router_id: str) -> RouterInfo | None:
        if (model := self.model) and router_id in model.routers and router_id not in self._routers:
            self._routers[router_id] = resolve(model.routers[router_id], model.ports, model.networks)
        return self._routers.get(router_id)

    def holders(self, network_id: str) -> dict[Address, str]:
        """Who has each address. A port counts before a floating IP."""
        if network_id not in self._holders:
            model, found = self.model or Model(), dict[Address, str]()
            for router in model.routers.values():
                if router.gateway and model.ports[router.gateway].network == network_id:
                    addresses = (each.address for each in router.floating_ips)
                    found |= dict.fromkeys(addresses, f"a floating IP of router {router.id}")
            ports = [port for port in model.ports.values() if port.network == network_id]
            self._holders[network_id] = found | {ip: port.id for port in ports[::-1] for ip in port.fixed_ips}
        return self._holders[network_id]


class Section:
    """A mapping in the model file. A fault is recorded with its line, and reading goes on with None.

    A converter takes text and returns a value, or raises ValueError with words that follow the quoted text.
    A key that is never asked for is an error.
    """

    address = staticmethod(values.unicast_address)
    boolean = staticmethod(values.boolean)
    identifier = staticmethod(values.identifier)
    mac = staticmethod(values.mac)
    number = staticmethod(values.number)
    port_range = staticmethod(values.port_range)
    protocol = staticmethod(protocols.parse)

    def __init__(self, node: Node, label: str, reading: SectionReading) -> None:
        self._keys = list(node.value) if isinstance(node.value, dict) else []
        self._record = Record(node, label, self._keys or ["its keys"], reading.problems)
        self._reading = reading
        self._asked: dict[str, None] = {}
        self._canonical: dict[str, Any] = {}
        reading.sections.append(self)

    @staticmethod
    def prefix(text: str) -> Prefix:
        return values.prefix(text)

    @staticmethod
    def one_of(*words: str) -> _Convert[str]:
        return values.OneOf(words)

    def port(self, text: str) -> str:
        """A converter. The extension is told where each port that it names is."""
        self._reading.note(Fact.NAMED_PORT, self._known("port", lambda model: model.ports, text))
        return text

    def network(self, text: str) -> str:
        self._reading.note(Fact.NETWORK, text)
        return self._known("network", lambda model: model.networks, text)

    def router(self, text: str) -> str:
        self._reading.note(Fact.ROUTER_PORTS, text)
        return self._known("router", lambda model: model.routers, text)

    def security_group(self, text: str) -> str:
        self._reading.note(Fact.GROUP, text)
        return self._known("security group", lambda model: model.security_groups, text)

    def find_port(self, port_id: str) -> Location | None:
        """None where the model file does not hold the ports, as beside Neutron."""
        self._reading.note(Fact.PORT, port_id)
        port = self._reading.model.ports.get(port_id) if self._reading.model else None
        return locate(port, None) if port else None

    def find_router(self, router_id: str) -> RouterInfo | None:
        self._reading.note(Fact.ROUTER, router_id)
        return self._reading.router(router_id)

    def find_bare_router(self, router_id: str) -> RouterInfo | None:
        """Without its floating IPs and routes, so that their changes cause no new reading."""
        self._reading.note(Fact.ROUTER_PORTS, router_id)
        router = self._reading.router(router_id)
        return replace(router, floating_ips=(), routes=()) if router else None

    def find_segments(self, network_id: str) -> list[tuple[str, int | None]]:
        """The type and segmentation id of each of a network's segments. Empty beside Neutron."""
        self._reading.note(Fact.NETWORK, network_id)
        network = self._reading.model.networks.get(network_id) if self._reading.model else None
        return (
            [(str(each.network_type), each.segmentation_id) for each in network.segments] if network else []
        )

    def find_networks(self) -> list[str]:
        """The ids of all networks. Empty beside Neutron."""
        self._reading.note(Fact.NETWORK, None)
        return list(self._reading.model.networks) if self._reading.model else []

    def holder_of(self, network_id: str, address: Address) -> str | None:
        """The id of the port that has an address, or words for whatever else has it."""
        model = self._reading.model or Model()
        self._reading.note(Fact.HOLDER, address)
        self._reading.note(Fact.NETWORK, network_id)
        if holder := self._reading.holders(network_id).get(address):
            return holder
        subnet = model.networks[network_id].subnet_of(address) if network_id in model.networks else None
        if subnet and subnet.pool_of(address):
            return f"the dhcp_pools of subnet {subnet.id}"
        return f"the gateway of subnet {subnet.id}" if subnet and subnet.gateway_ip == address else None

    def _known(self, kind: str, ids: Callable[[Model], Collection[str]], text: str) -> str:
        model = self._reading.model
        return reference(kind, ids(model))(text) if model else values.identifier(text)

    def has(self, key: str) -> bool:
        self._asked[key] = None
        return self._record.has(key)

    def get(self, key: str, convert: _Convert[_T]) -> _T | None:
        self._record.refuse_blank(key, "give it one, or remove the key")
        if not self.has(key):
            return None
        value, self._canonical[key] = self._convert(self._record.at(key), key, convert)
        return value

    def need(self, key: str, convert: _Convert[_T]) -> _T | None:
        if not self.has(key):
            self.fail(f"{key} is missing", key)
        return self.get(key, convert)

    def each(self, key: str, convert: _Convert[_T]) -> list[_T]:
        """A list of values. A lone value is a list of one."""
        self._record.refuse_blank(key, "write [] for none")
        if not self.has(key):
            return []
        converted = [self._convert(node, key, convert) for node in self._record.items(key)]
        self._canonical[key] = [text for _, text in converted]
        return [value for value, _ in converted if value is not None]

    def child(self, key: str) -> "Section":
        """The mapping under a key, which is empty if the key is absent."""
        place = self._record.at(key)
        child = self._section(place if self.has(key) else Node(Nothing.NULL, place.file, place.line), key)
        if self.has(key):
            self._canonical[key] = child._canonical
        return child

    def children(self, key: str) -> list["Section"]:
        """A list of mappings."""
        children = [self._section(node, key) for node in self._record.items(key)]
        if self.has(key):
            self._canonical[key] = [child._canonical for child in children]
        return children

    def entries(self, key: str) -> dict[str, "Section"]:
        """A mapping from ids to mappings, in the order of the ids."""
        nodes = self._record.entries(key)
        entries = {name: self._section(nodes[name], _entry_label(key, name)) for name in sorted(nodes)}
        if self.has(key):
            self._canonical[key] = {name: entry._canonical for name, entry in entries.items()}
        return entries

    def read_children(self, key: str, read: Callable[["Section"], _T]) -> list[_T]:
        """What `read` makes of each of `children`. It is not called again for one that is unchanged.

        So it may use nothing but its section, and nobody may change its result.
        """
        earlier = self._reading.earlier
        items = [
            earlier.get(id(node)) or self._read_item(node, key, read) for node in self._record.items(key)
        ]
        self._reading.findings.take_in(items)
        if self.has(key):
            self._canonical[key] = [item.canonical for item in items]
        return [item.value for item in items]

    def read_entries(self, key: str, read: Callable[["Section"], _T]) -> dict[str, _T]:
        """Like `read_children`, for `entries`."""
        nodes, earlier = self._record.unchecked_entries(key), self._reading.earlier

        def read_anew(name: str) -> _Item:
            self._record.check_id(key, name, nodes[name])
            return self._read_item(nodes[name], _entry_label(key, name), read)

        items = {name: earlier.get(id(nodes[name])) or read_anew(name) for name in sorted(nodes)}
        self._reading.findings.take_in(items.values())
        if self.has(key):
            self._canonical[key] = {name: item.canonical for name, item in items.items()}
        return {name: item.value for name, item in items.items()}

    def _read_item(self, node: Node, label: str, read: Callable[["Section"], object]) -> _Item:
        reading, section = self._reading, self._section(node, label)
        outer, reading.findings = reading.findings, Findings()
        try:
            return _Item(node, read(section), section._canonical, reading.findings)
        finally:
            reading.findings = outer

    def fail_entry(self, key: str, entry_id: str, message: str, entry_key: str = "") -> None:
        """Like `fail` on one of the entries under `key`. For a fault that shows only beside others."""
        node = self._record.at(key)
        for name in (entry_id, entry_key):
            node = node.value.get(name, node) if isinstance(node.value, dict) else node
        self._record.fail(node, f"{_entry_label(key, entry_id)}: {message}")

    def fail(self, message: str, key: str = "") -> None:
        """Refuse the model, at the line of `key` or else of this mapping."""
        self._record.fail(self._record.at(key), message)

    def _section(self, node: Node, name: str) -> "Section":
        return Section(node, f"{self._record.label}: {name}", self._reading)

    def _convert(self, node: Node, key: str, convert: _Convert[_T]) -> tuple[_T | None, object]:
        """The value, and its usual spelling if that reads the same."""
        value = self._record.convert(node, key, convert)
        usual: object = value if type(value) in (int, bool) else str(value)
        if isinstance(value, range):
            usual = value.start if len(value) == 1 else f"{value.start}:{value.stop - 1}"
        try:
            if value is not None and convert(str(usual)) == value:
                return value, usual
        except ValueError:
            pass
        return value, node.value

    def _refuse_unknown_keys(self) -> None:
        for key in self._keys:
            if key not in self._asked:
                otherwise = f"the keys are {', '.join(self._asked)}" if self._asked else "remove it"
                self.fail(f"unknown key {quote(key)}; {suggestion(key, self._asked, otherwise)}", key)


def _entry_label(key: str, entry_id: str) -> str:
    return f"{key}: {quote(entry_id)}"


def read_section(name: str, node: Node, reader: SectionReader, reading: SectionReading) -> ExtensionSection:
    root = Section(node, f"extension {quote(name)}", reading)
    value = None
    try:
        value = reader(root)
    except ValueError as error:
        # A reader may well stumble over the None of a fault that is recorded already.
        if all(section._record.sound for section in reading.sections):
            root.fail(str(error))
    else:
        for section in reading.sections:
            section._refuse_unknown_keys()
    ports = [str(subject) for fact, subject in reading.findings.needs if fact is Fact.NAMED_PORT]
    return ExtensionSection(root._canonical, value, frozenset(ports))


def unread_section(node: Node) -> ExtensionSection:
    return ExtensionSection(plain(node), None, frozenset())


def plain(node: Node) -> Any:
    if isinstance(node.value, Mapping):
        return {key: plain(child) for key, child in node.value.items()}
    if isinstance(node.value, list):
        return [plain(child) for child in node.value]
    return None if isinstance(node.value, Nothing) else node.value
