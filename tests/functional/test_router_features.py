"""Address scopes, bandwidth limits and conntrack helpers of routers from the model file."""

import re

from tests.functional.extensions.base import ExtensionScenario
from tests.functional.routing import (
    FLOATING_A,
    GATEWAY,
    WORLD,
    Routing,
    Session,
    passing,
    seen_as,
    tftp_answer_arrives,
)


class TestAddressScopes(Routing, ExtensionScenario):
    def test_only_translated_traffic_crosses_scopes_and_the_gateways_scope_has_no_snat(self):
        self.plan_site()
        subnets = {
            name: self.client.model["networks"][name]["subnets"][f"{name}-0"] for name in ("wan", "n1", "n2")
        }
        self.router["floating_ips"] = {FLOATING_A: "a"}
        a, b, c, world = self.boot_site()
        world.ip(f"route add 198.18.0.0/15 via {GATEWAY}")

        def seen(*arguments):
            return seen_as(*arguments, seconds=1)

        with Session(b, c) as across:
            subnets["wan"]["address_scope"] = subnets["n2"]["address_scope"] = "public"
            self.apply()
            assert not across.carries(0.5)
        assert [seen_as(guest, world) for guest in (a, b, c)] == [FLOATING_A, GATEWAY, c.address]
        assert (seen_as(world, c), seen_as(world, a, FLOATING_A)) == (WORLD, WORLD)
        assert seen_as(c, a, FLOATING_A) == GATEWAY
        assert {seen(*pair) for pair in ((world, b), (b, c), (c, b))} == {TimeoutError}

        self.router["external_gateway"]["enable_snat"] = False
        self.apply()
        assert (seen_as(a, world), seen(b, world), seen_as(c, world)) == (FLOATING_A, TimeoutError, c.address)


class TestLimits(Routing, ExtensionScenario):
    def test_each_address_is_limited_in_each_direction_and_at_the_edges(self):
        self.plan_site()
        self.switch_on(self.host, "fip_qos", "gateway_ip_qos")
        self.router["floating_ips"] = {FLOATING_A: "a"}
        a, b, _, world = self.boot_site()
        floating, most = {"router": "r", "floating_ip": FLOATING_A}, 2**31 - 1
        for of_floating_ip, of_gateway, limited in (
            ({"ingress_kbps": 1, "ingress_burst_kbps": 1}, {"egress_kbps": most}, [True, False, False]),
            ({"egress_kbps": 80}, {}, [False, True, False]),
            ({"egress_kbps": 1, "egress_burst_kbps": most}, {"egress_kbps": 80}, [False, False, True]),
        ):
            self.set_section("fip_qos", {"limits": {"one": floating | of_floating_ip}})
            self.set_section("gateway_ip_qos", {"limits": {"one": {"router": "r"} | of_gateway}})
            assert {each["state"] for each in self.apply()["extensions"]} == {"active"}
            counts = [
                passing(self, *way) for way in ((world, a, FLOATING_A), (a, world, WORLD), (b, world, WORLD))
            ]
            assert [
                0 < count < 100 if is_limited else count == 200
                for count, is_limited in zip(counts, limited, strict=True)
            ] == [True] * 3, counts


class TestHelpers(Routing, ExtensionScenario):
    def test_tftp_and_active_ftp_pass_snat_only_with_their_helpers(self):
        self.plan_site()
        self.switch_on(self.host, "conntrack_helper")
        a, _, _, world = self.boot_site()
        assert a.reaches(world)
        assert not tftp_answer_arrives(a, world)
        helpers = {
            name: {"routers": "r", "helper": name, "protocol": protocol, "port": port}
            for name, protocol, port in (("tftp", "udp", 69), ("ftp", "tcp", 21))
        }
        self.set_section("conntrack_helper", {"helpers": helpers})
        self.apply()
        assert tftp_answer_arrives(a, world)
        with Session(a, world, port=21) as control:
            command = control.say(b"USER x\r\n") and control.say(
                f"PORT {a.address.replace('.', ',')},19,137\r\n".encode()
            )
            *octets, high, low = re.findall(r"\d+", command.decode())
            assert ".".join(octets) == GATEWAY
            assert seen_as(world, a, GATEWAY, port=int(high) << 8 | int(low), server_port=5001) == WORLD
