"""Splitting a distributed router into what one host runs of it.

Each part is a router in its own right, whose devices have the names of the whole router's. So an extension
states its rules once, and they fit both parts.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from ipaddress import ip_interface
from typing import NamedTuple

from dpagent.model.resources import Distribution, FloatingIp, Port, Router
from dpagent.model.routers import HaSeat, Part, RouterInfo, RouterPort
from dpagent.model.view import HostView


class Placed(NamedTuple):
    floating_ip: FloatingIp
    guest: Port


def with_guests(router: Router, view: HostView) -> list[Placed]:
    """The floating IPs that belong on their guests' hosts. The SNAT part serves the rest."""
    assert router.distribution
    central, placed = router.distribution.central_floating_ips, []
    for each in router.floating_ips:
        if not (each.fixed_ip and (guest := view.store.ports.get(each.port_id or ""))):
            continue
        is_virtual = central is None and view.neighbours_on(guest.network).is_virtual(each.fixed_ip)
        if not (is_virtual or each.id in (central or ())):
            placed.append(Placed(each, guest))
    return placed


def _places(placed: Iterable[Placed]) -> Part:
    return Part(False, tuple((each.address, guest.host) for each, guest in placed))


def _scopes(whole: RouterInfo, stand_ins: Mapping[str, str]) -> tuple[tuple[str, int, str], ...]:
    return tuple((stand_ins.get(port_id, port_id), version, name) for port_id, version, name in whole._scopes)


def routing_part(whole: RouterInfo, outside: Port | None, own: list[Placed]) -> RouterInfo:
    """It routes between the subnets, and serves the floating IPs in `own` from the port `outside`."""
    gateway = None
    if own and outside and whole.gateway:
        gateway = dataclasses.replace(
            whole.gateway,
            id=outside.id,
            mac_address=outside.mac_address,
            addresses=(),
            cidrs=tuple(cidr for cidr in whole.gateway.cidrs if cidr.version == 4),
            _subnets=tuple(each for each in whole.gateway._subnets if each.cidr.version == 4),
        )
    own = own if gateway else []
    return dataclasses.replace(
        whole,
        gateway=gateway,
        enable_snat=True,
        floating_ips=tuple(each for each, _ in own),
        _scopes=_scopes(whole, {whole.gateway.id: gateway.id} if whole.gateway and gateway else {}),
        _part=_places(own)._replace(
            migrating=frozenset(each.address for each, guest in own if guest.other_hosts)
        ),
    )


def snat_part(
    whole: RouterInfo,
    spread: Distribution,
    ports: Mapping[str, Port],
    placed: list[Placed],
    ha: HaSeat | None,
) -> RouterInfo:
    """It leads to the outside for guests that have no floating IP on their own host."""

    def stand_in(interface: RouterPort, port: Port) -> RouterPort:
        addresses = (
            ip_interface((ip, cidr.prefixlen))
            for ip in port.fixed_ips
            for cidr in interface.cidrs
            if ip in cidr
        )
        return dataclasses.replace(
            interface, id=port.id, mac_address=port.mac_address, addresses=tuple(addresses), _subnets=()
        )

    twins = {name: twin for name, twin in spread.snat_ports if twin in ports}
    # A model file does not say which hosts reach the outside, so this part stands by for all of them.
    standing_by = [] if spread.is_scheduled else placed
    central = spread.central_floating_ips
    return dataclasses.replace(
        whole,
        interfaces=tuple(
            stand_in(each, ports[twins[each.id]]) for each in whole.interfaces if each.id in twins
        ),
        floating_ips=tuple(each for each in whole.floating_ips if central is None or each.id in central),
        _scopes=_scopes(whole, twins),
        _ha=ha,
        _part=_places(standing_by)._replace(is_snat=True),
    )
