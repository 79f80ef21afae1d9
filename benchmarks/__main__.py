"""Run the named measurements, or all. The exit status is 1 if a bar is missed."""

import argparse

from benchmarks.beside_ovn import ovn
from benchmarks.evpn import evpn
from benchmarks.figure import Figure
from benchmarks.routers import routers, routers_under_neutron
from benchmarks.scheduling import scheduling
from benchmarks.standalone import commands, core, extensions, firewall, large_group, recovery, scale
from benchmarks.under_neutron import neutron

ALL = {
    measure.__name__: measure
    for measure in (
        ovn,
        core,
        firewall,
        extensions,
        evpn,
        large_group,
        recovery,
        commands,
        scale,
        routers,
        neutron,
        routers_under_neutron,
        scheduling,
    )
}


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _row(figure: Figure) -> str:
    lowest, value, highest = map(_number, (min(figure.samples), figure.value, max(figure.samples)))
    spread = f" ({lowest} to {highest})" if len(figure.samples) > 1 else ""
    bar = "" if figure.at_most is None else f"{figure.at_most:,g}" + (", MISSED" if figure.is_missed else "")
    return f"| {figure.name} | {f'{value} {figure.unit}'.strip()}{spread} | {bar} |"


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ALL))
    names = parser.parse_args().names or list(ALL)
    if unknown := set(names) - ALL.keys():
        parser.error(f"no such measurement: {', '.join(sorted(unknown))}; there are {', '.join(ALL)}")
    print("| Measurement | Median (range) | At most |\n| --- | --- | --- |")
    missed = False
    for name in names:
        for figure in ALL[name]():
            print(_row(figure), flush=True)
            missed |= figure.is_missed
    return int(missed)


raise SystemExit(main())
