"""What the stream makes of a message's body, and of oslo.messaging's TLS options."""

import json
import ssl
from types import SimpleNamespace

import kombu.compression
import pytest

from dpagent.sources.neutron.port_stream import PortStream, _tls
from tests.unit.neutron import port, push


def read(body, headers=None):
    notices = []
    stream = PortStream(None, None, [], SimpleNamespace(deliver=notices.append))
    stream._take(SimpleNamespace(body=body, headers=headers, properties={}))
    return notices


@pytest.mark.parametrize("name", ["plain", "caf\u00e9", "half \ud83d"])
def test_a_push_is_read_packed_or_not(name):
    method, arguments = notice = push(port(1, name=name))
    body = json.dumps({"oslo.message": json.dumps({"method": method, "args": arguments})}).encode()
    packed, packing = kombu.compression.compress(body, "gzip")
    assert read(body) == read(packed, {"compression": packing}) == [notice]


@pytest.mark.parametrize("body", [b"", b"\xff", b"[]", b'{"oslo.message": "{"}', b'{"oslo.message": "{}"}'])
def test_a_body_that_can_not_be_read_counts_as_a_malformed_push(body):
    assert read(body) == [("push", {})]


def test_tls_options_are_passed_on_and_a_ca_means_that_the_broker_is_verified():
    def tls(**chosen):
        unset = dict.fromkeys(("ssl_key_file", "ssl_cert_file", "ssl_ca_file", "ssl_version"), "")
        return _tls(SimpleNamespace(**{"ssl": True} | unset | chosen))

    assert (tls(ssl=False, ssl_ca_file="ca"), tls()) == (False, True)
    assert tls(ssl_ca_file="ca") == {
        "ca_certs": "ca",
        "cert_reqs": ssl.CERT_REQUIRED,
        "server_hostname": None,
    }
    assert tls(ssl_version="TLSV1_2", tls_minimum_version="1.3") == {
        "ssl_version": ssl.PROTOCOL_TLSv1_2,
        "tls_minimum_version": ssl.TLSVersion.TLSv1_3,
    }
