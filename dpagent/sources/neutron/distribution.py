"""What Neutron says of a distributed router, beyond what it says of any."""

from collections.abc import Mapping

from msgspec import Struct, structs

from dpagent.model import values
from dpagent.model.resources import ANY_HOST, OUTSIDE_OWNER, Distribution, Port, derived_mac
from dpagent.sources.neutron import records
from dpagent.sources.neutron.records import Fields
from dpagent.sources.neutron.rpc import Rpc, checked

TOPIC = "q-agent-notifier-dvr-update"


class _HostMac(Struct):
    host: str
    mac_address: str


def routing_macs(listing: object) -> dict[str, str]:
    """By host. Neutron writes them like FA-16-3F-00-00-01."""
    return {
        each.host: each.mac_address.replace("-", ":").lower() for each in checked(listing, list[_HostMac])
    }


def fetch_routing_macs(rpc: Rpc, host: str) -> dict[str, str]:
    """Blocks. The first call for a host gives it its MAC, and tells the others."""
    own = rpc.plugin("get_dvr_mac_address_by_host", "1.0", host=host)
    return routing_macs(rpc.plugin("get_dvr_mac_address_list", "1.0")) | routing_macs([own])


def _subnet_ids(port: Fields) -> set[str]:
    return {each["subnet_id"] for each in port.get("fixed_ips") or ()}


def fields_of(router: Fields) -> Fields:
    """From an answer to `sync_routers`."""
    network_id = (router.get("gw_port") or {}).get("network_id")
    twins = (
        [interface["id"], twin["id"]]
        for interface in router.get("_interfaces", ())
        for twin in router.get("_snat_router_interfaces") or ()
        if _subnet_ids(interface) & _subnet_ids(twin)
    )
    central = [each for each in router.get("_floatingips", ()) if each.get("dvr_snat_bound")]
    own = (
        each["id"]
        for each in router.get("_floatingip_agent_interfaces") or ()
        if each["network_id"] == network_id
    )
    return {
        "snat_host": router.get("gw_port_host") or None,
        "is_ha": bool(router.get("ha")),
        "snat_ports": sorted(twins),
        "central_floating_ips": sorted(each["id"] for each in (*central, *router.get("_pf_floatingips", ()))),
        "agent_gateway": next(own, None),
        "external_network": network_id,
    }


def lacks_agent_gateway(router: records.Router) -> bool:
    if not (spread := router.distribution) or spread.agent_gateway:
        return False
    return any(name not in spread.central_floating_ips for name, *_ in router.floating_ips)


def with_agent_gateway(rpc: Rpc, host: str, router: records.Router) -> records.Router:
    """Blocks. The port takes an external address, so it is asked for only once a floating IP is here."""
    assert router.distribution
    arguments = {"network_id": router.distribution.external_network, "host": host}
    reply = rpc.call("q-l3-plugin", "1.2", "get_agent_gateway_port", arguments)
    port_id = checked(reply, records.Record).id if reply else None
    return structs.replace(router, distribution=structs.replace(router.distribution, agent_gateway=port_id))


def outside_port_id(router_id: str) -> str:
    return f"outside:{router_id}"


def outside_port(router: records.Router, ports: Mapping[str, Port]) -> Port | None:
    """Neutron knows nothing of it: on the wire, it is the agent gateway."""
    if not (router.distribution and (gateway := ports.get(router.gateway or ""))):
        return None
    name = outside_port_id(router.id)
    return Port(
        name,
        gateway.network,
        "",
        derived_mac(name),
        port_security_enabled=False,
        segment=ports.get(router.distribution.agent_gateway or "", gateway).segment,
        device_owner=OUTSIDE_OWNER,
        other_hosts=(ANY_HOST,),
        device_id=router.id,
    )


def distribution(router_id: str, record: records.Distribution) -> Distribution:
    return Distribution(
        record.snat_ports,
        outside_port_id(values.identifier(router_id)),
        frozenset(record.central_floating_ips),
        record.agent_gateway,
    )
