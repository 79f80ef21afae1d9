"""A router so large that it is changed in pieces, and ending connections among many."""

import socket
from collections import Counter

import pytest

from dpagent.lab.lab import Lab
from dpagent.lab.waiting import wait_for
from dpagent.privileged import conntrack
from tests.functional.base import Scenario
from tests.functional.extensions.base import ExtensionScenario
from tests.functional.routing import FLOATING_A, FLOATING_B, GATEWAY, WORLD, Routing, Session, seen_as


class TestLargeRouter(Routing, Scenario):
    def test_a_change_writes_few_rules_and_a_tampered_piece_is_mended(self):
        self.plan_site()
        floating = self.router["floating_ips"]
        for number in range(20, 220):
            self.client.create_port(f"p{number}", "n1", "elsewhere", f"198.18.1.{number}")
            floating[f"203.0.113.{number}"] = f"p{number}"
        floating["203.0.113.250"] = "b"
        a, b, _, world = self.boot_site()

        def handles():
            return {entry["rule"]["handle"] for entry in self.tables()["dpagent"] if "rule" in entry}

        before = handles()
        floating[FLOATING_A] = "a"
        self.apply()
        assert len(before - handles()) < len(before) / 2
        assert (seen_as(a, world), seen_as(world, a, FLOATING_A)) == (FLOATING_A, WORLD)

        with Session(a, world) as ended, Session(b, world) as kept:
            with a.open_socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
                for port in range(1000, 1200):
                    sender.sendto(b"", ("198.18.1.1", port))
            del floating[FLOATING_A]
            # Enough of them go that some pieces do.
            for number in range(20, 80):
                del floating[f"203.0.113.{number}"]
            self.apply()
            assert kept.carries()
            assert not ended.carries(1)
        assert seen_as(a, world) == GATEWAY

        self.router["routes"] = [
            {"destination": f"198.19.{n}.0/24", "nexthop": f"198.18.{n}.99"} for n in (1, 2)
        ]
        self.apply()
        self.router["interfaces"].remove("n2-0")
        self.router["routes"][1]["nexthop"] = "198.18.1.98"
        self.apply()
        assert "198.19.2.0/24 via 198.18.1.98" in self.in_router("ip", "route")
        assert self.host.agent.command("verify").returncode == 0

        state = self.router_state()
        assert sum(len(addresses) for name, (*_, addresses) in state[1].items() if "qg-" in name) == 143
        self.host.agent.kill_and_restart()
        assert self.router_state() == state
        for entry in state[0]["dpagent"]:
            if "rule" in entry and "203.0.113.250" in str(entry):
                self.in_router("nft", "flush", "chain", "inet", "dpagent", entry["rule"]["chain"])
        assert "the nftables table dpagent was changed" in self.host.agent.command("verify").stdout
        self.host.agent.kill_and_restart()
        assert (seen_as(b, world), seen_as(world, b, "203.0.113.250")) == ("203.0.113.250", WORLD)
        assert self.host.agent.command("verify").returncode == 0


@pytest.mark.long
class TestLargeSections(Routing, ExtensionScenario):
    def test_pieces_act_in_order_and_a_later_change_does_not_hide_drift(self):
        self.plan_site()
        self.switch_on(self.host, "fwaas", "port_forwarding")
        rules = [{"action": "allow", "protocol": "tcp", "destination_port": each} for each in range(100, 200)]
        rules.append({"action": "reject"})
        self.set_section("fwaas", {"groups": {"g": {"routers": ["r"], "rules": rules}}})
        usual = {"router": "r", "protocol": "tcp", "port": "a", "internal_port": "100:101"}
        forwardings = {f"f{n}": usual | {"external_port": f"{n}:{n + 1}"} for n in range(2000, 2200, 2)}
        self.set_section("port_forwarding", {"rules": forwardings})
        a, _, _, world = self.boot_site()
        refused = ConnectionRefusedError
        assert [seen_as(a, world, port=each) for each in (100, 199, 200)] == [GATEWAY, GATEWAY, refused]
        assert seen_as(world, a, GATEWAY, 2199, 101) == WORLD

        def handles():
            return {each["rule"]["handle"] for each in self.tables()["dpagent-fwaas"] if "rule" in each}

        before = handles()
        rules.insert(50, {"action": "reject", "protocol": "tcp", "destination_port": 199})
        self.apply()
        assert len(before & handles()) > len(before) / 3
        assert [seen_as(a, world, port=each) for each in (198, 199)] == [GATEWAY, refused]
        state = self.router_state()
        self.host.agent.kill_and_restart()
        assert self.router_state() == state

        [piece] = (
            each["rule"]["chain"]
            for each in state[0]["dpagent-port_forwarding"]
            if "[2198, 2199]" in str(each)
        )
        self.in_router("nft", "flush", "chain", "inet", "dpagent-port_forwarding", piece)
        self.in_router("ip", "route", "delete", "default")
        self.router["floating_ips"][FLOATING_B] = "b"
        self.apply()
        wait_for("the rules", lambda: "[2198, 2199]" in str(self.tables()), 90, 0.5)
        wait_for("the route", lambda: "default" in self.in_router("ip", "route"), 90, 0.5)
        self.await_router("active")
        assert seen_as(world, a, GATEWAY, 2198, 100) == WORLD
        assert self.host.agent.command("verify").returncode == 0


def test_only_the_selected_connections_end_in_either_family():
    with Lab() as lab:
        node = lab.add_host("h1")
        node.run("nft", "add table inet t { chain c { type filter hook output priority 0; ct state new; }; }")
        for family, address in (
            (socket.AF_INET, "127.0.0.2"),
            (socket.AF_INET, "127.0.0.3"),
            (socket.AF_INET6, "::1"),
        ):
            with node.open_socket(family, socket.SOCK_DGRAM) as sender:
                for port in range(1000, 1100):
                    sender.sendto(b"", (address, port))
        node.run("ping", "-c", 1, "::1")

        def left(*selections):
            with node.entered():
                conntrack.end(selections)
            lines = node.run("cat", "/proc/net/nf_conntrack").splitlines()
            return Counter(line.split("dst=")[1].split()[0][-1] for line in lines)

        assert left() == {"2": 100, "3": 100, "1": 101}
        one = {"destination": "127.0.0.2/32", "protocol": 17, "destination_ports": [1000, 1000]}
        assert left(one) == {"2": 99, "3": 100, "1": 101}
        assert left({"destination": "127.0.0.2/32"}) == {"3": 100, "1": 101}
        assert left({"protocol": 17, "destination_ports": [1000, 1009]}) == {"3": 90, "1": 91}
        assert left({"destination": "::1/128", "protocol": 1}) == {"3": 90, "1": 90}
        assert left({"destination": "::1/128"}) == {"3": 90}
