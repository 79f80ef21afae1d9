"""Random changes through Neutron's API, mixed with faults and with partitions from the broker."""

import itertools

import pytest

from dpagent.lab.cloud import BROKER_PORT
from tests.functional.faults import FORBIDDEN_PORT, Faults
from tests.functional.neutron.test_routers import RouterScenario
from tests.functional.routing import WORLD

CHURN = [f"x{number}" for number in range(4)]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(4 if metafunc.config.getoption("long") else 1))


class TestChaos(Faults, RouterScenario):
    def give_a_small_disk_and_start(self, *extensions, **options):
        host = self.add_host(start=False, tunnels=True, **options)
        host.agent.options["DEFAULT"]["services"] = "l2,dhcp,l3"
        self.switch_on(host, *extensions)
        self.give_a_small_disk(host)
        host.agent.start()
        self.await_connection(host)
        return host

    def build(self, seed):
        self.prepare(seed)
        self.hosts = [self.give_a_small_disk_and_start("qos", physnets=["p1"]) for _ in range(2)]
        here, there = self.hosts
        self.add_external_network()
        self.network = self.add_network(dhcp_on=there, cidr="198.18.1.0/24")
        self.add_router(here, self.network)
        self.steady, self.churning = (self.neutron.create_security_group(name=name) for name in "sc")
        self.allow(self.steady, protocol="icmp")
        self.rules, self.marks = [], itertools.count(1)
        self.cables = {
            name: [each.add_guest(name, "02:00:00:00:00:01").tap for each in self.hosts] for name in CHURN
        }
        guests = [
            self.add_server(name, self.network, host, security_group_ids=[self.steady.id])
            for name, host in zip("abc", (here, here, there), strict=True)
        ]
        guests[0].ip("route add default via 198.18.1.1")
        return *guests, self.create_outsider(here, "br-p1", "world", WORLD)

    def allow(self, group, port=None, **fields):
        ports = {"port_range_min": port, "port_range_max": port} if port else {}
        return self.neutron.create_security_group_rule(
            security_group_id=group.id, direction="ingress", **ports, **fields
        )

    def change(self):
        chance, name = self.chance, self.chance.choice(CHURN)
        groups = [each.id for each in chance.sample([self.steady, self.churning], chance.randrange(3))]
        if name not in self.ports:
            side = chance.randrange(2)
            port = self.add_port(name, self.network, self.hosts[side], security_group_ids=groups)
            self.hosts[side].plug(self.cables[name][side], port.id)
        elif (kind := chance.randrange(4)) == 0:
            self.neutron.delete_port(self.ports.pop(name))
            for host, tap in zip(self.hosts, self.cables[name], strict=True):
                host.switch.vsctl("--if-exists", "del-port", tap)
        elif kind == 1:
            self.neutron.update_port(self.ports[name], security_group_ids=groups)
        elif kind == 2 and self.rules:
            self.neutron.delete_security_group_rule(self.rules.pop())
        else:
            remote = chance.choice([self.steady, self.churning]).id
            self.rules.append(
                self.allow(self.churning, next(self.marks), protocol="tcp", remote_group_id=remote)
            )

    def gentle_faults(self):
        return super().gentle_faults() + [self.partition] * 3

    def partition(self, host):
        """It lasts until the burst's end, and is either silent or resets the connections."""
        verdict = self.chance.choice(["drop", "reject with tcp reset"])
        chain = f"chain out {{ type filter hook output priority 0; tcp dport {BROKER_PORT} {verdict}; }}"
        host.run("nft", "-f", "-", feed=f"table inet partition {{\n{chain}\n}}")

    def heal(self):
        # The server pushes after it has answered. These come last, so when they are in, all before them is.
        mark = next(self.marks)
        pairs = [{"ip_address": f"198.19.0.{mark}"}]
        self.neutron.update_port(self.ports["c"], allowed_address_pairs=pairs)
        self.allow(self.steady, 20_000 + mark, protocol="tcp", remote_group_id=self.steady.id)
        for host in self.hosts:
            host.attempt("nft", "delete table inet partition")
        for host in self.hosts:
            self.await_source(host)
            self.eventually(
                "the last changes",
                lambda host=host: all(
                    text in "".join(host.switch.flows("br-int"))
                    for text in (f"tp_dst={20_000 + mark} ", f"nw_src=198.19.0.{mark} ")
                ),
            )
        super().heal()

    def await_source(self, host):
        self.await_connection(host)
        host.agent.converge()

    @pytest.mark.long
    def test_nothing_forbidden_passes_and_no_change_is_missed(self, seed, request):
        a, b, c, world = self.build(seed)
        with self.probing_in_vain(a, b, lambda: self.allow(self.steady, FORBIDDEN_PORT, protocol="udp")):
            for number in range(5 if request.config.getoption("long") else 1):
                self.partition(self.chance.choice(self.hosts))
                self.burst(number, (a, b), (a, world))
                assert a.reaches(c, seconds=20)
