"""L3 extensions on a real router."""

import select
import socket

import pytest

from dpagent.lab.waiting import wait_for
from tests.functional.extensions.base import ExtensionScenario
from tests.functional.routing import FLOATING_A, FLOATING_B, GATEWAY, WORLD, Routing, Session, seen_as

BLOCKER = """
class It(L3Extension):
    fail_closed = %r

    def consume_api(self, api):
        self.api = api

    def add_router(self, router):
        pause_while("slow")
        if (HERE / "broken").exists():
            raise RuntimeError("it is broken")
        chains = [Chain("forward", [Rule(Verdict.REJECT, protocol="tcp", destination_ports=666)], Stage.FORWARD)]
        if (HERE / "looping").exists():
            chains = [Chain("forward", [Rule(Jump("loop"))], Stage.FORWARD), Chain("loop", [Rule(Jump("loop"))])]
        self.api.set_chains(router.id, chains)
        self.api.set_addresses(router.id, [(router.gateway.id, "203.0.113.66")])
        self.api.set_routes(router.id, [("192.0.2.64/26", "198.18.1.11"), ("0.0.0.0/0", "198.18.1.11")])

    update_router = add_router
"""

INVENTORY = """
class It(L3Extension):
    def consume_api(self, api):
        self.api = api
        for event in RouterEvent:
            api.subscribe(event, lambda router, item, event=event: print("event:", event.name))

    def add_router(self, router):
        api = self.api
        print(router.id, api.get_router_info(router.id).ns_name, Path("/run/netns", router.ns_name).exists())
        assert api.is_router_in_namespace(router.id) and not api.is_router_in_namespace("other")
        assert api.get_router_hosting_port(router.gateway.id) == router and not api.get_router_hosting_port("a")
        assert api.get_routers_in_project("shop") == [router] and api.get_routers_in_project("other") == []

    def update_router(self, router):
        self.api.delete_connections(router.id, Connections(protocol="tcp", destination_ports=5001))

    def delete_router(self, router):
        print("deleted", router.id)
"""

REFUSED = ConnectionRefusedError


class TestL3Extensions(Routing, ExtensionScenario):
    def firewall(self, *rules):
        self.set_section("fwaas", {"groups": {"perimeter": {"routers": ["r"], "rules": list(rules)}}})

    def forward(self, **rules):
        usual = {"router": "r", "external_ip": GATEWAY, "protocol": "tcp", "port": "a"}
        self.set_section("port_forwarding", {"rules": {name: usual | rule for name, rule in rules.items()}})

    def three_at_once(self, fail_closed=False):
        self.plan_site()
        self.install("blocker", BLOCKER % fail_closed, "l3")
        self.switch_on(self.host, "fwaas_v2", "port_forwarding", "blocker", extension_deadline=0.3)
        self.firewall({"action": "reject", "protocol": "tcp", "destination_port": 25}, {"action": "allow"})
        self.forward(ssh={"external_port": 2222, "internal_port": 22})
        return self.boot_site()

    def all_act(self, a, world):
        return [seen_as(a, world, port=port) for port in (25, 666, 80)] + [
            seen_as(world, a, GATEWAY, 2222, 22)
        ] == [REFUSED, REFUSED, GATEWAY, WORLD]

    def test_an_extension_finds_routers_and_hears_of_their_parts(self):
        self.plan_site()
        self.router["project_id"] = "shop"
        self.install("inventory", INVENTORY, "l3")
        self.switch_on(self.host, "inventory")
        a, _, _, world = self.boot_site()
        assert "r qrouter-r True" in self.host.agent.log()
        with Session(a, world, port=5001), Session(a, world, port=5002):
            self.router["floating_ips"] = {FLOATING_B: "b"}
            self.router["interfaces"].remove("n2-0")
            self.apply()
            tracked = self.in_router("conntrack", "-L")
            assert ("dport=5001" in tracked, "dport=5002" in tracked) == (False, True)
        self.client.delete("routers", "r")
        assert self.apply()["extensions"][0]["state"] == "active"
        events = [line.split()[1] for line in self.host.agent.log().splitlines() if line.startswith("event:")]
        assert events == [
            *("INTERFACE_ADDED", "INTERFACE_ADDED", "GATEWAY_ADDED"),
            *("INTERFACE_REMOVED", "FLOATING_IP_ADDED"),
            *("INTERFACE_REMOVED", "GATEWAY_REMOVED", "FLOATING_IP_REMOVED"),
        ]
        assert "deleted r" in self.host.agent.log()

    def test_three_act_at_once_and_changing_or_removing_one_touches_no_other(self):
        a, _, _, world = self.three_at_once()
        assert self.all_act(a, world)
        assert world.reaches("203.0.113.66")
        assert "192.0.2.64/26 via 198.18.1.11" in self.in_router("ip", "route")
        assert "blocker's route to 0.0.0.0/0 is skipped" in self.router_status()["reason"]
        state = self.router_state()
        self.host.agent.kill_and_restart()
        assert self.router_state() == state

        def changed_tables():
            nonlocal state
            before, state = state[0], self.router_state()
            return {name for name in {*before, *state[0]} if before.get(name) != state[0].get(name)}

        self.firewall({"action": "allow"})
        self.apply()
        assert changed_tables() == {"dpagent-fwaas"}
        self.router["floating_ips"] = {FLOATING_B: "b"}
        self.forward(ssh={"external_port": 2223, "internal_port": 22})
        self.apply()
        assert changed_tables() == {"dpagent", "dpagent-port_forwarding"}
        self.switch_on(self.host, "fwaas", "port_forwarding")
        assert changed_tables() == {"dpagent-blocker"}
        assert "203.0.113.66" not in self.in_router("ip", "address")
        assert "192.0.2.64" not in self.in_router("ip", "route")

        rules = self.in_router("nft", "list", "ruleset").split("table ")
        self.host.agent.stop()
        self.host.agent.command("cleanup")
        assert self.host.namespaces() == []
        self.host.agent.start()
        self.converge()
        assert sorted(self.in_router("nft", "list", "ruleset").split("table ")) == sorted(rules)

    @pytest.mark.parametrize(
        ("trouble", "reason"), [("broken", "it is broken"), ("slow", "hung"), ("looping", "nftables refuses")]
    )
    def test_one_in_trouble_keeps_what_it_had_and_harms_nobody(self, trouble, reason):
        a, _, _, world = self.three_at_once()
        tables = self.tables()
        (self.site / trouble).touch()
        self.router["floating_ips"] = {FLOATING_A: "c"}
        self.apply()
        self.host.agent.kill_and_restart()
        assert reason in self.extension_status(self.host, "blocker")["reason"]
        assert self.tables() | {"dpagent": None} == tables | {"dpagent": None}
        assert self.all_act(a, world)
        assert world.reaches(FLOATING_A)
        assert world.reaches("203.0.113.66")

    @pytest.mark.parametrize("trouble", ["broken", "slow"])
    def test_a_fail_closed_one_holds_its_router_down_and_no_port(self, trouble):
        a, b, c, world = self.three_at_once(fail_closed=True)
        (flag := self.site / trouble).touch()
        self.router["floating_ips"] = {FLOATING_A: "c"}
        self.apply()
        assert "extension blocker" in self.await_router("error")["reason"]
        assert not a.reaches(c, seconds=0)
        assert a.reaches(b)
        flag.unlink()
        self.await_router("active")
        assert self.all_act(a, world)

    def test_the_firewall_is_ordered_stateful_and_sees_fixed_addresses(self):
        self.plan_site()
        self.router["floating_ips"] = {FLOATING_A: "a"}
        self.switch_on(self.host, "fwaas")
        a, b, c, world = self.boot_site()
        assert seen_as(world, a, FLOATING_A, 81) == WORLD
        web = {
            "action": "allow",
            "protocol": "tcp",
            "destination_ip_address": a.address,
            "destination_port": "80:81",
        }
        self.firewall(
            {"action": "reject", "protocol": "tcp", "destination_port": 81},
            {"action": "deny", "source_ip_address": b.address},
            web,
            {"action": "allow", "source_ip_address": "198.18.1.0/24"},
        )
        self.apply()
        assert [seen_as(world, a, FLOATING_A, port, seconds=1) for port in (80, 81, 82)] == [
            WORLD,
            REFUSED,
            TimeoutError,
        ]
        assert [guest.reaches(world, seconds=0) for guest in (a, b, c)] == [True, False, False]
        assert (seen_as(a, c), seen_as(c, a, seconds=0.5)) == (a.address, TimeoutError)

        with Session(world, a, FLOATING_A, 80) as inward, Session(a, world) as outward:
            web["action"] = "deny"
            self.apply()
            assert not inward.carries(0.5, back_first=True)
            assert not inward.carries(0.5)
            assert outward.carries(back_first=True)

    def test_forwardings_map_ranges_turn_back_inside_and_end_with_their_rule(self):
        self.plan_site()
        self.switch_on(self.host, "port_forwarding")
        ranges = {"external_ip": FLOATING_A, "external_port": "1000:1009", "internal_port": "2000:2009"}
        self.forward(range=ranges, many={"external_port": "3000-3005", "internal_port": 80, "port": "c"})
        a, b, c, world = self.boot_site()
        assert [seen_as(world, a, FLOATING_A, port, port + 1000) for port in (1000, 1004, 1009)] == [
            WORLD
        ] * 3
        assert seen_as(world, a, FLOATING_A, 1010, 2010) == REFUSED
        assert seen_as(b, a, FLOATING_A, 1001, 2001) == GATEWAY
        with (
            Session(world, c, GATEWAY, 3003, 80) as gone,
            Session(world, a, FLOATING_A, 1000, 2000) as kept,
            world.open_socket(socket.AF_INET, socket.SOCK_DGRAM) as sender,
            a.open_socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as receiver,
        ):
            receiver.bind(("", 53))

            def arrives():
                sender.sendto(b".", (GATEWAY, 53))
                self.drain()
                return bool(select.select([receiver], [], [], 0)[0])

            assert not arrives()
            self.forward(range=ranges, dns={"protocol": "udp", "external_port": 53, "internal_port": 53})
            self.apply()
            assert not gone.carries(0.5)
            assert kept.carries()
            wait_for("the stream that was flowing before its rule", arrives)
