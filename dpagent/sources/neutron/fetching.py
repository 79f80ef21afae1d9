"""Filling a mirror from the server. A kind that the server refuses stays stale, and the others go on."""

import contextlib
from collections.abc import Callable, Iterator, Set
from typing import TypeVar

from msgspec import Struct, structs

from dpagent.common.errors import Failure
from dpagent.model import values
from dpagent.model.resources import DHCP_OWNER, INTERFACE_OWNERS, TUNNEL_TYPES, Address
from dpagent.sources.neutron import distribution, records
from dpagent.sources.neutron.mirror import DELETED, By, Mirror
from dpagent.sources.neutron.records import Fields, ListedPort, Port, sift
from dpagent.sources.neutron.rpc import Refused, Rpc, changed_since, checked
from dpagent.sources.neutron.settings import NeutronSettings

_R = TypeVar("_R", bound=records.Record)


class _Scheduled(Struct):
    id: str
    dhcp_segment_ids: list[str] | None = None


def _holds(network: records.Network | None, address: Address) -> bool:
    with contextlib.suppress(ValueError):
        return bool(network and any(address in values.prefix(subnet.cidr) for subnet in network.subnets))
    return False


def _filters(by: By, wanted: Set[str], *, in_api: bool = False) -> Fields:
    if by is By.DHCP_NETWORK:
        return {"network_id": sorted(wanted), "device_owner": [DHCP_OWNER]}
    return {"security_groups" if by is By.GROUP and in_api else by.value: sorted(wanted)}


class Fetch:
    """Its methods block."""

    def __init__(self, mirror: Mirror, rpc: Rpc, settings: NeutronSettings | None = None) -> None:
        self._mirror = mirror
        self._rpc = rpc
        self._metadata_address = settings.metadata_network_address if settings else None
        self._is_distributed = bool(settings and settings.is_distributed)

    def afresh(self, previous: Mirror, plugged: Set[str], *, for_dhcp: bool, in_full: bool = True) -> None:
        """Fill a new mirror. Raises Failure if anything would be missing, and then it must be thrown away.

        Unless `in_full`, it takes over the hosts, and the ports that the server lists as unchanged.
        """
        mirror, in_full = self._mirror, in_full or not previous.in_step_until
        mirror.inherit(previous)
        mirror.not_held.update((name, last) for name, last in previous.not_held.items() if last == DELETED)
        mirror.plugged, mirror.may_lack_hosts = plugged, not in_full
        if in_full:
            mirror.tunnel_ips = listed = self._rpc.tunnel_ips()
        else:
            listed = self._fetch_hosts(previous.ports.hosts() | previous.stale_hosts)
        # We have just registered. A server that does not know of us would not know of our ports either.
        if mirror.host not in listed:
            raise Failure("neutron-server does not list this host's agent, so its answers are not trusted")
        bound, mirror.skipped = self._rpc.bound_ports(mirror.host)
        mirror.in_step_until = max([previous.in_step_until, *(port.updated_at or "" for port in bound)])
        if not in_full:
            self._keep_unchanged(previous, bound)
        if for_dhcp:
            # Unscheduling or deleting a network would also have taken our port on it.
            mirror.dhcp_networks = {port.network_id for port in bound if port.is_held_dhcp_port}
            self._fetch_dhcp_networks(previous.dhcp_networks)
        if in_full:
            # Whole networks first: they hold most of the ports, which then need no fetch of their own.
            self._fetch_networks({port.network_id for port in bound} | mirror.dhcp_networks)
        own = {port.id for port in bound} | previous.own_ports().keys() | plugged | mirror.named
        mirror.refetch_ports((own | mirror.parents.keys()) - mirror.ports.keys())
        self.complete()
        if mirror.is_partial:
            mirror.raise_refusals()
        # A port may have been deleted between two of these calls. Then the next attempt succeeds.
        if name := next(
            (name for name in self._lacking(bound, previous) if name not in mirror.skipped), None
        ):
            raise Failure(f"neutron-server's answers disagree about {name}, so they are not trusted")
        for name in previous.ports.keys() - mirror.ports.keys():
            mirror.forget_port(name, previous.ports[name].revision)

    def _keep_unchanged(self, previous: Mirror, bound: list[ListedPort]) -> None:
        """Each held port is listed, to see that it is still there. Any other must have changed of late."""
        mirror, rpc = self._mirror, self._rpc
        mirror.scopes = dict(previous.scopes)
        mirror.stale_ports = {by: set(wanted) for by, wanted in previous.stale_ports.items()}
        here = {port.id for port in bound}
        queries: list[Fields] = [{"id": others}] if (others := sorted(previous.ports.keys() - here)) else []
        recent = changed_since(previous.in_step_until)
        queries += [
            _filters(by, wanted, in_api=True) | recent for by, wanted in mirror.scopes.items() if wanted
        ]
        listed = list(bound)
        for filters in queries:
            ports, malformed = rpc.listed_ports(filters)
            listed += ports
            mirror.refetch_ports(malformed)
        for entry in listed:
            held = previous.ports.get(entry.id)
            # An inactive binding comes and goes with no new revision.
            is_settled = held and len(held.hosts) < 2 and (entry.id in here) == (mirror.host in held.hosts)
            if held and is_settled and held.revision == entry.revision_number:
                mirror.take_port(held, is_pushed=False)
            else:
                mirror.refetch_ports([entry.id])
        mirror.refetch_ports(previous.skipped)

    def _lacking(self, bound: list[ListedPort], previous: Mirror) -> Iterator[str]:
        mirror = self._mirror
        yield from {port.id for port in bound} - mirror.ports.keys() - mirror.not_held.keys()
        for port in filter(mirror.is_local, mirror.ports.values()):
            if port.network_id in mirror.absent or not (network := mirror.networks.get(port.network_id)):
                yield port.network_id
            else:
                yield from {subnet for _, subnet in port.fixed_ips} - network.part_ids
            yield from (group for group in port.groups if group in mirror.absent and group in previous.groups)

    def complete(self) -> None:
        """Fetch what is stale or newly needed, and drop what is needed no longer."""
        mirror = self._mirror
        mirror.has_changed |= bool(mirror.refusals)
        mirror.refusals, mirror.is_partial = {}, False
        if mirror.stale_dhcp:
            self._fetch_dhcp_networks(mirror.dhcp_networks)
        self._fetch_ports(By.ID)
        self._fetch_trunks()
        own = mirror.own_ports().values()
        local = list(filter(mirror.is_local, own))
        self._fetch_networks({port.network_id for port in own} | mirror.dhcp_networks)
        self._fetch_groups({group for port in local for group in port.groups})
        mirror.drop_unneeded()
        if mirror.dhcp_networks and not mirror.knows_dns_domain:
            self._fetch_dns_domain(local)
        if self._is_distributed and not mirror.knows_routing_macs:
            with self._failing_alone("hosts' routing MACs"):
                mirror.routing_macs = distribution.fetch_routing_macs(self._rpc, mirror.host)
                mirror.knows_routing_macs = mirror.has_changed = True
                mirror.stale_hosts |= mirror.routing_macs.keys() - mirror.tunnel_ips.keys()
        if mirror.stale_hosts:
            with self._failing_alone("hosts' tunnel addresses"):
                self._fetch_hosts(mirror.stale_hosts)
                mirror.stale_hosts = set()
        held = {*mirror.networks, *mirror.groups, *mirror.address_groups, *mirror.trunks}
        mirror.stale &= held
        mirror.absent &= held

    @contextlib.contextmanager
    def _failing_alone(self, kind: str, *, leaves_a_gap: bool = False) -> Iterator[None]:
        mirror = self._mirror
        try:
            yield
        except Refused as error:
            mirror.refusals[kind] = str(error)
            mirror.is_partial |= leaves_a_gap

    def _fetch_dhcp_networks(self, earlier: Set[str]) -> None:
        mirror = self._mirror
        mirror.stale_dhcp = True
        with self._failing_alone("DHCP networks"):
            reply = self._rpc.plugin(
                "get_active_networks_info", "1.1", host=mirror.host, enable_dhcp_filter=False
            )
            mirror.dhcp_segments = {
                each.id: each.dhcp_segment_ids for each in checked(reply, list[_Scheduled])
            }
            is_doubted = earlier and not mirror.dhcp_segments and not self._rpc.is_dhcp_agent_disabled()
            mirror.dhcp_networks = mirror.dhcp_networks & earlier if is_doubted else set(mirror.dhcp_segments)
            mirror.stale_dhcp = False

    def _fetch_trunks(self) -> None:
        def fetch(ids: list[str]) -> tuple[list[records.Trunk], dict[str, str]]:
            return sift("trunk", self._rpc.pull("Trunk", port_id=ids), records.trunk)

        mirror = self._mirror
        here = mirror.ports.among(mirror.ports.bound_here)
        parents = {port.id for port in here if port.is_parent_on(mirror.host)}
        if parents or mirror.trunks:
            self._refresh("trunks", mirror.trunks, parents, fetch)
            mirror.index_trunks()
            self._fetch_ports(By.ID)

    def _fetch_dns_domain(self, local: list[Port]) -> None:
        """Pushed ports lack their `dns_assignment`. One without a name of its own shows the domain."""
        mirror = self._mirror
        if port := next((each for each in local if each.is_held_dhcp_port and not each.dns_name), None):
            with self._failing_alone("the DNS domain"):
                mirror.dns_domain, mirror.knows_dns_domain = self._rpc.dns_domain_of(port.id), True
                mirror.has_changed = True

    def _fetch_hosts(self, names: Set[str]) -> dict[str, str | None]:
        """Returns the server's answer, which counts only if it has this host too."""
        mirror = self._mirror
        listed = self._rpc.tunnel_ips(sorted({mirror.host, *names}))
        # A host with no L2 agent is noted too, so that it is asked after only once.
        absent = (name for name in names if mirror.host in listed or name not in mirror.tunnel_ips)
        mirror.tunnel_ips, mirror.has_changed = mirror.tunnel_ips | dict.fromkeys(absent) | listed, True
        return listed

    def _hold_all(self, by: By, wanted: set[str]) -> None:
        self._mirror.set_scope(by, wanted)
        self._fetch_ports(by)

    def _fetch_ports(self, by: By) -> None:
        mirror = self._mirror
        if not (wanted := mirror.stale_ports[by]):
            return
        is_for_health = by is By.DHCP_NETWORK
        with self._failing_alone("DHCP ports" if is_for_health else "ports", leaves_a_gap=not is_for_health):
            ports, skipped = sift("port", self._rpc.pull("Port", **_filters(by, wanted)), records.port)
            wanted.clear()
            for port in ports:
                mirror.take_port(port, is_pushed=False)
            for port in mirror.ports.among(skipped):
                mirror.forget_port(port.id, port.revision)
            self._skip(mirror.ports, skipped)

    def _fetch_networks(self, needed: set[str]) -> None:
        mirror = self._mirror

        def fetch(ids: list[str]) -> tuple[list[records.Network], dict[str, str]]:
            networks, subnets = self._rpc.pull("Network", id=ids), self._rpc.pull("Subnet", network_id=ids)
            return sift("network", networks, lambda fields: records.network(fields, subnets))

        behind_metadata = self._networks_behind_metadata()
        self._refresh("networks", mirror.networks, needed | behind_metadata, fetch)
        # On a physnet, other hosts' ports matter only to a DHCP server, and to a router's metadata proxy.
        # An HA router's other hosts are known by their ports.
        interfaces = (
            mirror.ports.get(name or "")
            for router in mirror.routers.values()
            for name in (*router.interfaces, router.ha and router.ha.port_id)
        )
        served = mirror.dhcp_networks | behind_metadata | {port.network_id for port in interfaces if port}
        whole = {
            name
            for name, network in mirror.networks.items()
            if name in served or any(each.network_type in TUNNEL_TYPES for each in network.segments)
        }
        self._hold_all(By.NETWORK, whole)
        # Without the DHCP ports of the others, health could not tell that one has no DHCP server.
        others = (network for name, network in mirror.networks.items() if name not in whole)
        with_dhcp = {network.id for network in others if any(each.enable_dhcp for each in network.subnets)}
        self._hold_all(By.DHCP_NETWORK, with_dhcp)

    def _networks_behind_metadata(self) -> set[str]:
        mirror, address = self._mirror, self._metadata_address
        if address is None:
            return set()
        serving = {name for name in mirror.dhcp_networks if _holds(mirror.networks.get(name), address)}
        interfaces = mirror.ports.owned_by(*INTERFACE_OWNERS)
        routers = {port.device_id for port in interfaces if port.network_id in serving}
        self._hold_all(By.DEVICE, routers)
        return {
            port.network_id for port in mirror.ports.owned_by(*INTERFACE_OWNERS) if port.device_id in routers
        }

    def _fetch_groups(self, needed: set[str]) -> None:
        mirror = self._mirror
        self._refresh(
            "security groups",
            mirror.groups,
            needed,
            lambda ids: sift(
                "security group", self._rpc.pull("SecurityGroup", id=ids), records.security_group
            ),
        )
        self._fetch_rules()
        rules = [rule for group in mirror.groups.values() for rule in group.rules]
        self._refresh(
            "address groups",
            mirror.address_groups,
            {rule.remote_address_group_id for rule in rules if rule.remote_address_group_id},
            lambda ids: sift("address group", self._rpc.pull("AddressGroup", id=ids), records.address_group),
        )
        self._hold_all(By.GROUP, {rule.remote_group_id for rule in rules if rule.remote_group_id})

    def _fetch_rules(self) -> None:
        mirror = self._mirror
        if not (wanted := mirror.stale_rules):
            return
        with self._failing_alone("security groups' rules"):
            rules, skipped = sift(
                "rule", self._rpc.pull("SecurityGroupRule", id=sorted(wanted)), records.rule
            )
            for name in mirror.groups.keys() & wanted.values():
                new = [rule for rule in rules if wanted.get(rule.id) == name]
                odd = {rule_id: text for rule_id, text in skipped.items() if wanted.get(rule_id) == name}
                group = mirror.groups[name].amended({rule.id for rule in new} | odd.keys(), new)
                mirror.groups[name] = structs.replace(group, skipped=group.skipped | odd)
            mirror.stale_rules, mirror.has_changed = {}, True

    def _refresh(
        self,
        kind: str,
        held: dict[str, _R],
        needed: set[str],
        fetch: Callable[[list[str]], tuple[list[_R], dict[str, str]]],
    ) -> None:
        """What a reply lacks stays as it was: it goes only when nothing here needs it."""
        mirror = self._mirror
        for name in held.keys() - needed:
            del held[name]
            mirror.has_changed = True
        if not (wanted := (needed - held.keys()) | (needed & mirror.stale)):
            return
        with self._failing_alone(kind, leaves_a_gap=not needed <= held.keys()):
            fetched, skipped = fetch(sorted(wanted))
            mirror.stale -= wanted
            mirror.absent |= wanted
            for record in fetched:
                mirror.has_changed |= held.get(record.id) != record
                held[record.id] = record
                mirror.records_taken += 1
                mirror.absent.discard(record.id)
                mirror.skipped.pop(record.id, None)
            self._skip(held, skipped)

    def _skip(self, held: dict[str, _R], skipped: dict[str, str]) -> None:
        """The older copy of a malformed record goes too, since it may allow what is now forbidden."""
        mirror = self._mirror
        for name, warning in skipped.items():
            mirror.has_changed |= held.pop(name, None) is not None or mirror.skipped.get(name) != warning
            mirror.skipped[name] = warning
