import signal

from dpagent.lab.lab import MANAGEMENT_DEVICE
from tests.functional.frames import broadcast, udp
from tests.functional.neutron.base import CloudScenario


class TestOffline(CloudScenario):
    def build(self):
        self.host, self.other = self.add_host(tunnels=True), self.add_host(tunnels=True, dhcp=False)
        self.network = self.add_network(dhcp_on=self.host)
        self.open = self.neutron.create_security_group(name="open")
        self.rule = self.neutron.create_security_group_rule(
            security_group_id=self.open.id, direction="ingress"
        )
        self.a = self.add_server("a", self.network, self.host, lease=True)
        self.b = self.add_server("b", self.network, self.host, lease=True, security_group_ids=[self.open.id])
        self.r = self.add_server("r", self.network, self.other, lease=True)

    def assert_all_works(self):
        assert self.a.reaches(self.r, seconds=30)
        assert self.a.reaches(self.b)
        assert self.receivers(self.b, udp(self.b, self.a, sport=4999)) == []
        assert self.receivers(self.a, broadcast(self.a)) == ["b", "r"]
        assert self.a.lease()

    def test_site_survives_restarts_and_a_reboot_with_no_broker(self):
        self.build()
        host = self.host
        with self.a.pinging(self.r) as stream:
            assert host.agent.kill_and_restart()["flow_mods_sent"] == 0
            self.cloud.kill("broker")
            self.await_connection(host, False)
            assert host.agent.kill_and_restart()["flow_mods_sent"] == 0
        assert stream.lost == 0
        flows = host.switch.all_flows()

        host.switch.restart("ovs-vswitchd")
        host.add_address("br-underlay", "192.0.2.1/24")
        self.converge()
        assert host.switch.all_flows() == flows
        self.assert_all_works()

        host.agent.stop(signal.SIGKILL)
        host.run("kill", *(pid for pids in host.dnsmasq_pids().values() for pid in pids))
        host.ip(*(f"netns delete {name}" for name in host.namespaces()))
        host.switch.restart("ovs-vswitchd")
        host.add_address("br-underlay", "192.0.2.1/24")
        unknown = self.guests["unknown"] = host.add_guest("unknown", "02:00:00:00:00:01")
        host.plug(unknown.tap, "not-in-the-cloud")
        host.agent.start()
        source = self.converge()["source"]
        assert (source["connected"], source["age_seconds"] > 0) == (False, True)
        assert "Offline: the model is" in host.agent.command("status").stdout
        self.resolve_underlay()
        self.assert_all_works()

        with self.a.pinging(self.r) as stream:
            self.cloud.start_broker()
            assert self.await_connection(host)["age_seconds"] == 0
        assert stream.lost == 0
        self.neutron.delete_port(self.ports["b"])
        self.eventually("pushes to resume", lambda: self.local_state(host, "b") == "unknown")

    def test_changes_missed_while_the_server_or_the_link_was_away_are_caught_up(self):
        self.build()
        host = self.host
        self.cloud.kill("rpc")
        self.await_connection(host, False)
        assert host.agent.kill_and_restart()["flow_mods_sent"] == 0
        self.assert_all_works()

        host.agent.stop()
        host.ip(f"link set {MANAGEMENT_DEVICE} down")
        host.agent.start()
        self.cloud.start_rpc_server()
        self.neutron.delete_security_group_rule(self.rule)
        self.neutron.delete_port(self.ports["r"])
        assert self.a.reaches(self.b)
        host.ip(f"link set {MANAGEMENT_DEVICE} up")
        self.await_connection(host)
        self.converge()
        assert not self.a.reaches(self.b, seconds=1)
        assert not [flow for flow in host.switch.flows("br-tun") if self.r.mac in flow]
        assert self.a.lease()
