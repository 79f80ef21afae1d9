"""Reading VPNs, choosing routes, and BGP with a scripted peer on loopback."""

import asyncio
import fcntl
import queue
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from dpagent.extensions import registry
from dpagent.extensions.builtin.bgpvpn import speaker_client, wire
from dpagent.extensions.builtin.bgpvpn.exports import Exports, attach
from dpagent.extensions.builtin.bgpvpn.extension import Bgpvpn
from dpagent.extensions.builtin.bgpvpn.routes import Table, best, claim
from dpagent.extensions.builtin.bgpvpn.section import Vpn, route_target
from dpagent.extensions.builtin.bgpvpn.session import Session
from dpagent.extensions.builtin.bgpvpn.talk import NOTHING, Desired, News, Peering, Route
from dpagent.extensions.testing import L2Harness
from dpagent.lab.waiting import wait_for
from dpagent.model.format.problems import ModelError

EDGE_SITE = Path(__file__).parents[2] / "examples" / "edge-site.yaml"
OURS = Peering("127.0.0.1", 179, 64496, 64497, "192.0.2.1", "127.0.0.1")
THEIRS = Peering("127.0.0.1", 179, 64497, 64496, "192.0.2.9", "192.0.2.9")
ROUTE = Route("192.0.2.9:1", "02:00:00:00:00:01", None, "192.0.2.9", 5000, ("64496:5000",))
VPN = {"network": "shop", "vni": 5000, "route_targets": "64496:5000"}
PEER = {"address": "192.0.2.9", "remote_as": 64496}


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"local_as": 0}, "local_as"),
        ({"vpns": {"v": VPN | {"route_targets": "70000:70000"}}}, "'70000:70000' is not a route target"),
        ({"vpns": {"v": VPN | {"route_targets": "192.0.2.300:1"}}}, "is not a route target"),
        ({"vpns": {"v": VPN | {"route_targets": [], "import_targets": "1:1"}}}, "0 targets to export"),
        ({"vpns": {"v": VPN | {"vni": 7}}}, "vni 7 is a segmentation_id of network 'overlay'"),
        ({"vpns": {"v": VPN | {"network": "overlay"}}}, "several segments"),
        ({"vpns": {"v": VPN, "w": VPN | {"vni": 1}}}, "vpn 'v' has network 'shop' too"),
        ({"vpns": {"v": VPN, "w": VPN | {"network": "wan"}}}, "vpn 'v' has vni 5000 too"),
        ({"peers": {"p": PEER, "q": PEER | {"hosts": "edge-1"}}}, "peer 'p' has address 192.0.2.9 too"),
        ({"peers": {"p": PEER | {"password": "x"}}}, "unknown key 'password'"),
    ],
)
def test_a_wrong_section_is_refused(change, complaint):
    model = yaml.safe_load(EDGE_SITE.read_text())
    segments = {f"s{number}": {"network_type": "vxlan", "segmentation_id": number} for number in (7, 8)}
    model["networks"]["overlay"] = {"segments": segments}
    model["extensions"]["bgpvpn"] = {"local_as": 64497, "peers": {"p": PEER}, "vpns": {"v": VPN}} | change
    with pytest.raises(ModelError, match=complaint):
        registry.model_parser(under_neutron=False)([("model", yaml.dump(model).encode())])


@pytest.mark.parametrize(
    ("local_ip", "line"), [(None, "it needs [ovs] local_ip"), ("192.0.2.1", "no peer is given for this host")]
)
def test_a_host_that_cant_attach_says_why(local_ip, line):
    section = {"local_as": 1, "peers": {"p": PEER | {"hosts": "elsewhere"}}, "vpns": {"v": VPN}}
    host = L2Harness(Bgpvpn, section=section, local_ip=local_ip)
    assert host.status == {}
    host.add_port("a", network="shop")
    assert host.status == {"vpn v": f"vpn v: {line}"}


def test_the_agent_itself_loads_no_bgp_code():
    load = "from dpagent.extensions import registry; registry.load('bgpvpn')"
    check = "import sys; sys.exit('dpagent.extensions.builtin.bgpvpn.wire' in sys.modules)"
    subprocess.run([sys.executable, "-c", f"{load}; {check}"], check=True)


short, long = st.integers(0, 0xFFFF), st.integers(0, 0xFFFF_FFFF)
targets = st.builds("{}:{}".format, short, long) | st.builds(
    "{}:{}".format, long | st.ip_addresses(v=4), short
)
addresses = st.sampled_from([None, "198.51.100.1", "198.51.100.2", "2001:db8::1"])
vteps = st.sampled_from(["192.0.2.9", "192.0.2.10"])
routes = st.builds(
    ROUTE._replace,
    mac=st.sampled_from([None, "02:00:00:00:00:01", "02:00:00:00:00:02"]),
    address=addresses,
    vtep=vteps,
    vni=st.sampled_from([1, 5000, 0xFF_FFFF]),
    targets=st.lists(targets.map(route_target), min_size=1, max_size=3).map(tuple),
    sequence=long,
).filter(lambda route: route.mac or route.address)


@given(routes)
def test_a_route_survives_the_wire_and_the_pipe(route):
    assert wire.read(wire.advertisement(route, THEIRS), OURS) == wire.Update([route], [])
    assert wire.read(wire.withdrawal(route), OURS) == wire.Update([], [route.key])
    desired = Desired({"p": OURS}, {route.vni: frozenset(route.targets)}, [route], 1, 1)
    assert Desired.from_line(desired.line()) == desired


@pytest.mark.parametrize(
    "change",
    [{"mac": "ff:ff:ff:ff:ff:ff"}, {"vtep": "0.0.0.0"}, {"vtep": "224.0.0.1"}, {"vtep": "2001:db8::9"}],
)
def test_an_unusable_route_counts_as_withdrawn(change):
    route = ROUTE._replace(**change)
    assert wire.read(wire.advertisement(route, THEIRS), OURS) == wire.Update([], [route.key])


def test_a_route_that_has_been_through_our_as_is_not_used():
    assert wire.read(wire.advertisement(ROUTE, OURS), OURS).routes == []


@given(routes, st.integers(min_value=wire.HEADER_BYTES - 1), st.integers(0, 255))
def test_a_damaged_message_is_read_or_ends_the_session(route, place, value):
    data = bytearray(wire.advertisement(route, THEIRS))
    data[place % len(data)] = value
    try:
        message = wire.read(bytes(data), OURS)
    except wire.SessionError:
        return
    for each in getattr(message, "routes", ()):
        assert Table().put("name", each)


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.none() | routes)))
def test_any_changes_give_the_table_that_the_last_routes_would(changes):
    def content(table):
        return {subject: table.outcome(subject) for subject in table.subjects()}

    table, fresh = Table(), Table()
    for name, route in changes:
        before = content(table)
        named = table.put(name, route)
        after = content(table)
        assert {each for each in {*before, *after} if before.get(each) != after.get(each)} <= set(named)
    for name, route in dict(changes).items():
        fresh.put(name, route)
    assert content(table) == content(fresh)


def test_a_static_route_wins_then_the_latest_move_then_the_lowest_address():
    high = ROUTE._replace(vtep="192.0.2.10")
    ranked = [high, ROUTE, high._replace(sequence=1), high._replace(is_sticky=True)]
    assert [best(reversed(ranked[:count])) for count in range(1, 5)] == ranked


@pytest.mark.parametrize(
    ("sequence", "rival", "is_new", "outcome"),
    [
        (0, {"sequence": 4}, True, (5, True)),
        (0, {}, False, (1, True)),
        (0, {"sequence": 1}, False, (0, False)),
        (1, {"sequence": 1}, False, (1, False)),
        (0, {"is_sticky": True}, True, (0, False)),
    ],
)
def test_a_port_outbids_only_the_route_that_it_finds(sequence, rival, is_new, outcome):
    ours = ROUTE._replace(vtep="192.0.2.10", sequence=sequence)
    assert claim(ours, ROUTE._replace(**rival), is_new=is_new) == outcome


def test_a_migrating_port_is_advertised_once_it_is_bound_here():
    host, exports = L2Harness(Bgpvpn, local_ip="192.0.2.1"), Exports({})
    for is_arriving, count in ((True, 0), (False, 2)):
        port = host.add_port("a", "198.51.100.1", is_arriving=is_arriving)
        view = host.extension._api.view
        exports.update({1: attach(Vpn(port.network_id, 1, frozenset(), ()), view)}, view, Table())
        assert [route.mac for route in exports.routes] == [None, *[port.mac_address] * count]


def test_a_speaker_ends_when_it_meets_another_version():
    assert Desired.from_line(b'{"version": 0}') == NOTHING


def numbered(number):
    return ROUTE._replace(mac=f"02:00:00:00:00:{number:02x}")


def test_a_session_keeps_routes_through_a_fault_and_asks_again_when_it_has_room():
    async def scenario():
        callers, changed = asyncio.Queue(), asyncio.Event()
        server = await asyncio.start_server(lambda *ends: callers.put_nowait(ends), "127.0.0.1", 0)
        peering = OURS._replace(port=server.sockets[0].getsockname()[1])
        desired = Desired({}, {ROUTE.vni: frozenset(ROUTE.targets)}, [], 600, 2)
        session = Session(peering, desired, lambda key: changed.set())

        async def answer(*numbers):
            reader, writer = await callers.get()
            updates = [wire.advertisement(numbered(number), THEIRS) for number in numbers]
            writer.write(b"".join([wire.opening(THEIRS, 1), wire.KEEPALIVE, *updates]))
            return reader, writer

        async def until(condition):
            while not condition():
                changed.clear()
                await changed.wait()

        def has(*numbers):
            return set(session.routes.values()) == set(map(numbered, numbers))

        reader, writer = await answer(1, 2, 3)
        await until(lambda: "route_limit is 2" in session.status[0])
        assert has(1, 2)
        writer.write(wire.withdrawal(numbered(1)))
        await reader.readuntil(wire.REFRESH)
        writer.write(wire.advertisement(numbered(3), THEIRS) + b"GET / HTTP/1.1\r\n\r\n\r\n")
        await reader.readuntil(wire.notification(wire.BAD_HEADER))
        writer.close()
        assert has(2, 3)
        reader, writer = await answer(3)
        assert not session.is_complete
        writer.write(wire.END_OF_ROUTES)
        await until(lambda: session.is_complete)
        assert has(3)
        await session.close()
        await reader.readuntil(wire.notification(wire.SHUT_DOWN))
        writer.close()
        server.close()

    asyncio.run(asyncio.wait_for(scenario(), 60))


def test_a_frozen_speaker_is_replaced_and_a_quiet_one_is_not(tmp_path, monkeypatch):
    heard = queue.SimpleQueue()
    api = SimpleNamespace(request_folder=lambda: tmp_path, call_later=lambda seconds, function: function())

    def hear(news):
        client.may_read.set()
        heard.put(news)

    def next_of(kind):
        return next(each for each in iter(lambda: heard.get(timeout=60), None) if isinstance(each, kind))

    client = speaker_client.SpeakerClient(api, hear, heard.put)
    with socket.create_server(("127.0.0.1", 0)) as peer:
        desired = Desired({"p": OURS._replace(port=peer.getsockname()[1])}, {}, [], 1, 1)
        client.configure(desired)
        try:
            next_of(News)
            first, probe, probes = client._process, fcntl.ioctl, []
            monkeypatch.setattr(fcntl, "ioctl", lambda *arguments: probes.append(1) or probe(*arguments))
            monkeypatch.setattr(speaker_client, "_SECONDS_BETWEEN_PROBES", 0.1)
            wait_for("more probes than a frozen one survives", lambda: len(probes) > 12)
            client.configure(desired._replace(peers={"q": desired.peers["p"]}))
            wait_for("its answer", lambda: "q" in next_of(News).peers)
            assert first.poll() is None

            first.send_signal(signal.SIGSTOP)
            assert "frozen" in next_of(str)
            monkeypatch.setattr(speaker_client, "_SECONDS_BETWEEN_PROBES", 2)
            assert (list(next_of(News).peers), first.wait(60)) == (["q"], -signal.SIGKILL)
        finally:
            client.configure(NOTHING)
            client._process.kill()
