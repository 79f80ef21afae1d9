"""The metadata proxy, in front of a stub of Nova that checks the signature."""

import contextlib
import hmac
import http.server
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_interface

import pytest

from dpagent.lab.cloud import METADATA_ADDRESS, METADATA_ADDRESS_V6, PROJECT
from tests.functional.neutron.test_routers import RouterScenario

SECRET = "not so secret"


class Nova(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        [instance], [signature] = (self.headers.get_all(f"X-Instance-ID{end}") for end in ("", "-Signature"))
        is_signed = signature == hmac.new(SECRET.encode(), instance.encode(), "sha256").hexdigest()
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        answer = json.dumps({"path": self.path, "headers": dict(self.headers), "body": body}).encode()
        self.send_response(200 if is_signed else 403)
        self.end_headers()
        self.wfile.write(answer)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def nova_on(host):
    with host.entered():
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 8775), Nova)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server:
        yield
        server.shutdown()


def ask(guest, request="GET /latest HTTP/1.1\r\nHost: x\r\n\r\n", seconds=8, target=(METADATA_ADDRESS, 80)):
    """The status and the body, or None if nobody answers."""
    family = socket.AF_INET6 if ":" in target[0] else socket.AF_INET
    with guest.open_socket(family, socket.SOCK_STREAM) as client, contextlib.suppress(OSError):
        client.settimeout(seconds)
        client.connect(target)
        client.sendall(request.encode())
        head, _, body = client.makefile("rb").read().partition(b"\r\n\r\n")
        return int(head.split()[1]), body
    return None


def identity(guest, *request, **options):
    status, body = ask(guest, *request, **options)
    assert status == 200
    return json.loads(body)["headers"]["X-Instance-ID"]


class TestMetadata(RouterScenario):
    def add_instance(self, name, network, address):
        guest = self.add_server(
            name, network, self.host, lease=True, device_id=f"vm-{name}", fixed_ips=[{"ip_address": address}]
        )
        routes = guest.lease()["staticroutes"].split()
        guest.ip(f"route replace {METADATA_ADDRESS} via {routes[routes.index(f'{METADATA_ADDRESS}/32') + 1]}")
        return guest

    def test_a_metadata_network_serves_the_other_networks_of_its_router(self):
        self.host = self.add_router_host(
            metadata_proxy_shared_secret=SECRET,
            enable_metadata_proxy=False,
            enable_isolated_metadata=True,
            enable_metadata_network=True,
        )
        self.add_external_network()
        cidr = str(ip_interface(f"{METADATA_ADDRESS}/24").network)
        own, aside = self.add_network(), self.add_network(dhcp_on=self.host, cidr=cidr)
        self.add_router(self.host, own, aside)
        guest = self.add_server("a", own, self.host, device_id="vm-a")
        guest.ip("route add default via 198.51.100.1")
        with nova_on(self.host):
            self.eventually("an answer", lambda: ask(guest, seconds=1))
            assert identity(guest) == "vm-a"

    def test_each_guest_gets_only_its_own_through_routers_and_dhcp(self):
        self.host = self.add_router_host(metadata_proxy_shared_secret=SECRET, enable_isolated_metadata=True)
        self.add_external_network()
        routed, isolated = (self.add_network(dhcp_on=self.host) for _ in range(2))
        router = self.add_router(self.host, routed)
        a, b = (
            self.add_instance(name, routed, f"198.51.100.{last}") for name, last in (("a", 11), ("b", 12))
        )
        twin = self.add_instance("twin", isolated, a.address)
        assert "via 198.51.100.1 " in a.run("ip", "route", "get", METADATA_ADDRESS)
        assert ask(a)[0] == 502
        assert "Nova at 127.0.0.1:8775 fails" in self.host.agent.status()["warnings"][0]

        with nova_on(self.host):
            assert [identity(guest) for guest in (a, b, twin)] == ["vm-a", "vm-b", "vm-twin"]
            forged = "X-Instance-ID: vm-b\r\nX_Instance_ID: vm-b\r\nX-Metadata-Provider: x\r\n"
            forged += f"X-Forwarded-For: {b.address}"
            _, body = ask(
                a, f"POST /password?x=1 HTTP/1.1\r\nHost: x\r\n{forged}\r\nContent-Length: 2\r\n\r\nhi"
            )
            seen = json.loads(body)
            assert (seen["path"], seen["body"]) == ("/password?x=1", "hi")
            assert {
                name: value
                for name, value in seen["headers"].items()
                if name[0] in "xX" and "Sig" not in name
            } == {
                "X-Forwarded-For": a.address,
                "X-Instance-ID": "vm-a",
                "X-Tenant-ID": PROJECT,
            }

            world = self.create_outsider(self.host, "br-p1", "world", "203.0.113.1")
            world.ip(f"route add {METADATA_ADDRESS} via {self.gateway}")
            assert world.reaches(self.gateway)
            assert ask(world, seconds=1) is None

            assert ask(a, f"GET /{'x' * 9000} HTTP/1.1\r\nHost: x\r\n\r\n")[0] == 431
            assert (
                ask(a, f"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 70000\r\n\r\n{'x' * 70000}")[0] == 413
            )
            assert ask(a, "nonsense\r\n\r\n")[0] == 400
            assert any(ask(a)[0] == 429 for _ in range(5000))
            assert identity(b) == "vm-b"

            self.neutron.update_port(self.ports["b"], device_id="vm-b\r\nX-Tenant-ID: other")
            self.eventually("the refusal", lambda: ask(b)[0] == 404)

            self.host.agent.options["DEFAULT"]["force_metadata"] = True
            limits = {"rate_limit_enabled": True, "base_query_rate_limit": 2, "base_window_duration": 3600}
            self.host.agent.options["metadata_rate_limiting"] = limits
            self.host.agent.kill_and_restart()
            assert [identity(guest) for guest in (a, twin)] == ["vm-a", "vm-twin"]
            assert [ask(guest)[0] for guest in (a, a, twin)] == [200, 429, 200]
            assert f"port {self.ports['a'].id} asks for metadata too often" in str(self.host.agent.status())
            assert f"{METADATA_ADDRESS}/32 198.51.100.2" in a.lease()["staticroutes"]
        assert f"qrouter-{router.id}" in self.host.namespaces()

    def test_ipv6_guests_get_theirs_and_one_that_asks_during_a_restart_gets_it_late(self):
        options = {"enable_isolated_metadata": True, "metadata_address_v6": METADATA_ADDRESS_V6}
        self.host = self.add_router_host(metadata_proxy_shared_secret=SECRET, **options)
        routed, isolated = (self.add_network(dhcp_on=self.host) for _ in range(2))
        for network in (routed, isolated):
            self.cloud.create("subnet", network_id=network.id, cidr="2001:db8::/64", ip_version=6)
        self.add_router(self.host, routed, external=False)
        a, twin = (
            self.add_instance("a", routed, "198.51.100.11"),
            self.add_instance("twin", isolated, "198.51.100.11"),
        )

        def over_ipv6(guest):
            with guest.entered():
                return {"target": (METADATA_ADDRESS_V6, 80, 0, socket.if_nametoindex("eth0"))}

        with nova_on(self.host):
            for guest in (a, twin):
                self.eventually("an answer over IPv6", lambda guest=guest: ask(guest, **over_ipv6(guest)))
                assert identity(guest, **over_ipv6(guest)) == f"vm-{guest.name}"

            self.host.agent.stop()
            ways = [(guest, options) for guest in (a, twin) for options in ({}, over_ipv6(guest))]
            for guest, options in ways:
                target = options.get("target", (METADATA_ADDRESS, 80))
                with guest.open_socket(
                    socket.AF_INET6 if options else socket.AF_INET, socket.SOCK_STREAM
                ) as client:
                    client.settimeout(0.5)
                    with pytest.raises(TimeoutError):
                        client.connect(target)
            with ThreadPoolExecutor(len(ways)) as threads:
                waiting = [threads.submit(identity, guest, seconds=120, **options) for guest, options in ways]
                self.host.agent.start()
                assert [each.result() for each in waiting] == ["vm-a", "vm-a", "vm-twin", "vm-twin"]
