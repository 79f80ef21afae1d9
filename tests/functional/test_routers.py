"""Routers from the model file."""

import contextlib
import json
import socket

import pytest
from scapy.layers.inet6 import (
    ICMPv6ND_NA,
    ICMPv6ND_RA,
    ICMPv6ND_RS,
    ICMPv6NDOptMTU,
    ICMPv6NDOptPrefixInfo,
    IPv6,
)
from scapy.layers.l2 import ARP, Ether

from dpagent.lab.waiting import wait_for
from tests.functional.base import Scenario
from tests.functional.frames import Tap
from tests.functional.routing import (
    FLOATING_A,
    FLOATING_B,
    FLOATING_C,
    GATEWAY,
    WORLD,
    Routing,
    Session,
    seen_as,
)


class TestRouters(Routing, Scenario):
    @pytest.mark.parametrize("has_snat", [True, False])
    def test_every_path_shows_the_right_source(self, has_snat):
        self.plan_site(c_host="h2")
        self.router["external_gateway"]["enable_snat"] = has_snat
        self.router["floating_ips"] = {FLOATING_B: "b", FLOATING_C: "c"}
        a, b, c, world = self.boot_site()
        world.ip(f"route add 198.18.0.0/15 via {GATEWAY}")
        assert self.router_status() == {"id": "r", "state": "active", "reason": None}
        assert self.lab.hosts["h2"].namespaces() == []
        assert (seen_as(b, c), seen_as(c, a)) == (b.address, c.address)
        assert seen_as(a, world) == (GATEWAY if has_snat else a.address)
        assert (seen_as(b, world), seen_as(c, world)) == (FLOATING_B, FLOATING_C)
        assert seen_as(world, b, FLOATING_B) == seen_as(world, c, FLOATING_C) == WORLD
        assert seen_as(a, b, FLOATING_B) == GATEWAY
        assert seen_as(b, b, FLOATING_B) == seen_as(b, c, FLOATING_C) == FLOATING_B

    def test_removing_a_translation_ends_its_sessions_and_no_others(self):
        self.plan_site()
        self.router["floating_ips"] = {FLOATING_A: "a"}
        a, b, c, world = self.boot_site()
        with (
            Session(world, a, FLOATING_A) as inward,
            Session(a, world) as outward,
            Session(b, world) as shared,
        ):
            self.router["floating_ips"] = {FLOATING_A: "c"}
            self.apply()
            assert not inward.carries(0.5)
            assert not outward.carries(0.5)
            assert seen_as(world, c, FLOATING_A) == WORLD
            assert shared.carries()

            # This one comes while the agent is away.
            self.host.agent.stop()
            self.router["external_gateway"]["enable_snat"] = False
            self.lab.write_model(self.client.text())
            self.host.agent.start()
            self.converge()
            assert not shared.carries(0.5)
        with Session(c, world) as last, Session(a, c) as inner:
            del self.router["external_gateway"], self.router["floating_ips"]
            self.apply()
            assert not last.carries(0.5)
            assert inner.carries()

    @pytest.mark.parametrize("translation", ["floating IP", "SNAT"])
    def test_a_stream_that_never_pauses_arrives_again_when_its_translation_is_back(self, translation):
        self.plan_site()
        self.router["floating_ips"] = {FLOATING_A: "a"}
        a, b, _, world = self.boot_site()
        sender, target, receiver, source = (
            (world, FLOATING_A, a, WORLD) if translation == "floating IP" else (b, WORLD, world, GATEWAY)
        )
        with (
            sender.open_socket(socket.AF_INET, socket.SOCK_DGRAM) as out,
            receiver.open_socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as listener,
        ):
            listener.bind(("", 5000))

            def arrives():
                out.sendto(b".", (target, 5000))
                self.drain()
                sources = []
                with contextlib.suppress(BlockingIOError):
                    while True:
                        sources.append(listener.recvfrom(10)[1][0])
                return source in sources

            for is_on in (True, False, True):
                self.router["floating_ips"] = {FLOATING_A: "a"} if is_on else {}
                self.router["external_gateway"]["enable_snat"] = is_on
                self.apply()
                wait_for("the stream to follow", lambda expected=is_on: arrives() == expected, pause=0.02)

    def test_a_restart_loses_no_packet_or_session_and_writes_nothing(self):
        self.plan_site()
        self.client.create_subnet(
            "n1", "2001:db8:1::/64", gateway_ip="2001:db8:1::1", ipv6_address_mode="slaac"
        )
        self.router["interfaces"].append("n1-1")
        self.router |= {
            "floating_ips": {FLOATING_A: "a"},
            "routes": [{"destination": "192.0.2.0/25", "nexthop": "198.18.2.13"}],
        }
        a, b, _, world = self.boot_site()
        files = [self.host.switch.folder / "conf.db", *self.host.state_path.glob("routers/r/*")]

        def everything():
            return (
                self.router_state(),
                self.host.run("pgrep", "radvd"),
                [each.stat().st_mtime_ns for each in files],
            )

        with Session(world, a, FLOATING_A) as inward, Session(b, world) as shared, b.pinging(world) as stream:
            before = everything()
            assert self.host.agent.kill_and_restart()["flow_mods_sent"] == 0
            assert everything() == before
            assert inward.carries()
            assert shared.carries(back_first=True)
        assert stream.lost == 0

    def test_it_returns_from_disk_and_mends_what_was_changed(self):
        self.plan_site()
        self.client.create_subnet("n1", "2001:db8:1::/64", gateway_ip="2001:db8:1::1")
        self.router["interfaces"].append("n1-1")
        self.router["floating_ips"] = {FLOATING_A: "a"}
        a, _, _, world = self.boot_site()
        self.host.agent.stop()
        self.in_router("nft", "flush", "chain", "inet", "dpagent", "inward")
        self.host.agent.start()
        self.converge()
        assert seen_as(world, a, FLOATING_A) == WORLD

        self.lab.write_model("networks: {wan")
        # Each time, the external segment gives up its VLAN and takes it again in the same instant.
        for _ in range(3):
            self.host.agent.stop()
            self.host.run("ip", "netns", "delete", "qrouter-r")
            self.host.switch.restart("ovs-vswitchd")
            self.host.agent.start()
            assert world.reaches(FLOATING_A, seconds=60)
            assert seen_as(world, a, FLOATING_A) == WORLD

    def test_a_deleted_device_is_made_again(self):
        self.plan_site()
        self.client.model["networks"]["n1"]["subnets"]["n1-0"]["dhcp_servers"] = {"h1": "198.18.1.2"}
        a, _, c, _ = self.boot_site()
        for name in [
            name
            for name in self.host.switch.vsctl("list-ports", "br-int").split()
            if name.startswith(("rt", "dh"))
        ]:
            self.host.ip(f"link delete {name}")
        assert a.reaches(c, seconds=60)
        assert a.lease()

    def test_new_addresses_are_announced(self):
        self.plan_site()
        a, _, _, world = self.boot_site()
        self.client.create_subnet("n1", "2001:db8:1::/64", gateway_ip="2001:db8:1::1")
        self.router["interfaces"].append("n1-1")
        self.router["floating_ips"] = {FLOATING_A: "a"}
        with Tap(world) as outside, Tap(a) as inside:
            self.apply()
            wait_for(
                "the ARP", lambda: any(ARP in f and f.psrc == f.pdst == FLOATING_A for f in outside.frames())
            )
            wait_for(
                "the advert",
                lambda: any(ICMPv6ND_NA in f and f.tgt == "2001:db8:1::1" for f in inside.frames()),
            )

    def advert_to(self, guest):
        def heard():
            tap.send(
                Ether(src=guest.mac, dst="33:33:00:00:00:02") / IPv6(src="::", dst="ff02::2") / ICMPv6ND_RS()
            )
            return next((frame for frame in tap.frames() if ICMPv6ND_RA in frame), None)

        with Tap(guest) as tap:
            return wait_for("a router advertisement", heard, pause=0.2)

    def test_adverts_follow_the_mode_and_the_mtu(self):
        self.plan_site()
        subnet = self.client.create_subnet("n1", "2001:db8:1::/64", gateway_ip="fe80::1")
        self.router["interfaces"].append("n1-1")
        a, *_ = self.boot_site()
        for mode, flags, mtu in (
            ("dhcpv6-stateful", (1, 1, 0), 1500),
            ("dhcpv6-stateless", (0, 1, 1), 1450),
            ("slaac", (0, 0, 1), 1400),
        ):
            subnet["ipv6_address_mode"], self.client.model["networks"]["n1"]["mtu"] = mode, mtu
            self.apply()
            advert = wait_for(
                "the new MTU", lambda mtu=mtu: (each := self.advert_to(a))[ICMPv6NDOptMTU].mtu == mtu and each
            )
            assert flags == (advert[ICMPv6ND_RA].M, advert[ICMPv6ND_RA].O, advert[ICMPv6NDOptPrefixInfo].A)

        [radvd, *_] = self.host.run("pgrep", "radvd").split()
        status = self.host.run("cat", f"/proc/{radvd}/status")
        assert ("Uid:\t65534" in status, "CapBnd:\t0000000000003400" in status) == (True, True)
        self.host.run("kill", "-KILL", radvd)
        wait_for(
            "another radvd",
            lambda: set(self.host.attempt("pgrep", "radvd").stdout.split()) - {radvd, str(int(radvd) + 1)},
        )
        assert self.advert_to(a)

    def test_options_set_the_ipv6_next_hop_and_the_intervals_of_adverts(self):
        self.plan_site()
        options = {"ipv6_gateway": "fe80::99", "min_rtr_adv_interval": 3, "max_rtr_adv_interval": 7}
        self.host.agent.options["DEFAULT"] |= options
        self.client.create_subnet("n1", "2001:db8:1::/64", gateway_ip="2001:db8:1::1")
        self.router["interfaces"].append("n1-1")
        a, _, _, world = self.boot_site()
        # radvd gives three times the longest interval, and would not start with the default shortest one.
        assert self.advert_to(a)[ICMPv6ND_RA].routerlifetime == 21
        assert "MinRtrAdvInterval 3;" in (self.host.state_path / "routers/r/radvd.conf").read_text()
        world.ip("address add fe80::99/64 dev eth0 nodad", "address add 2001:db8:9::1/128 dev lo")
        with Tap(world) as tap:

            def arrives():
                self.host.attempt("ip", "netns", "exec", "qrouter-r", "ping", "-c1", "-W1", "2001:db8:9::1")
                return any(IPv6 in frame and frame[IPv6].dst == "2001:db8:9::1" for frame in tap.frames())

            wait_for("a packet at the next hop", arrives)

    def test_a_guest_takes_its_address_by_slaac_and_is_routed(self):
        self.plan_site()
        for number in (1, 2):
            self.client.create_subnet(
                f"n{number}",
                f"2001:db8:{number}::/64",
                gateway_ip=f"2001:db8:{number}::1",
                ipv6_address_mode="slaac",
            )
            self.router["interfaces"].append(f"n{number}-1")
        derived = {"a": "2001:db8:1:0:f816:3eff:fe00:1", "c": "2001:db8:2:0:f816:3eff:fe00:3"}
        a, _, c, _ = self.boot_site()
        for name, address in derived.items():
            self.client.port(name)["fixed_ips"].append(address)
        self.apply()
        for guest in (a, c):
            self.advert_to(guest)
        assert seen_as(a, c, derived["c"]) == derived["a"]

    def test_a_packet_that_is_too_big_gets_an_error(self):
        self.plan_site()
        a, _, c, _ = self.boot_site()
        for mtu in (1450, 1400):
            self.client.model["networks"]["n2"]["mtu"] = mtu
            self.apply()
            assert a.reaches(c, "-M", "do", "-s", mtu - 28)
            a.ip("route flush cache")
            assert (
                f"mtu = {mtu}"
                in a.attempt("ping", "-c", 1, "-W", 5, "-M", "do", "-s", mtu - 27, c.address).stdout
            )

    def test_static_routes_come_change_and_go(self):
        self.plan_site()
        a, _, c, _ = self.boot_site()
        self.client.port("c")["allowed_address_pairs"] = [{"ip_address": "192.0.2.0/25"}]
        c.configure("192.0.2.7/32")

        def routes(*nexthops):
            self.router["routes"] = [{"destination": "192.0.2.0/25", "nexthop": each} for each in nexthops]
            self.apply()
            found = json.loads(self.in_router("ip", "-json", "route", "show", "192.0.2.0/25"))
            return sorted(hop["gateway"] for route in found for hop in route.get("nexthops", [route]))

        assert routes(c.address) == [c.address]
        assert seen_as(a, c, "192.0.2.7") == a.address
        assert routes(c.address, a.address) == [a.address, c.address]
        assert routes() == []
        assert not a.reaches("192.0.2.7", seconds=0)

    def test_without_its_physnet_it_is_unserved_until_that_comes(self):
        self.plan_site()
        self.router["floating_ips"] = {FLOATING_A: "a"}
        self.host.agent.options["ovs"]["bridge_mappings"] = "p1:br-late"
        a, _, c, world = self.boot_site()
        status = self.router_status()
        assert (status["state"], "br-late, which does not exist" in status["reason"]) == ("unserved", True)
        assert a.reaches(c)
        assert FLOATING_A not in self.in_router("ip", "address")
        self.lab.connect(self.host, "br-late", "p1")
        self.await_router("active")
        assert seen_as(world, a, FLOATING_A) == WORLD

    def test_cleanup_on_shutdown_removes_it_until_the_next_start(self):
        self.plan_site()
        self.host.agent.options["DEFAULT"]["cleanup_on_shutdown"] = True
        a, b, c, _ = self.boot_site()
        assert self.host.agent.stop() == 0
        assert self.host.namespaces() == []
        assert not [
            name for name in self.host.switch.vsctl("list-ports", "br-int").split() if name[:2] == "rt"
        ]
        assert a.reaches(b)
        self.host.agent.start()
        assert a.reaches(c, seconds=30)

    def test_a_router_that_leaves_leaves_nothing_and_a_foreign_namespace_stays(self):
        self.plan_site()
        self.client.create_subnet("n1", "2001:db8:1::/64", gateway_ip="2001:db8:1::1")
        self.router["interfaces"].append("n1-1")
        self.client.create_router("taken", "h1")
        self.host.run("ip", "netns", "add", "qrouter-taken")
        self.host.ip("link add theirs type veth peer name eth0 netns qrouter-taken")
        self.boot_site()
        assert "belongs to something else" in self.router_status("taken")["reason"]
        self.host.agent.stop()
        self.client.delete("routers", "taken")
        self.router["host"] = "h2"
        self.lab.write_model(self.client.text())
        self.host.agent.start()
        assert self.converge()["routers"] == []
        assert self.host.namespaces() == ["qrouter-taken"]
        assert "rt" not in {name[:2] for name in self.host.switch.vsctl("list-ports", "br-int").split()}
        assert (self.host.attempt("pgrep", "radvd").stdout, list(self.host.state_path.glob("routers/*"))) == (
            "",
            [],
        )
