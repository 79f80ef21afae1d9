"""A change of QoS policies gives what starting afresh would, and leaves the other ports alone."""

from hypothesis import given, settings
from hypothesis import strategies as st

from dpagent.extensions.api import Bridge
from dpagent.extensions.builtin.qos import Qos
from dpagent.extensions.testing import FakeNeutron, L2Harness

PORTS = {"a": "n", "b": "n", "c": "m"}
RATES = st.dictionaries(st.sampled_from([*PORTS, *"nm"]), st.sampled_from([1000, 2000]))


def section(rates):
    return {
        "policies": {
            name: {"ports" if name in PORTS else "networks": name, "egress_kbps": rate}
            for name, rate in rates.items()
        }
    }


def host_with(rates):
    host = L2Harness(Qos)
    host.set_section(section(rates))
    for name, network in PORTS.items():
        host.add_port(name, network=network)
    return host


def restated(monkeypatch):
    keys, set_flows = [], Bridge.set_flows
    monkeypatch.setattr(Bridge, "set_flows", lambda *given: keys.append(given[1]) or set_flows(*given))
    return keys


@settings(max_examples=25)
@given(st.lists(RATES, max_size=4))
def test_it_states_what_a_fresh_one_would(versions):
    host = host_with({})
    for rates in versions:
        host.set_section(section(rates))
        assert list(map(host.flows, PORTS)) == list(map(host_with(rates).flows, PORTS))


def test_a_policy_in_the_file_concerns_only_its_ports(monkeypatch):
    host, keys = host_with({"a": 1000, "n": 1000, "m": 1000}), restated(monkeypatch)
    host.set_section(section({"a": 1000, "n": 2000, "m": 1000}))
    assert keys == ["b"]


def test_a_policy_in_neutron_concerns_only_its_ports(monkeypatch):
    neutron = FakeNeutron()
    neutron.objects += ({"object_name": "QosPolicy", "id": name, "rules": []} for name in PORTS)
    host = L2Harness(Qos, neutron=neutron)
    for name in PORTS:
        host.add_port(name, qos_policy_id=name)
    keys = restated(monkeypatch)
    host.push("updated", neutron.objects[1])
    assert keys == ["b"]
