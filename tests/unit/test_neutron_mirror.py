"""The order and absence of messages, which a real server can't be made to get wrong on demand."""

from ipaddress import ip_network

import pytest

from dpagent.common.errors import Failure
from dpagent.model.resources import RemoteSet
from dpagent.sources.neutron.fetching import Fetch
from dpagent.sources.neutron.mirror import Mirror
from dpagent.sources.neutron.rpc import Refused
from dpagent.sources.neutron.translate import Translation
from tests.unit.neutron import Server, port, push, synced, wrap


def test_older_revision_is_ignored_and_a_deleted_port_stays_deleted():
    mirror = synced(Server(port(1, revision=5), port(2)))
    mirror.take(push(port(1, revision=4, admin_state_up=False)))
    mirror.take(push({"id": "p2"}, "deleted"))
    mirror.take(push(port(2, revision=9)))
    assert [(name, held.admin_state_up) for name, held in mirror.ports.items()] == [("p1", True)]


def test_port_that_went_while_we_were_away_is_not_brought_back_by_a_late_push():
    server = Server(port(1), port(2, revision=3))
    before = synced(server)
    server.objects["Port"].pop()
    mirror = synced(server, before)
    mirror.take(push(port(2, revision=3)))
    assert list(mirror.ports) == ["p1"]


def test_change_of_status_alone_is_no_change():
    mirror = synced(Server(port(1)))
    mirror.take(push(port(1, revision=2, status="ACTIVE")))
    assert (mirror.has_work, mirror.ports["p1"].status) == (False, "ACTIVE")


def test_rest_of_the_clouds_churn_leaves_no_work_and_a_bounded_trace():
    mirror = synced(Server(port(1)))
    for number in range(2, 10_000):
        mirror.take(push(port(number, "there", network="other", security_group_ids=["other"])))
        mirror.take(push({"id": f"n{number}"}, kind="Network"))
    assert (list(mirror.ports), mirror.has_work) == (["p1"], False)
    assert len(mirror.not_held) < 5000


def test_empty_replies_delete_nothing():
    server = Server(port(1), rules=[{"id": "r"}])
    mirror = synced(server)
    model = Translation(mirror).model
    server.objects, server.hosts = {kind: [] for kind in server.objects}, {}
    mirror.refetch_ports(["p1"])
    for kind, name in (("Network", "net"), ("SecurityGroup", "web")):
        mirror.take(push({"id": name}, kind=kind))
    Fetch(mirror, server).complete()
    assert Translation(mirror).model == model
    with pytest.raises(Failure, match="not trusted"):
        synced(server, mirror)


def test_resync_with_some_replies_empty_is_refused():
    server = Server(port(1))
    mirror = synced(server)
    for kind in ("Network", "Subnet", "SecurityGroup", "Port"):
        kept, server.objects[kind] = server.objects[kind], []
        server.get_ports = lambda filters: [port(1)]
        with pytest.raises(Failure, match="not trusted"):
            synced(server, mirror)
        server.objects[kind] = kept


def test_members_on_networks_that_we_do_not_hold_count_and_bad_rules_are_skipped():
    rules = [
        {"id": "friends", "remote_group_id": "web"},
        {"id": "bad", "protocol": "dccp", "port_range_min": 5},
    ]
    pairs = [wrap({"ip_address": "0.0.0.0/0", "mac_address": "fa:16:3e:00:00:02"})]
    translation = Translation(
        synced(Server(port(1), port(2, "there", network="far", allowed_address_pairs=pairs), rules=rules))
    )
    model = translation.model
    assert [rule.remote for rule in model.security_groups["web"].rules] == [RemoteSet(True, "web")]
    assert model.address_groups["web"].addresses == {ip_network("198.51.100.1"), ip_network("198.51.100.2")}
    assert (list(model.ports), translation.warnings[0].startswith("rule bad is skipped")) == (["p1"], True)


def test_port_whose_group_is_missing_is_blocked():
    model = Translation(synced(Server(port(1, security_group_ids=["lost"])))).model
    assert "could not be fetched" in model.ports["p1"].problem


def test_port_of_another_agent_on_this_host_is_not_ours_to_report():
    binding = wrap({"host": "here", "status": "ACTIVE", "vif_type": "hw_veb", "vnic_type": "direct"})
    server = Server(port(1, status="ACTIVE", bindings=[binding]))
    assert synced(server).ports == {}


@pytest.mark.parametrize(
    ("device_id", "is_disabled", "kept"),
    [("dhcp-here", False, {"net"}), ("dhcp-here", True, set()), ("reserved_dhcp_port", False, set())],
)
def test_empty_list_of_dhcp_networks_needs_a_second_sign(device_id, is_disabled, kept):
    server = Server(port(2, device_owner="network:dhcp", device_id=device_id))
    server.is_dhcp_agent_disabled = lambda: is_disabled
    previous, mirror = Mirror("here"), Mirror("here")
    previous.dhcp_networks = {"net"}
    Fetch(mirror, server).afresh(previous, frozenset(), for_dhcp=True)
    assert mirror.dhcp_networks == kept


def test_a_malformed_port_rule_or_subnet_is_named_and_fails_alone():
    rules = [{"id": "sound"}, {"id": "odd", "port_range_min": "twenty"}]
    server = Server(port(1), port(2, admin_state_up="no"), rules=rules)
    server.objects["Subnet"].append({"id": "bare", "network_id": "net"})
    translation = Translation(synced(server))
    model = translation.model
    assert (list(model.ports), len(model.security_groups["web"].rules)) == (["p1"], 1)
    assert [subnet.id for subnet in model.networks["net"].subnets] == ["sub"]
    for warning, (name, field) in zip(
        translation.warnings,
        [("port p2", "admin_state_up"), ("subnet bare", "cidr"), ("rule odd", "port_range_min")],
        strict=True,
    ):
        assert warning.startswith(f"{name} is skipped") and field in warning


def test_a_group_that_turns_malformed_blocks_its_ports_until_it_is_sound():
    server = Server(port(1))
    mirror = synced(server)
    for stateful, is_blocked in (("maybe", True), (True, False)):
        server.objects["SecurityGroup"][0]["stateful"] = stateful
        mirror.take(push({"id": "web"}, kind="SecurityGroup"))
        assert mirror.has_work
        Fetch(mirror, server).complete()
        translation = Translation(mirror)
        assert (bool(translation.model.ports["p1"].problem), bool(translation.warnings)) == (is_blocked,) * 2


def test_a_member_with_a_bad_address_leaves_the_other_members():
    odd = port(2, "there", network="far", fixed_ips=[wrap({"ip_address": "x", "subnet_id": "s"})])
    translation = Translation(synced(Server(port(1), odd, rules=[{"id": "r", "remote_group_id": "web"}])))
    assert translation.model.address_groups["web"].addresses == {ip_network("198.51.100.1")}
    assert "p2 is skipped" in translation.warnings[0]


def test_a_resync_outlives_a_refused_kind_only_if_nothing_would_be_missing():
    server = Server(port(1), rules=[{"id": "r"}])
    before = synced(server)
    server.faults["SecurityGroup"] = Refused("no")
    after = synced(server, before)
    assert (after.groups, list(after.refusals)) == (before.groups, ["security groups"])
    with pytest.raises(Refused, match="security groups can't be fetched"):
        synced(server)
