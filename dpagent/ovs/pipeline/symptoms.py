"""Frames that are signs of a fault. The switch notes their senders in a table, which the agent reads.

The table is never looked up. So a guest can't reach the agent with a flood, and a quiet host pays nothing.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dpagent.ovs import messages
from dpagent.ovs.actions import goto, learn, load, whole
from dpagent.ovs.flow import Flow, split_identity
from dpagent.ovs.match import Register, match, value_in
from dpagent.ovs.pipeline.headers import DHCP_REQUEST, ETH_SRC
from dpagent.ovs.pipeline.layout import ADVERTS, CLASSIFY, PORT, SOURCE_ADDRESS, SYMPTOMS, Priority
from dpagent.ovs.pipeline.learning import cookie_of

SECONDS_NOTED = 15
MOST_NOTED = 1024
QUESTION = messages.dump_table(SYMPTOMS.number)

_REFUSED, _ASKING = cookie_of("refused senders"), cookie_of("DHCP clients")
_VLAN_BITS = 0xFFF
# With the bit that says whether there is a tag.
_TAG = Register("vlan_tci", 0, 13)
# A frame enters with no port's number. With one that no port has, its second lookup goes on to the miss.
_FIRST_TIME = PORT.holds(0)
_TO_THE_MISS = load(PORT.holds(0xFFFF)) + goto(CLASSIFY)


class Sender(NamedTuple):
    ofport: int
    vlan_tag: int | None
    mac: str


class Symptoms(NamedTuple):
    refused: list[Sender]
    # The numbers of the ports that have asked for an address.
    asking: list[int]


def _note(cookie: int, *fields: Register) -> bytes:
    pairs = [(field, field) for field in fields]
    return learn(SYMPTOMS, pairs, [], cookie=cookie, seconds=SECONDS_NOTED, limit=MOST_NOTED, priority=1)


def note_dhcp_clients() -> Flow:
    """Port security lets the same frames go on."""
    discovery, noting = match(**DHCP_REQUEST[4], ipv4_src=0), _note(_ASKING, whole(PORT.field))
    return Flow(SOURCE_ADDRESS, Priority.EXCEPTION + 1, discovery, [noting, goto(ADVERTS)])


def note_refused_senders(physnet_ofports: Iterable[int]) -> Iterator[Flow]:
    noting = _note(_REFUSED, whole("in_port_nxm"), _TAG, ETH_SRC)
    yield Flow(CLASSIFY, Priority.MISS + 1, match(_FIRST_TIME), [noting, _TO_THE_MISS])
    # A physnet brings the frames of every VLAN that is not in use here.
    for ofport in physnet_ofports:
        yield Flow(CLASSIFY, Priority.MISS + 2, match(_FIRST_TIME, in_port=ofport), [_TO_THE_MISS])


def read(replies: Iterable[messages.Message]) -> Symptoms:
    """Takes the replies to `QUESTION`."""
    found = Symptoms([], [])
    for flow in (flow for reply in replies for flow in messages.dumped_flows(reply)):
        fields = split_identity(flow.identity)[2]
        if flow.cookie == _REFUSED:
            tag, mac = value_in(fields, "vlan_vid") & _VLAN_BITS, value_in(fields, "eth_src")
            found.refused.append(Sender(value_in(fields, "in_port"), tag or None, mac.to_bytes(6).hex(":")))
        elif flow.cookie == _ASKING:
            found.asking.append(value_in(fields, PORT.field) % (1 << PORT.width))
    return found
