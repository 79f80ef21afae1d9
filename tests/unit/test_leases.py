"""Sharing out DHCP pools, and judging a provider's lease."""

from ipaddress import IPv4Address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpagent.dhcp.pools import Share, shares_of
from dpagent.l3 import lease as leases
from dpagent.l3.render import render
from dpagent.l3.settings import RouterSettings
from dpagent.model.format.problems import ModelError
from dpagent.model.resources import Pool, Subnet
from dpagent.model.routers import resolve
from tests.unit.test_edge_model import SITE
from tests.unit.test_routers import read

FIRST = IPv4Address("198.18.0.1")


@given(st.integers(0, 600), st.integers(1, 600), st.integers(1, 5))
def test_each_address_of_a_pool_has_exactly_one_server(offset, size, count):
    pool = Pool(FIRST + offset, FIRST + offset + size - 1)
    servers = tuple((f"h{number}", FIRST) for number in range(count))
    subnet = Subnet("s", ip_network("198.18.0.0/16"), dhcp_servers=servers, dhcp_pools=(pool,))
    shares = [share.pool for host, _ in servers for share in shares_of(subnet, host)]
    addresses = [each.start + number for each in shares for number in range(each.size)]
    assert addresses == [pool.start + number for number in range(size)]
    assert Share(subnet, pool).size == sum(each.packed[3] not in (0, 255) for each in addresses)


def site_router(text=SITE):
    model = read(text)
    return resolve(model.routers["r"], model.ports, model.networks)


ROUTER = site_router()


def note(address="203.0.113.50", mask="255.255.255.0", router="203.0.113.1", seconds="600"):
    return f"granted,boot,100.25,{address},{mask},{router},203.0.113.1,{seconds}   \n"


@pytest.mark.parametrize(
    ("text", "now", "why"),
    [
        ("", 0, "no DHCP server"),
        (note().replace("boot", "earlier"), 101, "no DHCP server"),
        ("revoked,boot,100,,,,,", 101, "taken its lease back"),
        (note(), 701, "has ended"),
        (note(seconds="0"), 223, "has ended"),
        (note(mask="255.0.255.0"), 101, "malformed"),
        (note(router="\x1b[2J"), 101, "malformed"),
    ],
)
def test_why_there_is_no_lease(text, now, why):
    assert why in leases.parse(text, "boot", now).reason


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"mask": "128.0.0.0"}, "shorter than /8"),
        ({"address": "203.0.113.255"}, "not a usable address"),
        ({"address": "127.0.0.9"}, "not a usable address"),
        ({"address": "224.0.0.9"}, "not a usable address"),
        ({"address": "198.51.100.11", "mask": ""}, "overlaps the router's subnet"),
        ({"address": "198.51.0.9", "mask": "255.255.0.0"}, "overlaps the router's subnet"),
        ({"router": "198.51.100.11"}, "can't be its next hop"),
        ({"router": "203.0.113.50"}, "can't be its next hop"),
        ({"router": "0.0.0.0"}, "can't be its next hop"),
    ],
)
def test_a_harmful_lease_is_refused(fields, why):
    assert why in leases.objection(leases.parse(note(**fields), "boot", 101), ROUTER)


_FIELDS = (
    st.ip_addresses(v=4).map(str) | st.sampled_from(["", "255.255.0.0", "9" * 150]) | st.text(max_size=9)
)


@given(_FIELDS, _FIELDS, _FIELDS, st.sampled_from(["600", "", "-1", "9" * 150, "nan"]))
def test_any_answer_is_refused_or_can_be_rendered(address, mask, router, seconds):
    found = leases.parse(note(address, mask, router, seconds), "boot", 101)
    if isinstance(found, leases.Lease) and not leases.objection(found, ROUTER):
        rendering = render(leases.with_lease(ROUTER, found), RouterSettings(), {}, is_held=False)
        assert rendering.addresses[ROUTER.gateway.device] == [str(found.address)]
        assert found.end < 2**33
    else:
        assert isinstance(found, leases.Lease) or found.reason.isprintable()


def test_a_provider_can_not_draw_the_traffic_of_a_route_that_leads_inside():
    router = site_router(SITE + "    routes: {destination: 203.0.0.0/16, nexthop: 198.51.100.11}\n")
    leased = leases.with_lease(router, leases.parse(note(), "boot", 101))
    rendering = render(leased, RouterSettings(), {}, is_held=False)
    assert rendering.addresses[router.gateway.device] == ["203.0.113.50/32"]
    assert rendering.routes.keys() == {"0.0.0.0/0", "203.0.0.0/16"}


def test_with_no_lease_a_modelled_outside_subnet_is_not_routed_to_untranslated():
    router = site_router(SITE.replace("  shop:\n", "    subnets: {w: {cidr: 203.0.113.0/24}}\n  shop:\n", 1))
    assert router.gateway.cidrs
    assert render(leases.with_lease(router, None), RouterSettings(), {}, is_held=False).routes == {}


def test_forwardings_of_the_gateways_own_address_are_checked():
    rule = "{router: r, protocol: tcp, external_port: 22, port: web, internal_port: 22"
    text = f"{SITE}extensions:\n  port_forwarding:\n    rules:\n      a: {rule}}}\n"
    assert read(text)
    with pytest.raises(ModelError, match="overlaps that of rule 'a'"):
        read(f"{text}      b: {rule}}}\n")
    with pytest.raises(ModelError, match="leave it out to use the gateway's own address"):
        read(text.replace("router: r,", "router: r, external_ip: 203.0.113.2,"))
