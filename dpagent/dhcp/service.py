"""Keeping a DHCP server running for each segment that wants one here."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from dpagent.dhcp.settings import DhcpSettings
from dpagent.host.hosted import check
from dpagent.host.listeners import Listeners
from dpagent.host.namespace import ids_on_host
from dpagent.host.reconciler import Reconciler
from dpagent.model.locality import Plug
from dpagent.model.share import DhcpSegment
from dpagent.privileged.dhcp import KIND

if TYPE_CHECKING:
    from dpagent.dhcp.server import Server


class DhcpService(Reconciler["Server"]):
    def __init__(self, settings: DhcpSettings, listeners: Listeners, wake: Callable[[], None]) -> None:
        def make(segment_id: str) -> "Server":
            from dpagent.dhcp.server import Server

            return Server(segment_id, settings, listeners, wake)

        super().__init__("DHCP servers", make, lambda: ids_on_host(KIND, settings.state_path), check, wake)
        self.servers = self.resources

    def want(self, segment_id: str, wanted: DhcpSegment | None) -> None:
        self.resource(segment_id).want(wanted)

    def follow_plugs(self, plug_of: Callable[[str], Plug | None]) -> None:
        for server in self.servers.values():
            server.follow_plug(plug_of(server.desired.server.id) if server.desired else None)
        self.forget_removed()

    def devices(self) -> dict[str, str | None]:
        """The device of each desired server by its port's id, or None while that is not known."""
        return {each.desired.server.id: each.device for each in self.servers.values() if each.desired}
