import json
import struct
import subprocess
import sys
from ipaddress import ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st
from os_ken.ofproto import ofproto_v1_4_parser as parser

from dpagent.model.ids import Exhausted, IdPool
from dpagent.model.share import Key, Kind
from dpagent.ovs import flow, messages
from dpagent.ovs.actions import conjunction, output
from dpagent.ovs.flow import Flow, Role, Table
from dpagent.ovs.flow_table import FlowTable, Rejected
from dpagent.ovs.json_stream import MessageParser
from dpagent.ovs.match import Register, canonical, masked_range, match
from dpagent.ovs.pipeline import layout
from dpagent.ovs.pipeline.compiler import base_flows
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


def test_conjunctions_of_one_match_share_a_flow_and_part_again():
    table = FlowTable()
    for key, number in ((ONE, 1), (TWO, 2)):
        table.set(key, [Flow(TABLE, 1, match(in_port=1), [conjunction(number, 0, 2)])])
    table.merge()
    assert list(table.wanted.values()) == [conjunction(1, 0, 2) + conjunction(2, 0, 2)]
    table.set(ONE, [])
    table.merge()
    assert list(table.wanted.values()) == [conjunction(2, 0, 2)]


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
    declared = {value for value in vars(layout).values() if isinstance(value, Table)} | set(
        layout.RULES.values()
    )
    return declared | {each.table for role in Role for each in base_flows(role, [])}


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


def test_the_codec_loads_no_other_openflow_version():
    """It falls back to all of os-ken in silence, which costs a tenth of a start."""
    command = [sys.executable, "-X", "importtime", "-c", "import dpagent.ovs.codec"]
    imported = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert "os_ken.ofproto.oxm_fields" in imported
    assert "ofproto_v1_3" not in imported
