"""Reading the frames that the switch reports, putting them into words, and bounding what they cost."""

import asyncio
from collections import Counter
from ipaddress import ip_address
from pathlib import Path

import pytest
from hypothesis import strategies as st
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.inet6 import ICMPv6EchoRequest, IPv6, IPv6ExtHdrFragment, IPv6ExtHdrHopByHop
from scapy.layers.l2 import ARP, Dot1Q, Ether

from dpagent.cli.monitor import as_text
from dpagent.features.base import FeatureSettings
from dpagent.features.compute import Features
from dpagent.model.decision_words import describe
from dpagent.model.decisions import Check, Sighting, Topic
from dpagent.model.headers import read_headers
from dpagent.model.locality import Locality, Plug
from dpagent.model.resources import Direction, Model
from dpagent.model.share import Attachment
from dpagent.model.store import difference
from dpagent.model.view import HostView
from dpagent.ovs import witness
from dpagent.ovs.bridge import Bridge
from dpagent.ovs.flow import Role
from dpagent.ovs.match import match
from dpagent.ovs.messages import PacketIn
from dpagent.ovs.pipeline.layout import CHECK, MONITOR, OUTCOME
from dpagent.ovs.pipeline.taps import Place, Rate
from tests.unit.models import read

LINK = Ether(src="fa:16:3e:00:00:01", dst="fa:16:3e:00:00:02")
V4, V6 = IP(src="203.0.113.5", dst="198.51.100.11"), IPv6(src="2001:db8::1", dst="2001:db8::2")
FRAMES = [
    (LINK / Dot1Q(vlan=7) / V4 / TCP(sport=1, dport=2), "tcp", (1, 2), None),
    (LINK / IP(src=V4.src, dst=V4.dst, options=b"\1" * 8) / UDP(sport=1, dport=2), "udp", (1, 2), None),
    (LINK / IP(src=V4.src, dst=V4.dst, frag=3) / UDP(sport=1, dport=2), "udp", (None, None), None),
    (LINK / V4 / ICMP(type=3, code=4), "icmp", (None, None), 3),
    (LINK / V6 / IPv6ExtHdrHopByHop() / IPv6ExtHdrFragment(m=1) / UDP(sport=1, dport=2), "udp", (1, 2), None),
    (LINK / V6 / IPv6ExtHdrFragment(offset=3) / UDP(sport=1, dport=2), "udp", (None, None), None),
    (LINK / V6 / ICMPv6EchoRequest(), "icmpv6", (None, None), 128),
    (LINK / ARP(hwsrc=LINK.src, psrc=V4.src, pdst=V4.dst), "arp", (None, None), None),
]
MODEL = """
version: 1
networks: {n: {segments: {s: {network_type: local}}, subnets: {v4: {cidr: 198.51.100.0/24}}}}
address_groups: {offices: {addresses: [203.0.113.0/29]}}
security_groups:
  admin: {rules: [{direction: ingress, protocol: tcp, port_range_min: 22, remote_address_group: offices}]}
  mtu: {rules: [{direction: ingress, protocol: icmp, port_range_min: 3, port_range_max: 4}]}
  web:
    rules:
      - {direction: ingress, protocol: tcp, port_range_min: 20, port_range_max: 80}
      - {direction: ingress, protocol: udp, remote_group: web}
      - {direction: egress}
ports:
  a:
    network: n
    host: h1
    mac_address: fa:16:3e:00:00:02
    fixed_ips: [198.51.100.11]
    security_groups: [admin, mtu, web]
"""


@pytest.fixture(scope="module")
def view():
    view = HostView(Locality("h1"))
    view.apply(difference(Model(), read(MODEL)))
    view.set_plug("a", Plug("tap1", 1))
    features = Features(view, FeatureSettings())
    features.compute()
    view.confirm_vlans(view.vlans.allocations)
    features.compute()
    return view


@pytest.mark.parametrize(("frame", "protocol", "ports", "icmp_type"), FRAMES)
def test_headers_are_found_behind_tags_options_and_extensions(frame, protocol, ports, icmp_type):
    headers = read_headers(bytes(frame))
    assert headers.source == ip_address(V6.src if IPv6 in frame else V4.src)
    assert (headers.protocol_name, headers.icmp_type) == (protocol, icmp_type)
    assert (headers.source_port, headers.destination_port) == ports


def test_any_frame_gets_words(view, fuzz):
    def check(case):
        frame, length, place, noise, where, is_allowed = case
        data = (frame[:place] + noise + frame[place + len(noise) :])[:length]
        decision = describe(view, Sighting(0, Topic("a", is_allowed), Direction.INGRESS, where, data))
        assert decision.reason.isprintable()
        assert decision.is_allowed == is_allowed

    frames, places = st.sampled_from([bytes(each[0]) for each in FRAMES]), st.integers(0, 90)
    fuzz(
        st.tuples(frames, places, places, st.binary(max_size=4), st.sampled_from(Check), st.booleans()), check
    )


@pytest.mark.parametrize(
    ("source", "payload", "groups"),
    [
        ("203.0.113.5", TCP(dport=22), ("admin", "web")),
        ("203.0.113.8", TCP(dport=22), ("web",)),
        ("203.0.113.5", TCP(dport=81), ()),
        ("203.0.113.5", ICMP(type=3, code=4), ("mtu",)),
        ("203.0.113.5", ICMP(type=3, code=1), ()),
        ("198.51.100.11", UDP(), ("web",)),
        ("198.51.100.12", UDP(), ()),
    ],
)
def test_every_group_that_allows_a_connection_is_named(view, source, payload, groups):
    frame = bytes(LINK / IP(src=source, dst=V4.dst) / payload)
    sighting = Sighting(0, Topic("a", True), Direction.INGRESS, Check.RULES, frame)
    assert describe(view, sighting).security_groups == groups


@pytest.mark.parametrize(("topics", "pps"), [(0, 100), (32, 100), (33, 64), (500, 8), (512, 8), (10_000, 1)])
def test_many_ports_share_the_switchs_budget(topics, pps):
    assert witness.shared(Rate(100, 25), topics) == Rate(pps, 25)


def test_what_the_loop_has_no_time_for_is_counted_against_the_busiest_port(view, monkeypatch):
    monkeypatch.setattr(witness, "_SECONDS_FOR_A_BATCH", -1)
    monkeypatch.setattr(witness, "_MOST_WAITING", 3)
    monkeypatch.setattr(witness, "_SECONDS_BETWEEN_COUNTS", 0.01)
    shown, skipped, done = Counter(), Counter(), asyncio.Event()

    def deliver(decisions, counts):
        shown.update(each.port_id for each in decisions)
        skipped.update({topic.port_id: count for topic, count in counts.items()})
        if shown.total() + skipped.total() == 101:
            done.set()

    async def flood():
        subject = witness.Witness(view, Bridge("br-int", Role.INTEGRATION, Path(), print), deliver)
        for number, name in enumerate(("loud", "quiet"), 1):
            subject.watch(MONITOR, Topic(name, False), Place(number, Attachment(number)), Rate(1, 1))
        marks = match(reg5=1 << OUTCOME.offset | Check.RULES << CHECK.offset)
        for number in (*[1] * 100, 2):
            subject.take(PacketIn(0, MONITOR.number, number, b"", number, marks))
        await asyncio.wait_for(done.wait(), 60)

    asyncio.run(flood())
    assert (shown, skipped) == ({"loud": 3, "quiet": 1}, {"loud": 97})


def test_a_ports_name_cannot_steer_the_terminal():
    report = dict.fromkeys(("source_mac", "destination_mac", "icmp_type")) | {
        "time": "2030-01-01T00:00:00.000+00:00",
        "verdict": "dropped",
        "port": "a",
        "port_name": "\x1b[2J\nweb",
        "direction": "egress",
        "protocol": "tcp",
        "source": "2001:db8::1",
        "source_port": 1,
        "destination": "2001:db8::2",
        "destination_port": 2,
        "reason": "why",
    }
    expected = "dropped from a (\\x1b[2J\\nweb): tcp [2001:db8::1]:1 > [2001:db8::2]:2: why"
    assert as_text(report).partition(" ")[2] == expected
