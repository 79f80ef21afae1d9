"""BGP's messages, through os-ken. Only the speaker process imports this."""

import struct
from ipaddress import ip_address
from typing import Any, NamedTuple

from os_ken.lib.packet import afi, bgp, safi

from dpagent.extensions.builtin.bgpvpn.talk import Peering, Route

HEADER_BYTES = 19
HOLD_SECONDS = 90

_FAMILY = afi.L2VPN, safi.EVPN
_HEADER = struct.Struct("!16sHB")
_LONGEST_MESSAGE = 4096
_ROUTE_TARGET, _ENCAPSULATION, _MAC_MOBILITY = 0x02, 0x0C, 0x00
_VXLAN = 8
_STICKY = 0x01
_FORWARDING_IS_KEPT = 0x80
_USUAL_PREFERENCE = 100
_INGRESS_REPLICATION = bgp.BGPPathAttributePmsiTunnel.TYPE_INGRESS_REPLICATION

# Error codes and subcodes of RFC 4271, RFC 4486 and RFC 5492.
BAD_HEADER, BAD_UPDATE, HOLD_TIME_OVER, OUT_OF_TURN, SHUT_DOWN = (1, 1), (3, 1), (4, 0), (5, 0), (6, 2)
_BAD_OPEN, _BAD_VERSION, _BAD_AS, _BAD_HOLD_TIME, _LACKS_CAPABILITY = (2, 0), (2, 1), (2, 2), (2, 6), (2, 7)


class SessionError(Exception):
    """Why a session ends, and what the peer is told of it."""

    def __init__(self, why: str, code: tuple[int, int] | None = None) -> None:
        super().__init__(why)
        self.code = code


class Open(NamedTuple):
    hold_seconds: int
    can_refresh: bool


class Update(NamedTuple):
    routes: list[Route]
    withdrawn: list[str]
    is_end: bool = False


class Refresh:
    """The peer asks for all our routes again."""


class Keepalive:
    pass


def _bytes(message: Any) -> bytes:
    return bytes(message.serialize())


def _update(*attributes: Any) -> bytes:
    return _bytes(bgp.BGPUpdate(path_attributes=list(attributes)))


KEEPALIVE = _bytes(bgp.BGPKeepAlive())
REFRESH = _bytes(bgp.BGPRouteRefresh(*_FAMILY))
END_OF_ROUTES = _update(bgp.BGPPathAttributeMpUnreachNLRI(*_FAMILY, []))


def notification(code: tuple[int, int]) -> bytes:
    return _bytes(bgp.BGPNotification(*code))


def opening(peering: Peering, grace_seconds: int) -> bytes:
    capabilities = [
        bgp.BGPOptParamCapabilityMultiprotocol(*_FAMILY),
        bgp.BGPOptParamCapabilityRouteRefresh(),
        bgp.BGPOptParamCapabilityFourOctetAsNumber(peering.local_as),
        bgp.BGPOptParamCapabilityGracefulRestart(0, grace_seconds, [(*_FAMILY, _FORWARDING_IS_KEPT)]),
    ]
    short_as = peering.local_as if peering.local_as <= 0xFFFF else bgp.AS_TRANS
    return _bytes(bgp.BGPOpen(short_as, peering.router_id, opt_param=capabilities, hold_time=HOLD_SECONDS))


def _nlri(route: Route) -> Any:
    if route.mac is None:
        return bgp.EvpnInclusiveMulticastEthernetTagNLRI(route.distinguisher, route.tag, route.address)
    single_homed = bgp.EvpnArbitraryEsi(bytes(9))
    return bgp.EvpnMacIPAdvertisementNLRI(
        route.distinguisher, route.tag, route.mac, route.address, single_homed, vni=route.vni
    )


def _target(text: str) -> Any:
    administrator, _, number = text.partition(":")
    common = {"subtype": _ROUTE_TARGET, "local_administrator": int(number)}
    if "." in administrator:
        return bgp.BGPIPv4AddressSpecificExtendedCommunity(ipv4_address=administrator, **common)
    if int(administrator) > 0xFFFF:
        return bgp.BGPFourOctetAsSpecificExtendedCommunity(as_number=int(administrator), **common)
    return bgp.BGPTwoOctetAsSpecificExtendedCommunity(as_number=int(administrator), **common)


def advertisement(route: Route, peering: Peering) -> bytes:
    is_internal = peering.local_as == peering.remote_as
    communities = [
        *map(_target, route.targets),
        bgp.BGPEncapsulationExtendedCommunity(subtype=_ENCAPSULATION, tunnel_type=_VXLAN),
    ]
    if route.sequence:
        mobility = {"subtype": _MAC_MOBILITY, "flags": 0, "sequence_number": route.sequence}
        communities.append(bgp.BGPEvpnMacMobilityExtendedCommunity(**mobility))
    attributes = [
        bgp.BGPPathAttributeOrigin(bgp.BGP_ATTR_ORIGIN_IGP),
        bgp.BGPPathAttributeAsPath([] if is_internal else [[peering.local_as]], as_pack_str="!I"),
        *([bgp.BGPPathAttributeLocalPref(_USUAL_PREFERENCE)] if is_internal else []),
        bgp.BGPPathAttributeMpReachNLRI(*_FAMILY, route.vtep, [_nlri(route)]),
        bgp.BGPPathAttributeExtendedCommunities(communities),
    ]
    if route.mac is None:
        endpoint = bgp.PmsiTunnelIdIngressReplication(route.vtep)
        attributes.append(
            bgp.BGPPathAttributePmsiTunnel(0, _INGRESS_REPLICATION, vni=route.vni, tunnel_id=endpoint)
        )
    return _update(*attributes)


def withdrawal(route: Route) -> bytes:
    return _update(bgp.BGPPathAttributeMpUnreachNLRI(*_FAMILY, [_nlri(route)]))


def body_bytes(header: bytes) -> int:
    marker, size, _ = _HEADER.unpack(header)
    if marker != b"\xff" * len(marker) or not HEADER_BYTES <= size <= _LONGEST_MESSAGE:
        raise SessionError("it sent something that is not BGP", BAD_HEADER)
    return int(size) - HEADER_BYTES


def read(data: bytes, peering: Peering) -> Open | Update | Refresh | Keepalive:
    """Raises SessionError."""
    try:
        message = bgp.BGPMessage.parser(data)[0]
        if isinstance(message, bgp.BGPNotification):
            reason = message.reason or (message.error_code, message.error_subcode)
            raise SessionError(f"it ended the session: {reason}")
        if isinstance(message, bgp.BGPOpen):
            return _read_open(message, peering)
        if isinstance(message, bgp.BGPUpdate):
            return _read_update(message.pathattr_map, peering)
        return Refresh() if isinstance(message, bgp.BGPRouteRefresh) else Keepalive()
    except SessionError:
        raise
    except Exception as error:
        # os-ken raises whatever its parser stumbles on.
        code = _BAD_OPEN if data[HEADER_BYTES - 1] == bgp.BGP_MSG_OPEN else BAD_UPDATE
        raise SessionError(f"it sent a malformed message ({type(error).__name__})", code) from None


def _read_open(message: Any, peering: Peering) -> Open:
    def offered(kind: type) -> list[Any]:
        return [each for each in message.opt_param if isinstance(each, kind)]

    if message.version != 4:
        raise SessionError(f"it speaks version {message.version} of BGP", _BAD_VERSION)
    if not (numbers := offered(bgp.BGPOptParamCapabilityFourOctetAsNumber)):
        raise SessionError("it lacks four-octet AS numbers, which are needed", _LACKS_CAPABILITY)
    if (theirs := numbers[0].as_number) != peering.remote_as:
        raise SessionError(f"it is in AS {theirs}, and remote_as is {peering.remote_as}", _BAD_AS)
    if _FAMILY not in [(each.afi, each.safi) for each in offered(bgp.BGPOptParamCapabilityMultiprotocol)]:
        raise SessionError("it does not offer the address family l2vpn evpn", _LACKS_CAPABILITY)
    if message.hold_time in (1, 2):
        raise SessionError(f"its hold time of {message.hold_time} s is below 3 s", _BAD_HOLD_TIME)
    return Open(min(message.hold_time, HOLD_SECONDS), bool(offered(bgp.BGPOptParamCapabilityRouteRefresh)))


def _named(nlris: list[Any]) -> list[tuple[Route, Any]]:
    """Types 2 and 3, with only what is in their keys."""
    kinds = bgp.EvpnMacIPAdvertisementNLRI, bgp.EvpnInclusiveMulticastEthernetTagNLRI
    return [
        (
            Route(each.route_dist, getattr(each, "mac_addr", None), each.ip_addr, tag=each.ethernet_tag_id),
            each,
        )
        for each in nlris
        if isinstance(each, kinds)
    ]


def _read_update(attributes: dict[int, Any], peering: Peering) -> Update:
    update = Update([], [])
    reach, unreach = map(attributes.get, (bgp.BGP_ATTR_TYPE_MP_REACH_NLRI, bgp.BGP_ATTR_TYPE_MP_UNREACH_NLRI))
    if unreach is not None and (unreach.afi, unreach.safi) == _FAMILY:
        if not unreach.withdrawn_routes and reach is None:
            return Update([], [], is_end=True)
        update.withdrawn.extend(route.key for route, _ in _named(unreach.withdrawn_routes))
    if reach is None or (reach.afi, reach.safi) != _FAMILY:
        return update
    path, pmsi = map(attributes.get, (bgp.BGP_ATTR_TYPE_AS_PATH, bgp.BGP_ATTR_TYEP_PMSI_TUNNEL_ATTRIBUTE))
    is_usable = path is not None and not path.has_local_as(peering.local_as)
    common = _read_communities(attributes.get(bgp.BGP_ATTR_TYPE_EXTENDED_COMMUNITIES))
    for route, nlri in _named(reach.nlri):
        if route.mac is not None:
            route = route._replace(vtep=reach.next_hop, vni=nlri.vni or 0, **common)
        elif pmsi is not None and pmsi.tunnel_type == _INGRESS_REPLICATION:
            route = route._replace(vtep=pmsi.tunnel_id.tunnel_endpoint_ip, vni=pmsi.vni, **common)
        if is_usable and _is_sound(route, peering):
            update.routes.append(route)
        else:
            update.withdrawn.append(route.key)
    return update


def _read_communities(attribute: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    targets, encapsulations = [], set()
    for each in attribute.communities if attribute is not None else ():
        if isinstance(each, bgp.BGPEvpnMacMobilityExtendedCommunity):
            found |= {"sequence": each.sequence_number, "is_sticky": bool(each.flags & _STICKY)}
        elif isinstance(each, bgp.BGPEncapsulationExtendedCommunity):
            encapsulations.add(each.tunnel_type)
        elif hasattr(each, "local_administrator") and each.subtype == _ROUTE_TARGET:
            administrator = each.ipv4_address if hasattr(each, "ipv4_address") else each.as_number
            targets.append(f"{administrator}:{each.local_administrator}")
    is_vxlan = not encapsulations or _VXLAN in encapsulations
    # With no target, nothing imports it.
    return found | {"targets": tuple(targets) if is_vxlan else ()}


def _is_sound(route: Route, peering: Peering) -> bool:
    """Whether flows can be made of it. Our own routes, when they are reflected, are not wanted."""
    try:
        vtep, local = ip_address(route.vtep), ip_address(peering.local_ip)
        if route.address is not None:
            ip_address(route.address)
    except ValueError:
        return False
    if route.mac is not None and (len(route.mac) != len("00:00:00:00:00:00") or int(route.mac[:2], 16) & 1):
        return False
    is_special = vtep.is_unspecified or vtep.is_multicast or vtep.is_loopback
    return vtep.version == local.version and vtep != local and not is_special
