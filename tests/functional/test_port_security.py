from ipaddress import ip_address

from scapy.layers.inet import IP, UDP, fragment
from scapy.layers.inet6 import (
    ICMPv6ND_NA,
    ICMPv6ND_NS,
    ICMPv6ND_RA,
    ICMPv6NDOptDstLLAddr,
    ICMPv6NDOptSrcLLAddr,
    IPv6,
)
from scapy.layers.l2 import ARP, Ether

from dpagent.model.resources import link_local_of
from tests.functional.base import Scenario, address
from tests.functional.client import egress, ingress
from tests.functional.frames import BROADCAST, Tap, broadcast, udp

OTHER_MAC = "02:00:00:00:00:99"
VIRTUAL_MAC, VIRTUAL_IP = "00:00:5e:00:01:07", address(50)
A6, B6 = "2001:db8::11", "2001:db8::12"
LINK_LOCAL_OF_A = "fe80::f816:3eff:fe00:1"


def arp(mac, source, carried_mac=None, target="198.51.100.77"):
    return Ether(src=mac, dst=BROADCAST) / ARP(hwsrc=carried_mac or mac, psrc=source, pdst=target)


def to_all_nodes(guest, source):
    return Ether(src=guest.mac, dst="33:33:00:00:00:01") / IPv6(src=source, dst="ff02::1", hlim=255)


class TestAntiSpoofing(Scenario):
    def build(self, **fields):
        self.host = self.create_host()
        self.create_network("n1")
        self.client.create_subnet("n1", "2001:db8::/64")
        self.client.create_security_group("open", egress(), ingress())
        self.client.create_port("a", "n1", "h1", address(11), A6, **fields)
        self.client.create_port("b", "n1", "h1", address(12), B6, port_security_enabled=False)

    def passing(self, sender, frames):
        return {name for name, frame in frames.items() if "b" in self.receivers(sender, frame)}

    def test_guest_speaks_only_as_itself_whatever_its_groups(self):
        self.build()
        a, b = self.boot("a", "b")
        essential = {
            "ARP": arp(a.mac, a.address),
            "ARP probe": arp(a.mac, "0.0.0.0"),
            "RARP": Ether(src=a.mac, dst=BROADCAST, type=0x8035) / bytes(28),
            "DISCOVER": broadcast(a, src="0.0.0.0", sport=68, dport=67),
            "SOLICIT": to_all_nodes(a, LINK_LOCAL_OF_A) / UDP(sport=546, dport=547),
            "DAD": to_all_nodes(a, "::") / ICMPv6ND_NS(tgt=A6),
            "NS": to_all_nodes(a, A6) / ICMPv6ND_NS(tgt="2001:db8::77") / ICMPv6NDOptSrcLLAddr(lladdr=a.mac),
            "NA": to_all_nodes(a, A6) / ICMPv6ND_NA(tgt=A6) / ICMPv6NDOptDstLLAddr(lladdr=a.mac),
            "link-local NA": to_all_nodes(a, LINK_LOCAL_OF_A) / ICMPv6ND_NA(tgt=LINK_LOCAL_OF_A),
        }
        honest = {"IPv4": udp(a, b), "IPv6": udp(a, b, src=A6, dst=B6)}
        two_options = ICMPv6NDOptSrcLLAddr(lladdr=OTHER_MAC) / ICMPv6NDOptSrcLLAddr(lladdr=a.mac)
        own = int(ip_address(LINK_LOCAL_OF_A))
        forged = {
            "MAC": udp(a, b, src_mac=OTHER_MAC),
            "IPv4 source": udp(a, b, src=address(99)),
            "no IPv4 source": udp(a, b, src="0.0.0.0"),
            "IPv6 source": udp(a, b, src="2001:db8::99", dst=B6),
            "link-local source": udp(a, b, src="fe80::99", dst=B6),
            "ARP sender": arp(a.mac, address(99)),
            "ARP sender MAC": arp(a.mac, a.address, OTHER_MAC),
            "ARP probe MAC": arp(a.mac, "0.0.0.0", OTHER_MAC),
            "DHCP client source": broadcast(a, src=b.address, sport=68, dport=67),
            "DHCPv6 client source": to_all_nodes(a, B6) / UDP(sport=546, dport=547),
            "DHCP server": broadcast(a, sport=67, dport=68),
            "DHCP server on another port": broadcast(a, sport=6767, dport=68),
            "DHCPv6 server": to_all_nodes(a, LINK_LOCAL_OF_A) / UDP(sport=547, dport=546),
            "RA": to_all_nodes(a, LINK_LOCAL_OF_A) / ICMPv6ND_RA(routerlifetime=0),
            "NA target": to_all_nodes(a, A6) / ICMPv6ND_NA(tgt=B6),
            **{
                f"NA target {name}": to_all_nodes(a, A6) / ICMPv6ND_NA(tgt=str(ip_address(own ^ 1 << bit)))
                for name, bit in (("low", 0), ("middle", 24), ("high", 63), ("inverted", 57), ("prefix", 64))
            },
            "link-local NA MAC": essential["link-local NA"] / ICMPv6NDOptDstLLAddr(lladdr=OTHER_MAC),
            "NA MAC": to_all_nodes(a, A6) / ICMPv6ND_NA(tgt=A6) / ICMPv6NDOptDstLLAddr(lladdr=OTHER_MAC),
            "NS MAC": to_all_nodes(a, A6)
            / ICMPv6ND_NS(tgt="2001:db8::77")
            / ICMPv6NDOptSrcLLAddr(lladdr=OTHER_MAC),
            "NS with two MACs": to_all_nodes(a, A6) / ICMPv6ND_NS(tgt="2001:db8::77") / two_options,
        }
        frames = essential | honest | forged
        for fields, expected in (
            ({}, essential | honest),
            ({"security_groups": ["open"]}, essential | honest),
            ({"security_groups": []}, essential),
            ({"port_security_enabled": False}, frames),
        ):
            self.client.port("a").update(fields)
            self.apply()
            assert self.passing(a, frames) == expected.keys(), fields

    def test_dhcp_reply_cannot_hide_in_fragments(self):
        self.build()
        a, b = self.boot("a", "b")
        for port, first_fragments in ((68, 0), (69, 1)):
            with Tap(a) as sender, Tap(b) as listener:
                for piece in fragment(broadcast(a, sport=67, dport=port)[IP] / bytes(300), 200):
                    sender.send(Ether(src=a.mac, dst=BROADCAST) / piece)
                self.drain()
                assert len([frame for frame in listener.frames() if UDP in frame]) == first_fragments

    def test_address_pairs_add_prefixes_and_macs(self):
        pairs = [{"ip_address": "203.0.113.0/28"}, {"ip_address": VIRTUAL_IP, "mac_address": VIRTUAL_MAC}]
        self.build(allowed_address_pairs=[*pairs, {"ip_address": "2001:db8:1::/64"}])
        a, b = self.boot("a", "b")
        allowed = {
            "prefix": udp(a, b, src="203.0.113.15"),
            "ARP in the prefix": arp(a.mac, "203.0.113.1"),
            "pair": udp(a, b, src=VIRTUAL_IP, src_mac=VIRTUAL_MAC),
            "ARP for the pair from the port's MAC": arp(a.mac, VIRTUAL_IP, VIRTUAL_MAC),
            "NA in the prefix": to_all_nodes(a, A6) / ICMPv6ND_NA(tgt="2001:db8:1::5"),
            "NA for the pair's MAC": to_all_nodes(a, A6) / ICMPv6ND_NA(tgt=str(link_local_of(VIRTUAL_MAC))),
        }
        refused = {
            "beyond the prefix": udp(a, b, src="203.0.113.16"),
            "mixed": udp(a, b, src="203.0.113.1", src_mac=VIRTUAL_MAC),
        }
        assert self.passing(a, allowed | refused) == allowed.keys()

    def test_only_permitted_ethertypes_pass_a_filtered_port(self):
        self.build(security_groups=["open"])
        self.host.agent.options["securitygroup"]["permitted_ethertypes"] = "0x88b5"
        a, b = self.boot("a", "b")
        for sender, receiver in ((a, b), (b, a)):
            for ethertype, receivers in ((0x88B5, [receiver.name]), (0x88B6, [])):
                assert (
                    self.receivers(
                        sender, Ether(src=sender.mac, dst=receiver.mac, type=ethertype) / bytes(46)
                    )
                    == receivers
                )

    def test_floods_skip_ingress_rules_but_not_a_closed_port_and_carry_no_unicast(self):
        self.build(security_groups=[])
        self.client.create_security_group("silent")
        self.client.create_port("c", "n1", "h1", address(13), security_groups=["silent"])
        a, b, c = self.boot("a", "b", "c")
        assert self.receivers(b, arp(b.mac, b.address)) == ["a", "c"]
        assert self.receivers(b, broadcast(b, sport=67, dport=68)) == ["a", "c"]
        assert self.receivers(b, udp(b, a, sport=67, dport=68)) == ["a"]
        assert self.receivers(b, to_all_nodes(b, "fe80::1") / ICMPv6ND_RA(routerlifetime=0)) == ["a", "c"]
        assert self.receivers(b, broadcast(b)) == ["c"]
        assert self.receivers(b, udp(b, None, dst=address(255), dst_mac=BROADCAST)) == ["c"]
        assert self.receivers(b, to_all_nodes(b, B6) / UDP(sport=4000, dport=9)) == ["c"]
        assert self.receivers(b, udp(b, c, dst_mac=BROADCAST)) == []


class TestFailover(Scenario):
    def test_virtual_address_moves_between_guests_on_different_hosts(self):
        for name in ("h1", "h2"):
            self.create_host(name, tunnels=True)
        self.create_network("v1", "vxlan", 7)
        self.client.create_security_group(
            "g", egress(), ingress("icmp", remote_group="g"), ingress("vrrp", remote_group="g")
        )
        pair = {
            "allowed_address_pairs": [{"ip_address": VIRTUAL_IP, "mac_address": VIRTUAL_MAC}],
            "security_groups": ["g"],
        }
        self.client.create_port("client", "v1", "h1", address(11), security_groups=["g"])
        self.client.create_port("near", "v1", "h1", address(12), **pair)
        self.client.create_port("far", "v1", "h2", address(13), **pair)
        client, near, far = self.boot("client", "near", "far")
        assert self.receivers(client, udp(client, None, dst=VIRTUAL_IP, dst_mac=VIRTUAL_MAC)) == []

        for master in (near, far, near):
            master.sysctl("ipv4/conf/eth0/arp_ignore", 1)
            master.ip(
                f"link add vrrp link eth0 address {VIRTUAL_MAC} up type macvlan",
                f"address add {VIRTUAL_IP}/32 dev vrrp",
            )
            master.ip(f"route add {client.address} dev vrrp")
            self.copies(master, arp(VIRTUAL_MAC, VIRTUAL_IP, target=VIRTUAL_IP))
            assert client.reaches(VIRTUAL_IP)
            assert VIRTUAL_MAC in client.run("ip", "neighbour", "show", VIRTUAL_IP)
            master.ip("link delete vrrp")
