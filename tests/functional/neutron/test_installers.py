"""A host wired from each installer's own files, under a broker and a server set up as that installer does."""

import configparser
import shutil

import pytest

from dpagent.lab.cloud import API_PORT, METADATA_ADDRESS
from dpagent.lab.daemon import write_ini
from tests.functional.neutron.base import NetworkClient
from tests.functional.neutron.test_routers import RouterScenario
from tests.functional.routing import WORLD, seen_as
from tests.functional.test_safe_start import obstacles
from tests.installers import FILES, FOLDER, INSTALLERS

IN_CI = "kolla-ansible"


class TestInstallers(RouterScenario):
    @pytest.fixture(
        params=[name if name == IN_CI else pytest.param(name, marks=pytest.mark.long) for name in INSTALLERS]
    )
    def installer(self, request, _lab):
        folder, cloud, lab_client = FOLDER / request.param, self.cloud, self.neutron
        theirs = configparser.RawConfigParser(default_section="none")
        theirs.read(folder / "neutron.conf")
        messaging = {"DEFAULT": {"transport_url": theirs["DEFAULT"]["transport_url"]}}
        messaging |= {name: theirs[name] for name in theirs if name == "oslo_messaging_rabbit"}
        write_ini(cloud.folder / "installer.conf", messaging)
        cloud.define_in_broker(folder / "broker.json")
        cloud.start_neutron("-installer", API_PORT + 10, "installer.conf")
        self.neutron = NetworkClient(cloud)
        yield folder
        cloud.kill("api-installer")
        cloud.kill("rpc-installer")
        cloud.api_port, self.neutron = API_PORT, lab_client

    def install_on_a_host(self, folder):
        """The installer's files stand at their real paths, in the host's own view of the file system."""
        host = self.add_host(start=False, tunnels=True, physnets=["p1"])
        etc = shutil.copytree("/etc", host.folder / "etc", symlinks=True)
        for path in shutil.copytree(folder, etc / "neutron").iterdir():
            path.chmod(0o600)
        host.run("mount", "--bind", etc, "/etc")
        for path in ("/var/lib", "/var/log"):
            host.run("mount", "-t", "tmpfs", "tmpfs", path)
        host.run("mkdir", "-p", "/var/log/kolla/neutron", "/var/log/neutron", "/run/lock")
        host.agent.options = {
            "DEFAULT": {"services": "l2,dhcp,l3", "host": host.name, "metadata_address": METADATA_ADDRESS},
            "ovs": {"datapath_type": "netdev"},
        }
        host.agent.earlier_files = [f"/etc/neutron/{name}" for name in FILES]
        return host

    def test_guest_gets_a_lease_a_router_and_its_groups_and_a_restart_loses_no_news(self, installer):
        host = self.host = self.install_on_a_host(installer)
        host.agent.write_config()
        assert obstacles(host) == {}
        host.agent.start()
        self.cloud.await_agents(host.name, 3)
        self.await_connection(host)
        self.add_external_network()
        self.add_router(host, network := self.add_network(dhcp_on=host))
        group = self.neutron.create_security_group(name="web")
        a = self.add_server("a", network, host, lease=True, security_group_ids=[group.id])
        assert a.tap.startswith("qvo") == (installer.name != "install-guide")
        self.await_floating_ip(floating := self.add_floating_ip("a"), "ACTIVE")
        world = self.create_outsider(host, "br-p1", "world", WORLD)
        assert seen_as(a, world) == floating.floating_ip_address
        assert seen_as(world, a, floating.floating_ip_address, seconds=1) is TimeoutError
        if installer.name == "kolla-ansible":
            assert a.mac in host.path("/var/log/kolla/neutron/dnsmasq.log").read_text()

        assert host.agent.kill_and_restart()["flow_mods_sent"] == 0
        self.await_connection(host)
        assert obstacles(host) == {}
        self.neutron.create_security_group_rule(security_group_id=group.id, direction="ingress")
        self.eventually(
            "the rule", lambda: seen_as(world, a, floating.floating_ip_address, seconds=1) == WORLD
        )
        assert host.agent.converge()["warnings"] == []
