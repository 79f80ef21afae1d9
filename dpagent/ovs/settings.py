"""The switch's settings. They are read before the helper is forked, so this imports no library."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dpagent.model.resources import Address, NetworkType
from dpagent.ovs.endpoints import Endpoint


@dataclass(frozen=True, slots=True)
class SwitchSettings:
    ovsdb_connection: str
    rundir: Path
    integration_bridge: str
    tunnel_bridge: str
    datapath_type: str
    bridge_mappings: Mapping[str, str]
    tunnel_types: tuple[NetworkType, ...]
    local_ip: Address | None
    tunnel_patch: str = "patch-tun"
    integration_patch: str = "patch-int"
    vxlan_udp_port: int = 4789
    dont_fragment: bool = True
    tunnel_csum: bool | None = None
    tunnel_tos: str | None = None
    # On loopback. ovsdb-server is made to listen there.
    ovsdb_listener: Endpoint | None = None
    # Where Neutron's OVS agent would listen for the switch.
    stock_controller: Endpoint = ("127.0.0.1", 6633)

    @property
    def local_connection(self) -> str:
        """The Unix socket, which answers before any listener exists."""
        is_unix = self.ovsdb_connection.startswith("unix:")
        return self.ovsdb_connection if is_unix else f"unix:{self.rundir / 'db.sock'}"

    @property
    def underlay_version(self) -> int:
        return self.local_ip.version if self.local_ip else 4


class Snooping(NamedTuple):
    floods_reports: bool = True
    floods_unregistered: bool = False
