"""HostView: the model and the host's facts in, the values that changed out."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping

from dpagent.model.ids import Exhausted
from dpagent.model.locality import Locality, Plug
from dpagent.model.neighbours import Neighbours
from dpagent.model.policy import PolicyView
from dpagent.model.resources import ANY_HOST, DHCP_OWNER, Address, Network, NetworkType, Port, Segment
from dpagent.model.share import (
    Audience,
    Changes,
    DhcpSegment,
    Filtering,
    Key,
    Kind,
    LocalPort,
    LocalSegment,
    Peer,
    PortState,
    RemotePort,
    Value,
    Verdict,
)
from dpagent.model.store import Delta, Store
from dpagent.model.vlans import LOCAL_VLANS, LocalVlans

BEING_WIRED = Verdict(PortState.WAITING, "its flows are being installed")
_ACTIVE = Verdict(PortState.ACTIVE)
_NO_VLAN_LEFT = Verdict(PortState.ERROR, f"this host already has {len(LOCAL_VLANS)} segments in use")


class HostView:
    """Inputs only mark what they may affect. `refresh` recomputes that, and nothing else."""

    def __init__(self, locality: Locality) -> None:
        self.store = Store()
        self.locality = locality
        self.vlans = LocalVlans()
        self.policy = PolicyView(self.store)
        self.values: dict[Key, Value] = {}
        # For each port that is bound or plugged here.
        self.verdicts: dict[str, Verdict] = {}
        self.blocked: dict[Key, str] = {}
        self._plugs: dict[str, Plug] = {}
        self._local_ports: dict[str, LocalPort] = {}
        self._ports_by_segment: defaultdict[str, dict[str, LocalPort]] = defaultdict(dict)
        self._awaiting_vlan: dict[str, str] = {}
        self._neighbours: dict[str, Neighbours] = {}
        self._dhcp_keys: dict[str, set[Key]] = {}
        self._overlays: set[str] = set()
        self._peer_keys: set[Key] = set()
        self._dirty_ports: set[str] = set()
        self._dirty_segments: set[str] = set()
        self._dirty_dhcp: set[str] = set()
        self._dirty_peers = False
        self._changes: Changes = {}

    @property
    def awaits_vlans(self) -> bool:
        return bool(self._awaiting_vlan)

    def awaits_uplink(self, port: LocalPort) -> bool:
        """Whether the switch has yet to make the ports that take this one's segment off the host."""
        local = self.values.get(Key(Kind.SEGMENT, port.segment_id))
        if not isinstance(local, LocalSegment) or local.segment.network_type is NetworkType.LOCAL:
            return False
        return local.uplink.ofport is None

    def apply(self, delta: Delta) -> None:
        self.store.apply(delta)
        self.policy.note(delta)
        networks = set()
        for change in delta.ports:
            self._dirty_ports.add(change.id)
            for port in change.sides:
                networks.add(port.network)
                if port.allowed_address_pairs or port.other_hosts:
                    self._dirty_ports.update(self.store.ports_on(port.network))
        for network in (side for change in delta.networks for side in change.sides):
            self._mark_whole(network)
        for network_id in networks:
            self._neighbours.pop(network_id, None)
            self._dirty_dhcp.add(network_id)
            if network_id in self.store.networks:
                self._dirty_segments.update(
                    segment.id for segment in self.store.networks[network_id].segments
                )
        for group in delta.security_groups:
            if len({side.stateful for side in group.sides}) > 1:
                self._dirty_ports.update(self.store.ports_in(group.id))
        if delta.hosts:
            self._mark_everything()

    def set_locality(self, locality: Locality) -> None:
        if locality != self.locality:
            self.locality = locality
            self._mark_everything()

    def set_plug(self, port_id: str, plug: Plug | None) -> None:
        if plug == self._plugs.get(port_id):
            return
        self._dirty_ports.add(port_id)
        if plug:
            self._plugs[port_id] = plug
        else:
            del self._plugs[port_id]

    def confirm_vlans(self, stored: Mapping[str, int]) -> bool:
        self._dirty_ports.update(self._awaiting_vlan)
        return self.vlans.confirm(stored)

    def release_vlans(self) -> bool:
        """Call when every bridge holds the flows of the last refresh. Says whether any VLAN came free."""
        was_full = len(self.vlans.allocations) == len(LOCAL_VLANS)
        freed = self.vlans.release_all_but(self._ports_by_segment.keys() | set(self._awaiting_vlan.values()))
        if freed and was_full:
            self._dirty_ports.update(
                port for port, verdict in self.verdicts.items() if verdict is _NO_VLAN_LEFT
            )
        return freed

    def block(self, key: Key, reason: str) -> None:
        """Do without this key's flows, and hold down every port that needs them."""
        for blocked in [Key(Kind.GROUP, group) for group in self.policy.groups_behind(key)] or [key]:
            self.blocked[blocked] = reason
            self._mark_dependants(blocked)

    def unblock_all(self) -> None:
        for key in self.blocked:
            self._mark_dependants(key)
        self.blocked.clear()

    def _mark_dependants(self, key: Key) -> None:
        if key.kind in (Kind.PORT, Kind.REMOTE_PORT):
            self._dirty_ports.add(key.id)
        else:
            self._mark_everything()

    def _mark_everything(self) -> None:
        self._dirty_peers = True
        for network in self.store.networks.values():
            self._mark_whole(network)

    def _mark_whole(self, network: Network) -> None:
        self._dirty_ports.update(self.store.ports_on(network.id))
        self._dirty_segments.update(segment.id for segment in network.segments)
        self._dirty_dhcp.add(network.id)

    def refresh(self) -> Changes:
        ports, self._dirty_ports = self._dirty_ports, set()
        for port_id in sorted(ports):
            self._refresh_port(port_id)
        for segment_id in self._dirty_segments:
            ports.update(self._refresh_segment(segment_id))
        for port_id in ports:
            self._set(Key(Kind.REMOTE_PORT, port_id), self._remote_port(self.store.ports.get(port_id)))
        if self._dirty_peers:
            self._refresh_peers()
        for key, value in self.policy.refresh():
            self._set(key, value)
        for network_id in self._dirty_dhcp:
            self._refresh_dhcp(network_id)
        self._dirty_segments, self._dirty_dhcp, self._dirty_peers = set(), set(), False
        changes, self._changes = self._changes, {}
        return changes

    def _set(self, key: Key, value: Value | None) -> None:
        if key in self.blocked:
            value = None
        if value == self.values.get(key):
            return
        self._changes[key] = value
        if value is None:
            del self.values[key]
        else:
            self.values[key] = value

    def _neighbours_on(self, network_id: str) -> Neighbours:
        if network_id not in self._neighbours:
            self._neighbours[network_id] = Neighbours(self.store.ports_on(network_id).values())
        return self._neighbours[network_id]

    def _refresh_port(self, port_id: str) -> None:
        self._awaiting_vlan.pop(port_id, None)
        self.verdicts.pop(port_id, None)
        old, new = self._local_ports.pop(port_id, None), None
        outcome = self._decide(self.store.ports.get(port_id), self._plugs.get(port_id))
        if isinstance(outcome, LocalPort):
            new = self._local_ports[port_id] = outcome
            self.verdicts[port_id] = _ACTIVE
        elif old:
            self.policy.assign(port_id, ())
        if isinstance(outcome, Verdict):
            self.verdicts[port_id] = outcome
        if old != new:
            if old:
                del self._ports_by_segment[old.segment_id][port_id]
                self._dirty_segments.add(old.segment_id)
            if new:
                self._ports_by_segment[new.segment_id][port_id] = new
                self._dirty_segments.add(new.segment_id)
        self._set(Key(Kind.PORT, port_id), new)

    def _decide(self, port: Port | None, plug: Plug | None) -> LocalPort | Verdict | None:
        """The port as it runs here, or why it doesn't, or None if it is no concern of this host."""
        if plug and plug.is_on_a_trunk:
            return Verdict(
                PortState.ERROR, f"interface {plug.name} is on a trunk bridge; trunks are not supported"
            )
        if port is None:
            return plug and Verdict(
                PortState.UNKNOWN, f"interface {plug.name} carries an id that is not in the model"
            )
        # Whoever runs a router or a DHCP server here may plug its port before it is bound.
        if self.locality.host not in (port.host, *port.other_hosts) and not (plug and port.device_owner):
            return plug and Verdict(
                PortState.ELSEWHERE, f"it is bound to {f'host {port.host}' if port.host else 'no host'}"
            )
        if port.problem:
            return Verdict(PortState.ERROR, port.problem)
        network = self.store.networks[port.network]
        candidates = network.segments_for(port)
        segment = self.locality.first_served(candidates)
        if segment is None:
            problems = dict.fromkeys(str(self.locality.uplink(each).problem) for each in candidates)
            return Verdict(PortState.UNSERVED, "; ".join(problems))
        if not port.admin_state_up:
            return Verdict(PortState.DOWN, "its admin_state_up is false")
        if not network.admin_state_up:
            return Verdict(PortState.DOWN, f"admin_state_up of network {network.id} is false")
        if plug is None:
            return Verdict(
                PortState.WAITING, f"no interface on the integration bridge has iface-id={port.id}"
            )
        # Nova makes a migrating guest's device only after it has heard that the port is ready.
        ofport = plug.ofport or (plug.reserved_ofport if port.is_arriving_at(self.locality.host) else None)
        if ofport is None:
            detail = f": {plug.problem}" if plug.problem else " yet"
            return Verdict(PortState.WAITING, f"interface {plug.name} has no ofport{detail}")
        if not self.locality.enforces_groups:
            port = dataclasses.replace(port, security_groups=None)
        if self.blocked:
            needed = [Key(Kind.GROUP, group) for group in port.security_groups or ()]
            for key in (Key(Kind.PORT, port.id), Key(Kind.SEGMENT, segment.id), *needed):
                if key in self.blocked:
                    return Verdict(PortState.ERROR, self.blocked[key])
        return self._wire(port, segment, ofport)

    def _wire(self, port: Port, segment: Segment, ofport: int) -> LocalPort | Verdict:
        try:
            vlan = self.vlans.take(segment.id)
        except Exhausted:
            return _NO_VLAN_LEFT
        if vlan is None:
            self._awaiting_vlan[port.id] = segment.id
            return BEING_WIRED
        if port.security_groups is None:
            filtering = Filtering.NONE
            # The agent's own servers never send from another MAC.
            open_to_any_mac = not port.port_security_enabled and not port.device_owner
            audience = Audience.PROMISCUOUS if open_to_any_mac else Audience.UNFILTERED
        elif port.security_groups:
            stateful = self.store.security_groups[port.security_groups[0]].stateful
            filtering, audience = Filtering.STATEFUL if stateful else Filtering.STATELESS, Audience.FILTERED
        else:
            filtering, audience = Filtering.CLOSED, Audience.CLOSED
        roaming = frozenset(port.macs & self._neighbours_on(port.network).roaming_macs)
        profile = self.policy.assign(port.id, port.security_groups or ())
        return LocalPort(port, segment.id, ofport, vlan, filtering, audience, profile, roaming)

    def _refresh_segment(self, segment_id: str) -> Iterable[str]:
        """Returns the ports that a segment coming into or out of use may have made or unmade remote ones."""
        key = Key(Kind.SEGMENT, segment_id)
        ports = self._ports_by_segment.get(segment_id)
        value = self._local_segment(list(ports.values())) if ports else None
        if not ports:
            self._ports_by_segment.pop(segment_id, None)
        old = self.values.get(key)
        self._set(key, value)
        is_overlay = value is not None and value.segment.is_overlay
        if is_overlay == (segment_id in self._overlays):
            return ()
        self._overlays ^= {segment_id}
        self._dirty_peers |= len(self._overlays) <= 1
        either = value or old
        return self.store.ports_on(either.network_id) if isinstance(either, LocalSegment) else ()

    def _local_segment(self, ports: list[LocalPort]) -> LocalSegment:
        network = self.store.networks[ports[0].port.network]
        segment = next(each for each in network.segments if each.id == ports[0].segment_id)
        ofports: defaultdict[Audience, list[int]] = defaultdict(list)
        roaming: defaultdict[str, list[int]] = defaultdict(list)
        for port in ports:
            ofports[port.audience].append(port.ofport)
            for mac in port.roaming_macs:
                roaming[mac].append(port.ofport)
        hosts = self._neighbours_on(network.id).hosts_on(segment.id) if segment.is_overlay else ()
        if ANY_HOST in hosts:
            hosts = set(self.store.hosts)
        cidrs = [subnet.cidr for subnet in network.subnets_on(segment.id)]
        return LocalSegment(
            segment,
            network.id,
            ports[0].local_vlan,
            self.locality.uplink(segment),
            {audience: tuple(sorted(numbers)) for audience, numbers in ofports.items()},
            {mac: tuple(sorted(numbers)) for mac, numbers in roaming.items()},
            tuple(cidr.broadcast_address for cidr in cidrs if cidr.version == 4 and cidr.prefixlen < 31),
            tuple(sorted(set(filter(None, map(self._tunnel_ip, hosts))), key=int)),
        )

    def _tunnel_ip(self, host_id: str) -> Address | None:
        host = self.store.hosts.get(host_id)
        if (
            host
            and host.tunnel_ip
            and host_id != self.locality.host
            and self.locality.is_peer(host.tunnel_ip)
        ):
            return host.tunnel_ip
        return None

    def _remote_port(self, port: Port | None) -> RemotePort | None:
        if port is None or not port.admin_state_up or not (tunnel_ip := self._tunnel_ip(port.host)):
            return None
        segments = self.store.networks[port.network].segments_for(port)
        # Of several segments, only the port's own host knows which it took.
        if len(segments) > 1 or segments[0].id not in self._overlays:
            return None
        neighbours = self._neighbours_on(port.network)
        if port.mac_address in neighbours.roaming_macs:
            return None
        addresses = tuple(ip for ip in port.fixed_ips if ip.version == 4 and not neighbours.is_in_a_pair(ip))
        return RemotePort(self.vlans.allocations[segments[0].id], port.mac_address, tunnel_ip, addresses)

    def _refresh_peers(self) -> None:
        addresses = filter(None, map(self._tunnel_ip, self.store.hosts)) if self._overlays else ()
        self._peer_keys = self._replace(
            self._peer_keys, {Key(Kind.PEER, str(ip)): Peer(ip) for ip in addresses}
        )

    def _refresh_dhcp(self, network_id: str) -> None:
        servers: dict[Key, Value] = {}
        network = self.store.networks.get(network_id)
        if network and network.admin_state_up and network.wants_dhcp and self.locality.serves_dhcp:
            ports, is_routed = self.store.ports_on(network_id).values(), network.is_routed
            routers = frozenset(
                ip for port in ports if "router" in port.device_owner for ip in port.fixed_ips
            )
            for server in ports:
                if (
                    server.device_owner != DHCP_OWNER
                    or server.host != self.locality.host
                    or not server.fixed_ips
                ):
                    continue
                if segment := self.locality.first_served(network.segments_for(server)):
                    clients = (
                        p for p in ports if not p.device_owner and (p.segment == segment.id or not is_routed)
                    )
                    in_order = tuple(sorted(clients, key=lambda client: client.id))
                    servers[Key(Kind.DHCP, segment.id)] = DhcpSegment(
                        segment.id, network, server, in_order, routers
                    )
        # A segment that moved to another network may have been taken over by that one already.
        own = {key for key in self._dhcp_keys.pop(network_id, ()) if self._dhcp_network(key) == network_id}
        if keys := self._replace(own, servers):
            self._dhcp_keys[network_id] = keys

    def _dhcp_network(self, key: Key) -> str | None:
        value = self.values.get(key)
        return value.network.id if isinstance(value, DhcpSegment) else None

    def _replace(self, old_keys: set[Key], values: Mapping[Key, Value]) -> set[Key]:
        for key in old_keys | values.keys():
            self._set(key, values.get(key))
        return set(values)
