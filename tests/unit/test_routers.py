"""Routers in the model file, and the L3 extension API's checks."""

import json
import re
from ipaddress import ip_address

import pytest

from dpagent.dhcp.render import render
from dpagent.extensions import registry
from dpagent.extensions.api import (
    Chain,
    Connections,
    Dnat,
    Jump,
    L3Extension,
    Rule,
    RuleError,
    Stage,
    Verdict,
)
from dpagent.extensions.builtin.fwaas import Fwaas
from dpagent.extensions.testing import FakeNeutron, L3Harness
from dpagent.host.metadata_settings import MetadataSettings
from dpagent.model.format.canonical import canonical
from dpagent.model.format.problems import ModelError
from dpagent.model.share import DhcpSegment
from tests.unit.models import ROOT

SITE = (ROOT / "examples/edge-site.yaml").read_text()


def read(text):
    return registry.model_parser(under_neutron=False)([("site.yaml", text.encode())]).model


def test_the_canonical_form_of_a_site_reads_the_same():
    model = read(SITE)
    assert read(json.dumps(canonical(model))) == model
    assert [str(each.fixed_ip) for each in model.routers["gateway"].floating_ips] == ["198.51.100.11"]


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("[shop-v4]", "[shop-v6]", "did you mean 'shop-v4'"),
        ("[shop-v4]", "[shop-v4, wan-v4]", "overlap"),
        ("        gateway_ip: 198.51.100.1\n", "", "has no gateway_ip"),
        ("[198.51.100.12]", "[198.51.100.1]", "already used by port 'till'"),
        ("fixed_ips: [203.0.113.2]", "fixed_ips: [203.0.113.1]", "is the gateway of subnet"),
        (", fixed_ips: [203.0.113.2]", "", "fixed_ips is missing"),
        ("203.0.113.10: web", "192.0.2.10: web", "not a free address of network 'wan'"),
        ("203.0.113.10: web", "203.0.113.2: web", "already used"),
        ("203.0.113.10: web", "203.0.113.10: ids", "has no IPv4 address"),
        ("203.0.113.10: web", "203.0.113.10: web, 203.0.113.11: web", "port 'web' is already used"),
        ("    external_gateway: {network: wan, fixed_ips: [203.0.113.2]}\n", "", "needs an external_gateway"),
        ("[shop-v4]", "[shop-v4]\n    routes: {destination: 192.0.2.0/24, nexthop: 192.0.2.1}", "on none of"),
        ("[shop-v4]", "[shop-v4]\n    ha: true", "unknown key 'ha'"),
        ("action: deny", "action: drop", "not one of allow, deny, reject"),
        ("protocol: tcp, destination_port: 25", "destination_port: 25", "needs the protocol"),
        ("destination_port: 25", "destination_port: '30:20'", "not a port"),
        ("{action: allow}", "{action: allow, protocol: }", "protocol has no value"),
        ("routers: [gateway]", "routers: [gatway]", "did you mean 'gateway'"),
        ("external_ip: 203.0.113.2", "external_ip: 203.0.113.10", "is a floating IP"),
        ("external_ip: 203.0.113.2", "external_ip: 203.0.113.1", "already used by the gateway"),
        ("internal_port: 22", "internal_port: 22-23", "as long as external_port"),
        ("port: till, internal", "port: ids, internal", "has no such IPv4 address"),
    ],
)
def test_a_fault_is_refused_once_by_name(old, new, complaint):
    assert old in SITE
    with pytest.raises(ModelError, match=complaint) as refusal:
        read(SITE.replace(old, new))
    assert len(refusal.value.problems) == 1


class Bare(L3Extension):
    def consume_api(self, api):
        self.api = api


def chain(action=Verdict.DROP, name="c", **conditions):
    return lambda api: api.set_chains("r", [Chain(name, [Rule(action, **conditions)], Stage.FORWARD)])


@pytest.mark.parametrize(
    ("statement", "complaint"),
    [
        (chain(name="c; flush ruleset"), "not a valid id"),
        (chain("accept"), "not an action"),
        (chain(Jump("forward")), "not one of these chains"),
        (chain(source="$(reboot)"), "not an address"),
        (chain(source="192.0.2.0/24", destination="::/0"), "all IPv4 or all IPv6"),
        (chain(destination_ports=22), "need the protocol"),
        (chain(in_port="eth0"), "not a port of this router"),
        (chain(Dnat("192.0.2.1", range(1, 4)), protocol="tcp", destination_ports=range(1, 3)), "as long as"),
        (lambda api: api.set_addresses("elsewhere", [("p", "192.0.2.1")]), "not on this host"),
        (lambda api: api.set_routes("r", [("::/0", "192.0.2.1")]), "not IPv6"),
        (
            lambda api: api.delete_connections("r", Connections(protocol="tcp", source="0.0.0.0/0")),
            "name an address",
        ),
    ],
)
def test_a_wrong_statement_is_refused_by_name(statement, complaint):
    host = L3Harness(Bare)
    host.add_router("r", interfaces={"p": "198.51.100.1/24"})
    with pytest.raises(RuleError, match=complaint):
        statement(host.extension.api)


def test_a_group_that_fwaas_cannot_enforce_denies_all_and_says_so():
    rule = {
        "id": "x",
        "enabled": True,
        "action": "allow",
        "ip_version": 4,
        "source_firewall_group_id": "other",
    }
    group = {"id": "g", "add-port-ids": ["p"], "admin_state_up": True, "status": "PENDING_CREATE"}
    group |= {"ingress_firewall_policy_id": "i", "ingress_rule_list": [rule], "egress_rule_list": []}
    neutron = FakeNeutron()
    neutron.answers = {
        "get_service_plugin_list": lambda: ["FIREWALL_V2"],
        "get_firewall_groups_for_project": lambda host: [group],
        "set_firewall_group_status": lambda **arguments: True,
    }
    host = L3Harness(Fwaas, neutron=neutron)
    host.add_router("r", interfaces={"p": "198.51.100.1/24"})
    assert {rule.action for chain in host.chains("r") if not chain.stage for rule in chain.rules} == {
        Verdict.DROP
    }
    assert "names a firewall group" in host.status["r"]
    assert neutron.calls[-1] == (
        "set_firewall_group_status",
        {"host": "here", "fwg_id": "g", "status": "ERROR"},
    )


def test_metadata_is_routed_by_the_router_or_on_a_subnet_without_one_by_its_own_dhcp_server():
    model = read((ROOT / "examples/two-racks.yaml").read_text())
    network = next(each for each in model.networks.values() if each.is_routed)
    server = next(port for port in model.ports.values() if port.network == network.id and port.device_owner)
    here = network.subnet_of(server.fixed_ips[0])
    settings = MetadataSettings(
        ip_address("192.0.2.254"), True, True, False, "", 0, False, False, None, None, None, ""
    )

    def next_hops(*routers):
        rendering = render(
            DhcpSegment(server.segment, network, server, {}, frozenset(routers)), "test", settings
        )
        return re.findall(
            r",121,192.0.2.254/32,([\d.]+)", rendering.dnsmasq.files["opts"]
        ), 4 in rendering.metadata_versions

    assert next_hops() == ([str(server.fixed_ips[0])], True)
    assert next_hops(here.gateway_ip) == ([str(here.gateway_ip)], False)
