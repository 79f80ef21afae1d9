"""Run the named measurements, or all. The exit status is 1 if a bar is missed."""

import argparse
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.beside_ovn import ovn
from benchmarks.crossing import crossing
from benchmarks.dhcp import dhcp, dhcp_under_neutron
from benchmarks.distributed import distributed, distributed_under_neutron
from benchmarks.evpn import evpn
from benchmarks.failover import failover, failover_under_neutron
from benchmarks.figure import Figure
from benchmarks.health import health
from benchmarks.large_groups import large_groups
from benchmarks.large_resources import (
    large_routers,
    many_connections,
    many_dhcp_clients,
    many_floating_ips,
    many_forwardings,
    many_routes,
)
from benchmarks.packets import packets
from benchmarks.returning import outage_under_neutron
from benchmarks.routers import routers, routers_under_neutron
from benchmarks.scale import large_segment, many_peers, scale
from benchmarks.scheduling import scheduling
from benchmarks.standalone import changes, commands, extensions, large_group, recovery
from benchmarks.trunks import trunks_under_neutron
from benchmarks.under_neutron import neutron

ALL = {
    measure.__name__: measure
    for measure in (
        ovn,
        changes,
        extensions,
        evpn,
        large_group,
        recovery,
        commands,
        health,
        scale,
        large_segment,
        many_peers,
        large_groups,
        dhcp,
        many_dhcp_clients,
        routers,
        many_floating_ips,
        many_forwardings,
        many_routes,
        large_routers,
        many_connections,
        crossing,
        failover,
        distributed,
        packets,
        neutron,
        dhcp_under_neutron,
        routers_under_neutron,
        failover_under_neutron,
        distributed_under_neutron,
        trunks_under_neutron,
        outage_under_neutron,
        scheduling,
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ALL))
    parser.add_argument(
        "--output", type=Path, default=Path("build/bench"), help="the folder for table.md and chart.svg"
    )
    arguments = parser.parse_args()
    names = arguments.names or list(ALL)
    if unknown := set(names) - ALL.keys():
        parser.error(f"no such measurement: {', '.join(sorted(unknown))}; there are {', '.join(ALL)}")
    arguments.output.mkdir(parents=True, exist_ok=True)
    table, figures = [report.TABLE_HEAD], list[Figure]()
    print(report.TABLE_HEAD)
    for number, name in enumerate(names, 1):
        print(f"[{number}/{len(names)}] {name}", file=sys.stderr)
        for figure in ALL[name]():
            figures.append(figure)
            table += report.rows(figure)
            print(*report.rows(figure), sep="\n", flush=True)
            # A run that is cut short keeps what it has measured.
            (arguments.output / "table.md").write_text("\n".join(table) + "\n")
            (arguments.output / "chart.svg").write_text(report.chart(figures))
    return int(any(figure.is_missed for figure in figures))


raise SystemExit(main())
