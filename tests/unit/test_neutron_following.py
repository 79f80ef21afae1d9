"""Following a cloud change by change, or over a gap, gives what fetching and translating all of it does."""

import copy
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from dpagent.model.locality import Locality
from dpagent.model.store import Store
from dpagent.sources.neutron import conversions, inbox, routers
from dpagent.sources.neutron.follower import Follower, Resync, Wanted
from dpagent.sources.neutron.records import data
from dpagent.sources.neutron.saved_cloud import SavedCloud
from dpagent.sources.neutron.translate import Translation
from tests.unit.neutron import Server, port, push, router, wrap
from tests.unit.test_neutron_source import SETTINGS

NETWORKS, GROUPS, NUMBERS = ("net", "far", "wire"), ("web", "db"), range(1, 7)
SUBNETS = {"net": "sub", "far": "far-sub", "wire": "wire-sub"}
INTERFACE = "p3"
OWNERS = "compute:nova", "network:dhcp", "network:router_gateway", "network:router_ha_interface"
# A router's interfaces always name the router as their device.
FIXED_OWNERS = {INTERFACE: "network:router_interface", "p4": "network:router_ha_interface"}


class Cloud(Server):
    """A server that pushes what changes in it, with the follower of the host "here"."""

    def __init__(self, *ports):
        super().__init__(*ports)
        for name, kind in (("far", "vxlan"), ("wire", "local")):
            segment = wrap({"id": f"seg-{name}", "network_type": kind, "segmentation_id": 8})
            self.objects["Network"].append({"id": name, "segments": [segment]})
        self.objects["Subnet"] = [
            {"id": SUBNETS[name], "network_id": name, "cidr": "198.51.100.0/24", "enable_dhcp": True}
            for name in NETWORKS
        ]
        self.objects["SecurityGroup"] = [{"id": name, "rules": []} for name in GROUPS]
        self.objects |= {"AddressGroup": [{"id": "list", "addresses": []}], "Trunk": []}
        self.plugged, self.serial, self.is_cut, self.deleted = frozenset(), 1, False, set()
        self.follower, self.store = self.new_follower(), Store()
        self.catch_up(Resync.FULL)

    def new_follower(self):
        follower = Follower(self, SETTINGS, "here", SimpleNamespace(deliver=None), dict)
        follower.fetched_routers.append((self.router_records(), True))
        return follower

    def router_records(self):
        return {name: routers.record_of(each) for name, each in self.routers.items()}

    def catch_up(self, resync=Resync.NONE):
        if delta := self.follower.catch_up(self.wanted(), resync):
            self.store.apply(delta)
        return delta

    def wanted(self):
        return Wanted(Locality("here", serves_dhcp=True), self.plugged, frozenset())

    def push(self, fields, event="updated", kind="Port"):
        """In two versions, as the server does. Says for each whether it wakes the host."""
        return [self.deliver(push(copy.deepcopy(fields), event, kind)) for _ in range(2)]

    def deliver(self, notice):
        return not self.is_cut and self.follower.inbox.put(notice)

    def find(self, kind, name):
        return next((each for each in self.objects[kind] if each["id"] == name), None)

    def _replace(self, kind, name, *new):
        self.objects[kind] = [*(each for each in self.objects[kind] if each["id"] != name), *new]

    def put_port(
        self, number, host="there", network="net", groups=("web",), owner=OWNERS[0], ip=None, **more
    ):
        if f"p{number}" in self.deleted:
            return None
        self.serial += 1
        owner = FIXED_OWNERS.get(f"p{number}", owner)
        old = self.find("Port", f"p{number}")
        network = old["network_id"] if old else network
        fields = port(number, host, self.serial, network, security_group_ids=list(groups), device_owner=owner)
        fields |= {
            "device_id": {OWNERS[0]: "vm", OWNERS[1]: "dhcp-other"}.get(owner, "r"),
            "fixed_ips": [
                wrap({"ip_address": ip or f"198.51.100.{number % 256}", "subnet_id": SUBNETS[network]})
            ],
            "updated_at": f"{2026 + self.serial}-01-01T00:00:00Z",
        }
        if number == 1 and self.objects["Trunk"]:
            data(fields["bindings"][0])["vif_details"] = {"bridge_name": "tbr-1"}
        self._replace("Port", fields["id"], fields | more)
        return self.push(fields | more)

    def delete_port(self, number):
        self._replace("Port", f"p{number}")
        self.deleted.add(f"p{number}")
        self.push({"id": f"p{number}"}, "deleted")

    def add_rule(self, group, fields):
        self.serial += 1
        rule = {
            "id": f"r{self.serial}",
            "security_group_id": group,
            "direction": "ingress",
            "ethertype": "IPv4",
        }
        self.find("SecurityGroup", group)["rules"].append(wrap(rule | fields))
        self.push(rule | fields, kind="SecurityGroupRule")

    def delete_rule(self, group):
        if rules := self.find("SecurityGroup", group)["rules"]:
            self.push({"id": data(rules.pop(0))["id"]}, "deleted", "SecurityGroupRule")

    def edit(self, kind, name, fields):
        self.find(kind, name).update(fields)
        self.push({"id": name}, kind=kind)

    def plug(self, name):
        self.plugged ^= {name}

    def set_trunk(self, numbers):
        subports = [wrap({"port_id": f"p{number}", "segmentation_id": number}) for number in numbers]
        self.objects["Trunk"] = [{"id": "trunk", "port_id": "p1", "sub_ports": subports}]
        self.put_port(1, "here")
        self.push({"id": "trunk"}, kind="Trunk")

    def set_router(self, fields):
        self.routers = (
            {"r": router("r", gw_port={"id": "p5", "network_id": "net"}) | fields} if fields else {}
        )
        self.follower.fetched_routers.append(({"r": None} | self.router_records(), True))

    def serve_dhcp(self, network):
        if network not in self.dhcp_networks:
            self.dhcp_networks.append(network)
            self.deliver(("network_create_end", {"payload": {"network": {"id": network}}}))

    def cut(self):
        self.is_cut = self.follower.inbox.has_gap = True

    def pulled(self):
        return [(each["resource_type"], each["filter_kwargs"]) for each in self.calls_of("bulk_pull")]


def step(name, *arguments):
    return st.tuples(st.just(name), *(st.sampled_from(each) for each in arguments))


HA = {"ha": True, "ha_vr_id": 1, "_ha_interface": {"id": "p4", "status": "ACTIVE"}}
RULES = [
    {},
    {"remote_group_id": "web"},
    {"remote_group_id": "db"},
    {"remote_address_group_id": "list"},
    {"protocol": "dccp", "port_range_min": 5},
    {"port_range_min": "twenty"},
]
LISTS = [
    {"addresses": [wrap({"address": each}) for each in listed]} for listed in ([], ["192.0.2.0/28"], ["x"])
]
PUT_PORT = step(
    "put_port",
    NUMBERS,
    ("here", "there", "new"),
    NETWORKS,
    ((), ("web",), ("db",), GROUPS),
    OWNERS[:1] + OWNERS,
    (None, "198.51.100.9", "x"),
)
STEPS = st.one_of(
    *(PUT_PORT.map(tuple) for _ in range(5)),
    step("delete_port", NUMBERS),
    step("add_rule", GROUPS, RULES),
    step("add_rule", GROUPS, RULES[1:4]),
    step("delete_rule", GROUPS),
    step("edit", ["SecurityGroup"], GROUPS, [{"stateful": False}, {"stateful": True}]),
    step("edit", ["Network"], NETWORKS, [{"qos_policy_id": "gold"}, {"mtu": 10**6}, {"mtu": 1400}]),
    step("edit", ["AddressGroup"], ["list"], LISTS),
    step("plug", ["outside:r", *(f"p{number}" for number in NUMBERS)]),
    step("set_trunk", [(), (2,), (2, 3)]),
    step(
        "set_router",
        [None, {"enable_snat": False}, HA, {"distributed": True, "_interfaces": [{"id": INTERFACE}]}],
    ),
    step("serve_dhcp", NETWORKS),
    step("cut"),
)


def summary(translation):
    model = translation.model
    return model, sorted(translation.warnings), translation.gaps


def test_any_changes_and_gaps_give_the_model_of_a_fresh_start(request):
    rounds = st.lists(st.lists(STEPS, min_size=1, max_size=4), min_size=4, max_size=10)
    examples = 2000 if request.config.getoption("long") else 100
    settings(max_examples=examples, deadline=None, derandomize=True)(given(rounds)(follow))()


def test_a_routers_outside_port_stays_when_it_is_plugged():
    follow([[("put_port", 5), ("set_router", {"distributed": True})], [("plug", "outside:r")]])


def follow(rounds):
    cloud = Cloud(port(0, fixed_ips=[]))
    for steps in rounds:
        for name, *arguments in steps:
            getattr(cloud, name)(*arguments)
        resync, cloud.is_cut = Resync.CHANGES if cloud.is_cut else Resync.NONE, False
        if resync:
            # The source fetches all routers after a resync.
            cloud.follower.fetched_routers.append((cloud.router_records(), True))
        cloud.catch_up(resync)
        (fresh := cloud.new_follower()).catch_up(cloud.wanted(), Resync.FULL)
        assert cloud.follower.mirror.ports == fresh.mirror.ports
        assert summary(cloud.follower.translation) == summary(Translation(fresh.mirror))
        assert cloud.store.snapshot() == fresh.translation.model


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.one_of(step("add_rule", ["web"], RULES), step("delete_rule", ["web"])), max_size=5))
def test_of_a_large_group_only_the_changed_rules_are_fetched_and_saved(steps):
    cloud = Cloud(port(0))
    for _ in range(500):
        cloud.add_rule("web", {})
    cloud.catch_up()
    cloud.calls.clear()
    with tempfile.TemporaryDirectory() as folder:
        (saved := SavedCloud(Path(folder))).save(cloud.follower.to_save)
        whole = saved.path.read_bytes()
        for name, *arguments in steps:
            getattr(cloud, name)(*arguments)
            cloud.catch_up()
            saved.save(cloud.follower.to_save)
            assert SavedCloud(Path(folder)).load() == cloud.follower.mirror.to_save()
        assert saved.path.read_bytes() == whole
    assert ("SecurityGroup", {"id": ["web"]}) not in cloud.pulled()


def test_a_small_change_translates_only_itself(monkeypatch):
    cloud, converted = Cloud(*(port(number, "there" if number else "here") for number in range(50))), []
    cloud.routers = {name: router(name) for name in ("r", "other")}
    cloud.follower.fetched_routers.append((cloud.router_records(), True))
    cloud.add_rule("web", {"remote_group_id": "web"})
    cloud.catch_up()
    cloud.calls.clear()

    def note(convert, record, *arguments, **options):
        converted.append(record.id)
        return convert(record, *arguments, **options)

    for module, name in [(routers, "router")] + [(conversions, each) for each in ("port", "rule", "network")]:
        monkeypatch.setattr(module, name, partial(note, getattr(module, name)))
    cloud.put_port(50)
    assert ([each.id for each in cloud.catch_up().address_groups], cloud.calls) == (["web"], [])
    cloud.add_rule("web", {})
    cloud.routers["r"]["_floatingips"] = []
    cloud.follower.fetched_routers.append((cloud.router_records(), True))
    cloud.catch_up()
    assert converted == ["p50", f"r{cloud.serial}", "r"]


def test_after_a_gap_only_the_ports_that_changed_are_pulled():
    cloud = Cloud(*(port(number, "there" if number else "here") for number in range(9)))
    cloud.cut()
    cloud.put_port(1, admin_state_up=False)
    cloud.put_port(9)
    cloud.put_port(10, network="far", groups=())
    cloud.delete_port(2)
    cloud.calls.clear()
    delta = cloud.catch_up(Resync.CHANGES)
    assert [filters for kind, filters in cloud.pulled() if kind == "Port"] == [{"id": ["p1", "p9"]}]
    assert sorted(each.id for each in delta.ports) == ["p1", "p2", "p9"]
    assert all("host" in filters for kind, filters in cloud.pulled() if kind == "Agent")


def test_only_the_first_version_of_news_that_concerns_the_host_wakes_it():
    cloud = Cloud(port(1), port(2, "there"))
    cloud.add_rule("web", {"remote_group_id": "web"})
    cloud.catch_up()
    far = {"network": "far", "groups": ()}
    assert cloud.put_port(3, **far) == cloud.push({"id": "p3"}, "deleted") == [False, False]
    for number, change in enumerate(({"host": "here"}, {"network": "net"}, {"groups": ["web"]}), 4):
        assert cloud.put_port(number, **far | change) == [True, False]
    assert cloud.push({"id": "p2"}, "deleted") == [True, False]
    assert cloud.push({"id": "net"}, kind="Network") == cloud.push({}) == [True, True]


def test_a_port_that_leaves_while_it_is_being_fetched_is_not_kept():
    cloud = Cloud(port(1), port(2, "there", network="far"))

    def pull_then_change(resource_type, version, filter_kwargs):
        reply = copy.deepcopy(Server.bulk_pull(cloud, resource_type, version, filter_kwargs))
        if "security_group_ids" in filter_kwargs:
            assert cloud.put_port(2, groups=()) == [False, False]
        return reply

    cloud.bulk_pull = pull_then_change
    cloud.add_rule("web", {"remote_group_id": "web"})
    cloud.catch_up()
    assert cloud.follower.inbox.has_leftovers
    cloud.catch_up()
    assert list(cloud.follower.mirror.ports) == ["p1"]


def test_own_ports_overtake_a_backlog_and_an_overflow_loses_nothing(monkeypatch):
    monkeypatch.setattr(inbox, "REMOTE_PORTS_AT_ONCE", 5)
    monkeypatch.setattr(inbox, "MOST_PORTS", 30)
    cloud = Cloud(port(0))
    for number in range(1, 22):
        cloud.put_port(number, "here" if number == 21 else "there")
    assert {each.id for each in cloud.catch_up().ports} == {"p21", "p1", "p2", "p3", "p4", "p5"}
    assert (cloud.follower.inbox.has_leftovers, cloud.follower.inbox.has_gap) == (True, False)

    for number in range(22, 50):
        cloud.put_port(number)
    assert cloud.follower.inbox.has_gap
    cloud.catch_up()
    cloud.catch_up(Resync.CHANGES)
    assert (len(cloud.store.ports), cloud.follower.inbox.has_gap) == (50, False)


def test_a_subport_that_was_not_held_before_a_gap_is_fetched_after_it():
    follow([[("set_trunk", (2,))], [("put_port", 2, "there", "far", ()), ("cut",)]])
