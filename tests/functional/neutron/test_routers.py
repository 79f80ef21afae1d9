"""dpagent as Neutron's L3 agent, with its extensions."""

from dpagent.lab.cloud import PROJECT
from tests.functional.extensions.base import WithExtensions
from tests.functional.neutron.base import CloudScenario
from tests.functional.routing import WORLD, Routing, Session, passing, seen_as, tftp_answer_arrives

BLOCKER = """
class It(L3Extension):
    def consume_api(self, api):
        self.api = api

    def add_router(self, router):
        rule = Rule(Verdict.REJECT, protocol="tcp", destination_ports=666)
        self.api.set_chains(router.id, [Chain("forward", [rule], Stage.FORWARD)])
"""


class RouterScenario(Routing, WithExtensions, CloudScenario):
    def add_router_host(self, *extensions, physnets=("p1",), **defaults):
        host = self.add_host(start=False, tunnels=True, physnets=physnets)
        host.agent.options["DEFAULT"] |= {"services": "l2,dhcp,l3", **defaults}
        self.switch_on(host, *extensions)
        host.agent.start()
        self.cloud.await_agents(host.name, 3)
        self.await_connection(host)
        return host

    def add_external_network(self):
        self.external = self.neutron.create_network(
            is_router_external=True, provider_network_type="flat", provider_physical_network="p1"
        )
        self.neutron.create_subnet(
            network_id=self.external.id, cidr="203.0.113.0/24", ip_version=4, is_dhcp_enabled=False
        )

    def add_router(self, host, *networks, external=True, kind="L3 agent", **fields):
        router = self.neutron.create_router(**fields)
        self.neutron.add_router_to_agent(self.agent_of(host, kind), router)
        for subnet in (
            subnet for network in networks for subnet in self.neutron.subnets(network_id=network.id)
        ):
            self.neutron.add_interface_to_router(router, subnet.id)
        if external:
            router = self.neutron.update_router(
                router, external_gateway_info={"network_id": self.external.id}
            )
            self.gateway = router.external_gateway_info["external_fixed_ips"][0]["ip_address"]
        return router

    def add_guest(self, name, network, host, **fields):
        guest = self.add_server(name, network, host, is_port_security_enabled=False, **fields)
        guest.ip(f"route add default via {guest.address.rpartition('.')[0]}.1")
        return guest

    def add_floating_ip(self, port=None):
        return self.neutron.create_ip(
            floating_network_id=self.external.id, port_id=port and self.ports[port].id
        )

    def await_floating_ip(self, floating, status):
        self.eventually(
            f"a floating IP to be {status}", lambda: self.neutron.get_ip(floating).status == status
        )

    def build_site(self, *extensions):
        self.host = self.add_router_host(*extensions)
        self.add_external_network()
        self.networks = [self.add_network(cidr=f"198.18.{number}.0/24") for number in (1, 2)]
        self.router = self.add_router(self.host, *self.networks)
        return self.add_guest("a", self.networks[0], self.host), self.create_outsider(
            self.host, "br-p1", "world", WORLD
        )


class TestRouters(RouterScenario):
    def test_routing_nat_and_slaac_work_and_return_without_the_server(self):
        a, world = self.build_site()
        c = self.add_guest("c", self.networks[1], self.add_host(dhcp=False, tunnels=True))
        floating = self.add_floating_ip("c")
        self.await_floating_ip(floating, "ACTIVE")
        assert (seen_as(a, c), seen_as(a, world)) == (a.address, self.gateway)
        assert (seen_as(c, world), seen_as(world, c, floating.floating_ip_address)) == (
            floating.floating_ip_address,
            WORLD,
        )

        modes = {"ipv6_ra_mode": "slaac", "ipv6_address_mode": "slaac"}
        subnet = self.neutron.create_subnet(
            network_id=self.networks[0].id, cidr="2001:db8:1::/64", ip_version=6, **modes
        )
        self.neutron.add_interface_to_router(self.router, subnet.id)
        [derived] = (
            ip["ip_address"]
            for ip in self.neutron.get_port(self.ports["a"]).fixed_ips
            if ":" in ip["ip_address"]
        )
        self.eventually("SLAAC", lambda: derived in a.run("ip", "-6", "address"))
        assert a.reaches(subnet.gateway_ip)

        self.host.agent.converge()
        with Session(a, world) as shared, c.pinging(world) as stream:
            before = self.router_state(router=self.router.id)
            assert self.host.agent.kill_and_restart()["flow_mods_sent"] == 0
            assert self.router_state(router=self.router.id) == before
            assert shared.carries(back_first=True)
        assert stream.lost == 0

        self.host.agent.stop()
        self.host.ip("link set management down")
        self.host.run("ip", "netns", "delete", f"qrouter-{self.router.id}")
        self.host.switch.restart("ovs-vswitchd")
        self.host.agent.start()
        assert a.reaches(world, seconds=60)

        # What happens meanwhile is caught up with.
        self.neutron.update_ip(floating, port_id=None)
        self.host.ip("link set management up")
        self.await_floating_ip(floating, "DOWN")
        # The server says DOWN at the agent's first report, which may still be about the cached router.
        self.eventually(
            "the address to go", lambda: not world.reaches(floating.floating_ip_address, seconds=0)
        )
        self.host.agent.stop()
        other = self.add_router_host()
        self.neutron.remove_router_from_agent(self.agent_of(self.host, "L3 agent"), self.router)
        self.neutron.add_router_to_agent(self.agent_of(other, "L3 agent"), self.router)
        self.host.agent.start()
        self.eventually(
            "the router to leave", lambda: f"qrouter-{self.router.id}" not in self.host.namespaces()
        )
        self.resolve_underlay()
        assert a.reaches(world, seconds=60)

    def test_what_cannot_be_served_is_reported(self):
        self.host = self.add_router_host(physnets=())
        self.add_external_network()
        router = self.add_router(self.host, network := self.add_network())
        self.add_port("a", network, self.host)
        self.await_floating_ip(self.add_floating_ip("a"), "ERROR")
        assert "physnet p1 is not mapped" in self.await_router("unserved", router=router.id)["reason"]

    def test_fwaas_and_port_forwarding_follow_their_apis(self):
        self.install("blocker", BLOCKER, "l3")
        a, world = self.build_site("fwaas_v2", "port_forwarding", "blocker")
        floating = self.add_floating_ip()
        outer = floating.floating_ip_address
        fields = {"internal_port_id": self.ports["a"].id, "internal_ip_address": a.address, "protocol": "tcp"}
        fields |= {"external_port_range": "1000:1005", "internal_port_range": "2000:2005"}
        path = f"/floatingips/{floating.id}/port_forwardings"
        forwarding = self.cloud.api("POST", path, {"port_forwarding": fields | {"project_id": PROJECT}})[
            "port_forwarding"
        ]
        self.await_floating_ip(floating, "ACTIVE")
        assert seen_as(world, a, outer, 1003, 2003) == WORLD

        web = self.neutron.create_firewall_rule(action="allow", protocol="tcp", destination_port="2003:2004")
        anything = self.neutron.create_firewall_rule(action="allow")
        ingress, egress = (
            self.neutron.create_firewall_policy(firewall_rules=[rule.id]) for rule in (web, anything)
        )
        [port] = self.neutron.ports(device_id=self.router.id, network_id=self.networks[0].id)
        group = self.neutron.create_firewall_group(
            ingress_firewall_policy_id=ingress.id, egress_firewall_policy_id=egress.id, ports=[port.id]
        )

        def await_group(status):
            self.eventually(
                f"the group to be {status}", lambda: self.neutron.get_firewall_group(group).status == status
            )

        await_group("ACTIVE")
        assert [seen_as(world, a, outer, n, n + 1000, seconds=1) for n in (1002, 1003)] == [
            TimeoutError,
            WORLD,
        ]
        assert (seen_as(a, world), seen_as(a, world, port=666)) == (self.gateway, ConnectionRefusedError)
        with Session(world, a, outer, 1003, 2003) as cut, Session(world, a, outer, 1004, 2004) as kept:
            state = self.router_state(router=self.router.id)
            self.host.ip("link set management down")
            self.host.agent.stop()
            self.host.agent.start()
            self.await_connection(self.host, False)
            self.await_router("active", router=self.router.id)
            assert self.router_state(router=self.router.id) == state
            self.host.ip("link set management up")
            self.await_connection(self.host)
            self.neutron.update_firewall_rule(web, destination_port="2004")
            await_group("ACTIVE")
            assert not cut.carries(0.5)
            assert kept.carries()

        rules = self.in_router("nft", "list", "ruleset", router=self.router.id).split("table ")
        self.neutron.update_router(self.router, is_admin_state_up=False)
        self.eventually("the router to go", lambda: self.host.namespaces() == [])
        self.neutron.update_router(self.router, is_admin_state_up=True)
        self.eventually(
            "the forwarding to return", lambda: seen_as(world, a, outer, 1004, 2004, seconds=1) == WORLD
        )
        assert sorted(
            self.in_router("nft", "list", "ruleset", router=self.router.id).split("table ")
        ) == sorted(rules)

        self.neutron.update_firewall_group(group, ports=[])
        await_group("INACTIVE")
        self.eventually(
            "the firewall to go", lambda: seen_as(world, a, outer, 1002, 2002, seconds=1) == WORLD
        )
        self.cloud.api("DELETE", f"{path}/{forwarding['id']}")
        self.eventually("the address to go", lambda: not world.reaches(outer, seconds=0))

    def test_scopes_limits_and_helpers_follow_their_apis(self):
        self.host = self.add_router_host("fip_qos", "gateway_ip_qos", "conntrack_helper")
        scope = self.neutron.create_address_scope(name="public", ip_version=4)
        prefixes = ["203.0.113.0/24", "198.18.2.0/24"]
        pool = self.neutron.create_subnet_pool(name="public", address_scope_id=scope.id, prefixes=prefixes)
        self.external = self.neutron.create_network(
            is_router_external=True, provider_network_type="flat", provider_physical_network="p1"
        )
        private, public = self.add_network(cidr="198.18.1.0/24"), self.neutron.create_network()
        for network, cidr in zip((self.external, public), prefixes, strict=True):
            self.cloud.create(
                "subnet",
                network_id=network.id,
                cidr=cidr,
                ip_version=4,
                subnetpool_id=pool.id,
                enable_dhcp=False,
            )
        router = self.add_router(self.host, private, public)
        a, c = self.add_guest("a", private, self.host), self.add_guest("c", public, self.host)
        world = self.create_outsider(self.host, "br-p1", "world", WORLD)
        world.ip(f"route add 198.18.0.0/15 via {self.gateway}")
        assert a.reaches(world, seconds=60)
        assert (seen_as(a, world), seen_as(c, world), seen_as(world, c)) == (self.gateway, c.address, WORLD)
        assert seen_as(c, a, seconds=1) is seen_as(world, a, seconds=1) is TimeoutError

        assert not tftp_answer_arrives(a, world)
        self.neutron.create_conntrack_helper(router, helper="tftp", protocol="udp", port=69)
        self.eventually("the helper", lambda: tftp_answer_arrives(a, world))

        def becomes(is_limited, *way):
            self.eventually(f"a limit to be {is_limited}", lambda: (passing(self, *way) < 100) == is_limited)

        policy = self.neutron.create_qos_policy(name="slow")
        path = f"/qos/policies/{policy.id}/bandwidth_limit_rules"
        rule = self.cloud.api("POST", path, {"bandwidth_limit_rule": {"max_kbps": 80}})[
            "bandwidth_limit_rule"
        ]
        self.neutron.update_router(
            router, external_gateway_info={"network_id": self.external.id, "qos_policy_id": policy.id}
        )
        becomes(True, a, world, WORLD)
        floating = self.add_floating_ip("a")
        becomes(False, a, world, WORLD)
        self.neutron.update_ip(floating, qos_policy_id=policy.id)
        becomes(True, a, world, WORLD)
        self.cloud.api("PUT", f"{path}/{rule['id']}", {"bandwidth_limit_rule": {"direction": "ingress"}})
        becomes(True, world, a, floating.floating_ip_address)
        becomes(False, a, world, WORLD)
        assert self.host.agent.converge()["warnings"] == []

    def test_a_takeover_keeps_the_nat_sessions(self):
        self.host = self.add_stock_host(tunnels=True, physnets=["p1"], use_veth=True)
        self.stock[0].start("l3")
        self.cloud.await_agents(self.host.name, 3)
        self.add_external_network()
        router = self.add_router(self.host, network := self.add_network())
        a, world = (
            self.add_guest("a", network, self.host),
            self.create_outsider(self.host, "br-p1", "world", WORLD),
        )
        self.eventually(
            "its router",
            lambda: "qg-" in self.host.attempt("ip", "-all", "netns", "exec", "ip", "address").stdout,
        )
        for device in [name for name in self.router_state(router=router.id)[1] if name.startswith("q")]:
            self.in_router("ethtool", "--offload", device, "tx", "off", router=router.id)
        assert a.reaches(world, seconds=120)
        with Session(a, world) as shared:
            self.stock[0].stop()
            self.host.agent.options["DEFAULT"]["services"] = "l2,dhcp,l3"
            self.host.agent.start("--takeover")
            self.await_connection(self.host)
            self.host.agent.converge()
            self.await_router("active", router=router.id)
            assert shared.carries(30, back_first=True)
        assert list(self.tables(router=router.id)) == ["dpagent"]
        assert {
            name[:2] for name in self.host.switch.vsctl("list-ports", "br-int").split() if name != a.tap
        } == {"in", "pa", "rt"}
