import contextlib
import dataclasses
import struct
from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpagent.common.layered import edited as next_version
from dpagent.dhcp import clients, dhcpv6, leases
from dpagent.dhcp.namespace import DhcpNamespace
from dpagent.dhcp.render import render
from dpagent.model.format.ports import default_mac
from dpagent.model.resources import DhcpOption
from dpagent.model.share import DhcpSegment
from dpagent.privileged import probes
from tests.unit.models import ROOT, SMALL, edited, read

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


PORT_FIELDS = st.fixed_dictionaries(
    {
        "fixed_ips": st.lists(st.sampled_from([ip_address(f"198.51.100.{n}") for n in (7, 8, 9)])).map(tuple),
        "extra_dhcp_opts": st.sampled_from([(), (DhcpOption("67", "x"),), (DhcpOption("unknown", "x"),)]),
        "device_owner": st.sampled_from(["", "", "network:router_interface"]),
    }
)


@given(
    st.lists(
        st.tuples(
            st.dictionaries(st.sampled_from(["a", "b", "c", "d", "dhcp:s1:h2"]), st.none() | PORT_FIELDS),
            st.sampled_from(["one.test", "one.test", "one.test", "other.test"]),
        ),
        max_size=5,
    )
)
def test_rendering_the_changed_ports_gives_what_rendering_all_does(versions):
    model, ports, kept, earlier = read(SMALL), {}, clients.Clients(), None
    first = model.ports["a"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clients, "_PAGES", 2)
        for edits, domain in versions:
            changed = {
                name: fields and dataclasses.replace(first, id=name, mac_address=default_mac(name), **fields)
                for name, fields in edits.items()
            }
            ports = next_version(ports, changed)
            segment = DhcpSegment("s1", model.networks["n1"], model.ports["dhcp:s1:h1"], ports)
            now = render(segment, domain, None, kept)
            assert now == render(dataclasses.replace(segment, ports=dict(sorted(ports.items()))), domain)
            assert now.owners == clients.parse_owners(now.owners_text)
            assert not earlier or (now.digest == earlier.digest) == (
                now.dnsmasq.files == earlier.dnsmasq.files
            )
            earlier = now


@given(
    st.sets(st.sampled_from(["198.51.100.1", "198.51.100.11", "198.51.100.12", "2001:db8::11", "::1.2.3.4"]))
)
def test_looking_for_some_leases_finds_what_parsing_all_does(sought):
    text, addresses = FILE + "1700000000 44 ::1.2.3.4 c 00:03", [str(ip_address(each)) for each in sought]
    found, whole = leases.parse(text, addresses), leases.parse(text)
    assert sorted(found.leases) == sorted(each for each in whole.leases if each.address in addresses)
    assert found.server_duid == whole.server_duid or not any(each.is_ipv6 for each in found.leases)


def test_record_of_the_first_release_opens_with_its_owners():
    state = ROOT / "tests/releases/20a255e/standalone-state"
    served = DhcpNamespace("n1", state, 600)._load_record()
    assert served.owners == {"198.18.1.11": "fa:16:3e:00:00:01", "198.18.1.12": "fa:16:3e:00:00:02"}


@pytest.mark.parametrize(("busy", "unread", "silent"), [(True, 3, []), (False, 3, [7]), (False, 0, [])])
def test_daemon_that_is_at_work_gets_longer_to_answer(monkeypatch, busy, unread, silent):
    looks = iter([True] * unread)
    monkeypatch.setattr(probes, "_SECONDS_TO_READ", 0)
    monkeypatch.setattr(probes, "_SECONDS_TO_READ_IF_BUSY", 3600)
    monkeypatch.setattr(probes.netns, "inside", lambda name: contextlib.nullcontext())
    monkeypatch.setattr(probes.linux, "is_busy", lambda pid: busy)
    monkeypatch.setattr(probes, "_has_unread", lambda pid, probe: next(looks, False))
    assert probes.silent([("qdhcp-n1", 7, probes.RUNNING)]) == silent
