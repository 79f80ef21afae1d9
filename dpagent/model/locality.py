"""What this host can reach."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dpagent.model.resources import Address, Network, NetworkType, Port, Segment


class TunnelPath(NamedTuple):
    """The ofports on the tunnel bridge that a segment's frames pass."""

    patch: int
    tunnel: int
    is_offloaded: bool = False


class Uplink(NamedTuple):
    """How a physnet or a tunnel type is reached. `ofport` is None until the switch has made the ports."""

    ofport: int | None = None
    tunnel: TunnelPath | None = None
    problem: str | None = None


class Plug(NamedTuple):
    """The interface that carries a port's id. On a trunk's bridge, it goes by the ofport of the patch."""

    name: str
    ofport: int | None
    problem: str | None = None
    # The ofport that it will get once its device exists.
    reserved_ofport: int | None = None
    # Tells an interface from an earlier one of the same name and ofport.
    row_id: object = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Location:
    """Where the model has a port, on this host or another."""

    host: str
    # None for this host, and for one that no tunnel reaches.
    tunnel_ip: Address | None
    network_id: str
    mac_address: str
    fixed_ips: tuple[Address, ...]


def locate(port: Port, tunnel_ip: Address | None) -> Location:
    return Location(
        host=port.host,
        tunnel_ip=tunnel_ip,
        network_id=port.network,
        mac_address=port.mac_address,
        fixed_ips=port.fixed_ips,
    )


@dataclass(frozen=True, slots=True)
class Locality:
    host: str
    local_ip: Address | None = None
    serves_dhcp: bool = True
    physnets: Mapping[str, Uplink] = field(default_factory=dict)
    tunnels: Mapping[NetworkType, Uplink] = field(default_factory=dict)
    enforces_groups: bool = True
    interface_types: tuple[str, ...] = ()

    def uplink(self, segment: Segment) -> Uplink:
        """A segment is served here if its uplink has no problem."""
        if segment.is_overlay:
            absent = f"tunnel type {segment.network_type} is not enabled on this host"
            return self.tunnels.get(segment.network_type) or Uplink(problem=absent)
        if segment.physical_network:
            absent = f"physnet {segment.physical_network} is not mapped on this host"
            return self.physnets.get(segment.physical_network) or Uplink(problem=absent)
        return Uplink()

    def first_served(self, segments: tuple[Segment, ...]) -> Segment | None:
        return next((segment for segment in segments if not self.uplink(segment).problem), None)

    def serves(self, network: Network, port: Port) -> bool:
        return self.first_served(network.segments_for(port)) is not None

    def is_peer(self, tunnel_ip: Address) -> bool:
        local = self.local_ip
        return local is not None and tunnel_ip.version == local.version and tunnel_ip != local
