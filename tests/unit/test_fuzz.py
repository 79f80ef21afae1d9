"""Every parser of ours gives a result or a clear refusal, whatever it is fed. --long feeds them far more."""

import asyncio
import contextlib
import copy
import json
import struct
from ipaddress import ip_address

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from dpagent.agent import control_server
from dpagent.common.errors import Failure
from dpagent.extensions import registry
from dpagent.host.metadata import MetadataProxy
from dpagent.host.metadata_settings import MetadataSettings
from dpagent.model.format.canonical import canonical
from dpagent.model.format.problems import ModelError
from dpagent.model.resources import Port
from dpagent.ovs import messages
from dpagent.ovs.numbered import GROUPS, METERS, Numbered
from dpagent.sources.neutron import routers
from dpagent.sources.neutron.mirror import Mirror
from dpagent.sources.neutron.translate import Translation
from tests.unit.models import ROOT

SITE = (ROOT / "examples/edge-site.yaml").read_text()
WORDS = [
    "",
    "0",
    "-1",
    "65536",
    "::",
    "0.0.0.0/0",
    "fe80::1",
    "198.51.100.1",
    "203.0.113.0/24",
    "web",
    "wan",
    "shop-v4",
    "tcp",
    "\n",
]
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(WORDS) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=4,
)


@pytest.fixture
def fuzz(request):
    def run(strategy, check):
        settings(max_examples=10_000 if request.config.getoption("long") else 150)(given(strategy)(check))()

    return run


def places(value):
    keys = value.keys() if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


@st.composite
def mutated(draw, original):
    value = copy.deepcopy(original)
    for _ in range(draw(st.integers(1, 3))):
        if not (choices := list(places(value))):
            break
        holder, key = choices[draw(st.integers(0, len(choices) - 1))]
        if draw(st.integers(0, 3)):
            holder[key] = draw(anything)
        else:
            del holder[key]
    return value


@st.composite
def spliced(draw, original):
    start = draw(st.integers(0, len(original)))
    return original[:start] + draw(st.binary(max_size=8)) + original[start + draw(st.integers(0, 8)) :]


def test_model_files(fuzz):
    parse = registry.model_parser(under_neutron=False)

    def check(data):
        try:
            model = parse([("m", data)]).model
        except ModelError as error:
            assert "raised" not in str(error)
        else:
            assert canonical(
                parse([("m", json.dumps(canonical(model), ensure_ascii=False).encode())]).model
            ) == canonical(model)

    fuzz(
        spliced(SITE.encode()) | mutated(yaml.safe_load(SITE)).map(lambda model: json.dumps(model).encode()),
        check,
    )


def test_openflow_replies(fuzz):
    def check(case):
        listing, entry = case
        message = messages.Message(19, 0, bytes(8) + struct.pack("!H6xH", listing, len(entry) + 2) + entry)
        readers = [
            messages.reports_outside_change,
            messages.packet_in,
            lambda each: list(messages.dumped_flows(each)),
        ]
        readers += [
            lambda each, family=family: Numbered(family).audit([each], set()) for family in (GROUPS, METERS)
        ]
        for read in readers:
            with contextlib.suppress(*messages.MALFORMED):
                read(message)

    fuzz(
        st.tuples(
            st.sampled_from([1, 7, 10, 16]),
            st.binary(max_size=90) | spliced(bytes(44) + b"\0\1\0\x0c\x80\0\0\4" + bytes(8)),
        ),
        check,
    )


def test_what_neutron_sent_of_a_router(fuzz):
    record = {
        "id": "r",
        "project_id": "p",
        "kind": None,
        "interfaces": ["i"],
        "gateway": "g",
        "enable_snat": True,
    }
    record |= {
        "floating_ips": [["f", "203.0.113.9", "p", "198.51.100.9"]],
        "routes": [["192.0.2.0/24", "198.51.100.9"]],
    }
    assert routers.router(record, "here").floating_ips

    def check(damaged):
        mirror = Mirror("here")
        mirror.routers = {"r": damaged | {"id": "r"}}
        translation = Translation(mirror)
        assert translation.model.routers or "router r is skipped" in translation.warnings[0]

    fuzz(mutated(record), check)


def test_control_requests(fuzz):
    class Reached(Exception):
        pass

    class Agent:
        def __getattr__(self, name):
            raise Reached

    def check(request):
        with pytest.raises((Failure, Reached)):
            asyncio.run(control_server.answer(Agent(), request))

    requests = [
        {"command": "status", "wait": 1, "port": "a"},
        {"command": "verify", "repair": True},
        {"command": "plan", "model": {}},
    ]
    requests.append({"command": "trace", "from": "a", "to": "b", "protocol": "tcp", "port": 1})
    fuzz(anything | st.one_of(map(mutated, requests)), check)


def test_metadata_requests(fuzz):
    port = Port("p", "n", "here", "02:00:00:00:00:01", (ip_address("198.51.100.9"),), device_id="mine")
    options = MetadataSettings(
        ip_address("192.0.2.254"), True, False, False, "127.0.0.1", 1, False, False, None, None, None, ""
    )

    async def converse(data):
        proxy, reader = MetadataProxy(options, lambda network: [port]), asyncio.StreamReader()

        async def nova(request, body, *who):
            named = [
                value
                for name, value in proxy._signed(request, body, *who).headers
                if b"instance" in name and b"sig" not in name
            ]
            assert named == [b"mine"]
            return 200, [], b""

        proxy._ask_nova = nova
        reader.feed_data(data)
        reader.feed_eof()
        return await proxy._reply("n", "198.51.100.9", reader)

    def check(data):
        assert asyncio.run(converse(data))[9:12] in (b"200", b"400", b"405", b"413", b"431", b"501")

    fuzz(
        spliced(
            b"POST /a HTTP/1.1\r\nHost: x\r\nAccept: a\r\nX-Instance-ID: "
            b"theirs\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n"
        ),
        check,
    )
