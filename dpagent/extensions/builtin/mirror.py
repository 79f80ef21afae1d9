"""Copying ports' traffic to a port on this host or another."""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from oslo_config import cfg

from dpagent.extensions.api import (
    CONTINUE,
    Action,
    Copy,
    Flow,
    Hook,
    L2AgentApi,
    L2Extension,
    Output,
    Redirect,
    Section,
    SetField,
    View,
)

_HOOKS = {"egress": Hook.FROM_PORT, "ingress": Hook.TO_PORT}
# Neutron's tap-as-a-service says "out" and "in".
_DIRECTIONS = {
    "both": tuple(_HOOKS),
    "egress": ("egress",),
    "out": ("egress",),
    "ingress": ("ingress",),
    "in": ("ingress",),
}


class Tap(NamedTuple):
    ports: tuple[str, ...]
    directions: tuple[str, ...]
    to: str


def _tunnel_id(target: str) -> int:
    """Every host works it out alike, whichever taps its model has at the moment."""
    return zlib.crc32(target.encode()) & 0xFFFFFF


_DESCRIPTIONS = {
    "taps": "Taps, by id.",
    "ports": "The ports whose traffic is copied.",
    "to": "The port that gets the copies.",
    "direction": "As the tapped guest sees it. The default is both.",
}


class Mirror(L2Extension):
    """Copies of ports' traffic."""

    descriptions = _DESCRIPTIONS
    options = (cfg.PortOpt("udp_port", default=4792, min=1, help="The VXLAN port for copies between hosts."),)

    @classmethod
    def read_section(cls, section: Section) -> dict[str, Tap]:
        taps, targets = {}, dict[int, str]()
        for name, tap in section.entries("taps").items():
            ports, to = tap.each("ports", tap.port), tap.need("to", tap.port)
            direction = tap.get("direction", tap.one_of(*_DIRECTIONS)) or "both"
            if not tap.has("ports"):
                tap.fail("ports is missing")
            if to is None:
                continue
            if to in ports:
                tap.fail(f"port {to!r} can't get copies of its own traffic; take it out of ports", "to")
            if (other := targets.setdefault(_tunnel_id(to), to)) != to:
                tap.fail(f"ports {to!r} and {other!r} would share a tunnel id; use another port", "to")
            taps[name] = Tap(tuple(ports), _DIRECTIONS[direction], to)
        return taps

    def consume_api(self, api: L2AgentApi) -> None:
        self._api = api
        self._bridge = api.request_int_br()
        self._tables = {
            direction: self._bridge.request_table(direction, hook) for direction, hook in _HOOKS.items()
        }
        self._arrivals = self._bridge.request_table("arrivals", Hook.OWN_PORT)
        self._tunnel = api.view.local_ip and self._bridge.request_tunnel_port(
            "copies", udp_port=api.conf.udp_port
        )
        self._taps: dict[str, Tap] = {}

    def handle_section(self, section: dict[str, Tap] | None) -> None:
        for name in self._taps:
            self._api.set_status(name, None)
        self._taps = section or {}

    def handle_view(self, view: View) -> None:
        copies: defaultdict[tuple[str, str], dict[str, Action]] = defaultdict(dict)
        for name, tap in self._taps.items():
            sources, way = [port for port in tap.ports if port in view.ports], self._way_to(tap.to, view)
            if not sources:
                self._api.set_status(name, None)
            elif not way:
                self._api.set_status(name, f"tap {name}: {_why_not(tap.to, view)}", is_problem=True)
            else:
                self._api.set_status(name, f"tap {name}: copies {', '.join(sources)} to {tap.to}")
                for source in sources:
                    for direction in tap.directions:
                        copies[source, direction][tap.to] = Copy(way)
        flows = [
            Flow(
                self._tables[direction],
                match={"port": view.ports[source].ofport, "is_copy": False},
                actions=[*actions.values(), CONTINUE],
            )
            for (source, direction), actions in copies.items()
        ]
        self._bridge.set_flows("taps", [*flows, *self._arrival_flows(view)])
        self._api.watch_floods("taps", (source for source, direction in copies if direction == "ingress"))

    def _way_to(self, target: str, view: View) -> list[Action]:
        if target in view.ports:
            return [Redirect(view.ports[target].ofport)]
        location = view.locations.get(target)
        if not (self._tunnel and location and location.tunnel_ip):
            return []
        peer = SetField(f"tun_ipv{location.tunnel_ip.version}_dst", location.tunnel_ip)
        return [peer, SetField("tunnel_id", _tunnel_id(target)), Output(self._tunnel)]

    def _arrival_flows(self, view: View) -> Iterator[Flow]:
        """Take copies only from the hosts that have a tapped port."""
        for tap in self._taps.values():
            if self._tunnel and tap.to in view.ports:
                locations = filter(None, map(view.locations.get, tap.ports))
                for peer in {location.tunnel_ip for location in locations if location.tunnel_ip}:
                    match = {
                        "in_port": self._tunnel,
                        "tunnel_id": _tunnel_id(tap.to),
                        f"tun_ipv{peer.version}_src": peer,
                    }
                    delivery = Copy([Redirect(view.ports[tap.to].ofport)])
                    yield Flow(self._arrivals, match=match, actions=[delivery])


def _why_not(target: str, view: View) -> str:
    location = view.locations.get(target)
    if location is None:
        return f"port {target} does not exist"
    if location.host == view.host:
        return f"port {target} is not active"
    return f"port {target} is on host {location.host or 'none'}, which no tunnel reaches"
