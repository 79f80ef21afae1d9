"""This host's routers, as Neutron's L3 agent learns and reports them.

They are fetched on a thread of their own, since the server binds their ports as it answers, which is slow.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from ipaddress import IPv4Interface

from msgspec import convert

from dpagent.model import values
from dpagent.model.resources import (
    FloatingIp,
    HaGroup,
    HaMember,
    Network,
    Port,
    Route,
    Router,
    RouterInterface,
)
from dpagent.sources.neutron import distribution, records, unbuilt
from dpagent.sources.neutron.records import ACTIVE, Fields
from dpagent.sources.neutron.rpc import Refused, Rpc, checked

LOG = logging.getLogger(__name__)

_PLUGIN = "q-l3-plugin"
_ROUTERS_PER_CALL = 16

# By router, with None for one that is not here. The flag says that all this host's routers have now come.
Fetched = tuple[dict[str, records.Router | None], bool]
_Statuses = dict[str, str | None]


def record_of(fields: Fields) -> records.Router:
    floating = [*fields.get("_floatingips", ()), *fields.get("_pf_floatingips", ())]
    own = fields.get("_ha_interface") or {}
    ha = {
        "vr_id": fields.get("ha_vr_id"),
        "port_id": own.get("id"),
        "is_port_active": own.get("status") == ACTIVE,
    }
    derived = {
        "id": fields["id"],
        "project_id": fields.get("project_id"),
        "kind": None,
        "interfaces": sorted(port["id"] for port in fields.get("_interfaces", ())),
        "gateway": (fields.get("gw_port") or {}).get("id"),
        "enable_snat": bool(fields.get("enable_snat", True)),
        "floating_ips": sorted(
            [each["id"], each["floating_ip_address"], each.get("port_id"), each.get("fixed_ip_address")]
            for each in floating
        ),
        "routes": sorted([route["destination"], route["nexthop"]] for route in fields.get("routes") or ()),
        "unbuilt": unbuilt.asked_of_router(fields),
        "ha": ha if fields.get("ha") and (own or not fields.get("distributed")) else None,
        "distribution": distribution.fields_of(fields) if fields.get("distributed") else None,
        "scopes": sorted(
            [port["id"], int(version), scope]
            for port in filter(None, [*fields.get("_interfaces", ()), fields.get("gw_port")])
            for version, scope in (port.get("address_scopes") or {}).items()
            if scope
        ),
        "qos_policy_id": (fields.get("external_gateway_info") or {}).get("qos_policy_id"),
        "floating_ip_policies": sorted(
            [each["id"], each["qos_policy_id"]] for each in floating if each.get("qos_policy_id")
        ),
        "conntrack_helpers": sorted(
            [each["helper"], each["protocol"], each["port"]] for each in fields.get("conntrack_helpers") or ()
        ),
    }
    return convert(derived, records.Router)


def fetch_routers(rpc: Rpc, host: str, router_ids: list[str]) -> list[object]:
    """Blocks. The server also binds their ports to the host."""
    return checked(
        rpc.call(_PLUGIN, "1.0", "sync_routers", {"host": host, "router_ids": router_ids}), list[object]
    )


def _with_statuses(fields: Fields) -> tuple[records.Router, _Statuses]:
    return record_of(fields), {each["id"]: each.get("status") for each in fields.get("_floatingips", ())}


def ha_group(ha: records.Ha, host: str, ports: Collection[Port], networks: Mapping[str, Network]) -> HaGroup:
    """`ports` are the router's HA ports. Until this host's is among them, the group has no member."""
    members = []
    for port in sorted(ports, key=lambda port: port.id):
        for address in port.fixed_ips[:1]:
            subnet = networks[port.network].subnet_of(address)
            own = IPv4Interface((address, subnet.cidr.prefixlen if subnet else 32))
            # The others' hosts don't matter, and may not be known yet.
            name = host if port.id == ha.port_id else port.id
            members.append(HaMember(name, port.id, port.mac_address, own))
    if not (ha.vr_id and (network_id := next((each.network for each in ports if each.id == ha.port_id), ""))):
        return HaGroup("", ())
    return HaGroup(network_id, tuple(members), values.number(1, 255)(str(ha.vr_id)), ha.is_port_active)


def router(record: records.Router, host: str, ha: HaGroup | None = None) -> Router:
    problem = f"an earlier release saved too little of this {record.kind} router, so it waits for Neutron"
    if (spread := record.distribution) and not ha:
        # An HA router's SNAT part may run only where it has an HA port.
        host = "" if spread.is_ha else spread.snat_host or ""
    return Router(
        values.identifier(record.id),
        host,
        record.project_id,
        tuple(RouterInterface(port_id) for port_id in record.interfaces),
        record.gateway,
        record.enable_snat,
        tuple(
            FloatingIp(name, values.address(address), port_id, values.address(fixed) if fixed else None)
            for name, address, port_id, fixed in record.floating_ips
        ),
        tuple(Route(values.prefix(to), values.address(via)) for to, via in record.routes),
        problem if record.kind else unbuilt.router_problem(record),
        ha,
        record.scopes,
        record.qos_policy_id,
        record.floating_ip_policies,
        record.conntrack_helpers,
        distribution.distribution(record.id, spread) if spread else None,
    )


class Routers:
    def __init__(
        self, rpc: Rpc, host: str, request_fetch: Callable[[], None], deliver: Callable[[Fetched], None]
    ) -> None:
        # By id, a warning for each router that came malformed.
        self.skipped: dict[str, str] = {}
        self._rpc = rpc
        self._host = host
        self._request_fetch = request_fetch
        self._deliver = deliver
        self._loop = asyncio.get_running_loop()
        self._wants_all = True
        self._stale: set[str] = set()
        self._in_flight: set[str] = set()
        # By router, the status that Neutron has of each floating IP.
        self._statuses: dict[str, _Statuses] = {}
        # The routers that have lost a floating IP, which the server takes down at their next report.
        self._owed: set[str] = set()

    def remember(self, routers: Iterable[records.Router]) -> None:
        self._statuses = {router.id: {each[0]: None for each in router.floating_ips} for router in routers}

    def refetch(self, router_ids: Iterable[str]) -> None:
        self._stale.update(router_ids)
        if self._stale:
            self._request_fetch()

    def fetch_all(self) -> None:
        self._wants_all = True
        self._request_fetch()

    def take(self, method: str, arguments: Fields) -> None:
        """A message from the server, on any thread. It only says what to fetch."""
        self._loop.call_soon_threadsafe(self._take, method, arguments)

    def _take(self, method: str, arguments: Fields) -> None:
        # Every agent hears of every deletion and push.
        ours = {*self._statuses, *self.skipped, *self._in_flight}
        try:
            if method in ("routers_updated", "router_added_to_agent"):
                self._stale |= convert(
                    arguments["routers" if method == "routers_updated" else "payload"], set[str]
                )
            elif method in ("router_deleted", "router_removed_from_agent"):
                self._stale |= ours & {arguments.get("payload", arguments)["router_id"]}
            elif method == "push":
                self._stale |= ours & {
                    records.data(item).get("router_id") for item in arguments["resource_list"]
                }
            elif method == "agent_updated":
                self.fetch_all()
        except records.MALFORMED as error:
            LOG.warning("neutron: a malformed %s came, so all routers are fetched: %s", method, error)
            self.fetch_all()
        if self._stale:
            self._request_fetch()

    async def fetch(self) -> None:
        """Raises Failure, and then what was not fetched stays stale."""
        if self._wants_all:
            self._wants_all = False
            try:
                arguments = {"host": self._host}
                reply = await asyncio.to_thread(self._rpc.call, _PLUGIN, "1.9", "get_router_ids", arguments)
                self._stale.update(checked(reply, list[str]), self._statuses, self.skipped)
            except BaseException:
                self._wants_all = True
                raise
        queue, self._in_flight, self._stale = sorted(self._stale), self._stale, set()
        refusals = []
        try:
            for start in range(0, len(queue), _ROUTERS_PER_CALL):
                refusals += await self._fetch_some(queue[start : start + _ROUTERS_PER_CALL])
        finally:
            self._stale, self._in_flight = self._stale | self._in_flight, set()
        _raise_first(refusals)
        self._deliver(({}, True))

    async def _fetch_some(self, router_ids: list[str]) -> list[str]:
        """Returns the server's refusals. After one, each router is asked for alone."""
        try:
            reply = await asyncio.to_thread(fetch_routers, self._rpc, self._host, router_ids)
        except Refused as error:
            if len(router_ids) == 1:
                return [f"router {router_ids[0]}: {error}"]
            return [refusal for name in router_ids for refusal in await self._fetch_some([name])]
        sound, skipped = records.sift("router", reply, _with_statuses)
        self.skipped = {name: text for name, text in self.skipped.items() if name not in router_ids} | skipped
        earlier = {name: self._statuses.pop(name, {}) for name in router_ids}
        for record, statuses in sound:
            self._statuses[record.id] = statuses
            if earlier.get(record.id, {}).keys() - statuses.keys():
                self._owed.add(record.id)
        self._in_flight.difference_update(router_ids)
        self._deliver((dict.fromkeys(router_ids) | {record.id: record for record, _ in sound}, False))
        for record in filter(distribution.lacks_agent_gateway, (record for record, _ in sound)):
            # Without one, the router serves its floating IPs from a MAC of its own.
            with contextlib.suppress(Refused):
                completed = await asyncio.to_thread(
                    distribution.with_agent_gateway, self._rpc, self._host, record
                )
                self._deliver(({record.id: completed}, False))
        return []

    async def report(self, states: Iterable[tuple[str, Mapping[str, bool]]]) -> None:
        refusals = []
        for router_id, working in list(states):
            known = self._statuses.get(router_id)
            # The host may not have caught up with what was fetched.
            if known is None or not working.keys() <= known.keys():
                continue
            statuses = {name: ACTIVE if works else "ERROR" for name, works in working.items()}
            changed = {name: status for name, status in statuses.items() if known[name] != status}
            if not changed and router_id not in self._owed:
                continue
            arguments = {"router_id": router_id, "fip_statuses": changed}
            try:
                await asyncio.to_thread(
                    self._rpc.call, _PLUGIN, "1.1", "update_floatingip_statuses", arguments
                )
                known.update(changed)
                self._owed.discard(router_id)
            except Refused as error:
                refusals.append(f"router {router_id}: {error}")
        _raise_first(refusals)


def _raise_first(refusals: list[str]) -> None:
    if refusals:
        raise Refused(refusals[0] + (f" (and {len(refusals) - 1} more)" if refusals[1:] else ""))
