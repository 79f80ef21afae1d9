"""OpenFlow 1.4 messages. os-ken builds the rare ones; those sent or read once per flow are packed here."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from dpagent.ovs.actions import split_meter
from dpagent.ovs.codec import PROTOCOL, ofp, ofproto_common, parser
from dpagent.ovs.flow import Family, Owner, cookie, identity, is_learnt, split_identity
from dpagent.ovs.match import canonical, value_in

HEADER = struct.Struct(ofp.OFP_HEADER_PACK_STR)
_MULTIPART_BODY = HEADER.size + 8
_BUNDLE_ADD = struct.Struct("!I2xH")
_FLOW_MOD = struct.Struct("!QQBBHHHIIIHH")
_TYPE_AND_LENGTH = struct.Struct("!HH")
_METER_STATS_HEAD, _METER_STATS = struct.Struct("!IH"), struct.Struct("!16xQ16xQ8x")
_FLOW_STATS = struct.Struct("!HB9xH10xQQQHH")
_UPDATE_COOKIE = struct.Struct("!16xQ")
_PACKET_IN = struct.Struct("!8x7xBQHH")
_PACKET_OUT = struct.Struct("!IIH6x")
# A request's command or a dumped entry's length, then a group's type or a meter's flags, then the id.
_ENTRY_HEAD = struct.Struct("!H2sI")
_ENTRY_MODS = {Family.GROUP: ofp.OFPT_GROUP_MOD, Family.METER: ofp.OFPT_METER_MOD}
_ENTRY_DUMPS = {Family.GROUP: ofp.OFPMP_GROUP_DESC, Family.METER: ofp.OFPMP_METER_CONFIG}
_BUNDLE_ID = 1
_BUNDLE_FLAGS = ofp.OFPBF_ATOMIC | ofp.OFPBF_ORDERED
_LONGEST_MESSAGE = 0xFFFF
_FRAGMENTS_SHOW_PORTS = 3
_NX_FLUSH_ZONE = 29


# What reading a reply that is cut short or garbled raises.
MALFORMED = ValueError, IndexError, struct.error


class Message(NamedTuple):
    kind: int
    xid: int
    data: bytes


class Count(NamedTuple):
    packets: int
    octets: int


class DumpedFlow(NamedTuple):
    identity: bytes
    cookie: int
    # None for instructions of a kind that we never write.
    actions: bytes | None
    traffic: Count


class MeterCount(NamedTuple):
    offered: int = 0
    refused: int = 0


class PacketIn(NamedTuple):
    cookie: int
    table: int
    in_port: int
    data: bytes
    # The register `PORT`.
    port_number: int = 0
    # All its registers and other metadata, for `value_in`.
    fields: bytes = b""


def frame(kind: int, body: bytes, xid: int = 0) -> bytes:
    return HEADER.pack(ofp.OFP_VERSION, kind, HEADER.size + len(body), xid) + body


def _serialize(message: Any, xid: int = 0) -> bytes:
    message.set_xid(xid)
    message.serialize()
    return bytes(message.buf)


def _bundle_control(kind: int) -> bytes:
    return _serialize(parser.OFPBundleCtrlMsg(PROTOCOL, _BUNDLE_ID, kind, _BUNDLE_FLAGS, []))


# With no list of versions, a bridge that lacks 1.4 would settle on an older one and ignore us.
HELLO = frame(ofp.OFPT_HELLO, struct.pack("!HHI", ofp.OFPHET_VERSIONBITMAP, 8, 1 << ofp.OFP_VERSION))
BARRIER = _serialize(parser.OFPBarrierRequest(PROTOCOL))
OPEN_BUNDLE = _bundle_control(ofp.OFPBCT_OPEN_REQUEST)
COMMIT_BUNDLE = _bundle_control(ofp.OFPBCT_COMMIT_REQUEST)
DISCARD_BUNDLE = _bundle_control(ofp.OFPBCT_DISCARD_REQUEST)
DUMP_FLOWS = _serialize(parser.OFPFlowStatsRequest(PROTOCOL))
DUMP_GROUPS = _serialize(parser.OFPGroupDescStatsRequest(PROTOCOL))
DUMP_METERS = _serialize(parser.OFPMeterConfigStatsRequest(PROTOCOL))
_CHANGES = ofp.OFPFMF_ADD | ofp.OFPFMF_REMOVED | ofp.OFPFMF_MODIFY | ofp.OFPFMF_INSTRUCTIONS
MONITOR_FLOWS = _serialize(parser.OFPFlowMonitorRequest(PROTOCOL, monitor_flags=_CHANGES))
# By default even a first fragment hides its ports, and so would slip past every rule that drops by port.
MATCH_FIRST_FRAGMENTS = _serialize(parser.OFPSetConfig(PROTOCOL, _FRAGMENTS_SHOW_PORTS, 0))
_REASONS = parser.OFPAsyncConfigPropReasons(ofp.OFPACPT_PACKET_IN_MASTER, mask=(2 << ofp.OFPR_PACKET_OUT) - 1)
# This also subscribes a management connection to packets, without touching the bridge's own settings.
RECEIVE_PACKETS = _serialize(parser.OFPSetAsync(PROTOCOL, [_REASONS]))
HIDE_FIRST_FRAGMENTS = _serialize(parser.OFPSetConfig(PROTOCOL, ofp.OFPC_FRAG_NORMAL, 0))


def dump_table(number: int) -> bytes:
    return _serialize(parser.OFPFlowStatsRequest(PROTOCOL, table_id=number))


def dump_port(ofport: int) -> bytes:
    return _serialize(parser.OFPPortStatsRequest(PROTOCOL, 0, ofport))


def port_counts(replies: Iterable[Message]) -> tuple[Count, Count]:
    """What the switch has received from the port, and sent to it."""
    for reply in replies:
        for entry in entries(reply) if is_multipart(reply, ofp.OFPMP_PORT_STATS) else ():
            stats = parser.OFPPortStats.parser(entry, 0)
            return Count(stats.rx_packets, stats.rx_bytes), Count(stats.tx_packets, stats.tx_bytes)
    raise ConnectionError("the switch has no such port")


def count_flows(flow_cookie: int) -> bytes:
    anywhere = 0, ofp.OFPTT_ALL, ofp.OFPP_ANY, ofp.OFPG_ANY
    return _serialize(
        parser.OFPAggregateStatsRequest(PROTOCOL, *anywhere, flow_cookie, 2**64 - 1, parser.OFPMatch())
    )


def flow_counts(replies: Iterable[Message]) -> list[int]:
    aggregates = (reply for reply in replies if is_multipart(reply, ofp.OFPMP_AGGREGATE))
    return [struct.unpack_from("!16xI", reply.data, _MULTIPART_BODY)[0] for reply in aggregates]


def count_metered(meter_id: int = ofp.OFPM_ALL) -> bytes:
    return _serialize(parser.OFPMeterStatsRequest(PROTOCOL, meter_id=meter_id))


def meter_counts(replies: Iterable[Message]) -> Iterator[tuple[int, MeterCount]]:
    """By id, for the meters that have one band, as ours do."""
    for reply in (reply for reply in replies if is_multipart(reply, ofp.OFPMP_METER)):
        start = _MULTIPART_BODY
        while start < len(reply.data):
            meter_id, length = _METER_STATS_HEAD.unpack_from(reply.data, start)
            if length == _METER_STATS.size:
                yield meter_id, MeterCount(*_METER_STATS.unpack_from(reply.data, start))
            start += max(length, _METER_STATS_HEAD.size)


def echo_reply(request: Message) -> bytes:
    return _serialize(parser.OFPEchoReply(PROTOCOL, request.data[HEADER.size :]), request.xid)


def flush_zone(zone: int) -> bytes:
    body = struct.pack("!II6xH", ofproto_common.NX_EXPERIMENTER_ID, _NX_FLUSH_ZONE, zone)
    return frame(ofp.OFPT_EXPERIMENTER, body)


def packet_out(data: bytes, actions: bytes) -> bytes:
    head = _PACKET_OUT.pack(ofp.OFP_NO_BUFFER, ofp.OFPP_CONTROLLER, len(actions))
    return frame(ofp.OFPT_PACKET_OUT, head + actions + data)


def packet_in(message: Message) -> PacketIn:
    table, flow_cookie, _, match_length = _PACKET_IN.unpack_from(message.data)
    match_end = _PACKET_IN.size - 4 + match_length
    fields = message.data[_PACKET_IN.size : match_end]
    data = message.data[match_end + -match_length % 8 + 2 :]
    port_number = value_in(fields, "reg1") & 0xFFFF
    return PacketIn(flow_cookie, table, value_in(fields, "in_port"), data, port_number, fields)


def is_too_large(flow_identity: bytes, actions: bytes | None) -> bool:
    """For `bundled_flow_mod`."""
    _, _, match = split_identity(flow_identity)
    return len(match) + len(actions or b"") > _LONGEST_MESSAGE - 128


def bundled_flow_mod(xid: int, flow_identity: bytes, actions: bytes | None, owner: int = Owner.CORE) -> bytes:
    """Add the flow, or with no actions given, delete it."""
    table, priority, match = split_identity(flow_identity)
    if actions is None:
        command, flow_cookie = ofp.OFPFC_DELETE_STRICT, 0
    else:
        command, flow_cookie = ofp.OFPFC_ADD, cookie(owner, flow_identity + actions)
    body = _FLOW_MOD.pack(
        flow_cookie, 0, table, command, 0, 0, priority, ofp.OFP_NO_BUFFER, ofp.OFPP_ANY, ofp.OFPG_ANY, 0, 0
    )
    body += _TYPE_AND_LENGTH.pack(ofp.OFPMT_OXM, len(match) + 4) + match + bytes(-(len(match) + 4) % 8)
    meter, actions = split_meter(actions or b"")
    body += meter
    if actions:
        body += _TYPE_AND_LENGTH.pack(ofp.OFPIT_APPLY_ACTIONS, len(actions) + 8) + bytes(4) + actions
    bundled = _BUNDLE_ADD.pack(_BUNDLE_ID, _BUNDLE_FLAGS) + frame(ofp.OFPT_FLOW_MOD, body, xid)
    return frame(ofp.OFPT_BUNDLE_ADD_MESSAGE, bundled, xid)


def entry_mod(family: Family, number: int, content: bytes | None, exists: bool = False) -> bytes:
    """Add or replace a group or meter, or with no content, delete it. Both have the same commands."""
    command = ofp.OFPGC_DELETE if content is None else ofp.OFPGC_MODIFY if exists else ofp.OFPGC_ADD
    content = content or b""
    return frame(_ENTRY_MODS[family], _ENTRY_HEAD.pack(command, content[:2], number) + content[2:])


def is_multipart(message: Message, kind: int) -> bool:
    return bool(
        message.kind == ofp.OFPT_MULTIPART_REPLY
        and _TYPE_AND_LENGTH.unpack_from(message.data, HEADER.size)[0] == kind
    )


def entries(message: Message) -> Iterator[bytes]:
    """The entries of a multipart reply, each of which starts with its length."""
    start = _MULTIPART_BODY
    while start < len(message.data):
        length = int.from_bytes(message.data[start : start + 2])
        if length < _TYPE_AND_LENGTH.size:
            raise ValueError(f"a reply holds an entry of {length} bytes")
        yield message.data[start : start + length]
        start += length


def dumped_entries(message: Message, family: Family) -> Iterator[tuple[int, bytes]]:
    """The id and content of each group or meter."""
    for entry in entries(message) if is_multipart(message, _ENTRY_DUMPS[family]) else ():
        _, kind, number = _ENTRY_HEAD.unpack_from(entry)
        yield number, kind + entry[_ENTRY_HEAD.size :]


def dumped_flows(message: Message) -> Iterator[DumpedFlow]:
    if not is_multipart(message, ofp.OFPMP_FLOW):
        return
    for entry in entries(message):
        _, table, priority, flow_cookie, packets, octets, _, match_length = _FLOW_STATS.unpack_from(entry)
        match_end = _FLOW_STATS.size - 4 + match_length
        meter, instructions = split_meter(entry[match_end + -match_length % 8 :])
        applies = _TYPE_AND_LENGTH.pack(ofp.OFPIT_APPLY_ACTIONS, len(instructions))
        actions = meter + instructions[8:] if instructions[:4] in (b"", applies) else None
        flow_identity = identity(table, priority, canonical(entry[_FLOW_STATS.size : match_end]))
        yield DumpedFlow(flow_identity, flow_cookie, actions, Count(packets, octets))


def reports_outside_change(update: Message) -> bool:
    """Whether a flow monitor's update shows more than our own commits and the switch's learning."""
    for entry in entries(update):
        _, event = _TYPE_AND_LENGTH.unpack_from(entry)
        if event in (ofp.OFPFME_PAUSED, ofp.OFPFME_RESUMED):
            return True
        if event != ofp.OFPFME_ABBREV and not is_learnt(_UPDATE_COOKIE.unpack_from(entry)[0]):
            return True
    return False


def errors(replies: list[Message]) -> dict[int, str]:
    """What the switch refused, by xid."""
    refused: dict[int, str] = {}
    for reply in replies:
        if reply.kind == ofp.OFPT_ERROR:
            kind, code = _TYPE_AND_LENGTH.unpack_from(reply.data, HEADER.size)
            if kind == ofp.OFPET_EXPERIMENTER:
                refused.setdefault(reply.xid, f"Open vSwitch error {code}")
            else:
                refused.setdefault(reply.xid, ofp.ofp_error_code_to_str(kind, code))
    return refused
