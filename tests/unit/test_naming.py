from ipaddress import ip_address

import pytest

from dpagent.agent.explain.naming import AmbiguousPort, UnknownPort, find_port
from dpagent.model.locality import Locality, Plug
from dpagent.model.resources import FloatingIp, Model, Port, Router
from dpagent.model.store import difference
from dpagent.model.view import HostView


@pytest.fixture
def view():
    def port(port_id, number, address, **fields):
        return Port(
            port_id, f"n{number}", "h1", f"fa:16:3e:00:00:0{number}", (ip_address(address),), **fields
        )

    ports = [
        port("aa11", 1, "192.0.2.1", name="web", device_id="vm-1"),
        port("aa22", 2, "192.0.2.1", name="aa11", device_id="vm-2"),
        port("bb33", 3, "2001:db8::3", name="db\x1b[2J", device_id="vm-2"),
    ]
    router = Router("r", "h1", floating_ips=(FloatingIp("f", ip_address("203.0.113.5"), "aa22", None),))
    view = HostView(Locality("h1"))
    view.apply(difference(Model(), Model(ports={each.id: each for each in ports}, routers={"r": router})))
    view.set_plug("bb33", Plug("tap3", 3))
    return view


@pytest.mark.parametrize(
    ("text", "port_id"),
    [
        ("aa11", "aa11"),
        ("web", "aa11"),
        ("vm-1", "aa11"),
        ("aa2", "aa22"),
        ("203.0.113.5", "aa22"),
        ("FA-16-3E-00-00-02", "aa22"),
        ("2001:DB8:0::3", "bb33"),
        ("tap3", "bb33"),
    ],
)
def test_a_port_is_found_as_people_know_it(view, text, port_id):
    assert find_port(view, text) == port_id


@pytest.mark.parametrize(
    ("text", "ids"), [("aa", "aa11 aa22"), ("192.0.2.1", "aa11 aa22"), ("vm-2", "aa22 bb33")]
)
def test_an_ambiguous_word_lists_the_candidates(view, text, ids):
    with pytest.raises(AmbiguousPort) as raised:
        find_port(view, text)
    _, *lines = str(raised.value).split("\n")
    assert [each.split()[0] for each in lines if each.isprintable()] == ids.split()


@pytest.mark.parametrize("text", ["", "cc", "192.0.2.2", "vm"])
def test_nothing_else_is_found(view, text):
    with pytest.raises(UnknownPort):
        find_port(view, text)
