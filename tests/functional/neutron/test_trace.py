"""`dpagent trace` against real packets under Neutron, where each host knows only a part of the cloud."""

import itertools
import random
from functools import partial

import pytest

from dpagent.lab.cloud import PROJECT
from tests.functional.neutron.test_distributed import DistributedScenario
from tests.functional.neutron.test_ha import VRRP
from tests.functional.routing import WORLD
from tests.functional.tracing import FAR_AWAY, FAR_AWAY6, WORLD6, WORLDS, Sender, Tracing, random_rules, story
from tests.functional.vlans import WithVlans

KINDS = {
    "plain": {"is_distributed": False, "is_ha": False},
    "ha": {"is_distributed": False, "is_ha": True},
    "spread": {"is_distributed": True, "is_ha": False},
    "spread-ha": {"is_distributed": True, "is_ha": True},
}


class TestTrace(Tracing, WithVlans, DistributedScenario):
    def delete_everything(self):
        for floating in self.neutron.ips():
            path = f"/floatingips/{floating.id}/port_forwardings"
            for each in self.cloud.api("GET", path)["port_forwardings"]:
                self.cloud.api("DELETE", f"{path}/{each['id']}")
        super().delete_everything()

    def guest_with_port(self, port_id):
        return next((name for name, port in self.ports.items() if port.id == port_id), None)

    def start_hosts(self, *modes):
        for mode in modes:
            physnets = ["p2"] if mode == "dvr_no_external" else ["p1", "p2"]
            host = self.add_host(start=False, tunnels=True, physnets=physnets)
            host.agent.options["DEFAULT"] |= {"services": "l2,l3", "agent_mode": mode, **VRRP}
            host.agent.options["agent"]["enable_distributed_routing"] = True
            self.switch_on(host, "port_forwarding")
            host.agent.start()
        self.hosts = list(self.lab.hosts.values())
        for host in self.hosts:
            self.cloud.await_agents(host.name, 2)

    def add_groups(self, chance):
        self.groups = [self.neutron.create_security_group(name=f"g{n}").id for n in range(2)]
        for group in self.groups:
            # A new group lets all out.
            rules = [rule for rule in random_rules(chance, self.groups, 3) if rule["direction"] == "ingress"]
            for rule in rules:
                rule |= {"security_group_id": group, "project_id": PROJECT}
                rule["remote_group_id"] = rule.pop("remote_group", None)
            self.cloud.api("POST", "/security-group-rules", {"security_group_rules": rules})

    def add_outside(self):
        self.add_external_network()
        self.neutron.create_subnet(
            network_id=self.external.id,
            cidr="2001:db8:ffff::/64",
            gateway_ip=WORLD6,
            ip_version=6,
            is_dhcp_enabled=False,
        )
        self.world = self.create_outsider(self.hosts[0], "br-p1", "world", WORLD)
        self.world.configure(f"{WORLD6}/64", f"{FAR_AWAY}/32", f"{FAR_AWAY6}/128")
        self.destinations, self.routers, self.floating = [*WORLDS], {}, []
        self.senders = [
            Sender([], addresses, partial(getattr, self.world, "netns"), is_outside=True)
            for addresses in ([WORLD, WORLD6], [FAR_AWAY, FAR_AWAY6])
        ]

    def add_tenant(self, chance, kind, networks):
        outside = {"network_id": self.external.id}
        router = self.routers[kind] = self.neutron.create_router(external_gateway_info=outside, **KINDS[kind])
        own = [each["ip_address"] for each in router.external_gateway_info["external_fixed_ips"]]
        own.sort(key=lambda each: ":" in each)
        made = {n: self.add_routed_network(chance, router, n, own) for n in networks}
        places = chance.sample(self.hosts, len(self.hosts))
        for last, n, host in zip((11, 12, 13), itertools.cycle(networks), itertools.cycle(places)):
            self.add_traced_guest(chance, f"{kind}-{last}", made[n], n, last, host)
        self.floating += [self.float(f"{kind}-{last}") for last in (11, 12)]
        held = self.add_floating_ip()
        forward = {"internal_port_id": self.ports[f"{kind}-13"].id, "project_id": PROJECT, "protocol": "tcp"}
        forward |= {"internal_ip_address": self.guests[f"{kind}-13"].address}
        forward |= {"external_port": 2222, "internal_port": 22}
        self.cloud.api("POST", f"/floatingips/{held.id}/port_forwardings", {"port_forwarding": forward})
        self.floating.append(held)
        self.destinations += [own[0], *(each.floating_ip_address for each in self.floating[-3:] * 2)]

    def add_routed_network(self, chance, router, n, gateway):
        provider = {"network_type": "vlan", "physical_network": "p2", "segmentation_id": 100 + n}
        is_vlan = len(self.hosts) > 2 and chance.random() < 0.4
        network = self.neutron.create_network(**{f"provider_{k}": v for k, v in provider.items() if is_vlan})
        for version, prefix, length, via in (
            (4, f"198.18.{n}.", "0/24", 0),
            (6, f"2001:db8:{n}::", "/64", 1),
        ):
            subnet = self.neutron.create_subnet(
                network_id=network.id,
                cidr=prefix + length,
                gateway_ip=f"{prefix}1",
                ip_version=version,
                is_dhcp_enabled=False,
                allocation_pools=[{"start": f"{prefix}100", "end": f"{prefix}200"}],
            )
            self.neutron.add_interface_to_router(router, subnet.id)
            self.world.ip(f"route add {prefix}{length} via {gateway[via]}")
        return network

    def add_traced_guest(self, chance, name, network, n, last, host):
        addresses = [f"198.18.{n}.{last}", f"2001:db8:{n}::{last}"]
        fields = {
            "name": f"vm {name}",
            "fixed_ips": [{"ip_address": each} for each in addresses],
            "security_group_ids": chance.sample(self.groups, chance.choice([1, 1, 2])),
        }
        if name == "ha-13":
            guest = self.add_subport(name, network, host, fields)
        else:
            binding = {"binding_host_id": host.name, "device_owner": "compute:nova"}
            self.ports[name] = self.neutron.create_port(network_id=network.id, **binding, **fields)
            guest = self.plug(name, host)
        guest.configure(f"{addresses[0]}/24", f"{addresses[1]}/64")
        guest.ip(f"route add default via 198.18.{n}.1", f"route add ::/0 via 2001:db8:{n}::1")
        names = [self.ports[name].id, self.ports[name].id[:13], f"'vm {name}'", guest.mac]
        self.senders.append(Sender(names, addresses, partial(getattr, guest, "netns")))
        self.destinations += addresses

    def add_subport(self, name, network, host, fields):
        port = self.ports[name] = self.neutron.create_port(network_id=network.id, **fields)
        parent = self.neutron.create_port(network_id=self.add_network(cidr="198.18.99.0/24").id)
        subports = [{"port_id": port.id, "segmentation_type": "vlan", "segmentation_id": 7}]
        self.neutron.create_trunk(port_id=parent.id, sub_ports=subports)
        trunk = self.add_trunk_guest(host, "parent", parent.mac_address)
        parent = self.neutron.update_port(parent, binding_host_id=host.name, device_owner="compute:nova")
        host.switch.add_bridge(bridge := parent.binding_vif_details["bridge_name"])
        ids = {"iface-id": parent.id, "attached-mac": parent.mac_address, "iface-status": "active"}
        marks = (f'external_ids:{key}="{value}"' for key, value in ids.items())
        host.switch.vsctl("add-port", bridge, trunk.tap, "--", "set", "Interface", trunk.tap, *marks)
        return self.add_vlan(trunk, name, port.mac_address, 7)

    def settle(self):
        wanted = {port.id for port in self.ports.values()}
        self.eventually(
            "the ports", lambda: wanted <= {each.id for each in self.neutron.ports(status="ACTIVE")}
        )
        for floating in self.floating:
            self.await_floating_ip(floating, "ACTIVE")
        self.masters = {
            router.id: self.await_roles(self.hosts[:2], router.id)[0]
            for kind, router in self.routers.items()
            if KINDS[kind]["is_ha"]
        }
        self.converge()
        self.resolve_underlay()

    def hosts_that_know(self, sender):
        if sender.is_outside:
            return self.hosts
        mac = sender.names[-1]
        return [host for host in self.hosts if self.knows(host, mac)]

    def knows(self, host, mac):
        return self.status_on(host, f"dpagent trace --from {mac} --to {WORLD}")[0] != 2

    def build(self, chance, kinds, *modes):
        self.start_hosts(*modes)
        self.add_groups(chance)
        self.add_outside()
        for number, kind in enumerate(kinds):
            # Routing between subnets differs from SNAT only in a distributed router.
            count = 1 + KINDS[kind]["is_distributed"]
            self.add_tenant(chance, kind, range(2 * number + 1, 2 * number + 1 + count))
        self.settle()

    def try_probes(self, chance, count):
        outsiders = dict.fromkeys(WORLDS, "world")
        seen = self.compare(chance, count, self.senders, self.destinations, outsiders, self.hosts_that_know)
        print(dict(seen))
        assert min(seen["arrived"], seen["lost"]) > count / 10, seen
        return seen

    def test_one_cloud_and_its_remote_groups(self):
        chance = random.Random(0)
        self.build(chance, ["plain"], "dvr_snat", "dvr")
        seen = self.try_probes(chance, 40)
        assert all(
            seen[each] for each in ("translates the source", "translates the destination", "3 hosts")
        ), seen

        names = member, stranger, server = "plain-11", "plain-13", "plain-12"
        web, db = (self.neutron.create_security_group(name=name).id for name in ("web", "db"))
        self.neutron.create_security_group_rule(
            security_group_id=db, direction="ingress", remote_group_id=web
        )
        for name, group in zip(names, (web, self.groups[0], db), strict=True):
            self.neutron.update_port(self.ports[name], security_group_ids=[group])

        def follow(name):
            return self.follow(self.guests[name].host, f"--from 'vm {name}' --to 'vm {server}' --tcp 5432")

        self.eventually("the groups", lambda: f"remote_group: {web}}} of group {db}" in story(follow(member)))
        for name, verdict in ((member, "forwarded"), (stranger, "dropped")):
            traces = follow(name)
            assert [each["verdict"] for each in traces] == ["unknown", verdict], story(traces)
            assert f"{self.ports[server].id} ('vm {server}')" in traces[-1]["reason"]
        assert self.guests[member].connects(self.guests[server], 5432)
        assert not self.guests[stranger].connects(self.guests[server], 5432, seconds=1)

    @pytest.mark.long
    @pytest.mark.timeout(1800)
    @pytest.mark.parametrize(("seed", "kinds", "mode"), [(1, ["ha", "spread"], "dvr")])
    def test_more_clouds(self, seed, kinds, mode):
        chance = random.Random(seed)
        self.build(chance, kinds, "dvr_snat", "dvr_snat", mode)
        seen = self.try_probes(chance, 100)
        for router_id, master in self.masters.items():
            self.eventually("the failover", partial(self.has_handed_over, master, router_id))
        self.settle()
        seen += self.try_probes(chance, 100)
        assert seen["SNAT part"] and seen["3 hosts"], seen
        assert seen["under VLAN tag"] or "ha" not in kinds, seen
