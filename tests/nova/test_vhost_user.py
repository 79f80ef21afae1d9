"""A guest on vhost-user, with Debian's DPDK build of Open vSwitch. Neither needs huge pages."""

from pathlib import Path
from typing import ClassVar

from tests.nova.base import SECONDS_TO_BOOT
from tests.nova.test_trunks import TrunkScenario, contents

FORWARDER = Path("/usr/lib/openvswitch-switch-dpdk/ovs-vswitchd-dpdk")
CLIENT = "dpdkvhostuserclient"
SETTINGS = {
    "dpdk-init": "true",
    "dpdk-extra": '"--no-huge --legacy-mem --no-pci -m 512"',
    "per-port-memory": "true",
    # Otherwise its polling would take a whole core.
    "pmd-maxsleep": 1000,
}


class TestVhostUser(TrunkScenario):
    # The switch must share the guest's memory.
    nova_options: ClassVar = {"DEFAULT": {"ram_allocation_ratio": 1}, "libvirt": {"file_backed_memory": 1024}}

    def add_dpdk_compute(self):
        assert FORWARDER.exists(), "run: apt-get install openvswitch-switch-dpdk librte-mempool-ring23"
        host = self.add_compute()
        (programs := host.folder / "bin").mkdir()
        (programs / "ovs-vswitchd").symlink_to(FORWARDER)
        host.environment["PATH"] = f"{programs}:{host.environment['PATH']}"
        host.run("mkdir", "-p", "/run/openvswitch")
        host.switch.vsctl("set", "Open_vSwitch", ".", *(f"other_config:{k}={v}" for k, v in SETTINGS.items()))
        self.restart_switch(host)

        def offered():
            return self.agent_of(host, "Open vSwitch agent").configuration["ovs_capabilities"]["iface_types"]

        self.eventually("Neutron to hear of vhost-user", lambda: CLIENT in offered())
        return host

    def check_it_is_on_vhost_user(self, host, name):
        port = self.neutron.get_port(self.ports[name])
        assert port.binding_vif_type == "vhostuser"
        assert host.switch.vsctl("get", "Interface", f"vhu{port.id[:11]}", "type") == CLIENT

    def test_a_plain_port_and_a_trunk_carry_packets_and_are_filtered(self):
        host = self.add_dpdk_compute()
        before = contents(host)
        server = self.boot_trunk(host)
        self.check_it_is_on_vhost_user(host, "vm")

        client, network = self.clients["vm"], self.neutron.get_network(self.ports["vm"].network_id)
        self.boot("plain", network, host)
        self.check_it_is_on_vhost_user(host, "plain")
        assert client.reaches(self.address_of("plain"), "-s", 1400, seconds=SECONDS_TO_BOOT)
        with client.pinging(self.address_of("plain")) as stream:
            assert host.agent.kill_and_restart()["flow_mods_sent"] == 0
            self.await_connection(host)
        assert stream.lost == 0
        self.neutron.update_port(self.ports["plain"], security_group_ids=[])
        self.eventually("it to be shut off", lambda: not client.reaches(self.address_of("plain"), seconds=2))
        self.servers.pop().delete()

        self.restart_switch(host)
        self.check_it_works_on(host)
        server.act("reboot", type="HARD")
        self.add_vlans()
        self.check_it_works_on(host)
        self.servers.pop().delete()
        self.eventually("nothing to be left", lambda: contents(host) == before)
