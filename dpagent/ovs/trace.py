"""Asking the switch what it would do with a packet, and reading its answer."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path

from dpagent.model import protocols
from dpagent.model.packet import Packet
from dpagent.model.resources import Address
from dpagent.model.share import Attachment
from dpagent.ovs import appctl

_BRIDGE = re.compile(r' *bridge\("(.*)"\)')
_LOOKUP = re.compile(r"( *\d+)\. (.*)")
_COOKIE = re.compile(r"cookie (0x[0-9a-f]+)")
_OUTPUT = re.compile(r"output:(\d+)|-> output port is (\d+)")
_SETTING = re.compile(r"set_field:(\S+)->(\w+)")
_PEER = re.compile(r"tun_(?:ipv6_)?dst=([0-9a-f.:]+)(?:,|$)")
# There, OVS shows its own hidden flow in place of "No match".
_MISS_BEHIND_A_PATCH = "reg0=0x2, priority 0"
_NAMES = {protocols.TCP: "tcp", protocols.UDP: "udp"}
# OVS has one name for a field in a flow's description, and others in actions.
_FIELDS = {
    "source_mac": ("dl_src", "eth_src"),
    "destination_mac": ("dl_dst", "eth_dst"),
    "tag": ("dl_vlan", "vlan_vid"),
    "source": ("nw_src", "ip_src", "ipv6_src"),
    "destination": ("nw_dst", "ip_dst", "ipv6_dst"),
    "source_port": ("tp_src", "tcp_src", "udp_src"),
    "port": ("tp_dst", "tcp_dst", "udp_dst"),
    "peer": ("tun_dst", "tun_ipv6_dst"),
    "tunnel_id": ("tun_id",),
}
_FIELD_OF = {alias: name for name, aliases in _FIELDS.items() for alias in aliases}
_TAG_BITS = 0xFFF


@dataclass(slots=True)
class Hit:
    """A flow that the packet met."""

    bridge: str
    table: int
    cookie: int
    match: str
    actions: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Exit:
    """An output, with the frame as the flows have left it by then."""

    bridge: str
    # None for plain switching.
    ofport: int | None
    _fields: Mapping[str, str]

    @property
    def macs(self) -> tuple[str, str]:
        return self._fields["source_mac"], self._fields["destination_mac"]

    @property
    def tag(self) -> int | None:
        return int(self._fields.get("tag", "0"), 0) & _TAG_BITS or None

    @property
    def peer(self) -> Address | None:
        return ip_address(self._fields["peer"]) if "peer" in self._fields else None

    @property
    def tunnel_id(self) -> int:
        return int(self._fields.get("tunnel_id", "0"), 0)

    def rewritten(self, sent: Packet) -> Packet:
        source, destination = (ip_address(self._fields[end]) for end in ("source", "destination"))
        port = int(self._fields.get("port", sent.port))
        source_port = int(self._fields.get("source_port", sent.source_port))
        return Packet(source, destination, sent.protocol, port, source_port)


def from_interface(arrival: Attachment) -> list[str]:
    return [f"in_port={arrival.ofport}", *([f"dl_vlan={arrival.vlan_tag}"] if arrival.vlan_tag else [])]


def from_tunnel(ofport: int, tunnel_id: int, peer: Address, own: Address) -> list[str]:
    prefix = "tun" if peer.version == 4 else "tun_ipv6"
    return [f"in_port={ofport}", f"tun_id={tunnel_id}", f"{prefix}_src={peer}", f"{prefix}_dst={own}"]


def ask(
    rundir: Path, pid: int, bridge: str, arrival: list[str], macs: tuple[str, str], packet: Packet
) -> str:
    """Blocks. Given no real packet, the switch sends and learns nothing."""
    kind, prefix = ("ip", "nw") if packet.source.version == 4 else ("ipv6", "ipv6")
    fields = [*arrival, f"dl_src={macs[0]}", f"dl_dst={macs[1]}", kind, f"nw_proto={packet.protocol}"]
    fields += ["nw_ttl=64", f"{prefix}_src={packet.source}", f"{prefix}_dst={packet.destination}"]
    if name := _NAMES.get(packet.protocol):
        fields += [f"{name}_src={packet.source_port}", f"{name}_dst={packet.port}"]
    else:
        fields.append(f"icmp{'' if kind == 'ip' else 'v6'}_type={packet.port}")
    with appctl.connected(rundir, pid) as run:
        return run("ofproto/trace", bridge, ",".join(fields))


@dataclass(slots=True)
class _Scope:
    """A clone or an output. What is changed within it is undone at its end."""

    depth: int
    actions_left: float
    fields: dict[str, str]


class _Headers:
    """The frame's fields, from one action to the next."""

    def __init__(self) -> None:
        self.fields: dict[str, str] = {}
        self._scopes: list[_Scope] = []

    def start(self, flow: str) -> None:
        pairs = (each.partition("=") for each in flow.split(","))
        self.fields = {_FIELD_OF[name]: value for name, _, value in pairs if name in _FIELD_OF}
        self._scopes.clear()

    def enter(self, depth: int) -> None:
        """OVS does not indent the table or bridge that a flow's last action leads to."""
        for scope in self._scopes:
            if depth < scope.depth:
                scope.actions_left = math.inf

    def act(self, depth: int, action: str) -> None:
        while self._scopes:
            scope = self._scopes[-1]
            if depth > scope.depth or (depth == scope.depth and scope.actions_left):
                scope.actions_left -= depth == scope.depth
                break
            self.fields = self._scopes.pop().fields
        if action.startswith(("clone(", "output")):
            self._scopes.append(_Scope(depth, _count_inner_actions(action), self.fields))
        elif action in ("pop_vlan", "strip_vlan"):
            self.fields = self.fields | {"tag": "0"}
        elif (setting := _SETTING.fullmatch(action)) and setting[2] in _FIELD_OF and "/" not in setting[1]:
            self.fields = self.fields | {_FIELD_OF[setting[2]]: setting[1]}


def _count_inner_actions(action: str) -> int:
    if not action.startswith("clone("):
        return 0
    inner, nested = action.removeprefix("clone(")[:-1], 1
    while nested:
        inner, nested = re.subn(r"\([^()]*\)", "", inner)
    return inner.count(",") + 1


def parse(text: str) -> tuple[list[Hit], list[Exit]]:
    reader = _Reader()
    for line in text.splitlines():
        reader.read(line)
    return reader.hits, reader.exits


class _Reader:
    def __init__(self) -> None:
        self.hits: list[Hit] = []
        self.exits: list[Exit] = []
        self._headers = _Headers()
        # A patch port nests one bridge's lines in another's, by their indentation.
        self._bridges: list[tuple[int, str]] = []
        # Where the packet went to conntrack. When it resumes, OVS names the trace's first bridge instead.
        self._suspended_on: list[str] = []
        self._follows_output = False

    def read(self, line: str) -> None:
        words, depth = line.strip(), len(line) - len(line.lstrip())
        if line.startswith("Flow: "):
            self._headers.start(line.removeprefix("Flow: "))
        elif entered := _BRIDGE.fullmatch(line):
            self._bridges = [*(each for each in self._bridges if each[0] < depth), (depth, entered[1])]
            self._headers.enter(depth)
        elif words == "thaw" and self._suspended_on:
            self._bridges = [(0, self._suspended_on.pop(0))]
        elif lookup := _LOOKUP.fullmatch(line):
            self._headers.enter(depth)
            self._look_up(int(lookup[1]), lookup[2])
        elif self.hits and depth and set(words) - {"-"}:
            while len(self._bridges) > 1 and depth <= self._bridges[-1][0]:
                self._bridges.pop()
            self._act(depth, words)

    def _look_up(self, table: int, match: str) -> None:
        if match.startswith("No match") or match == _MISS_BEHIND_A_PATCH:
            return
        cookie = _COOKIE.search(match)
        self.hits.append(Hit(self._bridges[-1][1], table, int(cookie[1], 16) if cookie else 0, match))
        # A learnt flow loads the peer in pieces, and the flow that outputs then matches it whole.
        if peer := _PEER.search(match):
            self._headers.fields = self._headers.fields | {"peer": peer[1]}

    def _act(self, depth: int, words: str) -> None:
        bridge = self._bridges[-1][1]
        self.hits[-1].actions.append(words)
        if not words.startswith(("->", ">>")):
            self._headers.act(depth, words)
        elif "forked to recirculate" in words:
            self._suspended_on.append(bridge)
        elif self._follows_output and words.startswith(">>"):
            self.exits.pop()
        output = _OUTPUT.fullmatch(words)
        self._follows_output = bool(output)
        if output or words == "NORMAL":
            self.exits.append(
                Exit(bridge, int(output[1] or output[2]) if output else None, self._headers.fields)
            )
