import dataclasses
import struct

from hypothesis import given
from hypothesis import strategies as st

from dpagent.dhcp import dhcpv6, leases
from dpagent.dhcp.render import render
from dpagent.model.resources import DhcpOption
from dpagent.model.share import DhcpSegment
from tests.unit.models import SMALL, edited, read

MAC, OTHER = "52:54:00:12:34:56", "52:54:00:12:34:57"
FILE = f"""\
1700000000 {MAC} 198.51.100.11 a *
1700000000 {OTHER} 198.51.100.12 b 01:02
duid 00:01:02
1700000000 4242 2001:db8::11 a 00:03:00:01
1700000000 43 2001:db8::12 b 00:03:0
"""


def rendered(text=SMALL, **port_fields):
    model = read(text)
    port = dataclasses.replace(model.ports["a"], **port_fields)
    return render(
        DhcpSegment("s1", model.networks["n1"], model.ports["dhcp:s1:h1"], {"a": port}), "example.test"
    )


@given(
    st.sampled_from(["67", "3", "224", "domain-search", "tag:x,3", "6\n"]),
    st.text(max_size=300) | st.text('\\"\n,', max_size=300),
)
def test_extra_option_adds_one_line_of_its_own_or_is_skipped_with_a_reason(name, value):
    plain, extended = rendered(), rendered(extra_dhcp_opts=(DhcpOption(name, value),))
    added = extended.dnsmasq.files["opts"].removeprefix(plain.dnsmasq.files["opts"]).splitlines()
    assert len(added) + len(extended.problems) == 1
    assert all(line.startswith("tag:port-525400123456,") for line in added)
    assert extended.dnsmasq.settings == plain.dnsmasq.settings


def test_routes_that_the_default_covers_give_way_when_the_option_is_full():
    far = "".join(f"      far{n}: {{cidr: 198.18.{n}.0/24, segment: s2}}\n" for n in range(60))
    text = edited("    subnets:\n", "      s2: {network_type: local}\n    subnets:\n" + far)
    route = "host_routes: {destination: 192.0.2.0/24, nexthop: 198.51.100.9}"
    text = text.replace("        cidr:", f"        segment: s1\n        {route}\n        cidr:")
    rendering = rendered(text)
    [routes] = [
        line.split(",")[2:] for line in rendering.dnsmasq.files["opts"].splitlines() if ",121," in line
    ]
    assert routes[:2] + routes[-2:] == ["192.0.2.0/24", "198.51.100.9", "0.0.0.0/0", "198.51.100.1"]
    assert len(routes) // 2 == 32
    assert rendering.problems == ()


def test_lease_is_stale_when_its_address_is_gone_or_has_another_owner():
    held = leases.parse(FILE).leases
    owners = {"198.51.100.11": MAC, "198.51.100.12": OTHER, "2001:db8::11": MAC}
    assert len(held) == 3
    assert leases.stale(held, owners, owners) == []
    assert leases.stale(held, dict.fromkeys(owners, OTHER), owners) == [held[0], held[2]]
    assert leases.stale(held, {}, owners) == held


def test_seed_has_every_ipv4_client_and_keeps_identities_and_ends():
    owners = {"198.51.100.13": MAC, "198.51.100.11": MAC, "2001:db8::11": MAC}
    assert leases.seeded(leases.parse(FILE), owners, owners, 1600000000, 600).splitlines() == [
        f"1600000600 {MAC} 198.51.100.13 * *",
        f"1700000000 {MAC} 198.51.100.11 a *",
        "duid 00:01:02",
        "1700000000 4242 2001:db8::11 a 00:03:00:01",
    ]
    assert leases.seeded(leases.parse(FILE), owners, owners, 1800000000, -1).splitlines() == [
        f"0 {MAC} 198.51.100.13 * *",
        f"0 {MAC} 198.51.100.11 * *",
        "duid 00:01:02",
    ]


@given(st.sampled_from([547, 1547]), st.sampled_from([1, 8]), st.binary(max_size=60))
def test_any_dhcpv6_message_is_read_without_fault(port, kind, body):
    datagram = struct.pack("!4HB", 546, port, 0, 0, kind) + body
    reply, identity = dhcpv6.acknowledgement(datagram), dhcpv6.solicitor(datagram)
    assert bool(reply) == (port == 1547 and len(body) >= 3)
    assert not identity or (port, kind) == (547, 1)
