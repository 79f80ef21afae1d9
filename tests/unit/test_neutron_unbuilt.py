"""A field that is not built blocks its resource or gives a warning. None is passed over."""

import pytest

from dpagent.sources.neutron import routers, unbuilt
from dpagent.sources.neutron.translate import Translation
from tests.unit.neutron import Server, port, synced, wrap


def interface(name, scope=None, address="198.51.100.1", **fields):
    version = "6" if ":" in address else "4"
    return {"id": name, "fixed_ips": [{"ip_address": address}], "address_scopes": {version: scope}, **fields}


def judge(**fields):
    plain = {"id": "r", "_interfaces": [interface("inside")], "gw_port": interface("outside")}
    record = routers.record_of(plain | fields)
    return routers.router(record, "here").problem, [gap.text for gap in unbuilt.gaps([], {}, [record], ())]


def test_a_plain_router_and_one_with_a_scope_for_each_family_have_no_fault():
    assert judge() == (None, [])
    assert judge(_interfaces=[interface("a"), interface("b", "six", "2001:db8::1")]) == (None, [])


def test_what_bears_on_security_blocks_the_router():
    assert "enable_ndp_proxy" in judge(enable_ndp_proxy=True)[0]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"_interfaces": [interface("a", subnets=[{"subnetpool_id": "prefix_delegation"}])]}, "prefix_dele"),
        ({"conntrack_helpers": [{"helper": "tftp", "protocol": "udp", "port": 69}]}, "conntrack_helpers"),
        ({"external_gateways": [{}, {}]}, "external_gateways"),
        ({"enable_default_route_ecmp": True}, "enable_default_route_ecmp"),
        ({"enable_default_route_bfd": True}, "enable_default_route_bfd"),
        ({"external_gateway_info": {"qos_policy_id": "gold"}}, "gateway_ip_qos"),
        ({"_pf_floatingips": [{"id": "f", "floating_ip_address": "203.0.113.9"}]}, "port_forwardings"),
    ],
)
def test_any_other_field_of_a_router_is_named(fields, name):
    problem, [warning] = judge(**fields)
    assert (problem, name in warning) == (None, True)


ON_A_PHYSNET = {"id": "s", "network_type": "flat", "physical_network": "p1"}


@pytest.mark.parametrize(
    ("of_port", "of_network", "name"),
    [
        ({"hints": wrap({"hints": '{"openvswitch": {}}'})}, {}, "hints"),
        ({"qos_policy_id": "gold"}, {}, "qos_policy_id"),
        ({}, {"qos_policy_id": "gold"}, "qos_policy_id"),
        ({}, {"vlan_transparent": True, "segments": [wrap(ON_A_PHYSNET)]}, "vlan_transparent"),
        ({}, {"qinq": True}, "qinq"),
    ],
)
def test_a_field_of_a_port_or_its_network_is_named(of_port, of_network, name):
    server = Server(port(1, **of_port))
    server.objects["Network"][0] |= of_network
    translation = Translation(synced(server))
    [gap] = translation.gaps
    assert (translation.model.ports["p1"].problem, name in gap.text) == (None, True)


def test_a_private_vlan_blocks_its_ports():
    server = Server(port(1))
    server.objects["Network"][0]["pvlan"] = True
    assert "pvlan" in Translation(synced(server)).model.ports["p1"].problem


def test_a_floating_ip_with_a_qos_policy_is_named():
    floating = {"floating_ip_address": "203.0.113.9", "port_id": "p", "fixed_ip_address": "198.51.100.9"}
    both = [floating | {"id": "limited", "qos_policy_id": "gold"}, floating | {"id": "plain"}]
    problem, [warning] = judge(_floatingips=both)
    assert (problem, "add fip_qos" in warning) == (None, True)
