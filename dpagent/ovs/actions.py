"""Encoded actions. os-ken encodes each distinct one once, and flows join the bytes.

Each is written as OVS writes it back in a dump, or a restart would take the flow for a changed one.
"""

import functools
import struct
from collections.abc import Callable, Iterable
from typing import Any

from dpagent.model.resources import Address
from dpagent.ovs.codec import ether, nicira_ext, ofp, ofproto_common, parser
from dpagent.ovs.flow import Action, Clone, Family, Group, Meter, Table, ToAgent
from dpagent.ovs.match import Bits, Register, field_bits, field_header, tagged

_cached = functools.lru_cache(maxsize=2048)

_NX_IN_PORT = 0xFFF8
_NX_NO_TABLE = 0xFF
_CT_COMMIT, _CT_FORCE = 1, 2
_LOAD_VALUE_BYTES = 8
_LEARN_DELETE_LEARNED = 2
_LEARN_WITH_LIMIT = 45
_LEARN_HEAD_BYTES = 32
_NX_ACTION = struct.Struct("!HHIH")
_NX_TO_CONTROLLER, _NX_CLONE = 37, 42
_CONTROLLER_METER = 5
_HASH_SYMMETRIC_WITH_UDP, _HIGHEST_RANDOM_WEIGHT = 3, 2
_METER_HEAD = struct.pack("!HH", ofp.OFPIT_METER, ofp.OFP_INSTRUCTION_METER_SIZE)
_BUCKET_OR_BAND = struct.Struct("!HHII4x")

# One flow's actions: joined, unless some of them still need an id.
Actions = bytes | tuple[Action, ...]


def _encode(action: Any) -> bytes:
    buffer = bytearray()
    action.serialize(buffer, 0)
    # os-ken counts some actions' padding without writing it.
    return bytes(buffer) + bytes(-len(buffer) % 8)


def _span(register: Register) -> int:
    return int(nicira_ext.ofs_nbits(register.offset, register.offset + register.width - 1))


def whole(field: str) -> Register:
    """A header field as a register. Nicira's actions use the `_nxm` names."""
    return Register(field, 0, field_bits(field))


@_cached
def goto(table: Table) -> bytes:
    """Look the packet up in `table`. Any actions after this one run when that lookup is done."""
    return _encode(parser.NXActionResubmitTable(_NX_IN_PORT, table.number))


@_cached
def _load_head(register: Register) -> bytes:
    return _encode(parser.NXActionRegLoad(_span(register), register.field, 0))[:-_LOAD_VALUE_BYTES]


def load(bits: Bits) -> bytes:
    return _load_head(bits.register) + bits.value.to_bytes(_LOAD_VALUE_BYTES)


@_cached
def set_field(name: str, value: int | str | Address) -> bytes:
    return _encode(parser.OFPActionSetField(**{name: value if isinstance(value, int) else str(value)}))


@_cached
def move(source: Register, target: Register) -> bytes:
    # os-ken can't name the fields of a connection's tuple.
    spans = struct.pack("!HHH", source.width, source.offset, target.offset)
    return _nicira(nicira_ext.NXAST_REG_MOVE, spans + field_header(source.field) + field_header(target.field))


@_cached
def push(register: Register) -> bytes:
    return _encode(parser.NXActionStackPush(register.field, register.offset, register.width))


@_cached
def pop(register: Register) -> bytes:
    return _encode(parser.NXActionStackPop(register.field, register.offset, register.width))


@_cached
def output(ofport: int) -> bytes:
    return _encode(parser.OFPActionOutput(ofport, max_len=0))


@_cached
def output_to(register: Register) -> bytes:
    return _encode(parser.NXActionOutputReg(_span(register), register.field, max_len=0xFFFF))


@_cached
def set_queue(queue: int) -> bytes:
    return _encode(parser.OFPActionSetQueue(queue))


def push_vlan(vlan: int) -> bytes:
    return _PUSH_VLAN + set_field("vlan_vid", tagged(vlan))


def _conntrack(zone: Register | int, then: Table | None, flags: int, actions: Iterable[Any] = ()) -> bytes:
    source = (None, zone) if isinstance(zone, int) else (zone.field, _span(zone))
    return _encode(parser.NXActionCT(flags, *source, then.number if then else _NX_NO_TABLE, 0, actions))


@_cached
def track(zone: Register | int, then: Table | None, *, commits: bool = False) -> bytes:
    return _conntrack(zone, then, _CT_COMMIT if commits else 0)


def commit(
    zone: Register, then: Table | None = None, *, mark: int | None = None, replaces: bool = False
) -> bytes:
    """With `replaces`, a reply ends its connection and opens one in its own direction."""
    marking = [] if mark is None else [parser.OFPActionSetField(ct_mark=mark)]
    return _conntrack(zone, then, _CT_COMMIT | (_CT_FORCE if replaces else 0), marking)


def _nicira(subtype: int, body: bytes) -> bytes:
    size = _NX_ACTION.size + len(body)
    return _NX_ACTION.pack(ofp.OFPAT_EXPERIMENTER, size, ofproto_common.NX_EXPERIMENTER_ID, subtype) + body


def clone(actions: Iterable[bytes]) -> bytes:
    """Run the actions on a copy of the packet and its registers."""
    return _nicira(_NX_CLONE, bytes(6) + b"".join(actions))


def pick(register: Register, ways: int, seed: int) -> bytes:
    """Load a number below `ways` that is the same for both directions of a connection, on any datapath."""
    how = _HASH_SYMMETRIC_WITH_UDP, seed, _HIGHEST_RANDOM_WEIGHT
    return _encode(parser.NXActionMultipath(*how, ways - 1, 0, _span(register), register.field))


def encode(actions: Iterable[Action], id_of: Callable[[Family, str, bytes], int]) -> bytes:
    """`id_of` is given each group's or meter's name and content."""

    def meter_id(meter: Meter) -> int:
        unit, rate = (ofp.OFPMF_PKTPS, meter.pps) if meter.pps else (ofp.OFPMF_KBPS, meter.kbps)
        band = _BUCKET_OR_BAND.pack(ofp.OFPMBT_DROP, _BUCKET_OR_BAND.size, rate, meter.burst or rate)
        return id_of(Family.METER, meter.name, (unit | ofp.OFPMF_BURST | ofp.OFPMF_STATS).to_bytes(2) + band)

    def encoded(action: Action) -> bytes:
        match action:
            case Meter():
                # An instruction, whose type no action has. `split_meter` finds it again.
                return _METER_HEAD + meter_id(action).to_bytes(4)
            case ToAgent(meter):
                return _nicira(
                    _NX_TO_CONTROLLER, struct.pack("!6xHHI", _CONTROLLER_METER, 8, meter_id(meter))
                )
            case Clone(inner):
                return clone(map(encoded, inner))
            case Group(buckets, selects_one):
                content = bytes((ofp.OFPGT_SELECT if selects_one else ofp.OFPGT_ALL, 0))
                for bucket in (encode(each, id_of) for each in buckets):
                    size, weight = _BUCKET_OR_BAND.size + len(bucket), int(selects_one)
                    content += _BUCKET_OR_BAND.pack(size, weight, ofp.OFPP_ANY, ofp.OFPG_ANY) + bucket
                return _encode(parser.OFPActionGroup(id_of(Family.GROUP, "", content)))
        return action

    return b"".join(map(encoded, actions))


def split_meter(actions: bytes) -> tuple[bytes, bytes]:
    size = ofp.OFP_INSTRUCTION_METER_SIZE if actions.startswith(_METER_HEAD) else 0
    return actions[:size], actions[size:]


def learn(
    table: Table,
    matches: Iterable[tuple[Register, Register]],
    loads: Iterable[tuple[Register | int, Register]],
    *,
    cookie: int,
    seconds: int,
    limit: int,
    priority: int,
) -> bytes:
    """Add a flow from (source, target) pairs. It goes with the last flow that learns this cookie."""

    def spec(kind: Any, source: Register | int, target: Register) -> Any:
        return kind(source if isinstance(source, int) else source[:2], target[:2], target.width)

    specs = [spec(parser.NXFlowSpecMatch, *pair) for pair in matches]
    specs += [spec(parser.NXFlowSpecLoad, *pair) for pair in loads]
    flags = _LEARN_DELETE_LEARNED
    plain = _encode(
        parser.NXActionLearn(
            table.number, specs, hard_timeout=seconds, priority=priority, cookie=cookie, flags=flags
        )
    )
    # os-ken lacks the variant with a limit, which is the same action with eight more bytes of header.
    head, specs_bytes = plain[_NX_ACTION.size : _LEARN_HEAD_BYTES], plain[_LEARN_HEAD_BYTES:]
    return _nicira(_LEARN_WITH_LIMIT, head + struct.pack("!I4x", limit) + specs_bytes)


_PUSH_VLAN = _encode(parser.OFPActionPushVlan(ether.ETH_TYPE_8021Q))
POP_VLAN = _encode(parser.OFPActionPopVlan())
NORMAL = output(ofp.OFPP_NORMAL)
BACK_TO_SENDER = output(ofp.OFPP_IN_PORT)
DECREMENT_TTL = _encode(parser.OFPActionDecNwTtl())
# OVS sends no frame back through the port that it came from.
FORGET_ARRIVAL = load(whole("in_port_nxm").holds(0))
