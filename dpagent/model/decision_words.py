"""Why the switch dropped or allowed a packet, in the model's words."""

from ipaddress import ip_network

from dpagent.model import protocols
from dpagent.model.decisions import Check, Decision, Sighting
from dpagent.model.headers import ARP, Headers, read_headers
from dpagent.model.resources import Address, Direction, Port, RemoteSet, Rule, Service
from dpagent.model.rule_words import in_yaml
from dpagent.model.share import Kind, LocalPort, Members, PortState
from dpagent.model.view import HostView

_ROUTER_ADVERT, _NEIGHBOUR_ADVERT = 134, 136
_MOST_GROUPS_NAMED = 10
_PORT_SECURITY = Check.SOURCE_ADDRESS, Check.ADVERTS, Check.SENDER_MAC, Check.SECOND_TAG


def describe(view: HostView, sighting: Sighting) -> Decision:
    headers, (port_id, is_allowed) = read_headers(sighting.frame), sighting.topic
    local, groups = view.local_ports.get(port_id), {}
    # The same causes as the drop counters have, and one more.
    cause = f"{sighting.direction}_rules"
    if not local:
        cause, reason = "port_state", _not_active(view, port_id)
    elif is_allowed:
        groups = _allowing(view, local.port, sighting.direction, headers)
        reason = _allowance(view, groups)
    elif sighting.check is Check.ADMISSION:
        cause, reason = _not_admitted(view, local, headers)
    elif sighting.check in _PORT_SECURITY:
        cause, reason = "port_security", _forgery(sighting.check, headers)
    elif sighting.check is Check.STATE:
        cause, reason = "invalid_state", "it is malformed, or fits no connection that conntrack knows"
    else:
        reason = _refusal(local.port, sighting, headers)
    return Decision(
        time=sighting.time,
        port_id=port_id,
        is_allowed=is_allowed,
        direction=sighting.direction.value,
        cause=cause,
        reason=reason,
        security_groups=tuple(groups),
        source_mac=headers.source_mac,
        destination_mac=headers.destination_mac,
        protocol=headers.protocol_name,
        source=headers.source,
        destination=headers.destination,
        source_port=headers.source_port,
        destination_port=headers.destination_port,
        icmp_type=headers.icmp_type,
        icmp_code=headers.icmp_code,
    )


def _not_active(view: HostView, port_id: str) -> str:
    verdict = view.verdicts.get(port_id)
    if not verdict or verdict.state is PortState.ACTIVE:
        return "the port has left this host since"
    return f"the port is not active: {verdict.reason}"


def _not_admitted(view: HostView, local: LocalPort, headers: Headers) -> tuple[str, str]:
    port = local.port
    if headers.vlan not in (None, local.attachment.vlan_tag) and not local.is_transparent:
        if name := next((name for name, tag in port.sub_ports if tag == headers.vlan), None):
            if name in view.local_ports:
                return "port_security", f"{headers.source_mac} is not a MAC of its subport {name}"
            return "port_state", f"its subport {name} is not active"
        return "port_security", f"it has the VLAN tag {headers.vlan}, and the port has no such subport"
    if port.port_security_enabled and headers.source_mac not in port.macs:
        return "port_security", f"{headers.source_mac} is not the port's MAC, which is {port.mac_address}"
    return "port_state", "the port is held down by an extension, or was not wired yet"


def _forgery(check: Check, headers: Headers) -> str:
    if check is Check.SECOND_TAG:
        return "it has two VLAN tags, and port security can't see behind the second"
    if check is Check.SENDER_MAC:
        return f"it announces {headers.carried_mac or 'a MAC'}, which is not the port's MAC"
    if check is Check.SOURCE_ADDRESS:
        mac = headers.carried_mac or headers.source_mac
        if headers.source is None:
            return f"its {'ARP' if headers.ethertype == ARP else 'IP'} header is cut short"
        return f"{headers.source} with MAC {mac} is not among the port's fixed_ips or allowed_address_pairs"
    if headers.protocol == protocols.UDP:
        return "a port with port security may not answer DHCP"
    if headers.icmp_type == _ROUTER_ADVERT:
        return "a port with port security may not send router advertisements"
    if headers.icmp_type == _NEIGHBOUR_ADVERT:
        return "it advertises an address that is not the port's, or is malformed"
    return "it is a malformed neighbour solicitation"


def _refusal(port: Port, sighting: Sighting, headers: Headers) -> str:
    if not (groups := port.security_groups):
        return "the port is in no security group"
    if sighting.check is Check.GATE:
        return f"ethertype {headers.ethertype or 0:#06x} is not in [securitygroup] permitted_ethertypes"
    names = ", ".join(groups[:_MOST_GROUPS_NAMED]) + (", ..." if len(groups) > _MOST_GROUPS_NAMED else "")
    whose = f"group{'s' if len(groups) > 1 else ''} {names}"
    if sighting.check is Check.CONNECTION:
        return f"it is a reply, and no rule of {whose} allows its connection any more"
    return f"no {sighting.direction} rule of {whose} allows it"


def _allowance(view: HostView, groups: dict[str, Rule]) -> str:
    for name, rule in groups.items():
        return f"group {name} has the rule {in_yaml(rule, view.store)}"
    return "a rule allowed it that the port's groups no longer have"


def _allowing(view: HostView, port: Port, direction: Direction, headers: Headers) -> dict[str, Rule]:
    """For each of the port's groups that allows the packet, one rule that does."""
    remote = headers.source if direction is Direction.INGRESS else headers.destination
    found: dict[str, Rule] = {}
    if remote is None:
        return found
    membership = _Membership(view, remote)
    for name in port.security_groups or ():
        group = view.store.security_groups.get(name)
        rules = [
            rule
            for rule in (group.rules if group else ())
            if rule.direction is direction and rule.ip_version == remote.version
            if _is_for(rule.service, headers) and membership.fits(rule)
        ]
        if rules:
            found[name] = min(rules, key=str)
    return found


def _is_for(service: Service | None, headers: Headers) -> bool:
    if service is None:
        return True
    protocol, low, high = service
    if protocol != headers.protocol:
        return False
    if low is None or headers.is_later_fragment:
        return True
    if protocol in protocols.WITH_PORTS:
        return headers.destination_port is not None and low <= headers.destination_port <= (high or low)
    return low == headers.icmp_type and high in (None, headers.icmp_code)


class _Membership:
    """Looks an address up among the members that the switch has, at a cost that no set's size changes."""

    def __init__(self, view: HostView, address: Address) -> None:
        self._view = view
        self._address = address
        self._prefixes: list[object] = []

    def fits(self, rule: Rule) -> bool:
        if not isinstance(remote := rule.remote, RemoteSet):
            return remote is None or self._address in remote
        kind = Kind.ADDRESS_GROUP if remote.is_address_group else Kind.GROUP_MEMBERS
        members: Members | None = self._view.values[kind].get(remote.id)
        if not members:
            return False
        if self._address in members.addresses:
            return True
        lengths = range(self._address.max_prefixlen + 1)
        self._prefixes = self._prefixes or [
            ip_network((self._address.packed, n), strict=False) for n in lengths
        ]
        return not members.addresses.isdisjoint(self._prefixes)
