import json
import socket
import struct
import subprocess
import sys
from ipaddress import ip_network

import ovs.json
import ovs.jsonrpc
import ovs.stream
import pytest
from hypothesis import given
from hypothesis import strategies as st
from os_ken.ofproto import ofproto_v1_4_parser as parser

from dpagent.features.compute import FEATURES
from dpagent.model.ids import Exhausted, IdPool
from dpagent.model.share import Key, Kind
from dpagent.ovs import flow, json_stream, messages
from dpagent.ovs.actions import move, output
from dpagent.ovs.flow import Flow, Group, Meter, Role, Table
from dpagent.ovs.flow_table import FlowTable, Rejected
from dpagent.ovs.json_stream import MessageParser
from dpagent.ovs.match import Register, canonical, masked_range, match
from dpagent.ovs.pipeline import layout
from tests.unit.models import ROOT

TABLE = Table(Role.INTEGRATION, 5, "test")
ONE, TWO = Key(Kind.GROUP, "one"), Key(Kind.GROUP, "two")


def test_match_is_what_os_ken_would_encode():
    buffer = bytearray()
    fields = {"eth_type": 0x0800, "eth_src": "02:00:00:00:00:01", "in_port": 7}
    parser.OFPMatch(**fields, ipv4_src=("192.0.2.0", "255.255.255.0"), reg1=(0x50, 0xF0)).serialize(buffer, 0)
    theirs = bytes(buffer[4 : struct.unpack_from("!H", buffer, 2)[0]])
    assert match(Register("reg1", 4, 4).holds(5), **fields, ipv4_src=ip_network("192.0.2.0/24")) == canonical(
        theirs
    )


def test_prefix_of_length_zero_is_no_match():
    assert match(eth_type=0x0800, ipv4_src=ip_network("0.0.0.0/0")) == match(eth_type=0x0800)


@given(st.lists(st.integers(0, 255), min_size=2, max_size=2).map(sorted))
def test_masks_cover_exactly_their_range(bounds):
    masks = masked_range(*bounds, width=8)
    covered = [number for number in range(256) for value, mask in masks if number & mask == value]
    assert covered == list(range(bounds[0], bounds[1] + 1))


def test_flow_that_two_keys_want_stays_until_both_give_it_up():
    table = FlowTable()
    for key in (ONE, TWO):
        table.set(key, [Flow(TABLE, 1, match(in_port=1), [output(9)])])
    for key, left in ((ONE, [output(9)]), (TWO, [])):
        table.set(key, [])
        table.merge()
        assert list(table.wanted.values()) == left


def test_key_that_wants_anothers_flow_with_other_actions_is_rejected():
    table = FlowTable()
    for key, number in ((ONE, 1), (TWO, 2)):
        table.set(key, [Flow(TABLE, 1, match(in_port=1), [output(number)])])
    with pytest.raises(Rejected) as rejection:
        table.merge()
    assert list(rejection.value.culprits) == [TWO]


def test_flows_with_one_digest_are_still_told_apart(monkeypatch):
    monkeypatch.setattr(messages, "cookie", lambda owner, content: flow.cookie(owner, b"collision"))
    table = FlowTable()
    table.set(ONE, [Flow(TABLE, 1, match(in_port=number), [output(9)]) for number in (1, 2)])
    table.merge()
    deletions = {messages.bundled_flow_mod(1, name, None) for name in table.wanted}
    assert len(deletions) == 2
    # Neither the cookie nor its mask selects what is deleted.
    assert {message[24:40] for message in deletions} == {bytes(16)}


def test_layout_gives_each_table_and_register_bit_one_meaning():
    bits = [
        (register.field, bit)
        for register in vars(layout).values()
        if isinstance(register, Register)
        for bit in range(register.offset, register.offset + register.width)
    ]
    assert len(bits) == len(set(bits)) > 100
    tables = all_tables()
    assert len({(table.bridge, table.number) for table in tables}) == len(tables)


def test_architecture_page_lists_every_table():
    page = (ROOT / "docs/architecture.md").read_text()
    assert [table for table in all_tables() if f"| {table.number} | {table.name} |" not in page] == []


def all_tables():
    return {layout.NEXT_EXTENSION, *(table for feature in FEATURES for table in feature.tables)}


def test_pool_hands_out_each_number_once():
    pool = IdPool(range(1, 4))
    pool.restore({"a": 2, "b": 2, "c": 9})
    assert dict(pool.allocations) == {"a": 2}
    assert {pool.take(name) for name in "abc"} == {1, 2, 3}
    with pytest.raises(Exhausted):
        pool.take("d")
    pool.release("a")
    assert pool.take("d") == 2


@given(
    st.lists(st.dictionaries(st.text('}{"\\ a'), st.dictionaries(st.text("}{"), st.integers()), min_size=1)),
    st.integers(1, 40),
)
def test_json_stream_is_split_into_its_messages_however_it_arrives(sent, size):
    stream, received, reader = "".join(map(json.dumps, sent)), [], MessageParser()
    for start in range(0, len(stream), size):
        chunk = stream[start : start + size]
        while chunk:
            chunk = chunk[reader.feed(chunk) :]
            if reader.is_done():
                received.append(reader.finish())
                reader = MessageParser()
    assert received == sent


@pytest.mark.parametrize("source", ["eth_src_nxm", "tun_ipv6_src", "reg3"])
def test_move_is_what_os_ken_would_encode(source):
    buffer = bytearray()
    parser.NXActionRegMove(source, "metadata", 12, 3, 40).serialize(buffer, 0)
    assert move(Register(source, 3, 12), Register("metadata", 40, 12)) == buffer


def test_ids_of_an_extensions_groups_and_meters_are_those_of_release_20a255e():
    table = FlowTable()
    table.owners[TABLE.number], table.scopes[7] = 7, "qos/br-int"
    table.set(ONE, [Flow(TABLE, 1, match(), [Meter("m", kbps=8000, burst=2000), Group(((output(1),),))])])
    table.merge()
    assert [each.hex() for each in table.wanted.values()] == ["00060008da07218300160008da078813"]


def test_python_ovs_still_reads_its_stream_with_our_parser(monkeypatch):
    """It fails when python-ovs stops looking its parser up as `json_stream.install` expects."""
    monkeypatch.setattr(ovs.json, "PARSER", ovs.json.PARSER_PY)
    monkeypatch.setattr(ovs.json, "Parser", ovs.json.Parser)
    json_stream.install()
    near, far = socket.socketpair()
    with near, far:
        connection = ovs.jsonrpc.Connection(ovs.stream.Stream(near, "test", 0))
        far.sendall('{"id":1,"result":"é","error":null}{"id":2,"result":'.encode())
        near.setblocking(False)
        assert (connection.recv()[1].result, connection.recv()[1]) == ("é", None)
        assert isinstance(connection.parser, MessageParser)
        far.sendall(b'[],"error":null}')
        assert connection.recv()[1].id == 2


@pytest.mark.parametrize("is_hidden", [True, False])
def test_the_libraries_load_without_eventlet_and_would_import_it_unless_hidden(is_hidden):
    """It fails when a library starts to need eventlet, and when there is no more need to hide it."""
    script = f"""
import sys, dpagent.cli.main
if {is_hidden}:
    dpagent.cli.main._hide_eventlet()
import dpagent.agent.daemon, dpagent.ovs.ovsdb, oslo_messaging
print("eventlet" in sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert output == f"{not is_hidden}\n"
