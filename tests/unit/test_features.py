"""What the interface of a feature promises."""

import pytest

from dpagent.features import compute
from dpagent.features.base import Feature, FeatureSettings
from dpagent.model.resources import Model
from dpagent.model.share import Key, Kind
from dpagent.model.store import difference
from dpagent.model.view import HostView
from tests.unit.test_incremental import World, locality


class Gateways(Feature):
    """Requires each segment that the model has."""

    kind = "gateway"

    def stale(self, changed):
        return changed.segments

    def value(self, name):
        return self.require_segment(name, name) if self.view.store.find_segment(name) else None


@pytest.fixture
def view():
    return HostView(locality())


@pytest.fixture
def features(view, monkeypatch):
    monkeypatch.setattr(compute, "FEATURES", [Gateways, *compute.FEATURES])
    return compute.Features(view, FeatureSettings())


def test_a_required_segment_is_in_use_with_no_port_plugged(view, features):
    view.apply(difference(Model(), model := World().model()))
    features.compute()
    assert not view.local_segments

    view.confirm_vlans(view.vlans.allocations)
    changes = features.compute()
    assert changes[Key("gateway", "overlay")] == changes[Key(Kind.SEGMENT, "overlay")].local_vlan
    assert {Key(Kind.REMOTE_PORT, "d"), Key(Kind.PEER, "192.0.2.2")} <= changes.keys()
    assert not (view.local_ports or view.release_vlans() or features.compute())

    view.apply(difference(model, Model()))
    assert set(features.compute().values()) == {None}
    assert view.release_vlans()
    assert not view.vlans.allocations


def test_a_key_that_the_switch_refuses_goes_alone_until_it_is_tried_again(view, features):
    view.apply(difference(Model(), World().model()))
    features.compute()
    view.confirm_vlans(view.vlans.allocations)
    features.compute()
    features.refused(key := Key("gateway", "vlan"), "no room")
    assert features.compute() == {key: None}
    assert view.blocked == {key: "the flows of gateway vlan can't be installed: no room"}
    view.unblock_all()
    assert features.compute() == {key: view.vlans.allocations["vlan"]}
