"""Distributed routers under Neutron: among dpagent hosts, and beside Neutron's own agents."""

import itertools
import signal

import pytest
from scapy.layers.inet import ICMP
from scapy.layers.l2 import ARP, Ether
from scapy.layers.vxlan import VXLAN

from dpagent.lab.cloud import METADATA_ADDRESS
from tests.functional.failover import Failover
from tests.functional.frames import Tap
from tests.functional.neutron.test_ha import VRRP
from tests.functional.neutron.test_metadata import SECRET, identity, nova_on
from tests.functional.neutron.test_routers import RouterScenario
from tests.functional.routing import WORLD, Session, seen_as
from tests.lab.stock import StockAgents

VIRTUAL = "198.18.2.50"


class DistributedScenario(Failover, RouterScenario):
    def add_dvr_host(self, mode, *, is_stock=False):
        host = self.add_host(
            start=False, tunnels=True, physnets=["p2"] if mode == "dvr_no_external" else ["p1", "p2"]
        )
        options = {"agent_mode": mode, **VRRP}
        host.agent.options["DEFAULT"] |= {
            "services": "l2,l3",
            "metadata_proxy_shared_secret": SECRET,
            **options,
        }
        host.agent.options["agent"]["enable_distributed_routing"] = True
        if is_stock:
            self.stock.append(StockAgents(host, self.cloud.venv, more=options))
            self.stock[-1].start("openvswitch", "l3")
        else:
            host.agent.start()
        return host

    def build_distributed_site(self, snat, kind="vxlan", **fields):
        """The router joins two networks, each with IPv4 and IPv6, to `world`."""
        for host in self.lab.hosts.values():
            self.cloud.await_agents(host.name, 2)
        self.add_external_network()
        self.networks = [
            self.add_network(*(("p2", 100 + n) if kind == "vlan" else ()), cidr=f"198.18.{n}.0/24")
            for n in (1, 2)
        ]
        outside = {"network_id": self.external.id}
        self.router = self.neutron.create_router(is_distributed=True, external_gateway_info=outside, **fields)
        self.gateway = self.router.external_gateway_info["external_fixed_ips"][0]["ip_address"]
        for n, network in enumerate(self.networks, 1):
            # The SNAT part's ports must not take the addresses that the guests are given.
            pool = {"start": f"198.18.{n}.100", "end": f"198.18.{n}.200"}
            self.neutron.update_subnet(
                self.neutron.subnets(network_id=network.id)[0], allocation_pools=[pool]
            )
            self.neutron.create_subnet(
                network_id=network.id,
                cidr=f"2001:db8:{n}::/64",
                gateway_ip=f"2001:db8:{n}::1",
                ip_version=6,
                is_dhcp_enabled=False,
            )
            for subnet in self.neutron.subnets(network_id=network.id):
                self.neutron.add_interface_to_router(self.router, subnet.id)
        self.group = self.neutron.create_security_group(name="open")
        for ethertype in ("IPv4", "IPv6"):
            self.neutron.create_security_group_rule(
                security_group_id=self.group.id, direction="ingress", ether_type=ethertype
            )
        return self.create_outsider(snat, "br-p1", "world", WORLD)

    def add_routed_guest(self, name, n, host, **fields):
        last = 11 + len(self.ports)
        addresses = [{"ip_address": each} for each in (f"198.18.{n}.{last}", f"2001:db8:{n}::{last}")]
        self.add_port(
            name,
            self.networks[n - 1],
            host,
            fixed_ips=addresses,
            security_group_ids=[self.group.id],
            device_id=name,
            **fields,
        )
        guest = self.plug(name, host)
        # Neutron's router redirects a guest to the SNAT host, where a later floating IP is unknown.
        for scope in ("all", "eth0"):
            guest.sysctl(f"ipv4/conf/{scope}/accept_redirects", 0)
        guest.address6 = f"2001:db8:{n}::{last}"
        guest.configure(f"198.18.{n}.{last}/24", f"{guest.address6}/64")
        guest.ip(f"route add default via 198.18.{n}.1", f"route add ::/0 via 2001:db8:{n}::1")
        self.resolve_underlay()
        return guest

    def float(self, name, address=None):
        return self.neutron.create_ip(
            floating_network_id=self.external.id,
            port_id=self.ports[name].id,
            fixed_ip_address=address or self.guests[name].address,
        )

    def await_seen(self, client, server, expected, address=None):
        self.eventually(
            f"{server.name} to see {client.name} as {expected}",
            lambda: seen_as(client, server, address, seconds=1) == expected,
        )

    def await_routed(self, *guests):
        for client, server in itertools.permutations(guests, 2):
            self.await_seen(client, server, client.address)
            self.await_seen(client, server, client.address6, server.address6)

    def await_floating(self, guest, world, floating):
        self.await_seen(guest, world, floating.floating_ip_address)
        self.await_seen(world, guest, WORLD, floating.floating_ip_address)
        self.await_floating_ip(floating, "ACTIVE")


class TestDistributed(DistributedScenario):
    def test_each_mode_does_its_part_tells_the_server_and_reboots_with_no_broker(self):
        snat, compute, inner = map(self.add_dvr_host, ("dvr_snat", "dvr", "dvr_no_external"))
        world = self.build_distributed_site(snat)
        a, b = self.add_routed_guest("a", 1, compute), self.add_routed_guest("b", 2, inner)
        self.await_routed(a, b)
        for guest in (a, b):
            self.await_seen(guest, world, self.gateway)
        floating = {name: self.float(name) for name in "ab"}
        for name, each in floating.items():
            self.await_floating(self.guests[name], world, each)
        assert seen_as(b, a, floating["a"].floating_ip_address) == floating["b"].floating_ip_address
        with nova_on(inner):
            assert identity(b, target=(METADATA_ADDRESS, 80)) == "b"

        def agent_gateways():
            return self.neutron.ports(
                device_owner="network:floatingip_agent_gateway", binding_host_id=compute.name
            )

        self.eventually("the agent gateway", lambda: "ACTIVE" in [each.status for each in agent_gateways()])
        [own] = (each for each in agent_gateways() if each.binding_host_id == compute.name)
        world.ip("neighbour flush all")
        assert world.reaches(floating["a"].floating_ip_address)
        assert own.mac_address in world.run("ip", "neighbour", "show", floating["a"].floating_ip_address)
        assert own.mac_address in world.run(
            "busybox", "arping", "-c", 1, "-I", "eth0", own.fixed_ips[0]["ip_address"]
        )
        assert {port.status for port in self.neutron.ports(device_id=self.router.id)} == {"ACTIVE"}
        assert [self.router_status(self.router.id, host)["parts"] for host in (snat, compute)] == [
            ["routing", "snat"],
            ["routing"],
        ]

        self.neutron.delete_ip(floating["b"])
        c = self.add_routed_guest("c", 2, compute)
        self.await_routed(a, c)
        inner.unplug(b.tap)
        self.neutron.delete_port(self.ports["b"])
        self.eventually("the router to leave", lambda: not inner.namespaces())
        bindings = f"select count(*) from neutron.ml2_distributed_port_bindings where host = '{inner.name}'"
        self.eventually("its bindings to go", lambda: self.cloud.sql(bindings).split()[-1] == "0")

        assert compute.agent.kill_and_restart()["flow_mods_sent"] == 0
        self.cloud.kill("broker")
        compute.agent.stop(signal.SIGKILL)
        compute.ip(*(f"netns delete {name}" for name in compute.namespaces()))
        compute.switch.ofctl("del-flows", "br-int")
        compute.agent.start()
        self.await_routed(a, c)
        self.await_seen(c, world, self.gateway)
        self.await_seen(world, a, WORLD, floating["a"].floating_ip_address)

    @pytest.mark.long
    @pytest.mark.parametrize(
        ("kind", "is_snat_stock"), list(itertools.product(("vxlan", "vlan"), (False, True)))
    )
    def test_it_routes_beside_neutrons_agents(self, kind, is_snat_stock):
        snat = self.add_dvr_host("dvr_snat", is_stock=is_snat_stock)
        ours, theirs = self.add_dvr_host("dvr"), self.add_dvr_host("dvr", is_stock=True)
        world = self.build_distributed_site(snat, kind)
        pairs = {"allowed_address_pairs": [{"ip_address": VIRTUAL}]}
        a, b = self.add_routed_guest("a", 1, ours), self.add_routed_guest("b", 2, theirs, **pairs)
        c, d = self.add_routed_guest("c", 2, ours, **pairs), self.add_routed_guest("d", 1, theirs)
        self.await_routed(a, b)
        self.await_routed(c, d)
        for guest in (a, b):
            self.await_seen(guest, world, self.gateway)

        shared = {
            port.mac_address
            for port in self.neutron.ports(device_owner="network:router_interface_distributed")
        }
        routing_mac = self.cloud.sql(
            f"select mac_address from neutron.dvr_host_macs where host = '{ours.name}'"
        ).split()[-1]
        with Tap(theirs, "nic1" if kind == "vxlan" else "nic3") as wire:
            a.ip("neighbour flush all")
            assert a.reaches(b)
            self.drain()
            frames = [each[VXLAN][Ether] if VXLAN in each else each for each in wire.frames()]
        assert {each.src for each in frames if ICMP in each and each[ICMP].type == 8} == {
            routing_mac.replace("-", ":").lower()
        }
        assert not [
            each for each in frames if each.src in shared or (ARP in each and each.pdst == "198.18.1.1")
        ]

        self.ports["virtual"] = self.neutron.create_port(
            network_id=self.networks[1].id, fixed_ips=[{"ip_address": VIRTUAL}]
        )
        unbound = self.float("virtual", VIRTUAL)
        for holder, other in ((b, c), (c, b), (b, c)):
            other.attempt("ip", "address", "del", f"{VIRTUAL}/32", "dev", "eth0")
            holder.ip(f"address add {VIRTUAL}/32 dev eth0")
            holder.run("busybox", "arping", "-U", "-c", 2, "-I", "eth0", VIRTUAL)
            assert seen_as(a, holder, VIRTUAL) == a.address
            self.await_seen(world, holder, WORLD, unbound.floating_ip_address)
        first, second = self.float("a"), self.float("b")
        self.await_floating(a, world, first)
        self.await_floating(b, world, second)
        assert seen_as(a, b, second.floating_ip_address) == first.floating_ip_address

    @pytest.mark.long
    def test_snat_fails_over_with_its_connections(self):
        pair, compute = [self.add_dvr_host("dvr_snat") for _ in range(2)], self.add_dvr_host("dvr")
        world = self.build_distributed_site(compute, is_ha=True)
        a, name = self.add_routed_guest("a", 1, compute), self.router.id
        self.eventually(
            "the roles", lambda: {self.ha_state(each, name) for each in pair} == {"active", "standby"}
        )
        master, standby = sorted(pair, key=lambda host: self.ha_state(host, name))
        self.eventually("the router on the guest's host", compute.namespaces)
        b = self.add_routed_guest("b", 2, standby)
        self.await_routed(a, b)
        for guest in (a, b):
            self.await_seen(guest, world, self.gateway)
        with Session(a, world) as session:
            copies = ("ip", "netns", "exec", f"snat-{name}", "conntrack", "-L", "-p", "tcp")
            self.eventually("the copy", lambda: "ESTABLISHED" in standby.run(*copies))
            with self.cut(master), a.pinging(b) as stream:
                assert session.carries(30)
                self.eventually(
                    "Neutron to know",
                    lambda: self.router_status(name, compute)["snat_hosts"] == [standby.name],
                )
        assert stream.lost == 0

    @pytest.mark.long
    def test_hosts_are_taken_over_with_their_connections_and_given_back(self):
        hosts = _, compute = [self.add_dvr_host(mode, is_stock=True) for mode in ("dvr_snat", "dvr")]
        peer = self.add_dvr_host("dvr")
        world = self.build_distributed_site(peer)
        a, c = self.add_routed_guest("a", 1, compute), self.add_routed_guest("c", 1, compute)
        b, floating = self.add_routed_guest("b", 2, peer), self.float("a")

        def await_all():
            self.await_routed(a, b)
            self.await_floating(a, world, floating)
            self.await_seen(c, world, self.gateway)

        await_all()
        for host, stock in zip(hosts, self.stock, strict=True):
            with (
                Session(a, b) as routed,
                Session(a, world, port=5001) as floated,
                Session(c, world, port=5002) as shared,
                a.pinging(b) as inside,
                a.pinging(world) as outside,
                c.pinging(world) as through_snat,
            ):
                self.take_over_from(stock, host)
                self.eventually("fip- to go", lambda host=host: "fip-" not in str(host.namespaces()))
                assert host.agent.converge()["warnings"] == []
                assert [each.carries(20) for each in (routed, floated, shared)] == [True] * 3
            lost = [each.lost for each in (inside, outside, through_snat)]
            print(f"{host.name} lost {lost} pings")
            assert max(lost) < 100
            assert {"fg-", "sg-", "qr-", "qg-"}.isdisjoint(
                each[:3] for each in host.switch.vsctl("list-ports", "br-int").split()
            )
            assert host.agent.kill_and_restart()["flow_mods_sent"] == 0
            await_all()
        for host, stock in zip(hosts, self.stock, strict=True):
            host.agent.stop()
            assert host.agent.command("cleanup").returncode == 0
            assert not host.namespaces()
            stock.start("openvswitch", "l3")
        await_all()
