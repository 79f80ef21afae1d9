"""The DHCP servers that the model puts on this host, one for each segment."""

from collections.abc import Iterable

from dpagent.features.base import Feature, Outline
from dpagent.model.resources import DHCP_OWNER, is_derived
from dpagent.model.share import DhcpSegment, Kind
from dpagent.model.view import Changed


class DhcpServers(Feature[DhcpSegment]):
    kind = Kind.DHCP
    noun = "DHCP server"

    def stale(self, changed: Changed) -> Iterable[str]:
        return changed.segments

    def value(self, name: str) -> DhcpSegment | None:
        store, locality = self.view.store, self.view.locality
        if not locality.serves_dhcp or not (found := store.find_segment(name)):
            return None
        network, segment = found
        if not (network.admin_state_up and network.wants_dhcp) or locality.uplink(segment).problem:
            return None
        ports, is_routed = store.ports_on(network.id).values(), network.is_routed
        servers = [
            port
            for port in map(
                store.ports.__getitem__, sorted(self.view.neighbours_on(network.id).service_ports)
            )
            if port.device_owner == DHCP_OWNER and port.host == locality.host and port.fixed_ips
            if locality.first_served(network.segments_for(port)) == segment
        ]
        if not servers:
            return None
        named = tuple(sorted((port for port in ports if not is_derived(port.id)), key=lambda port: port.id))
        clients = (
            port for port in named if not port.device_owner and (port.segment == name or not is_routed)
        )
        routers = frozenset(ip for port in ports if "router" in port.device_owner for ip in port.fixed_ips)
        return DhcpSegment(name, network, servers[-1], tuple(clients), routers, named)

    def own_ports(self, value: DhcpSegment) -> Iterable[str]:
        return [value.server.id]

    def outline(self, value: DhcpSegment) -> Outline:
        from dpagent.dhcp.render import render

        return Outline(render(value, self.settings.dns_domain, self.settings.metadata))
