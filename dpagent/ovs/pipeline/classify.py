"""Where frames enter the integration bridge. What no flow here admits is dropped."""

from collections.abc import Iterator

from dpagent.model.resources import NetworkType
from dpagent.model.share import Audience, LocalPort, LocalSegment, OnSegment
from dpagent.ovs.actions import POP_VLAN, goto, load
from dpagent.ovs.flow import Flow
from dpagent.ovs.match import UNTAGGED, match, tagged
from dpagent.ovs.pipeline.headers import Fields
from dpagent.ovs.pipeline.layout import (
    BEYOND_UPLINK,
    CLASSIFY,
    FORWARD,
    FOUND,
    FROM_PORT,
    FROM_UPLINK,
    LEARN,
    LEARNT_MACS,
    PORT,
    SEGMENT,
    SOURCE_ADDRESS,
    Priority,
)
from dpagent.ovs.pipeline.learning import cookie_of, learn_from_uplink, learn_sender


def base() -> Iterator[Flow]:
    yield Flow(CLASSIFY, Priority.MISS, match(), [])
    for table in (FROM_UPLINK, LEARN):
        yield Flow(table, Priority.MISS, match(), [goto(FORWARD)])


def admit(local: LocalPort) -> Iterator[Flow]:
    """Mark what a port sends with its segment. Other tags miss, and so do a secured port's forged frames."""
    ofport, tag, _ = local.attachment
    arrival = {"in_port": ofport}
    if tag or not local.is_transparent:
        arrival["vlan_vid"] = tagged(tag) if tag else UNTAGGED
    marks = [POP_VLAN] if tag else []
    marks += [load(SEGMENT.holds(local.local_vlan)), load(PORT.holds(local.number))]
    if local.port.port_security_enabled:
        for mac in local.port.macs:
            learning = [_learn_port(local, mac)] if mac in local.roaming_macs else []
            sender = match(**arrival, eth_src=mac)
            yield Flow(CLASSIFY, Priority.RESOURCE, sender, [*marks, *learning, goto(SOURCE_ADDRESS)])
    else:
        yield Flow(CLASSIFY, Priority.RESOURCE, match(**arrival), [*marks, goto(FROM_PORT.entry)])
        if local.audience is Audience.PROMISCUOUS:
            # After the extensions: a frame that they take or drop says nothing of where its sender is.
            learning = [_learn_port(local, "any"), goto(FORWARD)]
            yield Flow(LEARN, Priority.RESOURCE, match(PORT.holds(local.number)), learning)


def _learn_port(local: LocalPort, mac: str) -> bytes:
    return learn_sender(LEARNT_MACS, [FOUND, PORT.holds(local.number)], _scope(local, mac))


def _scope(local: LocalPort, mac: str) -> object:
    return local.port.id, local.number, local.local_vlan, mac


def learning_cookie(local: LocalPort) -> int:
    """Of the MACs that were learnt from a port without port security."""
    return cookie_of(_scope(local, "any"))


def uplink_vlan(local: OnSegment) -> int | None:
    """The tag that the segment's frames carry across its patch port."""
    if local.segment.is_overlay:
        return local.local_vlan
    return local.segment.segmentation_id if local.segment.network_type is NetworkType.VLAN else None


def from_uplink(local: OnSegment) -> Fields:
    vlan = uplink_vlan(local)
    return {"in_port": local.uplink.ofport or 0, "vlan_vid": tagged(vlan) if vlan else UNTAGGED}


def enter_from_uplink(local: OnSegment, learning: list[bytes]) -> list[bytes]:
    untagging = [POP_VLAN] if uplink_vlan(local) else []
    return [*untagging, load(SEGMENT.holds(local.local_vlan)), *learning, goto(FROM_UPLINK)]


def admit_uplink(local: LocalSegment) -> Iterator[Flow]:
    if local.uplink.ofport is None:
        return
    learning = []
    # Unknown unicast goes to the uplink anyway. Learning only spares the local ports that would get a copy.
    if Audience.PROMISCUOUS in local.ports or local.roaming_macs:
        learning.append(learn_from_uplink(LEARNT_MACS, [BEYOND_UPLINK], local.local_vlan))
    yield Flow(CLASSIFY, Priority.RESOURCE, match(**from_uplink(local)), enter_from_uplink(local, learning))
