import signal

import pytest

from dpagent.lab.waiting import wait_for
from dpagent.ovs.pipeline import layout
from tests.functional.base import Scenario, address
from tests.functional.client import egress, ingress
from tests.functional.frames import Tap, broadcast


class Site(Scenario):
    """Guests a and b on h1 in one security group, and a peer beyond the uplink."""

    def build(self, uplink):
        dhcp = {"dhcp_servers": {"h1": address(2)}}
        self.host = self.create_host(
            tunnels=uplink != "physnet", physnets=["p1"] if uplink != "tunnel" else []
        )
        self.client.create_security_group(
            "g", egress(), ingress(remote_group="g"), ingress("tcp", 1000, 1999)
        )
        self.client.create_port("a", "n1", "h1", address(11), security_groups=["g"])
        self.client.create_port("b", "n1", "h1", address(12), security_groups=["g"])
        if uplink == "physnet":
            self.create_network("n1", "vlan", 101, "p1", **dhcp)
            self.a, self.b = self.boot("a", "b")
            self.peer = self.create_outsider(self.host, "br-p1", "peer", address(13), vlan=101)
        else:
            self.create_host("h2", tunnels=True)
            self.create_network("n1", "vxlan", 7, **dhcp)
            self.client.create_port("peer", "n1", "h2", address(13), port_security_enabled=False)
            self.a, self.b, self.peer = self.boot("a", "b", "peer")

    def assert_all_works(self):
        assert self.a.reaches(self.b, seconds=20)
        assert self.a.reaches(self.peer, seconds=20)
        assert self.a.lease()["ip"] == address(11)
        assert not self.peer.reaches(self.a, seconds=1)


@pytest.mark.parametrize("uplink", ["physnet", "tunnel"])
class TestRestarts(Site):
    def written(self):
        """Everything that a restart must not touch. The history only notes the stop and the start."""
        paths = set(self.host.state_path.glob("**/*")) - {self.host.state_path / "history/host.jsonl"}
        files = {path: path.stat().st_mtime_ns for path in paths if path.is_file()}
        database = (self.host.switch.folder / "conf.db").read_text().count('"dpagent"')
        return self.host.switch.all_flows(), self.host.dnsmasq_pids(), files, database

    def test_agent_restart_loses_no_packet_and_writes_nothing(self, uplink):
        self.build(uplink)
        before = self.written()
        with self.a.pinging(self.b) as near, self.a.pinging(self.peer) as far:
            assert self.host.agent.stop() == 0
            self.host.agent.start()
            assert self.host.agent.converge()["flow_mods_sent"] == 0
            status = self.host.agent.kill_and_restart()
        assert (status["flow_mods_sent"], status["segments"][0]["dhcp_reloads"]) == (0, 0)
        assert (near.lost, far.lost) == (0, 0)
        assert min(near.sent, far.sent) > 20
        assert self.written() == before
        assert before[3] > 0
        assert ("br-tun" in self.host.switch.bridges()) == (uplink == "tunnel")

    def test_switch_restart_brings_everything_back_without_the_source(self, uplink):
        self.build(uplink)
        flows, servers = self.host.switch.all_flows(), self.host.dnsmasq_pids()
        self.lab.model_file.unlink()
        for daemons in (["ovs-vswitchd"], ["ovsdb-server"], ["ovsdb-server", "ovs-vswitchd"]):
            for daemon in daemons:
                self.host.switch.kill(daemon)
            wait_for("the agent to notice", lambda: not self.host.agent.status()["converged"])
            for daemon in daemons:
                self.host.switch.start(daemon)
            if uplink == "tunnel":
                self.host.add_address("br-underlay", "192.0.2.1/24")
            wait_for("convergence", lambda: self.host.agent.status()["converged"])
            assert self.host.switch.all_flows() == flows
        self.assert_all_works()
        assert self.host.dnsmasq_pids() == servers


class TestRepair(Site):
    def test_flows_that_someone_deletes_or_edits_are_put_back(self):
        self.build("both")
        switch = self.host.switch
        flows = switch.all_flows()
        edits = [
            ("del-flows", "br-int"),
            ("del-flows", "br-tun", "table=0"),
            ("mod-flows", "br-int", "table=0,actions=drop"),
            ("mod-flows", "br-tun", "table=0,actions=goto_table:9"),
            ("add-flow", "br-int", "table=0,priority=0,actions=NORMAL"),
            ("add-flow", "br-int", "cookie=0xda01000000000001,priority=999,actions=NORMAL"),
        ]
        for edit in edits:
            switch.ofctl(*edit)
            self.wait_for_flows(self.host, flows)

        self.host.agent.stop()
        switch.ofctl("--strict", "mod-flows", "br-int", "table=0,priority=0,actions=NORMAL")
        self.host.agent.start()
        assert self.converge()["flow_mods_sent"] == 1
        assert switch.all_flows() == flows
        switch.ofctl("del-flows", "br-p1")
        wait_for("plain switching", lambda: switch.flows("br-p1"))
        self.assert_all_works()

    def test_bridges_and_ports_that_someone_deletes_are_made_again(self):
        self.build("both")
        for removal in (
            ["del-br", "br-tun"],
            ["del-port", "patch-tun"],
            ["set", "Bridge", "br-int", "fail_mode=standalone"],
        ):
            self.host.switch.vsctl(*removal)
            self.converge()
            assert self.a.reaches(self.peer)
        self.assert_all_works()

    def test_changes_made_while_the_database_was_out_of_reach_are_seen(self):
        self.build("physnet")
        self.host.agent.send_signal(signal.SIGSTOP)
        self.host.switch.restart("ovsdb-server")
        self.host.unplug(self.b.tap)
        self.host.agent.send_signal(signal.SIGCONT)
        wait_for("b to be missed", lambda: self.port_status(self.host, "b")["state"] == "waiting")

    def test_frozen_agent_changes_nothing(self):
        self.build("physnet")
        flows = self.host.switch.all_flows()
        self.host.agent.send_signal(signal.SIGSTOP)
        with self.a.pinging(self.peer) as stream:
            assert self.a.run("ping", "-c", 200, "-i", 0.01, "-q", self.b.address)
        assert stream.lost == 0
        assert self.host.switch.all_flows() == flows
        assert self.host.switch.vsctl("list", "Controller") == ""
        for bridge in flows:
            with_hidden = self.host.switch.appctl("bridge/dump-flows", bridge).splitlines()
            # Table 254 is the switch's own, and symptoms come and go with the guests' frames.
            others = ("table_id=254,", f"table_id={layout.SYMPTOMS.number},")
            assert len([line for line in with_hidden if not line.startswith(others)]) == len(flows[bridge])

    def test_nothing_is_deleted_until_there_is_a_complete_model(self):
        self.build("tunnel")
        flows, servers = self.host.switch.all_flows(), self.host.dnsmasq_pids()
        self.host.agent.stop()
        self.lab.hosts["h2"].agent.stop()
        self.lab.model_file.unlink()
        (self.host.state_path / "last-good-model").write_text("{ damaged")
        self.host.agent.start()
        assert self.host.agent.command("status", "--wait", 30).returncode == 1
        assert "damaged" in self.host.agent.status()["warnings"][0]
        assert (self.host.switch.all_flows(), self.host.dnsmasq_pids()) == (flows, servers)
        assert self.receivers(self.a, broadcast(self.a)) == ["b", "peer"]
        assert self.is_installed(self.a)

        self.client.create_port("late", "n1", "h1", address(14))
        self.boot("late")
        assert self.receivers(self.a, broadcast(self.a)) == ["b", "late", "peer"]

    def test_reboot_with_a_broken_model_restores_the_last_good_one(self):
        self.build("physnet")
        host = self.host
        host.agent.stop(signal.SIGKILL)
        host.run("kill", *host.dnsmasq_pids()["n1"])
        # Unmounting leaves a dead file under the namespace's name.
        host.run("umount", "/run/netns/qdhcp-n1")
        host.switch.restart("ovs-vswitchd")
        self.lab.write_model("version: 1\nnetworks: {n1: {segm")
        with Tap(self.b) as tap:
            assert not self.a.reaches(self.b, seconds=1)
            assert tap.frames() == []
        host.agent.start()
        wait_for("the agent", lambda: host.agent.command("status").returncode == 0)
        wait_for("convergence", lambda: host.agent.status()["converged"])
        self.assert_all_works()

    def test_agent_started_before_the_switch_waits_for_it(self):
        self.build("physnet")
        self.host.agent.stop()
        for daemon in ("ovs-vswitchd", "ovsdb-server"):
            self.host.switch.kill(daemon)
        self.host.agent.start()
        wait_for("an explanation", lambda: "does not answer" in self.host.agent.command("status").stdout)
        for daemon in ("ovsdb-server", "ovs-vswitchd"):
            self.host.switch.start(daemon)
        self.converge()
        self.assert_all_works()
