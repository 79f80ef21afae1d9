"""Putting what L2 extensions state into the bridges' flow tables and the database's plan."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from dpagent.extensions import flows
from dpagent.extensions.claims import Claim, Claims, Sort
from dpagent.extensions.encoding import Encoder, Needs, Scope
from dpagent.extensions.flows import FlowError, OwnPort
from dpagent.extensions.l2_api import DECISIONS, FLOWS
from dpagent.model.share import Key, Kind
from dpagent.ovs.bridge import Bridge
from dpagent.ovs.conntrack import ZoneOwner, Zones
from dpagent.ovs.flow import Flow, Role, Table
from dpagent.ovs.messages import PacketIn
from dpagent.ovs.pipeline import hooks
from dpagent.ovs.pipeline.hooks import Hook
from dpagent.ovs.rows import AddPort
from dpagent.ovs.settings import SwitchSettings
from dpagent.ovs.wiring import Additions, marks_for, tunnel_interface

_CHAINS, _TAPS = Key(Kind.BASE, "hooks"), Key(Kind.BASE, "taps")
_USUAL_UDP_PORTS = {"geneve": "6081"}


class _Statement(NamedTuple):
    scope: Scope
    name: str
    flows: Sequence[Flow]
    needs: Needs


def _key(scope: Scope, name: str) -> Key:
    return Key(Kind.EXTENSION, f"{scope.owner} on {scope.bridge}, key {name}")


def _decisions_claim(scope: Scope) -> Claim:
    """Of the table that reports the decisions that an extension watches. It is at no hook."""
    return Claim(Sort.TABLE, scope.owner, scope.bridge, DECISIONS, DECISIONS)


def _traffic_of(kind: str, options: Mapping[str, str]) -> tuple[str | None, ...]:
    return kind, options.get("dst_port", _USUAL_UDP_PORTS.get(kind)), options["key"]


class Installer:
    def __init__(
        self,
        names: Sequence[str],
        switch: SwitchSettings,
        zones: Zones,
        stored: Mapping[str, int],
        on_packet: Callable[[str, str, PacketIn], None],
        on_decision: Callable[[str, PacketIn], None],
        has_firewall: bool,
    ) -> None:
        """`on_decision` is given the extension's name, and `on_packet` the bridge's too."""
        self._on_decision = on_decision
        self._has_firewall = has_firewall
        self._on_packet = on_packet
        self._names = names
        self._switch = switch
        self._zones = zones
        self._claims = Claims()
        self._claims.restore(stored, names)
        self.owner_numbers = {name: self._claims.take(Claim(Sort.OWNER, name)) for name in names}
        # Each use of a claim counts once, and so does having retained it from the last run.
        self._retained = {claim for claim in self._claims.numbers if claim.sort is not Sort.OWNER}
        self._uses: Counter[Claim] = Counter(self._retained)
        self._unused: set[Claim] = set()
        self._unready = set(names)
        self.additions = Additions(ids=self._claims.stored, not_ready=self._unready)
        self._statements: dict[Key, _Statement] = {}
        # What each key stated at the last commit, for those that have changed since.
        self._committed: dict[Key, _Statement | None] = {}
        self._bridges: dict[str, Bridge] = {}
        self._patches: Mapping[str, int | None] = {}
        self._chains_are_stale = True
        earlier = {self._claims.numbers[each]: str(each) for each in self._uses if each.sort is Sort.ZONE}
        for zone, name in earlier.items():
            zones.assign(ZoneOwner(name), zone)
        zones.restore({zone: ZoneOwner(name) for zone, name in earlier.items()})

    def add_bridge(self, owner: str, name: str) -> None:
        if (other := self.additions.bridges.setdefault(name, owner)) != owner:
            raise FlowError(f"bridge {name} belongs to extension {other}")

    def set_flows(self, scope: Scope, name: str, stated: Iterable[flows.Flow]) -> None:
        """Raises FlowError, and then changes nothing."""
        key = _key(scope, name)
        if not stated and key not in self._statements:
            return
        if scope.role is Role.EXTENSION:
            self.add_bridge(scope.owner, scope.bridge)
        encoder = Encoder(scope, self._take)
        statement = _Statement(scope, name, encoder.encode(stated), encoder.needs)
        self._check(statement)
        self._committed.setdefault(key, self._statements.get(key))
        self._replace(key, statement if statement.flows else None)

    def decisions_table(self, scope: Scope) -> Table:
        """It is the extension's own, so a restart keeps its flows as it does the others. Raises FlowError."""
        return Table(scope.role, self._take(_decisions_claim(scope)), DECISIONS)

    def set_decision_flows(self, scope: Scope, name: str, stated: Sequence[Flow]) -> None:
        key = Key(Kind.EXTENSION, f"{scope.owner} on {scope.bridge}, {name}")
        self._committed.setdefault(key, self._statements.get(key))
        self._replace(
            key, _Statement(scope, name, stated, {_decisions_claim(scope): None}) if stated else None
        )

    def packet_actions(self, scope: Scope, actions: Sequence[flows.Action]) -> bytes:
        return Encoder(scope, self._take).packet_actions(actions)

    def _take(self, claim: Claim) -> int:
        number = self._claims.take(claim)
        if not self._uses[claim]:
            self._unused.add(claim)
        return number

    def _check(self, statement: _Statement) -> None:
        seen: dict[tuple[object, ...], object] = {}
        for table, priority, match, actions in statement.flows:
            if seen.setdefault((table, priority, match), actions) != actions:
                raise FlowError(f"two flows in table {table.name!r} have one priority and match")
        for port in statement.needs.values():
            if isinstance(port, OwnPort) and not port._peer_bridge:
                others = {
                    f"tunnel-{kind}": tunnel_interface(self._switch, kind)
                    for kind in self._switch.tunnel_types
                }
                for each in self.additions.ports.values():
                    if each.type == port._type and each.name != port.name:
                        others[each.name] = each.type, dict(each.options)
                for name, interface in others.items():
                    if _traffic_of(*interface) == _traffic_of(port._type, dict(port._options)):
                        raise FlowError(
                            f"port {port.name} would take the traffic of {name}; change its key or udp_port"
                        )

    def _replace(self, key: Key, new: _Statement | None) -> None:
        old = self._statements.pop(key, None)
        if new:
            self._statements[key] = new
            for claim, port in new.needs.items():
                self._uses[claim] += 1
                if port:
                    number, marks = self._claims.numbers[claim], marks_for(claim.owner)
                    self.additions.ports[claim.name] = AddPort(
                        claim.bridge, claim.name, port._type, dict(port._options), marks, number
                    )
                if self._uses[claim] == 1:
                    self._use_changed(claim)
        self._give_up(old.needs if old else ())
        either = new or old
        if either and (bridge := self._bridges.get(either.scope.bridge)):
            bridge.flows.set(key, new.flows if new else ())

    def _give_up(self, claims: Iterable[Claim]) -> None:
        for claim in claims:
            self._uses[claim] -= 1
            if not self._uses[claim]:
                del self._uses[claim]
                self._unused.add(claim)
                self._use_changed(claim)

    def _use_changed(self, claim: Claim) -> None:
        """Call when a claim has got its first use, or lost its last."""
        is_used, port = claim in self._uses, self.additions.ports.get(claim.name)
        if claim.sort is Sort.ZONE:
            self._zones.assign(ZoneOwner(str(claim)), self._claims.numbers[claim] if is_used else None)
        elif claim.sort is Sort.PORT and not is_used and port and port.bridge == claim.bridge:
            del self.additions.ports[claim.name]
        self._chains_are_stale |= claim.sort in (Sort.TABLE, Sort.PORT)

    def take_back(self, key: Key) -> tuple[str, Scope, str] | None:
        """Go back to what a key stated before the switch refused it. Returns the statement's key."""
        statement = self._statements.get(key)
        self._replace(key, self._committed.pop(key, None))
        if statement and _decisions_claim(statement.scope) in statement.needs:
            return DECISIONS, statement.scope, DECISIONS
        return statement and (FLOWS, statement.scope, statement.name)

    def had_tables(self, owner: str, bridge: str) -> bool:
        return any(claim[:3] == (Sort.TABLE, owner, bridge) for claim in self._retained)

    def release(self, owner: str) -> None:
        self._unready.discard(owner)
        for bridge in self._bridges.values():
            bridge.release(self.owner_numbers[owner])
        retained = {claim for claim in self._retained if claim.owner == owner}
        self._retained -= retained
        self._give_up(retained)

    def after_commit(self) -> None:
        self._committed.clear()
        for claim in self._unused:
            if not self._uses[claim]:
                self._claims.release(claim)
        self._unused.clear()

    def follow(self, bridges: Mapping[str, Bridge], patches: Mapping[str, int | None]) -> None:
        """`patches` has the ofport that leads from each physnet bridge to the integration bridge."""
        new = {name for name, bridge in bridges.items() if self._bridges.get(name) is not bridge}
        self._bridges = dict(bridges)
        for bridge in (bridges[name] for name in new):
            for owner, number in self.owner_numbers.items():
                bridge.flows.scopes[number] = f"{owner}/{bridge.name}"
            bridge.retained_owners = {self.owner_numbers[owner] for owner in self._unready}
            for key, statement in self._statements.items():
                if statement.scope.bridge == bridge.name:
                    bridge.flows.set(key, statement.flows)
        if new or self._chains_are_stale or patches != self._patches:
            self._chains_are_stale, self._patches = False, patches
            for bridge in bridges.values():
                self._chain(bridge)

    def _chain(self, bridge: Bridge) -> None:
        turns: dict[Table, tuple[Hook, int, int]] = {}
        tables: list[Table] = []
        watching: list[Table] = []
        ofports: defaultdict[str, list[int]] = defaultdict(list)
        for claim in self._uses:
            if claim.bridge == bridge.name and claim.sort is Sort.PORT:
                ofports[claim.owner].append(self._claims.numbers[claim])
            elif claim.bridge == bridge.name and claim.sort is Sort.TABLE:
                number = self._claims.numbers[claim]
                bridge.flows.owners[number] = self.owner_numbers[claim.owner]
                if claim.detail == DECISIONS:
                    watching.append(Table(bridge.role, number, claim.name))
                    bridge.receivers[number] = functools.partial(self._on_decision, claim.owner)
                    continue
                tables.append(Table(bridge.role, number, claim.name))
                bridge.receivers[number] = functools.partial(self._on_packet, claim.owner, bridge.name)
                hook, _, turn = claim.detail.partition(":")
                if hook in list(Hook) and turn.isdigit():
                    turns[tables[-1]] = Hook(hook), self._names.index(claim.owner), int(turn)
        hooked: defaultdict[Hook, list[Table]] = defaultdict(list)
        own: defaultdict[str, list[Table]] = defaultdict(list)
        for table in sorted(turns, key=lambda table: (turns[table], table.name)):
            hook, position, _ = turns[table]
            (own[self._names[position]] if hook is Hook.OWN_PORT else hooked[hook]).append(table)
        if bridge.role is Role.EXTENSION:
            entries = [hooks.OwnEntry(None, chain) for chain in own.values()]
        else:
            entries = [hooks.OwnEntry(ofports[owner], own[owner]) for owner in ofports.keys() | own.keys()]
        bridge.flows.set(
            _CHAINS, hooks.chains(bridge.role, hooked, entries, tables, self._patches.get(bridge.name))
        )
        bridge.flows.set(_TAPS, self._taps(watching) if watching else ())

    def _taps(self, tables: Iterable[Table]) -> list[Flow]:
        from dpagent.ovs.pipeline import taps

        return [
            *taps.taps(self._has_firewall),
            *taps.to_watchers(sorted(tables, key=lambda each: each.number)),
        ]
