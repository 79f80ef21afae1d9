import contextlib
import socket
import threading

import pytest
from scapy.layers.inet import ICMP, IP, UDP
from scapy.layers.l2 import Ether
from scapy.layers.sctp import SCTP

from dpagent.common.errors import Failure
from dpagent.lab.host import plugging
from dpagent.lab.waiting import wait_for
from tests.functional.base import Scenario, address
from tests.functional.client import egress, ingress
from tests.functional.frames import Tap, udp


class FirewallScenario(Scenario):
    """Guest a is in group g. Guests b and x are unfiltered."""

    def build(self, *rules, **group):
        self.host = self.create_host()
        self.create_network("n1")
        self.client.create_subnet("n1", "2001:db8::/64")
        self.rules = self.client.create_security_group("g", *rules, **group)["rules"]
        self.client.create_port("a", "n1", "h1", address(11), "2001:db8::11", security_groups=["g"])
        self.client.create_port("b", "n1", "h1", address(12), "2001:db8::12")
        self.client.create_port("x", "n1", "h1", address(13))

    def passes(self, sender, receiver, *arguments, **fields):
        return self.receivers(sender, udp(sender, receiver, *arguments, **fields)) == [receiver.name]

    @contextlib.contextmanager
    def session(self, client, server, port):
        with (
            server.open_socket(socket.AF_INET, socket.SOCK_STREAM) as listener,
            client.open_socket(socket.AF_INET, socket.SOCK_STREAM) as near,
        ):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((server.address, port))
            listener.listen()
            near.settimeout(20)
            near.connect((server.address, port))
            with listener.accept()[0] as far:
                far.settimeout(20)
                yield near, far


class TestDatapathCache(FirewallScenario):
    def test_replies_from_many_ports_that_no_rule_names_share_their_cached_flows(self):
        self.build(ingress("tcp", 22), ingress(remote_ip_prefix=address(12)))
        a, b = self.boot("a", "b")
        assert all(b.connects(a, port) for port in range(5000, 5020))
        assert 0 < self.host.switch.appctl("dpctl/dump-flows").count("proto=6") < 10


def assert_talks(near, far):
    # The server speaks first: a connection that conntrack had lost would not survive that.
    for sender, receiver in ((far, near), (near, far)):
        sender.sendall(b"hello")
        assert receiver.recv(5) == b"hello"


class TestState(FirewallScenario):
    def test_replies_pass_a_stateful_group_but_not_a_stateless_one(self):
        self.build(ingress("udp", 53), ingress("icmp"))
        a, b = self.boot("a", "b")
        assert not self.passes(a, b, 4000, sport=53)
        assert self.passes(b, a, 53)
        assert self.passes(a, b, 4000, sport=53)
        assert not self.passes(a, b, 4001, sport=53)
        assert b.reaches("2001:db8::11")

        self.client.model["security_groups"]["g"]["stateful"] = False
        self.apply()
        assert self.passes(b, a, 53)
        assert not self.passes(a, b, 4000, sport=53)
        self.rules.append(egress("udp", 4000))
        self.apply()
        assert self.passes(a, b, 4000, sport=53)

    def test_revoking_a_rule_stops_both_directions_and_restoring_it_lets_them_resume(self):
        self.build(egress(), rule := ingress("udp", 5000, remote_ip_prefix=address(12)))
        self.client.port("a")["allowed_address_pairs"] = [{"ip_address": "203.0.113.0/24"}]
        a, b = self.boot("a", "b")

        def directions():
            targets = (a.address, "203.0.113.7")
            # Replies first: they must stop though nothing has been refused the other way yet.
            replies = [self.passes(a, b, 4000, sport=5000, src=target) for target in targets]
            return set(replies + [self.passes(b, a, 5000, dst=target) for target in targets])

        assert self.passes(b, a, 5000)
        assert self.passes(b, a, 5000, dst="203.0.113.7")
        for _ in range(2):
            assert directions() == {True}
            self.rules.remove(rule)
            self.apply()
            assert directions() == {False}
            self.rules.append(rule)
            self.apply()
        assert directions() == {True}

    def test_session_outlives_unrelated_changes_restarts_and_the_rule_that_let_it_in(self):
        self.build(first := ingress("tcp", 22, remote_group="g1"), ingress("tcp", 80, remote_group="g2"))
        for name, port in (("g1", "b"), ("g2", "x")):
            self.client.create_security_group(name, egress())
            self.client.port(port)["security_groups"] = [name]
        a, b, x = self.boot("a", "b", "x")
        with self.session(b, a, 22) as ends:
            self.rules.append(ingress("udp", 53))
            self.apply()
            assert_talks(*ends)

            self.host.agent.stop()
            self.rules.reverse()
            self.client.model["security_groups"] = dict(
                reversed(self.client.model["security_groups"].items())
            )
            self.host.agent.start()
            assert self.apply()["flow_mods_sent"] == 0
            assert_talks(*ends)

            self.client.create_security_group("other", ingress("tcp", 20, 30, remote_ip_prefix=b.address))
            self.client.port("a")["security_groups"].append("other")
            self.rules.remove(first)
            self.apply()
            assert_talks(*ends)
        assert x.connects(a, 80)
        assert not x.connects(a, 22, seconds=0.5)

    def test_no_packet_sees_a_mixture_of_old_and_new_rules(self):
        self.build()
        self.client.create_address_group("one", address(12))
        self.client.create_address_group("two", address(13))
        for name, (first, second) in {"g": ("one", "two"), "h": ("two", "one")}.items():
            always = ingress("udp", 7, remote_ip_prefix="198.51.100.0/24")
            rules = (
                ingress("udp", 22, remote_address_group=first),
                ingress("udp", 80, remote_address_group=second),
            )
            self.client.create_security_group(name, always, *rules)
        a, b, _ = self.boot("a", "b", "x")
        allowed, forbidden = bytes(udp(b, a, 7)), bytes(udp(b, a, 80))
        stop, sent, got = threading.Event(), [], []

        def probe(sender, listener):
            while not stop.is_set():
                sender.send(forbidden)
                sender.send(allowed)
                sent.append(7)
                # One at a time, so that no buffer overflows on a busy machine.
                with contextlib.suppress(Failure):
                    wait_for(
                        "its copy",
                        lambda: got.extend(listener.raw_frames()) or got.count(allowed) >= len(sent),
                        10,
                        0.0005,
                    )

        with Tap(b) as sender, Tap(a) as listener:
            prober = threading.Thread(target=probe, args=(sender, listener))
            prober.start()
            try:
                # Each step swaps the group and the members together, so that b is never allowed port 80.
                for step in range(1, 9):
                    self.client.port("a")["security_groups"] = ["gh"[step % 2]]
                    groups = self.client.model["address_groups"]
                    groups["one"], groups["two"] = groups["two"], groups["one"]
                    self.lab.write_model(self.client.text())
                    self.host.agent.converge()
            finally:
                stop.set()
                prober.join()
            self.drain()
            got.extend(listener.raw_frames())
        assert [frame.dport for frame in map(Ether, got) if UDP in frame] == sent

    def test_new_port_inherits_no_connection(self):
        self.build(egress())
        a, b = self.boot("a", "b")
        assert self.passes(a, b)
        assert self.passes(b, a, 4000, sport=9)
        self.host.agent.stop()
        self.client.model["ports"]["heir"] = self.client.model["ports"].pop("a")
        self.host.switch.vsctl("set", "Interface", a.tap, "external_ids:iface-id=heir")
        self.lab.write_model(self.client.text())
        self.host.agent.start()
        self.converge()
        assert not self.passes(b, a, 4000, sport=9)

    @pytest.mark.parametrize("is_agent_running", [True, False])
    @pytest.mark.parametrize("change", ["network", "plug"])
    def test_connections_end_with_the_ports_network_or_plug(self, change, is_agent_running):
        self.build(egress())
        self.create_network("n2")
        self.client.create_subnet("n2", "2001:db8::/64")
        self.client.create_port("twin", "n2", "h1", address(12))
        a, b, twin = self.boot("a", "b", "twin")
        assert self.passes(a, b)
        assert self.passes(b, a, 4000, sport=9)
        if not is_agent_running:
            self.host.agent.stop()
        if change == "network":
            self.client.port("a")["network"] = "n2"
            self.lab.write_model(self.client.text())
        else:
            self.host.switch.vsctl("del-port", a.tap, *plugging(a.tap, "a"))
        if not is_agent_running:
            self.host.agent.start()
        self.converge()
        peer = twin if change == "network" else b
        assert not self.passes(peer, a, 4000, sport=9)
        assert self.passes(a, peer)
        assert self.passes(peer, a, 4000, sport=9)

    def test_guest_opens_its_own_connection_where_an_inbound_one_was_revoked(self):
        self.build(egress(), ingress("udp", 4500), ingress("tcp", 22), ingress("udp", 53))
        self.client.create_security_group("mute", ingress("udp", 4500))
        self.client.port("x")["security_groups"] = ["mute"]
        a, b, x = self.boot("a", "b", "x")
        with self.session(b, a, 22) as (near, far):
            for guest in (a, x):
                assert self.passes(b, guest, 4500, sport=4500)
            assert self.passes(b, a, 53)
            del self.rules[1:3]
            self.client.model["security_groups"]["mute"]["rules"].clear()
            self.apply()
            assert not self.passes(b, a, 4500, sport=4500)

            def gets_out():
                assert not self.passes(x, b, 4500, sport=4500)
                return self.passes(a, b, 4500, sport=4500)

            far.sendall(b"revoked")
            wait_for("a connection of its own", gets_out, pause=0.2)
            assert self.passes(b, a, 4500, sport=4500)
            assert self.passes(a, b, 4000, sport=53)
            near.settimeout(1)
            with pytest.raises(TimeoutError):
                near.recv(10)

    def test_one_ports_connection_opens_nothing_for_another(self):
        self.build(egress())
        self.client.port("x").update(
            security_groups=["g"], allowed_address_pairs=[{"ip_address": address(11)}]
        )
        a, b, x = self.boot("a", "b", "x")
        assert self.passes(a, b)
        assert not self.passes(b, x, 4000, sport=9, dst=a.address)

    def test_only_errors_about_a_live_connection_pass(self):
        self.build(egress("udp", 9, remote_ip_prefix=address(12)))
        a, b, x = self.boot("a", "b", "x")

        def error_arrives(quoted):
            error = (
                Ether(src=x.mac, dst=a.mac)
                / IP(src=x.address, dst=a.address)
                / ICMP(type=3, code=4)
                / quoted[IP]
            )
            with Tap(x) as sender, Tap(a) as listener:
                sender.send(error)
                self.drain()
                return any(ICMP in frame and frame.src == x.mac for frame in listener.frames())

        assert self.passes(a, b)
        assert error_arrives(udp(a, b))
        assert not error_arrives(udp(a, b, sport=4001))

    @pytest.mark.parametrize("stateful", [True, False])
    @pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_INET6])
    def test_fragments_are_judged_as_their_datagram(self, stateful, family):
        self.build(ingress("udp", 5000), *([] if stateful else [egress("udp", 4000)]), stateful=stateful)
        self.client.create_security_group("out", egress("udp", 5000, 5001))
        self.client.port("b")["security_groups"] = ["out"]
        a, b = self.boot("a", "b")
        target, payload = a.address if family == socket.AF_INET else "2001:db8::11", bytes(4000)
        with contextlib.ExitStack() as stack:
            client, allowed, refused = (
                stack.enter_context(guest.open_socket(family, socket.SOCK_DGRAM)) for guest in (b, a, a)
            )
            for end, port in ((client, 4000), (allowed, 5000), (refused, 5001)):
                end.bind(("", port))
                end.settimeout(10)
            client.sendto(b"resolve the neighbour", (target, 5000))
            allowed.recv(100)
            client.sendto(payload, (target, 5001))
            client.sendto(payload, (target, 5000))
            received, sender = allowed.recvfrom(5000)
            allowed.sendto(payload, sender)
            assert received == client.recv(5000) == payload
            refused.setblocking(False)
            with pytest.raises(BlockingIOError):
                refused.recv(5000)

    def test_sctp_replies_follow_their_port_range(self):
        self.build(ingress("sctp", 100, 200))
        a, b = self.boot("a", "b")

        def passes(sender, receiver, sport, dport):
            carrier = Ether(src=sender.mac, dst=receiver.mac) / IP(src=sender.address, dst=receiver.address)
            return self.receivers(sender, carrier / SCTP(sport=sport, dport=dport)) == [receiver.name]

        assert [passes(b, a, 4000, port) for port in (99, 100, 200, 201)] == [False, True, True, False]
        assert [passes(a, b, port, 4000) for port in (100, 201)] == [True, False]

    def test_one_guest_cannot_fill_the_connection_table(self):
        self.build(egress())
        self.client.port("x")["security_groups"] = ["g"]
        self.host.agent.options["securitygroup"]["max_connections_per_port"] = 10
        a, b, x = self.boot("a", "b", "x")
        for _ in range(2):
            with Tap(a) as tap:
                for port in range(5000, 5030):
                    tap.send(udp(a, b, sport=port))
            self.drain()
            assert self.host.switch.appctl("dpctl/dump-conntrack").count(f"orig=(src={a.address},") == 10
            assert x.reaches(b)
            self.host.switch.restart("ovs-vswitchd")
            self.converge()


class TestRemoteGroups(FirewallScenario):
    def test_exactly_the_current_members_pass(self):
        self.create_host("h1", tunnels=True)
        self.create_host("h2", tunnels=True)
        self.create_network("v1", "vxlan", 7)
        rules = self.client.create_security_group("g", ingress("udp", remote_group="friends"))["rules"]
        for name in ("friends", "others"):
            self.client.create_security_group(name, egress())
        self.client.create_port("a", "v1", "h1", address(11), security_groups=["g"])
        self.client.create_port("b", "v1", "h1", address(12))
        self.client.create_port("r", "v1", "h2", address(13))
        a, b, r = self.boot("a", "b", "r")
        for members in ("br", "b", "r", ""):
            for name in "br":
                self.client.port(name)["security_groups"] = ["friends" if name in members else "others"]
            self.apply()
            assert "".join(guest.name for guest in (b, r) if self.passes(guest, a)) == members
        rules.clear()
        self.client.delete("security_groups", "friends")
        self.apply()
        assert not [flow for flow in a.host.switch.flows("br-int") if "table=88" in flow]

    def test_pair_of_length_zero_does_not_open_the_group(self):
        self.build(egress(), ingress(remote_group="g"))
        pairs = [{"ip_address": prefix} for prefix in ("0.0.0.0/0", "::/0", "203.0.113.0/28")]
        self.client.port("b").update(security_groups=["g"], allowed_address_pairs=pairs)
        a, b, x = self.boot("a", "b", "x")
        assert self.passes(b, x, src="192.0.2.77")
        assert self.passes(b, a, src="203.0.113.7")
        assert not self.passes(b, a, src="192.0.2.77")
        assert not self.passes(b, a, src="2001:db8:9::1", dst="2001:db8::11")
        assert not self.passes(x, a)

    def test_flows_grow_with_members_plus_rules(self):
        self.build()
        self.client.create_security_group("big")
        self.client.create_network("far", "local")
        self.client.create_subnet("far", "198.18.0.0/16")
        for number in range(2000):
            self.client.create_port(
                f"m{number}",
                "far",
                "h2",
                f"198.18.{number // 200}.{1 + number % 200}",
                security_groups=["big"],
            )
        self.client.port("b")["port_security_enabled"] = False
        a, b = self.boot("a", "b")
        before = len(self.host.switch.flows("br-int"))
        self.rules += [ingress("udp", port, remote_group="big") for port in range(100, 150)]
        sent = self.apply()["flow_mods_sent"]
        assert 2000 < len(self.host.switch.flows("br-int")) - before < 2000 + 7 * 50
        assert self.passes(b, a, 149, src="198.18.9.200")

        self.client.create_port("one-more", "far", "h2", "198.18.99.1", security_groups=["big"])
        assert self.apply()["flow_mods_sent"] == sent + 1
        self.client.delete("ports", "a")
        [x] = self.boot("x")
        assert x.reaches(b)
        assert len(self.host.switch.flows("br-int")) <= before


class TestFailingClosed(FirewallScenario):
    def test_port_whose_rules_do_not_fit_the_switch_is_blocked_alone_and_retried(self):
        self.build(egress(), ingress("udp", 9))
        a, b, x = self.boot("a", "b", "x")
        limit = ["--id=@t", "create", "Flow_Table", "flow_limit=20", "overflow_policy=refuse"]
        self.host.switch.vsctl("--", *limit, "--", "set", "Bridge", "br-int", "flow_tables:82=@t")
        self.rules += [ingress("tcp", port) for port in range(100, 150, 2)]
        self.apply()
        status = wait_for(
            "the verdict", lambda: (port := self.port_status(self.host, "a"))["state"] == "error" and port
        )
        assert "security group g" in status["reason"]
        assert "TABLE_FULL" in status["reason"]
        assert not self.passes(b, a)
        assert not self.passes(a, b)
        assert not self.is_installed(a)
        assert self.passes(b, x)

        self.host.switch.vsctl("clear", "Bridge", "br-int", "flow_tables")
        wait_for("the retry", lambda: self.is_installed(a), seconds=90)
        assert self.passes(b, a)

    def test_port_passes_nothing_between_a_switch_restart_and_its_rules(self):
        self.build(ingress("udp", 7))
        a, b = self.boot("a", "b")
        self.host.agent.stop()
        self.host.switch.restart("ovs-vswitchd")
        assert not self.passes(b, a, 7)
        self.host.agent.start()
        leaks = []
        wait_for("the rules", lambda: leaks.append(self.passes(b, a, 9)) or self.passes(b, a, 7))
        assert not any(leaks)

    def test_state_and_marks_from_the_host_mislead_nothing(self):
        host = self.create_host(tunnels=True)
        self.create_host("h2", tunnels=True)
        self.create_network("v1", "vxlan", 7)
        self.client.create_security_group("g", egress("udp", 7))
        self.client.create_port("a", "v1", "h1", address(11), security_groups=["g"])
        self.client.create_port("r", "v1", "h2", address(12))
        a, r = self.boot("a", "r")

        def trace(port):
            flow = f"in_port={a.tap},ct_state=trk|est|rpl,ct_zone=0,pkt_mark=0x5"
            return host.switch.appctl(
                "ofproto/trace", "br-int", flow, bytes(udp(a, r, port)).hex()
            ).rpartition("Datapath actions: ")[2]

        assert trace(9).strip() == "drop"
        assert "set(skb_mark(0))" in trace(7).partition("tnl_push")[0]
        assert "tnl_push" in trace(7)
