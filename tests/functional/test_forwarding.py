import itertools

import pytest
from scapy.layers.l2 import ARP, Dot1AD, Dot1Q, Ether

from dpagent.lab.waiting import wait_for
from tests.functional.base import CIDR, Scenario, address
from tests.functional.frames import BROADCAST, Tap, broadcast, udp

VIRTUAL_MAC = "02:00:5e:00:01:01"


def arp_request(sender, target, source=None, mac=None):
    mac = mac or sender.mac
    return Ether(src=mac, dst=BROADCAST) / ARP(hwsrc=mac, psrc=source or sender.address, pdst=target)


class TestEverySegmentType(Scenario):
    @pytest.mark.parametrize("underlay", ["192.0.2.{}/24", "2001:db8::{}/64"])
    def test_guests_lease_and_ping_across_hosts_and_overlapping_networks_stay_apart(self, underlay):
        h1, h2 = (
            self.create_host(name, tunnels=True, physnets=["p1"], underlay=underlay) for name in ("h1", "h2")
        )
        kinds = {
            "vxlan": ("vxlan", 7, None),
            "geneve": ("geneve", 7, None),
            "gre": ("gre", 7, None),
            "vlan": ("vlan", 7, "p1"),
            "flat": ("flat", None, "p1"),
            "local": ("local", None, None),
        }
        for name, segment in kinds.items():
            self.create_network(name, *segment, dhcp_servers={"h1": address(2)})
            self.client.create_port(f"{name}-a", name, "h1", address(11), mac_address="fa:16:3e:aa:00:01")
            far = "h1" if name == "local" else "h2"
            self.client.create_port(f"{name}-b", name, far, address(12), mac_address="fa:16:3e:aa:00:02")
        self.boot(*self.client.model["ports"], configure=False)

        for name in kinds:
            a, b = self.guests[f"{name}-a"], self.guests[f"{name}-b"]
            lease = a.lease()
            assert (lease["ip"], b.lease()["ip"]) == (address(11), address(12))
            assert a.reaches(b, "-M", "do", "-s", int(lease["mtu"]) - 28), name
            assert self.receivers(a, broadcast(a)) == [b.name]
            assert self.receivers(b, udp(b, a)) == [a.name]
            assert self.is_installed(a)
        assert h1.agent.status()["warnings"] == h2.agent.status()["warnings"] == []
        assert h2.agent.kill_and_restart()["flow_mods_sent"] == 0

    def test_provider_vlans_are_tagged_on_the_wire_and_flat_frames_are_not(self):
        host = self.create_host(physnets=["p1"])
        self.create_network("vlan", "vlan", 101, "p1")
        self.create_network("flat", "flat", None, "p1")
        self.client.create_port("a", "vlan", "h1", address(11))
        self.client.create_port("b", "flat", "h1", address(12))
        a, b = self.boot("a", "b")
        trunk = self.create_outsider(host, "br-p1", "trunk", address(200))

        assert Ether(self.copies(a, broadcast(a))["trunk"][0])[Dot1Q].vlan == 101
        assert Dot1Q not in Ether(self.copies(b, broadcast(b))["trunk"][0])
        for vlan, receivers in ((101, ["a"]), (102, [])):
            tagged = Ether(src=trunk.mac, dst=BROADCAST) / Dot1Q(vlan=vlan) / broadcast(trunk).payload
            assert self.receivers(trunk, tagged) == receivers
        assert self.receivers(trunk, broadcast(trunk)) == ["b"]


class TestClosedPorts(Scenario):
    def test_unknown_down_and_foreign_ports_and_guests_own_tags_go_nowhere(self):
        host = self.create_host(physnets=["p1"])
        network = self.create_network("n1", "vlan", 101, "p1")
        self.client.create_port("a", "n1", "h1", address(11), port_security_enabled=False)
        self.client.create_port("b", "n1", "h1", address(12), port_security_enabled=False)
        late = self.client.create_port("late", "n1", "h1", address(13), port_security_enabled=False)
        a, _, x = self.boot("a", "b", "late")
        self.create_outsider(host, "br-p1", "trunk")
        local_vlan = self.segment_status(host, "n1")["local_vlan"]

        def assert_closed(state):
            self.apply()
            assert self.port_status(host, "late")["state"] == state
            assert self.receivers(x, broadcast(x)) == []
            assert self.receivers(a, broadcast(a)) == ["b", "trunk"]
            assert "late" not in self.receivers(a, udp(a, x))
            assert not self.is_installed(x)

        self.client.delete("ports", "late")
        host.switch.vsctl("set", "Port", x.tap, "tag=4095")
        assert_closed("unknown")
        for guest in (x, a):
            for tag in (*(Dot1Q(vlan=vlan) for vlan in (0, 1, 101, local_vlan, 4095)), Dot1AD(vlan=101)):
                assert (
                    self.receivers(
                        guest, Ether(src=guest.mac, dst=BROADCAST) / tag / broadcast(guest).payload
                    )
                    == []
                )

        self.client.model["ports"]["late"] = late | {"admin_state_up": False}
        assert_closed("down")
        self.client.model["ports"]["late"] = late | {"host": "h2"}
        assert_closed("elsewhere")
        self.client.model["ports"]["late"] = late
        self.apply()
        assert self.receivers(x, broadcast(x)) == ["a", "b", "trunk"]
        assert self.is_installed(x)

        network["admin_state_up"] = False
        assert {port["state"] for port in self.apply()["ports"]} == {"down"}
        assert self.receivers(a, broadcast(a)) == []


class TestPlugging(Scenario):
    def test_interface_without_a_device_waits_alone_and_comes_up_by_itself(self):
        host = self.create_host()
        self.create_network("n1")
        port = self.client.create_port("a", "n1", "h1", address(11))
        self.client.create_port("b", "n1", "h1", address(12))
        self.apply()
        host.plug("future", "a")
        [b] = self.boot("b")
        assert self.is_installed(b)
        waiting = self.port_status(host, "a")
        assert waiting["state"] == "waiting"
        assert "future" in waiting["reason"]

        a = host.add_guest("a", port["mac_address"])
        a.configure(f"{address(11)}/24")
        host.ip(f"link set {a.tap} down", f"link set {a.tap} name future up")
        assert a.reaches(b)

    def test_newer_of_two_interfaces_with_one_id_wins(self):
        host = self.create_host()
        self.create_network("n1")
        self.client.create_port("a", "n1", "h1", address(11))
        self.client.create_port("b", "n1", "h1", address(12))
        old, b = self.boot("a", "b")
        new = self.guests["new"] = host.add_guest("new", old.mac)
        host.plug(new.tap, "a")
        self.converge()
        assert self.receivers(b, udp(b, old)) == ["new"]
        assert (self.is_installed(old), self.is_installed(new)) == (False, True)

        host.unplug(new.tap)
        self.converge()
        assert self.receivers(b, udp(b, old)) == ["a"]

    def test_segments_never_share_a_local_vlan_even_if_the_stored_ones_clash(self):
        host = self.create_host()
        for name in ("n1", "n2", "n3"):
            self.create_network(name)
            self.client.create_port(f"{name}-a", name, "h1", address(11))
            self.client.create_port(f"{name}-b", name, "h1", address(12))
        self.boot("n1-a", "n1-b", "n2-a", "n2-b")
        host.agent.stop()
        marks = (f"external_ids:dpagent-vlan-{name}=1" for name in ("n1", "n2"))
        host.switch.vsctl("set", "Bridge", "br-int", *marks, "external_ids:dpagent-vlan-n3=junk")
        host.agent.start()
        self.boot("n3-a", "n3-b")

        assert len({segment["local_vlan"] for segment in host.agent.status()["segments"]}) == 3
        for name in ("n1", "n2", "n3"):
            sender = self.guests[f"{name}-a"]
            assert self.receivers(sender, broadcast(sender)) == [f"{name}-b"]

    def test_flood_reaches_every_port_of_a_very_large_segment(self):
        host = self.create_host(datapath_type="dummy")
        self.client.create_network("n1", "local")
        names = [f"p{number}" for number in range(1100)]
        for name in names:
            self.client.create_port(name, "n1", "h1")
        self.apply()
        host.plug_many(names)
        self.converge()
        mac = self.client.port("p0")["mac_address"]
        trace = host.switch.appctl(
            "ofproto/trace", "br-int", f"in_port=p0,dl_src={mac},dl_dst={BROADCAST},dl_type=0x88b5"
        )
        assert len(set(trace.rpartition("Datapath actions: ")[2].split(","))) == len(names) - 1


class TestLearning(Scenario):
    def test_unicast_follows_a_mac_that_moves_between_hosts(self):
        h1, _, _ = (self.create_host(name, tunnels=True) for name in ("h1", "h2", "h3"))
        self.create_network("v1", "vxlan", 7)
        for number, (name, host) in enumerate((("a", "h1"), ("b", "h1"), ("r2", "h2"), ("r3", "h3")), 11):
            self.client.create_port(name, "v1", host, address(number), port_security_enabled=name == "a")
        a, b, r2, r3 = self.boot("a", "b", "r2", "r3")
        to_virtual = udp(a, None, dst=address(50), dst_mac=VIRTUAL_MAC)
        assert self.receivers(a, to_virtual) == ["b", "r2", "r3"]

        for holder in (r2, r3, b, r2, b):
            self.copies(holder, arp_request(holder, address(50), address(50), VIRTUAL_MAC))
            self.converge()
            assert self.receivers(a, to_virtual) == [holder.name]

        ofport = h1.switch.vsctl("get", "Interface", b.tap, "ofport")
        h1.unplug(b.tap)
        self.converge()
        flows = h1.switch.flows("br-int") + h1.switch.flows("br-int", learnt=True)
        assert not [
            flow
            for flow in flows
            if f"output:{ofport}" in flow or f"load:{int(ofport):#x}->NXM_NX_REG1" in flow
        ]

    @pytest.mark.parametrize("secured", [True, False])
    def test_bystander_gets_no_unicast_once_both_ends_have_spoken(self, secured):
        host = self.create_host(physnets=["p1"])
        self.create_network("n1", "vlan", 101, "p1")
        self.client.create_port("a", "n1", "h1", address(11), port_security_enabled=secured)
        self.client.create_port("bystander", "n1", "h1", address(12), port_security_enabled=False)
        a, _ = self.boot("a", "bystander")
        peer = self.create_outsider(host, "br-p1", "peer", address(200), vlan=101)
        assert a.reaches(peer)
        self.converge()
        assert self.receivers(a, udp(a, peer)) == ["peer"]
        assert self.receivers(peer, udp(peer, a)) == ["a"]


class TestTunnels(Scenario):
    def two_hosts(self):
        hosts = [self.create_host(name, tunnels=True) for name in ("h1", "h2")]
        self.create_network("v1", "vxlan", 7)
        self.client.create_port("a", "v1", "h1", address(11), port_security_enabled=False)
        self.client.create_port("r", "v1", "h2", address(12))
        return hosts

    def test_arp_for_a_remote_port_is_answered_here_but_probes_and_announcements_travel(self):
        self.two_hosts()
        pairs = [{"ip_address": address(13)}]
        self.client.create_port("paired", "v1", "h2", address(13), allowed_address_pairs=pairs)
        a, r = self.boot("a", "r")
        with Tap(a) as tap:
            assert self.receivers(a, arp_request(a, r.address)) == ["a"]
            [reply] = [frame for frame in tap.frames() if ARP in frame]
        assert (reply.src, reply.dst, reply.op) == (r.mac, a.mac, 2)
        assert (reply.hwsrc, reply.psrc, reply.hwdst, reply[ARP].pdst) == (r.mac, r.address, a.mac, a.address)

        assert self.receivers(a, arp_request(a, r.address, "0.0.0.0")) == ["r"]
        assert self.receivers(a, arp_request(a, r.address, r.address)) == ["r"]
        assert self.receivers(a, arp_request(a, address(13))) == ["r"]

    @pytest.mark.parametrize("cause", ["a guest without port security", "the option"])
    def test_arp_is_left_to_the_owner_of_an_address_that_may_have_moved(self, cause):
        h1, _ = self.two_hosts()
        self.client.create_port("heir", "v1", "h2", address(14), port_security_enabled=cause == "the option")
        if cause == "the option":
            h1.agent.options["agent"]["arp_responder"] = False
        self.client.port("a")["port_security_enabled"] = True
        a, r, heir = self.boot("a", "r", "heir")
        r.ip("address flush dev eth0")
        assert self.receivers(a, arp_request(a, r.address)) == ["heir", "r"]
        if cause != "the option":
            heir.configure(f"{r.address}/24")
            assert a.reaches(r.address)
            assert heir.mac in a.run("ip", "neighbour", "show", r.address)

    def test_frames_from_a_host_that_is_not_in_the_model_are_dropped(self):
        _, h2 = self.two_hosts()
        a, r = self.boot("a", "r")
        assert self.receivers(r, udp(r, a)) == ["a"]
        h2.agent.stop()
        self.client.delete("hosts", "h2")
        self.apply()
        assert self.receivers(r, udp(r, a)) == []

    def test_many_remote_ports_come_and_go(self):
        h1, _ = self.two_hosts()
        self.client.create_subnet("v1", "198.18.0.0/16")
        a, r = self.boot("a", "r")
        flows, names = h1.switch.all_flows(), [f"far{number}" for number in range(900)]
        for number, name in enumerate(names):
            self.client.create_port(name, "v1", "h2", f"198.18.{number // 200}.{1 + number % 200}")
        self.apply()
        assert len(h1.switch.flows("br-tun")) == len(flows["br-tun"]) + 2 * len(names)
        self.client.delete("ports", *names)
        self.apply()
        assert h1.switch.all_flows() == flows
        assert a.reaches(r)

    @pytest.mark.long
    def test_a_segment_that_has_learnt_all_the_macs_that_it_may_is_named(self):
        h1, _ = self.two_hosts()
        self.client.port("r")["port_security_enabled"] = False
        a, r = self.boot("a", "r")
        macs = (f"02:00:00:00:{number >> 8:02x}:{number & 255:02x}" for number in range(20_000))
        frame = bytes(udp(r, a))
        with Tap(r) as tap:

            def is_named():
                for _ in range(20):
                    for mac in itertools.islice(macs, 30):
                        tap.send(frame[:6] + bytes.fromhex(mac.replace(":", "")) + frame[12:])
                    self.drain()
                return any(
                    "segment v1: br-tun has learnt 8,192" in each for each in h1.agent.status()["warnings"]
                )

            wait_for("the warning", is_named, 120)
        assert a.reaches(r)

    def test_multicast_is_flooded_without_snooping(self):
        self.two_hosts()
        a, _ = self.boot("a", "r")
        assert self.receivers(a, udp(a, None, dst="233.252.0.1", dst_mac="01:00:5e:7c:00:01")) == ["r"]

    @pytest.mark.parametrize(("underlay", "largest"), [("192.0.2.{}/24", 1450), ("2001:db8::{}/64", 1430)])
    def test_underlay_too_small_for_a_networks_mtu_is_reported(self, underlay, largest):
        self.create_host(tunnels=True, underlay=underlay)
        network = self.client.create_network("v1", "vxlan", 7, mtu=largest)
        self.client.create_subnet("v1", CIDR)
        assert self.apply()["warnings"] == []
        network["mtu"] += 1
        [warning] = self.apply()["warnings"]
        assert "MTU of 1501" in warning
