"""The MAC and the UUID that follow from a port's id. Guests store both, so no release may change them."""

import uuid

import pytest

from dpagent.agent.interface_ids import InterfaceIds, interface_uuid
from dpagent.model.resources import Port
from dpagent.model.store import Change
from dpagent.ovs.rows import InterfaceRow
from tests.unit.models import problems, read

NETWORKS = "version: 1\nnetworks:\n" + "".join(
    f"  {name}: {{segments: {{{name}: {{network_type: local}}}}}}\n" for name in "nm"
)


def with_ports(**fields):
    ports = (f"  {name.replace('_', '-')}: {{host: h, network: {rest}}}\n" for name, rest in fields.items())
    return f"{NETWORKS}ports:\n{''.join(ports)}"


def test_the_mac_comes_from_the_id_alone():
    text = with_ports(web_1="n", db="m, mac_address: null, allowed_address_pairs: {ip_address: 192.0.2.1}")
    ports = read(text).ports
    assert (ports["web-1"].mac_address, ports["db"].macs) == ("0a:c4:71:9a:fa:76", {"0a:7b:dc:25:d1:69"})


@pytest.mark.parametrize(
    ("ports", "complaint"),
    [
        (
            {"vm_117852": "n", "vm_1532487": "n"},
            "port 'vm-1532487': the derived mac_address '0a:a0:72:3b:cd:84' is already used by port 'vm-1178",
        ),
        (
            {"web_1": "n", "b": "n, mac_address: 0A-C4-71-9A-FA-76"},
            "port 'b': mac_address '0a:c4:71:9a:fa:76' is already used by port 'web-1'",
        ),
        ({"a": "n, mac_address: "}, "port 'a': mac_address has no value"),
    ],
)
def test_a_collision_or_a_blank_is_refused(ports, complaint):
    [problem] = problems(with_ports(**ports))
    assert problem.message.startswith(complaint)


def test_a_uuid_stays_and_any_other_id_gets_one():
    own = "748cc23b-081c-4212-8264-c20f5cd5bb67"
    assert (interface_uuid(own), interface_uuid("web-1")) == (own, "b664a52b-04f7-5219-a5a5-e03b6708f0ea")
    # libvirt would rewrite these.
    assert own not in map(interface_uuid, (own.upper(), own.replace("-", "")))


def test_an_interface_follows_the_model_whichever_comes_first():
    alias, ports = interface_uuid("web-1"), {}
    ids = InterfaceIds(ports)
    row = InterfaceRow("vnet0", uuid.uuid4(), uuid.uuid4(), "br-int", "", 1, None, {}, {"iface-id": alias})

    def named(rows):
        return [each.external_ids["iface-id"] for each in rows.values()]

    def toggle(port_id):
        old = ports.pop(port_id, None)
        if not old:
            ports[port_id] = Port(port_id, "n", "h", "02:00:00:00:00:01")
        return named(ids.ports_changed([Change(port_id, old, ports.get(port_id))]))

    assert named(ids.translate({"vnet0": row}, is_whole=True)) == [alias]
    assert toggle("other") == []
    assert toggle("web-1") == named(ids.translate({"vnet0": row}, is_whole=False)) == ["web-1"]
    # A port that has the UUID as its own id comes first.
    assert [toggle(alias), toggle(alias), toggle("web-1")] == [[alias], ["web-1"], [alias]]
    ids.translate({"vnet0": None}, is_whole=False)
    assert toggle("web-1") == []
