"""`dpagent trace` against real packets, on random sites with every kind of router."""

import itertools
import random
import re
import shlex
from functools import partial

import pytest

from dpagent.lab.waiting import wait_for
from tests.functional.base import Scenario
from tests.functional.extensions.base import WithExtensions
from tests.functional.failover import Failover
from tests.functional.routing import FLOATING_A, FLOATING_C, GATEWAY, WORLD
from tests.functional.tracing import FAR_AWAY, FAR_AWAY6, WORLD6, WORLDS, Sender, Tracing, random_rules, story
from tests.functional.vlans import WithVlans

GROUPS = ["g0", "g1", "g2"]
VIRTUAL = "198.18.1.50"
ON_BOTH = {"hosts": ["e1", "e2"], "ha_network": "sync"}
KINDS = {
    "plain": {"host": "e1"},
    "ha": ON_BOTH,
    "spread": {"host": "e2", "distributed": True},
    "spread-ha": ON_BOTH | {"distributed": True},
}


class Site(Tracing, WithVlans, Failover, WithExtensions, Scenario):
    def plan(self, chance, kinds, hosts):
        """Each router has two networks with three guests. The last host has no way to the outside."""
        client = self.client
        for name in hosts:
            host = self.create_host(
                name, tunnels=True, physnets=["p2"] if name == hosts[-1] else ["p1", "p2"]
            )
            self.switch_on(host, "port_forwarding", "fwaas")
        client.create_network("wan", "flat", physnet="p1")
        client.create_subnet("wan", "203.0.113.0/24", gateway_ip=WORLD)
        client.create_subnet("wan", "2001:db8:ffff::/64", gateway_ip=WORLD6)
        client.create_network("sync", "vxlan", 99)
        client.model["extensions"] = {"port_forwarding": {"rules": {}}, "fwaas": {"groups": {}}}
        self.destinations = [*WORLDS, "203.0.113.250"]
        for number, kind in enumerate(kinds, 1):
            self.plan_router(chance, number, kind, hosts)
        subport = client.port("vm11")
        client.create_port("trunk", "n3", subport["host"], "198.18.3.30", "2001:db8:3::30")
        client.port("trunk")["sub_ports"] = [{"port": "vm11", "segmentation_id": 7}]
        for port in client.model["ports"].values():
            self.destinations += port["fixed_ips"]
        self.shuffle_groups(chance)

    def plan_router(self, chance, number, kind, hosts):
        client, networks = self.client, (2 * number, 2 * number + 1)
        for n in networks:
            # A machine that the model does not know is on n2.
            segment = "vlan" if n == 2 else chance.choice(["vlan", "vxlan", "vxlan", "geneve"])
            client.create_network(f"n{n}", segment, n, "p2" if segment == "vlan" else None)
            client.create_subnet(f"n{n}", f"198.18.{n}.0/24", gateway_ip=f"198.18.{n}.1")
            client.create_subnet(f"n{n}", f"2001:db8:{n}::/64", gateway_ip=f"2001:db8:{n}::1")
        names, places = [f"vm{number}{each}" for each in range(3)], chance.sample(hosts, 3)
        for last, name, n, host in zip(
            itertools.count(11), names, (*networks, chance.choice(networks)), places
        ):
            client.create_port(name, f"n{n}", host, f"198.18.{n}.{last}", f"2001:db8:{n}::{last}")
        own, *floating, spare = (f"203.0.113.{10 * number + each}" for each in range(4))
        gateway = {"network": "wan", "fixed_ips": [own, f"2001:db8:ffff::{10 * number}"]}
        client.model["routers"][kind] = KINDS[kind] | {
            "interfaces": [f"n{n}-{each}" for n in networks for each in (0, 1)],
            "external_gateway": gateway | {"enable_snat": chance.random() < 0.8},
            "floating_ips": dict(zip(floating, names, strict=False)),
        }
        sections = client.model["extensions"]
        for name, outer, inner in (("own", own, 2222), ("spare", spare, 80)):
            forward = {"external_ip": outer, "protocol": "tcp", "external_port": inner, "internal_port": 22}
            sections["port_forwarding"]["rules"][f"{kind}-{name}"] = forward | {
                "router": kind,
                "port": names[2],
            }
        if chance.random() < 0.5:
            rules = [{"action": "deny", "protocol": "udp", "destination_port": 53}, {"action": "allow"}]
            sections["fwaas"]["groups"][kind] = {"routers": [kind], "rules": rules}
        self.destinations += [*floating, *floating, own, spare, f"198.18.{networks[1]}.99"]

    def shuffle_groups(self, chance):
        for name in GROUPS:
            self.client.create_security_group(name, *random_rules(chance, GROUPS), stateful=name != "g2")
        for port in self.client.model["ports"].values():
            port["security_groups"] = chance.choice(
                [None, ["g0"], ["g1"], ["g2"], ["g0", "g1"], ["g0", "g1"]]
            )

    def boot_all(self):
        ports, hosts = self.client.model["ports"], self.lab.hosts
        self.apply()
        host = hosts[ports["trunk"]["host"]]
        trunk = self.add_trunk_guest(host, "trunk", ports["trunk"]["mac_address"])
        self.add_vlan(trunk, "vm11", ports["vm11"]["mac_address"], 7)
        host.plug(trunk.tap, "trunk")
        self.senders = []
        for name, port in ports.items():
            guest = self.guests.get(name) or self.create_guest(name, configure=False)
            self.address_guest(guest, *port["fixed_ips"])
            names = [name, port["mac_address"], port["fixed_ips"][0]]
            self.senders.append(Sender(names, port["fixed_ips"], partial(getattr, guest, "netns")))
        world = self.create_outsider(hosts["e2"], "br-p1", "world", WORLD)
        world.configure(f"{WORLD6}/64", f"{FAR_AWAY}/32", f"{FAR_AWAY6}/128")
        for kind, router in self.client.model["routers"].items():
            own = router["external_gateway"]["fixed_ips"]
            for n in {int(name[1]) for name in router["interfaces"]}:
                world.ip(
                    f"route add 198.18.{n}.0/24 via {own[0]}", f"route add 2001:db8:{n}::/64 via {own[1]}"
                )
            self.senders.append(Sender([f"gateway:{kind}", own[0]], own, partial(self.namespace_of, kind)))
        plc = self.create_outsider(hosts["e2"], "br-p2", "plc", vlan=2)
        self.address_guest(plc, "198.18.2.200", "2001:db8:2::200")
        self.outsiders = dict.fromkeys(WORLDS, "world") | {"198.18.2.200": "plc", "2001:db8:2::200": "plc"}
        self.destinations += ["198.18.2.200", "2001:db8:2::200"]
        for guest, addresses in (
            (world, [WORLD, WORLD6]),
            (world, [FAR_AWAY, FAR_AWAY6]),
            (plc, ["198.18.2.200", "2001:db8:2::200"]),
        ):
            self.senders.append(Sender([], addresses, partial(getattr, guest, "netns"), is_outside=True))
        self.resolve_underlay()
        self.settle()

    def address_guest(self, guest, v4, v6):
        n = v4.split(".")[2]
        guest.configure(f"{v4}/24", f"{v6}/64")
        guest.ip(f"route replace default via 198.18.{n}.1", f"route replace ::/0 via 2001:db8:{n}::1")

    def master_of(self, kind):
        router, hosts = self.client.model["routers"][kind], self.lab.hosts
        return hosts[router["host"]] if "host" in router else self.masters[kind]

    def namespace_of(self, kind):
        return self.master_of(kind).path(f"/run/netns/{'snat' if 'spread' in kind else 'qrouter'}-{kind}")

    def settle(self):
        self.converge()
        pair = [self.lab.hosts[name] for name in ON_BOTH["hosts"]]
        kinds = [kind for kind in self.client.model["routers"] if "ha" in kind]
        self.masters = {kind: self.await_roles(pair, kind)[0] for kind in kinds}

    def try_probes(self, chance, count):
        return self.compare(chance, count, self.senders, self.destinations, self.outsiders)


class TestAgainstRealPackets(Site):
    def play(self, seed, kinds, hosts, probes):
        chance = random.Random(seed)
        self.plan(chance, kinds, hosts)
        self.boot_all()
        seen = self.try_probes(chance, probes)

        for kind, master in self.masters.items():
            wait_for("the failover", partial(self.has_handed_over, master, kind))
        self.shuffle_groups(chance)
        unplugged, disabled = chance.sample(sorted(self.client.model["ports"].keys() - {"trunk", "vm11"}), 2)
        self.guests[unplugged].host.unplug(self.guests[unplugged].tap)
        self.client.port(disabled)["admin_state_up"] = False
        self.apply()
        self.settle()
        seen += self.try_probes(chance, probes)
        print(dict(seen))
        assert min(seen["arrived"], seen["lost"]) > probes / 3, seen
        return seen

    def test_one_site(self):
        seen = self.play(0, ["ha", "spread"], ["e1", "e2", "inner"], 60)
        assert len(seen) >= 17, seen

    @pytest.mark.long
    @pytest.mark.timeout(900)
    @pytest.mark.parametrize("seed", [1, 2])
    def test_more_sites(self, seed):
        kinds = random.Random(seed).sample(list(KINDS), 4)
        assert self.play(seed, kinds, ["e1", "e2", "h1", "inner"], 150)["3 hosts"]


class TestCases(Tracing, Failover, Scenario):
    def ending(self, host, arguments):
        last = self.follow(host, arguments)[-1]
        return f"{last['verdict']} on {last['host']}: {last['reason']}"

    def test_printed_commands_dhcp_choices_and_faults(self):
        self.plan_site(c_host="h2")
        h1, h2, client = self.host, self.lab.hosts["h2"], self.client
        client.create_security_group("closed")
        client.port("c")["security_groups"] = ["closed"]
        client.model["networks"]["n2"]["subnets"]["n2-0"]["dhcp_servers"] = {"h1": "198.18.2.2"}
        for name in "ab":
            client.port(name)["allowed_address_pairs"] = [{"ip_address": VIRTUAL}]
        self.router["floating_ips"] = {FLOATING_A: "a", FLOATING_C: "c"}
        hops = ("198.18.1.11", "198.18.1.12")
        self.router["routes"] = [{"destination": "198.19.1.0/24", "nexthop": hop} for hop in hops]
        self.router["routes"].append({"destination": "198.19.2.0/24", "nexthop": "203.0.113.3"})
        back = [{"destination": "198.19.2.0/24", "nexthop": GATEWAY}]
        client.create_router(
            "back", "h1", external_gateway={"network": "wan", "fixed_ips": ["203.0.113.3"]}, routes=back
        )
        a, b, c, _ = self.boot_site()
        self.check_printed_commands(h1, h2)
        self.check_dhcp(h1, h2, c)
        self.check_choices(h2, a)
        self.check_bad_input(h1)
        self.check_faults(h1, b)

    def check_printed_commands(self, h1, h2):
        """Each is cut out of the text, and given to the real command on the host that the text names."""
        host, words, told = h2, ["trace", "--from", WORLD, "--to", "c", "--tcp", "22"], []
        for _ in range(3):
            result = host.agent.command(*words)
            told.append((host.name, result.returncode, "Dropped" in result.stdout))
            if onward := re.search(r"on host (\w+):\n  dpagent (.*)\n", result.stdout):
                host, words = self.lab.hosts[onward[1]], shlex.split(onward[2])
        assert told == [("h2", 0, False), ("h1", 0, False), ("h2", 1, True)]
        assert f"port_range_max: 22, remote_ip_prefix: {WORLD}/32}} to group closed" in result.stdout
        elsewhere = self.trace_on(h2, "dpagent trace --from a --to b")
        assert (elsewhere["verdict"], elsewhere["next"]) == (
            "unknown",
            {"host": "h1", "command": "dpagent trace --from a --to b"},
        )
        # On a host that it is not meant for, a command points to the right one.
        onward = self.trace_on(h1, "dpagent trace --from a --to c")["next"]
        assert self.trace_on(h1, onward["command"])["next"]["host"] == "h2"

    def check_dhcp(self, h1, h2, c):
        assert self.ending(h1, "--from c --to 255.255.255.255 --udp 67") == (
            f"forwarded on h1: the DHCP server of segment n2 has {c.address} for {c.mac}"
        )
        assert self.ending(h2, "--from c --to 198.18.2.2 --udp 67").startswith("forwarded on h1")
        assert [each["verdict"] for each in self.follow(h1, "--from 198.18.2.2 --to c --udp 68")] == [
            "forwarded"
        ] * 2
        assert c.lease()["ip"] == "198.18.2.13"
        assert "dropped on h2: no egress rule" in self.ending(
            h2, "--from c --to 198.18.2.2 --udp 67 --source-port 9"
        )
        assert self.ending(h1, "--from a --to 255.255.255.255 --udp 67") == (
            "dropped on h1: segment n1 has no DHCP server on any host"
        )
        assert self.ending(h1, "--from a --to b --udp 68") == "dropped on h1: port a may not send this"
        assert "it is flooded to" in self.ending(h1, "--from a --to 198.18.1.255 --udp 9")

    def check_choices(self, h2, a):
        for arguments, words in {
            "--from 198.18.1.1 --to a": "forwarded on h1: it is delivered to port a",
            f"--from r --to {WORLD}": "forwarded on h1: it leaves by physnet p1",
            "--from 198.18.2.1 --to c": "dropped on h2: no ingress rule",
            f"--from {WORLD} --to {GATEWAY}": "forwarded on h1: it is for the router itself",
            f"--from {WORLD} --to 203.0.113.99": "dropped on h1: it is for 203.0.113.99, which no port has",
            "--from a --to 198.18.2.99": "dropped on h1: it is for 198.18.2.99, which no port has",
            "--from a --to b --source 198.18.1.99": "dropped on h1: port a may not send this",
            f"--from a --to b --source {VIRTUAL}": "forwarded on h1: it is delivered to port b",
            f"--from r --to {VIRTUAL}": f"unknown on h1: only the guests know who has {VIRTUAL}",
            f"--from r --to {VIRTUAL} --via b": "forwarded on h1: it is delivered to port b",
            "--from a --to 198.19.1.1": "unknown on h1: the kernel spreads such packets",
            "--from a --to 198.19.1.1 --via b": "unknown on h1: 198.19.1.1 is not this port's address",
            "--from b --to 198.19.2.1": "dropped on h1: the source, 203.0.113.2, is the router's own",
            f"--from {FAR_AWAY} --to 198.19.2.1 --via gateway:r": "dropped on h1: it has been here before",
        }.items():
            assert self.ending(h2, arguments).startswith(words), story(self.follow(h2, arguments))
        assert self.in_router("ping", "-c", 1, "-w", 10, a.address)

    def check_bad_input(self, h1):
        for arguments, words in {
            "--from nobody --to a": "--from takes a port or an IP address",
            f"--from {VIRTUAL} --to c": "port a and port b may each have",
            "--from 198.18.1.99 --to a --source 2001:db8::1": "can't send to",
            f"--from {FAR_AWAY} --to 198.19.9.9": "is on no network of the model",
            "--from a --to 224.0.0.1": "nor a broadcast",
            "--from a --to b --source-port 1": "needs --tcp or --udp",
            "--from a --to b --arriving colour=red": "can't have 'colour'",
            f"--from {WORLD} --to {GATEWAY} --arriving segment=gone": "no segment 'gone'",
            f"--from {WORLD} --to 198.18.2.1 --arriving segment=n2": "needs the peer",
        }.items():
            status, text = self.status_on(h1, f"dpagent trace {arguments}")
            assert (status, words in text) == (2, True), (arguments, text)

    def check_faults(self, h1, b):
        b.ip("link set eth0 down")
        wait_for("the link", lambda: "of port b has no carrier" in self.ending(h1, "--from a --to b"))
        self.in_router("ip", "route", "add", WORLD, "via", b.address)
        assert "unknown on h1: its namespace is" in self.ending(h1, f"--from {WORLD} --to a")
