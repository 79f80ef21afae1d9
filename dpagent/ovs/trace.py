"""Asking the switch what it would do with a packet, and reading its answer."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from dpagent.model import protocols
from dpagent.model.packet import Packet
from dpagent.model.share import Attachment
from dpagent.ovs import appctl

_BRIDGE = re.compile(r'( *)bridge\("(.*)"\)')
_LOOKUP = re.compile(r"( *\d+)\. (.*)")
_COOKIE = re.compile(r"cookie (0x[0-9a-f]+)")
_OUTPUT = re.compile(r"output:(\d+)|-> output port is (\d+)")
_PEER = re.compile(r"set_field:(\S+)->tun_(?:ipv6_)?dst")
_NAMES = {protocols.TCP: "tcp", protocols.UDP: "udp"}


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
    bridge: str
    # None for plain switching.
    ofport: int | None
    peer: str | None


def ask(
    rundir: Path, pid: int, bridge: str, arrival: Attachment, macs: tuple[str, str], packet: Packet
) -> str:
    """Blocks. Given no real packet, the switch sends and learns nothing."""
    kind, prefix = ("ip", "nw") if packet.source.version == 4 else ("ipv6", "ipv6")
    fields = [
        f"in_port={arrival.ofport}",
        *([f"dl_vlan={arrival.vlan_tag}"] if arrival.vlan_tag else []),
        f"dl_src={macs[0]}",
        f"dl_dst={macs[1]}",
        kind,
        f"nw_proto={packet.protocol}",
    ]
    fields += ["nw_ttl=64", f"{prefix}_src={packet.source}", f"{prefix}_dst={packet.destination}"]
    if name := _NAMES.get(packet.protocol):
        fields += [f"{name}_src={packet.source_port}", f"{name}_dst={packet.port}"]
    else:
        fields.append(f"icmp{'' if kind == 'ip' else 'v6'}_type={packet.port}")
    with appctl.connected(rundir, pid) as run:
        return run("ofproto/trace", bridge, ",".join(fields))


def parse(text: str) -> tuple[list[Hit], list[Exit]]:
    hits: list[Hit] = []
    exits: list[Exit] = []
    # A patch port nests one bridge's lines in another's, by their indentation.
    bridges: list[tuple[int, str]] = []
    peer, follows_output = None, False
    for line in text.splitlines():
        words = line.strip()
        depth = len(line) - len(line.lstrip())
        if entered := _BRIDGE.fullmatch(line):
            bridges = [*(each for each in bridges if each[0] < depth), (depth, entered[2])]
        elif lookup := _LOOKUP.fullmatch(line):
            if "No match" not in words:
                cookie = _COOKIE.search(words)
                hits.append(
                    Hit(bridges[-1][1], int(lookup[1]), int(cookie[1], 16) if cookie else 0, lookup[2])
                )
        elif hits and depth and words and set(words) != {"-"}:
            while len(bridges) > 1 and depth <= bridges[-1][0]:
                bridges.pop()
            hits[-1].actions.append(words)
            peer = found[1] if (found := _PEER.search(words)) else peer
            if follows_output and words.startswith(">>"):
                exits.pop()
            follows_output = False
            if output := _OUTPUT.fullmatch(words):
                exits.append(Exit(bridges[-1][1], int(output[1] or output[2]), peer))
                follows_output = True
            elif words == "NORMAL":
                exits.append(Exit(bridges[-1][1], None, None))
    return hits, exits
