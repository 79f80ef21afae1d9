"""Reading a port's subports, and checking them against the other ports."""

from collections.abc import Iterator, Mapping

from dpagent.common.text import quote, suggestion
from dpagent.model import values
from dpagent.model.format import keys
from dpagent.model.format.record import Claims, Record
from dpagent.model.resources import HIGHEST_SEGMENTATION_ID, Network, NetworkType, Port, SubPort

_TAG = values.number(1, HIGHEST_SEGMENTATION_ID[NetworkType.VLAN])


def read_sub_ports(record: Record, claims: Claims) -> tuple[SubPort, ...]:
    found = []
    for item in record.records("sub_ports", keys.SUB_PORT):
        port_id, tag = item.need("port", values.identifier), item.need("segmentation_id", _TAG)
        if port_id and tag:
            claims.claim(("subport", port_id), item, item.at("port"), "port", port_id)
            claims.claim((record.resource, tag), item, item.at("segmentation_id"), "segmentation_id", tag)
            found.append(SubPort(port_id, tag))
    return tuple(sorted(found))


def faults(parent: Port, ports: Mapping[str, Port | None], networks: Mapping[str, Network]) -> Iterator[str]:
    """`ports` holds None for a port whose own faults are already reported."""
    if parent.sub_ports and networks[parent.network].vlan_transparent:
        yield f"network {quote(parent.network)} is vlan_transparent, so it can't have sub_ports"
    for name, _ in parent.sub_ports:
        if name not in ports:
            yield f"sub_ports: port {quote(name)} is unknown; {suggestion(name, ports, 'add it under ports')}"
        elif (subport := ports[name]) and subport.sub_ports:
            yield f"sub_ports: port {quote(name)} has sub_ports itself, and trunks can't be nested"
        elif subport and subport.host != parent.host:
            yield f"sub_ports: port {quote(name)} is on another host; put it on {quote(parent.host)}"
