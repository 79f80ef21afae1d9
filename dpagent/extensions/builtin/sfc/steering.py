"""This host's flows for a set of chains.

Both directions begin and end on the source port's host. So every bridge and switch on the way to the real
destination sees the source's MAC where it is, and a hop may be on any network. A host knows only whether
its own instances are there: one that gets a frame for a missing instance passes it on to the next choice.
"""

import zlib
from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import NamedTuple

from dpagent.extensions.api import (
    CONTINUE,
    Action,
    Flow,
    Goto,
    Hook,
    L2AgentApi,
    Output,
    Pick,
    Redirect,
    Resume,
    SetField,
    Table,
    View,
)
from dpagent.extensions.builtin.sfc import matches
from dpagent.extensions.builtin.sfc.chains import Chain, Hop, Leg, Pair, misplacement, twins
from dpagent.extensions.builtin.sfc.matches import Match
from dpagent.extensions.builtin.sfc.section import MOST_PAIRS

_STEP_BITS = 24


class _Priority(IntEnum):
    STRAY = 1
    OWN = 2
    CLASSIFIED = 3
    BY_ADDRESS = 4
    BY_MAC = 5
    ESSENTIAL = 6


class Step(NamedTuple):
    """How far a frame has come. `place` counts the hops behind it, and `tries` the missing instances."""

    chain: str
    is_reply: bool
    place: int
    choice: int = 0
    tries: int = 0


def number_steps(chains: Mapping[str, Chain]) -> dict[Step, int]:
    """Tunnel ids. They are hashed, so that hosts agree on a chain while another is being changed."""
    numbers: dict[Step, int] = {}
    taken: set[int] = set()
    for leg in (leg for chain in chains.values() for leg in chain.legs()):
        for place, size in enumerate([*(len(hop.pairs) for hop in leg.hops), 1]):
            # With the hops in it, a host that has another version of the chain drops the frame.
            shape = zlib.crc32(repr((leg.source, [list(map(tuple, hop.pairs)) for hop in leg.hops])).encode())
            for choice, tries in (divmod(each, size) for each in range(size * size)):
                step = Step(leg.chain, leg.is_reply, place, choice, tries)
                number = zlib.crc32(repr(tuple(step)).encode(), shape) % (1 << _STEP_BITS)
                while number in taken:
                    number = (number + 1) % (1 << _STEP_BITS)
                taken.add(number)
                numbers[step] = number
    return numbers


class Layout:
    def __init__(self, api: L2AgentApi) -> None:
        bridge = self.bridge = api.request_int_br()
        self.sent = bridge.request_table("sent", Hook.FROM_PORT)
        self.replies = bridge.request_table("replies", Hook.TO_PORT_BEFORE_FIREWALL)
        self.wires = bridge.request_table("wires", Hook.TO_PORT)
        self.peers = bridge.request_table("peers", Hook.OWN_PORT)
        self.arrivals = bridge.request_subtable("arrivals", self.peers)
        self.choices = {
            table.hook: bridge.request_subtable(f"{table.name}-choices", table)
            for table in (self.sent, self.replies, self.peers)
        }
        self.is_steered = api.request_register("is-steered", 1)
        self.step = api.request_register("step", _STEP_BITS)
        self.choice = api.request_register("choice", (MOST_PAIRS - 1).bit_length())
        self.tunnel = (
            bridge.request_tunnel_port("hops", udp_port=api.conf.udp_port) if api.view.local_ip else None
        )


class Steering:
    def __init__(
        self, layout: Layout, chains: Mapping[str, Chain], steps: Mapping[Step, int], view: View
    ) -> None:
        self.flows: list[Flow] = []
        # The local ports of two-port hops that forward whatever they get, and so must get nothing else.
        self.wires: set[str] = set()
        self._layout, self._chains, self._steps, self._view = layout, chains, steps, view
        self._broken = dict(twins(chains, view.locations.get))
        self._chosen: set[tuple[Hook, Step]] = set()
        for chain in filter(self.concerns, chains.values()):
            self._guard(chain)
            self._admit_peers(chain)
            for leg in chain.legs():
                self._classify(leg)
                if chain.name not in self._broken:
                    self._take_back(leg)
                    self._receive(leg)

    def _is_here(self, port_id: str) -> bool:
        location = self._view.locations.get(port_id)
        return port_id in self._view.ports or (location is not None and location.host == self._view.host)

    def concerns(self, chain: Chain) -> bool:
        return any(map(self._is_here, (chain.source, *chain.hop_ports)))

    def problems(self, chain: Chain) -> Iterator[str]:
        if chain.name in self._broken:
            yield f"{self._broken[chain.name]}, so its traffic is dropped"
        if not self._is_here(chain.source) and (why := self._why_unreachable(chain.source)):
            yield f"{why}, so its traffic is dropped"
        for hop in chain.hops:
            reasons = [why for pair in hop.pairs if (why := self._why_missing(chain, hop, pair))]
            if len(reasons) < len(hop.pairs):
                outcome = "the rest of its group is used"
            else:
                outcome = "the hop is bypassed" if chain.may_bypass else "its traffic is dropped"
            if reasons:
                yield f"hop {hop.number}: {', '.join(reasons)}, so {outcome}"

    def _why_unreachable(self, port_id: str) -> str | None:
        location = self._view.locations.get(port_id)
        if self._is_here(port_id):
            return None if port_id in self._view.ports else f"port {port_id} is not active"
        if location is None:
            return f"port {port_id} does not exist"
        if location.tunnel_ip and self._layout.tunnel:
            return None
        return f"port {port_id} is on host {location.host or 'none'}, which no tunnel reaches"

    def _why_missing(self, chain: Chain, hop: Hop, pair: Pair) -> str | None:
        for port_id in pair:
            if why := self._why_unreachable(port_id):
                return why
        for port_id in pair if chain.is_symmetric else (pair.egress,):
            port = self._view.ports.get(port_id)
            if port and port.port_security_enabled and not port.allowed_address_pairs:
                return f"port {port_id} has port security, which lets it forward nothing"
        return misplacement(chain, hop, pair, self._view.locations.get)

    def _add(self, table: Table, priority: int, match: Match, actions: list[Action]) -> None:
        self.flows.append(Flow(table, priority, match, actions))

    def _classify(self, leg: Leg) -> None:
        layout, port = self._layout, self._view.ports.get(leg.source)
        if port is None:
            return
        table = layout.sent
        here: Match = {"port": port.ofport}
        if leg.is_reply:
            table, here = layout.replies, here | {layout.is_steered: 0, "is_copy": False}
        for kind in matches.ESSENTIALS:
            self._add(table, _Priority.ESSENTIAL, here | kind, [CONTINUE])
        source = self._view.locations.get(leg.source)
        onward = self._enter(leg, 0, table.hook) if source and leg.chain not in self._broken else []
        # A router puts its own MAC on a frame, which would then be taken for its own and skip later hops.
        is_routed = any(hop.is_routed for hop in leg.hops)
        for match in matches.classified(leg):
            self._add(table, _Priority.CLASSIFIED, here | match, [] if is_routed else onward)
        for match in matches.by_address(leg, source) if source and is_routed else ():
            self._add(table, _Priority.BY_ADDRESS, here | match, onward)

    def _guard(self, chain: Chain) -> None:
        """Keep a hop that forwards frames as they are from closing a loop in its network."""
        layout = self._layout
        for pair in (pair for hop in chain.hops if not hop.is_routed for pair in hop.pairs):
            for port in filter(None, map(self._view.ports.get, pair)):
                here: Match = {"port": port.ofport}
                self._add(layout.sent, _Priority.STRAY, here, [])
                if pair.ingress == pair.egress:
                    self._add(layout.sent, _Priority.OWN, here | {"eth_src": port.mac_address}, [CONTINUE])
                else:
                    self.wires.add(port.id)
                    self._add(layout.wires, _Priority.STRAY, here | {layout.is_steered: 0}, [])

    def _take_back(self, leg: Leg) -> None:
        """Know the leg's frames as they come out of its local hops."""
        source, table, field = self._view.locations.get(leg.source), self._layout.sent, matches.mac_field(leg)
        if source is None:
            return
        for place, hop in enumerate(leg.hops, 1):
            for port in filter(None, (self._view.ports.get(pair.egress) for pair in hop.pairs)):
                here, onward = {"port": port.ofport}, self._enter(leg, place, table.hook)
                if port.id not in self.wires:
                    own = here | {"eth_src": port.mac_address}
                    for kind in matches.ESSENTIALS:
                        self._add(table, _Priority.ESSENTIAL, own | kind, [CONTINUE])
                for match in () if hop.is_routed else matches.classified(leg):
                    self._add(table, _Priority.BY_MAC, here | match | {field: source.mac_address}, onward)
                # An address names a port only within one network.
                for match in matches.by_address(leg, source) if port.network_id == source.network_id else ():
                    restored = [SetField(field, source.mac_address), *onward]
                    self._add(table, _Priority.BY_ADDRESS, here | match, restored)

    def _admit_peers(self, chain: Chain) -> None:
        layout = self._layout
        for location in filter(None, map(self._view.locations.get, (chain.source, *chain.hop_ports))):
            if layout.tunnel and (peer := location.tunnel_ip):
                match = {"in_port": layout.tunnel, f"tun_ipv{peer.version}_src": peer, "vlan": 0}
                self._add(layout.peers, _Priority.CLASSIFIED, match, [Goto(layout.arrivals)])

    def _receive(self, leg: Leg) -> None:
        """Take up the frames that other hosts send on to a port of this one."""
        chain, table = self._chains[leg.chain], self._layout.arrivals
        if all(map(self._is_here, (chain.source, *chain.hop_ports))):
            return
        steps = [Step(leg.chain, leg.is_reply, len(leg.hops))] if self._is_here(leg.source) else []
        for place, hop in enumerate(leg.hops):
            size = len(hop.pairs)
            steps += [
                Step(leg.chain, leg.is_reply, place, (index - tries) % size, tries)
                for index, pair in enumerate(hop.pairs)
                for tries in range(size)
                if self._is_here(pair.ingress)
            ]
        for step in steps:
            actions = self._go(leg, step, table.hook)
            self._add(table, _Priority.CLASSIFIED, {"tunnel_id": self._steps[step]}, actions)

    def _enter(self, leg: Leg, place: int, hook: Hook) -> list[Action]:
        """The actions for a frame that has `place` hops behind it."""
        layout, step = self._layout, Step(leg.chain, leg.is_reply, place)
        if place == len(leg.hops) or len((hop := leg.hops[place]).pairs) == 1:
            return self._go(leg, step, hook)
        number, table = self._steps[step], layout.choices[hook]
        if (hook, step) not in self._chosen:
            self._chosen.add((hook, step))
            for choice in range(len(hop.pairs)):
                actions = self._go(leg, step._replace(choice=choice), hook)
                self._add(table, _Priority.CLASSIFIED, {layout.step: number, layout.choice: choice}, actions)
        return [
            Pick(layout.choice, len(hop.pairs), seed=hop.number),
            SetField(layout.step, number),
            Goto(table),
        ]

    def _go(self, leg: Leg, step: Step, hook: Hook) -> list[Action]:
        if step.place == len(leg.hops):
            return self._finish(leg, step)
        chain, hop = self._chains[leg.chain], leg.hops[step.place]
        for tries in range(step.tries, len(hop.pairs)):
            pair = hop.pairs[(step.choice + tries) % len(hop.pairs)]
            if self._why_missing(chain, hop, pair):
                continue
            if not (port := self._view.ports.get(pair.ingress)):
                return self._carry(pair.ingress, step._replace(tries=tries))
            addressing = [SetField("eth_dst", port.mac_address)] if hop.is_routed else []
            return [*addressing, SetField(self._layout.is_steered, 1), Redirect(port.ofport)]
        return self._enter(leg, step.place + 1, hook) if leg.may_bypass else []

    def _finish(self, leg: Leg, step: Step) -> list[Action]:
        if self._why_unreachable(leg.source):
            return []
        if not (port := self._view.ports.get(leg.source)):
            return self._carry(leg.source, step)
        if leg.is_reply:
            return [SetField(self._layout.is_steered, 1), Redirect(port.ofport)]
        return [Resume(self._layout.sent, port.ofport, port.local_vlan)]

    def _carry(self, port_id: str, step: Step) -> list[Action]:
        peer, tunnel = self._view.locations[port_id].tunnel_ip, self._layout.tunnel
        assert peer and tunnel
        return [
            SetField(f"tun_ipv{peer.version}_dst", peer),
            SetField("tunnel_id", self._steps[step]),
            Output(tunnel, hairpin=True),
        ]
