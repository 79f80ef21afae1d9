"""The part of the cloud that this host needs, and no more.

A pushed port is taken as it comes, in the order of its revisions. Any other push only says what to
fetch again, so its order does not matter.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Set

from dpagent.common.errors import Failure
from dpagent.model.resources import TUNNEL_TYPES
from dpagent.sources.neutron import records, routers
from dpagent.sources.neutron.records import Record
from dpagent.sources.neutron.rpc import Notice, Rpc

_REVISIONS_REMEMBERED = 4096
_DELETED = math.inf
_STORED = ("ports", "networks", "groups", "address_groups", "tunnel_ips")


class Mirror:
    def __init__(self, host: str) -> None:
        self.host = host
        self.ports: dict[str, Record] = {}
        self.networks: dict[str, Record] = {}
        self.groups: dict[str, Record] = {}
        self.address_groups: dict[str, Record] = {}
        self.tunnel_ips: dict[str, str | None] = {}
        self.dhcp_networks: set[str] = set()
        # For routed ones, the segments bound to this host. None if the server binds only whole networks.
        self.dhcp_segments: dict[str, list[str] | None] = {}
        self.routers: dict[str, Record] = {}
        self.knows_routers = False
        self.plugged: Set[str] = frozenset()
        # The ports that extensions' sections name.
        self.named: Set[str] = frozenset()
        # Whether anything that the model is made of has changed. A port's status is not.
        self.has_changed = True
        self.needs_resync = False
        self._networks_with_all_ports: set[str] = set()
        self._groups_with_all_members: set[str] = set()
        self._stale: set[str] = set()
        self._stale_ports: set[str] = set()
        self._stale_hosts = False
        # The last revision of ports that we don't hold, so that a late push can't bring one back.
        self._not_held: OrderedDict[str, float] = OrderedDict()

    def stored_form(self) -> Record:
        volatile = ("status", "revision")
        ports = {
            name: {k: v for k, v in port.items() if k not in volatile} for name, port in self.ports.items()
        }
        stored = {name: getattr(self, name) for name in _STORED}
        return stored | {
            "host": self.host,
            "ports": ports,
            "dhcp_networks": sorted(self.dhcp_networks),
            "routers": self.routers if self.knows_routers else None,
            "plugged": sorted(
                name
                for name in self.plugged
                if name in ports and self.host not in records.hosts_of(ports[name])
            ),
        }

    @classmethod
    def from_stored_form(cls, stored: Record) -> "Mirror":
        mirror = cls(stored["host"])
        for name in _STORED:
            setattr(mirror, name, dict(stored[name]))
        mirror.ports = {name: port | {"status": None, "revision": -1} for name, port in mirror.ports.items()}
        mirror.dhcp_networks, mirror.plugged = set(stored["dhcp_networks"]), set(stored["plugged"])
        # A copy saved by an earlier version has no routers.
        mirror.routers, mirror.knows_routers = (
            dict(stored.get("routers") or {}),
            stored.get("routers") is not None,
        )
        return mirror

    def is_local(self, port: Record) -> bool:
        return port["id"] in self.plugged or self.host in records.hosts_of(port)

    def _is_needed(self, port: Record) -> bool:
        return (
            self.is_local(port)
            or port["id"] in self.named
            or port["network_id"] in self._networks_with_all_ports
            or not self._groups_with_all_members.isdisjoint(port["groups"])
        )

    def set_plugged(self, plugged: Set[str]) -> None:
        """A plug or unplug may be the only news of a migration, or of a port that is bound to no host."""
        for name in plugged ^ self.plugged:
            if name not in self.ports or records.hosts_of(self.ports[name]) != {self.host}:
                self._stale_ports.add(name)
                self.has_changed = True
        self.plugged = plugged

    def set_named(self, named: Set[str]) -> None:
        self._stale_ports |= named - self.named - self.ports.keys()
        self.has_changed |= named != self.named
        self.named = named

    def take_routers(self, fetched: Mapping[str, Record | None], only: Set[str] | None) -> None:
        """`only` has the ids of all this host's routers, when a round of fetching has ended."""
        merged = {name: record for name, record in {**self.routers, **fetched}.items() if record}
        merged = {name: record for name, record in merged.items() if only is None or name in only}
        self.has_changed |= merged != self.routers or (only is not None and not self.knows_routers)
        self.routers, self.knows_routers = merged, self.knows_routers or only is not None
        # The server has just bound them here, and its pushes may not have come yet.
        for name in (name for record in fetched.values() if record for name in routers.port_ids(record)):
            if name not in self.ports or self.host not in records.hosts_of(self.ports[name]):
                self._stale_ports.add(name)

    def suspect_ports(self, port_ids: Iterable[str]) -> None:
        self._stale_ports.update(port_ids)

    def suspect(self, resource_id: str | None) -> None:
        if resource_id in self.networks or resource_id in self.groups or resource_id in self.address_groups:
            self._stale.add(resource_id)

    @property
    def has_work(self) -> bool:
        return bool(self.has_changed or self._stale or self._stale_ports or self._stale_hosts)

    def can_wait(self, notice: Notice) -> bool:
        """Whether it only tells of ports that are of no concern here. Any thread may ask."""
        method, arguments = notice
        try:
            return method == "push" and not any(
                item["versioned_object.name"] != "Port" or self._is_concerned_with(records.data(item))
                for item in arguments["resource_list"]
            )
        except records.MALFORMED:
            return False

    def _is_concerned_with(self, fields: Record) -> bool:
        return fields["id"] in self.ports or self._is_needed(records.port(fields))

    def take(self, notice: Notice) -> None:
        method, arguments = notice
        if method == "push":
            for item in arguments["resource_list"]:
                self._take_push(
                    item["versioned_object.name"], records.data(item), arguments["event_type"] == "deleted"
                )
        elif method in ("binding_activate", "binding_deactivate"):
            if arguments["port_id"] in self.ports or arguments["host"] == self.host:
                self._stale_ports.add(arguments["port_id"])
        elif method in ("tunnel_update", "tunnel_delete"):
            self._stale_hosts |= (arguments["tunnel_ip"] in self.tunnel_ips.values()) == (
                method == "tunnel_delete"
            )
        elif method == "recheck":
            self._stale_ports.update(arguments["port_ids"])
            self.has_changed = True
        elif method == "agent_updated":
            self.needs_resync = True
        elif method.endswith("_end"):
            self._take_dhcp_cast(method, arguments["payload"])

    def _take_dhcp_cast(self, method: str, payload: Record) -> None:
        before = len(self.dhcp_networks)
        if method == "network_delete_end":
            self.dhcp_networks.discard(payload["network_id"])
        elif method in ("network_create_end", "network_update_end"):
            self.dhcp_networks.add(payload["network"]["id"])
            self.has_changed |= self.dhcp_segments.pop(payload["network"]["id"], None) is not None
        elif method in ("subnet_create_end", "subnet_update_end"):
            self.dhcp_networks.add(payload["subnet"]["network_id"])
        self.has_changed |= len(self.dhcp_networks) != before

    def _take_push(self, kind: str, fields: Record, is_deleted: bool) -> None:
        resource_id = fields["id"]
        if kind == "Port" and is_deleted:
            self._forget_port(resource_id, _DELETED)
        elif kind == "Port":
            self._take_port(records.port(fields), is_pushed=True)
        elif kind == "Network" and is_deleted:
            self._take_dhcp_cast("network_delete_end", {"network_id": resource_id})
        elif kind == "Subnet":
            self.suspect(fields.get("network_id") or _parent(self.networks, "subnets", resource_id))
        elif kind == "SecurityGroupRule":
            self.suspect(fields.get("security_group_id") or _parent(self.groups, "rules", resource_id))
        else:
            self.suspect(resource_id)

    def _take_port(self, port: Record, *, is_pushed: bool) -> None:
        old = self.ports.get(port["id"])
        known = old["revision"] if old else self._not_held.get(port["id"], -1)
        # An inactive binding comes and goes with no new revision, so a fetched copy beats an equal one.
        if port["revision"] < known or (is_pushed and port["revision"] == known):
            return
        if not self._is_needed(port):
            self._forget_port(port["id"], port["revision"])
            return
        self.ports[port["id"]] = port
        if old is None or old | {"status": port["status"], "revision": port["revision"]} != port:
            self.has_changed = True
            self._stale_hosts |= not records.hosts_of(port) <= self.tunnel_ips.keys()
            if (network := self.networks.get(port["network_id"])) and not _fits(port, network):
                self._stale.add(network["id"])

    def _forget_port(self, port_id: str, revision: float) -> None:
        self.has_changed |= self.ports.pop(port_id, None) is not None
        self._not_held[port_id] = max(revision, self._not_held.pop(port_id, -1))
        if len(self._not_held) > _REVISIONS_REMEMBERED:
            self._not_held.popitem(last=False)

    def fetch_afresh(self, rpc: Rpc, previous: "Mirror", plugged: Set[str], *, for_dhcp: bool) -> None:
        """Fill a new mirror. Raises Failure, and then it must be thrown away."""
        self._not_held = OrderedDict(
            (name, _DELETED) for name, last in previous._not_held.items() if last == _DELETED
        )
        self.plugged = plugged
        self.tunnel_ips = rpc.tunnel_ips()
        # We have just registered. A server that does not know of us would not know of our ports either.
        if self.host not in self.tunnel_ips:
            raise Failure("neutron-server does not list this host's agent, so its answers are not trusted")
        bound = rpc.plugin("get_ports", "1.0", filters={"binding:host_id": [self.host]})
        if for_dhcp:
            scheduled = rpc.plugin(
                "get_active_networks_info", "1.1", host=self.host, enable_dhcp_filter=False
            )
            self.dhcp_networks = {network["id"] for network in scheduled}
            self.dhcp_segments = {network["id"]: network.get("dhcp_segment_ids") for network in scheduled}
            if previous.dhcp_networks and not scheduled and not rpc.is_dhcp_agent_disabled():
                # Unscheduling or deleting a network would also have taken our port on it.
                held = {port["network_id"] for port in bound if records.is_held_dhcp_port(port)}
                self.dhcp_networks = previous.dhcp_networks & held
        # Whole networks first: they hold most of the ports, which then need no fetch of their own.
        self._fetch_networks(rpc, {port["network_id"] for port in bound} | self.dhcp_networks)
        earlier = {name for name, port in previous.ports.items() if previous.is_local(port)}
        self._stale_ports = (
            {port["id"] for port in bound} | earlier | self.plugged | self.named
        ) - self.ports.keys()
        self._stale_hosts = False
        self.complete(rpc)
        # A port may have been deleted between two of these calls. Then the next attempt succeeds.
        local = [port for port in self.ports.values() if self.is_local(port)]
        lacking = [
            port["id"] for port in bound if port["id"] not in self.ports and port["id"] not in self._not_held
        ]
        known = {each["id"] for network in self.networks.values() for each in (network, *network["subnets"])}
        lacking += [
            name
            for port in local
            for name in (port["network_id"], *(ip[1] for ip in port["fixed_ips"]))
            if name not in known
        ]
        lacking += [
            group
            for port in local
            for group in port["groups"]
            if group in previous.groups.keys() - self.groups.keys()
        ]
        if lacking:
            raise Failure(f"neutron-server's answers disagree about {lacking[0]}, so they are not trusted")
        for name in previous.ports.keys() - self.ports.keys():
            self._forget_port(name, previous.ports[name]["revision"])

    def complete(self, rpc: Rpc) -> None:
        """Fetch what is stale or newly needed, and drop what is needed no longer."""
        if self._stale_ports:
            self._fetch_ports(rpc, id=self._stale_ports)
            self._stale_ports = set()
        local = [port for port in self.ports.values() if self.is_local(port)]
        named = [self.ports[name] for name in self.named & self.ports.keys()]
        networks = {port["network_id"] for port in local + named} | self.dhcp_networks
        self._fetch_networks(rpc, networks)
        groups = {group for port in local for group in port["groups"]}
        self._refresh(
            self.groups, groups, lambda ids: map(records.security_group, rpc.pull("SecurityGroup", id=ids))
        )
        rules = [rule for group in self.groups.values() for rule in group["rules"]]
        lists = {rule["remote_address_group_id"] for rule in rules} - {None}
        self._refresh(
            self.address_groups,
            lists,
            lambda ids: map(records.address_group, rpc.pull("AddressGroup", id=ids)),
        )
        remotes = {rule["remote_group_id"] for rule in rules} - {None}
        new_remotes, self._groups_with_all_members = remotes - self._groups_with_all_members, remotes
        self._fetch_ports(rpc, security_group_ids=new_remotes)

        for port in [port for port in self.ports.values() if not self._is_needed(port)]:
            self._forget_port(port["id"], port["revision"])
        if self._stale_hosts:
            self._stale_hosts, self.has_changed = False, True
            # A host with no L2 agent is noted too, so that it is asked after only once.
            hosts = {host for port in self.ports.values() for host in records.hosts_of(port)}
            self.tunnel_ips = dict.fromkeys(hosts) | (rpc.tunnel_ips() or self.tunnel_ips)
        self._stale &= self.networks.keys() | self.groups.keys() | self.address_groups.keys()

    def _fetch_ports(self, rpc: Rpc, **filters: Set[str]) -> None:
        if all(filters.values()):
            for fields in rpc.pull("Port", **{name: sorted(ids) for name, ids in filters.items()}):
                self._take_port(records.port(fields), is_pushed=False)

    def _fetch_networks(self, rpc: Rpc, needed: set[str]) -> None:
        def fetch(ids: list[str]) -> Iterable[Record]:
            networks, subnets = rpc.pull("Network", id=ids), rpc.pull("Subnet", network_id=ids)
            for network in networks:
                yield records.network(
                    network, [each for each in subnets if each["network_id"] == network["id"]]
                )

        self._refresh(self.networks, needed, fetch)
        # On a physnet, other hosts' ports matter only to a DHCP server, and to a router's metadata proxy.
        interfaces = (
            self.ports.get(name) for router in self.routers.values() for name in router["interfaces"]
        )
        served = self.dhcp_networks | {port["network_id"] for port in interfaces if port}
        whole = {
            name
            for name, network in self.networks.items()
            if name in served or any(each["network_type"] in TUNNEL_TYPES for each in network["segments"])
        }
        new, self._networks_with_all_ports = whole - self._networks_with_all_ports, whole
        self._fetch_ports(rpc, network_id=new)

    def _refresh(
        self, held: dict[str, Record], needed: set[str], fetch: Callable[[list[str]], Iterable[Record]]
    ) -> None:
        """What a reply lacks stays as it was: it goes only when nothing here needs it."""
        for name in held.keys() - needed:
            del held[name]
            self.has_changed = True
        if wanted := (needed - held.keys()) | (needed & self._stale):
            self._stale -= wanted
            for record in fetch(sorted(wanted)):
                self.has_changed |= held.get(record["id"]) != record
                held[record["id"]] = record


def _parent(parents: dict[str, Record], field: str, child_id: str) -> str | None:
    return next(
        (name for name, each in parents.items() if any(child["id"] == child_id for child in each[field])),
        None,
    )


def _fits(port: Record, network: Record) -> bool:
    """Whether we know every segment and subnet that the port names. A new segment is never pushed."""
    known = {each["id"] for each in network["segments"] + network["subnets"]} | {None}
    named = [binding["segment"] for binding in port["bindings"].values()] + [
        subnet for _, subnet in port["fixed_ips"]
    ]
    return known.issuperset(named)
