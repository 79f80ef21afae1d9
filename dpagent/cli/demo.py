"""`dpagent demo`: two hosts, real agents and real guests, in a lab that goes away afterwards."""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator
from importlib import resources
from typing import Any, NamedTuple

import yaml
from rich.console import Console
from rich.text import Text

from dpagent.cli import tables
from dpagent.common.errors import Failure
from dpagent.lab.daemon import COMMAND
from dpagent.lab.guest import Guest
from dpagent.lab.lab import Lab

_OPEN_PORT, _CLOSED_PORT = 80, 22
_WEB_GROUP = {
    "rules": [
        {"direction": "egress"},
        {"direction": "ingress", "protocol": "tcp", "port_range_min": _OPEN_PORT, "remote_group": "web"},
    ]
}


class Check(NamedTuple):
    what: str
    outcome: str
    as_expected: bool


def main(arguments: argparse.Namespace) -> int:
    progress = Console(stderr=True, markup=False, highlight=False)
    with contextlib.ExitStack() as stack:
        lab = stack.enter_context(Lab(lasting=arguments.keep))
        demo = Demo(lab, progress)
        checks = list(demo.run())
        statuses = [host.agent.converge() for host in lab.hosts.values()]
        if arguments.json:
            print(json.dumps({"checks": [check._asdict() for check in checks], "hosts": statuses}, indent=2))
        else:
            _print(checks, statuses)
        if arguments.keep:
            demo.leave_up()
            stack.pop_all()
    if failed := [check.what for check in checks if not check.as_expected]:
        raise Failure(f"not as expected: {'; '.join(failed)}")
    return 0


def _print(checks: list[Check], statuses: list[dict[str, Any]]) -> None:
    for status in statuses:
        tables.print_status(status)
    verdicts = {True: Text("as expected", "green"), False: Text("WRONG", "red")}
    rows = [(check.what, check.outcome, verdicts[check.as_expected]) for check in checks]
    tables.console().print(tables.table(("What was tried", "Outcome", ""), rows))


class Demo:
    def __init__(self, lab: Lab, progress: Console) -> None:
        self._lab = lab
        self._progress = progress
        self._text = resources.files(__package__).joinpath("two-racks.yaml").read_text()
        self._model = yaml.load(self._text, yaml.BaseLoader)
        self._guests: dict[str, Guest] = {}

    @contextlib.contextmanager
    def _step(self, title: str) -> Iterator[None]:
        with self._progress.status(title):
            yield
        self._progress.print(f"done: {title}", style="dim")

    def run(self) -> Iterator[Check]:
        with self._step("build two hosts, each with its own Open vSwitch and rack"):
            self._build_hosts()
        with self._step("plug four guests and ask for leases"):
            yield from self._boot_guests()
        with self._step("send traffic"):
            yield from self._ping()
        with self._step("kill an agent under traffic and start it again"):
            yield self._restart()
        with self._step("put web-1 and web-2 into a security group"):
            yield from self._filter()

    def _build_hosts(self) -> None:
        self._lab.write_model(self._text)
        for rack, (name, host) in enumerate(self._model["hosts"].items(), 1):
            self._lab.add_host(
                name, tunnel_address=f"{host['tunnel_ip']}/24", physnets=[f"rack{rack}"]
            ).agent.start()
        self._converge()

    def _converge(self) -> None:
        for host in self._lab.hosts.values():
            host.agent.converge()
            host.switch.drop_cached_flows()

    def _boot_guests(self) -> Iterator[Check]:
        for name, port in self._model["ports"].items():
            host = self._lab.hosts[port["host"]]
            self._guests[name] = host.add_guest(name, port["mac_address"])
            host.plug(self._guests[name].tap, name)
        self._converge()
        for name, guest in self._guests.items():
            lease = guest.lease()
            outcome = f"lease {lease['ip']}/{lease['mask']} from {lease['serverid']}, MTU {lease['mtu']}"
            yield Check(
                f"{name} on {guest.host.name} asks DHCP",
                outcome,
                lease["ip"] in self._model["ports"][name]["fixed_ips"],
            )

    def _ping(self) -> Iterator[Check]:
        web1, web2, metal1 = (self._guests[name] for name in ("web-1", "web-2", "metal-1"))
        yield _verdict("web-1 pings web-2 on the other host, over VXLAN", web1.reaches(web2), True)
        rack_server = self._model["networks"]["provider"]["subnets"]["rack1-v4"]["dhcp_servers"]["compute-1"]
        yield _verdict("metal-1 pings its own rack's DHCP server", metal1.reaches(rack_server), True)
        metal1.ip(f"route add {web1.address} dev eth0")
        yield _verdict("metal-1 pings web-1, on another network", metal1.reaches(web1, seconds=1), False)
        forged = "198.51.100.99"
        web1.configure(f"{forged}/24")
        yield _verdict(
            "web-1 pings web-2 from a forged address", web1.reaches(web2, "-I", forged, seconds=1), False
        )

    def _restart(self) -> Check:
        web1, web2 = self._guests["web-1"], self._guests["web-2"]
        with web1.pinging(web2) as stream:
            sent = web1.host.agent.kill_and_restart()["flow_mods_sent"]
        outcome = f"{stream.lost} of {stream.sent} pings lost, {sent} flows written"
        return Check("kill -9 and restart of compute-1's agent", outcome, stream.lost == sent == 0)

    def _filter(self) -> Iterator[Check]:
        web1, web2 = self._guests["web-1"], self._guests["web-2"]
        self._model["security_groups"] = {"web": _WEB_GROUP}
        for guest in (web1, web2):
            self._model["ports"][guest.name]["security_groups"] = ["web"]
        self._lab.write_model(yaml.safe_dump(self._model, sort_keys=False))
        self._converge()
        for number, remark in (
            (_OPEN_PORT, "which the group allows"),
            (_CLOSED_PORT, "which no rule allows"),
        ):
            what = f"web-1 connects to TCP {number} on web-2, {remark}"
            yield _verdict(what, web1.connects(web2, number, seconds=2), number == _OPEN_PORT)

    def leave_up(self) -> None:
        folder = self._lab.folder
        for node in (*self._lab.hosts.values(), *self._guests.values()):
            node.write_entrance(folder / f"on-{node.name}")
        self._lab.write_stop_script(folder / "stop")
        agent = self._lab.hosts["compute-1"].agent
        print(
            f"The lab is still up. Edit {self._lab.model_file}, and try:\n"
            f"  sudo {folder}/on-web-1 ping -c 3 198.51.100.2\n"
            f"  sudo {folder}/on-compute-1 ovs-ofctl -O OpenFlow14 dump-flows br-int\n"
            f"  sudo {' '.join(COMMAND)} status --config-file {agent.config_file}\n"
            f"Remove it with:\n  sudo {folder}/stop",
            file=sys.stderr,
        )


def _verdict(what: str, passed: bool, should_pass: bool) -> Check:
    return Check(what, "answered" if passed else "refused", passed == should_pass)
