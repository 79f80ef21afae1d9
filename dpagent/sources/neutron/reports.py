"""All that the host tells Neutron, and when each kind is looked at again."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path

from dpagent.sources import cache
from dpagent.sources.feed import Feed
from dpagent.sources.neutron import distribution
from dpagent.sources.neutron.ha_reports import HaReports
from dpagent.sources.neutron.lease_reports import LeaseReports
from dpagent.sources.neutron.mirror import Mirror
from dpagent.sources.neutron.port_reports import PortReports
from dpagent.sources.neutron.routers import Routers
from dpagent.sources.neutron.rpc import Rpc
from dpagent.sources.neutron.trunk_reports import TrunkReports
from dpagent.sources.source import HostReport


class Reports:
    def __init__(
        self,
        rpc: Rpc,
        report: HostReport,
        mirror: Callable[[], Mirror],
        routers: Routers,
        state_path: Path,
        make_feed: Callable[[str, Callable[[], Awaitable[None]]], Feed],
        on_change: Callable[[], None],
    ) -> None:
        self._report = report
        self._mirror = mirror
        self._port_states: Mapping[str, bool] | None = None
        self._plugged: frozenset[str] = frozenset()
        # A port's report and a lease's can each make it ACTIVE, and two at once could tell Nova twice.
        host, turn = mirror().host, asyncio.Lock()
        ports = make_feed("ports' states are not reported", lambda: self._ports.send(rpc, turn))
        trunks = make_feed("trunks' states are not reported", lambda: self._trunks.send(rpc, turn))
        ha = make_feed("HA routers' states are not reported", lambda: self._ha.send(rpc, report.ha_states()))
        floating = make_feed(
            "floating IPs' states are not reported", lambda: routers.report(report.floating_ip_states())
        )
        self._lease_feed = make_feed("leases are not reported", lambda: self._leases.send(rpc, turn))
        self._of_ports, self._of_routers = (ports, trunks), (ha, floating)
        self.feeds = ha, ports, trunks, self._lease_feed, floating
        self._ports: PortReports = PortReports(host, report, lambda: mirror().own_ports(), self._stand_ins)
        self._trunks: TrunkReports = TrunkReports(mirror, report, trunks.request)
        self._ha: HaReports = HaReports(mirror, routers.refetch, ha.request)
        path = cache.lease_reports_path(state_path)
        self._leases: LeaseReports = LeaseReports(host, report, lambda: mirror().ports, path, on_change)
        self.saving = self._leases.saving

    def forget(self) -> None:
        """After a resync, what Neutron has is compared again."""
        for each in (self._ports, self._trunks, self._ha):
            each.forget()

    def model_changed(self, port_ids: Iterable[str]) -> None:
        self._leases.ports_changed(port_ids)

    def request_all(self) -> None:
        for feed in self.feeds:
            feed.request()

    def host_changed(self, plugged: frozenset[str]) -> None:
        """After each step of the loop. Most steps change no port of this host's."""
        states, mirror = self._report.port_states(), self._mirror()
        due = [self._lease_feed] if mirror.dhcp_networks else []
        due += self._of_routers if mirror.routers else ()
        if states is not self._port_states or plugged is not self._plugged:
            due += self._of_ports
        self._port_states, self._plugged = states, plugged
        for feed in due:
            feed.request()

    def _stand_ins(self, port_id: str) -> list[str]:
        routers = self._mirror().routers.values()
        served = (
            each for each in routers if each.distribution and each.distribution.agent_gateway == port_id
        )
        return [distribution.outside_port_id(router.id) for router in served]
