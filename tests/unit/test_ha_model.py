"""HA routers in the model file."""

import json

import pytest

from dpagent.model.format.canonical import canonical
from dpagent.model.format.problems import ModelError
from tests.unit.models import read

SITE = """
version: 1
hosts: {h1: {tunnel_ip: 192.0.2.1}, h2: {tunnel_ip: 192.0.2.2}, h0: {tunnel_ip: 192.0.2.3}}
networks:
  sync:
    segments: {sync-0: {network_type: vxlan, segmentation_id: 1}}
  shop:
    segments: {shop-0: {network_type: vlan, physical_network: lan, segmentation_id: 2}}
    subnets: {shop-v4: {cidr: 198.51.100.0/24, gateway_ip: 198.51.100.1}}
  wan:
    segments: {wan-0: {network_type: flat, physical_network: wan}}
    subnets: {wan-v4: {cidr: 203.0.113.0/24, gateway_ip: 203.0.113.1}}
routers:
  r:
    hosts: [h1, h2]
    ha_network: sync
    interfaces: [shop-v4]
    external_gateway: {network: wan, fixed_ips: [203.0.113.2]}
"""


def test_the_canonical_form_reads_the_same():
    model = read(SITE)
    assert canonical(model)["routers"]["r"]["hosts"] == ["h1", "h2"]
    assert read(json.dumps(canonical(model))) == model


def test_a_router_keeps_its_ports_and_macs_when_it_gets_more_hosts():
    plain = read(SITE.replace("hosts: [h1, h2]\n    ha_network: sync", "host: h1"))
    two, three = read(SITE), read(SITE.replace("[h1, h2]", "[h0, h1, h2]"))
    for name, port in plain.ports.items():
        assert (two.ports[name].mac_address, two.ports[name].other_hosts) == (port.mac_address, ("h2",))
    assert three.routers["r"].ha.members[1:] == two.routers["r"].ha.members


def test_hosts_whose_names_hash_alike_get_different_addresses():
    names = "plumless", "buckeroo"
    members = read(SITE.replace("h1", names[0]).replace("h2", names[1])).routers["r"].ha.members
    assert len({member.address for member in members}) == 2


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("hosts: [h1, h2]", "hosts: [h1, h2]\n    host: h1", "host and hosts are both given"),
        ("hosts: [h1, h2]", "host: h1", "ha_network needs hosts"),
        ("[h1, h2]", "[h1]", "at least two"),
        ("[h1, h2]", "[]", "at least two"),
        ("[h1, h2]", "[h1, h1]", "names 'h1' twice"),
        ("[h1, h2]", "[a, b, c, d, e, f, g, h, i]", "the limit is 8"),
        ("[h1, h2]", "[h1, h3]", "ha_network 'sync' can't reach 'h3', which has no tunnel_ip"),
        ("    ha_network: sync\n", "", "ha_network is missing"),
        ("ha_network: sync", "ha_network: synk", "did you mean 'sync'"),
        ("vxlan, segmentation_id: 1", "local", "ha_network 'sync' is local"),
        ("vlan, physical_network: lan, segmentation_id: 2", "local", "network 'shop' is local"),
        ("segmentation_id: 1}", "segmentation_id: 1}, more: {network_type: local}", "several segments"),
        ("  sync:\n", "  sync:\n    admin_state_up: false\n", "admin_state_up false"),
        ("198.51.100.", "169.254.0.", "overlaps 169.254.0.0/24, which VRRP uses"),
    ],
)
def test_what_cannot_work_is_refused_once_with_its_cause(old, new, complaint):
    assert old in SITE
    with pytest.raises(ModelError, match=complaint) as refusal:
        read(SITE.replace(old, new))
    assert len(refusal.value.problems) == 1
