"""The checked settings of a running agent."""

import contextlib
import os
import re
import socket
from collections.abc import Container, Iterable
from dataclasses import dataclass
from enum import Enum
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import Any

from dpagent.agent.config.files import Configuration
from dpagent.agent.config.placement import read_resources
from dpagent.host.metadata_settings import MetadataSettings, RateLimit
from dpagent.l3.settings import HaIntervals, RouterSettings
from dpagent.model import values
from dpagent.model.resources import TUNNEL_TYPES, NetworkType
from dpagent.ovs.endpoints import Endpoint, endpoint_of
from dpagent.ovs.settings import Snooping, SwitchSettings
from dpagent.sources.neutron.settings import NeutronSettings

_SERVICES = ("l2", "dhcp", "l3")
NEUTRONS_NAMES = {"fwaas_v2": "fwaas"}
_DATAPATH_TYPES = ("system", "netdev", "dummy")
_DEVICE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
# The pipeline deals with these itself: IPv4, ARP, IPv6 and VLAN tags.
_OWN_ETHERTYPES = (0x0800, 0x0806, 0x86DD, 0x8100, 0x88A8)
# In Neutron's files these name other projects' extensions, which its API drives. Ours follow a model file.
_NAMESAKES = {"sfc": "networking-sfc", "bgpvpn": "networking-bgpvpn"}
# Where os-vif looks for the switch, unless Nova is told otherwise.
_NOVAS_OVSDB = "tcp:127.0.0.1:6640"


class FirewallDriver(Enum):
    """Each value is Neutron's short name, and the class at the end of its path."""

    OPENFLOW = "openvswitch", "OVSFirewallDriver"
    HYBRID = "iptables_hybrid", "OVSHybridIptablesFirewallDriver"
    NONE = "noop", "NoopFirewallDriver"


@dataclass(frozen=True, slots=True)
class Settings:
    host: str
    state_path: Path
    # Beside Neutron, it holds only the extensions' sections.
    model_file: Path | None
    neutron: NeutronSettings | None
    extensions: tuple[str, ...]
    firewall_bypass_extensions: tuple[str, ...]
    extension_deadline: float
    serves_dhcp: bool
    # None without the service l3.
    routing: RouterSettings | None
    # None when standalone.
    metadata: MetadataSettings | None
    dns_domain: str
    lease_seconds: int
    answers_arp: bool
    enforces_groups: bool
    permitted_ethertypes: tuple[int, ...]
    max_connections_per_port: int
    lifts_connection_limits: bool
    switch: SwitchSettings
    # The address and port.
    metrics: tuple[str, int] | None
    warnings: tuple[str, ...]
    takeover: bool
    removes_routers_at_stop: bool
    drops_foreign_flows: bool
    log_file: Path | None
    snooping: Snooping | None
    health_probes: bool


def read_settings(config: Configuration, *, takeover: bool = False) -> Settings:
    """Raises BadInput with every fault found."""
    settings = draft_settings(config, takeover=takeover)
    config.raise_if_wrong()
    return settings


def draft_settings(config: Configuration, *, takeover: bool = False) -> Settings:
    """Leaves each fault in `config.errors`, and goes on without that setting."""
    config.refuse_unsupported()
    model_file = config.raw("DEFAULT", "model_file")
    messaging = config.messaging_ini()
    if not model_file and not messaging:
        config.fail(
            "DEFAULT", "model_file", "is not set; set it, or transport_url, in a file given by --config-file"
        )
    services = config.each("DEFAULT", "services", lambda text: _one_of(text, _SERVICES))
    services = services or list(_SERVICES[: 1 if messaging else None])
    if "l2" not in services:
        config.fail("DEFAULT", "services", f"{','.join(services)!r} lacks l2, which the others need; add it")
    extensions, bypassing = (
        tuple(config.each("agent", option, _extension))
        for option in ("extensions", "firewall_bypass_extensions")
    )
    switch = read_switch_settings(config)
    driver = read_firewall_driver(config)
    enforces_groups = (
        config.raw("securitygroup", "enable_security_group") and driver is not FirewallDriver.NONE
    )
    metadata = _read_metadata_settings(config) if messaging else None
    host = config.get("DEFAULT", "host", values.identifier) or socket.gethostname()
    resources, neutron = read_resources(config, host, switch.bridge_mappings.values()), None
    if messaging:
        neutron = NeutronSettings(
            messaging,
            config.raw("agent", "report_interval"),
            config.raw("agent", "availability_zone"),
            switch.bridge_mappings,
            switch.integration_bridge,
            switch.datapath_type,
            config.raw("DEFAULT", "dhcp_lease_duration"),
            extensions,
            "l3" in services,
            config.raw("DEFAULT", "handle_internal_only_routers"),
            driver is FirewallDriver.HYBRID,
            config.raw("DEFAULT", "rpc_response_timeout"),
            config.raw("DEFAULT", "rpc_response_max_timeout"),
            metadata.address if metadata and metadata.on_metadata_networks else None,
            mode := config.raw("DEFAULT", "agent_mode").lower(),
            mode != "legacy" or config.raw("agent", "enable_distributed_routing"),
            config.raw("ovs", "vhostuser_socket_dir"),
            resources,
        )
    routing = _read_router_settings(config, metadata)
    unused = [
        f"{name} is not in effect: metadata is served only under Neutron"
        for name in ("enable_isolated_metadata", "force_metadata", "enable_metadata_network")
        if config.raw("DEFAULT", name) and not messaging
    ]
    if resources and not messaging:
        unused.append("the resource_provider options are not in effect: only Neutron tells Placement of them")
    if not enforces_groups:
        cause = (
            "firewall_driver is noop" if driver is FirewallDriver.NONE else "enable_security_group is false"
        )
        unused.append(f"security groups are not enforced on this host: [securitygroup] {cause}")
    if messaging and not model_file:
        unused += undriven_extensions(extensions, ())
    return Settings(
        host,
        config.state_path,
        Path(model_file).absolute() if model_file else None,
        neutron,
        extensions,
        bypassing,
        config.raw("agent", "extension_deadline"),
        "dhcp" in services,
        routing if "l3" in services else None,
        metadata,
        config.get("DEFAULT", "dns_domain", values.dns_domain) or "",
        config.raw("DEFAULT", "dhcp_lease_duration"),
        config.raw("agent", "arp_responder"),
        enforces_groups,
        tuple(config.each("securitygroup", "permitted_ethertypes", _ethertype)),
        most := config.raw("securitygroup", "max_connections_per_port"),
        # The userspace switch only keeps a number for each zone, which costs nothing.
        most > 0
        and switch.datapath_type == "system"
        and not config.raw("securitygroup", "exact_connection_limit"),
        switch,
        (str(config.get("metrics", "listen_address", values.address)), port)
        if (port := config.raw("metrics", "listen_port"))
        else None,
        tuple(config.warnings() + unused),
        takeover,
        config.raw("DEFAULT", "cleanup_on_shutdown"),
        config.raw("agent", "drop_flows_on_start"),
        read_log_file(config),
        Snooping(config.raw("ovs", "igmp_flood_reports"), config.raw("ovs", "igmp_flood_unregistered"))
        if config.raw("ovs", "igmp_snooping_enable")
        else None,
        config.raw("agent", "health_probes"),
    )


def read_log_file(config: Configuration) -> Path | None:
    folder, name = (config.raw("DEFAULT", option) for option in ("log_dir", "log_file"))
    return Path(folder or "", name or "dpagent.log").absolute() if folder or name else None


def undriven_extensions(extensions: Iterable[str], sections: Container[str]) -> list[str]:
    """For a host under Neutron, whose model file has these sections."""
    return [
        f"the extension {name} is dpagent's own, not that of {_NAMESAKES[name]}, and Neutron's API does not "
        "drive it; give it a section in a model_file, or keep this host on Neutron's agent"
        for name in extensions
        if name in _NAMESAKES and name not in sections
    ]


def _read_router_settings(config: Configuration, metadata: MetadataSettings | None) -> RouterSettings:
    shortest, longest = (config.raw("DEFAULT", f"{end}_rtr_adv_interval") for end in ("min", "max"))
    if shortest > 0.75 * longest:
        config.fail("DEFAULT", "min_rtr_adv_interval", "may be at most 3/4 of max_rtr_adv_interval")
    return RouterSettings(
        config.raw("agent", "use_random_fully"),
        metadata.address if metadata and metadata.in_routers else None,
        config.get("DEFAULT", "ipv6_gateway", IPv6Address),
        (shortest, longest),
        metadata.address_v6 if metadata and metadata.in_routers else None,
        HaIntervals(
            config.raw("DEFAULT", "ha_vrrp_health_check_interval") or 1,
            config.raw("DEFAULT", "ha_vrrp_advert_int"),
        ),
    )


def _read_metadata_settings(config: Configuration) -> MetadataSettings:
    def option(name: str) -> Any:
        return config.raw("DEFAULT", name)

    def limit(name: str) -> Any:
        return config.raw("metadata_rate_limiting", name)

    return MetadataSettings(
        IPv4Address(option("metadata_address")),
        option("enable_metadata_proxy"),
        option("enable_isolated_metadata"),
        option("force_metadata"),
        option("nova_metadata_host"),
        option("nova_metadata_port"),
        option("nova_metadata_protocol") == "https",
        option("nova_metadata_insecure"),
        option("auth_ca_cert"),
        option("nova_client_cert"),
        option("nova_client_priv_key"),
        option("metadata_proxy_shared_secret"),
        IPv6Address(option("metadata_address_v6")),
        tuple(
            RateLimit(
                limit(f"{name}_query_rate_limit"),
                limit(f"{name}_window_duration"),
                tuple(limit("ip_versions")),
            )
            for name in ("base", "burst")
            if limit("rate_limit_enabled")
        ),
        option("enable_metadata_network") and option("enable_isolated_metadata"),
    )


def read_firewall_driver(config: Configuration) -> FirewallDriver | None:
    return config.get("securitygroup", "firewall_driver", _firewall_driver)


def read_switch_settings(config: Configuration) -> SwitchSettings:
    rundir = Path(os.environ.get("OVS_RUNDIR") or "/run/openvswitch").absolute()
    named = config.get("ovs", "ovsdb_connection", _ovsdb_connection)
    listener = named or (_NOVAS_OVSDB if config.messaging_ini() else "")
    connection = named or f"unix:{rundir / 'db.sock'}"
    if connection.startswith("unix:"):
        database = rundir / connection.removeprefix("unix:")
        connection = f"unix:{database}"
        if not os.environ.get("OVS_RUNDIR") or not (rundir / "db.sock").exists():
            rundir = database.parent

    integration, tunnel = (
        config.get("ovs", f"{role}_bridge", _device_name) or "" for role in ("integration", "tunnel")
    )
    if integration and integration == tunnel:
        config.fail("ovs", "tunnel_bridge", f"{tunnel!r} is also the integration bridge; give each its own")
    mappings: dict[str, str] = {}
    for physnet, bridge in config.each("ovs", "bridge_mappings", _mapping):
        if physnet in mappings:
            config.fail("ovs", "bridge_mappings", f"physnet {physnet!r} is mapped twice; keep one")
        elif bridge in (integration, tunnel, *mappings.values()):
            config.fail(
                "ovs", "bridge_mappings", f"bridge {bridge!r} is already in use; give each physnet its own"
            )
        mappings[physnet] = bridge

    tunnel_types = config.each(
        "agent", "tunnel_types", lambda text: NetworkType(_one_of(text, sorted(TUNNEL_TYPES)))
    )
    if tunnel_types and not config.raw("ovs", "local_ip"):
        config.fail("ovs", "local_ip", f"is not set, and tunnel_types {','.join(tunnel_types)!r} needs it")
    dscp = config.raw("agent", "dscp")
    return SwitchSettings(
        connection,
        rundir,
        integration,
        tunnel,
        config.get("ovs", "datapath_type", lambda text: _one_of(text, _DATAPATH_TYPES)) or "",
        mappings,
        tuple(tunnel_types),
        config.get("ovs", "local_ip", values.unicast_address),
        config.get("ovs", "int_peer_patch_port", _device_name) or "",
        config.get("ovs", "tun_peer_patch_port", _device_name) or "",
        config.raw("agent", "vxlan_udp_port"),
        config.raw("agent", "dont_fragment"),
        config.raw("agent", "tunnel_csum"),
        "inherit" if config.raw("agent", "dscp_inherit") else str(dscp << 2) if dscp else None,
        _loopback_endpoint(listener),
        (config.raw("ovs", "of_listen_address"), config.raw("ovs", "of_listen_port")),
    )


def _loopback_endpoint(connection: str) -> Endpoint | None:
    with contextlib.suppress(ValueError):
        address, port = endpoint_of(connection)
        address = "127.0.0.1" if address == "localhost" else address
        if ip_address(address).is_loopback:
            return address, port
    return None


def _firewall_driver(text: str) -> FirewallDriver:
    name = re.split("[.:]", text.lower())[-1]
    for driver in FirewallDriver:
        if name in map(str.lower, driver.value):
            return driver
    raise ValueError("is not supported; use openvswitch, iptables_hybrid or noop")


def _one_of(text: str, choices: "tuple[str, ...] | list[NetworkType]") -> str:
    if text.lower() not in choices:
        raise ValueError(f"is not one of {', '.join(choices)}")
    return text.lower()


def _extension(text: str) -> str:
    from dpagent.extensions import registry

    name = values.identifier(NEUTRONS_NAMES.get(text, text))
    try:
        registry.find(name)
    except LookupError as error:
        raise ValueError(f"{error}; mend that, or remove the extension") from None
    return name


def _ovsdb_connection(text: str) -> str:
    if not text.startswith(("unix:", "tcp:")):
        raise ValueError("is not supported; write unix:PATH or tcp:ADDRESS:PORT")
    return text


def _device_name(text: str) -> str:
    if not _DEVICE_NAME.fullmatch(text):
        raise ValueError("is not a device name; use letters, digits, '-', '_' and '.'")
    return text


def _mapping(text: str) -> tuple[str, str]:
    physnet, _, bridge = (part.strip() for part in text.partition(":"))
    if not physnet or not _DEVICE_NAME.fullmatch(bridge):
        raise ValueError("is not a mapping; write physnet:bridge, with commas between mappings")
    return physnet, bridge


def _ethertype(text: str) -> int:
    if not re.fullmatch(r"0[xX][0-9a-fA-F]{3,4}", text) or int(text, 16) < 0x600:
        raise ValueError("is not an ethertype; write it like 0x8847")
    if int(text, 16) in _OWN_ETHERTYPES:
        raise ValueError("can't be permitted wholesale, since that would get round the firewall; remove it")
    return int(text, 16)
