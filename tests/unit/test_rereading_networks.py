"""Editing networks and removing groups gives what reading the whole does, without reading the ports again."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpagent.extensions.registry import model_parser
from tests.unit.test_rereading import afresh, outcome

MODEL = """\
version: 1
hosts:
  h1: {tunnel_ip: 192.0.2.1}
  h2: {tunnel_ip: 192.0.2.2}
networks:
  shop:
    segments: {shop: {network_type: gre, segmentation_id: 1}}
    subnets:
      shop: {cidr: 198.51.100.0/24, gateway_ip: 198.51.100.1, dhcp_servers: {h1: 198.51.100.2}}
      unused: {cidr: 198.18.1.0/24}
  wan:
    segments: {wan: {network_type: flat, physical_network: wan}}
    subnets: {wan: {cidr: 203.0.113.0/24}}
  sync: {segments: {sync: {network_type: gre, segmentation_id: 2}}}
  vpn: {segments: {vpn: {network_type: vxlan, segmentation_id: 3}}}
  idle: {segments: {idle: {network_type: vxlan, segmentation_id: 4}}, subnets: {idle: {cidr: 198.18.2.0/24}}}
address_groups:
  listed: {addresses: 198.18.0.1}
  unlisted: {}
security_groups:
  named: {}
  used: {rules: [{direction: egress, remote_group: named}, {direction: egress, remote_address_group: listed}]}
  unused: {rules: [{direction: egress, remote_group: unused}]}
  logged: {}
ports:
  till: {network: shop, host: h1, fixed_ips: 198.51.100.11}
  far: {network: shop, host: h2, fixed_ips: 198.51.100.200, security_groups: used}
routers:
  r:
    hosts: [h1, h2]
    ha_network: sync
    interfaces: [shop]
    external_gateway: {network: wan, fixed_ips: 203.0.113.2}
    floating_ips: {203.0.113.10: till}
extensions:
  port_forwarding:
    rules:
      a: {router: r, external_ip: 203.0.113.9, protocol: tcp, external_port: 1, port: till, internal_port: 2}
  bgpvpn:
    local_as: 64497
    vpns: {v: {network: vpn, vni: 100, route_targets: "64496:1"}}
  log:
    logs: {l: {security_groups: logged}}
"""


def without(start):
    """It leaves a remark, so that the edit can be undone."""
    [line] = [each for each in MODEL.splitlines() if each.startswith(start)]
    return line, f"  # no {line.strip()[::-1]}"


NEW_NETWORK = "  new: {segments: {new: {network_type: vxlan, segmentation_id: 9}}}\n  wan:\n"
HARMLESS = [
    ("  wan:\n", NEW_NETWORK),
    ("  shop:\n", "  shop:\n    mtu: 1300\n"),
    ("  wan:\n", "  wan:\n    mtu: 1400\n"),
    ("{cidr: 198.18.1.0/24}", "{cidr: 198.18.3.0/24, dhcp_servers: {h2: 198.18.3.2}}"),
    ("gateway_ip: 198.51.100.1,", "gateway_ip: 198.51.100.3,"),
    ("h1: 198.51.100.2}", "h2: 198.51.100.4}"),
    ("203.0.113.0/24", "203.0.113.0/25"),
    ("segmentation_id: 4", "segmentation_id: 8"),
    *map(without, ("  idle:", "      unused:", "  unused:", "  unlisted:")),
]
OTHERS = [
    ("198.51.100.0/24", "198.51.100.0/25"),
    ("198.51.100.0/24", "198.51.100.0/23"),
    ("h1: 198.51.100.2}", "h1: 198.51.100.11}"),
    ("h1: 198.51.100.2}", "h3: 198.51.100.2}"),
    ("198.51.100.2}}", "198.51.100.2}, dhcp_pools: {start: 198.51.100.9, end: 198.51.100.12}}"),
    ("{cidr: 203.0.113.0/24}", "{cidr: 203.0.113.0/24, gateway_ip: 203.0.113.9}"),
    ("{cidr: 203.0.113.0/24}", "{cidr: 203.0.113.0/24, gateway_ip: 203.0.113.10}"),
    ("203.0.113.0/24", "203.0.113.0/29"),
    ("gateway_ip: 198.51.100.1, ", "dns_nameservers: 198.51.100.1, "),
    ("      shop: {cidr", "      renamed: {cidr"),
    ("subnets: {idle:", "subnets: {shop:"),
    ("segmentation_id: 4", "segmentation_id: 3"),
    ("segmentation_id: 4", "segmentation_id: 100"),
    ("segmentation_id: 3", "segmentation_id: 100"),
    ("{network_type: gre, segmentation_id: 1}", "{network_type: local}"),
    ("{network_type: gre, segmentation_id: 2}", "{network_type: local}"),
    ("  shop:\n", "  shop:\n    vlan_transparent: true\n"),
    ("network: shop, host: h2, fixed_ips: 198.51.100.200", "network: idle, host: h2, fixed_ips: 198.18.2.9"),
    ("198.51.100.200", "198.18.1.9"),
    ("security_groups: used", "security_groups: unused"),
    *map(without, ("  sync:", "  vpn:", "  listed:", "  named:", "  used:", "  logged:", "  far:")),
]


def toggled(text, old, new):
    return text.replace(new, old, 1) if new in text else text.replace(old, new, 1)


def test_each_edit_reads_as_the_whole_does_and_a_harmless_one_reads_no_port():
    parse, sound = model_parser(under_neutron=False), afresh(MODEL)
    assert sound.warnings == []
    for edit in HARMLESS + OTHERS:
        before, text = outcome(parse, MODEL), toggled(MODEL, *edit)
        after = outcome(parse, text)
        assert before == sound != after == afresh(text), edit
        assert edit not in HARMLESS or after.model.ports["till"] is before.model.ports["till"], edit


@pytest.mark.parametrize("examples", [25, pytest.param(2000, marks=pytest.mark.long)])
def test_any_series_of_edits_reads_as_the_whole_does(examples):
    edits = st.sampled_from(HARMLESS) | st.sampled_from(OTHERS)

    @settings(max_examples=examples)
    @given(st.lists(st.lists(edits, min_size=1, max_size=3), max_size=6))
    def check(rounds):
        parse, sound = model_parser(under_neutron=False), MODEL
        for batch in rounds:
            outcome(parse, text := sound)
            for edit in batch:
                text = toggled(text, *edit)
            expected = afresh(text)
            assert outcome(parse, text) == expected
            sound = sound if isinstance(expected, list) else text

    check()
