"""The rows of health, for people."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

_SHOWN_FOR_A_CHECK = 5
_STYLES = {"failed": "red", "warning": "yellow"}
REMEDIES = {
    "switch": "see the logs of ovs-vswitchd and ovsdb-server, and start or restart the one that is named",
    "underlay": "check that device, its cable and its switch port; no tunnel works without it",
    "physnet": "check the bridge's NIC, its cable and its switch port, with `ip link` and `ethtool`",
    "peer": "run `dpagent status` on that host; check its power and cable, and that ICMP may pass",
    "mtu": "raise the MTU of every NIC and switch port on the way, or lower the networks' mtu",
    "gateway": "check the upstream router, and that the segment's VLAN reaches this host",
    "dhcp": "give the subnet a server (`dhcp_servers` in a model file, `openstack network agent add network "
    "--dhcp` under Neutron), or do without DHCP",
    "dnsmasq": "the agent repairs it by itself; if this stays or comes back, see the agent's log",
    "tap": "check that the guest runs and has brought its NIC up; `ip link set DEVICE up` if it is set down",
    "mac": "give the guest its port's MAC, or add the other MAC to the port's allowed_address_pairs",
    "checks": "mend the other faults first; until then, no news of these is not good news",
}


def lines(rows: Sequence[Mapping[str, str]]) -> Iterator[tuple[str, str]]:
    """Each with its style. `rows` has the worst first."""
    if faults := [row for row in rows if row["result"] != "ok"]:
        yield from _described(faults)
    elif rows:
        yield f"Health: {len(rows):,} ok, no fault found", "green"
    else:
        yield "Health: nothing is checked yet", "dim"


def lines_of_port(rows: Sequence[Mapping[str, str]], port_id: str) -> Iterator[tuple[str, str]]:
    own = (row for row in rows if row["check"] in ("tap", "mac") and row["resource"] == port_id)
    return _described([row for row in own if row["result"] != "ok"])


def _described(faults: Sequence[Mapping[str, str]]) -> Iterator[tuple[str, str]]:
    for (result, check), group in groupby(faults, lambda row: (row["result"], row["check"])):
        reasons, style = [row["reason"] for row in group], _STYLES.get(result, "")
        for reason in reasons[:_SHOWN_FOR_A_CHECK]:
            yield f"{result.capitalize()} ({check}): {reason}", style
        if (more := len(reasons) - _SHOWN_FOR_A_CHECK) > 0:
            yield f"  and {more:,} more, which --json lists", style
        if check in REMEDIES:
            yield f"  Remedy: {REMEDIES[check]}", ""
