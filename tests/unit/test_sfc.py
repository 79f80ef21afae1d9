"""Reading chains, and the flows that a host makes of them."""

from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from dpagent.extensions import registry
from dpagent.extensions.api import CONTINUE, Hook, Output, Redirect, Resume
from dpagent.extensions.builtin.sfc.chains import Chain, End, Hop, Pair, Traffic
from dpagent.extensions.builtin.sfc.extension import Sfc
from dpagent.extensions.builtin.sfc.steering import number_steps
from dpagent.extensions.testing import L2Harness, SectionError
from dpagent.model.format.problems import ModelError

EDGE_SITE = Path(__file__).parents[2] / "examples" / "edge-site.yaml"
WEB = {"eth_type": 0x0800, "ip_proto": 6, "tcp_dst": 80}


def hop(ingress, egress=None, **fields):
    return {"ingress": ingress, "egress": egress or ingress, **fields}


def chain(source, *hops, classifier=None, **fields):
    return {"classifier": {"source_port": source, **(classifier or {})}, "hops": list(hops), **fields}


def tcp(port):
    return {"protocol": "tcp", "destination_port": port}


@pytest.mark.parametrize(
    ("chains", "complaint"),
    [
        ([chain("a")], "it has 0 hops"),
        ([chain("a", {"group": []})], "the group has 0 pairs"),
        ([chain("a", {"ingress": "x"})], "egress is missing"),
        ([chain("a", hop("x") | {"group": [hop("y")]})], "unknown key 'ingress'"),
        ([{"hops": [hop("x")]}], "source_port is missing"),
        ([chain("a", hop("x"), hop("y", "x"))], "would loop, since it passes port 'x' twice"),
        ([chain("a", {"group": [hop("x"), hop("x")]})], "passes port 'x' twice"),
        ([chain("a", hop("x", "a"))], "would loop, since port 'a' is both a hop and its source"),
        ([chain("a", hop("b")), chain("b", hop("a"))], "both a hop and the source of chain"),
        ([chain("a", hop("x"), symmetric=True), chain("b", hop("x"))], "would loop, since at port 'x'"),
        ([chain("a", hop("x", "y")), chain("b", hop("x"))], "port 'x' is in a different hop"),
        (
            [chain("a", hop("x"), classifier=tcp("80:90")), chain("a", hop("y"), classifier=tcp(90))],
            "same traffic",
        ),
        ([chain("a", hop("x"), classifier={"destination_port": 80})], "needs protocol tcp, udp or sctp"),
        (
            [chain("a", hop("x"), classifier={"protocol": "icmp", "source_ip_prefix": "2001:db8::/32"})],
            "mixes",
        ),
    ],
)
def test_a_chain_that_cant_work_is_refused(chains, complaint):
    with pytest.raises(SectionError, match=complaint):
        L2Harness(Sfc, section={"chains": {f"c{at}": each for at, each in enumerate(chains)}})


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"host": "edge-2"}, "are on different hosts"), ({"network": "wan"}, "must be on network shop")],
)
def test_a_hop_in_the_wrong_place_is_refused(change, complaint):
    model = yaml.safe_load(EDGE_SITE.read_text())
    model["extensions"]["sfc"]["chains"]["inspect"]["hops"][0]["routed"] = True
    parse = registry.model_parser(under_neutron=False)
    assert "inspect" in parse([("model", yaml.dump(model).encode())]).model.extensions["sfc"].value
    model["ports"]["filter-out"] |= change
    with pytest.raises(ModelError, match=complaint):
        parse([("model", yaml.dump(model).encode())])


def test_chains_share_a_hop_and_each_frame_returns_to_its_own_source():
    chains = {name: chain(name, hop("x"), classifier={"protocol": "any"}) for name in "ab"}
    host = L2Harness(Sfc, section={"chains": chains})
    a, b = host.add_port("a", "198.51.100.1"), host.add_port("b", "198.51.100.1", network="other")
    x = host.add_port("x", network="services", port_security_enabled=False)
    for source in (a, b):
        assert host.actions_at(Hook.FROM_PORT, port=source.ofport, **WEB)[-1] == Redirect(x.ofport)
        [back] = host.actions_at(Hook.FROM_PORT, port=x.ofport, eth_src=source.mac_address, **WEB)
        assert (type(back), back.ofport, back.local_vlan) == (Resume, source.ofport, source.local_vlan)
    assert host.actions_at(Hook.FROM_PORT, port=x.ofport, eth_src="02:00:00:00:00:01", **WEB) == []
    assert host.actions_at(Hook.FROM_PORT, port=x.ofport, eth_src=x.mac_address, **WEB) == [CONTINUE]
    dhcp = {"eth_type": 0x0800, "ip_proto": 17, "udp_src": 68, "udp_dst": 67}
    assert host.actions_at(Hook.FROM_PORT, port=a.ofport, **dhcp) == [CONTINUE]

    host.add_port("b", network="other", mac_address=a.mac_address)
    assert host.actions_at(Hook.FROM_PORT, port=b.ofport, **WEB) == []
    assert "share a MAC" in host.status["b"]


def test_a_routed_chain_drops_what_it_could_not_follow():
    host = L2Harness(Sfc, section={"chains": {"c": chain("a", hop("x", routed=True))}}, local_ip="192.0.2.1")
    a = host.add_port("a", "198.51.100.1")
    assert host.status["c"] == "chain c: hop 1: port x does not exist, so its traffic is dropped"
    host.add_remote_port("x", "there", "192.0.2.2")
    sent = {"port": a.ofport, **WEB}
    assert isinstance(host.actions_at(Hook.FROM_PORT, ipv4_src="198.51.100.1", **sent)[-1], Output)
    assert host.actions_at(Hook.FROM_PORT, ipv4_src="198.51.100.2", **sent) == []


ranges = st.none() | st.builds(lambda low, size: range(low, low + size), st.integers(1, 6), st.integers(1, 4))


@given(ranges, ranges)
def test_ports_overlap_if_some_port_is_in_both(one, other):
    shared = [port for port in range(12) if all(each is None or port in each for each in (one, other))]
    assert End(ports=one).overlaps(End(ports=other)) == bool(shared)


def test_every_step_has_a_tunnel_id_of_its_own():
    hops = tuple(Hop(tuple(Pair(f"{at}-{n}", f"{at}-{n}") for n in range(16)), False, at) for at in range(16))
    traffic = Traffic((4,), None, End(), End())
    numbers = number_steps({name: Chain(name, name, traffic, hops, True, False) for name in "abc"})
    assert len(set(numbers.values())) == len(numbers) == 3 * 2 * (16 * 16 * 16 + 1)
    assert max(numbers.values()) < 1 << 24
