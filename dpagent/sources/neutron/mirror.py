"""The part of the cloud that this host needs, and no more.

A pushed port is taken as it comes, in the order of its revisions. Any other push only says what to
fetch again, so its order does not matter.
"""

import logging
import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Set
from enum import StrEnum

from msgspec import convert

from dpagent.common.errors import explain
from dpagent.model.resources import DHCP_OWNER
from dpagent.sources.neutron import distribution, records
from dpagent.sources.neutron.port_table import PortTable
from dpagent.sources.neutron.records import Fields, Notice, Port
from dpagent.sources.neutron.rpc import Refused
from dpagent.sources.neutron.saved_cloud import Cloud

LOG = logging.getLogger(__name__)

_REVISIONS_REMEMBERED = 4096
DELETED = math.inf


class By(StrEnum):
    """What ports are fetched by. Each value but the last is also the server's name for the filter."""

    ID = "id"
    NETWORK = "network_id"
    GROUP = "security_group_ids"
    DEVICE = "device_id"
    # Only the network's DHCP ports.
    DHCP_NETWORK = "dhcp_network_id"


class Mirror:
    def __init__(self, host: str) -> None:
        self.host = host
        self.ports = PortTable(host)
        self.networks: dict[str, records.Network] = {}
        self.groups: dict[str, records.SecurityGroup] = {}
        self.address_groups: dict[str, records.AddressGroup] = {}
        # This and the next have an entry for each host of the cloud, so they are replaced, never edited.
        self.tunnel_ips: dict[str, str | None] = {}
        # Empty unless this host takes part in distributed routing.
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
        # Whether something has changed that the model is made of, and that may change what else is needed.
        # Other hosts' guests never do that, and are noted only in `ports.changed`.
        self.has_changed = True
        # Grows with each record that comes or goes, but for those guests, even if only its status is new.
        self.records_taken = 0
        self.needs_resync = False
        # Whether the cloud may have hosts that we have not heard of, or have lost some.
        self.may_lack_hosts = False
        # The time of a change, by the server's clock, up to which no news has been missed.
        self.in_step_until = ""
        # The networks, groups and devices all of whose ports are held.
        self.scopes: dict[By, Set[str]] = {by: frozenset() for by in By if by is not By.ID}
        self.stale: set[str] = set()
        self.stale_ports: dict[By, set[str]] = {by: set() for by in By}
        # Each rule's id with its group's.
        self.stale_rules: dict[str, str] = {}
        self.stale_hosts: set[str] = set()
        self.stale_dhcp = False
        # The ports that were needed by name at the last `drop_unneeded`, and those that the next checks.
        self._claimed: Set[str] = frozenset()
        self._doubtful: set[str] = set()
        # What was asked for, and was not in the reply.
        self.absent: set[str] = set()
        # The last revision of ports that we don't hold, so that a late push can't bring one back.
        self.not_held: OrderedDict[str, float] = OrderedDict()

    def to_save(self) -> Cloud:
        return Cloud(
            self.host,
            dict(self.ports.bare),
            dict(self.networks),
            dict(self.groups),
            dict(self.address_groups),
            dict(self.routers),
            self.tunnel_ips,
            self.knows_routers,
            sorted(self.dhcp_networks),
            sorted(name for name in self.plugged - self.ports.bound_here if name in self.ports),
            self.dns_domain,
            self.routing_macs,
            dict(self.trunks),
        )

    @classmethod
    def from_saved(cls, saved: Cloud) -> "Mirror":
        mirror = cls(saved.host)
        for port in saved.ports.values():
            mirror.ports.put(port)
        mirror.inherit(saved)
        mirror.dhcp_networks, mirror.plugged = set(saved.dhcp_networks), set(saved.plugged)
        return mirror

    def inherit(self, earlier: "Mirror | Cloud") -> None:
        self.networks, self.groups = dict(earlier.networks), dict(earlier.groups)
        self.address_groups = dict(earlier.address_groups)
        self.routers, self.knows_routers = dict(earlier.routers), earlier.knows_routers
        self.tunnel_ips, self.routing_macs = earlier.tunnel_ips, earlier.routing_macs
        self.dns_domain, self.trunks = earlier.dns_domain, dict(earlier.trunks)
        self.index_trunks()
        self._claimed = self._claims()
        self.stale = {*self.networks, *self.groups, *self.address_groups, *self.trunks}

    def index_trunks(self) -> None:
        parents = {name: trunk.id for trunk in self.trunks.values() for name, _ in trunk.sub_ports}
        self.refetch_ports(name for name in parents.keys() - self.parents.keys() if name not in self.ports)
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
        router = self.routers.get(port.device_id)
        return bool(router and port.id in router.port_ids)

    def is_own(self, port: Port) -> bool:
        """Whether it is needed for its own sake, and with it its network."""
        return self.is_local(port) or port.id in self.named or self.is_of_a_router(port)

    def is_needed(self, port: Port) -> bool:
        scopes = self.scopes
        return (
            port.network_id in scopes[By.NETWORK]
            or not scopes[By.GROUP].isdisjoint(port.groups)
            or port.device_id in scopes[By.DEVICE]
            or (port.device_owner == DHCP_OWNER and port.network_id in scopes[By.DHCP_NETWORK])
            or self.is_own(port)
        )

    def _claims(self) -> set[str]:
        of_routers = (router.port_ids for router in list(self.routers.values()))
        return set().union(self.plugged, self.named, self.parents, *of_routers)

    def own_ports(self) -> dict[str, Port]:
        """Any thread may ask."""
        sure = set().union(self.ports.bound_here, self.plugged, self.named, self.parents)
        candidates = self.ports.among(sorted(sure | self._claims()))
        return {port.id: port for port in candidates if port.id in sure or self.is_own(port)}

    def set_scope(self, by: By, wanted: Set[str]) -> None:
        """Call before the fetch: from then on, pushes about these ports count as news."""
        self.stale_ports[by] |= wanted - self.scopes[by]
        if self.scopes[by] - wanted:
            self._doubtful.update(self.ports)
        self.scopes[by] = wanted

    def drop_unneeded(self) -> None:
        claimed = self._claims()
        for port in self.ports.among(self._doubtful | (self._claimed - claimed)):
            if not self.is_needed(port):
                self.forget_port(port.id, port.revision)
        self._claimed, self._doubtful = claimed, set()

    def set_plugged(self, plugged: Set[str]) -> None:
        """A plug or unplug may be the only news of a migration, or of a port that is bound to no host."""
        for name in () if plugged is self.plugged else plugged ^ self.plugged:
            if name not in self.ports or self.ports[name].hosts != {self.host}:
                self.refetch_ports([name])
                self.has_changed = True
        self.plugged = plugged

    def set_named(self, named: Set[str]) -> None:
        self.refetch_ports(name for name in named - self.named if name not in self.ports)
        self.has_changed |= named != self.named
        self.named = named

    def take_routers(self, fetched: Mapping[str, records.Router | None], knows_all: bool) -> None:
        merged = {name: record for name, record in {**self.routers, **fetched}.items() if record}
        self.has_changed |= merged != self.routers or (knows_all and not self.knows_routers)
        self.routers, self.knows_routers = merged, self.knows_routers or knows_all
        self.records_taken += len(fetched)
        # The server has just bound them here, and its pushes may not have come yet.
        for name in (name for record in fetched.values() if record for name in record.port_ids):
            if name not in self.ports or self.host not in self.ports[name].hosts:
                self.refetch_ports([name])

    def refetch_ports(self, port_ids: Iterable[str]) -> None:
        self.stale_ports[By.ID].update(port_ids)

    def refetch(self, resource_id: str | None) -> None:
        held = self.networks, self.groups, self.address_groups, self.trunks, self.skipped
        if resource_id and any(resource_id in each for each in held):
            self.stale.add(resource_id)

    @property
    def has_work(self) -> bool:
        is_stale = self.stale or self.stale_rules or self.stale_hosts or any(self.stale_ports.values())
        return bool(self.has_changed or self.refusals or is_stale)

    @property
    def knows_dhcp_ports(self) -> bool:
        """Acting on an outdated view of them could make a second port, or release one that is needed."""
        is_stale = self.stale_dhcp or any(self.stale_ports.values()) or self.stale & self.dhcp_networks
        return not (self.refusals and is_stale)

    def raise_refusals(self) -> None:
        if self.refusals:
            raise Refused("; ".join(f"{kind} can't be fetched: {why}" for kind, why in self.refusals.items()))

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
            self._take_tunnel(arguments["tunnel_ip"], is_deleted=method == "tunnel_delete")
        elif method == "hosts_listed":
            # The list may be older than what we have, so it only says what to fetch.
            listed, known = arguments["tunnel_ips"], self.tunnel_ips
            self.stale_hosts.update(name for name in {*listed, *known} if listed.get(name) != known.get(name))
        elif method == "dvr_mac_address_update":
            # A host keeps its MAC, so the order of these does not matter.
            self.routing_macs = self.routing_macs | distribution.routing_macs(arguments["dvr_macs"])
            self.stale_hosts |= self.routing_macs.keys() - self.tunnel_ips.keys()
            self.has_changed = True
        elif method == "recheck":
            self.refetch_ports(arguments["port_ids"])
            self.has_changed = True
        elif method == "agent_updated":
            self.needs_resync = True
        elif method.endswith("_end"):
            self._take_dhcp_cast(method, arguments["payload"])

    def _take_tunnel(self, address: str, *, is_deleted: bool) -> None:
        hosts = [name for name, known in self.tunnel_ips.items() if known == address]
        if is_deleted:
            self.stale_hosts.update(hosts)
        elif not hosts:
            # The message names no host. Those that have ports of ours can't wait for the whole list.
            self.stale_hosts.update(name for name in self.ports.hosts() if not self.tunnel_ips.get(name))
            self.may_lack_hosts = True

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
            self._take_rule(resource_id, fields.get("security_group_id"), is_deleted)
        elif kind == "SecurityGroup" and is_deleted and resource_id in self.scopes[By.GROUP]:
            # The rules that name it go with it.
            self.stale.update(self.groups)
        else:
            self.refetch(resource_id)

    def _take_rule(self, rule_id: str, group_id: str | None, is_deleted: bool) -> None:
        """A rule never changes, and is fetched without the rest of its group."""
        if not is_deleted and group_id in self.groups:
            self.stale_rules[rule_id] = group_id
        elif is_deleted and (parent := _parent(self.groups.values(), rule_id)):
            self.groups[parent], self.has_changed = self.groups[parent].amended({rule_id}), True
        elif group_id not in self.groups:
            self.refetch(group_id)

    def revision_of(self, port_id: str) -> float:
        """The newest that we have heard of. Any thread may ask."""
        held = self.ports.get(port_id)
        return held.revision if held else self.not_held.get(port_id, -1)

    def take_port(self, port: Port, *, is_pushed: bool) -> None:
        old, known = self.ports.get(port.id), self.revision_of(port.id)
        # An inactive binding comes and goes with no new revision, so a fetched copy beats an equal one.
        if port.revision < known or (is_pushed and port.revision == known):
            return
        self.has_changed |= self.skipped.pop(port.id, None) is not None
        if not self.is_needed(port):
            self.forget_port(port.id, port.revision)
            return
        is_notable = self._is_notable(port) or self._is_notable(old)
        self.records_taken += is_notable
        # The server may change a trunk's status with its parent, and pushes nothing then.
        if port.id in self.trunks and old and old.revision != port.revision:
            self.stale.add(port.id)
        if self.ports.put(port):
            self.has_changed |= is_notable
            self.stale_hosts.update(name for name in port.hosts if name not in self.tunnel_ips)
            # A new segment is never pushed.
            parts = {each.segment for each in port.bindings.values()} | {ip[1] for ip in port.fixed_ips}
            if (network := self.networks.get(port.network_id)) and parts - network.part_ids - {None}:
                self.stale.add(network.id)

    def _is_notable(self, port: Port | None) -> bool:
        """Whether it is more than another host's guest."""
        return bool(port and (port.is_of_a_service or self.is_own(port)))

    def pass_port(self, port_id: str, revision: float) -> None:
        """Note a push that was of no concern when it came. A fetch may have been under way."""
        if revision == DELETED:
            self.has_changed |= self.skipped.pop(port_id, None) is not None
        if revision == DELETED or port_id not in self.ports:
            self.forget_port(port_id, revision)
        elif revision > self.ports[port_id].revision:
            self.refetch_ports([port_id])

    def forget_port(self, port_id: str, revision: float) -> None:
        if old := self.ports.get(port_id):
            self.has_changed |= (is_notable := self._is_notable(old))
            self.records_taken += is_notable
            self.ports.remove(port_id)
        self.not_held[port_id] = max(revision, self.not_held.pop(port_id, -1))
        if len(self.not_held) > _REVISIONS_REMEMBERED:
            self.not_held.popitem(last=False)


def _parent(parents: Iterable[records.Network | records.SecurityGroup], part_id: str) -> str | None:
    return next((each.id for each in parents if part_id in each.part_ids), None)
