"""What becomes of each option of Neutron's four agents that is not also one of ours."""

from collections.abc import Callable
from typing import NamedTuple

# Takes the value in lower case.
Test = Callable[[str], bool]


def _on(value: str) -> bool:
    return value not in ("", "false", "no", "off", "0")


def _other_than(*endings: str) -> Test:
    return lambda value: bool(value) and not value.endswith(endings)


class NoMeaning(NamedTuple):
    reason: str
    # For a value that shows that the operator counts on it.
    warns_if: Test | None = None


class Refused(NamedTuple):
    reason: str
    applies_if: Test = _on


class Entry(NamedTuple):
    section: str
    # Separated by spaces. "*" stands for the whole section.
    names: str
    treatment: NoMeaning | Refused


_OWN_LIMITS = "the metadata proxy has its own limits and time-outs"

ENTRIES = (
    Entry("agent", "baremetal_smartnic", Refused("smart NICs are not supported; set it to false")),
    Entry(
        "DEFAULT",
        "interface_driver",
        Refused(
            "only Open vSwitch is supported; use openvswitch",
            _other_than("openvswitch", "ovsinterfacedriver"),
        ),
    ),
    Entry("DEFAULT", "dhcp_driver", Refused("only dnsmasq is supported; remove it", _other_than("dnsmasq"))),
    # The switch.
    Entry(
        "ovs",
        "of_connect_timeout of_request_timeout of_inactivity_probe",
        NoMeaning("the switch does not connect to the agent: the agent uses each bridge's socket"),
    ),
    Entry(
        "ovs",
        "ssl_key_file ssl_cert_file ssl_ca_cert_file",
        NoMeaning("it is for an ssl: ovsdb_connection, which is refused"),
    ),
    Entry("ovs", "ovsdb_timeout", NoMeaning("a write to OVSDB has 30 seconds, and is then tried again")),
    Entry(
        "ovs", "ovsdb_debug", NoMeaning("ovsdb-server's own log and 'ovsdb-tool show-log' have each write")
    ),
    Entry("ovs", "openflow_processed_per_port", NoMeaning("every change is one atomic bundle")),
    Entry("ovs", "qos_meter_bandwidth", NoMeaning("the qos extension always uses meters")),
    Entry("ovs", "trunk_enabled", NoMeaning("trunks cost a host nothing until it has one")),
    Entry(
        "ovs",
        "bridge_mac_table_size",
        NoMeaning("the agent's bridges learn by flows, and a physnet bridge keeps the size that it has"),
    ),
    Entry(
        "ovs",
        "igmp_flood",
        NoMeaning("a stream always goes to the physnet or the tunnels, and each host filters it"),
    ),
    Entry(
        "agent",
        "minimize_polling ovsdb_monitor_respawn_interval polling_interval",
        NoMeaning("nothing polls, and a lost connection to OVSDB is made again at once"),
    ),
    Entry(
        "agent",
        "l2_population",
        NoMeaning("remote MACs and flood lists always come from Neutron's ports"),
    ),
    Entry("agent", "explicitly_egress_direct", NoMeaning("known unicast is never flooded")),
    Entry("securitygroup", "enable_ipset", NoMeaning("groups are enforced by flows, not by iptables")),
    Entry(
        "agent",
        "comment_iptables_rules debug_iptables_rules",
        NoMeaning("the agent writes no iptables rules"),
    ),
    Entry(
        "fwaas",
        "firewall_l2_driver",
        NoMeaning("firewall groups apply to routers' ports only, never to guests'", _other_than("noop")),
    ),
    Entry(
        "network_log", "*", NoMeaning("it has a meaning only with the extension log, which reads all of it")
    ),
    Entry("dhcp", "*", NoMeaning("it is for the OVS agent's extension dhcp, which is refused")),
    Entry("metadata", "*", NoMeaning("it is for the OVS agent's extension metadata_path, which is refused")),
    # Privileges and daemons.
    Entry("DEFAULT", "root_helper", NoMeaning("Neutron does not read it in this section either")),
    Entry(
        "agent",
        "root_helper_daemon use_helper_for_ns_read",
        NoMeaning("one privsep helper does all that needs root"),
    ),
    Entry(
        "agent",
        "check_child_processes_action check_child_processes_interval",
        NoMeaning("a daemon that ends is noticed at once, and replaced"),
    ),
    Entry("agent", "kill_scripts_path", NoMeaning("the agent starts its daemons itself, and signals them")),
    Entry("DEFAULT", "radvd_user", NoMeaning("radvd runs as daemon_user")),
    Entry("DEFAULT", "ovs_use_veth", NoMeaning("namespaces are always plugged with veth pairs")),
    Entry(
        "DEFAULT",
        "dhcp_confs ra_confs ha_confs_path external_pids",
        NoMeaning("daemons' files are below state_path"),
    ),
    Entry(
        "DEFAULT",
        "resync_interval resync_throttle periodic_interval periodic_fuzzy_delay",
        NoMeaning("the agent resyncs after a failure, with its own back-off and jitter"),
    ),
    Entry(
        "DEFAULT",
        "num_sync_threads api_workers rpc_workers rpc_state_report_workers metadata_workers",
        NoMeaning("the agent is one process, with a fixed number of threads"),
    ),
    # DHCP and routers.
    Entry("DEFAULT", "bulk_reload_interval", NoMeaning("changes within a quarter second share one reload")),
    Entry("DEFAULT", "dnsmasq_lease_max", NoMeaning("only ports' own addresses are leased")),
    Entry(
        "DEFAULT",
        "dnsmasq_enable_addr6_list",
        NoMeaning("a port's IPv6 addresses are always given to dnsmasq as one list"),
    ),
    Entry(
        "DEFAULT",
        "metadata_access_mark external_ingress_mark",
        NoMeaning("routers' rules use no packet marks"),
    ),
    Entry(
        "DEFAULT",
        "ha_conntrackd_enabled ha_conntrackd_hashsize ha_conntrackd_hashlimit ha_conntrackd_unix_backlog "
        "ha_conntrackd_socketbuffersize ha_conntrackd_socketbuffersize_max_grown "
        "ha_conntrackd_ipv4_mcast_addr ha_conntrackd_group ha_conntrackd_sndsocketbuffer "
        "ha_conntrackd_rcvsocketbuffer",
        NoMeaning("an HA router's dpagent hosts always share its connections, and only with each other"),
    ),
    Entry(
        "DEFAULT",
        "ha_keepalived_state_change_server_threads per_router_log_files router_log_files_in_ha_confs",
        NoMeaning("the agent itself follows each HA router's state, and logs it"),
    ),
    # Metadata.
    Entry(
        "DEFAULT",
        "metadata_port metadata_proxy_socket metadata_proxy_socket_mode metadata_proxy_user "
        "metadata_proxy_group metadata_backlog",
        NoMeaning("the agent itself listens on port 80 in each namespace, with no haproxy in between"),
    ),
    Entry("metadata_haproxy", "*", NoMeaning(_OWN_LIMITS)),
    Entry("cache", "*", NoMeaning("the proxy finds a guest's port in the agent's own memory")),
    # The log.
    Entry(
        "DEFAULT",
        "log_config_append log_date_format use_syslog use_journal syslog_log_facility use_json use_stderr "
        "log_color log_rotate_interval log_rotate_interval_type max_logfile_count max_logfile_size_mb "
        "log_rotation_type logging_context_format_string logging_default_format_string "
        "logging_debug_format_suffix logging_exception_prefix logging_user_identity_format "
        "default_log_levels publish_errors instance_format instance_uuid_format rate_limit_interval "
        "rate_limit_burst rate_limit_except_level fatal_deprecations watch_log_file",
        NoMeaning("the log is one plain line for each event, on standard error and in log_file"),
    ),
    Entry("agent", "log_agent_heartbeats", NoMeaning("'dpagent status' shows whether reports get through")),
)

_TREATMENTS = {(entry.section, name): entry.treatment for entry in ENTRIES for name in entry.names.split()}


def treatment(section: str, name: str) -> NoMeaning | Refused | None:
    return _TREATMENTS.get((section, name)) or _TREATMENTS.get((section, "*"))
