"""This host's routers, as Neutron's L3 agent learns and reports them.

They are fetched on a thread of their own, since the server binds their ports as it answers, which is slow.
"""

import asyncio
from collections.abc import Callable, Iterable, Mapping

from dpagent.model import values
from dpagent.model.resources import FloatingIp, Route, Router, RouterInterface
from dpagent.sources.neutron import records, unbuilt
from dpagent.sources.neutron.records import ACTIVE, Record
from dpagent.sources.neutron.rpc import Rpc

_PLUGIN = "q-l3-plugin"
_ROUTERS_PER_CALL = 16


def record_of(fields: Record) -> Record:
    floating = [*fields.get("_floatingips", ()), *fields.get("_pf_floatingips", ())]
    return {
        "id": fields["id"],
        "project_id": fields.get("project_id"),
        "kind": "distributed (DVR)" if fields.get("distributed") else "HA" if fields.get("ha") else None,
        "interfaces": sorted(port["id"] for port in fields.get("_interfaces", ())),
        "gateway": (fields.get("gw_port") or {}).get("id"),
        "enable_snat": bool(fields.get("enable_snat", True)),
        "floating_ips": sorted(
            [each["id"], each["floating_ip_address"], each.get("port_id"), each.get("fixed_ip_address")]
            for each in floating
        ),
        "routes": sorted([route["destination"], route["nexthop"]] for route in fields.get("routes") or ()),
        "unbuilt": unbuilt.asked_of_router(fields),
        "floating_ips_with_qos": sorted(each["id"] for each in floating if each.get("qos_policy_id")),
    }


def fetch_routers(rpc: Rpc, host: str, router_ids: list[str]) -> dict[str, Record]:
    """Blocks. The server also binds their ports to the host."""
    reply = rpc.call(_PLUGIN, "1.0", "sync_routers", {"host": host, "router_ids": router_ids})
    return {fields["id"]: fields for fields in reply}


def port_ids(record: Record) -> list[str]:
    return [] if record["kind"] else list(filter(None, [*record["interfaces"], record["gateway"]]))


def router(record: Record, host: str) -> Router:
    problem = f"{record['kind']} routers are not supported; move it to another agent, or make it a legacy one"
    return Router(
        values.identifier(record["id"]),
        host,
        record["project_id"],
        tuple(RouterInterface(port_id) for port_id in record["interfaces"]),
        record["gateway"],
        record["enable_snat"],
        tuple(
            FloatingIp(name, values.address(address), port_id, values.address(fixed) if fixed else None)
            for name, address, port_id, fixed in record["floating_ips"]
        ),
        tuple(Route(values.prefix(to), values.address(via)) for to, via in record["routes"]),
        problem if record["kind"] else unbuilt.router_problem(record),
    )


class RouterFeed:
    def __init__(self, rpc: Rpc, host: str, deliver: Callable[[Record], None]) -> None:
        """`deliver` gets the arguments of the mirror's `take_routers`."""
        self.due = asyncio.Event()
        self.is_working = False
        self._rpc = rpc
        self._host = host
        self._deliver = deliver
        self._loop = asyncio.get_running_loop()
        self._wants_all = True
        self._stale: set[str] = set()
        # By router, the status that Neutron has of each floating IP.
        self._statuses: dict[str, dict[str, str | None]] = {}
        # The routers that have lost a floating IP, which the server takes down at their next report.
        self._owed: set[str] = set()

    def remember(self, routers: Mapping[str, Record]) -> None:
        self._statuses = {
            name: {each[0]: None for each in record["floating_ips"]} for name, record in routers.items()
        }

    def fetch_all(self) -> None:
        self._wants_all = True
        self.due.set()

    def take(self, method: str, arguments: Record) -> None:
        """A message from the server, on any thread. It only says what to fetch."""
        if method in ("routers_updated", "router_added_to_agent"):
            named = arguments["routers" if method == "routers_updated" else "payload"]
            self._loop.call_soon_threadsafe(self._suspect, list(named))
        elif method in ("router_deleted", "router_removed_from_agent"):
            router_id = arguments.get("payload", arguments)["router_id"]
            self._loop.call_soon_threadsafe(self._suspect_if_ours, router_id)
        elif method == "push":
            for item in arguments["resource_list"]:
                self._loop.call_soon_threadsafe(self._suspect_if_ours, records.data(item).get("router_id"))
        elif method == "agent_updated":
            self._loop.call_soon_threadsafe(self.fetch_all)

    def _suspect_if_ours(self, router_id: str | None) -> None:
        # Every agent hears of every deletion. An answer that is on its way may hold the router too.
        if router_id and (router_id in self._statuses or self.is_working):
            self._suspect([router_id])

    def _suspect(self, router_ids: Iterable[str]) -> None:
        self._stale.update(router_ids)
        self.due.set()

    async def fetch(self) -> None:
        """Raises Failure, and then all are fetched the next time."""
        wants_all, self._wants_all, self.is_working = self._wants_all, False, True
        try:
            if wants_all:
                self._stale.clear()
                scheduled = await asyncio.to_thread(
                    self._rpc.call, _PLUGIN, "1.9", "get_router_ids", {"host": self._host}
                )
                self._stale.update(scheduled, self._statuses)
            queue = sorted(self._stale)
            self._stale.clear()
            for start in range(0, len(queue), _ROUTERS_PER_CALL):
                await self._fetch_some(queue[start : start + _ROUTERS_PER_CALL])
            if wants_all:
                self._deliver({"fetched": {}, "only": set(self._statuses)})
        except BaseException:
            self._wants_all = True
            raise
        finally:
            self.is_working = False

    async def _fetch_some(self, router_ids: list[str]) -> None:
        fetched = await asyncio.to_thread(fetch_routers, self._rpc, self._host, router_ids)
        cut_down = {name: record_of(fetched[name]) if name in fetched else None for name in router_ids}
        for name, record in cut_down.items():
            earlier = self._statuses.pop(name, {})
            if record:
                statuses = {each["id"]: each["status"] for each in fetched[name].get("_floatingips", ())}
                self._statuses[name] = statuses
                if earlier.keys() - statuses.keys():
                    self._owed.add(name)
        self._deliver({"fetched": cut_down, "only": None})

    async def report(self, states: Iterable[tuple[str, Mapping[str, bool]]]) -> None:
        for router_id, working in list(states):
            known = self._statuses.get(router_id)
            # The host may not have caught up with what was fetched.
            if known is None or known.keys() != working.keys():
                continue
            statuses = {name: ACTIVE if works else "ERROR" for name, works in working.items()}
            changed = {name: status for name, status in statuses.items() if known[name] != status}
            if changed or router_id in self._owed:
                arguments = {"router_id": router_id, "fip_statuses": changed}
                await asyncio.to_thread(
                    self._rpc.call, _PLUGIN, "1.1", "update_floatingip_statuses", arguments
                )
                known.update(changed)
                self._owed.discard(router_id)
