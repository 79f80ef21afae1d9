"""What a router's rendered rules and routes do to the first packet of a connection. Pure."""

from collections.abc import Mapping
from ipaddress import ip_address, ip_interface, ip_network
from typing import Any, NamedTuple

from dpagent.l3.nftables import Json
from dpagent.l3.render import Rendering
from dpagent.model.packet import Packet
from dpagent.model.resources import Address

_DEEPEST = 16


class Act(NamedTuple):
    table: str
    chain: str
    # Its place in the chain, from 1.
    rule: int
    # drop, reject, dnat or snat
    kind: str


class Passage(NamedTuple):
    packet: Packet
    acts: list[Act]
    # None if it is dropped, has no route, or is for the router itself.
    device: str | None = None
    next_hop: Address | None = None
    is_local: bool = False


def route(rendering: Rendering, in_device: str, packet: Packet) -> Passage:
    walk = _Walk(rendering.tables, packet, in_device)
    walk.run("prerouting")
    addresses, routes = rendering.addresses, rendering.routes
    own = [(ip_interface(text), device) for device, texts in addresses.items() for text in texts]
    destination = walk.packet.destination
    if any(address.ip == destination for address, _ in own):
        return Passage(walk.packet, walk.acts, is_local=walk.run("input"))
    ways = [(address.network, None, device) for address, device in own]
    ways += [(ip_network(cidr), *hops[0]) for cidr, hops in routes.items()]  # type: ignore[misc]
    fitting = [way for way in ways if destination in way[0]]
    if not fitting:
        return Passage(walk.packet, walk.acts)
    _, via, walk.out_device = max(fitting, key=lambda way: way[0].prefixlen)
    if not (walk.run("forward") and walk.run("postrouting")):
        return Passage(walk.packet, walk.acts)
    return Passage(walk.packet, walk.acts, walk.out_device, ip_address(via) if via else destination)


class _Walk:
    def __init__(self, tables: Mapping[str, list[Json]], packet: Packet, in_device: str) -> None:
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
