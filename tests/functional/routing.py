"""A site with a router, and ways to see what becomes of a connection."""

import contextlib
import itertools
import json
import socket

from dpagent.lab.waiting import wait_for
from tests.functional.frames import Tap, udp

GATEWAY, FLOATING_A, FLOATING_B, FLOATING_C, WORLD = (f"203.0.113.{last}" for last in (2, 11, 12, 13, 1))
# A connection keeps the translation that it began with.
_source_ports = itertools.count(10_000)


class Session:
    """A TCP connection, kept open."""

    def __init__(self, client, server, address=None, port=5000, server_port=None, seconds=8):
        family = socket.AF_INET6 if ":" in (address or server.address) else socket.AF_INET
        self._client = client.open_socket(family, socket.SOCK_STREAM)
        with server.open_socket(family, socket.SOCK_STREAM) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(("", server_port or port))
            listener.listen()
            listener.settimeout(seconds)
            self._client.settimeout(seconds)
            try:
                self._client.connect((address or server.address, port))
                self._server, (self.seen_as, *_) = listener.accept()
            except OSError:
                self._client.close()
                raise

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._client.close()
        self._server.close()

    def say(self, data):
        """What the server gets of it."""
        self._client.sendall(data)
        self._server.settimeout(20)
        return self._server.recv(1000)

    def carries(self, seconds=8, *, back_first=False):
        """Whether a byte gets there and back."""
        ends = (self._server, self._client) if back_first else (self._client, self._server)
        with contextlib.suppress(OSError):
            for sender, receiver in (ends, ends[::-1]):
                receiver.settimeout(seconds)
                sender.send(b".")
                if not receiver.recv(1):
                    return False
            return True
        return False


def seen_as(*arguments, **options):
    """The source address that the server sees, or the error of the attempt."""
    try:
        with Session(*arguments, **options) as session:
            return session.seen_as
    except OSError as error:
        return type(error)


def passing(scenario, sender, receiver, target):
    """How many of 200 datagrams of 1,000 bytes arrive, sent at once."""
    assert sender.reaches(target)
    neighbour = sender.run("ip", "route", "get", target).split()
    hop = neighbour[2] if neighbour[1] == "via" else target
    frame = udp(
        sender,
        None,
        sport=next(_source_ports),
        dst=target,
        dst_mac=sender.run("ip", "neighbour", "show", hop).split()[4],
    )
    with Tap(sender) as out, Tap(receiver) as listener:
        for _ in range(10):
            for _ in range(20):
                out.send(frame / (b"load" * 243))
            scenario.drain()
        return sum(data.endswith(b"load") and len(data) > 1000 for data in listener.raw_frames())


def tftp_answer_arrives(client, server):
    """The server answers from another port."""
    with contextlib.ExitStack() as stack:
        asking, listening, answering = (
            stack.enter_context(node.open_socket(socket.AF_INET, socket.SOCK_DGRAM))
            for node in (client, server, server)
        )
        listening.bind(("", 69))
        listening.settimeout(10)
        asking.sendto(b"\0\1file\0octet\0", (server.address, 69))
        answering.sendto(b"\0\3\0\1data", listening.recvfrom(100)[1])
        asking.settimeout(2)
        with contextlib.suppress(TimeoutError):
            return asking.recv(100).endswith(b"data")
        return False


class Routing:
    """A mix-in. The router `r` on h1 joins n1 (a, b) and n2 (c) to `world` on the physnet p1."""

    def plan_site(self, c_host="h1"):
        overlay = c_host != "h1"
        self.host = self.create_host("h1", physnets=["p1"], tunnels=overlay)
        if overlay:
            self.create_host(c_host, tunnels=True)
        self.client.create_network("wan", "flat", physnet="p1")
        self.client.create_subnet("wan", "203.0.113.0/24", gateway_ip=WORLD)
        self.client.create_network("n1", "local")
        self.client.create_network("n2", *(("vxlan", 2) if overlay else ("local",)))
        for number in (1, 2):
            self.client.create_subnet(f"n{number}", f"198.18.{number}.0/24", gateway_ip=f"198.18.{number}.1")
        for name, network, host, address in (("a", 1, "h1", 11), ("b", 1, "h1", 12), ("c", 2, c_host, 13)):
            self.client.create_port(name, f"n{network}", host, f"198.18.{network}.{address}")
        gateway = {"network": "wan", "fixed_ips": [GATEWAY]}
        self.router = self.client.create_router(
            "r", "h1", "n1-0", "n2-0", external_gateway=gateway, floating_ips={}
        )

    def boot_site(self):
        guests = self.boot("a", "b", "c")
        for guest in guests:
            guest.ip(f"route add default via {guest.address.rpartition('.')[0]}.1")
        return *guests, self.create_outsider(self.host, "br-p1", "world", WORLD)

    def in_router(self, *command, router="r", host=None):
        return (host or self.host).run("ip", "netns", "exec", f"qrouter-{router}", *command)

    def tables(self, **where):
        """Each table's listing. Its handles change whenever it is written."""
        found = {}
        for entry in json.loads(self.in_router("nft", "--json", "list", "ruleset", **where))["nftables"][1:]:
            [(kind, fields)] = entry.items()
            found.setdefault(fields["name" if kind == "table" else "table"], []).append(entry)
        return found

    def router_state(self, **where):
        addresses = json.loads(self.in_router("ip", "-json", "address", **where))
        devices = {
            each["ifname"]: (
                each["ifindex"],
                each["mtu"],
                sorted(info["local"] for info in each["addr_info"]),
            )
            for each in addresses
        }
        routes = [self.in_router("ip", family, "route", **where) for family in ("-4", "-6")]
        return self.tables(**where), devices, routes

    def router_status(self, router="r", host=None):
        return next(each for each in (host or self.host).agent.status()["routers"] if each["id"] == router)

    def await_router(self, state, **where):
        return wait_for(
            f"the router to be {state}",
            lambda: (found := self.router_status(**where))["state"] == state and found,
            60,
        )
