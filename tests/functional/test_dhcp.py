import socket

import pytest
from scapy.layers.dhcp import BOOTP
from scapy.layers.dns import DNS, DNSQR
from scapy.layers.inet import UDP
from scapy.layers.l2 import Ether

from dpagent.lab.waiting import wait_for
from tests.functional import dhcp_clients
from tests.functional.base import Scenario, address
from tests.functional.dhcp_clients import ACK, NAK, OFFER, dhcpv6, message, option
from tests.functional.frames import Tap, udp

SERVER = address(2)


class DhcpScenario(Scenario):
    def build(self, *names, **subnet):
        self.host = self.create_host()
        self.network = self.create_network(
            "n1", **{"gateway_ip": address(1), "dhcp_servers": {"h1": SERVER}} | subnet
        )
        for number, name in enumerate(names, 11):
            self.client.create_port(name, "n1", "h1", address(number))

    def exchange(self, guest, request, count=1):
        """The replies to one message, once `count` are in and the servers have had time for more."""
        got = []
        with Tap(guest) as tap:
            tap.send(request)
            wait_for("a reply", lambda: got.extend(dhcp_clients.replies(tap.frames())) or len(got) >= count)
            # A server answers in order, so its offer shows that it has dealt with the request.
            marker = message(guest, "discover")
            tap.send(marker)
            servers = len(self.network["subnets"]["n1-0"]["dhcp_servers"])
            wait_for(
                "the offers",
                lambda: (
                    got.extend(dhcp_clients.replies(tap.frames()))
                    or sum(r.xid == marker.xid for r in got) >= servers
                ),
            )
        return [reply for reply in got if reply.xid == request.xid]

    def resolve(self, guest, name, kind="A"):
        with guest.open_socket(socket.AF_INET, socket.SOCK_DGRAM) as client:
            client.settimeout(10)
            client.sendto(bytes(DNS(qd=DNSQR(qname=name, qtype=kind))), (SERVER, 53))
            return [answer.rdata for answer in DNS(client.recv(1500)).an]

    def lease_lines(self, segment="n1"):
        return (self.host.state_path / "dhcp-segments" / segment / "leases").read_text().splitlines()


class TestReplies(DhcpScenario):
    def test_lease_carries_the_models_settings_and_follows_their_changes(self):
        routes = [{"destination": "203.0.113.0/24", "nexthop": address(9)}]
        self.build("a", "b", dns_nameservers=["192.0.2.53", "192.0.2.54"], host_routes=routes)
        self.network.update(mtu=1450, dns_domain="Example.Test.")
        self.client.port("a")["dns_name"] = "ignore"
        a, _ = self.boot("a", "b", configure=False)
        expected = {
            "ip": address(11),
            "mask": "24",
            "router": address(1),
            "dns": "192.0.2.53 192.0.2.54",
            "domain": "example.test",
            "hostname": "ignore",
            "mtu": "1450",
            "staticroutes": f"203.0.113.0/24 {address(9)} 0.0.0.0/0 {address(1)}",
        }
        assert expected.items() <= a.lease().items()
        assert self.resolve(a, "ignore.example.test") == [address(11)]
        assert self.resolve(a, "host-198-51-100-12.example.test") == [address(12)]

        self.network["mtu"] = 1400
        self.apply()
        servers = self.host.dnsmasq_pids()
        self.network["subnets"]["n1-0"].update(dns_nameservers="0.0.0.0", gateway_ip=None, host_routes=[])
        self.apply()
        lease = a.lease()
        assert lease["mtu"] == "1400"
        assert not {"dns", "router", "staticroutes"} & lease.keys()
        assert "mtu 1400" in self.host.run("ip", "-netns", "qdhcp-n1", "link", "show", "eth0")
        assert self.host.dnsmasq_pids() == servers

    def test_extra_options_reach_their_port_as_text_and_nobody_else(self):
        self.build("a", "b")
        a, b = self.boot("a", "b", configure=False)
        plain = b.lease("-O", "67")
        hostile = 'x,tag:net-198.51.100.0-24,3,"1.2.3.4\\ # y'
        self.client.port("a")["extra_dhcp_opts"] = [
            {"opt_name": "bootfile-name", "opt_value": hostile},
            {"opt_name": "tftp-server", "opt_value": "192.0.2.69"},
            {"opt_name": "server-ip-address", "opt_value": "192.0.2.69"},
            {"opt_name": "mtu", "opt_value": 1300},
            {"opt_name": "domain-search", "opt_value": "a.example,b.example"},
            {"opt_name": 224, "opt_value": "de:ad:be:ef"},
        ]
        self.apply()
        [offer] = self.exchange(a, message(a, "discover", ("param_req_list", [3, 26, 66, 67, 119, 224])))
        assert hostile.encode() + b"\0" in bytes(offer)
        assert b"192.0.2.69" in bytes(offer)
        assert b"\xe0\x04\xde\xad\xbe\xef" in bytes(offer)
        assert b"\x01a\x07example\x00\x01b" in bytes(offer)
        assert (offer[BOOTP].siaddr, option(offer, "interface-mtu"), option(offer, "router")) == (
            "192.0.2.69",
            1300,
            address(1),
        )
        assert b.lease("-O", "67") == plain

        servers = self.host.dnsmasq_pids()
        self.client.port("a")["extra_dhcp_opts"] = [{"opt_name": "67", "opt_value": "x\n3,192.0.2.66"}]
        self.lab.write_model(self.client.text())
        assert "line break" in self.host.agent.command("status", "--wait", 30).stderr
        assert (b.lease("-O", "67"), self.host.dnsmasq_pids()) == (plain, servers)

    def test_options_set_the_timers_a_txt_record_and_the_log(self):
        self.build("a")
        self.host.agent.options["DEFAULT"] |= {
            "dhcp_renewal_time": 600,
            "dhcp_rebinding_time": 900,
            "dnsmasq_txt_record": "site.example.test,hello",
            "dnsmasq_base_log_dir": self.host.folder / "logs",
        }
        [a] = self.boot("a")
        [offer] = self.exchange(a, message(a, "discover"))
        assert (option(offer, "renewal_time"), option(offer, "rebinding_time")) == (600, 900)
        assert self.resolve(a, "site.example.test", "TXT") == [[b"hello"]]
        log = self.host.folder / "logs/n1/dhcp_dns_log"
        wait_for("the log", lambda: "DHCPOFFER" in log.read_text() and "site.example.test" in log.read_text())
        # Asking whether it answers leaves no trace there.
        lines = log.read_text().count("query[")
        assert self.host.agent.command("verify").returncode == 0
        assert log.read_text().count("query[") == lines

    def test_checksums_are_filled_in_and_strangers_get_no_answer(self):
        self.build("a", "router")
        self.client.port("router").update(fixed_ips=[address(1)], port_security_enabled=False)
        self.client.create_subnet("n1", "2001:db8::/64", dhcp_servers={"h1": "2001:db8::2"})
        self.client.port("a")["fixed_ips"].append("2001:db8::11")
        a, router = self.boot("a", "router")
        with Tap(a) as tap:
            a.lease()
            dhcpv6(a)
            answers = [frame for frame in tap.frames() if UDP in frame and frame.dport in (68, 546)]
        assert {frame.dport for frame in answers} == {68, 546}
        for frame in answers:
            sent = frame[UDP].chksum
            del frame[UDP].chksum
            assert Ether(bytes(frame))[UDP].chksum == sent

        answered = []
        with Tap(router) as tap:
            for source in ("203.0.113.9", address(1)):
                query = udp(router, None, 53, src=source, dst=SERVER, dst_mac=answers[0].src)
                tap.send(query / DNS(qd=DNSQR(qname="host-198-51-100-11")))
            wait_for(
                "an answer",
                lambda: answered.extend(f.payload.dst for f in tap.frames() if DNS in f) or answered,
            )
        assert answered == [address(1)]

    @pytest.mark.parametrize(
        ("cidr", "mode", "leased"),
        [
            ("2001:db8::/64", "dhcpv6-stateful", ["2001:db8::11", "2001:db8::12"]),
            ("2001:db8::/64", "dhcpv6-stateless", []),
            ("2001:db8::/64", "slaac", None),
            ("2001:db8::/48", "dhcpv6-stateful", None),
        ],
    )
    def test_ipv4_works_beside_every_ipv6_mode(self, cidr, mode, leased):
        self.build("a")
        settings = {"dhcp_servers": {"h1": "2001:db8::2"}, "dns_nameservers": ["2001:db8::53"]}
        self.client.create_subnet("n1", cidr, ipv6_address_mode=mode, **settings)
        self.client.port("a")["fixed_ips"] += ["2001:db8::11", "2001:db8::12"]
        self.client.port("a")["extra_dhcp_opts"] = [
            {"opt_name": "bootfile-name", "opt_value": "boot.efi"},
            {"opt_name": "bootfile-url", "opt_value": "tftp://[2001:db8::69]/boot.efi", "ip_version": 6},
        ]
        [a] = self.boot("a", configure=False)
        assert a.lease()["ip"] == address(11)
        [pid] = self.host.dnsmasq_pids()["n1"]
        assert ("2001:db8::,static" in self.host.path(f"/proc/{pid}/cmdline").read_text()) == (
            leased is not None
        )
        if leased is not None:
            # Firmware and then the system ask in turn, each under its own DUID.
            answers = [dhcpv6(a, "-D", kind) for kind in ("LL", "LLT")] if leased else [dhcpv6(a, "-S")]
            assert [address for address, _ in answers if address] == leased
            options = answers[0][1]
            assert options["dhcp6_name_servers"] == "2001:db8::53"
            assert options["dhcp6_bootfile_url"] == "tftp://[2001:db8::69]/boot.efi"
        self.client.create_port("b", "n1", "h1", address(12))
        [segment] = self.apply()["segments"]
        assert segment["dhcp"]
        # A reload would have crashed it, now that it has used the port's tag.
        assert (segment["dhcp_reloads"], "dnsmasq has ended" in self.host.agent.log()) == (0, False)
        assert a.try_lease(tries=1)["ip"] == address(11)
        assert (
            self.host.agent.log().count("is skipped")
            == ("/48" in cidr)
            == ("/48" in (segment["reason"] or ""))
        )


class TestRoutedNetworks(DhcpScenario):
    def build_racks(self, second):
        self.host = self.create_host(physnets=["p1", "p2"])
        self.network = self.client.create_network("n")
        self.client.create_segment("n", "s1", "vlan", 101, "p1")
        self.client.create_segment("n", "s2", "vlan", *second)
        for name, cidr in (("s1", "198.51.100"), ("s2", "203.0.113")):
            servers = {"h1": f"{cidr}.2"}
            self.client.create_subnet(
                "n", f"{cidr}.0/26", name, segment=name, gateway_ip=f"{cidr}.1", dhcp_servers=servers
            )
            self.client.create_port(f"on-{name}", "n", "h1", f"{cidr}.11")

    @pytest.mark.parametrize("second", [(102, "p1"), (101, "p2")])
    def test_two_segments_on_one_host_are_served_apart(self, second):
        self.build_racks(second)
        one, two = self.boot("on-s1", "on-s2", configure=False)
        assert (one.lease()["serverid"], two.lease()["serverid"]) == (SERVER, "203.0.113.2")
        assert self.receivers(one, udp(one, two)) == []
        assert self.host.namespaces() == ["qdhcp-s1", "qdhcp-s2"]
        servers = self.host.dnsmasq_pids()
        assert len({each["local_vlan"] for each in self.host.agent.kill_and_restart()["segments"]}) == 2

        del self.network["segments"]["s2"], self.network["subnets"]["s2"], self.client.model["ports"]["on-s2"]
        self.apply()
        assert (self.host.namespaces(), self.host.dnsmasq_pids()) == (["qdhcp-s1"], {"s1": servers["s1"]})
        assert "staticroutes" not in one.lease()

    def test_routes_lead_to_other_segments_and_an_absent_one_is_not_served(self):
        self.build_racks((101, "absent"))
        self.client.create_subnet("n", "192.0.2.0/24", "no-dhcp", segment="s1")
        self.network["subnets"]["s1"]["host_routes"] = [
            {"destination": "203.0.113.0/26", "nexthop": address(1)}
        ]
        self.host.agent.options["DEFAULT"]["enable_isolated_metadata"] = "True"
        [guest] = self.boot("on-s1", configure=False)
        lease = guest.lease()
        words = lease["staticroutes"].split()
        assert sorted(zip(words[::2], words[1::2], strict=True)) == [
            ("0.0.0.0/0", address(1)),
            ("192.0.2.0/24", "0.0.0.0"),
            ("203.0.113.0/26", address(1)),
        ]
        assert lease["router"] == address(1)
        assert self.host.namespaces() == ["qdhcp-s1"]
        assert "203.0.113" not in self.host.run("ip", "-netns", "qdhcp-s1", "address")
        assert self.segment_status(self.host, "s2")["local_vlan"] is None
        self.host.agent.kill_and_restart()
        assert guest.lease() == lease


class TestLeases(DhcpScenario):
    @pytest.mark.parametrize("releases_get_lost", [False, True])
    def test_reused_addresses_go_to_their_new_owner_at_once(self, releases_get_lost):
        self.build("a", "b")
        self.client.create_subnet("n1", "2001:db8::/64", dhcp_servers={"h1": "2001:db8::2"})
        self.client.port("a")["fixed_ips"].append("2001:db8::11")
        a, b = self.boot("a", "b", configure=False)
        a.lease()
        assert dhcpv6(a)[0] == "2001:db8::11"
        b.lease("-x", "0x3d:00626262")
        servers, [lease_of_b] = (
            self.host.dnsmasq_pids(),
            [line for line in self.lease_lines() if b.mac in line],
        )
        if releases_get_lost:
            self.host.run("ip", "-netns", "qdhcp-n1", "link", "set", "lo", "down")

        self.client.create_port("d", "n1", "h1", *self.client.port("a")["fixed_ips"])
        self.client.delete("ports", "a")
        [d] = self.boot("d", configure=False)
        assert d.try_lease(tries=1)["ip"] == address(11)
        assert dhcpv6(d)[0] == "2001:db8::11"
        assert (self.host.dnsmasq_pids() == servers) != releases_get_lost
        assert any(b.mac in line if releases_get_lost else line == lease_of_b for line in self.lease_lines())

    def test_two_servers_never_refuse_a_client_even_after_a_restart(self):
        self.host, other = (self.create_host(name, physnets=["p1"]) for name in ("h1", "h2"))
        self.network = self.create_network(
            "n1", "vlan", 101, "p1", dhcp_servers={"h1": SERVER, "h2": address(3)}
        )
        self.client.create_subnet("n1", "2001:db8::/64", dhcp_servers={"h1": "2001:db8::2"})
        self.client.create_port("a", "n1", "h1", address(11), "2001:db8::11")
        [a] = self.boot("a", configure=False)
        offers = self.exchange(a, message(a, "discover"), 2)
        assert [option(offer, "message-type") for offer in offers] == [OFFER, OFFER]
        choice = message(a, "request", ("server_id", SERVER), ("requested_addr", address(11)))
        assert [option(reply, "message-type") for reply in self.exchange(a, choice)] == [ACK]
        assert a.lease()["dns"] == f"{SERVER} {address(3)}"
        dhcpv6(a)
        [ipv6_lease] = [line.split()[1:3] for line in self.lease_lines() if "2001:db8::11" in line]

        for host in (self.host, other):
            before = host.dnsmasq_pids()
            host.agent.options["DEFAULT"]["dhcp_lease_duration"] = 120
            host.agent.kill_and_restart()
            assert host.dnsmasq_pids() != before
        for offer in offers:
            renewal = message(
                a, "request", source=address(11), server=option(offer, "server_id"), server_mac=offer.src
            )
            [reply] = self.exchange(a, renewal)
            assert option(reply, "message-type") == ACK != NAK
            assert (reply.yiaddr, option(reply, "lease_time")) == (address(11), 120)
        assert ipv6_lease in [line.split()[1:3] for line in self.lease_lines()]


class TestServers(DhcpScenario):
    def test_burst_of_changes_shares_reloads_and_a_change_elsewhere_causes_none(self):
        self.build("a")
        self.create_network("doomed", dhcp_servers={"h1": SERVER})
        self.apply()
        servers = self.host.dnsmasq_pids()
        for number in range(200):
            self.client.create_port(f"p{number}", "n1", "h1", address(20 + number))
            self.lab.write_model(self.client.text())
        self.client.delete("networks", "doomed")
        [last] = self.boot("p199", configure=False)
        assert last.try_lease(tries=1)["ip"] == address(219)
        reloads = self.segment_status(self.host, "n1")["dhcp_reloads"]
        assert 1 <= reloads < 100
        assert self.host.dnsmasq_pids() == {"n1": servers["n1"]}

        self.client.port("a")["security_groups"] = []
        assert self.apply()["segments"][0]["dhcp_reloads"] == reloads

    def test_more_than_a_thousand_clients(self):
        self.build()
        self.client.create_subnet("n1", "198.18.0.0/16", dhcp_servers={"h1": "198.18.0.2"})
        for number in range(1100):
            self.client.create_port(
                f"p{number}", "n1", "h2", f"198.18.{1 + number // 200}.{1 + number % 200}"
            )
        self.apply()
        self.client.create_port("a", "n1", "h1", "198.18.9.9")
        [a] = self.boot("a", configure=False)
        assert a.lease()["ip"] == "198.18.9.9"

    def test_server_or_device_that_goes_is_replaced(self):
        self.build("a")
        [a] = self.boot("a", configure=False)
        for _ in range(3):
            [pid] = self.host.dnsmasq_pids()["n1"]
            self.host.run("sh", "-c", f"kill -HUP {pid}; kill -KILL {pid}")
            self.converge()
            assert self.host.dnsmasq_pids()["n1"] != [pid]
            assert a.try_lease(tries=1)
        self.host.run("ip", "-netns", "qdhcp-n1", "link", "delete", "eth0")
        self.host.agent.kill_and_restart()
        assert a.lease()["ip"] == address(11)

    def test_restart_for_a_new_subnet_leaves_one_server_with_the_old_options(self):
        self.build("a", dns_nameservers=["192.0.2.53"])
        overlay = self.host.folder / "etc"
        overlay.mkdir()
        (overlay / "dnsmasq.conf").write_text("dhcp-option=42,192.0.2.66\nport=5353\n")
        self.host.run("mount", "-t", "overlay", "-o", f"lowerdir={overlay}:/etc", "overlay", "/etc")
        [a] = self.boot("a", configure=False)
        lease = a.lease()
        assert "ntpsrv" not in lease
        with a.open_socket(socket.AF_INET, socket.SOCK_STREAM) as held:
            held.connect((SERVER, 53))
            old = wait_for("a worker", lambda: len(pids := self.host.dnsmasq_pids()["n1"]) == 2 and pids)
            self.client.create_subnet(
                "n1", "192.0.2.0/24", "a-first", gateway_ip="192.0.2.1", dhcp_servers={"h1": "192.0.2.2"}
            )
            self.apply()
        [new] = self.host.dnsmasq_pids()["n1"]
        assert new not in old
        assert a.lease().items() >= {name: lease[name] for name in ("ip", "router", "dns")}.items()
        assert self.resolve(a, "host-198-51-100-11.openstacklocal") == [address(11)]
        with a.open_socket(socket.AF_INET, socket.SOCK_STREAM) as session:
            session.settimeout(10)
            session.connect((SERVER, 53))
            query = bytes(DNS(qd=DNSQR(qname="host-198-51-100-11")))
            session.sendall(len(query).to_bytes(2) + query)
            assert DNS(session.recv(1500)[2:]).an[0].rdata == address(11)

    def test_one_failing_server_is_explained_and_stops_no_other(self):
        self.build("a")
        self.create_network("taken", dhcp_servers={"h1": SERVER})
        self.host.ip("netns add qdhcp-taken", "link add theirs netns qdhcp-taken type veth peer their-peer")
        [a] = self.boot("a", configure=False)
        assert a.lease()
        taken = self.segment_status(self.host, "taken")
        assert not taken["dhcp"]
        assert "belongs to something else" in taken["reason"]

        self.host.ip("netns delete qdhcp-taken")
        wait_for("the retry", lambda: self.segment_status(self.host, "taken")["dhcp"])
