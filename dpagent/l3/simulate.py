"""What a router's rendered rules and routes do to the first packet of a connection. Pure."""

from collections.abc import Callable, Mapping
from ipaddress import ip_address, ip_interface, ip_network
from typing import Any, NamedTuple

from dpagent.l3.nftables import Json
from dpagent.l3.render import Rendering
from dpagent.model.packet import Packet
from dpagent.model.resources import Address, link_local_of

_DEEPEST = 16


class Act(NamedTuple):
    table: str
    chain: str
    # Its place in the chain, from 1.
    rule: int
    # drop, reject, dnat or snat
    kind: str


class Way(NamedTuple):
    device: str
    next_hop: Address


class Passage(NamedTuple):
    packet: Packet
    acts: list[Act]
    # None if it is dropped, has no route, or is for the router itself.
    way: Way | None = None
    is_local: bool = False


def own_addresses(rendering: Rendering) -> dict[str, set[Address]]:
    """By device, with the link-local address that the kernel gives each."""
    own: dict[str, set[Address]] = {
        device: {ip_interface(text).ip for text in texts} for device, texts in rendering.addresses.items()
    }
    for device in rendering.network.devices:
        own.setdefault(device.name, set()).add(link_local_of(device.mac))
    return own


def route(
    rendering: Rendering, in_device: str | None, packet: Packet, choose: Callable[[list[Way]], Way]
) -> Passage:
    """With no `in_device`, the router sends the packet itself. `choose` picks one of several equal ways."""
    walk = _Walk(rendering.tables, packet, in_device)
    if in_device and not walk.run("prerouting"):
        return Passage(walk.packet, walk.acts)
    if any(walk.packet.destination in each for each in own_addresses(rendering).values()):
        return Passage(walk.packet, walk.acts, is_local=walk.run("input"))
    if not (ways := _ways(rendering, walk.packet.destination)):
        return Passage(walk.packet, walk.acts)
    way = choose(ways) if len(ways) > 1 else ways[0]
    walk.out_device = way.device
    goes_on = (not in_device or walk.run("forward")) and walk.run("postrouting")
    return Passage(walk.packet, walk.acts, way if goes_on else None)


def _ways(rendering: Rendering, destination: Address) -> list[Way]:
    routes = {
        ip_network(cidr): [Way(device, ip_address(via) if via else destination) for via, device in hops]
        for cidr, hops in rendering.routes.items()
    }
    for device, texts in rendering.addresses.items():
        routes |= {ip_interface(text).network: [Way(device, destination)] for text in texts}
    fitting = [cidr for cidr in routes if destination in cidr]
    return routes[max(fitting, key=lambda cidr: cidr.prefixlen)] if fitting else []


class _Walk:
    def __init__(self, tables: Mapping[str, list[Json]], packet: Packet, in_device: str | None) -> None:
        self.packet = packet
        self.acts: list[Act] = []
        self.out_device: str | None = None
        self._tables = tables
        self._in_device = in_device

    def run(self, hook: str) -> bool:
        """Says whether the packet goes on."""
        entrances = [
            (chain["hook"][2], table, chain["name"], chain["hook"][0])
            for table, chains in self._tables.items()
            for chain in chains
            if hook in chain.get("hook", ())
        ]
        is_translated = False
        for _, table, chain, kind in sorted(entrances):
            if is_translated and kind == "nat":
                continue
            verdict = self._chain(table, chain, 0)
            if verdict in ("drop", "reject"):
                return False
            is_translated |= verdict in ("dnat", "snat")
        return True

    def _chain(self, table: str, name: str, depth: int) -> str | None:
        rules = next(chain["rules"] for chain in self._tables[table] if chain["name"] == name)
        for number, (*conditions, action) in enumerate(rules, 1):
            # One packet is within every limit, and a helper only watches.
            if "ct helper" in action or any("limit" in condition for condition in conditions):
                continue
            if not all(self._holds(**condition["match"]) for condition in conditions):
                continue
            [(kind, detail)] = action.items()
            if kind == "jump":
                if depth < _DEEPEST and (verdict := self._chain(table, detail["target"], depth + 1)):
                    return verdict
                continue
            if kind in ("dnat", "snat"):
                self._translate(kind, detail)
            if kind not in ("accept", "return"):
                self.acts.append(Act(table, name, number, kind))
            return None if kind == "return" else str(kind)
        return None

    def _translate(self, kind: str, detail: Json) -> None:
        address, port = ip_address(detail["addr"]), detail.get("port", self.packet.port)
        if isinstance(port, dict):
            port = dict(port["map"]["data"]["set"])[self.packet.port]
        self.packet = (
            self.packet._replace(destination=address, port=port)
            if kind == "dnat"
            else self.packet._replace(source=address)
        )

    def _holds(self, op: str, left: Json, right: Any) -> bool:
        packet = self.packet
        if "&" in left:
            return any(act.kind == "dnat" for act in self.acts) == (op == "!=")
        [selector] = left.values()
        value = {
            "iifname": self._in_device,
            "oifname": self.out_device,
            "nfproto": f"ipv{packet.source.version}",
            "l4proto": packet.protocol,
            "saddr": packet.source,
            "daddr": packet.destination,
            "sport": packet.source_port,
            "dport": packet.port,
            "state": "new",
            "direction": "original",
        }[selector.get("key") or selector["field"]]
        match right:
            case {"prefix": {"addr": first, "len": length}}:
                return value in ip_network((first, length))
            case {"range": [low, high]}:
                return bool(low <= value <= high)
            case {"set": members}:
                return value in members
        return bool(value == right)
