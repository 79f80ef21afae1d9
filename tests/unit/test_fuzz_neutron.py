"""Whatever Neutron sends gives a model that can be wired, or a refusal. --long feeds far more."""

import json

import pytest

from dpagent.agent.components.underlay import underlay_warnings
from dpagent.common.errors import Failure
from dpagent.dhcp.render import render
from dpagent.features.base import FeatureSettings
from dpagent.features.compute import Features
from dpagent.model.locality import Plug
from dpagent.model.resources import Model
from dpagent.model.share import Kind
from dpagent.model.store import difference
from dpagent.model.view import HostView
from dpagent.ovs.flow import Role
from dpagent.ovs.flow_table import FlowTable
from dpagent.sources.neutron import records, routers
from dpagent.sources.neutron.fetching import Fetch
from dpagent.sources.neutron.mirror import Mirror
from dpagent.sources.neutron.translate import Translation
from tests.unit.damage import mutated, with_each_value_odd
from tests.unit.neutron import Server, port, push, router, synced, wrap
from tests.unit.test_incremental import locality


def test_what_neutron_sent_of_a_router(fuzz):
    gateway = {"id": "g", "fixed_ips": [{"ip_address": "203.0.113.2"}], "address_scopes": {"4": None}}
    routes = [{"destination": "192.0.2.0/24", "nexthop": "198.51.100.9"}]
    sound = router("r", project_id="p", gw_port=gateway, _interfaces=[{"id": "i"}], routes=routes)
    assert routers.router(routers.record_of(sound), "here").floating_ips

    def check(damaged):
        mirror = Mirror("here")
        fetched, mirror.skipped = records.sift("router", [damaged | {"id": "r"}], routers.record_of)
        mirror.take_routers({each.id: each for each in fetched}, True)
        translation = Translation(mirror)
        assert translation.model.routers or "router r is skipped" in translation.warnings[0]

    for damaged in with_each_value_odd(sound):
        check(damaged)
    fuzz(mutated(sound), check)


def cloud_objects():
    rules = [
        {"id": "r1", "protocol": "tcp", "port_range_min": 22, "port_range_max": 23, "remote_group_id": "web"},
        {"id": "r2", "protocol": "icmp", "port_range_min": 8, "remote_ip_prefix": "192.0.2.0/24"},
    ]
    pair = wrap({"ip_address": "198.51.100.64/28", "mac_address": "02:00:00:00:00:01"})
    option = wrap({"opt_name": "mtu", "opt_value": "1400", "ip_version": 4})
    objects = Server(
        port(1, allowed_address_pairs=[pair], dhcp_options=[option], dns=wrap({"dns_name": "one"})),
        port(2, host="there"),
        port(3, device_owner="network:dhcp", device_id="dhcp-here"),
        rules=rules,
    ).objects
    objects["Subnet"][0] |= {
        "enable_dhcp": True,
        "gateway_ip": "198.51.100.254",
        "dns_nameservers": [wrap({"address": "192.0.2.53", "order": 0})],
        "host_routes": [wrap({"destination": "192.0.2.0/24", "nexthop": "198.51.100.9"})],
    }
    return objects


def wire(model):
    """All that the loop does with a model. An exception there would end the agent."""
    view, tables = HostView(locality()), {Role.INTEGRATION: FlowTable(), Role.TUNNEL: FlowTable()}
    features = Features(view, FeatureSettings())
    view.apply(difference(Model(), model))
    for ofport, name in enumerate(model.ports, 1):
        view.set_plug(name, Plug("tap", ofport))
    for _ in range(2):
        features.compile(features.compute(), tables)
        view.confirm_vlans(view.vlans.allocations)
    list(underlay_warnings(view))
    json.dumps([sorted(view.verdicts.items()), sorted(model.networks)])
    return [render(value, "lab") for value in view.values[Kind.DHCP].values()]


class UnfilteredServer(Server):
    """Damaged objects can't be filtered."""

    def bulk_pull(self, resource_type, version, filter_kwargs):
        if resource_type == "Agent":
            return super().bulk_pull(resource_type, version, filter_kwargs)
        found = self.objects.get(resource_type, []) if isinstance(self.objects, dict) else self.objects
        return list(map(wrap, found)) if isinstance(found, list) else found

    def get_ports(self, filters):
        return [port(1)]


def model_from(objects, pushed):
    server = UnfilteredServer()
    server.objects = objects
    mirror = synced(server)
    mirror.dhcp_networks = {"net"}
    mirror.take(pushed)
    Fetch(mirror, server).complete()
    return Translation(mirror).model


def test_what_neutron_sent_of_ports_networks_and_groups(fuzz):
    sound = {"objects": cloud_objects(), "pushed": push(port(4, host="there"))[1]}
    [rendering] = wire(model_from(sound["objects"], ("push", sound["pushed"])))
    assert "fa:16:3e:00:00:04" in rendering.dnsmasq.files["hosts"]

    def check(sent):
        try:
            model = model_from(sent.get("objects"), ("push", sent.get("pushed")))
        except Failure:
            return
        wire(model)

    for sent in with_each_value_odd(sound):
        check(sent)
    fuzz(mutated(sound), check)


@pytest.mark.parametrize(
    "fields",
    [
        {"protocol": "tcp", "port_range_max": 80},
        {"protocol": "tcp", "port_range_min": 1, "port_range_max": 65536},
        {"protocol": "icmp", "port_range_min": 300},
    ],
)
def test_a_rule_with_impossible_ports_allows_nothing_and_is_named(fields):
    translation = Translation(synced(Server(port(1), rules=[{"id": "odd"} | fields])))
    assert not translation.model.security_groups["web"].rules
    assert "rule odd is skipped" in translation.warnings[0]
