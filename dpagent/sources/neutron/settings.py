"""What the Neutron source is configured with."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dpagent.model.resources import Address


@dataclass(frozen=True, slots=True)
class NeutronSettings:
    # oslo.messaging's own options, as ini text. It holds the broker's password.
    messaging: str = field(repr=False)
    report_interval: float
    availability_zone: str
    bridge_mappings: Mapping[str, str]
    integration_bridge: str
    datapath_type: str
    dhcp_lease_duration: int
    extensions: tuple[str, ...]
    serves_routers: bool
    handles_internal_only_routers: bool
    asks_for_hybrid_plugs: bool
    first_timeout: float
    longest_timeout: float
    # Set if a network that holds this address is to serve metadata to all the networks of its router.
    metadata_network_address: Address | None = None
    agent_mode: str = "legacy"
    is_distributed: bool = False
    vhost_user_folder: str = ""
    # What Placement may promise, by the keys of an agent's report.
    resources: Mapping[str, object] = field(default_factory=dict)
