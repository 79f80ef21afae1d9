import os
import signal

from dpagent.lab.waiting import wait_for
from tests.functional.base import Scenario, address
from tests.functional.client import egress, ingress
from tests.functional.frames import broadcast


class TestModelFile(Scenario):
    def build(self):
        self.host = self.create_host()
        self.create_network("n1")
        self.client.create_port("a", "n1", "h1", address(11))
        self.client.create_port("b", "n1", "h1", address(12))

    def port_ids(self):
        return [port["id"] for port in self.host.agent.converge()["ports"]]

    def test_bad_models_are_refused_with_their_line_and_traffic_goes_on(self):
        self.build()
        a, b = self.boot("a", "b")
        good = self.client.text()
        sent = self.host.agent.status()["flow_mods_sent"]
        line = good[: good.index(address(12))].count("\n") + 1
        faults = [
            ("", ":1: model: the file is empty"),
            ("version: 1\n", ":1: model: it is empty"),
            (good[: good.index("ports:") + 6], "ports has no value"),
            (good[: good.index("mac_address") + 20], "is not a MAC address"),
            (good.replace(address(12), "198.51.100.300"), f":{line}: port 'b': fixed_ips '198.51.100.300'"),
        ]
        with a.pinging(b) as stream:
            for text, complaint in faults:
                self.lab.model_file.write_text(text)
                result = self.host.agent.command("status", "--wait", 30)
                assert result.returncode == 1
                assert complaint in result.stderr
                assert self.host.agent.status()["source"]["error"].startswith(f"{self.lab.model_file}:")
            assert self.host.agent.status()["flow_mods_sent"] == sent

            self.host.agent.stop(signal.SIGKILL)
            self.host.agent.start()
            assert self.host.agent.command("status", "--wait", 30).returncode == 1
            assert [port["state"] for port in self.host.agent.status()["ports"]] == ["active", "active"]
            status = self.apply()
        assert (status["source"]["error"], status["flow_mods_sent"], stream.lost) == (None, 0, 0)

    def test_a_rule_revoked_on_a_full_disk_stays_revoked_beside_a_broken_model(self):
        self.build()
        state_path = self.host.state_path
        state_path.mkdir()
        self.host.run("mount", "-t", "tmpfs", "-o", "size=256k,mode=755", "tmpfs", state_path)
        self.client.create_security_group("g", egress(), ingress("icmp"))
        self.client.port("b")["security_groups"] = ["g"]
        a, b = self.boot("a", "b")
        assert a.reaches(b)

        self.host.attempt("dd", "if=/dev/zero", f"of={state_path}/filler", "bs=4k", "count=100")
        self.client.create_security_group("g", egress())
        self.apply()
        wait_for("the save", lambda: not self.host.agent.status()["warnings"])
        self.host.agent.stop(signal.SIGKILL)
        self.lab.model_file.write_text("{ broken")
        self.host.agent.start()
        assert self.host.agent.command("status", "--wait", 30).returncode == 1
        assert [port["state"] for port in self.host.agent.status()["ports"]] == ["active", "active"]
        assert not a.reaches(b, seconds=1)

    def test_file_is_not_read_while_it_is_being_written(self):
        self.build()
        a, _ = self.boot("a", "b")
        self.client.create_port("c", "n1", "h1", address(13))
        text = self.client.text()
        cut = text.index("  b:")
        with self.lab.model_file.open("w") as file:
            file.write(text[:cut])
            file.flush()
            assert self.host.agent.command("status", "--wait", 1).returncode == 1
            assert self.receivers(a, broadcast(a)) == ["b"]
            file.write(text[cut:])
        assert self.port_ids() == ["a", "b", "c"]

    def test_hangup_rereads_a_change_that_inotify_cannot_see(self):
        self.build()
        self.apply()
        (self.lab.folder / "elsewhere").mkdir()
        os.link(self.lab.model_file, self.lab.folder / "elsewhere/link")
        self.converge()
        self.client.delete("ports", "b")
        (self.lab.folder / "elsewhere/link").write_text(self.client.text())
        assert self.port_ids() == ["a", "b"]
        self.host.agent.send_signal(signal.SIGHUP)
        wait_for("the new model", lambda: self.port_ids() == ["a"])

    def test_folder_behind_a_link_that_is_swapped(self):
        self.build()
        port = "ports: {%s: {network: n1, host: h1, mac_address: 'fa:16:3e:ff:00:0%d'}}"
        for version in ("one", "two"):
            (self.lab.folder / version).mkdir()
            (self.lab.folder / version / "base.yaml").write_text(self.client.text())
        (self.lab.folder / "two/more.yml").write_text(port % ("c", 1))
        self.lab.model_file.symlink_to("one")
        self.host.agent.start()
        assert self.port_ids() == ["a", "b"]

        (self.lab.folder / "next").symlink_to("two")
        (self.lab.folder / "next").replace(self.lab.model_file)
        assert self.port_ids() == ["a", "b", "c"]
        (self.lab.folder / "two/even-more.yaml").write_text(port % ("d", 2))
        (self.lab.folder / "two/.base.yaml.swp").write_text("\0")
        assert self.port_ids() == ["a", "b", "c", "d"]
        (self.lab.folder / "two/more.yml").unlink()
        assert self.port_ids() == ["a", "b", "d"]


class TestLeavingNothingBehind(Scenario):
    def inventory(self):
        host = self.host
        devices = sorted(line.split(":")[1] for line in host.run("ip", "-o", "link").splitlines())
        return {
            "flows": host.switch.all_flows(),
            "learnt": [host.switch.flows(bridge, learnt=True) for bridge in host.switch.bridges()],
            "marks": sorted(
                host.switch.vsctl("--columns=name,external_ids", "list", "Interface").split("\n\n")
            ),
            "bridges": sorted(
                host.switch.vsctl("--columns=name,external_ids", "list", "Bridge").split("\n\n")
            ),
            "devices": devices,
            "namespaces": host.namespaces(),
            "servers": host.dnsmasq_pids(),
            "files": sorted(host.state_path.glob("dhcp-segments/*")),
            "zones": host.switch.appctl("dpctl/ct-get-limits") + host.switch.appctl("dpctl/dump-conntrack"),
        }

    def build(self):
        self.host = self.create_host(tunnels=True, physnets=["p1"])
        self.host.run("ip", "netns", "add", "qdhcp-someone-elses")
        self.spare = [
            self.host.add_guest(name, f"fa:16:3e:00:00:0{number}") for number, name in enumerate("ab", 1)
        ]

    def fill(self):
        self.client.create_host("h2", "192.0.2.2")
        self.client.create_security_group("g", egress(), ingress(remote_group="g"))
        for guest, segment, fields in zip(
            self.spare,
            (("vxlan", 7), ("vlan", 101, "p1")),
            ({"security_groups": ["g"]}, {"port_security_enabled": False}),
            strict=True,
        ):
            self.create_network(guest.name, *segment, dhcp_servers={"h1": address(2)})
            self.client.create_port(
                guest.name, guest.name, "h1", address(11), mac_address=guest.mac, **fields
            )
        self.client.create_port("remote", "a", "h2", address(12), mac_address="fa:16:3e:00:00:09")
        self.apply()
        for guest in self.spare:
            guest.lease()
            assert guest.reaches(address(2))

    def test_deleting_everything(self):
        self.build()
        self.apply()
        for guest in self.spare:
            self.host.plug(guest.tap, guest.name)
        self.converge()
        before = self.inventory()
        self.fill()
        assert all(self.inventory()[name] != before[name] for name in before)
        self.lab.write_model("version: 1\nnetworks: {}\n")
        self.converge()
        assert self.inventory() == before

        self.fill()
        self.host.agent.stop()
        self.lab.write_model("version: 1\nnetworks: {}\n")
        self.host.agent.start()
        self.converge()
        assert self.inventory() == before

    def test_cleanup_removes_what_the_agent_made_and_nothing_else(self):
        self.build()
        self.host.switch.add_bridge("br-int", "fail_mode=secure")
        self.host.switch.ofctl("add-flow", "br-int", "cookie=0x1,table=200,actions=drop")
        for guest in self.spare:
            self.host.plug(guest.tap, guest.name)
        before = self.inventory()
        self.fill()
        refused = self.host.agent.command("cleanup")
        assert refused.returncode == 1
        assert "already running" in refused.stderr

        self.host.agent.stop()
        assert "removed bridge br-tun" in self.host.agent.command("cleanup").stdout
        assert self.inventory() == before
        assert list(self.host.state_path.iterdir()) == []
        assert self.host.agent.command("cleanup").stdout == "nothing to remove\n"

    def test_cleanup_removes_a_bridge_that_it_made_but_keeps_the_physnets_switching(self):
        self.host = self.create_host(physnets=["p1"])
        self.host.switch.vsctl("set", "Bridge", "br-p1", "fail_mode=secure")
        self.apply()
        self.host.agent.stop()
        assert self.host.agent.command("cleanup").returncode == 0
        assert self.host.switch.bridges() == ["br-p1"]
        assert self.host.switch.flows("br-p1")[0].endswith("priority=0 actions=NORMAL")
