"""The DHCP servers that the model puts on this host, one for each segment."""

from collections.abc import Iterable

from dpagent.features.base import Feature, Outline
from dpagent.model.resources import DHCP_OWNER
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
        services = [store.ports[each] for each in sorted(self.view.neighbours_on(network.id).service_ports)]
        servers = [
            port
            for port in services
            if port.device_owner == DHCP_OWNER and port.host == locality.host and port.fixed_ips
            if locality.first_served(network.segments_for(port)) == segment
        ]
        if not servers:
            return None
        routers = frozenset(ip for port in services if "router" in port.device_owner for ip in port.fixed_ips)
        return DhcpSegment(name, network, servers[-1], store.frozen_ports_on(network.id), routers)

    def own_ports(self, value: DhcpSegment) -> Iterable[str]:
        return [value.server.id]

    def outline(self, value: DhcpSegment) -> Outline:
        from dpagent.dhcp.render import render

        return Outline(render(value, self.settings.dns_domain, self.settings.metadata))
