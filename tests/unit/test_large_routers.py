"""A small change to a large router gives what starting afresh would, and does not redo the rest."""

from collections import Counter
from ipaddress import IPv4Address

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from dpagent.common.sequences import Mapped, gone_and_came
from dpagent.extensions.builtin.fwaas import Fwaas
from dpagent.extensions.builtin.port_forwarding import PortForwarding
from dpagent.extensions.builtin.router_qos import FloatingIpQos
from dpagent.extensions.registry import model_parser
from dpagent.extensions.testing import L3Harness
from dpagent.l3.nftables import Compiler
from dpagent.l3.pieces import Cutter
from dpagent.l3.render import Renderer
from dpagent.l3.rules import Chain, Rule, RuleError, Stage, Verdict
from dpagent.l3.settings import RouterSettings
from dpagent.model.format.record import Record
from dpagent.model.locality import Location, Plug
from dpagent.model.resources import Model
from dpagent.model.routers import resolve
from dpagent.model.share import Kind
from dpagent.model.store import difference
from tests.functional.client import ModelClient
from tests.unit.test_incremental import Compiled, locality

INSIDE, OUTSIDE, FAR = IPv4Address("198.18.0.10"), IPv4Address("198.19.0.10"), IPv4Address("198.19.64.0")
VERSIONS = st.lists(st.lists(st.integers(0, 9), max_size=12), max_size=6)


@settings(max_examples=50)
@given(VERSIONS)
def test_a_mapped_list_follows_any_versions(versions):
    mapped, old = Mapped(), []
    for turn, new in enumerate(versions):
        assert mapped(lambda each: (each, turn // 3), new, turn // 3) == [(each, turn // 3) for each in new]  # noqa: B023
        gone, came = gone_and_came(list(dict.fromkeys(old)), list(dict.fromkeys(new)))
        assert (set(gone), set(came)) == (set(old) - set(new), set(new) - set(old))
        old = new


def site(size, **router):
    client = ModelClient()
    client.create_host("here", "192.0.2.1")
    client.create_host("there", "192.0.2.2")
    client.create_network("n", "vxlan", 7)
    client.create_subnet("n", "198.18.0.0/16", "in", gateway_ip="198.18.0.1")
    client.create_network("wan", "flat", physnet="p1")
    client.create_subnet("wan", "198.19.0.0/18")
    gateway = {"network": "wan", "fixed_ips": "198.19.0.2"}
    client.create_router("r", "here", "in", external_gateway=gateway, **router)
    for number in range(size):
        client.create_port(f"p{number}", "n", "there" if number % 2 else "here", str(INSIDE + number))
    return client


def fill(client, floating_ips, routes):
    client.model["routers"]["r"] |= {
        "floating_ips": {str(OUTSIDE + each): f"p{each}" for each in floating_ips},
        # Each destination can have two next hops, and some lead outside.
        "routes": [
            {"destination": f"{FAR + each // 2}/32", "nexthop": str((INSIDE if each % 3 else OUTSIDE) + each)}
            for each in routes
        ],
    }


def forwarding(number):
    ports = {"external_port": 1000 + number, "internal_port": 22}
    return {"router": "r", "external_ip": "198.19.0.2", "protocol": "tcp", "port": f"p{number}", **ports}


def files(client):
    return [("m", yaml.dump(client.model, Dumper=yaml.CSafeDumper, sort_keys=False).encode())]


def wired(host, old, new):
    host.view.apply(difference(old, new))
    host.view.set_locality(locality())
    for name, port in new.ports.items():
        if port.device_owner:
            host.view.set_plug(name, Plug(name, 200 + sorted(new.ports).index(name)))
    for _ in range(2):
        host.features.compile(host.features.compute(), host.tables)
        host.view.confirm_vlans(host.view.vlans.allocations)
    for table in host.tables.values():
        table.merge()
    return {role: dict(table.wanted) for role, table in host.tables.items()}


@settings(max_examples=6)
@given(
    st.booleans(), st.lists(st.tuples(*[st.sets(st.integers(0, 39), max_size=3)] * 2), min_size=2, max_size=4)
)
def test_rules_routes_and_flows_are_those_of_a_fresh_start(is_distributed, left_out):
    client, parse = site(40, distributed=is_distributed), model_parser(under_neutron=False)
    host, old, cutter, renderer = Compiled(), Model(), Cutter(), Renderer(RouterSettings())
    for sets in left_out:
        fill(client, *(sorted(set(range(40)) - each) for each in sets))
        new = parse(files(client)).model
        assert new == model_parser(under_neutron=False)(files(client)).model
        assert wired(host, old, new) == wired(Compiled(), Model(), new)
        assert bool(host.view.values[Kind.STEERING]) == is_distributed
        router, old = resolve(new.routers["r"], new.ports, new.networks), new
        rendering = renderer.render(router, {}, is_held=False)
        assert rendering == Renderer(RouterSettings()).render(router, {}, is_held=False)
        assert cutter.units(rendering.tables) == Cutter().units(rendering.tables)


def test_a_rule_is_compiled_again_only_if_its_chain_names_a_port_that_has_changed():
    chains = [Chain(name, [Rule(Verdict.DROP, in_port=name)], Stage.FORWARD) for name in "ab"]
    compiler = Compiler()
    before = compiler.table(chains, {"a": "qr-a", "b": "qr-b", "c": "qr-c"})
    after = compiler.table(chains, {"a": "qr-a", "b": "qg-b"})
    assert after == Compiler().table(chains, {"a": "qr-a", "b": "qg-b"}) != before
    assert after.chains[0]["rules"][0] is before.chains[0]["rules"][0]
    with pytest.raises(RuleError, match="'b' is not a port"):
        compiler.table(chains, {"a": "qr-a"})


def tell(host, kind, numbers, floating, gateway, interfaces):
    section = {
        PortForwarding: {
            "rules": {f"f{n}": forwarding(n) | {"external_ip": str(OUTSIDE + n % 3)} for n in numbers}
        },
        FloatingIpQos: {
            "limits": {
                f"l{n}": {
                    "router": "r",
                    "floating_ip": str(OUTSIDE + n),
                    "egress_kbps": 1 + len(numbers) // 3,
                }
                for n in numbers
            }
        },
        Fwaas: {
            "groups": {
                "g": {"routers": "r", "rules": [{"action": "allow", "protocol": 1 + n} for n in numbers]}
            }
        },
    }[kind]
    guests = {
        f"p{n}": Location(
            host="there",
            tunnel_ip=None,
            network_id="network",
            mac_address="",
            fixed_ips=(INSIDE + n + len(floating),),
        )
        for n in range(8)
    }
    host._change_view((), locations=guests)
    host.set_section(section)
    floating_ips = {str(OUTSIDE + each): str(INSIDE) for each in sorted(floating)}
    host.add_router("r", interfaces=interfaces, gateway=gateway, floating_ips=floating_ips)
    return host.chains("r"), host.addresses("r"), host.status


@pytest.mark.parametrize("kind", [PortForwarding, FloatingIpQos, Fwaas])
@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(
            st.lists(st.integers(0, 9), unique=True),
            st.sets(st.integers(0, 4)),
            st.sampled_from(["198.19.0.2/24"] * 3 + ["198.19.1.2/24", None]),
            st.dictionaries(st.sampled_from("ij"), st.sampled_from(["198.18.0.1/16", "198.18.0.9/29"])),
        ),
        max_size=5,
    )
)
def test_an_extension_states_what_a_fresh_one_would(kind, versions):
    host = L3Harness(kind)
    for version in versions:
        assert tell(host, kind, *version) == tell(L3Harness(kind), kind, *version)


def test_a_small_change_converts_no_other_item_again(monkeypatch):
    size = 60
    client = site(size + 1)
    client.create_network("yard", "vxlan", 8)
    client.create_subnet("yard", "192.0.2.128/25", "yard", gateway_ip="192.0.2.129")
    fill(client, range(size), range(size))
    router, ports = client.model["routers"]["r"], client.model["ports"]
    rules = [{"action": "allow", "protocol": "tcp", "destination_port": 1 + each} for each in range(size)]
    forwardings = {f"f{each}": forwarding(each) for each in range(size)}
    limits = {
        f"l{n}": {"router": "r", "floating_ip": str(OUTSIDE + n), "egress_kbps": 9} for n in range(size)
    }
    client.model["extensions"] = {
        "port_forwarding": {"rules": forwardings},
        "fwaas": {"groups": {"g": {"routers": "r", "rules": rules}}},
        "fip_qos": {"limits": limits},
    }
    parse, counts = model_parser(under_neutron=False), Counter()
    parse(files(client))
    convert = Record.convert
    monkeypatch.setattr(Record, "convert", lambda *given: counts.update("c") or convert(*given))
    for change in (
        lambda: router["floating_ips"].update({str(OUTSIDE + size): f"p{size}"}),
        lambda: router["routes"].pop(7),
        lambda: forwardings.update(new=forwarding(size)),
        lambda: rules.insert(9, {"action": "deny"}),
        lambda: limits.pop("l9"),
        lambda: ports["p3"].update(fixed_ips="198.18.9.9"),
        lambda: client.create_port("new", "n", "there", "198.18.9.10"),
        lambda: [client.model["extensions"].pop(name) for name in ("port_forwarding", "fip_qos")],
        lambda: router["interfaces"].append("yard"),
    ):
        change()
        counts.clear()
        reading = parse(files(client))
        assert counts["c"] < size / 2
        assert reading == model_parser(under_neutron=False)(files(client))
        assert counts["c"] > size
