"""The server plugin's database statements, for 50 and then 200 segments over 50 simulated agents."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.figure import Figure
from dpagent.lab.plugin_cloud import PLUGIN, Options, PluginCloud, PluginLab
from tests.lab import simulated

_RACKS = [f"rack{number}" for number in range(10)]
_HOSTS_PER_RACK, _SEGMENTS_PER_NETWORK, _AGENTS_PER_SEGMENT = 5, 5, 2
_FEW, _MANY = 50, 200
_OPTIONS: Options = {
    "DEFAULT": {**PLUGIN["DEFAULT"], "dhcp_agents_per_network": _AGENTS_PER_SEGMENT},
    "ml2_type_vlan": {"network_vlan_ranges": ",".join(_RACKS)},
}
_COUNTERS = ", ".join(f"'COM_{verb}'" for verb in ("SELECT", "INSERT", "UPDATE", "DELETE"))


def _statements(cloud: PluginCloud, action: Callable[[], object]) -> float:
    """As the database counts them, Neutron's own included."""

    def total() -> float:
        rows = cloud.sql(f"show global status where variable_name in ({_COUNTERS})").splitlines()
        return sum(int(row.split()[1]) for row in rows)

    before = total()
    action()
    return total() - before


def _add_segments(cloud: PluginCloud, numbers: range) -> list[float]:
    """Returns the statements of each subnet's creation, which schedules its segment."""
    counts = []
    for start in numbers[::_SEGMENTS_PER_NETWORK]:
        racks = (_RACKS[(start + step) % len(_RACKS)] for step in range(_SEGMENTS_PER_NETWORK))
        wanted = [{"provider:network_type": "vlan", "provider:physical_network": rack} for rack in racks]
        network_id = cloud.create("network", segments=wanted)["id"]
        for number, segment in enumerate(cloud.api("GET", f"/segments?network_id={network_id}")["segments"]):
            # With IPv6 and no gateway, the segments plugin has no inventory or routes to write meanwhile.
            subnet = {"cidr": f"2001:db8:{number}::/64", "ip_version": 6, "gateway_ip": None}
            create = partial(
                cloud.create, "subnet", network_id=network_id, segment_id=segment["id"], **subnet
            )
            counts.append(_statements(cloud, create))
    return counts


def _measure(cloud: PluginCloud, numbers: range) -> Iterator[Figure]:
    yield Figure("statements for a new subnet and its scheduling", _add_segments(cloud, numbers), "")

    cloud.sql("delete from dpagent_segment_bindings; delete from networkdhcpagentbindings")
    # This host reaches nothing, so its resync costs only the scheduling that it sets off.
    resync = partial(simulated.resync, cloud, "idle")
    yield Figure("statements to schedule them all at once", [_statements(cloud, resync)], "")
    yield Figure("statements for a pass that changes nothing", [_statements(cloud, resync)], "")

    agent_id, segment_id = cloud.sql(
        "select agent_id, segment_id from dpagent_segment_bindings limit 1"
    ).split()
    for what, path in (
        ("an agent's segments", f"/agents/{agent_id}/dhcp-segments"),
        ("a segment's agents", f"/segments/{segment_id}/dhcp-agents"),
        ("the edge sites", "/edge-sites"),
    ):
        yield Figure(f"statements to list {what}", [_statements(cloud, partial(cloud.api, "GET", path))], "")


def _segments_in_both_zones(cloud: PluginCloud) -> int:
    zones = cloud.sql(
        "select count(distinct availability_zone) from dpagent_segment_bindings "
        "join agents on agents.id = agent_id group by segment_id"
    )
    return zones.split().count("2")


def scheduling() -> Iterator[Figure]:
    with PluginLab() as lab:
        cloud = lab.add_plugin_cloud(_OPTIONS)
        # Their statements would be counted too.
        cloud.kill("periodic")
        hosts = [(f"{rack}-{number}", rack, number) for rack in _RACKS for number in range(_HOSTS_PER_RACK)]
        simulated.report(cloud, (simulated.l2_agent(host, rack) for host, rack, _ in hosts))
        simulated.report(
            cloud, (simulated.dhcp_agent(host, f"zone{number % 2}") for host, _, number in hosts)
        )
        bars: dict[str, float] = {}
        for numbers in (range(_FEW), range(_FEW, _MANY)):
            for number in numbers[::5]:
                cloud.create("edge_site", physical_network=f"edge{number}")
            for figure in _measure(cloud, numbers):
                yield figure._replace(
                    name=f"{numbers.stop} segments: {figure.name}", at_most=bars.get(figure.name)
                )
                # The count for a subnet varies with the work of Neutron's background threads.
                bars[figure.name] = round(figure.value * (1.1 if len(figure.samples) > 1 else 1))
        lacking = _MANY - _segments_in_both_zones(cloud)
        yield Figure(f"{_MANY} segments: those without an agent in each zone", [lacking], "", 0)
