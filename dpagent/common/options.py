"""Every configuration option. The privileged helper reads its own from the same files."""

from collections.abc import Callable
from ipaddress import IPv4Address, ip_address

from oslo_config import cfg, types


def _checked_text(check: Callable[[str], object]) -> types.String:
    class Checked(types.String):
        def __call__(self, value: object) -> str:
            text = str(super().__call__(value))
            check(text)
            return text

    return Checked()


def _upstream(text: str) -> None:
    address, has_port, port = text.partition("#")
    if "%" in address or (has_port and not port.isdigit()):
        raise ValueError("write a server like 192.0.2.53 or 192.0.2.53#5353")
    ip_address(address)


HELPER_OPTIONS: list[cfg.Opt] = [
    cfg.StrOpt("state_path", default="/var/lib/dpagent"),
    cfg.StrOpt("daemon_user", default="nobody"),
    cfg.IntOpt("dhcp_lease_duration", default=86400, min=-1, max=2**31 - 1),
    cfg.BoolOpt("dhcp_broadcast_reply", default=False),
    cfg.StrOpt("dnsmasq_config_file", default=""),
    cfg.ListOpt("dnsmasq_dns_servers", item_type=_checked_text(_upstream), default=[]),
    cfg.BoolOpt("dnsmasq_local_resolv", default=False),
    cfg.Opt("metadata_address", type=_checked_text(IPv4Address), default="169.254.169.254"),
]

OPTIONS: dict[str, list[cfg.Opt]] = {
    "DEFAULT": [
        *HELPER_OPTIONS,
        cfg.StrOpt("host"),
        cfg.StrOpt("model_file"),
        cfg.ListOpt("services", default=[]),
        cfg.StrOpt("dns_domain", default="openstacklocal"),
        cfg.BoolOpt("debug", default=False),
        cfg.BoolOpt("handle_internal_only_routers", default=True),
        cfg.BoolOpt("enable_metadata_proxy", default=True),
        cfg.BoolOpt("enable_isolated_metadata", default=False),
        cfg.BoolOpt("force_metadata", default=False),
        cfg.HostAddressOpt("nova_metadata_host", default="127.0.0.1"),
        cfg.PortOpt("nova_metadata_port", default=8775),
        cfg.StrOpt("nova_metadata_protocol", default="http", choices=("http", "https")),
        cfg.BoolOpt("nova_metadata_insecure", default=False),
        cfg.StrOpt("auth_ca_cert"),
        cfg.StrOpt("nova_client_cert"),
        cfg.StrOpt("nova_client_priv_key"),
        cfg.StrOpt("metadata_proxy_shared_secret", default="", secret=True),
    ],
    "ovs": [
        cfg.StrOpt("ovsdb_connection"),
        cfg.StrOpt("integration_bridge", default="br-int"),
        cfg.StrOpt("tunnel_bridge", default="br-tun"),
        cfg.StrOpt("datapath_type", default="system"),
        cfg.StrOpt("local_ip"),
        cfg.ListOpt("bridge_mappings", default=[]),
        cfg.StrOpt("int_peer_patch_port", default="patch-tun"),
        cfg.StrOpt("tun_peer_patch_port", default="patch-int"),
    ],
    "agent": [
        cfg.ListOpt("tunnel_types", default=[]),
        cfg.IntOpt("vxlan_udp_port", default=4789, min=1, max=65535),
        cfg.BoolOpt("dont_fragment", default=True),
        cfg.BoolOpt("tunnel_csum"),
        cfg.IntOpt("dscp", min=0, max=63),
        cfg.BoolOpt("dscp_inherit", default=False),
        cfg.ListOpt("extensions", default=[]),
        cfg.ListOpt("firewall_bypass_extensions", default=[]),
        cfg.FloatOpt("extension_deadline", default=1, min=0.01, max=60),
        cfg.BoolOpt("use_random_fully", default=True),
        cfg.FloatOpt("report_interval", default=30, min=0.1),
        cfg.StrOpt("availability_zone", default="nova"),
        cfg.StrOpt("root_helper", default="sudo dpagent-rootwrap /etc/dpagent/rootwrap.conf"),
    ],
    "securitygroup": [
        cfg.ListOpt("permitted_ethertypes", default=[]),
        cfg.IntOpt("max_connections_per_port", default=65536, min=0, max=2**31 - 1),
    ],
}
