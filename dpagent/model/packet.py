"""The first packet of a connection, and the security group rules that cover it."""

from typing import NamedTuple

from dpagent.model import protocols
from dpagent.model.resources import Address, Direction, RemoteSet, Rule
from dpagent.model.store import Store

ECHO_REQUEST = {4: 8, 6: 128}
SOME_SOURCE_PORT = 50_000
# By IP version: the port of a DHCP server, and that of a client.
_DHCP_PORTS = {4: (67, 68), 6: (547, 546)}
# By IP version and destination port. Filters know DHCP by both of its ports.
DHCP_SOURCE_PORTS = {version: dict([ports, ports[::-1]]) for version, ports in _DHCP_PORTS.items()}


class Packet(NamedTuple):
    source: Address
    destination: Address
    protocol: int
    # The destination port, or the ICMP type.
    port: int
    source_port: int = SOME_SOURCE_PORT

    @property
    def is_dhcp_request(self) -> bool:
        ports = self.port, self.source_port
        return self.protocol == protocols.UDP and ports == _DHCP_PORTS[self.source.version]

    @property
    def is_dhcp_reply(self) -> bool:
        return self._replace(port=self.source_port, source_port=self.port).is_dhcp_request

    def __str__(self) -> str:
        name = {protocols.TCP: "TCP", protocols.UDP: "UDP"}.get(self.protocol)
        what = f"{name} to port {self.port}" if name else "a ping"
        return f"{what} from {self.source} to {self.destination}"


def covers(rule: Rule, direction: Direction, packet: Packet, store: Store) -> bool:
    if (rule.direction, rule.ip_version) != (direction, packet.source.version):
        return False
    if service := rule.service:
        low, high = service.port_range_min, service.port_range_max
        if service.protocol != packet.protocol:
            return False
        if (
            low is not None
            and service.protocol in protocols.WITH_PORTS
            and not low <= packet.port <= (high or low)
        ):
            return False
        if (
            low is not None
            and service.protocol not in protocols.WITH_PORTS
            and (low, high or 0) != (packet.port, 0)
        ):
            return False
    if rule.remote is None:
        return True
    remote = packet.source if direction is Direction.INGRESS else packet.destination
    members = store.members(rule.remote) if isinstance(rule.remote, RemoteSet) else (rule.remote,)
    return any(remote == each if isinstance(each, Address) else remote in each for each in members)
