"""Reading, refusing and compiling a model take work in proportion to its size.

Work is counted in function calls, which unlike seconds are the same on every run.
"""

import cProfile
import json
import pstats
import uuid
from ipaddress import IPv4Address

import pytest

from dpagent.extensions import registry
from dpagent.model.format.problems import ModelError
from dpagent.model.locality import Plug
from dpagent.model.resources import Model
from dpagent.model.store import difference
from tests.functional.client import ModelClient, ingress
from tests.unit.test_incremental import Compiled, locality


def calls(work, *arguments):
    profile = cProfile.Profile()
    profile.runcall(work, *arguments)
    return pstats.Stats(profile).total_calls


def parse(client):
    return registry.model_parser(under_neutron=False)([("m.json", json.dumps(client.model).encode())]).model


def inside(number):
    return str(IPv4Address("198.18.0.10") + number)


def outside(number):
    return str(IPv4Address("198.19.0.10") + number)


def cloud(size):
    """As many ports, half of them remote, on one network behind a router."""
    client = ModelClient()
    client.create_host("here", "192.0.2.1")
    client.create_host("there", "192.0.2.2")
    client.create_network("n", "vxlan", 7)
    client.create_subnet(
        "n", "198.18.0.0/16", "in", gateway_ip="198.18.0.1", dhcp_servers={"here": "198.18.0.2"}
    )
    client.create_network("wan", "flat", physnet="p1")
    client.create_subnet("wan", "198.19.0.0/16")
    client.create_router("r", "here", "in", external_gateway={"network": "wan", "fixed_ips": "198.19.0.2"})
    for number in range(size):
        client.create_port(f"p{number}", "n", "there" if number % 2 else "here", inside(number))
    return client


def address_pairs(client, number):
    client.port(f"p{number}")["allowed_address_pairs"] = [{"ip_address": outside(number)}]


def groups(client, number):
    client.create_security_group(f"g{number}", ingress("tcp", 443, remote_ip_prefix=outside(number)))
    client.port(f"p{number}")["security_groups"] = [f"g{number}"]


def members(client, number):
    client.create_security_group("g", ingress(remote_group="g"))
    client.port(f"p{number}")["security_groups"] = ["g"]


def hosts(client, number):
    client.create_host(f"h{number}", outside(number))
    client.port(f"p{number}")["host"] = f"h{number}" if number else "here"


def networks(client, number):
    client.create_network(f"n{number}", "vxlan", 100 + number)
    client.create_subnet(f"n{number}", "198.18.0.0/16")
    client.port(f"p{number}")["network"] = f"n{number}"


def floating_ips(client, number):
    client.model["routers"]["r"].setdefault("floating_ips", {})[outside(number)] = f"p{number}"


def entries(client, extension, key):
    return client.model.setdefault("extensions", {}).setdefault(extension, {}).setdefault(key, {})


def policies(client, number):
    entries(client, "qos", "policies")[f"q{number}"] = {"ports": f"p{number}", "egress_kbps": 1000}


def taps(client, number):
    client.create_port(f"ids{number}", "n", "there")
    entries(client, "mirror", "taps")[f"t{number}"] = {"ports": f"p{number}", "to": f"ids{number}"}


def chains(client, number):
    for end in ("in", "out"):
        client.create_port(f"{end}{number}", "n", "there")
    hop = {"ingress": f"in{number}", "egress": f"out{number}"}
    entries(client, "sfc", "chains")[f"c{number}"] = {
        "classifier": {"source_port": f"p{number}"},
        "hops": [hop],
    }


def vpns(client, number):
    networks(client, number)
    vpn = {"network": f"n{number}", "vni": 100_000 + number, "route_targets": "64496:1"}
    entries(client, "bgpvpn", "vpns")[f"v{number}"] = vpn
    client.model["extensions"]["bgpvpn"]["local_as"] = 64497


def forwardings(client, number):
    entries(client, "port_forwarding", "rules")[f"f{number}"] = {
        "router": "r",
        "external_ip": "198.19.0.2",
        "protocol": "tcp",
        "external_port": 1000 + number,
        "port": f"p{number}",
        "internal_port": 22,
    }


def wire(client):
    model, host = parse(client), Compiled()
    host.view.apply(difference(Model(), model))
    host.view.set_locality(locality())
    for ofport, port in enumerate(model.ports.values(), 1):
        if port.host == "here":
            host.view.set_plug(port.id, Plug(port.id, ofport))
    for _ in range(2):
        host.features.compile(host.features.compute(), host.tables)
        host.view.confirm_vlans(host.view.vlans.allocations)
    assert "p0" in host.view.local_ports


@pytest.mark.parametrize(
    "add",
    [
        address_pairs,
        groups,
        members,
        hosts,
        networks,
        floating_ips,
        policies,
        taps,
        chains,
        vpns,
        forwardings,
    ],
)
def test_eight_times_as_much_is_eight_times_the_work(add):
    def work(size):
        client = cloud(size)
        for number in range(size):
            add(client, number)
        return calls(wire, client)

    # The first run also pays for imports.
    work(2)
    assert work(400) < 9 * work(50)


@pytest.mark.parametrize("deleted", [1, 200])
def test_refusing_a_model_is_no_more_than_twice_the_work_of_reading_it(deleted):
    client, names = cloud(900), [str(uuid.uuid5(uuid.NAMESPACE_DNS, str(number))) for number in range(400)]
    for name in names:
        client.create_security_group(name, ingress("tcp", 443))
    for number, port in enumerate(client.model["ports"].values()):
        port["security_groups"] = [names[number % deleted]]
    reading = calls(parse, client)
    client.delete("security_groups", *names[:deleted])

    def refuse():
        with pytest.raises(ModelError, match="is not a known security group"):
            parse(client)

    assert calls(refuse) < 2 * reading
