"""A guest of plain libvirt, with no Nova or Neutron, on the element that `dpagent plug --libvirt` prints."""

import pytest

from dpagent.lab.compute import Libvirt
from dpagent.lab.nova_cloud import MEMORY_MIB, nova_venv
from dpagent.lab.waiting import wait_for
from tests.functional.base import Scenario, address
from tests.functional.client import egress, ingress
from tests.nova.base import SECONDS_TO_BOOT

DOMAIN = """
<domain type="qemu">
  <name>web</name>
  <memory unit="MiB">{memory}</memory>
  <os><type arch="x86_64">hvm</type><kernel>{guest}/kernel</kernel><initrd>{guest}/initramfs</initrd></os>
  <devices>{interface}</devices>
</domain>
"""


@pytest.mark.timeout(900)
class TestLibvirt(Scenario):
    def ask_libvirt(self, host, call, feed=""):
        program = f"import libvirt, sys; libvirt.open('qemu+tcp://127.0.0.1/system').{call}"
        return host.attempt(nova_venv() / "bin/python", "-c", program, feed=feed)

    def test_a_guest_whose_port_has_no_uuid_gets_its_lease_and_serves_a_page(self):
        host = self.create_host()
        self.create_network("n", dhcp_servers={"h1": address(2)})["mtu"] = 1400
        self.client.create_security_group("web", egress(), ingress("icmp"), ingress("tcp", 80))
        del self.client.create_port("web-1", "n", "h1", address(11), security_groups=["web"])["mac_address"]
        self.client.create_port("client", "n", "h1", address(12))
        [client] = self.boot("client")
        host.management_address = "127.0.0.1"
        Libvirt(host)
        wait_for("libvirtd", lambda: not self.ask_libvirt(host, "getVersion()").returncode, 240)

        interface = host.agent.command("plug", "web-1", "--libvirt").stdout
        domain = DOMAIN.format(memory=MEMORY_MIB, guest=nova_venv() / "guest", interface=interface)
        started = self.ask_libvirt(host, "createXML(sys.stdin.read())", domain)
        assert started.returncode == 0, started.stderr
        assert client.reaches(address(11), seconds=SECONDS_TO_BOOT)
        status = self.port_status(host, "web-1")
        assert status["state"] == "active"
        assert "mtu 1400" in host.run("ip", "link", "show", status["interface"])

        (host.folder / "page").write_text("there and back")
        client.run("busybox", "httpd", "-h", host.folder)
        with client.pinging(address(11)) as stream:
            assert host.agent.kill_and_restart()["flow_mods_sent"] == 0
        assert stream.lost == 0
        assert client.fetch_through(address(11), f"http://{address(12)}/page") == "there and back"

        assert self.ask_libvirt(host, "lookupByName('web').destroy()").returncode == 0
        self.converge()
        assert self.port_status(host, "web-1")["state"] == "waiting"
