"""Scenarios whose hosts run extensions that the test writes."""

import json
import re
import textwrap

from dpagent.lab.waiting import wait_for
from tests.functional.base import Scenario, address
from tests.functional.client import egress, ingress

PREAMBLE = """\
import time
from pathlib import Path
from oslo_config import cfg
from dpagent.extensions.api import *

HERE = Path(__file__).parent
UDP = {"eth_type": 0x0800, "ip_proto": 17}

def pause_while(name):
    while (HERE / name).exists():
        time.sleep(0.01)

"""


class WithExtensions:
    """A mix-in, for standalone and cloud scenarios."""

    @property
    def site(self):
        (folder := self.lab.folder / "site").mkdir(exist_ok=True)
        return folder

    def install(self, name, source, layer="l2"):
        """Install a package whose class `It` is the extension."""
        (self.site / f"ext_{name}.py").write_text(PREAMBLE + textwrap.dedent(source))
        (info := self.site / f"ext_{name}-1.dist-info").mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: ext-{name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[dpagent.{layer}_extensions]\n{name} = ext_{name}:It\n")

    def switch_on(self, host, *names, **options):
        """Restarts the agent, if it runs."""
        host.environment |= {"PYTHONPATH": str(self.site), "PYTHONDONTWRITEBYTECODE": "1"}
        host.agent.options["agent"] |= {"extensions": ",".join(names), **options}
        return host.agent.kill_and_restart() if host.agent.is_running else None

    def extension_status(self, host, name):
        return next(each for each in host.agent.status()["extensions"] if each["name"] == name)

    def await_extension(self, host, name, state):
        def status():
            answers = host.agent.command("status").returncode == 0
            return answers and (found := self.extension_status(host, name))["state"] == state and found

        return wait_for(f"{name} to be {state}", status, 60)

    def switch_state(self, host):
        """All that an extension can leave in the switch."""
        switch = host.switch
        return {
            bridge: {
                "flows": switch.flows(bridge),
                "groups": sorted(
                    re.findall(r"group_id=.*", switch.ofctl("--no-names", "dump-groups", bridge))
                ),
                "meters": sorted(re.findall(r"meter=.*\n.*", switch.ofctl("dump-meters", bridge))),
                "ports": switch.vsctl("list-ports", bridge).split(),
            }
            for bridge in switch.bridges()
        }

    def check_restarts(self, host):
        """An agent's restart sends nothing, and a switch's restart brings all back."""
        before, log = self.switch_state(host), host.switch.folder / "conf.db"
        written = log.stat().st_size
        assert host.agent.kill_and_restart()["flow_mods_sent"] == 0
        assert (self.switch_state(host), log.stat().st_size) == (before, written)
        host.switch.restart("ovs-vswitchd")
        wait_for("the switch to be as before", lambda: self.switch_state(host) == before)
        host.agent.converge()

    def throughput(self, client, server, *options, target=None):
        """In kbit/s, as the receiver saw it."""
        listener = server.spawn("iperf3", "--server", "--one-off", "--forceflush")
        next(line for line in listener.stdout if "listening" in line)
        report = client.run("iperf3", "--client", target or server.address, "--time", 3, "--json", *options)
        listener.wait()
        return json.loads(report)["end"]["sum_received"]["bits_per_second"] / 1000


class ExtensionScenario(WithExtensions, Scenario):
    def three_guests(self, *extensions, network=("local",), host=None, **options):
        """a and b take UDP port 9 only, and may send to any but port 7. c has no port security."""
        host = self.host = host or self.create_host()
        self.switch_on(host, *extensions, **options)
        self.create_network("n", *network)
        self.client.create_security_group(
            "g", egress("udp", 8, 65535), egress("icmp"), ingress("udp", 9), ingress("icmp")
        )
        self.client.create_port("a", "n", "h1", address(11), security_groups=["g"])
        self.client.create_port("b", "n", "h1", address(12), security_groups=["g"])
        self.client.create_port("c", "n", "h1", address(13), port_security_enabled=False)
        return self.boot("a", "b", "c")

    def set_section(self, name, section):
        self.client.model.setdefault("extensions", {})[name] = section
