"""IGMP and MLD snooping."""

import functools
import socket
from ipaddress import ip_address

import pytest
from scapy.contrib.igmp import IGMP
from scapy.layers.l2 import Ether

from dpagent.lab.waiting import wait_for
from tests.functional.base import Scenario, address
from tests.functional.frames import Tap, ip, udp

STREAMS = {"233.252.0.1": "01:00:5e:7c:00:01", "ff3e::db8:1": "33:33:0d:b8:00:01"}
VRRP = "224.0.0.18", "01:00:5e:00:00:12"


def joining(guest, group):
    """A socket, whose closing leaves the group."""
    group = ip_address(group)
    with guest.entered():
        index = socket.if_nametoindex("eth0").to_bytes(4, "little")
    if group.version == 4:
        member = guest.open_socket(socket.AF_INET, socket.SOCK_DGRAM)
        member.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, group.packed + bytes(4) + index)
    else:
        member = guest.open_socket(socket.AF_INET6, socket.SOCK_DGRAM)
        member.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, group.packed + index)
    return member


def igmp(guest, kind, group, to):
    return (
        Ether(src=guest.mac, dst="01:00:5e:00:00:01")
        / ip(guest.address, to, ttl=1)
        / IGMP(type=kind, gaddr=group)
    )


class TestSnooping(Scenario):
    def build(self, kind, **options):
        physnets = ["p1"] if kind == "vlan" else []
        self.hosts = [self.create_host(name, tunnels=True, physnets=physnets) for name in ("h1", "h2")]
        for host in self.hosts:
            host.agent.options["ovs"] |= {"igmp_snooping_enable": True, **options}
        self.create_network("n", kind, 7, *physnets)
        self.client.create_subnet("n", "2001:db8::/64")
        for name, host, last in (
            ("source", "h1", 11),
            ("near", "h1", 12),
            ("far", "h2", 13),
            ("old", "h2", 14),
        ):
            self.client.create_port(name, "n", host, address(last), f"2001:db8::{last}")
        return self.boot("source", "near", "far", "old")

    def audience(self, group, mac=None):
        source = self.guests["source"]
        own = "2001:db8::11" if ":" in group else source.address
        return self.receivers(source, udp(source, None, src=own, dst=group, dst_mac=mac or STREAMS[group]))

    def await_audience(self, group, *names):
        wait_for(f"{group} to reach just {names}", lambda: self.audience(group) == list(names))

    @pytest.mark.parametrize("kind", ["vlan", "vxlan"])
    def test_a_stream_reaches_only_those_who_joined(self, kind):
        source, near, far, old = self.build(kind)
        old.sysctl("ipv4/conf/all/force_igmp_version", 2)
        old.sysctl("ipv6/conf/all/force_mld_version", 1)
        assert source.reaches("2001:db8::13")
        assert self.audience(*VRRP) == ["far", "near", "old"]
        for group in STREAMS:
            assert self.audience(group) == []
            with joining(far, group):
                with joining(near, group), joining(old, group):
                    self.await_audience(group, "far", "near", "old")
                self.await_audience(group, "far")

    def test_the_options_flood_unjoined_groups_and_keep_reports_on_their_host(self):
        source, near, far, old = self.build("vxlan", igmp_flood_unregistered=True, igmp_flood_reports=False)
        for group in STREAMS:
            assert self.audience(group) == ["far", "near", "old"]
            with joining(old, group):
                self.await_audience(group, "near", "old")
        for querier, neighbour in ((old, far), (near, source)):
            assert self.receivers(querier, igmp(querier, 0x11, "0.0.0.0", "224.0.0.1"))
            report = igmp(neighbour, 0x16, "233.252.0.9", "233.252.0.9")
            wait_for("it to count as a querier", functools.partial(self.receivers, neighbour, report))
            assert self.receivers(neighbour, report) == [querier.name]

    @pytest.mark.long
    def test_a_restart_cuts_no_stream_and_finds_who_joined_meanwhile(self):
        source, near, far, old = self.build("vxlan")
        for group in STREAMS:
            with joining(far, group):
                self.await_audience(group, "far")
                assert self.hosts[1].agent.kill_and_restart()["flow_mods_sent"] == 0
                self.hosts[0].agent.stop()
                with Tap(near) as tap, joining(near, group):
                    self.hosts[0].agent.start()
                    wait_for("a query", lambda: any(each.dst == "01:00:5e:00:00:01" for each in tap.frames()))
                    self.await_audience(group, "far", "near")
                self.await_audience(group, "far")
            self.await_audience(group)

        assert self.receivers(old, igmp(old, 0x11, "0.0.0.0", "224.0.0.1")) == ["far", "near", "source"]
        self.await_audience("233.252.0.1", "old")
        assert self.receivers(source, igmp(source, 0x16, "233.252.0.9", "233.252.0.9")) == ["old"]
