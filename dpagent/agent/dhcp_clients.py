"""The clients of all of a host's DHCP servers, kept up at the cost of those that change."""

from collections.abc import Iterable, Mapping

from dpagent.common.layered import differing, edited
from dpagent.model.resources import Port
from dpagent.model.share import DhcpSegment, is_dhcp_client


class DhcpClients:
    def __init__(self) -> None:
        self._served: Mapping[str, DhcpSegment] = {}
        self._clients: Mapping[str, Port] = {}

    def of(self, served: Mapping[str, DhcpSegment]) -> Mapping[str, Port]:
        """Takes each segment as its server was last told of it. Two answers are quick to compare."""
        edits: dict[str, Port | None] = {}
        for name in differing(self._served, served):
            old, new = self._served.get(name), served.get(name)
            networks = {each.network.id for each in (old, new) if each}
            # A network may have several segments here, whose servers share their clients.
            servers = [each for each in served.values() if each.network.id in networks]
            edits |= {port_id: _client(port_id, servers) for port_id in _suspects(old, new)}
        self._served, self._clients = served, edited(self._clients, edits)
        return self._clients


def _suspects(old: DhcpSegment | None, new: DhcpSegment | None) -> Iterable[str]:
    if old and new and old.only_segment == new.only_segment:
        return differing(old.ports, new.ports)
    return [port_id for each in (old, new) if each for port_id in each.ports]


def _client(port_id: str, servers: Iterable[DhcpSegment]) -> Port | None:
    for each in servers:
        if (port := each.ports.get(port_id)) and is_dhcp_client(port, each.only_segment):
            return port
    return None
