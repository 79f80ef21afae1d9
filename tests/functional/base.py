"""The base of every scenario: a lab of its own, a model client, and ways to see where frames go."""

import contextlib
import itertools
import json
from ipaddress import ip_address, ip_network

import pytest
from scapy.packet import Padding

from dpagent.lab.daemon import COMMAND
from dpagent.lab.lab import Lab
from dpagent.lab.waiting import wait_for
from tests.functional.client import ModelClient
from tests.functional.frames import Tap

CIDR = "198.51.100.0/24"

_tokens = (f"<probe {number}>".encode() for number in itertools.count())


def borrowing(scenario, *names):
    """A base class with a scenario's helpers and only these of its tests, to run them in another setting."""
    assert all(hasattr(scenario, name) for name in names)
    others = (name for name in dir(scenario) if name.startswith("test_") and name not in names)
    return type(f"Borrowed{scenario.__name__}", (scenario,), dict.fromkeys(others))


def address(number):
    return f"198.51.100.{number}"


class Scenario:
    # For `dpagent run`.
    run_arguments = ()
    program = COMMAND
    lab_class = Lab

    @pytest.fixture(autouse=True)
    def _lab(self):
        with self.lab_class() as self.lab:
            self.client = ModelClient()
            self.guests = {}
            yield
            self.check_logs()

    def check_logs(self):
        logs = {name: host.agent.log() for name, host in self.lab.hosts.items()}
        for name, log in logs.items():
            print(f"--- {name}\n{log[-3000:]}")
        tracebacks = [log[log.index("Traceback") :][:3000] for log in logs.values() if "Traceback" in log]
        assert not tracebacks, "\n".join(tracebacks)

    def create_host(self, name="h1", *, tunnels=False, physnets=(), underlay="192.0.2.{}/24", **options):
        tunnel_address = underlay.format(len(self.lab.hosts) + 1) if tunnels else None
        if tunnel_address:
            self.client.create_host(name, tunnel_address.partition("/")[0])
        host = self.lab.add_host(name, tunnel_address=tunnel_address, physnets=physnets, **options)
        host.agent.program = self.program
        host.agent.arguments += self.run_arguments
        return host

    def create_network(self, name, network_type="local", segmentation_id=None, physnet=None, **subnet):
        network = self.client.create_network(name, network_type, segmentation_id, physnet)
        self.client.create_subnet(name, CIDR, **subnet)
        return network

    def apply(self):
        """Write the model, start the agents that have never run, and wait until it is applied."""
        self.lab.write_model(self.client.text())
        for host in self.lab.hosts.values():
            if host.agent.process is None:
                host.agent.start()
        return self.converge()

    def converge(self):
        hosts = [host for host in self.lab.hosts.values() if host.agent.is_running]
        statuses = [host.agent.converge() for host in hosts]
        for host in hosts:
            host.switch.drop_cached_flows()
        return statuses[0]

    def create_guest(self, name, *, configure=True, plug=True):
        """A guest for a port of the model, by default plugged and given its addresses by hand."""
        port = self.client.port(name)
        host = self.lab.hosts[port["host"]]
        guest = self.guests[name] = host.add_guest(name, port["mac_address"])
        subnets = self.client.model["networks"][port["network"]]["subnets"].values()
        cidrs = [ip_network(subnet["cidr"]) for subnet in subnets]
        if configure and port["fixed_ips"]:
            guest.configure(
                *(f"{ip}/{c.prefixlen}" for ip in port["fixed_ips"] for c in cidrs if ip_address(ip) in c)
            )
        if plug:
            host.plug(guest.tap, name)
        return guest

    def boot(self, *names, configure=True):
        self.apply()
        guests = [self.create_guest(name, configure=configure) for name in names]
        self.converge()
        self.resolve_underlay()
        return guests

    def create_outsider(self, host, bridge, name, ip=None, *, vlan=None):
        """A machine on a physnet: on a trunk, or on an access port of `vlan`."""
        guest = self.guests[name] = host.add_guest(name, f"02:00:00:00:00:{len(self.guests):02x}")
        host.switch.vsctl("add-port", bridge, guest.tap, *([f"tag={vlan}"] if vlan else []))
        if ip:
            guest.configure(f"{ip}/24")
        return guest

    def resolve_underlay(self):
        """The userspace datapath drops a tunnel's first packet while it looks for the peer's MAC."""
        hosts = [host for host in self.lab.hosts.values() if "local_ip" in host.agent.options["ovs"]]
        hosts = [host for host in hosts if host.switch.datapath_type != "system"]
        for host, peer in itertools.permutations(hosts, 2):
            mac = json.loads(peer.run("ip", "-json", "link", "show", "br-underlay"))[0]["address"]
            host.switch.appctl("tnl/neigh/set", "br-underlay", peer.agent.options["ovs"]["local_ip"], mac)

    def drain(self):
        """Return once the switches have dealt with all that was sent: each forwards between answers."""
        hosts = list(self.lab.hosts.values())
        for host in hosts * (2 if len(hosts) == 1 else 3):
            host.switch.appctl("version")

    def copies(self, sender, frame):
        """Send one frame, and return the copies that each guest got."""
        token = next(_tokens)
        marked = frame / (token if frame.haslayer("UDP") else Padding(token))

        def is_copy(data):
            # An ICMP error that quotes the frame is longer than a VLAN tag would make it.
            return token in data and len(data) <= max(len(marked), 60) + 4

        with contextlib.ExitStack() as stack:
            taps = {name: stack.enter_context(Tap(guest)) for name, guest in self.guests.items()}
            taps[sender.name].send(marked)
            self.drain()
            got = {name: list(filter(is_copy, tap.raw_frames())) for name, tap in taps.items()}
        return {name: frames for name, frames in got.items() if frames}

    def receivers(self, sender, frame):
        """The names of those who got the frame, once for each copy."""
        return sorted(name for name, frames in self.copies(sender, frame).items() for _ in frames)

    def port_status(self, host, port_id):
        return next(port for port in host.agent.status()["ports"] if port["id"] == port_id)

    def segment_status(self, host, segment_id):
        return next(segment for segment in host.agent.status()["segments"] if segment["id"] == segment_id)

    def is_installed(self, guest):
        mark = guest.host.switch.vsctl(
            "--if-exists", "get", "Interface", guest.tap, "external_ids:dpagent-installed"
        )
        return mark == '"true"'

    def wait_for_flows(self, host, flows):
        wait_for("the flows to be as before", lambda: host.switch.all_flows() == flows)
