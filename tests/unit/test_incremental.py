"""Any sequence of changes ends in the same flows as compiling from scratch."""

import json
from ipaddress import ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpagent.features.base import FeatureSettings
from dpagent.features.compute import Features
from dpagent.l3.settings import RouterSettings
from dpagent.model.locality import Locality, Plug, TunnelPath, Uplink
from dpagent.model.resources import Model, NetworkType
from dpagent.model.share import Key, Kind, PortState
from dpagent.model.store import difference
from dpagent.model.view import HostView
from dpagent.ovs.flow import Role
from dpagent.ovs.flow_table import FlowTable
from tests.unit.models import read

NETWORKS, PORTS, GROUPS = ["n0", "n1"], ["a", "b", "c", "d", "e"], ["g0", "g1"]
ROUTERS_PORTS = [
    "gateway:r",
    "outside:r",
    *(f"{part}router:r:{n}" for part in ("", "snat:") for n in NETWORKS),
]
SEGMENTS = {
    "overlay": {"network_type": "vxlan", "segmentation_id": 7},
    "other-overlay": {"network_type": "vxlan", "segmentation_id": 8},
    "vlan": {"network_type": "vlan", "physical_network": "p1", "segmentation_id": 7},
    "local": {"network_type": "local"},
}


def locality(physnet=True, tunnels=True):
    return Locality(
        "here",
        ip_address("192.0.2.1"),
        True,
        {"p1": Uplink(101)} if physnet else {},
        {NetworkType.VXLAN: Uplink(102, TunnelPath(1, 2))} if tunnels else {},
    )


class World:
    """The inputs, as a model file and a switch would give them."""

    def __init__(self):
        self.segments = {"n0": ["overlay"], "n1": ["vlan"]}
        self.network = {name: {} for name in NETWORKS}
        self.subnet = {name: {} for name in NETWORKS}
        self.hosts = {"there": "192.0.2.2", "yonder": "192.0.2.3"}
        self.ports = {name: {"network": "n0", "host": "here" if name < "d" else "there"} for name in PORTS}
        self.rules = {name: [] for name in GROUPS}
        self.stateful = True
        self.addresses = []
        self.ofports = {"a": 1, "b": 2, "c": 3}
        self.locality = locality()
        self.blocked = []
        self.router = {"host": "here", "network": "n1"}
        # The port with a floating IP, if the router is distributed, and a parent with its subport.
        self.floating = self.trunk = None

    def model(self):
        networks = {
            name: {
                "segments": {segment: SEGMENTS[segment] for segment in segments},
                "subnets": {
                    name: {
                        "cidr": "198.51.100.0/24",
                        "gateway_ip": "198.51.100.1",
                        "dhcp_servers": {"here": "198.51.100.2"},
                        **self.subnet[name],
                    }
                },
                **self.network[name],
            }
            for name, segments in self.segments.items()
            if segments
        }
        ports = {
            name: {"mac_address": f"02:00:00:00:00:0{name}", "fixed_ips": f"198.51.100.{ord(name)}", **fields}
            for name, fields in self.ports.items()
            if fields["network"] in networks
        }
        for port in ports.values():
            if not port.get("port_security_enabled", True):
                port.update(security_groups=None, allowed_address_pairs=None)
        router = {"host": self.router["host"], "interfaces": [self.router["network"]]}
        if self.floating and self.router["network"] in networks:
            wan = {"network_type": "flat", "physical_network": "p1"}
            networks["wan"] = {"segments": {"wan": wan}, "subnets": {"wan": {"cidr": "203.0.113.0/24"}}}
            is_behind = ports.get(self.floating, {}).get("network") == self.router["network"]
            router |= {
                "distributed": True,
                "external_gateway": {"network": "wan", "fixed_ips": ["203.0.113.2"]},
                "floating_ips": {"203.0.113.9": self.floating} if is_behind else {},
            }
        if self.trunk and len({ports[name]["host"] if name in ports else name for name in self.trunk}) == 1:
            ports[self.trunk[0]]["sub_ports"] = [{"port": self.trunk[1], "segmentation_id": 5}]
        document = {
            "version": 1,
            "hosts": {name: {"tunnel_ip": address} for name, address in self.hosts.items()},
            "networks": networks,
            "ports": ports,
            "security_groups": {
                name: {"rules": rules, "stateful": self.stateful} for name, rules in self.rules.items()
            },
            "routers": {"r": router} if self.router["network"] in networks else {},
            "address_groups": {"list": {"addresses": self.addresses}},
        }
        return read(json.dumps(document))

    def change(self, kind, *details):
        match kind, *details:
            case "port", name, fields:
                self.ports[name].update(fields)
            case "segments", name, segments:
                for others in self.segments.values():
                    others[:] = [segment for segment in others if segment not in segments]
                self.segments[name] = list(segments)
            case "plug", name, ofport:
                self.ofports = {other: number for other, number in self.ofports.items() if number != ofport}
                self.ofports[name] = ofport
            case attribute, value:
                setattr(self, attribute, value)
            case attribute, name, value:
                getattr(self, attribute)[name] = value


class Compiled:
    def __init__(self, vlans=()):
        self.view = HostView(Locality("here"))
        self.features = Features(self.view, FeatureSettings(routing=RouterSettings()))
        self.view.vlans.restore(dict(vlans))
        self.tables = {Role.INTEGRATION: FlowTable(), Role.TUNNEL: FlowTable()}
        self.installed = {role: {} for role in self.tables}
        self._model = Model()

    def follow(self, world):
        model = world.model()
        self.view.apply(difference(self._model, model))
        self._model = model
        self.view.set_locality(world.locality)
        for name in PORTS:
            self.view.set_plug(name, Plug(name, world.ofports[name]) if name in world.ofports else None)
        if self.view.blocked.keys() != set(world.blocked):
            self.view.unblock_all()
            for key in world.blocked:
                self.view.block(key, "refused")
        for _ in range(3):
            self.features.compile(self.features.compute(), self.tables)
            routers = self.features.by_kind[Kind.ROUTER]
            own = {name for value in routers.values.values() for name in routers.own_ports(value)}
            for name in own | (self.view.plugs.keys() - set(PORTS)):
                self.view.set_plug(name, Plug(name, 200 + ROUTERS_PORTS.index(name)) if name in own else None)
            self.view.confirm_vlans(self.view.vlans.allocations)
        # Only what is dirty is ever sent.
        for role, table in self.tables.items():
            table.merge()
            merged = self.installed[role] | {name: table.wanted.get(name) for name in table.dirty}
            self.installed[role] = {name: actions for name, actions in merged.items() if actions is not None}
            table.dirty.clear()
        self.view.release_vlans()
        return (
            self.installed,
            self.view.verdicts,
            self.view.values,
        )


def one(*values):
    return st.sampled_from(values)


PAIRS = [
    {"ip_address": "198.51.100.96/28"},
    {"ip_address": "198.51.100.97"},
    {"ip_address": "198.51.100.100/31", "mac_address": "02:00:00:00:00:0e"},
    {"ip_address": "2001:db8::1", "mac_address": "02:00:00:00:00:0d"},
    {"ip_address": "0.0.0.0/0", "mac_address": "02:00:00:00:00:0a"},
]
PORT_FIELDS = st.fixed_dictionaries(
    {},
    optional={
        "network": one(*NETWORKS, "n0", "deleted"),
        "host": one("here", "here", "there", "yonder"),
        "admin_state_up": one(True, True, False),
        "port_security_enabled": one(True, True, False),
        "security_groups": one(None, [], ["g0"], ["g1"], GROUPS),
        "allowed_address_pairs": st.lists(one(*PAIRS), max_size=2),
    },
)
RULES = st.builds(
    lambda direction, service, remote: {"direction": direction} | service | remote,
    one("ingress", "egress"),
    one(
        {},
        {"protocol": "tcp"},
        {"protocol": "tcp", "port_range_min": 22, "port_range_max": 25},
        {"protocol": "icmp"},
    ),
    one(
        {},
        {"remote_group": "g0"},
        {"remote_group": "g1"},
        {"remote_address_group": "list"},
        {"remote_ip_prefix": "198.51.100.97"},
    ),
)
KEYS = [
    Key(Kind.PORT, "a"),
    Key(Kind.REMOTE_PORT, "d"),
    Key(Kind.SEGMENT, "overlay"),
    Key(Kind.GROUP, "g0"),
    Key(Kind.PEER, "192.0.2.2"),
]
CHANGES = st.one_of(
    st.tuples(one("port"), one(*PORTS), PORT_FIELDS),
    st.tuples(
        one("port"), one(*PORTS), st.fixed_dictionaries({"security_groups": one(["g0"], ["g1"], GROUPS)})
    ),
    st.tuples(one("plug"), one(*PORTS), one(None, 1, 2, 3, 4)),
    st.tuples(one("segments"), one(*NETWORKS), st.lists(one(*SEGMENTS), max_size=2, unique=True)),
    st.tuples(one("network"), one(*NETWORKS), one({}, {"mtu": 1300}, {"admin_state_up": False})),
    st.tuples(one("subnet"), one(*NETWORKS), one({}, {"cidr": "198.51.100.0/25"}, {"dhcp_servers": {}})),
    st.tuples(one("hosts"), one("there"), one(None, "192.0.2.2", "192.0.2.4", "2001:db8::2")),
    st.tuples(one("rules"), one(*GROUPS), st.lists(RULES, max_size=3)),
    st.tuples(
        one("router"), st.fixed_dictionaries({"host": one("here", "there"), "network": one(*NETWORKS)})
    ),
    st.tuples(one("floating"), one(None, "a", "a", "d")),
    st.tuples(one("trunk"), one(None, ("a", "b"), ("b", "a"), ("c", "b"), ("a", "d"))),
    st.tuples(one("stateful"), st.booleans()),
    st.tuples(one("addresses"), st.lists(one("198.51.100.97", "0.0.0.0/0", "2001:db8::/64"), max_size=2)),
    st.tuples(one("locality"), st.builds(locality, st.booleans(), st.booleans())),
    st.tuples(one("blocked"), st.lists(one(*KEYS), max_size=1)),
)


@pytest.mark.timeout(1200)
def test_any_sequence_of_changes_ends_as_a_fresh_compilation_does(request):
    @settings(max_examples=5000 if request.config.getoption("long") else 300)
    @given(st.lists(st.lists(CHANGES, min_size=1, max_size=4), min_size=3, max_size=10))
    def check(batches):
        world, running = World(), Compiled()
        assert all(running.follow(world)[0].values())
        for batch in batches:
            for change in batch:
                world.change(*change)
            assert running.follow(world) == Compiled(running.view.vlans.allocations).follow(world)

        world.segments = {}
        assert running.follow(world)[0] == {Role.INTEGRATION: {}, Role.TUNNEL: {}}
        assert not (any(running.view.values.values()) or running.view.vlans.allocations)
        assert not (
            running.view.profiles.numbers or running.view.groups.numbers or running.view.remote_sets.numbers
        )

    check()


def test_vlan_is_not_used_before_it_is_stored_nor_freed_before_it_is_released():
    world, view = World(), HostView(locality())
    features = Features(view, FeatureSettings())
    view.apply(difference(Model(), world.model()))
    view.set_plug("a", Plug("tap", 1))
    assert Key(Kind.PORT, "a") not in features.compute()
    assert (view.vlans.waiting, view.release_vlans()) == ({Key(Kind.PORT, "a")}, False)

    view.confirm_vlans(view.vlans.allocations)
    features.compute()
    assert view.verdicts["a"].state is PortState.ACTIVE
    view.set_plug("a", None)
    features.compute()
    assert list(view.vlans.allocations) == ["overlay"]
    assert view.release_vlans()
