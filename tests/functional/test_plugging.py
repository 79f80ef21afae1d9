"""`dpagent plug` and `unplug`, and what else a newcomer's site rests on."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pytest

from dpagent import __version__
from dpagent.lab.daemon import COMMAND
from dpagent.lab.waiting import wait_for
from tests.functional.base import Scenario, address
from tests.functional.client import egress, ingress


class Plugging(Scenario):
    def build(self, *ports):
        self.host = self.create_host()
        self.network = self.create_network("n", gateway_ip=address(1))
        for number, name in enumerate(ports, 11):
            del self.client.create_port(name, "n", "h1", address(number))["mac_address"]

    def do(self, *arguments):
        result = self.host.agent.command(*arguments)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def refusal(self, *arguments):
        before = self.everything()
        result = self.host.agent.command(*arguments)
        assert (result.returncode, result.stdout, self.everything()) == (1, "", before), result.stderr
        assert "Traceback" not in result.stderr
        return result.stderr

    def everything(self):
        links = json.loads(self.host.run("ip", "-json", "link"))
        devices = {(link["ifindex"], link["ifname"], "UP" in link["flags"]) for link in links}
        return devices, self.host.switch.vsctl("list-ports", "br-int")

    def inside(self, namespace, *command):
        return self.host.run("ip", "netns", "exec", namespace, *command)

    def routes(self, namespace, family="-4"):
        listed = json.loads(self.inside(namespace, "ip", "-json", family, "route"))
        return [(each["dst"], each["gateway"], each["dev"]) for each in listed if "gateway" in each]

    def addresses(self, namespace, device="eth0"):
        [link] = json.loads(self.inside(namespace, "ip", "-json", "address", "show", device))
        return {
            f"{each['local']}/{each['prefixlen']}" for each in link["addr_info"] if each["scope"] == "global"
        }


class TestNamespaces(Plugging):
    def test_guests_talk_at_once_and_plugging_again_changes_only_what_differs(self):
        self.build("web-1", "web-10")
        host = self.host
        self.network["mtu"] = 1400
        self.client.create_subnet("n", "2001:db8::/64", gateway_ip="fe80::1")
        self.network["subnets"]["n-0"]["host_routes"] = [
            {"destination": "198.18.0.0/15", "nexthop": address(3)}
        ]
        self.client.port("web-1")["fixed_ips"].append("2001:db8::11")
        self.client.port("web-10")["fixed_ips"].append("2001:db8::12")
        self.apply()
        untouched = self.everything()
        host.ip("netns add a")
        container = host.spawn(
            "unshare", "--net", "sh", "-c", "echo $$; exec busybox httpd -f -h $0", host.folder
        )
        (host.folder / "page").write_text("by TCP")
        pid = container.stdout.readline().strip()

        assert self.do("plug", "web-1", "--netns", "a") == (
            "port web-1 is active as eth0 in a, with 198.51.100.11/24, 2001:db8::11/64\n"
        )
        report = json.loads(self.do("plug", address(12), "--netns", pid, "--json"))
        assert (report["id"], report["guest_interface"]) == ("web-10", "eth0")
        self.inside("a", "ping", "-c", 1, "-W", 10, address(12))
        assert self.inside("a", "busybox", "wget", "-qO-", "http://[2001:db8::12]/page") == "by TCP"
        [link] = json.loads(self.inside("a", "ip", "-json", "link", "show", "eth0"))
        assert (link["address"], link["mtu"]) == ("0a:c4:71:9a:fa:76", 1400)
        assert self.routes("a") == [("default", address(1), "eth0"), ("198.18.0.0/15", address(3), "eth0")]
        assert self.routes("a", "-6") == [("default", "fe80::1", "eth0")]

        # Again, beside things of the guest's own.
        self.inside("a", "ip", "address", "add", "203.0.113.5/32", "dev", "eth0")
        self.inside("a", "ip", "route", "add", "192.0.2.0/24", "via", address(4))
        plugged, routes, sent = self.everything(), self.routes("a"), host.agent.converge()["flow_mods_sent"]
        self.do("plug", "web-1", "--netns", "a")
        assert (self.everything(), self.routes("a")) == (plugged, routes)
        assert host.agent.converge()["flow_mods_sent"] == sent

        # It waits for a model that was written a moment ago.
        self.client.port("web-1")["fixed_ips"] = [address(21)]
        self.network["subnets"]["n-0"] |= {"gateway_ip": address(254), "host_routes": []}
        self.lab.write_model(self.client.text())
        self.do("plug", "web-1", "--netns", "a")
        assert self.addresses("a") == {f"{address(21)}/24", "203.0.113.5/32"}
        assert self.routes("a") == [("default", address(254), "eth0"), ("192.0.2.0/24", address(4), "eth0")]
        assert self.routes("a", "-6") == []
        self.inside("a", "ping", "-c", 1, "-w", 10, address(12))
        assert "first run: dpagent unplug web-10" in self.refusal("plug", "web-10", "--netns", "a")

        # A container that has ended leaves its row in the switch. A second port leaves the first its routes.
        host.run("kill", pid)
        wait_for("its device to go", lambda: report["interface"] not in host.run("ip", "link"))
        assert "as eth1 in a" in self.do("plug", "web-10", "--netns", "a")
        assert report["interface"] not in self.everything()[1]
        assert [device for to, _, device in self.routes("a") if to == "default"] == ["eth0", "eth1"]

        self.client.delete("ports", "web-1")
        self.apply()
        assert self.do("unplug", "web-1") == "port web-1 is unplugged\n"
        assert "give its whole id" in self.refusal("unplug", "web-1")
        host.agent.stop()
        assert self.do("unplug", "web-10") == "port web-10 is unplugged\n"
        assert self.do("unplug", "web-10").startswith("nothing to unplug")
        assert (self.everything(), host.namespaces()) == (untouched, ["a"])
        assert "eth" not in self.inside("a", "ip", "-brief", "link")

    @pytest.mark.long
    def test_each_refusal_names_its_cause_and_leaves_nothing_behind(self):
        self.build("a", "down", "far", "parent", "child", "theirs")
        host, port = self.host, self.client.port
        port("down")["admin_state_up"] = False
        port("far")["host"] = "h2"
        port("parent")["sub_ports"] = [{"port": "child", "segmentation_id": 7}]
        self.client.create_network("cut-off", "flat", physnet="absent")
        self.client.create_port("unserved", "cut-off", "h1")
        self.network["subnets"]["n-0"]["dhcp_servers"] = {"h1": address(2)}
        self.apply()
        host.switch.add_bridge("br-other")
        host.ip("netns add guest", "link add own type veth peer one", "address add 192.0.2.9/24 dev own")
        host.ip("link add br0 type bridge", "link set one master br0", "link add two type veth peer three")
        host.switch.vsctl("add-port", "br-other", "two")
        host.plug("three", "theirs")
        for arguments, cause in {
            "down --netns guest": "(down): its admin_state_up is false",
            "far --netns guest": "(elsewhere): it is bound to host h2",
            "unserved --netns guest": "physnet absent is not mapped on this host",
            "child --netns guest": "plug its parent parent, and use VLAN 7",
            "parnet --libvirt": "did you mean 'parent'?",
            "dhcp:n:h1 --netns guest": "the agent plugs those itself",
            "theirs --netns guest": "already plugged as three, and not by 'dpagent plug'",
            "a --netns gust": "did you mean 'guest'?",
            "a --netns ../netns/guest": "there is no network namespace",
            "a --netns 99999999": "no network namespace or process '99999999'",
            f"a --netns {host.run('pgrep', '-o', 'ovs-vswitchd').strip()}": "the host's own network",
            "a --netns qdhcp-n": "the agent's own",
            "a --interface absent": "there is no device 'absent'",
            "a --interface lo": "loopback",
            "a --interface own": "has the host's address 192.0.2.9",
            "a --interface one": "is part of br0",
            "a --interface two": "is part of bridge br-other",
            "a --interface three": "already belongs to port 'theirs'",
            "a --interface br-int": "already belongs to br-int",
        }.items():
            assert cause in self.refusal("plug", *arguments.split()), arguments
        self.lab.write_model("networks: {")
        assert "the newest model is refused" in self.refusal("plug", "new", "--netns", "guest")
        host.agent.stop()
        assert "no agent is running" in self.refusal("plug", "a", "--netns", "guest")

    @pytest.mark.long
    def test_a_port_that_fails_only_once_it_is_plugged_is_taken_back(self):
        self.build("a")
        self.client.create_security_group("huge", *(ingress("tcp", number) for number in range(1, 30_000, 2)))
        self.client.port("a")["security_groups"] = ["huge"]
        assert self.apply()["ports"][0]["state"] == "waiting"
        self.host.ip("netns add guest", "tuntap add tap9 mode tap")
        for way in (["--netns", "guest"], ["--interface", "tap9"]):
            assert "(error): its security groups have too many rules" in self.refusal("plug", "a", *way)

    @pytest.mark.long
    def test_commands_that_run_at_once_take_turns_and_cleanup_leaves_them_their_marks(self):
        self.build("a", "b")
        self.apply()
        self.host.ip("netns add guest")
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda name: self.do("plug", name, "--netns", "guest"), "abab"))
        assert self.addresses("guest") | self.addresses("guest", "eth1") == {
            f"{address(number)}/24" for number in (11, 12)
        }
        assert len(self.everything()[1].split()) == 2
        self.host.agent.stop()
        self.do("cleanup")
        assert [self.do("unplug", name) for name in "ab"] == [f"port {name} is unplugged\n" for name in "ab"]
        assert self.everything()[1] == ""


class TestDevices(Plugging):
    def test_a_device_and_libvirts_uuid_pass_traffic_and_survive_a_restart(self):
        self.build("nic", "vm")
        host = self.host
        self.client.create_security_group("all", ingress(), egress())
        self.client.port("vm")["security_groups"] = ["all"]
        host.agent.options["metrics"] = {"listen_port": 9100}
        self.apply()
        element = ElementTree.fromstring(self.do("plug", "vm", "--libvirt"))
        interface_id = element.find("virtualport/parameters").get("interfaceid")
        assert (element.find("source").get("bridge"), element.find("mtu").get("size")) == ("br-int", "1500")
        vm = host.add_guest("vm", element.find("mac").get("address"))
        vm.configure(f"{address(12)}/24")
        host.plug(vm.tap, interface_id)

        nic = host.add_guest("nic", "0a:0e:17:33:ef:b6")
        nic.configure(f"{address(11)}/24")
        host.ip(f"link set {nic.tap} down")
        before = self.everything()
        for _ in range(2):
            assert f"active on {nic.tap}" in self.do("plug", "nic", "--interface", nic.tap)
        assert nic.reaches(vm)

        # From the saved model, which arrives after the switch's rows.
        digest = re.search(r"^digest: ([0-9a-f]{32})$", self.do("check", self.lab.model_file), re.M)[1]
        assert host.agent.status()["source"]["digest"] == digest
        self.lab.write_model("networks: {")
        with nic.pinging(vm) as stream:
            host.agent.stop(signal.SIGKILL)
            host.agent.start()
            status = json.loads(host.agent.command("status", "--json", "--wait", 60).stdout)
        assert (stream.lost, status["flow_mods_sent"], status["source"]["digest"]) == (0, 0, digest)
        assert [(each["id"], each["state"]) for each in status["ports"]] == [
            ("nic", "active"),
            ("vm", "active"),
        ]
        metrics = host.run("busybox", "wget", "-qO-", "http://127.0.0.1:9100/metrics")
        assert f'dpagent_source_info{{digest="{digest}"}} 1.0' in metrics
        assert host.switch.vsctl("get", "Interface", vm.tap, "external_ids:iface-id") == f'"{interface_id}"'

        assert f"did not plug {vm.tap}" in self.do("unplug", "vm")
        assert self.do("unplug", nic.tap) == "port nic is unplugged\n"
        assert self.everything() == before
        assert host.run(*COMMAND, "--version") == f"dpagent {__version__}\n"

    @pytest.mark.long
    def test_a_device_that_was_made_anew_is_plugged_anew(self):
        self.build("a", "b")
        self.apply()
        self.host.ip("netns add b")
        self.do("plug", "b", "--netns", "b")
        for _ in range(2):
            self.host.ip("netns add a", "link add wire type veth peer eth0 netns a")
            mac = json.loads(self.do("plug", "a", "--interface", "wire", "--json"))["mac_address"]
            self.inside("a", "ip", "link", "set", "eth0", "address", mac, "up")
            self.inside("a", "ip", "address", "add", f"{address(11)}/24", "dev", "eth0")
            self.inside("a", "ping", "-c", 1, "-w", 10, address(12))
            self.host.ip("link delete wire", "netns delete a")
