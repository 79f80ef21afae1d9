"""What guests get from their DHCP and DNS server, and what they can't do to each other through it."""

import socket
import time

import pytest
from scapy.layers.dhcp6 import (
    DHCP6_Decline,
    DHCP6_RelayForward,
    DHCP6_Release,
    DHCP6_Renew,
    DHCP6_Request,
    DHCP6_Solicit,
    DHCP6OptClientLinkLayerAddr,
    DHCP6OptRapidCommit,
    DHCP6OptRelayMsg,
    DHCP6OptServerId,
    DHCP6OptStatusCode,
)
from scapy.layers.dns import DNS, DNSQR

from dpagent.lab.waiting import wait_for
from tests.functional.base import address
from tests.functional.client import egress
from tests.functional.dhcp_clients import (
    ACK,
    address_in,
    ask6,
    client6,
    message,
    message6,
    option,
    raw_options,
)
from tests.functional.frames import Tap
from tests.functional.test_dhcp import SERVER, DhcpScenario

A6, B6 = "2001:db8::11", "2001:db8::12"


class DualStack(DhcpScenario):
    def build_dual_stack(self):
        self.build("a", "b")
        self.client.create_subnet("n1", "2001:db8::/64", dhcp_servers={"h1": "2001:db8::2"})
        self.client.create_security_group("g", egress())
        for name, own in (("a", A6), ("b", B6)):
            self.client.port(name)["fixed_ips"].append(own)
            self.client.port(name)["security_groups"] = ["g"]

    def lease6(self, guest, name):
        """The address, and the server's DUID."""
        offer = wait_for(
            "an address",
            lambda: address_in(got := ask6(guest, client6(DHCP6_Solicit, name))) and got,
            pause=0.2,
        )
        server = offer[DHCP6OptServerId].duid
        return address_in(
            ask6(guest, client6(DHCP6_Request, name, address=address_in(offer), server=server))
        ), server

    def ends(self):
        return {
            fields[2]: int(fields[0]) for fields in map(str.split, self.lease_lines()) if len(fields) == 5
        }


class TestNeighbours(DualStack):
    def test_no_guest_takes_anothers_ipv4_lease(self):
        self.build_dual_stack()
        self.client.port("b")["extra_dhcp_opts"] = [{"opt_name": "client-id", "opt_value": "ff:00:01:02"}]
        a, b = self.boot("a", "b")
        assert b.lease("-x", "0x3d:ff000102")["ip"] == address(12)
        theirs, server = ("requested_addr", b.address), ("server_id", SERVER)
        identity = ("client_id", bytes.fromhex("ff000102"))
        forged = [
            message(a, kind, theirs, server, *named, source=a.address, about=about)
            for kind in ("request", "release", "decline")
            for about, named in ((b, ()), (a, (identity,)))
        ]
        with Tap(a) as tap:
            for frame in forged:
                frame.ciaddr = b.address
                tap.send(frame)
                frame.giaddr, frame.sport = a.address, 67
                tap.send(frame)
        [reply] = self.exchange(b, message(b, "request", source=b.address))
        assert (option(reply, "message-type"), reply.yiaddr) == (ACK, b.address)
        assert b.lease()["ip"] == address(12)
        assert "port a sends DHCP messages in another client's name" in str(self.converge()["warnings"])

    def test_no_guest_takes_anothers_ipv6_lease(self):
        self.build_dual_stack()
        a, b = self.boot("a", "b")
        asking = client6(DHCP6_Solicit, "aa") / DHCP6OptRapidCommit()
        relayed = DHCP6_RelayForward(linkaddr=A6, peeraddr=B6) / DHCP6OptClientLinkLayerAddr(clladdr=b.mac)
        with Tap(a) as tap:
            tap.send(message6(a, relayed / DHCP6OptRelayMsg(message=asking)))
        # The server answers in order.
        assert address_in(ask6(a, client6(DHCP6_Solicit, "aa"))) == A6
        assert B6 not in self.ends()
        leased, server = self.lease6(b, "bb")
        for kind in (DHCP6_Release, DHCP6_Decline):
            assert ask6(a, client6(kind, "bb", address=B6, server=server))[DHCP6OptStatusCode].statuscode == 0
        assert self.lease6(a, "bb")[0] == A6
        assert address_in(ask6(b, client6(DHCP6_Renew, "bb", address=B6, server=server))) == leased == B6

    def test_a_guest_that_renews_without_pause_neither_fills_the_log_nor_delays_another(self):
        self.build_dual_stack()
        log, settings = self.host.folder / "dnsmasq.log", self.host.folder / "dnsmasq.conf"
        settings.write_text(f"log-facility={log}\n")
        self.host.agent.options["DEFAULT"]["dnsmasq_config_file"] = settings
        a, b = self.boot("a", "b")
        frames = (
            bytes(message(a, "request", source=a.address)),
            bytes(message6(a, client6(DHCP6_Solicit, "aa"))),
        )
        with Tap(a) as tap:
            end = time.monotonic() + 3
            while time.monotonic() < end:
                for frame in frames * 20:
                    tap.send(frame)
                self.drain()
        assert b.try_lease(tries=1)["ip"] == address(12)
        assert 50 < len(log.read_text().splitlines()) < 1000
        [warning] = self.converge()["warnings"]
        assert "segment n1: port a asks more often than the limit" in warning

    def test_the_guard_comes_back_when_someone_flushes_it(self):
        self.build("a")
        self.boot("a")
        nft = ("ip", "netns", "exec", "qdhcp-n1", "nft")
        self.host.run(*nft, "flush", "ruleset")
        assert (
            "rules that bound its guests are missing" in self.host.agent.command("verify", "--repair").stdout
        )
        wait_for("the guard", lambda: "arp dpagent" in self.host.run(*nft, "list", "tables"))


class TestIdentities(DualStack):
    def test_a_rebuilt_guest_gets_its_address_and_leases_keep_their_ends_over_a_restart(self):
        self.build_dual_stack()
        a, b = self.boot("a", "b")
        assert [self.lease6(guest, name)[0] for guest, name in ((b, "bb"), (a, "01"), (a, "02"))] == [
            B6,
            A6,
            A6,
        ]
        a.lease()
        before = wait_for("the lease file", lambda: len(ends := self.ends()) == 4 and ends)
        assert min(before.values()) > time.time()
        servers = self.host.dnsmasq_pids()
        self.network["mtu"] = 1400
        self.apply()
        assert self.host.dnsmasq_pids() != servers
        assert wait_for("the lease file", lambda: len(ends := self.ends()) == 4 and ends) == before


class TestOptions(DhcpScenario):
    def offer(self, guest, *extra, asked=(2, 42, 67, 108, 120)):
        [reply] = self.exchange(guest, message(guest, "discover", ("param_req_list", list(asked)), *extra))
        return raw_options(reply)

    @pytest.mark.parametrize("name", ["67", "bootfile-name"])
    def test_ironics_and_operators_options_are_sent(self, name):
        self.build("a", "b")
        options = {
            f"tag:!ipxe,{name}": "undionly.kpxe",
            f"tag:ipxe,{name}": "http://192.0.2.9/boot.ipxe",
            "61": "ff:00:01:02",
            "time-offset": "-18000",
            "sip-server": "192.0.2.5",
            "T1": "600",
            "ipv6-only": "1800",
        }
        self.client.port("a")["extra_dhcp_opts"] = [
            {"opt_name": k, "opt_value": v} for k, v in options.items()
        ]
        a, b = self.boot("a", "b")
        expected = {
            67: b"undionly.kpxe\0",
            2: (-18000).to_bytes(4, signed=True),
            120: bytes.fromhex("01c0000205"),
            58: (600).to_bytes(4),
            108: (1800).to_bytes(4),
        }
        assert {code: value for code, value in self.offer(a).items() if code in expected} == expected
        assert self.offer(a, bytes([175, 1, 1]))[67] == b"http://192.0.2.9/boot.ipxe\0"
        assert not {2, 67, 108, 120} & self.offer(b).keys()

    def test_the_mtu_is_sent_to_a_client_that_does_not_ask(self):
        self.build("a")
        self.network["mtu"] = 1400
        [a] = self.boot("a")
        assert self.offer(a, asked=[1])[26] == (1400).to_bytes(2)


class TestNames(DhcpScenario):
    def test_an_empty_domain_means_none(self):
        self.build("a", "b")
        self.host.agent.options["DEFAULT"]["dns_domain"] = ""
        self.client.port("a")["dns_name"], self.client.port("b")["dns_name"] = "web", "ignore"
        a, b = self.boot("a", "b")
        assert [(lease.get("domain", ""), lease["hostname"]) for lease in (a.lease(), b.lease())] == [
            ("", "web"),
            ("", "ignore"),
        ]
        assert self.resolve(a, "11.100.51.198.in-addr.arpa", "PTR") == [b"web."]

    def test_only_questions_about_other_names_go_upstream(self):
        self.build("a", "resolver")
        self.host.agent.options["DEFAULT"]["dnsmasq_dns_servers"] = address(12)
        a, resolver = self.boot("a", "resolver")
        self.client.port("a")["dns_name"] = "web"
        self.apply()
        with (
            resolver.open_socket(socket.AF_INET, socket.SOCK_DGRAM) as upstream,
            a.open_socket(socket.AF_INET, socket.SOCK_DGRAM) as client,
        ):
            upstream.bind((resolver.address, 53))
            for end in (upstream, client):
                end.settimeout(20)
            for name, kind in (("web.openstacklocal", "AAAA"), ("web", "AAAA"), ("web.openstacklocal", "MX")):
                client.sendto(bytes(DNS(qd=DNSQR(qname=name, qtype=kind))), (SERVER, 53))
                reply = DNS(client.recv(1500))
                assert (reply.rcode, reply.ancount) == (0, 0)
            for name in ("other.openstacklocal.", "below.web.openstacklocal."):
                client.sendto(bytes(DNS(qd=DNSQR(qname=name))), (SERVER, 53))
                assert DNS(upstream.recv(1500)).qd[0].qname == name.encode()

    def test_names_resolve_across_the_segments_of_a_routed_network(self):
        self.build("a", segment="n1")
        self.client.create_segment("n1", "far", "vlan", 7, "elsewhere")
        self.client.create_subnet("n1", "203.0.113.0/24", segment="far")
        self.client.create_port("db", "n1", "h2", "203.0.113.5", dns_name="db")
        [a] = self.boot("a")
        assert self.resolve(a, "db.openstacklocal") == ["203.0.113.5"]
        assert self.resolve(a, "5.113.0.203.in-addr.arpa", "PTR") == [b"db.openstacklocal."]
