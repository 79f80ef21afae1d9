"""Port security: a guest speaks only as itself, and never as a DHCP server or a router."""

from collections.abc import Iterator
from ipaddress import IPv6Address

from dpagent.model.resources import Addresses, Port, link_local_of
from dpagent.model.share import LocalPort
from dpagent.ovs.actions import goto, load, move, whole
from dpagent.ovs.flow import Flow
from dpagent.ovs.match import Masked, Register, match
from dpagent.ovs.pipeline import headers
from dpagent.ovs.pipeline.headers import ARP, IP, NEIGHBOUR_ADVERT, NEIGHBOUR_SOLICIT
from dpagent.ovs.pipeline.layout import (
    ADVERTS,
    CARRIED_MAC,
    FOREIGN_MAC,
    FROM_PORT,
    OWN_MAC,
    OWN_MACS,
    PORT,
    SENDER,
    SENDER_MAC,
    SOURCE_ADDRESS,
    UNCHECKED_MAC,
    Priority,
)

_UNSPECIFIED = 0
_NOT_FROM_THE_MAC = int(IPv6Address("ffff:ffff:ffff:ffff:200:ff:ff00:0"))
_PASS = goto(FROM_PORT.entry)
_LOOK_UP_MAC = load(FOREIGN_MAC), goto(OWN_MACS)


def base(has_firewall: bool) -> Iterator[Flow]:
    """With no firewall, as under Neutron's agent, only MACs, ARP and neighbour discovery are checked."""
    yield Flow(SOURCE_ADDRESS, Priority.MISS, match(), [_PASS])
    yield Flow(SOURCE_ADDRESS, Priority.CLASS, match(**ARP), [])
    for kind in IP.values():
        yield Flow(SOURCE_ADDRESS, Priority.CLASS, match(**kind), [] if has_firewall else [goto(ADVERTS)])
    before_having_an_address = [
        headers.DHCP_REQUEST[4] | {"ipv4_src": _UNSPECIFIED},
        headers.ARP_REQUEST | {"arp_spa": _UNSPECIFIED},
        *(
            kind | {"ipv6_src": _UNSPECIFIED}
            for kind in (NEIGHBOUR_SOLICIT, headers.ROUTER_SOLICIT, *headers.MULTICAST_REPORTS)
        ),
    ]
    for kind in before_having_an_address:
        yield Flow(SOURCE_ADDRESS, Priority.EXCEPTION, match(**kind), [goto(ADVERTS)])

    yield Flow(ADVERTS, Priority.MISS, match(), [goto(SENDER)])
    # Clients take a DHCP reply from any source port.
    as_a_server = (*headers.TO_DHCP_CLIENT.values(), headers.ROUTER_ADVERT) if has_firewall else ()
    for kind in (*as_a_server, headers.ANY_NEIGHBOUR_ADVERT):
        yield Flow(ADVERTS, Priority.CLASS, match(**kind), [])
    # OVS reports a malformed solicitation, with two link-layer options say, as one with no target.
    yield Flow(ADVERTS, Priority.CLASS, match(**NEIGHBOUR_SOLICIT, ipv6_nd_target=_UNSPECIFIED), [])
    yield from _link_local_adverts()

    yield Flow(SENDER, Priority.MISS, match(), [_PASS])
    for kind, field in ((ARP, "arp_sha_nxm"), (NEIGHBOUR_SOLICIT, "nd_sll"), (NEIGHBOUR_ADVERT, "nd_tll")):
        checking = [move(whole(field), CARRIED_MAC), *_LOOK_UP_MAC, goto(SENDER_MAC)]
        yield Flow(SENDER, Priority.CLASS, match(**kind), checking)
    yield Flow(SENDER, Priority.EXCEPTION, match(**NEIGHBOUR_SOLICIT, ipv6_nd_sll=0), [_PASS])
    yield Flow(SENDER, Priority.EXCEPTION, match(**NEIGHBOUR_ADVERT, ipv6_nd_tll=0), [_PASS])
    yield Flow(SENDER_MAC, Priority.CLASS, match(OWN_MAC), [_PASS])
    yield Flow(SENDER_MAC, Priority.MISS, match(), [])


def _link_local_adverts() -> Iterator[Flow]:
    """Such an address spells a MAC, so the lookup of a port's MACs can judge it, and no port needs a flow."""
    halves = [
        move(Register("nd_target", start, 24), CARRIED_MAC._replace(offset=place, width=24))
        for start, place in ((0, 0), (40, 24))
    ]
    # The address has one bit of the MAC inverted.
    inverted = CARRIED_MAC._replace(offset=41, width=1)
    for bit, mac in enumerate(("00:00:00:00:00:00", "02:00:00:00:00:00")):
        spelt = Masked(int(link_local_of(mac)), _NOT_FROM_THE_MAC)
        advert = match(UNCHECKED_MAC, **NEIGHBOUR_ADVERT, ipv6_nd_target=spelt)
        checking = [*halves, load(inverted.holds(bit)), *_LOOK_UP_MAC, goto(ADVERTS)]
        yield Flow(ADVERTS, Priority.CLASS + 1, advert, checking)
    yield Flow(ADVERTS, Priority.CLASS + 1, match(OWN_MAC), [goto(SENDER)])


def own_addresses(local: LocalPort) -> Iterator[Flow]:
    if not local.port.port_security_enabled:
        return
    sender, onward = PORT.holds(local.number), [goto(ADVERTS)]
    # The checks see behind one tag, and no further.
    for tag in headers.VLAN_TAGS if local.is_transparent or local.attachment.vlan_tag else ():
        yield Flow(SOURCE_ADDRESS, Priority.RESOURCE, match(sender, **tag), [])
    for mac in local.port.macs:
        carried = CARRIED_MAC.holds(int(mac.replace(":", ""), 16))
        yield Flow(OWN_MACS, Priority.RESOURCE, match(sender, carried), [load(OWN_MAC)])
        link_local = match(sender, **IP[6], eth_src=mac, ipv6_src=link_local_of(mac))
        yield Flow(SOURCE_ADDRESS, Priority.RESOURCE, link_local, onward)
    for mac, address in _bindings(local.port):
        if address.version == 4:
            sources = [
                match(sender, **IP[4], eth_src=mac, ipv4_src=address),
                match(sender, **ARP, arp_sha=mac, arp_spa=address),
            ]
        else:
            sources = [match(sender, **IP[6], eth_src=mac, ipv6_src=address)]
            target = match(sender, **NEIGHBOUR_ADVERT, ipv6_nd_target=address)
            yield Flow(ADVERTS, Priority.RESOURCE, target, [goto(SENDER)])
        for source in sources:
            yield Flow(SOURCE_ADDRESS, Priority.RESOURCE, source, onward)


def _bindings(port: Port) -> Iterator[tuple[str, Addresses]]:
    yield from ((port.mac_address, address) for address in port.fixed_ips)
    yield from ((pair.mac_address, pair.ip_address) for pair in port.allowed_address_pairs)
