"""The part of the cloud that this host needs, and no more.

A pushed port is taken as it comes, in the order of its revisions. Any other push only says what to
fetch again, so its order does not matter.
"""

import logging
import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Set

from msgspec import convert, structs

from dpagent.common.errors import explain
from dpagent.model.resources import DHCP_OWNER
from dpagent.sources.neutron import distribution, records
from dpagent.sources.neutron.records import Fields, Port
from dpagent.sources.neutron.rpc import Notice, Refused
from dpagent.sources.neutron.saved_cloud import Cloud

LOG = logging.getLogger(__name__)

_REVISIONS_REMEMBERED = 4096
DELETED = math.inf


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
        # By host. Empty unless this one takes part in distributed routing.
        self.routing_macs: dict[str, str] = {}
        self.knows_routing_macs = False
        # By their parents' ids, and for each subport its parent's id.
        self.trunks: dict[str, records.Trunk] = {}
        self.parents: dict[str, str] = {}
        self.dhcp_networks: set[str] = set()
        # For routed ones, the segments bound to this host. None if the server binds only whole networks.
        self.dhcp_segments: dict[str, list[str] | None] = {}
        # The domain in which the server names ports, if it does.
        self.dns_domain: str | None = None
        self.knows_dns_domain = False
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
        # Grows with each record that is stored, even if only its status is new.
        self.records_taken = 0
        self.needs_resync = False
        self.networks_with_all_ports: set[str] = set()
        self.networks_with_dhcp_ports: set[str] = set()
        self.groups_with_all_members: set[str] = set()
        self.routers_with_all_ports: set[str] = set()
        self.stale: set[str] = set()
        # The values to fetch ports by, for each filter.
        self.stale_ports: dict[str, set[str]] = {
            "id": set(),
            "network_id": set(),
            "security_group_ids": set(),
            "device_id": set(),
        }
        self.stale_hosts = self.stale_dhcp = False
        # What was asked for, and was not in the reply.
        self.absent: set[str] = set()
        # The last revision of ports that we don't hold, so that a late push can't bring one back.
        self.not_held: OrderedDict[str, float] = OrderedDict()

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
            dict(self.routing_macs),
            dict(self.trunks),
        )

    @classmethod
    def from_saved(cls, saved: Cloud) -> "Mirror":
        mirror = cls(saved.host)
        mirror.ports, mirror.tunnel_ips = dict(saved.ports), dict(saved.tunnel_ips)
        mirror.inherit(saved)
        mirror.dhcp_networks, mirror.plugged = set(saved.dhcp_networks), set(saved.plugged)
        return mirror

    def inherit(self, earlier: "Mirror | Cloud") -> None:
        self.networks, self.groups = dict(earlier.networks), dict(earlier.groups)
        self.address_groups = dict(earlier.address_groups)
        self.routers, self.knows_routers = dict(earlier.routers), earlier.knows_routers
        self.dns_domain, self.routing_macs = earlier.dns_domain, dict(earlier.routing_macs)
        self.trunks = dict(earlier.trunks)
        self.index_trunks()
        self.stale = {*self.networks, *self.groups, *self.address_groups, *self.trunks}

    def index_trunks(self) -> None:
        parents = {name: trunk.id for trunk in self.trunks.values() for name, _ in trunk.sub_ports}
        self.refetch_ports(parents.keys() - self.parents.keys() - self.ports.keys())
        self.parents = parents

    def is_local(self, port: Port) -> bool:
        is_attached = port.id in self.plugged or port.id in self.parents
        return is_attached or self.host in port.hosts or self._is_copied_here(port)

    def _is_copied_here(self, port: Port) -> bool:
        """A standby wires its router's ports too, and each host a distributed router's interfaces."""
        if not (router := self.routers.get(port.device_id)):
            return False
        return bool(router.ha and port.id in router.masters_ports) or bool(
            router.distribution and port.id in router.interfaces
        )

    def is_of_a_router(self, port: Port) -> bool:
        return port.device_id in self.routers and port.id in self.routers[port.device_id].port_ids

    def is_needed(self, port: Port) -> bool:
        return (
            self.is_local(port)
            or port.id in self.named
            or self.is_of_a_router(port)
            or port.network_id in self.networks_with_all_ports
            or (port.device_owner == DHCP_OWNER and port.network_id in self.networks_with_dhcp_ports)
            or port.device_id in self.routers_with_all_ports
            or not self.groups_with_all_members.isdisjoint(port.groups)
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
        for name in (name for record in fetched.values() if record for name in record.port_ids):
            if name not in self.ports or self.host not in self.ports[name].hosts:
                self.refetch_ports([name])

    def refetch_ports(self, port_ids: Iterable[str]) -> None:
        self.stale_ports["id"].update(port_ids)

    def refetch(self, resource_id: str | None) -> None:
        held = self.networks, self.groups, self.address_groups, self.trunks, self.skipped
        if resource_id and any(resource_id in each for each in held):
            self.stale.add(resource_id)

    @property
    def has_work(self) -> bool:
        is_stale = self.stale or self.stale_hosts or any(self.stale_ports.values())
        return bool(self.has_changed or self.refusals or is_stale)

    @property
    def knows_dhcp_ports(self) -> bool:
        """Acting on an outdated view of them could make a second port, or release one that is needed."""
        is_stale = self.stale_dhcp or any(self.stale_ports.values()) or self.stale & self.dhcp_networks
        return not (self.refusals and is_stale)

    def raise_refusals(self) -> None:
        if self.refusals:
            raise Refused("; ".join(f"{kind} can't be fetched: {why}" for kind, why in self.refusals.items()))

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
        return is_held or (not is_deleted and self.is_needed(records.port(fields)))

    def take(self, notice: Notice) -> None:
        try:
            self._take(*notice)
        except (*records.MALFORMED, Refused) as error:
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
            self.stale_hosts |= is_known == (method == "tunnel_delete")
        elif method == "dvr_mac_address_update":
            # A host keeps its MAC, so the order of these does not matter.
            self.routing_macs = self.routing_macs | distribution.routing_macs(arguments["dvr_macs"])
            self.has_changed = True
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
        if kind in ("Trunk", "SubPort"):
            trunk_id = fields["id" if kind == "Trunk" else "trunk_id"]
            self.stale.update(name for name, each in self.trunks.items() if each.trunk_id == trunk_id)
            return
        resource_id = convert(fields["id"], str)
        if is_deleted:
            self.has_changed |= self.skipped.pop(resource_id, None) is not None
        if kind == "Port" and is_deleted:
            self.forget_port(resource_id, DELETED)
        elif kind == "Port":
            try:
                self.take_port(records.port(fields), is_pushed=True)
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

    def take_port(self, port: Port, *, is_pushed: bool) -> None:
        old = self.ports.get(port.id)
        known = old.revision if old else self.not_held.get(port.id, -1)
        # An inactive binding comes and goes with no new revision, so a fetched copy beats an equal one.
        if port.revision < known or (is_pushed and port.revision == known):
            return
        self.has_changed |= self.skipped.pop(port.id, None) is not None
        if not self.is_needed(port):
            self.forget_port(port.id, port.revision)
            return
        self.ports[port.id] = port
        self.records_taken += 1
        # The server may change a trunk's status with its parent, and pushes nothing then.
        if port.id in self.trunks and old and old.revision != port.revision:
            self.stale.add(port.id)
        if old is None or _without_status(old) != _without_status(port):
            self.has_changed = True
            self.stale_hosts |= not port.hosts <= self.tunnel_ips.keys()
            # A new segment is never pushed.
            parts = {each.segment for each in port.bindings.values()} | {ip[1] for ip in port.fixed_ips}
            if (network := self.networks.get(port.network_id)) and parts - network.part_ids - {None}:
                self.stale.add(network.id)

    def forget_port(self, port_id: str, revision: float) -> None:
        self.has_changed |= self.ports.pop(port_id, None) is not None
        self.not_held[port_id] = max(revision, self.not_held.pop(port_id, -1))
        if len(self.not_held) > _REVISIONS_REMEMBERED:
            self.not_held.popitem(last=False)


def _parent(parents: Iterable[records.Network | records.SecurityGroup], part_id: str) -> str | None:
    return next((each.id for each in parents if part_id in each.part_ids), None)
