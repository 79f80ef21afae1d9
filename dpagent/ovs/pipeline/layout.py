"""Every table, register and priority. No other module knows their numbers."""

from enum import IntEnum
from typing import NamedTuple

from dpagent.model.resources import Direction
from dpagent.model.share import Audience, Filtering
from dpagent.ovs.flow import Role, Table
from dpagent.ovs.match import Register


class Priority(IntEnum):
    MISS = 0
    CLASS = 100
    RESOURCE = 200
    EXCEPTION = 300
    OVERRIDE = 400
    ANNOUNCEMENT = 500
    OWN_ADDRESS = 600
    # Above an operator's own flows on a physnet bridge too.
    HOOK = 65000
    HOOK_EXCEPTION = 65001
    HOOK_OVERRIDE = 65002


def _int(number: int, name: str) -> Table:
    return Table(Role.INTEGRATION, number, name)


def _tun(number: int, name: str) -> Table:
    return Table(Role.TUNNEL, number, name)


class FirewallStage(NamedTuple):
    """The tables that one direction of the firewall runs through, in order."""

    direction: Direction
    entry: Table
    gate: Table
    state: Table
    recheck: Table
    verdict: Table
    reopen: Table
    next: Table


# The integration bridge, in the order that a frame meets it. The gaps leave room for stages between.
CLASSIFY = _int(0, "classify")
FROM_UPLINK = _int(5, "from-uplink")
RESTORE = _int(6, "restore-gateway")
SOURCE_ADDRESS = _int(10, "source-address")
ADVERTS = _int(11, "adverts")
SENDER = _int(12, "sender")
SENDER_MAC = _int(13, "sender-mac")
LEARN = _int(30, "learn")
FORWARD = _int(40, "forward")
DISPATCH = _int(41, "dispatch")
FLOOD = _int(42, "flood")
FLOOD_ONE = _int(43, "flood-one")
STEER = _int(44, "steer")
TO_SNAT = _int(45, "to-snat")
REROUTE = _int(46, "reroute")
MULTICAST = _int(47, "multicast")
MULTICAST_ROUTERS = _int(48, "multicast-routers")
REPORTS = _int(49, "reports")
TO_UPLINK = _int(50, "to-uplink")
NEIGHBOURS = _int(51, "neighbours")
NEIGHBOUR_ANSWER = _int(52, "neighbour-answer")
STRANGERS = _int(53, "strangers")
DELIVER = _int(70, "deliver")
FROM_PORT = FirewallStage(
    Direction.EGRESS,
    _int(20, "from-port"),
    _int(21, "egress-gate"),
    _int(22, "egress-state"),
    _int(23, "egress-recheck"),
    _int(24, "egress-verdict"),
    _int(25, "egress-reopen"),
    LEARN,
)
TO_PORT = FirewallStage(
    Direction.INGRESS,
    _int(60, "to-port"),
    _int(61, "ingress-gate"),
    _int(62, "ingress-state"),
    _int(63, "ingress-recheck"),
    _int(64, "ingress-verdict"),
    _int(65, "ingress-reopen"),
    DELIVER,
)

# Its lookups, which only set registers, and do nothing on a miss.
OWN_MACS = _int(79, "own-macs")
PORT_POLICY = _int(80, "port-policy")
RULES = {Direction.EGRESS: _int(81, "egress-rules"), Direction.INGRESS: _int(82, "ingress-rules")}
LEARNT_MACS = _int(83, "learnt-macs")
KNOWN_MACS = _int(84, "known-macs")
GROUPS = {Direction.EGRESS: _int(85, "egress-groups"), Direction.INGRESS: _int(86, "ingress-groups")}
MEMBERS = {Direction.EGRESS: _int(87, "egress-members"), Direction.INGRESS: _int(88, "ingress-members")}
SYMPTOMS = _int(89, "symptoms")
DROPS = _int(90, "drops")
MONITOR = _int(91, "monitor")
TO_WATCHERS = _int(92, "to-watchers")

# The tunnel bridge.
TUN_CLASSIFY = _tun(0, "classify")
TUN_PEERS = _tun(10, "peers")
TUN_FROM_TUNNEL = _tun(11, "from-tunnel")
TUN_FORWARD = _tun(20, "forward")
TUN_ARP_SENDER = _tun(21, "arp-sender")
TUN_ARP_ANSWER = _tun(22, "arp-answer")
TUN_DISPATCH = _tun(23, "dispatch")
TUN_FLOOD = _tun(24, "flood")
TUN_ARP_OWNERS = _tun(80, "arp-owners")
TUN_LEARNT_MACS = _tun(83, "learnt-macs")
TUN_KNOWN_MACS = _tun(84, "known-macs")

PHYSNET_SWITCHING = Table(Role.PHYSICAL, 0, "switching")

FIREWALL_TABLES = (
    *(*FROM_PORT[1:-1], *TO_PORT[1:-1], PORT_POLICY),
    *(*RULES.values(), *GROUPS.values(), *MEMBERS.values()),
    *(MONITOR, TO_WATCHERS),
)
SWITCHING_TABLES = (
    FROM_UPLINK,
    FORWARD,
    DISPATCH,
    FLOOD,
    FLOOD_ONE,
    TO_UPLINK,
    DELIVER,
    LEARNT_MACS,
    KNOWN_MACS,
    PHYSNET_SWITCHING,
)
TUNNEL_TABLES = (
    *(TUN_CLASSIFY, TUN_PEERS, TUN_FROM_TUNNEL, TUN_FORWARD, TUN_ARP_SENDER, TUN_ARP_ANSWER),
    *(TUN_DISPATCH, TUN_FLOOD, TUN_ARP_OWNERS, TUN_LEARNT_MACS, TUN_KNOWN_MACS),
)

# On every bridge: the table that leads from one extension's table to the next, and those that they get.
NEXT_EXTENSION = Table(Role.EXTENSION, 99, "next-extension")
EXTENSION_TABLES = range(100, 250)
EXTENSION_REGISTERS = [f"reg{number}" for number in range(6, 16)]
# No port has one of these as its ofport, so they are free as conntrack zones.
EXTENSION_ZONES = range(0xFF00, 0x10000)
# OVS hands out only ofports below 32768 by itself.
EXTENSION_OFPORTS = range(60_000, 65_000)

# The local VLAN of the frame's segment.
SEGMENT = Register("reg0", 0, 12)
FLOOD_CHUNK = Register("reg0", 12, 12)
_AUDIENCE = Register("reg0", 24, 3)
# The number of the port that the frame is from, and later of the one that it is for.
PORT = Register("reg1", 0, 16)
# In a flood, the number of the port that is next.
RECEIVER = Register("reg1", 16, 16)
_FILTERING = Register("reg2", 0, 3)
_LOOKUP = Register("reg2", 3, 2)
_BY_CONNECTION = Register("reg2", 5, 1)
_ALLOWED = Register("reg2", 7, 1)
DROP_CAUSE = Register("reg2", 8, 2)
_IS_PLAIN_REPLY = Register("reg2", 10, 1)
# Whether another host's copy of a distributed router has sent the frame.
_IS_ROUTED_ELSEWHERE = Register("reg2", 11, 1)
_CARRIED_MAC_IS = Register("reg2", 12, 2)
# A distributed router goes by the lowest number of its ports.
ROUTER = Register("reg2", 16, 16)
# The port's profile, and while the rules are looked up each of its groups in turn.
GROUP = Register("reg3", 0, 32)
# The far end that is being looked up: a kind of remote in the rules, or an address in an ARP request.
REMOTE = Register("reg4", 0, 32)
# The extension's table that the frame last entered, and a bit for each hook that it has been through.
POSITION = Register("reg5", 0, 8)
HOOKS_PASSED = Register("reg5", 8, 8)
IS_COPY = Register("reg5", 16, 1)
STAYS_ON_HOST = Register("reg5", 17, 1)
# While decisions are watched: a bit for each kind of tap that the frame is in, and what the tap has seen.
TAPS_ENTERED = Register("reg5", 18, 5)
OUTCOME = Register("reg5", 23, 2)
CHECK = Register("reg5", 25, 4)
IS_INGRESS = Register("reg5", 29, 1)
# A MAC taken from, or meant for, the body of an ARP or neighbour discovery packet.
CARRIED_MAC = Register("metadata", 0, 48)

AUDIENCE = {audience: _AUDIENCE.holds(number) for number, audience in enumerate(Audience)}
FILTERING = {filtering: _FILTERING.holds(number) for number, filtering in enumerate(Filtering, 1)}
ROUTED_ELSEWHERE = _IS_ROUTED_ELSEWHERE.holds(1)
NO_POLICY = _FILTERING.holds(0)

NOT_FOUND, FOUND, BEYOND_UPLINK = map(_LOOKUP.holds, range(3))
UNCHECKED_MAC, FOREIGN_MAC, OWN_MAC = map(_CARRIED_MAC_IS.holds, range(3))
BY_PACKET, BY_CONNECTION = map(_BY_CONNECTION.holds, range(2))
# A plain reply is no fragment and no ICMP error, so it shows the server's port itself.
NO_PLAIN_REPLY, PLAIN_REPLY = map(_IS_PLAIN_REPLY.holds, range(2))
# The rules with no remote, and those with one. A higher value stands for the rules that name one set.
ANY_REMOTE, BY_ADDRESS = map(REMOTE.holds, range(2))
REFUSED, ALLOWED = map(_ALLOWED.holds, range(2))
