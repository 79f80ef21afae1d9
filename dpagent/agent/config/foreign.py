"""Settings that are not ours: Neutron's, which may matter, and typing errors."""

from collections.abc import Callable, Iterable

from oslo_config import cfg

from dpagent.agent.config.ini import Setting
from dpagent.common.options import OPTIONS
from dpagent.common.text import closest

_Test = Callable[[str], bool]


def _on(value: str) -> bool:
    return value not in ("", "false", "no", "off", "0")


def _off(value: str) -> bool:
    return bool(value) and not _on(value)


def _other_than(*endings: str) -> _Test:
    return lambda value: bool(value) and not value.endswith(endings)


_NO_BANDWIDTH = "minimum bandwidth and packet rate are not supported; remove it"
_REFUSED: dict[tuple[str, str], tuple[_Test, str]] = {
    ("DEFAULT", "agent_mode"): (
        _other_than("legacy"),
        "distributed routing (DVR) is not supported; use legacy",
    ),
    ("DEFAULT", "interface_driver"): (
        _other_than("openvswitch", "ovsinterfacedriver"),
        "only Open vSwitch is supported; use openvswitch",
    ),
    ("DEFAULT", "dhcp_driver"): (_other_than("dnsmasq"), "only dnsmasq is supported; remove it"),
    ("agent", "enable_distributed_routing"): (
        _on,
        "distributed routing (DVR) is not supported; set it to false",
    ),
    ("agent", "baremetal_smartnic"): (_on, "smart NICs are not supported; set it to false"),
    ("ovs", "resource_provider_bandwidths"): (bool, _NO_BANDWIDTH),
    ("ovs", "resource_provider_packet_processing_with_direction"): (bool, _NO_BANDWIDTH),
    ("ovs", "resource_provider_packet_processing_without_direction"): (bool, _NO_BANDWIDTH),
    ("securitygroup", "firewall_driver"): (
        _other_than("openvswitch", "ovsfirewalldriver"),
        "only the OpenFlow firewall is supported, not a hybrid iptables one or none; use openvswitch",
    ),
    ("securitygroup", "enable_security_group"): (
        _off,
        "the firewall can't be switched off for a host; set port_security_enabled to false on the ports",
    ),
}

_NOT_IN_EFFECT: dict[tuple[str, str], tuple[_Test, str]] = {
    ("DEFAULT", "enable_metadata_network"): (_on, "use force_metadata"),
    ("DEFAULT", "ipv6_gateway"): (bool, "a gateway with no IPv6 route heeds router advertisements"),
    ("DEFAULT", "cleanup_on_shutdown"): (_on, "routers outlive the agent; use 'dpagent cleanup'"),
    ("metadata_rate_limiting", "rate_limit_enabled"): (bool, "the proxy always has its own limits"),
    ("DEFAULT", "dhcp_renewal_time"): (_on, "clients renew at half of the lease"),
    ("DEFAULT", "dhcp_rebinding_time"): (_on, "clients rebind at seven eighths of the lease"),
    ("DEFAULT", "dnsmasq_base_log_dir"): (bool, "dnsmasq logs to syslog"),
    ("DEFAULT", "log_file"): (bool, "the log goes to standard error"),
    ("DEFAULT", "log_dir"): (bool, "the log goes to standard error"),
    ("agent", "drop_flows_on_start"): (_on, "a start changes only the flows that are wrong"),
    ("ovs", "igmp_snooping_enable"): (_on, "multicast is always flooded within its segment"),
}

# Neutron's own, which would pass for a typing error or a misplaced option of ours.
_LOOKALIKES = {
    "root_helper_daemon",
    "ovsdb_connection_timeout",
    "report_interval",
    "availability_zone",
    "enable_metadata_network",
    "metadata_port",
    "nova_metadata_ip",
}
_LIKENESS = 0.87
_HOME = {option.dest: section for section, options in OPTIONS.items() for option in options}


def refusal(setting: Setting) -> str | None:
    section, name = setting.section, setting.name
    if (section, name) in _REFUSED:
        matters, reason = _REFUSED[section, name]
        return reason if matters(setting.value.lower()) else None
    if name in _LOOKALIKES:
        return None
    if section not in OPTIONS:
        meant = closest(section, [known.lower() for known in OPTIONS], 0.65)
        home = _HOME.get(name)
        return f"unknown section; did you mean [{home}]?" if home and home.lower() == meant else None
    if name in _HOME:
        return f"this option belongs in [{_HOME[name]}]; move it there"
    return typing_error(setting, OPTIONS[section])


def typing_error(setting: Setting, options: Iterable[cfg.Opt]) -> str | None:
    meant = closest(setting.name, [each.dest for each in options], _LIKENESS)
    return meant and f"unknown option; did you mean {meant!r}?"


def warning(setting: Setting) -> str | None:
    matters, reason = _NOT_IN_EFFECT.get((setting.section, setting.name), (None, ""))
    return f"not in effect: {reason}" if matters and matters(setting.value.lower()) else None
