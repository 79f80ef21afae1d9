"""A feature that a host doesn't use costs it nothing."""

import re
import subprocess
import sys

from dpagent.lab.waiting import wait_for
from tests.functional.base import Scenario, address

UNUSED = re.compile(
    r"pyroute2|oslo_messaging|kombu|prometheus_client|eventlet|dpagent\.("
    r"l3\.(router|render|namespace|nftables|ha|leasing)|dhcp\.(server|render|namespace)|host\.metadata\b"
    r"|extensions\.(api|manager|builtin)|sources\.neutron\.source|ovs\.snooping"
    r"|agent\.(metrics|monitor|explain|support|components\.(busy_zones|snooping|extensions)))"
)


class TestPlainHost(Scenario):
    def test_it_imports_nothing_for_routers_dhcp_extensions_or_neutron(self):
        host = self.create_host()
        self.create_network("n1")
        self.client.create_port("a", "n1", "h1", address(11))
        host.environment["PYTHONVERBOSE"] = "1"
        self.boot("a")
        del host.environment["PYTHONVERBOSE"]
        wait_for("the checks of health", lambda: host.agent.status()["health"])
        imported = set(re.findall(r"^import '([\w.]+)'", host.agent.log_file.read_text(), re.MULTILINE))
        assert {"os_ken", "dpagent.agent.health.links"} <= imported
        assert sorted(filter(UNUSED.match, imported)) == []


def test_the_helper_is_forked_before_the_large_libraries_are_imported():
    listing = "import sys, dpagent.agent.daemon; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", listing], check=True, capture_output=True, text=True)
    modules = set(imported.stdout.split())
    assert "oslo_privsep" in modules
    assert not modules & {"os_ken", "ovs", "ovsdbapp", "yaml"}
