"""What the metadata proxy is configured with."""

from dataclasses import dataclass, field
from typing import NamedTuple

from dpagent.model.resources import Address, Network


class RateLimit(NamedTuple):
    """A port may ask this often at once, and regains that credit in so many seconds."""

    requests: int
    seconds: int
    ip_versions: tuple[int, ...] = (4, 6)


@dataclass(frozen=True, slots=True)
class MetadataSettings:
    address: Address
    in_routers: bool
    on_isolated_subnets: bool
    on_all_subnets: bool
    nova_host: str
    nova_port: int
    uses_tls: bool
    is_insecure: bool
    ca_file: str | None
    certificate_file: str | None
    key_file: str | None
    secret: str = field(repr=False)
    address_v6: Address | None = None
    rate_limits: tuple[RateLimit, ...] = ()
    on_metadata_networks: bool = False

    def is_metadata_network(self, network: Network) -> bool:
        """Whether its DHCP servers answer the guests of all the networks that a router joins to it."""
        return self.on_metadata_networks and network.subnet_of(self.address) is not None
