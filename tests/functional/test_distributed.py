"""Distributed routers from a model file."""

import pytest
from scapy.layers.inet import ICMP
from scapy.layers.inet6 import ICMPv6ND_RA
from scapy.layers.l2 import ARP

from dpagent.lab.waiting import wait_for
from dpagent.model.resources import derived_mac
from tests.functional.base import Scenario
from tests.functional.client import egress, ingress
from tests.functional.extensions.base import WithExtensions
from tests.functional.failover import Failover
from tests.functional.frames import Tap, udp
from tests.functional.routing import FLOATING_A, FLOATING_B, FLOATING_C, GATEWAY, WORLD, Session, seen_as

VIRTUAL = "198.18.2.50"
ALLOWED = [
    {"action": "allow", "protocol": "tcp", "destination_port": 22, "source_ip_address": source}
    for source in ("198.18.1.0/24", WORLD)
]
FORWARD = {
    "router": "r",
    "external_ip": GATEWAY,
    "protocol": "tcp",
    "external_port": 2222,
    "internal_port": 22,
}
FIREWALL = {
    "fwaas": {"groups": {"g": {"routers": ["r"], "rules": ALLOWED}}},
    "port_forwarding": {"rules": {"ssh": FORWARD | {"port": "b"}}},
}


class Distributed(Failover, WithExtensions, Scenario):
    """`r` joins n1 (a on h1, d on h2) and n2 (b on h2, c on h1). `snat` has no guest, h2 no outside."""

    def plan_distributed_site(self, kind="vxlan", snat_hosts=("snat",)):
        physnets = ["p2"] if kind == "vlan" else []
        self.snat, *_ = [
            self.create_host(name, tunnels=True, physnets=["p1", *physnets]) for name in snat_hosts
        ]
        self.h1 = self.host = self.create_host("h1", tunnels=True, physnets=["p1", *physnets])
        self.h2 = self.create_host("h2", tunnels=True, physnets=physnets)
        client = self.client
        client.create_network("wan", "flat", physnet="p1")
        client.create_subnet("wan", "203.0.113.0/24", gateway_ip=WORLD)
        client.create_subnet("wan", "2001:db8:ffff::/64", gateway_ip="2001:db8:ffff::1")
        for n in (1, 2):
            client.create_network(f"n{n}", kind, n, *physnets)
            client.create_subnet(f"n{n}", f"198.18.{n}.0/24", gateway_ip=f"198.18.{n}.1")
            client.create_subnet(f"n{n}", f"2001:db8:{n}::/64", gateway_ip=f"2001:db8:{n}::1")
        client.create_security_group(
            "open", egress(), ingress(), egress(ethertype="IPv6"), ingress(ethertype="IPv6")
        )
        for name, n, host, last in (
            ("a", 1, "h1", 11),
            ("b", 2, "h2", 12),
            ("c", 2, "h1", 13),
            ("d", 1, "h2", 14),
        ):
            client.create_port(
                name, f"n{n}", host, f"198.18.{n}.{last}", f"2001:db8:{n}::{last}", security_groups=["open"]
            )
        self.router = client.create_router(
            "r",
            self.snat.name,
            *("n1-0", "n1-1", "n2-0", "n2-1"),
            distributed=True,
            external_gateway={"network": "wan", "fixed_ips": [GATEWAY, "2001:db8:ffff::2"]},
            floating_ips={},
        )

    def route_through_r(self, guest):
        n = guest.address.split(".")[2]
        guest.ip(f"route replace default via 198.18.{n}.1", f"route replace ::/0 via 2001:db8:{n}::1")
        return guest

    def boot_distributed_site(self):
        guests = [self.route_through_r(each) for each in self.boot("a", "b", "c", "d")]
        world = self.create_outsider(self.h1, "br-p1", "world", WORLD)
        world.configure("2001:db8:ffff::1/64")
        world.ip("route add 2001:db8::/32 via 2001:db8:ffff::2")
        return *guests, world

    def connections(self, host, namespace="qrouter-r"):
        return host.run("ip", "netns", "exec", namespace, "conntrack", "-L", "-p", "tcp")


class TestDistributed(Distributed):
    @pytest.mark.parametrize("kind", ["vxlan", "vlan"])
    def test_east_to_west_needs_no_snat_host_and_north_to_south_takes_the_shortest_way(self, kind):
        self.plan_distributed_site(kind)
        idle = self.create_host("idle", tunnels=True)
        self.router["floating_ips"] = {FLOATING_A: "a", FLOATING_B: "b"}
        a, b, c, d, world = self.boot_distributed_site()
        assert [host.namespaces() for host in (self.snat, self.h1, self.h2, idle)] == [
            ["qrouter-r", "snat-r"],
            ["qrouter-r"],
            ["qrouter-r"],
            [],
        ]
        assert [seen_as(each, world) for each in (a, b, c, d)] == [FLOATING_A, FLOATING_B, GATEWAY, GATEWAY]
        assert [seen_as(world, a, FLOATING_A), seen_as(world, b, FLOATING_B)] == [WORLD, WORLD]
        assert seen_as(d, world, "2001:db8:ffff::1") == "2001:db8:1::14"
        assert [seen_as(each, a, FLOATING_A) for each in (a, b, c)] == [FLOATING_A, FLOATING_B, GATEWAY]
        assert seen_as(a, b, FLOATING_B) == FLOATING_A
        with Tap(world) as tap:
            world.ip("neighbour flush all")
            assert world.reaches(FLOATING_A)
            assert world.reaches(FLOATING_B)
            self.drain()
            speakers = {(each.psrc, each.hwsrc) for each in tap.frames() if ARP in each}
        assert len({mac for address, mac in speakers if address == FLOATING_A}) == 1
        assert (FLOATING_A, derived_mac("gateway:r")) not in speakers
        assert (FLOATING_B, derived_mac("gateway:r")) in speakers

        for host in (self.snat, self.h1, self.h2):
            assert host.agent.kill_and_restart()["flow_mods_sent"] == 0
            assert host.agent.command("verify").returncode == 0
        self.snat.ip(*(f"link set nic{n} down" for n in ((1, 2, 3) if kind == "vlan" else (1, 2))))
        with Tap(b) as tap:
            assert seen_as(a, b) == a.address
            assert a.reaches(b)
            [request, *_] = (each for each in tap.frames() if ICMP in each)
        assert (request.src, request.ttl) == (derived_mac("router:r:n2"), 63)
        assert seen_as(d, c, "2001:db8:2::13") == "2001:db8:1::14"
        assert seen_as(a, c) == a.address
        assert seen_as(world, a, FLOATING_A) == WORLD

    def test_a_virtual_address_an_address_used_again_and_a_route_follow_the_guests(self):
        self.plan_distributed_site()
        for name in "bc":
            self.client.port(name)["allowed_address_pairs"] = [
                {"ip_address": VIRTUAL},
                {"ip_address": "198.19.0.0/24"},
            ]
        self.client.create_port("virtual", "n2", "h1", VIRTUAL)
        self.router["floating_ips"] = {FLOATING_C: "virtual"}
        self.router["routes"] = [{"destination": "198.19.0.0/24", "nexthop": VIRTUAL}]
        a, b, c, d, world = self.boot_distributed_site()
        for holder, other in ((b, c), (c, b)):
            other.attempt("ip", "address", "del", f"{VIRTUAL}/32", "dev", "eth0")
            holder.ip(f"address add {VIRTUAL}/32 dev eth0", "address add 198.19.0.7/32 dev lo")
            holder.run("busybox", "arping", "-U", "-c", 2, "-I", "eth0", VIRTUAL)
            for asker in (a, d):
                assert seen_as(asker, holder, VIRTUAL) == asker.address
                assert seen_as(asker, holder, "198.19.0.7") == asker.address
            assert seen_as(world, holder, FLOATING_C) == WORLD

        assert c.reaches(d)
        assert c.reaches("2001:db8:1::14")
        self.client.delete("ports", "d")
        self.client.create_port("heir", "n1", "h2", d.address, "2001:db8:1::14")
        heir = self.route_through_r(*self.boot("heir"))
        assert c.connects(heir, 80, seconds=3)
        assert c.connects(heir, 80, address="2001:db8:1::14", seconds=3)

    def test_a_machine_that_the_model_does_not_know_is_routed_once_and_sees_no_shared_mac(self):
        self.plan_distributed_site("vlan")
        a, _, _, d, world = self.boot_distributed_site()
        machine = self.create_outsider(self.h2, "br-p2", "machine", "198.18.2.99", vlan=2)
        machine.configure("2001:db8:2::99/64")
        self.route_through_r(machine)
        with Tap(machine) as tap:
            for guest in (a, d):
                assert seen_as(guest, machine) == guest.address
                assert seen_as(machine, guest) == machine.address
                assert guest.reaches("2001:db8:2::99")
            assert seen_as(machine, world) == GATEWAY
            assert "DUP" not in machine.run("ping", "-c", 5, "-i", 0.05, a.address)
            frames = tap.frames()
        assert derived_mac("router:r:n2") not in {frame.src for frame in frames}
        assert not any(ICMPv6ND_RA in frame for frame in frames)

    @pytest.mark.long
    def test_scopes_a_second_external_subnet_and_a_forwarded_port_work_on_vlans_and_nothing_floods(self):
        self.plan_distributed_site("vlan")
        networks = self.client.model["networks"]
        self.client.create_subnet("wan", "198.19.0.0/24", gateway_ip="198.19.0.1")
        self.router["floating_ips"] = {"198.19.0.11": "a"}
        for host in self.lab.hosts.values():
            self.switch_on(host, "port_forwarding")
        self.client.model["extensions"] = {"port_forwarding": FIREWALL["port_forwarding"]}
        a, b, _, d, world = self.boot_distributed_site()
        world.configure("198.19.0.1/24")
        assert [seen_as(a, world), seen_as(world, a, "198.19.0.11")] == ["198.19.0.11", "198.19.0.1"]
        assert seen_as(world, b, GATEWAY, 2222, 22) == WORLD
        routed = udp(a, b, dst_mac=derived_mac("router:r:n1"))
        assert a.reaches(b)
        assert self.receivers(a, routed) == ["b"]

        networks["n1"]["subnets"]["n1-0"]["address_scope"] = "apart"
        self.apply()
        assert [seen_as(*pair, seconds=0.5) for pair in ((a, b), (b, a))] == [TimeoutError] * 2
        assert [seen_as(each, world) for each in (a, d)] == ["198.19.0.11", GATEWAY]

    @pytest.mark.long
    def test_a_guest_gets_no_gateway_from_another_host(self):
        self.plan_distributed_site()
        self.h2.agent.options["DEFAULT"]["services"] = "l2"
        a, b, *_ = self.boot_distributed_site()
        for gateway in ("198.18.2.1", "2001:db8:2::1"):
            assert a.reaches(gateway)
            assert not b.reaches(gateway, seconds=1)
        assert self.router_status(host=self.h2)["reason"] == "services lacks l3 on this host"

    @pytest.mark.long
    def test_a_stateful_firewall_applies_on_every_host(self):
        self.plan_distributed_site()
        self.router["floating_ips"] = {FLOATING_A: "a"}
        for host in self.lab.hosts.values():
            self.switch_on(host, "fwaas", "port_forwarding")
        self.client.model["extensions"] = FIREWALL
        a, b, c, d, world = self.boot_distributed_site()
        for client, server in ((a, b), (d, c), (a, c), (a, world), (d, world)):
            assert seen_as(client, server, port=22) not in (TimeoutError, OSError)
            assert seen_as(client, server, port=23, seconds=0.5) is TimeoutError
        assert seen_as(b, a, port=22, seconds=0.5) is TimeoutError
        assert seen_as(world, b, GATEWAY, 2222, 22) == WORLD
        assert seen_as(a, b, GATEWAY, 2222, 22) == FLOATING_A
        with Session(a, b, port=22) as session:
            assert self.h1.agent.kill_and_restart()["flow_mods_sent"] == 0
            assert session.carries()

    def test_a_floating_ip_follows_its_guest_and_each_change_of_kind_leaves_nothing_behind(self):
        self.plan_distributed_site(snat_hosts=("snat", "spare"))
        self.client.create_network("sync", "vxlan", 9)
        self.router["floating_ips"] = {FLOATING_A: "a"}
        self.router["distributed"] = False
        a, b, _, d, world = self.boot_distributed_site()
        hosts = self.lab.hosts.values()

        def works():
            self.apply()
            assert world.reaches(FLOATING_A, seconds=3)
            return (seen_as(self.guests["a"], world), seen_as(d, world), seen_as(d, b)) == (
                FLOATING_A,
                GATEWAY,
                d.address,
            )

        assert works()
        plain = [each.namespaces() for each in hosts]
        self.router["distributed"] = True
        assert works()
        status = self.router_status(host=self.h1)
        assert (status["parts"], status["snat_hosts"], status["floating_ips"]) == (
            ["routing"],
            ["snat"],
            [FLOATING_A],
        )
        assert "here: routing, SNAT; SNAT on snat" in self.snat.agent.command("status").stdout
        assert "snat-r" in self.snat.agent.command("topology").stdout

        for host in (self.h2, self.snat, self.h1):
            self.guests["a"].host.unplug(self.guests["a"].tap)
            self.client.port("a")["host"] = host.name
            self.apply()
            guest = self.guests["a"] = host.add_guest(f"a-{host.name}", a.mac)
            guest.configure(f"{a.address}/24")
            guest.ip("route add default via 198.18.1.1")
            host.plug(guest.tap, "a")
            assert works()

        del self.router["host"]
        self.router |= {"hosts": ["snat", "spare"], "ha_network": "sync"}
        self.apply()
        pair = [self.snat, self.lab.hosts["spare"]]
        wait_for(
            "a master and a standby",
            lambda: sorted(map(str, map(self.ha_state, pair))) == ["active", "standby"],
        )
        master, standby = sorted(pair, key=self.ha_state)
        assert works()
        with Session(d, world) as session:
            wait_for("the copy", lambda: "dport=5000" in self.connections(standby, "snat-r"))
            with self.cut(master):
                assert session.carries(20)

        for key in ("hosts", "ha_network", "distributed"):
            del self.router[key]
        self.router["host"] = "snat"
        self.apply()
        self.resolve_underlay()
        assert works()
        assert [each.namespaces() for each in hosts] == plain
        assert not any(
            f"table={table}," in str(each.switch.all_flows()) for each in hosts for table in (6, 44, 45, 51)
        )
