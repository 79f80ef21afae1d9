"""Every parser of ours gives a result or a clear refusal, whatever it is fed. --long feeds them far more."""

import asyncio
import contextlib
import json
import struct
from ipaddress import ip_address

import pytest
import yaml
from hypothesis import strategies as st
from oslo_config import cfg

from dpagent.agent import control_server
from dpagent.agent.config.files import Configuration
from dpagent.agent.config.settings import read_settings
from dpagent.common.errors import BadInput, Failure
from dpagent.extensions import registry
from dpagent.host.metadata import MetadataProxy
from dpagent.host.metadata_settings import MetadataSettings
from dpagent.model.format.canonical import canonical
from dpagent.model.format.problems import ModelError
from dpagent.model.resources import Model, Port
from dpagent.model.store import Store, difference
from dpagent.ovs import messages
from dpagent.ovs.flow import Family
from dpagent.ovs.id_table import IdTable
from tests.unit.damage import anything, mutated, spliced
from tests.unit.models import ROOT

SITE = (ROOT / "examples/edge-site.yaml").read_text()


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
        readers += [lambda each, family=family: IdTable(family).audit([each], set()) for family in Family]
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


def test_configuration_files(fuzz, tmp_path):
    sound = (
        b"[DEFAULT]\nmodel_file = $state_path/m # a\nservices = l2,\n  dhcp\n[ovs]\nlocal_ip: '192.0.2.1'\n"
    )
    sound += (
        b"bridge_mappings = p1:br-p1\n[agent]\ndscp = 8\n[securitygroup]\npermitted_ethertypes = 0x8847\n"
    )

    def read(data):
        (tmp_path / "ini").write_bytes(data)
        return read_settings(Configuration(cfg.ConfigOpts(), [("--config-file", tmp_path / "ini")]))

    def check(data):
        with contextlib.suppress(BadInput):
            read(data)

    assert read(sound).serves_dhcp
    fuzz(spliced(sound), check)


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
    guest = Port("p", "n", "here", "02:00:00:00:00:01", (ip_address("198.51.100.9"),), device_id="mine")
    options = MetadataSettings(
        ip_address("192.0.2.254"), True, False, False, "127.0.0.1", 1, False, False, None, None, None, ""
    )
    store = Store()
    store.apply(difference(Model(), Model(ports={guest.id: guest})))

    async def converse(data):
        proxy, reader = MetadataProxy(options, store), asyncio.StreamReader()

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
