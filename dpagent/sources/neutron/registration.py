"""The heartbeats by which Neutron knows this host's agents, and what they can bind."""

from collections.abc import Mapping

from dpagent.common.errors import Failure
from dpagent.common.names import OUR_BINARY, OVS_BINARY
from dpagent.model.locality import Locality
from dpagent.sources.neutron import records
from dpagent.sources.neutron.mirror import Mirror
from dpagent.sources.neutron.records import Fields
from dpagent.sources.neutron.rpc import DHCP_AGENT, DHCP_TOPIC, L2_AGENT, L3_AGENT, L3_TOPIC, Rpc
from dpagent.sources.neutron.settings import NeutronSettings


class Registration:
    def __init__(self, settings: NeutronSettings) -> None:
        # Set when the server had no record of an agent of ours, and so none of our tunnels.
        self.was_unknown = False
        self._settings = settings
        self._accepted: Fields | None = None

    def capabilities(self, locality: Locality) -> Fields:
        mappings = self._settings.bridge_mappings
        return {
            "bridge_mappings": {
                name: mappings[name] for name, uplink in locality.physnets.items() if not uplink.problem
            },
            "tunnel_types": [str(kind) for kind, uplink in locality.tunnels.items() if not uplink.problem],
            "tunneling_ip": locality.local_ip and str(locality.local_ip),
            # With a vhost-user type among them, the server binds ports on a userspace switch to that.
            "ovs_capabilities": {"iface_types": list(locality.interface_types)},
        }

    def send_heartbeats(self, rpc: Rpc, locality: Locality, mirror: Mirror, pins: Mapping[str, str]) -> bool:
        """Blocks. Says whether the server had lost sight of us."""
        settings, offered = self._settings, self.capabilities(locality)
        # The server maps segments to this host only on the very report that has both the change and the flag.
        common = {"binary": OUR_BINARY, "host": locality.host} | (
            {"start_flag": True} if offered != self._accepted else {}
        )
        l2 = {
            "agent_type": L2_AGENT,
            "topic": "N/A",
            # Only for this name does the server remove a deleted agent's tunnel endpoint.
            "binary": OVS_BINARY if offered["tunnel_types"] else OUR_BINARY,
            "resource_versions": {**pins, **records.PINNED_VERSIONS},
            "configurations": offered
            | {
                "integration_bridge": settings.integration_bridge,
                "datapath_type": settings.datapath_type,
                "vhostuser_socket_dir": settings.vhost_user_folder,
                **settings.resources,
                "ovs_hybrid_plug": settings.asks_for_hybrid_plugs,
                "implementation": OUR_BINARY,
                "enable_distributed_routing": settings.is_distributed,
                "in_distributed_mode": settings.is_distributed,
                "extensions": list(settings.extensions),
            },
        }
        dhcp = {
            "agent_type": DHCP_AGENT,
            "topic": DHCP_TOPIC,
            "availability_zone": settings.availability_zone,
            "configurations": {
                "networks": len(mirror.dhcp_networks),
                "dhcp_lease_duration": settings.dhcp_lease_duration,
            },
        }
        l3 = {
            "agent_type": L3_AGENT,
            "topic": L3_TOPIC,
            "availability_zone": settings.availability_zone,
            "configurations": {
                "agent_mode": settings.agent_mode,
                "handle_internal_only_routers": settings.handles_internal_only_routers,
                "routers": len(mirror.routers),
                "extensions": list(settings.extensions),
            },
        }
        agents = ((l2, True), (dhcp, locality.serves_dhcp), (l3, settings.serves_routers))
        answers = {rpc.report(common | state, settings.report_interval) for state, is_on in agents if is_on}
        if None in answers:
            raise Failure("neutron-server ignores this host's reports; check that their clocks agree")
        self._accepted = offered
        self.was_unknown |= "new" in answers
        return answers != {"alive"}
