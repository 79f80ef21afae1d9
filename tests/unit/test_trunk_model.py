"""What `check` refuses of trunks and of VLAN-transparent networks."""

import pytest

from dpagent.model.format.canonical import canonical
from dpagent.model.format.problems import ModelError
from tests.functional.client import ModelClient
from tests.unit.models import read


@pytest.fixture
def client():
    client = ModelClient()
    client.create_network("n", "vxlan", 1)
    for name in "abcd":
        client.create_port(name, "n", "h1")
    client.port("a")["sub_ports"] = [{"port": "b", "segmentation_id": 101}]
    return client


def test_a_trunk_survives_its_canonical_form(client):
    model = read(client.text())
    client.model = canonical(model)
    assert read(client.text()) == model
    assert model.ports["a"].sub_ports == (("b", 101),)


@pytest.mark.parametrize(
    ("parent", "subport", "tag", "cause"),
    [
        ("a", "c", 101, "segmentation_id '101' is already used"),
        ("c", "b", 102, "port 'b' is already used"),
        ("b", "c", 102, "can't be nested"),
        ("c", "c", 102, "can't be nested"),
        ("a", "d", 102, "is on another host"),
        ("a", "e", 102, "'e' is unknown"),
        ("a", "c", 4095, "4094"),
    ],
)
def test_a_wrong_subport_is_refused_with_the_cause(client, parent, subport, tag, cause):
    client.port("d")["host"] = "h2"
    client.port(parent).setdefault("sub_ports", []).append({"port": subport, "segmentation_id": tag})
    with pytest.raises(ModelError, match=cause):
        read(client.text())


def test_transparency_is_refused_for_a_parent_and_on_a_physnet(client):
    client.model["networks"]["n"]["vlan_transparent"] = True
    client.create_network("p", "vlan", 5, "p1", vlan_transparent=True)
    with pytest.raises(ModelError) as error:
        read(client.text())
    assert "can't have sub_ports" in str(error.value)
    assert "segment 'p' is vlan" in str(error.value)
