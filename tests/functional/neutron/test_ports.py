import json

from scapy.layers.l2 import Dot1Q, Ether

from tests.functional.frames import BROADCAST, udp
from tests.functional.neutron.base import CloudScenario
from tests.functional.test_on_call import told, unpacked


class TestPorts(CloudScenario):
    def passes(self, sender, receiver, port=9, **fields):
        return self.receivers(sender, udp(sender, receiver, port, **fields)) == [receiver.name]

    def test_port_is_active_only_once_it_has_traffic_and_a_lease_and_deletions_leave_nothing(self):
        host = self.add_host(tunnels=True)
        baseline = host.switch.all_flows()
        network = self.add_network(dhcp_on=host)
        port = self.add_port("a", network, host, device_id="instance-1")
        self.neutron.update_port(port, name="[red]web")
        self.eventually("the port to be known", lambda: self.local_state(host, "a") == "waiting")
        self.eventually("DHCP", lambda: host.agent.status()["segments"][0]["dhcp"])
        assert self.neutron.get_port(port).status == "DOWN"

        a = self.plug("a", host)
        self.await_status("a", "ACTIVE")
        lease = a.try_lease(tries=1)
        assert (lease["ip"], lease["mtu"]) == (port.fixed_ips[0]["ip_address"], "1450")
        assert self.agent_of(host, "Open vSwitch agent").configuration["implementation"] == "dpagent"

        self.neutron.update_port(port, is_admin_state_up=False)
        self.await_status("a", "DOWN")
        assert not a.reaches(lease["serverid"], seconds=1)
        self.neutron.update_port(port, is_admin_state_up=True, fixed_ips=[{"ip_address": "198.51.100.77"}])
        self.await_status("a", "ACTIVE")
        self.eventually("the new address", lambda: (a.try_lease(tries=1) or {}).get("ip") == "198.51.100.77")
        assert a.reaches(lease["serverid"])
        for known_as in ("[red]web", "instance-1", port.id[:8]):
            assert host.agent.status(known_as)["ports"][0]["id"] == port.id
        assert f"{port.id}   [red]web" in host.agent.command("status").stdout

        dhcp_agent = self.agent_of(host, "DHCP agent")
        for is_up in (False, True):
            self.neutron.update_agent(dhcp_agent, is_admin_state_up=is_up)
            self.eventually("DHCP to follow", lambda is_up=is_up: bool(host.dnsmasq_pids()) == is_up)
        host.unplug(a.tap)
        self.await_status("a", "DOWN")
        self.neutron.delete_port(port)
        self.neutron.delete_network(network)
        self.eventually("nothing to be left", lambda: not host.agent.converge()["segments"])
        assert (host.switch.all_flows(), host.namespaces(), host.dnsmasq_pids()) == (baseline, [], {})
        past = told(host, "[red]web")
        assert f"{port.id} state: down: its admin_state_up is false" in past
        assert past[-1] == f"{port.id} removed: it is no longer on this host"
        assert [name for name, text in unpacked(host).items() if "guest:guest" in text] == []

    def test_rules_members_and_address_groups_arrive_and_strangers_are_not_kept(self):
        h1, h2 = (self.add_host(tunnels=True, physnets=["p1"], dhcp=False) for _ in range(2))
        guarded, friends = (self.neutron.create_security_group(name=name) for name in ("guarded", "friends"))
        network = self.add_network()
        a = self.add_server("a", network, h1, security_group_ids=[guarded.id])
        r = self.add_server("r", network, h2)
        stranger = self.add_port("stranger", self.add_network("p1", 101), h2)

        def allow(port, **remote):
            fields = {
                "direction": "ingress",
                "protocol": "udp",
                "port_range_min": port,
                "port_range_max": port,
            }
            return self.neutron.create_security_group_rule(security_group_id=guarded.id, **fields, **remote)

        rule = allow(7)
        self.eventually("the rule", lambda: self.passes(r, a, 7))
        allow(9, remote_group_id=friends.id)
        self.neutron.delete_security_group_rule(rule)
        self.eventually("the revocation", lambda: not self.passes(r, a, 7))
        assert not self.passes(r, a)
        for groups in ([friends.id], self.ports["r"].security_group_ids):
            self.neutron.update_port(self.ports["r"].id, security_group_ids=groups)
            self.eventually(
                "the membership", lambda groups=groups: self.passes(r, a) == (friends.id in groups)
            )

        listed = self.neutron.create_address_group(name="listed", addresses=["203.0.113.0/24"])
        allow(11, remote_address_group_id=listed.id)
        self.neutron.add_addresses_to_address_group(listed, [f"{r.address}/32"])
        self.eventually("the address group", lambda: self.passes(r, a, 11))
        held = json.loads((h1.state_path / "last-good-cloud").read_text())["model"]
        assert self.ports["r"].id in held["ports"]
        assert stranger.id not in held["ports"]
        assert list(held["networks"]) == [network.id]

    def test_only_physnets_that_exist_are_reported_and_routed_segments_get_their_own_dhcp(self):
        host = self.add_host(physnets=["rack1"], start=False)
        host.agent.options["ovs"]["bridge_mappings"] += ",rack2:br-rack2"
        host.agent.start()
        self.await_connection(host)
        assert self.agent_of(host, "Open vSwitch agent").configuration["bridge_mappings"] == {
            "rack1": "br-rack1"
        }

        network = self.neutron.create_network(
            provider_network_type="vlan", provider_physical_network="rack1", provider_segmentation_id=101
        )
        [first] = self.neutron.segments(network_id=network.id)
        second = self.neutron.create_segment(
            network_id=network.id, network_type="vlan", physical_network="rack2", segmentation_id=102
        )
        subnets = [
            self.neutron.create_subnet(network_id=network.id, segment_id=segment.id, cidr=cidr, ip_version=4)
            for segment, cidr in ((first, "198.51.100.0/24"), (second, "203.0.113.0/24"))
        ]
        one = self.add_server("one", network, host, fixed_ips=[{"subnet_id": subnets[0].id}])
        assert "203.0.113.0/24 198.51.100.1" in one.lease()["staticroutes"]
        assert host.namespaces() == [f"qdhcp-{first.id}"]

        host.switch.add_bridge("br-rack2")
        self.eventually("a second server", lambda: len(host.dnsmasq_pids()) == 2)
        two = self.add_server("two", network, host, lease=True, fixed_ips=[{"subnet_id": subnets[1].id}])
        assert two.address.startswith("203.0.113.")
        assert one.lease()["serverid"].startswith("198.51.100.")

    def test_migration_target_is_wired_before_activation_and_an_abort_leaves_nothing(self):
        source, target = (self.add_host(physnets=["p1"], dhcp=False) for _ in range(2))
        network, baseline = self.add_network("p1", 101), target.switch.all_flows()
        a, b = (self.add_server(name, network, source) for name in "ab")
        self.create_outsider(target, "br-p1", "wire")
        bindings = f"/ports/{self.ports['a'].id}/bindings"

        def arrive(name):
            self.cloud.api("POST", bindings, {"binding": {"host": target.name}})
            guest = self.plug("a", target, name)
            self.eventually("the target's flows", lambda: self.is_installed(guest))
            return guest

        aborted = arrive("aborted")
        assert b.reaches(a)
        self.cloud.api("DELETE", f"{bindings}/{target.name}")
        target.unplug(aborted.tap)
        self.eventually("nothing to be left", lambda: not target.agent.converge()["ports"])
        assert target.switch.all_flows() == baseline

        moved = arrive("moved")
        moved.configure(f"{a.address}/24")
        self.guests.pop("a").ip("link set eth0 down")
        announcement = Ether(src=moved.mac, dst=BROADCAST, type=0x8035) / bytes(28)
        assert Ether(self.copies(moved, announcement)["wire"][0])[Dot1Q].vlan == 101
        self.cloud.api("PUT", f"{bindings}/{target.name}/activate")
        assert b.reaches(moved, seconds=60)
        source.unplug(a.tap)
        self.cloud.api("DELETE", f"{bindings}/{source.name}")
        self.await_status("a", "ACTIVE")
        self.eventually("the source to let go", lambda: self.local_state(source, "a") is None)
        assert b.reaches(moved)

    def test_a_representor_is_wired_like_any_interface(self):
        host = self.add_host(physnets=["p1"], dhcp=False)
        network, switchdev = self.add_network("p1", 101), {"capabilities": ["switchdev"]}
        offloaded = self.add_server("a", network, host, binding_vnic_type="direct", binding_profile=switchdev)
        assert self.add_server("b", network, host).reaches(offloaded)
