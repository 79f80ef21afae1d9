"""The part of the cloud that this host needs, and no more.

A pushed port is taken as it comes, in the order of its revisions. Any other push only says what to
fetch again, so its order does not matter. A kind that the server refuses stays stale, and the others go on.
"""

import contextlib
import logging
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import TypeVar

from msgspec import Struct, convert, structs

from dpagent.common.errors import Failure, explain
from dpagent.model.resources import HA_OWNER, TUNNEL_TYPES
from dpagent.sources.neutron import records, routers
from dpagent.sources.neutron.records import Fields, Port, PortHead, sift
from dpagent.sources.neutron.rpc import Notice, Refused, Rpc, checked
from dpagent.sources.neutron.saved_cloud import Cloud

LOG = logging.getLogger(__name__)

_REVISIONS_REMEMBERED = 4096
_DELETED = math.inf
_R = TypeVar("_R", bound=records.Record)


class _Scheduled(Struct):
    id: str
    dhcp_segment_ids: list[str] | None = None


def _without_status(port: Port) -> Port:
    return structs.replace(port, status=None, revision=-1)


class Mirror:
    def __init__(self, host: str) -> None:
        self.host = host
        self.ports: dict[str, Port] = {}
        self.networks: dict[str, records.Network] = {}
        self.groups: dict[str, records.SecurityGroup] = {}
        self.address_groups: dict[str, records.AddressGroup] = {}
        self.tunnel_ips: dict[str, str | None] = {}
        self.dhcp_networks: set[str] = set()
        # For routed ones, the segments bound to this host. None if the server binds only whole networks.
        self.dhcp_segments: dict[str, list[str] | None] = {}
        # The domain in which the server names ports, if it does.
        self.dns_domain: str | None = None
        self._knows_dns_domain = False
        self.routers: dict[str, records.Router] = {}
        self.knows_routers = False
        self.plugged: Set[str] = frozenset()
        # The ports that extensions' sections name.
        self.named: Set[str] = frozenset()
        # By id, a warning for each record that came malformed.
        self.skipped: dict[str, str] = {}
        # By kind, why the last `complete` could not fetch it, and whether that left a record missing.
        self.refusals: dict[str, str] = {}
        self.is_partial = False
        # Whether anything that the model is made of has changed. A port's status is not.
        self.has_changed = True
        self.needs_resync = False
        self._networks_with_all_ports: set[str] = set()
        self._groups_with_all_members: set[str] = set()
        self._stale: set[str] = set()
        # The values to fetch ports by, for each filter.
        self._stale_ports: dict[str, set[str]] = {
            "id": set(),
            "network_id": set(),
            "security_group_ids": set(),
        }
        self._stale_hosts = self._stale_dhcp = False
        # What was asked for, and was not in the reply.
        self._absent: set[str] = set()
        # The last revision of ports that we don't hold, so that a late push can't bring one back.
        self._not_held: OrderedDict[str, float] = OrderedDict()

    def to_save(self) -> Cloud:
        return Cloud(
            self.host,
            {name: _without_status(port) for name, port in self.ports.items()},
            dict(self.networks),
            dict(self.groups),
            dict(self.address_groups),
            dict(self.routers),
            dict(self.tunnel_ips),
            self.knows_routers,
            sorted(self.dhcp_networks),
            sorted(
                name for name in self.ports.keys() & self.plugged if self.host not in self.ports[name].hosts
            ),
            self.dns_domain,
        )

    @classmethod
    def from_saved(cls, saved: Cloud) -> "Mirror":
        mirror = cls(saved.host)
        mirror._inherit(saved)
        mirror.ports, mirror.tunnel_ips = dict(saved.ports), dict(saved.tunnel_ips)
        mirror.dhcp_networks, mirror.plugged = set(saved.dhcp_networks), set(saved.plugged)
        return mirror

    def _inherit(self, earlier: "Mirror | Cloud") -> None:
        self.networks, self.groups = dict(earlier.networks), dict(earlier.groups)
        self.address_groups = dict(earlier.address_groups)
        self.routers, self.knows_routers = dict(earlier.routers), earlier.knows_routers
        self.dns_domain = earlier.dns_domain
        self._stale = {*self.networks, *self.groups, *self.address_groups}

    def is_local(self, port: Port) -> bool:
        return port.id in self.plugged or self.host in port.hosts or self.is_replicated_here(port)

    def is_replicated_here(self, port: Port) -> bool:
        """A standby wires its router's ports too, though they are bound to the master."""
        router = self.routers.get(port.device_id)
        return bool(router and router.ha and port.id in (*router.interfaces, router.gateway))

    def ha_ports(self) -> dict[str, frozenset[str]]:
        """The ids of the HA ports of each router here."""
        found: defaultdict[str, set[str]] = defaultdict(set)
        for port in list(self.ports.values()):
            if port.device_owner == HA_OWNER and port.device_id in self.routers:
                found[port.device_id].add(port.id)
        return {name: frozenset(ids) for name, ids in found.items()}

    def _is_needed(self, port: Port) -> bool:
        return (
            self.is_local(port)
            or port.id in self.named
            or port.network_id in self._networks_with_all_ports
            or not self._groups_with_all_members.isdisjoint(port.groups)
        )

    def set_plugged(self, plugged: Set[str]) -> None:
        """A plug or unplug may be the only news of a migration, or of a port that is bound to no host."""
        for name in plugged ^ self.plugged:
            if name not in self.ports or self.ports[name].hosts != {self.host}:
                self.refetch_ports([name])
                self.has_changed = True
        self.plugged = plugged

    def set_named(self, named: Set[str]) -> None:
        self.refetch_ports(named - self.named - self.ports.keys())
        self.has_changed |= named != self.named
        self.named = named

    def take_routers(self, fetched: Mapping[str, records.Router | None], knows_all: bool) -> None:
        merged = {name: record for name, record in {**self.routers, **fetched}.items() if record}
        self.has_changed |= merged != self.routers or (knows_all and not self.knows_routers)
        self.routers, self.knows_routers = merged, self.knows_routers or knows_all
        # The server has just bound them here, and its pushes may not have come yet.
        for name in (name for record in fetched.values() if record for name in routers.port_ids(record)):
            if name not in self.ports or self.host not in self.ports[name].hosts:
                self.refetch_ports([name])

    def refetch_ports(self, port_ids: Iterable[str]) -> None:
        self._stale_ports["id"].update(port_ids)

    def refetch(self, resource_id: str | None) -> None:
        held = self.networks, self.groups, self.address_groups, self.skipped
        if resource_id and any(resource_id in each for each in held):
            self._stale.add(resource_id)

    @property
    def has_work(self) -> bool:
        is_stale = self._stale or self._stale_hosts or any(self._stale_ports.values())
        return bool(self.has_changed or self.refusals or is_stale)

    @property
    def knows_dhcp_ports(self) -> bool:
        """Acting on an outdated view of them could make a second port, or release one that is needed."""
        is_stale = self._stale_dhcp or any(self._stale_ports.values()) or self._stale & self.dhcp_networks
        return not (self.refusals and is_stale)

    def can_wait(self, notice: Notice) -> bool:
        """Whether it only tells of ports that are of no concern here. Any thread may ask."""
        method, arguments = notice
        try:
            return method == "push" and not any(
                item["versioned_object.name"] != "Port"
                or self._is_concerned_with(records.data(item), arguments["event_type"] == "deleted")
                for item in arguments["resource_list"]
            )
        except records.MALFORMED:
            return False

    def _is_concerned_with(self, fields: Fields, is_deleted: bool) -> bool:
        is_held = fields["id"] in self.ports or fields["id"] in self.skipped
        return is_held or (not is_deleted and self._is_needed(records.port(fields)))

    def take(self, notice: Notice) -> None:
        try:
            self._take(*notice)
        except records.MALFORMED as error:
            LOG.warning("neutron: a malformed %s came, so all is fetched: %s", notice[0], explain(error))
            self.needs_resync = True

    def _take(self, method: str, arguments: Fields) -> None:
        if method == "push":
            is_deleted = arguments["event_type"] == "deleted"
            for item in arguments["resource_list"]:
                self._take_push(item["versioned_object.name"], records.data(item), is_deleted)
        elif method in ("binding_activate", "binding_deactivate"):
            if arguments["port_id"] in self.ports or arguments["host"] == self.host:
                self.refetch_ports([convert(arguments["port_id"], str)])
        elif method in ("tunnel_update", "tunnel_delete"):
            is_known = arguments["tunnel_ip"] in self.tunnel_ips.values()
            self._stale_hosts |= is_known == (method == "tunnel_delete")
        elif method == "recheck":
            self.refetch_ports(arguments["port_ids"])
            self.has_changed = True
        elif method == "agent_updated":
            self.needs_resync = True
        elif method.endswith("_end"):
            self._take_dhcp_cast(method, arguments["payload"])

    def _take_dhcp_cast(self, method: str, payload: Fields) -> None:
        before = len(self.dhcp_networks)
        if method == "network_delete_end":
            self.dhcp_networks.discard(payload["network_id"])
        elif method in ("network_create_end", "network_update_end"):
            self.dhcp_networks.add(convert(payload["network"]["id"], str))
            self.has_changed |= self.dhcp_segments.pop(payload["network"]["id"], None) is not None
        elif method in ("subnet_create_end", "subnet_update_end"):
            self.dhcp_networks.add(convert(payload["subnet"]["network_id"], str))
        self.has_changed |= len(self.dhcp_networks) != before

    def _take_push(self, kind: str, fields: Fields, is_deleted: bool) -> None:
        resource_id = convert(fields["id"], str)
        if is_deleted:
            self.has_changed |= self.skipped.pop(resource_id, None) is not None
        if kind == "Port" and is_deleted:
            self._forget_port(resource_id, _DELETED)
        elif kind == "Port":
            try:
                self._take_port(records.port(fields), is_pushed=True)
            except records.MALFORMED:
                self.refetch_ports([resource_id])
        elif kind == "Network" and is_deleted:
            self._take_dhcp_cast("network_delete_end", {"network_id": resource_id})
        elif kind == "Subnet":
            self.refetch(fields.get("network_id") or _parent(self.networks.values(), resource_id))
        elif kind == "SecurityGroupRule":
            self.refetch(fields.get("security_group_id") or _parent(self.groups.values(), resource_id))
        else:
            self.refetch(resource_id)

    def _take_port(self, port: Port, *, is_pushed: bool) -> None:
        old = self.ports.get(port.id)
        known = old.revision if old else self._not_held.get(port.id, -1)
        # An inactive binding comes and goes with no new revision, so a fetched copy beats an equal one.
        if port.revision < known or (is_pushed and port.revision == known):
            return
        self.has_changed |= self.skipped.pop(port.id, None) is not None
        if not self._is_needed(port):
            self._forget_port(port.id, port.revision)
            return
        self.ports[port.id] = port
        if old is None or _without_status(old) != _without_status(port):
            self.has_changed = True
            self._stale_hosts |= not port.hosts <= self.tunnel_ips.keys()
            # A new segment is never pushed.
            parts = {each.segment for each in port.bindings.values()} | {ip[1] for ip in port.fixed_ips}
            if (network := self.networks.get(port.network_id)) and parts - network.part_ids - {None}:
                self._stale.add(network.id)

    def _forget_port(self, port_id: str, revision: float) -> None:
        self.has_changed |= self.ports.pop(port_id, None) is not None
        self._not_held[port_id] = max(revision, self._not_held.pop(port_id, -1))
        if len(self._not_held) > _REVISIONS_REMEMBERED:
            self._not_held.popitem(last=False)

    def fetch_afresh(self, rpc: Rpc, previous: "Mirror", plugged: Set[str], *, for_dhcp: bool) -> None:
        """Fill a new mirror. Raises Failure if anything would be missing, and then it must be thrown away."""
        self._inherit(previous)
        self._not_held.update((name, last) for name, last in previous._not_held.items() if last == _DELETED)
        self.plugged, self.tunnel_ips = plugged, rpc.tunnel_ips()
        # We have just registered. A server that does not know of us would not know of our ports either.
        if self.host not in self.tunnel_ips:
            raise Failure("neutron-server does not list this host's agent, so its answers are not trusted")
        bound, self.skipped = rpc.bound_ports(self.host)
        if for_dhcp:
            # Unscheduling or deleting a network would also have taken our port on it.
            self.dhcp_networks = {port.network_id for port in bound if port.is_held_dhcp_port}
            self._fetch_dhcp_networks(rpc, previous.dhcp_networks)
        # Whole networks first: they hold most of the ports, which then need no fetch of their own.
        self._fetch_networks(rpc, {port.network_id for port in bound} | self.dhcp_networks)
        earlier = {name for name, port in previous.ports.items() if previous.is_local(port)}
        self.refetch_ports(({port.id for port in bound} | earlier | plugged | self.named) - self.ports.keys())
        self._stale_hosts = False
        self.complete(rpc)
        if self.is_partial:
            self.raise_refusals()
        # A port may have been deleted between two of these calls. Then the next attempt succeeds.
        if name := next((name for name in self._lacking(bound, previous) if name not in self.skipped), None):
            raise Failure(f"neutron-server's answers disagree about {name}, so they are not trusted")
        for name in previous.ports.keys() - self.ports.keys():
            self._forget_port(name, previous.ports[name].revision)

    def _lacking(self, bound: list[PortHead], previous: "Mirror") -> Iterator[str]:
        yield from {port.id for port in bound} - self.ports.keys() - self._not_held.keys()
        for port in filter(self.is_local, self.ports.values()):
            if port.network_id in self._absent or not (network := self.networks.get(port.network_id)):
                yield port.network_id
            else:
                yield from {subnet for _, subnet in port.fixed_ips} - network.part_ids
            yield from (group for group in port.groups if group in self._absent and group in previous.groups)

    def complete(self, rpc: Rpc) -> None:
        """Fetch what is stale or newly needed, and drop what is needed no longer."""
        self.has_changed |= bool(self.refusals)
        self.refusals, self.is_partial = {}, False
        if self._stale_dhcp:
            self._fetch_dhcp_networks(rpc, self.dhcp_networks)
        self._fetch_ports(rpc, "id")
        local = [port for port in self.ports.values() if self.is_local(port)]
        named = [self.ports[name] for name in self.named & self.ports.keys()]
        self._fetch_networks(rpc, {port.network_id for port in local + named} | self.dhcp_networks)
        self._fetch_groups(rpc, {group for port in local for group in port.groups})
        for port in [port for port in self.ports.values() if not self._is_needed(port)]:
            self._forget_port(port.id, port.revision)
        if self.dhcp_networks and not self._knows_dns_domain:
            self._fetch_dns_domain(rpc, local)
        if self._stale_hosts:
            with self._failing_alone("hosts' tunnel addresses"):
                # A host with no L2 agent is noted too, so that it is asked after only once.
                hosts = {host for port in self.ports.values() for host in port.hosts}
                self.tunnel_ips = dict.fromkeys(hosts) | (rpc.tunnel_ips() or self.tunnel_ips)
                self._stale_hosts, self.has_changed = False, True
        held = {*self.networks, *self.groups, *self.address_groups}
        self._stale &= held
        self._absent &= held

    def raise_refusals(self) -> None:
        if self.refusals:
            raise Refused("; ".join(f"{kind} can't be fetched: {why}" for kind, why in self.refusals.items()))

    @contextlib.contextmanager
    def _failing_alone(self, kind: str, *, leaves_a_gap: bool = False) -> Iterator[None]:
        try:
            yield
        except Refused as error:
            self.refusals[kind] = str(error)
            self.is_partial |= leaves_a_gap

    def _fetch_dhcp_networks(self, rpc: Rpc, earlier: Set[str]) -> None:
        self._stale_dhcp = True
        with self._failing_alone("DHCP networks"):
            reply = rpc.plugin("get_active_networks_info", "1.1", host=self.host, enable_dhcp_filter=False)
            self.dhcp_segments = {each.id: each.dhcp_segment_ids for each in checked(reply, list[_Scheduled])}
            is_doubted = earlier and not self.dhcp_segments and not rpc.is_dhcp_agent_disabled()
            self.dhcp_networks = self.dhcp_networks & earlier if is_doubted else set(self.dhcp_segments)
            self._stale_dhcp = False

    def _fetch_dns_domain(self, rpc: Rpc, local: list[Port]) -> None:
        """Pushed ports lack their `dns_assignment`. One without a name of its own shows the domain."""
        if port := next((each for each in local if each.is_held_dhcp_port and not each.dns_name), None):
            with self._failing_alone("the DNS domain"):
                self.dns_domain, self._knows_dns_domain = rpc.dns_domain_of(port.id), True
                self.has_changed = True

    def _fetch_ports(self, rpc: Rpc, by: str) -> None:
        if not (wanted := self._stale_ports[by]):
            return
        with self._failing_alone("ports", leaves_a_gap=True):
            ports, skipped = sift("port", rpc.pull("Port", **{by: sorted(wanted)}), records.port)
            wanted.clear()
            for port in ports:
                self._take_port(port, is_pushed=False)
            for name in skipped.keys() & self.ports.keys():
                self._forget_port(name, self.ports[name].revision)
            self._skip(self.ports, skipped)

    def _fetch_networks(self, rpc: Rpc, needed: set[str]) -> None:
        def fetch(ids: list[str]) -> tuple[list[records.Network], dict[str, str]]:
            networks, subnets = rpc.pull("Network", id=ids), rpc.pull("Subnet", network_id=ids)
            return sift("network", networks, lambda fields: records.network(fields, subnets))

        self._refresh("networks", self.networks, needed, fetch)
        # On a physnet, other hosts' ports matter only to a DHCP server, and to a router's metadata proxy.
        # An HA router's other hosts are known by their ports.
        interfaces = (
            self.ports.get(name or "")
            for router in self.routers.values()
            for name in (*router.interfaces, router.ha and router.ha.port_id)
        )
        served = self.dhcp_networks | {port.network_id for port in interfaces if port}
        whole = {
            name
            for name, network in self.networks.items()
            if name in served or any(each.network_type in TUNNEL_TYPES for each in network.segments)
        }
        self._stale_ports["network_id"] |= whole - self._networks_with_all_ports
        self._networks_with_all_ports = whole
        self._fetch_ports(rpc, "network_id")

    def _fetch_groups(self, rpc: Rpc, needed: set[str]) -> None:
        self._refresh(
            "security groups",
            self.groups,
            needed,
            lambda ids: sift("security group", rpc.pull("SecurityGroup", id=ids), records.security_group),
        )
        rules = [rule for group in self.groups.values() for rule in group.rules]
        self._refresh(
            "address groups",
            self.address_groups,
            {rule.remote_address_group_id for rule in rules if rule.remote_address_group_id},
            lambda ids: sift("address group", rpc.pull("AddressGroup", id=ids), records.address_group),
        )
        remotes = {rule.remote_group_id for rule in rules if rule.remote_group_id}
        self._stale_ports["security_group_ids"] |= remotes - self._groups_with_all_members
        self._groups_with_all_members = remotes
        self._fetch_ports(rpc, "security_group_ids")

    def _refresh(
        self,
        kind: str,
        held: dict[str, _R],
        needed: set[str],
        fetch: Callable[[list[str]], tuple[list[_R], dict[str, str]]],
    ) -> None:
        """What a reply lacks stays as it was: it goes only when nothing here needs it."""
        for name in held.keys() - needed:
            del held[name]
            self.has_changed = True
        if not (wanted := (needed - held.keys()) | (needed & self._stale)):
            return
        with self._failing_alone(kind, leaves_a_gap=not needed <= held.keys()):
            fetched, skipped = fetch(sorted(wanted))
            self._stale -= wanted
            self._absent |= wanted
            for record in fetched:
                self.has_changed |= held.get(record.id) != record
                held[record.id] = record
                self._absent.discard(record.id)
                self.skipped.pop(record.id, None)
            self._skip(held, skipped)

    def _skip(self, held: dict[str, _R], skipped: dict[str, str]) -> None:
        """The older copy of a malformed record goes too, since it may allow what is now forbidden."""
        for name, warning in skipped.items():
            self.has_changed |= held.pop(name, None) is not None or self.skipped.get(name) != warning
            self.skipped[name] = warning


def _parent(parents: Iterable[records.Network | records.SecurityGroup], part_id: str) -> str | None:
    return next((each.id for each in parents if part_id in each.part_ids), None)
