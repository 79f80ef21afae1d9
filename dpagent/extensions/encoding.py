"""Checking an extension's flows and turning them into the switch's. This is where the isolation is."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from ipaddress import IPv4Address, IPv6Address
from typing import Any, NamedTuple

from dpagent.common.text import quote
from dpagent.extensions import fields, flows
from dpagent.extensions.claims import Claim, Sort, register_at
from dpagent.extensions.flows import Action, FlowError, OwnPort, Register, Table, Zone
from dpagent.ovs import actions as switch
from dpagent.ovs import flow as ovs
from dpagent.ovs.flow import Role
from dpagent.ovs.match import UNTAGGED, Bits, FieldValue, Masked, match, tagged
from dpagent.ovs.match import Register as Span
from dpagent.ovs.pipeline import hooks
from dpagent.ovs.pipeline.hooks import Hook
from dpagent.ovs.pipeline.layout import IS_COPY, PORT, SEGMENT, Priority

_TO_EXTENSION = ovs.ToAgent(ovs.Meter("packets to the extension", pps=100))
# As many as the switch has for HTB, less the default one.
_QUEUES = range(1, 0xF000)
_SENDING = flows.Redirect | flows.Forward | flows.Output
_MOST_WAYS = 64
_PORT_HOOKS = Hook.FROM_PORT_BEFORE_FIREWALL, Hook.FROM_PORT, Hook.TO_PORT_BEFORE_FIREWALL, Hook.TO_PORT
_CORE_FIELDS = {
    "port": (PORT, _PORT_HOOKS),
    "local_vlan": (SEGMENT, (*_PORT_HOOKS, Hook.TUNNEL_OUT)),
    "is_copy": (IS_COPY, tuple(Hook)),
}
_TYPED: dict[int, Callable[[int], Any]] = {
    32: IPv4Address,
    48: lambda number: number.to_bytes(6).hex(":"),
    128: IPv6Address,
}

# The claims that flows make, each with its port if it is for one.
Needs = dict[Claim, OwnPort | None]


class Scope(NamedTuple):
    """Who states flows, and on which bridge."""

    owner: str
    bridge: str
    role: Role
    may_skip_firewall: bool


class Encoder:
    def __init__(self, scope: Scope, take: Callable[[Claim], int] = lambda claim: 0) -> None:
        """Without `take`, which gives the numbers, it serves only to check. Its methods raise FlowError."""
        self.needs: Needs = {}
        self._scope = scope
        self._take = take
        # Those of the flow in hand.
        self._hook = Hook.OWN_PORT
        self._match: Mapping[Any, Any] = {}

    def encode(self, stated: Iterable[flows.Flow]) -> list[ovs.Flow]:
        return [encoded for flow in stated for encoded in self._flow(flow)]

    def packet_actions(self, actions: Sequence[Action]) -> bytes:
        if any(not isinstance(action, _SENDING) for action in actions):
            raise FlowError("a packet can be sent only with Redirect, Forward and Output")
        return b"".join(map(self._sending, actions))

    def _claim(self, claim: Claim, port: OwnPort | None = None) -> int:
        self.needs[claim] = port
        return self._take(claim)

    def _check_own(self, thing: object, kind: type[Table | Register | Zone | OwnPort]) -> None:
        what = "port" if kind is OwnPort else kind.__name__.lower()
        if not isinstance(thing, kind):
            raise FlowError(f"{quote(thing)} is not a {what} of extension {self._scope.owner}; request one")
        if thing.owner != self._scope.owner:
            raise FlowError(f"{what} {thing.name!r} belongs to extension {thing.owner}; request your own")
        if isinstance(thing, Table | OwnPort) and thing.bridge != self._scope.bridge:
            raise FlowError(f"{what} {thing.name!r} is on bridge {thing.bridge}, not on {self._scope.bridge}")

    def _table(self, table: Table) -> ovs.Table:
        self._check_own(table, Table)
        turn = "" if table._turn is None else f"{table.hook}:{table._turn}"
        number = self._claim(Claim(Sort.TABLE, table.owner, table.bridge, table.name, turn))
        return ovs.Table(self._scope.role, number, table.name)

    def _next_table(self, table: Table) -> ovs.Table:
        encoded = self._table(table)
        if table._turn is not None or table.hook is not self._hook:
            raise FlowError(
                f"table {table.name!r} is not a subtable at {self._hook.name}; use request_subtable"
            )
        return encoded

    def _register(self, register: Register) -> Span:
        self._check_own(register, Register)
        claim = Claim(Sort.REGISTER, register.owner, "", register.name, str(register.width))
        return register_at(self._claim(claim), register.width)

    def _bits(self, register: Register, value: object) -> Bits:
        return self._register(register).holds(fields.number(register.name, register.width, value))

    def _port(self, port: OwnPort) -> int:
        self._check_own(port, OwnPort)
        if port._peer_bridge:
            name = dict(port._options)["peer"]
            peer = OwnPort(port.owner, port._peer_bridge, name, "patch", (("peer", port.name),), port.bridge)
            self._claim(Claim(Sort.PORT, peer.owner, peer.bridge, peer.name), peer)
        return self._claim(Claim(Sort.PORT, port.owner, port.bridge, port.name), port)

    def _flow(self, flow: flows.Flow) -> Iterator[ovs.Flow]:
        if not isinstance(flow, flows.Flow):
            raise FlowError(f"{quote(flow)} is not a Flow")
        table = self._table(flow.table)
        if not isinstance(flow.priority, int) or not Priority.MISS < flow.priority <= 0xFFFF:
            raise FlowError(f"priority {quote(flow.priority)} is not from 1 to 65535; 0 is the table's miss")
        self._hook, self._match = flow.table.hook, flow.match
        meters = tuple(_meter(first) for first in flow.actions[:1] if isinstance(first, ovs.Meter))
        encoded = meters + self._actions(flow.actions[len(meters) :])
        for each in self._matches():
            yield ovs.Flow(table, flow.priority, each, encoded)

    def _matches(self) -> Iterator[bytes]:
        bits: list[Bits] = []
        choices: dict[str, Sequence[FieldValue]] = {}
        for name, value in self._match.items():
            if isinstance(name, Register):
                bits.append(self._bits(name, value))
                continue
            field = fields.field_named(name)
            fields.check_needs(name, self._match)
            if name in _CORE_FIELDS:
                register, known_at = _CORE_FIELDS[name]
                if self._hook not in known_at:
                    raise FlowError(f"{name} is not known at {self._hook.name}")
                bits.append(register.holds(fields.number(name, field.width, value)))
            elif name == "vlan":
                choices["vlan_vid"] = [tagged(fields.number(name, field.width, value)) if value else UNTAGGED]
            elif name == "in_port" and isinstance(value, OwnPort):
                choices[name] = [self._port(value)]
            elif name == "ip_frag":
                # OVS writes the mask of both bits as none.
                [flags] = fields.alternatives(name, field, value)[:1]
                choices[name] = [flags.value if isinstance(flags, Masked) and flags.mask == 3 else flags]
            else:
                choices[name] = fields.alternatives(name, field, value)
        for values in itertools.product(*choices.values()):
            yield match(*bits, **dict(zip(choices, values, strict=True)))

    def _actions(self, actions: Sequence[Action]) -> tuple[ovs.Action, ...]:
        for action in actions[:-1]:
            goes_on = isinstance(action, flows.Track) and action.then
            if goes_on or action is flows.CONTINUE or isinstance(action, flows.Goto):
                raise FlowError(f"{quote(action)} must be the last action")
        return tuple(map(self._action, actions))

    def _action(self, action: Action) -> ovs.Action:
        match action:
            case flows.CONTINUE:
                return hooks.CONTINUE
            case flows.Goto(table):
                return switch.goto(self._next_table(table))
            case flows.Copy(actions):
                return ovs.Clone((switch.load(IS_COPY.holds(1)), *self._actions(actions)))
            case flows.Group(buckets):
                return ovs.Group(tuple(map(self._actions, buckets)), bool(action.select))
            case ovs.Meter():
                raise FlowError(
                    "a Meter must be a flow's first action; use a second table for a second meter"
                )
            case flows.TO_EXTENSION:
                return _TO_EXTENSION
            case flows.Track(zone, then):
                self._check_own(zone, Zone)
                fields.check_needs("ip_proto", self._match)
                number = self._claim(Claim(Sort.ZONE, zone.owner, "", zone.name))
                return switch.track(number, self._next_table(then) if then else None, commits=action.commit)
        if isinstance(action, _SENDING | flows.Resume) or action in (flows.REPLY, flows.NORMAL):
            return self._sending(action)
        return self._rewriting(action)

    def _sending(self, action: Action) -> bytes:
        is_integration = self._scope.role is Role.INTEGRATION
        is_direct = isinstance(action, flows.Output) and not isinstance(action.port, OwnPort)
        skips_firewall = is_integration and (is_direct or self._hook is Hook.FROM_PORT_BEFORE_FIREWALL)
        if skips_firewall and not self._scope.may_skip_firewall:
            raise FlowError(
                f"{quote(action)} at {self._hook.name} would skip a port's firewall; use Redirect after it, "
                f"or add {self._scope.owner} to [agent] firewall_bypass_extensions"
            )
        match action:
            case flows.Output(port):
                output = switch.output(self._port(port) if isinstance(port, OwnPort) else _ofport(port))
                return hooks.hairpin(output) if action.hairpin else output
            case flows.Resume(table, ofport, vlan) if is_integration:
                after = self._table(table)
                if table.hook is not Hook.FROM_PORT or table._turn is None:
                    raise FlowError(f"Resume needs a table at FROM_PORT, which {table.name!r} is not")
                return hooks.resume(after, _ofport(ofport), fields.number("local_vlan", 12, vlan))
            case flows.NORMAL if self._scope.role in (Role.PHYSICAL, Role.EXTENSION):
                return switch.NORMAL
            case flows.Redirect(ofport) if is_integration:
                return hooks.redirect(_ofport(ofport))
            case flows.Forward(vlan) if is_integration:
                return hooks.forward(
                    fields.number("local_vlan", 12, vlan), stays_on_host=bool(action.local_only)
                )
            case flows.REPLY if self._hook in (Hook.FROM_PORT, Hook.FROM_PORT_BEFORE_FIREWALL):
                return hooks.REPLY
        raise FlowError(f"{quote(action)} has no meaning at {self._hook.name} of bridge {self._scope.bridge}")

    def _rewriting(self, action: Action) -> bytes:
        match action:
            case flows.SetField(Register() as register, value):
                return switch.load(self._bits(register, value))
            case flows.SetField(str(name), value):
                width = self._writable(name).width
                return switch.set_field(name, _TYPED.get(width, int)(fields.number(name, width, value)))
            case flows.SetQueue(queue):
                return switch.set_queue(queue_number(queue))
            case flows.Move(source, target):
                if not isinstance(target, Register):
                    self._writable(target)
                spans = self._span(source), self._span(target)
                width = min(span.width for span in spans)
                return switch.move(*(span._replace(width=width) for span in spans))
            case flows.Pick(register, ways):
                span = self._register(register)
                most = min(1 << span.width, _MOST_WAYS)
                if not isinstance(ways, int) or not 0 < ways <= most:
                    raise FlowError(f"Pick takes 1 to {most} ways with this register, not {quote(ways)}")
                return switch.pick(span, ways, fields.number("a seed", 16, action.seed))
            case flows.PushVlan(vlan):
                return switch.push_vlan(fields.number("vlan", 12, vlan))
            case flows.POP_VLAN:
                if not self._match.get("vlan"):
                    raise FlowError("POP_VLAN needs a vlan in the match")
                return switch.POP_VLAN
            case flows.DECREMENT_TTL:
                fields.check_needs("ip_proto", self._match)
                return switch.DECREMENT_TTL
        raise FlowError(f"{quote(action)} is not an action")

    def _writable(self, name: str) -> fields.Field:
        field = fields.field_named(name)
        if not field.is_writable:
            raise FlowError(f"{name} can't be changed")
        fields.check_needs(name, self._match)
        return field

    def _span(self, place: str | Register) -> Span:
        if isinstance(place, Register):
            return self._register(place)
        field = fields.field_named(place)
        if not field.in_moves:
            raise FlowError(f"{place} can't be moved")
        fields.check_needs(place, self._match)
        return switch.whole(field.in_moves)


def _meter(meter: ovs.Meter) -> ovs.Meter:
    if bool(meter.kbps) == bool(meter.pps):
        raise FlowError(f"meter {quote(meter.name)} needs a rate above 0, as either kbps or pps")
    for limit in (meter.kbps or meter.pps, meter.burst or 0):
        if not isinstance(limit, int) or not 0 <= limit < 1 << 32:
            raise FlowError(f"a meter's rate or burst can't be {quote(limit)}: it holds 32 bits")
    return meter


def queue_number(value: object) -> int:
    if not isinstance(value, int) or value not in _QUEUES:
        raise FlowError(f"{quote(value)} is not a queue; use {_QUEUES[0]} to {_QUEUES[-1]}")
    return value


def _ofport(value: object) -> int:
    if not isinstance(value, int) or not 0 < value < 0xFF00:
        raise FlowError(f"{quote(value)} is not an ofport")
    return value
