"""DHCP pools, and a gateway that leases its address, in the model file."""

import json

import pytest

from dpagent.model.format.canonical import canonical
from dpagent.model.format.problems import ModelError
from tests.unit.test_routers import read

SITE = """\
version: 1
networks:
  wan:
    segments:
      wan: {network_type: flat, physical_network: wan}
  shop:
    segments:
      shop: {network_type: flat, physical_network: lan}
    subnets:
      shop-v4:
        cidr: 198.51.100.0/24
        gateway_ip: 198.51.100.1
        dhcp_servers: {h1: 198.51.100.2}
        dhcp_pools:
          - {start: 198.51.100.200, end: 198.51.100.209}
          - {start: 198.51.100.100, end: 198.51.100.149}
ports:
  web: {network: shop, host: h1, mac_address: "fa:16:3e:00:00:0b", fixed_ips: [198.51.100.11]}
routers:
  r:
    host: h1
    interfaces: [shop-v4]
    external_gateway: {network: wan, dhcp: true}
"""
SECOND_ROUTER = "routers:\n  inner: {host: h1, external_gateway: {network: shop, fixed_ips: %s}}\n"


def subnet(fields):
    return "    subnets:\n", f"    subnets:\n      more: {{{fields}}}\n"


def test_the_canonical_form_reads_the_same():
    model = read(SITE.replace("dhcp: true", "dhcp: true, mac_address: 02-00-00-00-00-01"))
    assert read(json.dumps(canonical(model))) == model
    assert [pool.size for pool in model.networks["shop"].subnets[0].dhcp_pools] == [50, 10]
    assert model.routers["r"].gateway_dhcp
    assert model.ports["gateway:r"].mac_address == "02:00:00:00:00:01"


def test_a_port_may_forward_for_a_whole_pool():
    assert read(SITE.replace("[198.51.100.11]", "[], allowed_address_pairs: {ip_address: 198.51.100.0/24}"))


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("[198.51.100.11]", "[198.51.100.149]", "port 'web'.* is in 198.51.100.100-198.51.100.149"),
        ("[198.51.100.11]", "[], allowed_address_pairs: {ip_address: 198.51.100.100}", "the dhcp_pools"),
        ("routers:\n", SECOND_ROUTER % "198.51.100.200", "router 'inner'.*the dhcp_pools"),
        ("start: 198.51.100.100", "start: 198.51.100.2", "holds 198.51.100.2, the address of the DHCP"),
        ("gateway_ip: 198.51.100.1", "gateway_ip: 198.51.100.209", "the gateway_ip"),
        ("end: 198.51.100.149", "end: 198.51.100.99", "is below start"),
        ("end: 198.51.100.149", "end: 198.51.100.200", "overlaps"),
        ("end: 198.51.100.209", "end: 198.51.100.255", "not a host address"),
        (", end: 198.51.100.209", "", "end is missing"),
        ("        dhcp_servers: {h1: 198.51.100.2}\n", "", "dhcp_pools needs dhcp_servers"),
        (
            *subnet("cidr: '2001:db8::/64', dhcp_pools: {start: '2001:db8::5', end: '2001:db8::9'}"),
            "IPv4 only",
        ),
        (
            *subnet(
                "cidr: 198.18.0.0/16, dhcp_servers: {h1: 198.18.0.2}, "
                "dhcp_pools: {start: 198.18.1.0, end: 198.18.65.0}"
            ),
            "16385 addresses, and the limit is 16384",
        ),
        ("dhcp: true", "dhcp: false", "fixed_ips is missing"),
        ("dhcp: true", "dhcp: maybe", "dhcp 'maybe'"),
        ("network: wan, dhcp", "network: wan, fixed_ips: [203.0.113.2], dhcp", "which dhcp provides"),
        ("    host: h1\n", "    host: h1\n    distributed: true\n", "dhcp is not supported with distributed"),
        ("    host: h1\n", "    hosts: [h1, h2]\n    ha_network: shop\n", "dhcp is not supported with hosts"),
        (
            "    host: h1\n",
            "    host: h1\n    floating_ips: {203.0.113.9: web}\n",
            "dhcp is not supported with floating_ips",
        ),
        (
            "routers:\n",
            SECOND_ROUTER % "198.51.100.9, mac_address: '02:00:00:00:00:01'",
            "only for a gateway with dhcp",
        ),
    ],
)
def test_a_fault_is_refused_by_name(old, new, complaint):
    assert SITE.count(old) == 1
    with pytest.raises(ModelError, match=complaint):
        read(SITE.replace(old, new))


def test_a_floating_ip_may_not_be_in_a_pool():
    pooled = (
        "    subnets:\n      wan-v4: {cidr: 203.0.113.0/24, dhcp_servers: {h1: 203.0.113.3}, "
        "dhcp_pools: {start: 203.0.113.9, end: 203.0.113.9}}\n  shop:\n    segments"
    )
    text = SITE.replace("  shop:\n    segments", pooled)
    text = text.replace("dhcp: true}", "fixed_ips: [203.0.113.2]}\n    floating_ips: {203.0.113.9: web}")
    with pytest.raises(ModelError, match=r"floating IP '203.0.113.9' is in .* dhcp_pools"):
        read(text)
