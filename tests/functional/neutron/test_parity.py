"""The same cloud, once on Neutron's agents and once on ours: guests see the same, or the docs say why not."""

import contextlib
import re
from ipaddress import ip_address
from pathlib import Path

import pytest
from openstack.exceptions import ConflictException

from dpagent.lab.waiting import wait_for
from tests.functional.neutron import observing
from tests.functional.neutron.routed import RoutedScenario
from tests.functional.neutron.test_routers import RouterScenario
from tests.functional.routing import FLOATING_A, GATEWAY, WORLD
from tests.lab.stock import StockAgents

PAGE = Path(__file__).parents[3] / "docs/differences.md"
SERVER, INNER_MAC = "198.18.1.2", "fa:16:3e:00:01:01"
PROFILES = {
    "defaults": {},
    "changed": {
        "dns_domain": "agents.test",
        "dhcp_lease_duration": 600,
        "dhcp_renewal_time": 100,
        "dhcp_rebinding_time": 200,
        "dhcp_broadcast_reply": True,
        "dnsmasq_txt_record": "cloud.test,hello",
        "dnsmasq_enable_addr6_list": True,
        "min_rtr_adv_interval": 10,
        "max_rtr_adv_interval": 40,
        "ipv6_gateway": "fe80::1",
    },
    "no domain and no end": {"dns_domain": "", "dhcp_lease_duration": -1},
}
EXTRA_OPTIONS = [
    *(("tag:!ipxe,67", "undionly.kpxe", 4), ("tag:ipxe,67", "http://192.0.2.9/boot.ipxe", 4)),
    *(("66", "192.0.2.9", 4), ("150", "192.0.2.9", 4), ("server-ip-address", "192.0.2.9", 4)),
    *(
        ("time-offset", "-18000", 4),
        ("sip-server", "192.0.2.5", 4),
        ("T1", "60", 4),
        ("108", "00:00:07:08", 4),
    ),
    *(("ntp-server", "192.0.2.6,192.0.2.7", 4), ("domain-search", "a.test,b.test", 4), ("mtu", "1300", 4)),
    *(
        ("tag:!ipxe6,59", "tftp://[2001:db8::9]/ipxe.efi", 6),
        ("tag:ipxe6,59", "http://[2001:db8::9]/boot", 6),
    ),
]


class TestParity(RoutedScenario, RouterScenario):
    def start_agents(self, is_stock, options):
        host = self.host = self.add_host(start=False, tunnels=True, physnets=["p1", "rack1"])
        host.agent.options["DEFAULT"] |= {"services": "l2,dhcp,l3", **options}
        if is_stock:
            self.stock.append(StockAgents(host, self.cloud.venv, use_veth=True, more=options))
            self.stock[-1].start("openvswitch", "dhcp", "l3")
        else:
            host.agent.start()
        self.cloud.await_agents(host.name, 3)

    def add_subnet(self, network, cidr, **fields):
        version = 6 if ":" in cidr else 4
        return self.cloud.create("subnet", network_id=network.id, cidr=cidr, ip_version=version, **fields)

    def add_guest_at(self, name, network, number, *addresses, **fields):
        fixed = [{"ip_address": each} for each in addresses]
        fields |= {"mac_address": f"fa:16:3e:00:00:{number}", "is_port_security_enabled": False}
        return self.add_server(name, network, self.host, fixed_ips=fixed, **fields)

    def reserve_dhcp_port(self, network, *addresses):
        """The agent would otherwise pick its addresses at random."""
        fixed = [{"ip_address": each} for each in addresses]
        owner = {"device_owner": "network:dhcp", "device_id": "reserved_dhcp_port"}
        mac = "fa:16:3e:00:02:02"
        self.cloud.create("port", network_id=network.id, fixed_ips=fixed, mac_address=mac, **owner)

    def build_networks(self):
        self.add_external_network()
        self.plain = self.neutron.create_network(dns_domain="external.test.")
        route = {"destination": "192.0.2.0/25", "nexthop": "198.18.1.9"}
        subnets = [
            self.add_subnet(self.plain, "198.18.1.0/24", host_routes=[route]),
            self.add_subnet(self.plain, "198.18.2.0/24", dns_nameservers=["192.0.2.53"], gateway_ip=None),
        ]
        for number, mode in enumerate(("dhcpv6-stateful", "slaac"), 1):
            modes = {
                "ipv6_ra_mode": mode,
                "ipv6_address_mode": mode,
                "dns_nameservers": [f"2001:db8::{number}"],
            }
            subnets.append(self.add_subnet(self.plain, f"2001:db8:{number}::/64", **modes))
        self.reserve_dhcp_port(self.plain, SERVER, "198.18.2.2", "2001:db8:1::2")
        return subnets

    def build_routed_network(self, segments):
        near = self.add_subnet(self.routed, "198.18.5.0/24", segment_id=segments[0], enable_dhcp=False)
        self.reserve_dhcp_port(self.routed, "198.18.5.2")
        self.neutron.update_subnet(near["id"], is_dhcp_enabled=True)
        self.add_subnet(self.routed, "198.18.6.0/24", segment_id=segments[1])
        self.cloud.create("port", network_id=self.routed.id, fixed_ips=[{"ip_address": "198.18.6.11"}])

        def add_guest_once_the_host_is_mapped():
            with contextlib.suppress(ConflictException):
                return self.add_guest_at("racked", self.routed, 14, "198.18.5.11")

        self.eventually("the server to map the host to its segment", add_guest_once_the_host_is_mapped)

    def build_router_and_guests(self, subnets):
        gateway = {"network_id": self.external.id, "external_fixed_ips": [{"ip_address": GATEWAY}]}
        self.router = self.neutron.create_router(external_gateway_info=gateway)
        own = [
            {"subnet_id": each["id"], "ip_address": each["gateway_ip"]} for each in (subnets[0], subnets[2])
        ]
        port = self.cloud.create(
            "port",
            network_id=self.plain.id,
            fixed_ips=own,
            mac_address=INNER_MAC,
            device_owner="network:router_interface",
        )
        self.neutron.add_interface_to_router(self.router, port=port["id"])
        self.neutron.add_interface_to_router(self.router, subnet=subnets[3]["id"])

        extras = [
            {"opt_name": name, "opt_value": value, "ip_version": ip} for name, value, ip in EXTRA_OPTIONS
        ]
        self.add_guest_at("web", self.plain, 11, "198.18.1.11", "2001:db8:1::11", dns_name="web")
        self.add_guest_at("metal", self.plain, 12, "198.18.1.12", "2001:db8:1::12", extra_dhcp_opts=extras)
        self.add_guest_at("second", self.plain, 13, "198.18.2.13")
        self.cloud.create(
            "floatingip",
            floating_network_id=self.external.id,
            floating_ip_address=FLOATING_A,
            port_id=self.ports["web"].id,
        )

    def observe_dhcp(self):
        everything, everything6 = range(1, 255), range(20, 64)
        for name in ("web", "metal", "second", "racked"):
            guest = self.guests[name]
            yield "DHCP", name, observing.offer(guest, everything)
            yield "DHCP", f"{name}, unasked", observing.offer(guest, [1])
            if name in ("web", "metal"):
                yield "DHCP", f"{name}, iPXE", observing.offer(guest, everything, bytes([175, 1, 1]))
                yield "DHCPv6", name, observing.offer6(guest, everything6)
                yield "DHCPv6", f"{name}, unasked", observing.offer6(guest, [])
                yield "DHCPv6", f"{name}, iPXE", observing.offer6(guest, everything6, is_ipxe=True)
                yield "DHCPv6", f"{name}, stateless", observing.offer6(guest, everything6, is_stateful=False)

    def observe_dns(self):
        def full_name(port):
            return self.neutron.get_port(self.ports[port]).dns_assignment[0]["fqdn"]

        def reverse(address):
            return ip_address(address).reverse_pointer, "PTR"

        questions = {
            "a guest's name": (full_name("web"), "A"),
            "a guest's short name": (full_name("second").partition(".")[0], "A"),
            "a record that a guest's name lacks": (full_name("second"), "MX"),
            "a guest's address": reverse("198.18.1.11"),
            "a guest's IPv6 address": reverse("2001:db8:1::11"),
            "a guest's SLAAC address": reverse("2001:db8:2::f816:3eff:fe00:11"),
            "the router's address": reverse("198.18.1.1"),
            "an address that nobody has": reverse("198.18.1.99"),
            "another name": ("other.test", "A"),
            "another name with no dot": ("other", "A"),
            "the TXT record": ("cloud.test", "TXT"),
        }
        yield "DNS", "plain", observing.answers(self.guests["web"], SERVER, questions)
        questions = {
            "a guest's name": (full_name("racked"), "A"),
            "another segment's address": reverse("198.18.6.11"),
        }
        yield "DNS", "routed", observing.answers(self.guests["racked"], "198.18.5.2", questions)

    def observe_router(self):
        web, world = self.guests["web"], self.create_outsider(self.host, "br-p1", "world", WORLD)
        web.ip("route add default via 198.18.1.1")
        assert world.reaches(FLOATING_A, seconds=120)
        [outer] = self.neutron.ports(device_id=self.router.id, device_owner="network:router_gateway")
        wait_for("both prefixes", lambda: len(observing.advert(web).get("option 3", ())) == 2, 60)
        yield "Advertisement", "", observing.advert(web)
        # Their own stacks would answer the hand-made packets.
        for guest in (web, world):
            guest.run(
                "nft", "table inet deaf { chain input { type filter hook input priority 0; policy drop; }; }"
            )
        addresses = "198.18.1.1", GATEWAY, FLOATING_A, "198.18.1.12"
        yield "Router", "", observing.routing(web, world, (INNER_MAC, outer.mac_address), addresses)

    def observe_insides(self, is_stock):
        name = self.plain.id if is_stock else self.neutron.segments(network_id=self.plain.id)[0].id
        yield "dnsmasq", "", observing.dnsmasq_settings(self.host, name)
        yield "DHCP sysctl", "", observing.sysctls(self.host, f"qdhcp-{name}")
        yield "Router sysctl", "", observing.sysctls(self.host, f"qrouter-{self.router.id}")

    def observe(self, is_stock, options):
        subnets = self.build_networks()
        # The server can unmap a host from a segment that is made while it handles an agent's first reports.
        self.routed, segments = self.add_segments("rack1", "rack2")
        self.start_agents(is_stock, options)
        self.build_routed_network(segments)
        self.build_router_and_guests(subnets)
        parts = [
            *self.observe_dhcp(),
            *self.observe_dns(),
            *self.observe_router(),
            *self.observe_insides(is_stock),
        ]
        self.check_logs()
        self.delete_everything()
        self.guests.clear()
        return {(area, item, case): value for area, case, found in parts for item, value in found.items()}

    @contextlib.contextmanager
    def server_domain(self, domain):
        """Ports get names of their own only if the server's domain is not the default."""
        path = self.cloud.folder / "neutron.conf"
        original = path.read_text()

        def restart_with(text):
            for service in ("api", "rpc"):
                self.cloud.kill(service)
            path.write_text(text)
            self.cloud.start_neutron()

        restart_with(original.replace("[DEFAULT]\n", f"[DEFAULT]\ndns_domain = {domain}\n"))
        try:
            yield
        finally:
            restart_with(original)

    @pytest.mark.parametrize(
        "profile", [pytest.param(name, marks=[pytest.mark.long] * (name != "defaults")) for name in PROFILES]
    )
    def test_each_difference_is_on_the_page(self, profile):
        domain = {"changed": "server.test.", "no domain and no end": ""}.get(profile)
        with contextlib.nullcontext() if domain is None else self.server_domain(domain):
            theirs, ours = (self.observe(is_stock, PROFILES[profile]) for is_stock in (True, False))
        assert len(ours) > 500
        rows = re.findall(r"^\| ([\w ]+) \| (`.*?`) \|", PAGE.read_text(), re.MULTILINE)
        listed = {(area, item) for area, items in rows for item in re.findall("`(.*?)`", items)}
        differing = sorted(key for key in theirs.keys() | ours.keys() if theirs.get(key) != ours.get(key))
        unlisted = [
            f"{key}: {theirs.get(key)} with Neutron's, {ours.get(key)} with ours"
            for key in differing
            if key[:2] not in listed
        ]
        assert not unlisted, "\n".join(unlisted)
        if profile == "changed":
            assert listed <= {key[:2] for key in differing}
