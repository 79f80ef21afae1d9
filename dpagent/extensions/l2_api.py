"""What the agent offers to an L2 extension."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from dpagent.common.text import quote
from dpagent.extensions import fields
from dpagent.extensions.agent_api import AgentApi, Context
from dpagent.extensions.claims import REGISTER_BITS
from dpagent.extensions.encoding import Encoder, Scope, queue_number
from dpagent.extensions.flows import Action, Flow, FlowError, OwnPort, Register, Table, Zone
from dpagent.model import values
from dpagent.model.decisions import Decision, Topic
from dpagent.model.resources import TUNNEL_TYPES, NetworkType
from dpagent.ovs.flow import Role, cookie_prefix
from dpagent.ovs.pipeline.hooks import STAGES, Hook
from dpagent.ovs.queues import Queues
from dpagent.ovs.settings import SwitchSettings
from dpagent.ovs.wiring import tunnel_interface

FLOWS, BRIDGE, WATCH, PACKET = "flows", "bridge", "watch", "packet"
QUEUES, DECISIONS = "queues", "decisions"
PACKETS_OUT_PER_SECOND = 1000
_BRIDGE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,14}")
_PACKET_BYTES = range(14, 60_000)
_WAY_TO_ROLE = {
    Role.INTEGRATION: "request_int_br",
    Role.TUNNEL: "request_tun_br",
    Role.PHYSICAL: "request_physical_br",
}


class Packet(NamedTuple):
    """A frame that met TO_EXTENSION."""

    bridge: str
    in_port: int
    data: bytes


class DecisionWatch(NamedTuple):
    callback: Callable[[Sequence[Decision], Mapping[str, int]], object]
    topics: frozenset[Topic]
    pps: int
    burst: int


def _name(text: str) -> str:
    try:
        return values.identifier(text)
    except (ValueError, TypeError):
        raise FlowError(
            f"{quote(text)} is not a name; use 1 to 64 letters, digits, '-', '_' or '.'"
        ) from None


class Bridge:
    """A bridge as one extension has it. All that it states here is its own."""

    def __init__(self, api: "L2AgentApi", scope: Scope) -> None:
        self.name = scope.bridge
        # The top 16 bits of each of its flows' cookies.
        self.cookie = cookie_prefix(api._owner_number)
        self._api = api
        self._scope = scope
        self._tables: dict[str, Table] = {}

    def request_table(self, name: str, hook: Hook) -> Table:
        """Frames meet a hook's tables by the order of `[agent] extensions`, and then of these requests."""
        if not isinstance(hook, Hook):
            raise FlowError(f"{quote(hook)} is not a Hook")
        if hook in STAGES and (role := STAGES[hook].bridge) is not self._scope.role:
            raise FlowError(
                f"{hook.name} is not on bridge {self.name}; use the bridge of {_WAY_TO_ROLE[role]}"
            )
        return self._table(name, hook, len(self._tables))

    def request_subtable(self, name: str, parent: Table) -> Table:
        """A table that frames enter only by Goto or Track, from one at the same hook."""
        if parent not in self._tables.values():
            raise FlowError(f"{quote(parent)} is not one of this extension's tables on bridge {self.name}")
        return self._table(name, parent.hook, None)

    def _table(self, name: str, hook: Hook, turn: int | None) -> Table:
        table = self._tables.setdefault(name, Table(self._scope.owner, self.name, hook, _name(name), turn))
        if (table.hook, table._turn is None) != (hook, turn is None):
            raise FlowError(f"table {name!r} was requested before, for another use; give each its own name")
        return table

    def request_tunnel_port(
        self, name: str, tunnel_type: str = "vxlan", *, key: int | None = None, udp_port: int | None = None
    ) -> OwnPort:
        """Flows set its far end and, unless it has a `key`, its tunnel id."""
        switch = self._api._switch
        if switch.local_ip is None:
            raise FlowError("a tunnel port needs [ovs] local_ip; set it")
        if tunnel_type not in TUNNEL_TYPES:
            raise FlowError(f"{quote(tunnel_type)} is not one of {', '.join(sorted(TUNNEL_TYPES))}")
        kind, options = tunnel_interface(switch, NetworkType(tunnel_type))
        for option, value in (("key", key), ("dst_port", udp_port)):
            if value is not None:
                options[option] = str(int(value))
        return OwnPort(
            self._scope.owner, self.name, self._port_name(name), kind, tuple(sorted(options.items()))
        )

    def request_patch_ports(self, name: str, other: "Bridge") -> tuple[OwnPort, OwnPort]:
        """The end on this bridge, and the end on the other."""
        if other._api is not self._api or other is self:
            raise FlowError("a patch joins two different bridges, as one extension requested them")
        owner, near = self._scope.owner, self._port_name(name)
        far = f"{near}:peer"
        return (
            OwnPort(owner, self.name, near, "patch", (("peer", far),), other.name),
            OwnPort(owner, other.name, far, "patch", (("peer", near),), self.name),
        )

    def _port_name(self, name: str) -> str:
        return f"{self._scope.owner}+{_name(name)}"

    def set_flows(self, key: str, flows: Iterable[Flow]) -> None:
        """Replace the flows stated under `key` on this bridge. Raises FlowError, and then changes nothing."""
        flows = tuple(flows)
        Encoder(self._scope).encode(flows)
        self._api._runner.state((FLOWS, self._scope, str(key)), flows)

    def send_packet(self, data: bytes, actions: Sequence[Action]) -> bool:
        """Says False, and sends nothing, above the rate limit."""
        actions = tuple(actions)
        Encoder(self._scope).packet_actions(actions)
        if len(data) not in _PACKET_BYTES:
            raise FlowError(f"a frame of {len(data)} bytes can't be sent")
        number = self._api._next_packet()
        if number is not None:
            self._api._runner.state((PACKET, self._scope, number), (bytes(data), actions))
        return number is not None


class L2AgentApi(AgentApi):
    def __init__(
        self, context: Context, switch: SwitchSettings, owner_number: int, may_skip_firewall: bool
    ) -> None:
        super().__init__(context)
        self._switch = switch
        self._owner_number = owner_number
        self._may_skip_firewall = may_skip_firewall
        self._bridges: dict[str, Bridge] = {}
        self._packets = itertools.count()
        self._packet_credit, self._credited_at = float(PACKETS_OUT_PER_SECOND), self._runner.clock()

    def _bridge(self, name: str, role: Role) -> Bridge:
        if name not in self._bridges:
            self._bridges[name] = Bridge(self, Scope(self.name, name, role, self._may_skip_firewall))
        return self._bridges[name]

    def request_int_br(self) -> Bridge:
        return self._bridge(self._switch.integration_bridge, Role.INTEGRATION)

    def request_tun_br(self) -> Bridge | None:
        return self._bridge(self._switch.tunnel_bridge, Role.TUNNEL) if self._switch.tunnel_types else None

    def request_phy_brs(self) -> list[Bridge]:
        return [self._bridge(name, Role.PHYSICAL) for name in self.view.physnets.values()]

    def request_physical_br(self, physnet: str) -> Bridge | None:
        name = self.view.physnets.get(physnet)
        return self._bridge(name, Role.PHYSICAL) if name else None

    def request_own_br(self, name: str) -> Bridge:
        """Make a bridge that only this extension programs."""
        switch = self._switch
        if not _BRIDGE_NAME.fullmatch(name):
            raise FlowError(
                f"{quote(name)} is not a bridge's name; use 1 to 15 letters, digits, '-', '_' or '.'"
            )
        if name in (switch.integration_bridge, switch.tunnel_bridge, *switch.bridge_mappings.values()):
            raise FlowError(f"bridge {name} is in the agent's configuration; choose another name")
        self._runner.state((BRIDGE, name), True)
        return self._bridge(name, Role.EXTENSION)

    def request_register(self, name: str, width: int) -> Register:
        """Bits that travel with a frame within one bridge, and start as 0."""
        if not isinstance(width, int) or not 0 < width <= REGISTER_BITS:
            raise FlowError(f"a register has 1 to {REGISTER_BITS} bits, not {quote(width)}")
        return Register(self.name, _name(name), width)

    def request_zone(self, name: str) -> Zone:
        return Zone(self.name, _name(name))

    def watch_floods(self, key: str, port_ids: Iterable[str]) -> None:
        """Have the frames that are flooded to these ports pass TO_PORT too."""
        self._runner.state((WATCH, str(key)), frozenset(map(str, port_ids)))

    def watch_decisions(
        self,
        callback: Callable[[Sequence[Decision], Mapping[str, int]], object],
        *,
        dropped: Iterable[str] = (),
        allowed: Iterable[str] = (),
        pps: int = 100,
        burst: int = 25,
    ) -> None:
        """Hear of these ports' drops and new connections, in place of those of the last call."""
        if not all(fields.number(name, 31, value) for name, value in (("pps", pps), ("burst", burst))):
            raise FlowError("pps and burst must be above 0")
        topics = [Topic(str(name), False) for name in dropped] + [Topic(str(name), True) for name in allowed]
        scope = self.request_int_br()._scope
        self._runner.state(
            (DECISIONS, scope, DECISIONS), DecisionWatch(callback, frozenset(topics), pps, burst)
        )

    def set_queues(
        self, physnet: str, minimum_kbps: Mapping[int, int], *, link_kbps: int | None = None
    ) -> None:
        """Guarantee a rate to each of these queues on the physnet's NICs. `SetQueue` puts frames into one."""
        minimums = (
            (queue_number(queue), fields.number("a rate", 31, kbps)) for queue, kbps in minimum_kbps.items()
        )
        link = None if link_kbps is None else fields.number("link_kbps", 31, link_kbps)
        self._runner.state((QUEUES, str(physnet)), Queues(link, tuple(sorted(minimums))))

    def _next_packet(self) -> int | None:
        now = self._runner.clock()
        earned = (now - self._credited_at) * PACKETS_OUT_PER_SECOND
        self._packet_credit = min(self._packet_credit + earned, PACKETS_OUT_PER_SECOND)
        self._credited_at = now
        if self._packet_credit < 1:
            return None
        self._packet_credit -= 1
        return next(self._packets)
