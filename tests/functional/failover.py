"""Hosts that share an HA router, and ways to cut them off."""

import contextlib
import json

from dpagent.lab.waiting import wait_for
from tests.functional.routing import FLOATING_A, GATEWAY, WORLD, Routing

UNDERLAY, OUTSIDE = "nic1", "nic2"


class Failover(Routing):
    """A mix-in. Its hosts have tunnels and the physnet p1."""

    def ha_state(self, host, router="r"):
        return next(
            (each.get("ha_state") for each in host.agent.status()["routers"] if each["id"] == router), None
        )

    def holders(self, hosts, router="r"):
        """Those that have the router's addresses, whether or not an agent runs."""

        def holds(host):
            listing = host.attempt("ip", "-netns", f"qrouter-{router}", "-json", "-4", "address").stdout
            return any(each["ifname"].startswith("qr-") for each in json.loads(listing or "[]") if each)

        return [host for host in hosts if holds(host)]

    def daemons(self, host, name, router="r"):
        """The pids of those in the router's namespace on this host."""
        inside = host.attempt("ip", "netns", "pids", f"qrouter-{router}").stdout.split()
        found = host.attempt("pgrep", "--full", f"^[^ ]*{name} (--vrrp|-d)").stdout.split()
        return [pid for pid in found if pid in inside]

    def await_roles(self, hosts, router="r"):
        """Returns the master, and then the standbys."""

        def roles():
            states = {host: self.ha_state(host, router) for host in hosts}
            is_settled = sorted(map(str, states.values())) == ["active", *["standby"] * (len(hosts) - 1)]
            return is_settled and sorted(hosts, key=states.get)

        return wait_for("one master and its standbys", roles, 90, 0.1)

    def await_holder(self, host, among, router="r"):
        wait_for(
            f"{host.name} alone to be the master", lambda: self.holders(among, router) == [host], 60, 0.05
        )

    @contextlib.contextmanager
    def cut(self, host, *nics):
        host.ip(*(f"link set {nic} down" for nic in nics or (UNDERLAY, OUTSIDE)))
        yield
        host.ip(*(f"link set {nic} up" for nic in nics or (UNDERLAY, OUTSIDE)))

    def plan_ha_site(self, count=2):
        """The router `r` on the first hosts joins n1, where `a` and `b` are on `far`, to `world`."""
        self.hosts = [self.create_host(f"h{n}", tunnels=True, physnets=["p1"]) for n in range(1, count + 1)]
        self.host, self.far = self.hosts[0], self.create_host("far", tunnels=True, physnets=["p1"])
        self.client.create_network("wan", "flat", physnet="p1")
        self.client.create_subnet("wan", "203.0.113.0/24", gateway_ip=WORLD)
        self.client.create_network("sync", "vxlan", 9)
        self.client.create_network("n1", "vxlan", 1)
        self.client.create_subnet("n1", "198.18.1.0/24", gateway_ip="198.18.1.1")
        for name, number in (("a", 11), ("b", 12)):
            self.client.create_port(name, "n1", "far", f"198.18.1.{number}")
        self.router = self.client.model["routers"]["r"] = {
            "hosts": [host.name for host in self.hosts],
            "ha_network": "sync",
            "interfaces": ["n1-0"],
            "external_gateway": {"network": "wan", "fixed_ips": [GATEWAY]},
            "floating_ips": {FLOATING_A: "a"},
        }

    def boot_ha_site(self):
        world = self.create_outsider(self.far, "br-p1", "world", WORLD)
        guests = self.boot("a", "b")
        for guest in guests:
            guest.ip("route add default via 198.18.1.1")
        assert guests[1].reaches(world, seconds=30)
        return *guests, world

    def await_copies(self, host, count, router="r"):
        """Of the established connections to port 5000."""

        def copies():
            listing = host.run("ip", "netns", "exec", f"qrouter-{router}", "conntrack", "-L", "-p", "tcp")
            return sum("ESTABLISHED" in line and "dport=5000 " in line for line in listing.splitlines())

        wait_for(f"{host.name} to know the connections", lambda: copies() >= count)
