"""Every configuration option. The privileged helper reads its own from the same files."""

import math
import re
from collections.abc import Callable
from ipaddress import IPv4Address, IPv6Address, ip_address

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


def _vrrp_password(text: str) -> None:
    # Neutron writes it into keepalived's file as it is, and so must we, to agree with its hosts.
    if re.search(r"[{}]|\$[{A-Za-z_]", text):
        raise ValueError(
            "keepalived would not take it for text; use no braces, and no name after a dollar sign"
        )


def _text(name: str, default: str | None, meaning: str) -> cfg.Opt:
    return cfg.StrOpt(name, default=default, help=meaning)


def _switch(name: str, default: bool | None, meaning: str) -> cfg.Opt:
    return cfg.BoolOpt(name, default=default, help=meaning)


def _list(name: str, meaning: str) -> cfg.Opt:
    return cfg.ListOpt(name, default=[], help=meaning)


def _number(name: str, default: int | None, lowest: int, highest: int, meaning: str) -> cfg.Opt:
    return cfg.IntOpt(name, default=default, min=lowest, max=highest, help=meaning)


class _Seconds(types.Float):
    def __call__(self, value: object) -> float:
        seconds = float(super().__call__(value) or 0)
        # No comparison with a bound fails for it.
        if math.isnan(seconds):
            raise ValueError("is not a number")
        return seconds


def _seconds(name: str, default: float, lowest: float, highest: float, meaning: str) -> cfg.Opt:
    return cfg.Opt(name, type=_Seconds(min=lowest, max=highest), default=default, help=meaning)


# oslo.messaging reads this one.
TRANSPORT_URL = _text(
    "transport_url", None, "The broker, to run under Neutron. oslo.messaging's other options apply too."
)

OVSDB_CONNECTION = _text(
    "ovsdb_connection",
    None,
    "`unix:PATH` or `tcp:ADDRESS:PORT`. The default is `db.sock` "
    "in `$OVS_RUNDIR`, else in `/run/openvswitch`. "
    "If you name a loopback address at which nothing listens, the agent makes ovsdb-server listen there. "
    "Under Neutron with this option unset, it does so at `127.0.0.1:6640`, which Nova uses. "
    "The agent looks for the bridges' sockets in the default folder. If you name a `unix:` socket "
    "and `$OVS_RUNDIR` holds no `db.sock`, it looks beside your socket instead.",
)

_LONGEST_TIME = 2**31 - 1

_DNSMASQ_OPTIONS = [
    _number("dhcp_renewal_time", 0, 0, _LONGEST_TIME, "DHCP's T1, in seconds; 0 for half of the lease."),
    _number("dhcp_rebinding_time", 0, 0, _LONGEST_TIME, "DHCP's T2, in seconds; 0 for 7/8 of the lease."),
    _text("dnsmasq_txt_record", "", "A TXT record that every DHCP server answers for, as `name,text`."),
    _text(
        "dnsmasq_base_log_dir",
        "",
        "Log each segment's DHCP and DNS traffic to `<segment>/dhcp_dns_log` in this folder.",
    ),
]
_ROUTER_OPTIONS = [
    cfg.Opt(
        "ipv6_gateway",
        type=_checked_text(IPv6Address),
        help="The link-local next hop for routers whose external network has no IPv6 gateway. "
        "If it is unset, those routers learn one from router advertisements.",
    ),
    _switch("cleanup_on_shutdown", False, "Remove this host's routers when the agent is told to stop."),
    _number("min_rtr_adv_interval", 30, 3, 1350, "The fewest seconds between router advertisements."),
    _number("max_rtr_adv_interval", 100, 4, 1800, "The most seconds between router advertisements."),
]
_VRRP_OPTIONS = [
    _number("ha_vrrp_advert_int", 2, 1, 255, "Under Neutron, the seconds between VRRP advertisements."),
    cfg.StrOpt("ha_vrrp_auth_type", default="PASS", choices=("PASS", "AH"), help="`PASS` or `AH`."),
    cfg.Opt(
        "ha_vrrp_auth_password",
        type=_checked_text(_vrrp_password),
        secret=True,
        help="Under Neutron, VRRP's password. Only its first 8 characters count.",
    ),
    _number(
        "ha_vrrp_health_check_interval",
        0,
        0,
        3600,
        "Seconds between a master's checks of its gateway; 0 for 1.",
    ),
]
_RPC_OPTIONS = [
    _number("rpc_response_timeout", 60, 1, _LONGEST_TIME, "Seconds that a call to Neutron waits at first."),
    _number(
        "rpc_response_max_timeout",
        600,
        1,
        _LONGEST_TIME,
        "Each time that a call times out, the next of its kind waits twice as long, up to this.",
    ),
]
_CONTROLLER_OPTIONS = [
    _text("of_listen_address", "127.0.0.1", "Where Neutron's OVS agent listens, by which it is recognised."),
    _number("of_listen_port", 6633, 1, 65535, "The port for `of_listen_address`."),
]
_FIREWALL_OPTIONS = [
    _text(
        "firewall_driver",
        None,
        "`openvswitch` (the default), `iptables_hybrid` or `noop`, or Neutron's class path of one. "
        "The agent always filters in OpenFlow. `iptables_hybrid` also asks Nova for hybrid plugs.",
    ),
    _switch("enable_security_group", True, "With `false`, as with `noop`, no security group is enforced."),
]
_METADATA_LIMITS = [
    _switch("rate_limit_enabled", False, "Hold each port to these two limits too, besides the proxy's own."),
    cfg.ListOpt(
        "ip_versions", item_type=types.Integer(choices=[4, 6]), default=[4], help="Whose requests they count."
    ),
    *(
        option
        for name in ("base", "burst")
        for option in (
            _number(
                f"{name}_query_rate_limit",
                10,
                1,
                _LONGEST_TIME,
                f"Requests for each `{name}_window_duration`.",
            ),
            _number(f"{name}_window_duration", 10, 1, _LONGEST_TIME, "Seconds."),
        )
    ),
]
_ARP_RESPONDER = _switch(
    "arp_responder",
    True,
    "Answer ARP for other hosts' ports, on overlays where every guest has port security.",
)
_LOG_OPTIONS = [
    _text("log_file", None, "Also write the log to this file, which may be rotated at any time."),
    _text("log_dir", None, "The folder of a relative `log_file`. Alone, it means `dpagent.log` there."),
]
_METADATA_NETWORK = _switch(
    "enable_metadata_network",
    False,
    "With `enable_isolated_metadata`: the DHCP servers of a network that holds `metadata_address` "
    "serve metadata to all the networks that a router joins to it.",
)
_DROP_FLOWS = _switch(
    "drop_flows_on_start",
    False,
    "At a start, also delete the flows that others have added to the integration and tunnel bridges. "
    "The agent's own stay if they are right, so no packet is lost.",
)
_AGENT_MODE = cfg.StrOpt(
    "agent_mode",
    default="legacy",
    choices=("legacy", "dvr", "dvr_snat", "dvr_no_external"),
    ignore_case=True,
    help="Under Neutron, this host's share in [distributed routers](distributed.md): "
    "`legacy`, `dvr`, `dvr_snat` or `dvr_no_external`.",
)
_DISTRIBUTED_ROUTING = _switch(
    "enable_distributed_routing",
    False,
    "Under Neutron, exchange routed frames with hosts that run distributed routers. "
    "Any `agent_mode` but `legacy` implies it.",
)
_SNOOPING_OPTIONS = [
    _switch(
        "igmp_snooping_enable",
        False,
        "Give a [multicast stream](ports.md#multicast) only to the ports that have joined it.",
    ),
    _switch(
        "igmp_flood_reports", True, "With snooping, pass guests' reports on to the physnet or the tunnels."
    ),
    _switch(
        "igmp_flood_unregistered",
        False,
        "With snooping, flood the groups that no port of the segment here has joined.",
    ),
]
_PLACEMENT_OPTIONS = [
    _list(
        "resource_provider_bandwidths",
        "What Placement may promise on each bridge, as `bridge:egress:ingress` in kbit/s.",
    ),
    _list(
        "resource_provider_hypervisors", "Nova's name for the provider above each bridge, as `bridge:name`."
    ),
    _text(
        "resource_provider_default_hypervisor",
        None,
        "That name for the other bridges. The default is this host's name in DNS.",
    ),
    _list(
        "resource_provider_packet_processing_without_direction",
        "The packet rate that it may promise, as `hypervisor:kpps`.",
    ),
    _list(
        "resource_provider_packet_processing_with_direction", "Or that rate as `hypervisor:egress:ingress`."
    ),
    *(
        _list(
            name,
            f"For {what}: fields of Placement's inventory, such as `allocation_ratio:1.0`.",
        )
        for name, what in (
            ("resource_provider_inventory_defaults", "bandwidth"),
            ("resource_provider_packet_processing_inventory_defaults", "the packet rate"),
        )
    ),
]
_VHOST_USER_FOLDER = _text(
    "vhostuser_socket_dir", "/var/run/openvswitch", "Where Nova is to put the sockets of vhost-user ports."
)
# An empty value of any other option means its default.
MAY_BE_EMPTY = [
    _text(
        "dns_domain",
        "openstacklocal",
        "The DNS domain of networks that name none, and of all under Neutron. Empty means none.",
    )
]
# A file with one of these misspelt or misplaced has always been accepted, as Neutron accepts it.
LENIENT_OPTIONS = [
    *_DNSMASQ_OPTIONS,
    *_ROUTER_OPTIONS,
    *_RPC_OPTIONS,
    *_CONTROLLER_OPTIONS,
    *_FIREWALL_OPTIONS,
    _ARP_RESPONDER,
    *_METADATA_LIMITS,
    *_VRRP_OPTIONS,
    *_LOG_OPTIONS,
    _METADATA_NETWORK,
    _DROP_FLOWS,
    _AGENT_MODE,
    _DISTRIBUTED_ROUTING,
    *_SNOOPING_OPTIONS,
    *_PLACEMENT_OPTIONS,
    _VHOST_USER_FOLDER,
]

HELPER_OPTIONS: list[cfg.Opt] = [
    _text(
        "state_path",
        "/var/lib/dpagent",
        "The saved model, the daemons' files, the lock and the control socket.",
    ),
    _text(
        "agent_user", "dpagent", "The user that is given Open vSwitch's sockets, if the agent is not root."
    ),
    _text("daemon_user", "nobody", "The user that dnsmasq and radvd run as; never root."),
    _number(
        "dhcp_lease_duration", 86400, -1, 2**31 - 1, "Seconds, or -1 for no end. dnsmasq gives at least 120."
    ),
    _number(
        "max_neighbours_per_namespace",
        0,
        0,
        65535,
        "How many neighbours one router or DHCP server may use within 5 s. "
        "0 means a quarter of the sysctl `gc_thresh3`, and at most 2,048.",
    ),
    _switch("dhcp_broadcast_reply", False, "Broadcast replies to clients with no address."),
    _text(
        "dnsmasq_config_file",
        "",
        "More dnsmasq settings, which only root need be able to read. The system's own file is never read.",
    ),
    *_DNSMASQ_OPTIONS,
    cfg.ListOpt(
        "dnsmasq_dns_servers",
        item_type=_checked_text(_upstream),
        default=[],
        help="Upstream resolvers, as `address` or `address#port`, reached through the segment's gateway.",
    ),
    _switch("dnsmasq_local_resolv", False, "Also use the resolvers of the host's `/etc/resolv.conf`."),
    cfg.Opt(
        "metadata_address",
        type=_checked_text(IPv4Address),
        default="169.254.169.254",
        help="Where guests ask for metadata, on port 80.",
    ),
    cfg.Opt(
        "metadata_address_v6",
        type=_checked_text(IPv6Address),
        default="fe80::a9fe:a9fe",
        help="Where guests on an IPv6 subnet may also ask.",
    ),
    *_VRRP_OPTIONS,
]

_METADATA_OPTIONS: list[cfg.Opt] = [
    _switch("enable_metadata_proxy", True, "Under Neutron, serve metadata in routers."),
    _switch(
        "enable_isolated_metadata", False, "Serve metadata from DHCP namespaces to subnets with no router."
    ),
    _switch("force_metadata", False, "Serve metadata from DHCP namespaces to all subnets."),
    _METADATA_NETWORK,
    cfg.HostAddressOpt("nova_metadata_host", default="127.0.0.1", help="Nova's metadata service."),
    _number("nova_metadata_port", 8775, 1, 65535, "The port of Nova's metadata service."),
    cfg.StrOpt(
        "nova_metadata_protocol", default="http", choices=("http", "https"), help="`http` or `https`."
    ),
    _switch("nova_metadata_insecure", False, "Don't check the certificate of Nova's metadata service."),
    _text("auth_ca_cert", None, "The CA certificate with which to verify Nova's metadata service."),
    _text("nova_client_cert", None, "The agent's certificate for Nova's metadata service."),
    _text("nova_client_priv_key", None, "The key of `nova_client_cert`."),
    cfg.StrOpt(
        "metadata_proxy_shared_secret",
        default="",
        secret=True,
        help="Signs metadata requests; it must equal Nova's.",
    ),
]

OPTIONS: dict[str, list[cfg.Opt]] = {
    "DEFAULT": [
        *HELPER_OPTIONS,
        *_METADATA_OPTIONS,
        *_ROUTER_OPTIONS,
        *_RPC_OPTIONS,
        _text("host", None, "This host's id in the model. The default is the host's name."),
        _text(
            "model_file",
            None,
            "The model: a file or a folder. If `transport_url` is set, the model is optional "
            "and holds only `extensions`.",
        ),
        _list(
            "services", "`l2`, and any of `dhcp` and `l3`. The default is all three, or under Neutron `l2`."
        ),
        *MAY_BE_EMPTY,
        _AGENT_MODE,
        *_LOG_OPTIONS,
        _switch("debug", False, "Also log each commit, and the tracebacks of extensions."),
        _switch(
            "handle_internal_only_routers", True, "Whether Neutron may schedule routers with no gateway here."
        ),
    ],
    "metadata_rate_limiting": _METADATA_LIMITS,
    "ovs": [
        OVSDB_CONNECTION,
        _text("integration_bridge", "br-int", "Where guests are plugged."),
        _text("tunnel_bridge", "br-tun", "It is made only if `tunnel_types` is set."),
        _text(
            "datapath_type", "system", "`system`, `netdev` or `dummy`. Physnet bridges must have the same."
        ),
        _text("local_ip", None, "This host's tunnel address, IPv4 or IPv6."),
        _list(
            "bridge_mappings",
            "`physnet:bridge` pairs, separated by commas. Make these bridges and add their NICs yourself.",
        ),
        _text(
            "int_peer_patch_port",
            "patch-tun",
            "The patch port on the integration bridge that leads to the tunnel bridge.",
        ),
        _text(
            "tun_peer_patch_port",
            "patch-int",
            "The patch port on the tunnel bridge that leads to the integration bridge.",
        ),
        *_CONTROLLER_OPTIONS,
        *_SNOOPING_OPTIONS,
        *_PLACEMENT_OPTIONS,
        _VHOST_USER_FOLDER,
    ],
    "agent": [
        _list("tunnel_types", "Any of `vxlan`, `geneve` and `gre`."),
        _ARP_RESPONDER,
        _DROP_FLOWS,
        _DISTRIBUTED_ROUTING,
        _number("vxlan_udp_port", 4789, 1, 65535, "VXLAN's UDP port."),
        _switch("dont_fragment", True, "Set DF on tunnel packets."),
        _switch("tunnel_csum", None, "Checksum tunnel packets. The default is to do so for UDP over IPv6."),
        _number("dscp", None, 0, 63, "The tunnel packets' DSCP."),
        _switch("dscp_inherit", False, "Give tunnel packets the inner packet's DSCP."),
        _list(
            "extensions",
            "The extensions to switch on, in the order that packets meet them. Several files add up.",
        ),
        _list("firewall_bypass_extensions", "The extensions that may send a packet past a port's firewall."),
        _seconds(
            "extension_deadline",
            1,
            0.01,
            60,
            "Seconds that the core waits for extensions. "
            "An extension counts as hung when a call takes ten times as long.",
        ),
        _switch(
            "health_probes",
            True,
            "Ping the hosts that share an overlay with this one, and ask routers' gateways by ARP, "
            "with at most 20 packets a second. The other checks of health send nothing.",
        ),
        _switch("use_random_fully", True, "Whether SNAT picks source ports at random."),
        _seconds("report_interval", 30, 0.1, _LONGEST_TIME, "Seconds between heartbeats to Neutron."),
        _text("availability_zone", "nova", "The zone that Neutron is told of, for DHCP and routers."),
        _text(
            "root_helper",
            "sudo dpagent-rootwrap /etc/dpagent/rootwrap.conf",
            "Starts the privileged helper when the agent is not root. "
            "A value that names `neutron-rootwrap` is meant for Neutron's agents, and is ignored.",
        ),
    ],
    "securitygroup": [
        *_FIREWALL_OPTIONS,
        _list("permitted_ethertypes", "Other ethertypes that pass ports in a group, such as `0x8847`."),
        _number(
            "max_connections_per_port", 65536, 0, 2**31 - 1, "Each port's conntrack entries; 0 for no limit."
        ),
        _switch(
            "exact_connection_limit",
            False,
            "On the kernel's datapath, let the kernel count every port's connections, even a busy port's. "
            "No port can then pass its limit for a moment, but each connection slows the port's next.",
        ),
    ],
    "metrics": [
        _number(
            "listen_port",
            None,
            1,
            65535,
            "Serve `/metrics`, `/live` and `/ready` on this TCP port. With none, nothing listens.",
        ),
        _text("listen_address", "127.0.0.1", "The address for `listen_port`. The pages ask for no password."),
    ],
}
