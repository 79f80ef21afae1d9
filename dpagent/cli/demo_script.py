"""What the demo does, step by step."""

import contextlib
import sys
from collections.abc import Iterator
from importlib import resources
from typing import NamedTuple

import yaml
from rich.console import Console

from dpagent.lab.daemon import COMMAND
from dpagent.lab.guest import Guest
from dpagent.lab.lab import Lab

OPEN_PORT, _CLOSED_PORT = 80, 22
_WEB_GROUP = {
    "rules": [
        {"direction": "egress"},
        {"direction": "ingress", "protocol": "tcp", "port_range_min": OPEN_PORT, "remote_group": "web"},
    ]
}


class Check(NamedTuple):
    what: str
    outcome: str
    as_expected: bool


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
        self._start_hosts()

    def _start_hosts(self) -> None:
        for rack, (name, host) in enumerate(self._model["hosts"].items(), 1):
            address = f"{host['tunnel_ip']}/24"
            self._lab.add_host(name, tunnel_address=address, physnets=[f"rack{rack}"]).agent.start()
        self._converge()

    def _plug(self, guest: Guest) -> None:
        guest.host.plug(guest.tap, guest.name)

    def _add_group(self, members: list[str]) -> None:
        self._model["security_groups"] = {"web": _WEB_GROUP}
        for name in members:
            self._model["ports"][name]["security_groups"] = ["web"]
        self._lab.write_model(yaml.safe_dump(self._model, sort_keys=False))

    def _converge(self) -> None:
        for host in self._lab.hosts.values():
            host.agent.converge()
            host.switch.drop_cached_flows()

    def _boot_guests(self) -> Iterator[Check]:
        for name, port in self._model["ports"].items():
            host = self._lab.hosts[port["host"]]
            self._guests[name] = host.add_guest(name, port["mac_address"])
            self._plug(self._guests[name])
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
        rack_server = metal1.lease()["serverid"]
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
        self._add_group([web1.name, web2.name])
        self._converge()
        for number, remark in (
            (OPEN_PORT, "which the group allows"),
            (_CLOSED_PORT, "which no rule allows"),
        ):
            what = f"web-1 connects to TCP {number} on web-2, {remark}"
            yield _verdict(what, web1.connects(web2, number, seconds=2), number == OPEN_PORT)

    def _how_to_change(self) -> str:
        return f"sudoedit {self._lab.model_file}"

    def leave_up(self) -> None:
        folder = self._lab.folder
        for node in (*self._lab.hosts.values(), *self._guests.values()):
            node.write_entrance(folder / f"on-{node.name}")
        self._lab.write_stop_script(folder / "stop")
        agent = self._lab.hosts["compute-1"].agent
        print(
            f"The lab is still up. Try:\n"
            f"  sudo {folder}/on-{next(iter(self._guests))} ip address\n"
            f"  sudo {folder}/on-compute-1 ovs-ofctl -O OpenFlow14 dump-flows br-int\n"
            f"  sudo {' '.join(COMMAND)} status --config-file {agent.config_file}\n"
            f"  {self._how_to_change()}\n"
            f"Remove it with:\n  sudo {folder}/stop",
            file=sys.stderr,
        )


def _verdict(what: str, passed: bool, should_pass: bool) -> Check:
    return Check(what, "answered" if passed else "refused", passed == should_pass)
