"""Local ports: which pass traffic, why the others don't, and port security."""

import dataclasses
from collections.abc import Iterable
from itertools import chain

from dpagent.features.base import Feature, FeatureSettings, TraceStep, Visit
from dpagent.features.limits import GroupSizes
from dpagent.model.ids import Exhausted
from dpagent.model.locality import Plug
from dpagent.model.resources import AGENT_GATEWAY_OWNER, Port, Segment
from dpagent.model.share import (
    ACTIVE,
    BEING_WIRED,
    Attachment,
    Audience,
    Filtering,
    Key,
    Kind,
    LocalPort,
    PortState,
    Verdict,
)
from dpagent.model.view import SUBPORT_NUMBERS, Changed, HostView
from dpagent.model.vlans import LOCAL_VLANS
from dpagent.ovs.flow import Flow
from dpagent.ovs.pipeline import classify, drops, firewall, forwarding, layout, multicast, spoofing

_NO_VLAN_LEFT = Verdict(PortState.ERROR, f"this host already has {len(LOCAL_VLANS)} segments in use")
_CHECKS = layout.CLASSIFY, layout.SOURCE_ADDRESS, layout.ADVERTS, layout.SENDER, layout.SENDER_MAC


class Ports(Feature[LocalPort]):
    kind = Kind.PORT
    tables = (*_CHECKS, layout.OWN_MACS, layout.LEARN, layout.DROPS)

    def __init__(self, view: HostView, settings: FeatureSettings) -> None:
        super().__init__(view, settings)
        self._sizes = GroupSizes(view.store)

    def stale(self, changed: Changed) -> Iterable[str]:
        resized = self._sizes.refresh(changed.security_groups)
        return changed.ports.union(*map(self.view.store.ports_in, resized))

    def value(self, name: str) -> LocalPort | None:
        view = self.view
        outcome = self._decide(view.store.ports.get(name), view.plug_of(name))
        if name in view.subport_numbers.allocations and name not in view.store.parents:
            view.subport_numbers.release(name)
        if isinstance(outcome, LocalPort):
            view.set_verdict(name, ACTIVE)
            return outcome
        view.profiles.hold(name, ())
        view.set_verdict(name, outcome)
        return None

    def _decide(self, port: Port | None, plug: Plug | None) -> LocalPort | Verdict | None:
        """The port as it runs here, or why it doesn't, or None if it is no concern of this host."""
        locality, blocked = self.view.locality, self.view.blocked
        if port is None:
            return plug and Verdict(
                PortState.UNKNOWN, f"interface {plug.name} carries an id that is not in the model"
            )
        # Whoever runs a router or a DHCP server here may plug its port before it is bound.
        if locality.host not in (port.host, *port.other_hosts) and not (plug and port.device_owner):
            return plug and Verdict(
                PortState.ELSEWHERE, f"it is bound to {f'host {port.host}' if port.host else 'no host'}"
            )
        # The routers' own ports on the external network stand in for it.
        if port.device_owner == AGENT_GATEWAY_OWNER and not plug:
            return None
        if port.problem:
            return Verdict(PortState.ERROR, port.problem)
        network = self.view.store.networks[port.network]
        candidates = network.segments_for(port)
        segment = locality.first_served(candidates)
        if segment is None:
            problems = dict.fromkeys(str(locality.uplink(each).problem) for each in candidates)
            return Verdict(PortState.UNSERVED, "; ".join(problems))
        if not port.admin_state_up:
            return Verdict(PortState.DOWN, "its admin_state_up is false")
        if not network.admin_state_up:
            return Verdict(PortState.DOWN, f"admin_state_up of network {network.id} is false")
        place = self.view.store.parents.get(port.id)
        if plug is None:
            whose = f"{place.port_id}, its parent's" if place else port.id
            return Verdict(PortState.WAITING, f"no interface on the integration bridge has iface-id={whose}")
        # Nova makes a migrating guest's device only after it has heard that the port is ready.
        ofport = plug.ofport or (plug.reserved_ofport if port.is_arriving_at(locality.host) else None)
        if ofport is None:
            detail = f": {plug.problem}" if plug.problem else " yet"
            return Verdict(PortState.WAITING, f"interface {plug.name} has no ofport{detail}")
        if not locality.enforces_groups:
            port = dataclasses.replace(port, security_groups=None)
        if excess := self._sizes.excess(port.security_groups or ()):
            return Verdict(PortState.ERROR, excess)
        if blocked:
            needed = [Key(Kind.GROUP, group) for group in port.security_groups or ()]
            for key in (Key(Kind.PORT, port.id), Key(Kind.SEGMENT, segment.id), *needed):
                if key in blocked:
                    return Verdict(PortState.ERROR, blocked[key])
        if port.sub_ports and network.vlan_transparent:
            return Verdict(PortState.ERROR, "a trunk's parent can't be on a VLAN-transparent network")
        if not place:
            # A port that owns its interface is numbered after it. That is unique, and outlives the agent.
            return self._wire(port, segment, plug, ofport, Attachment(ofport, None, bool(port.sub_ports)))
        try:
            number = self.view.subport_numbers.take(port.id)
        except Exhausted:
            return Verdict(PortState.ERROR, f"this host already has {len(SUBPORT_NUMBERS):,} subports")
        return self._wire(port, segment, plug, number, Attachment(ofport, place.segmentation_id, True))

    def _wire(
        self, port: Port, segment: Segment, plug: Plug, number: int, attachment: Attachment
    ) -> LocalPort | Verdict:
        view, place = self.view, self.view.store.parents.get(port.id)
        vlan = self.require_segment(port.id, segment.id)
        if vlan is None:
            return _NO_VLAN_LEFT if Key(self.kind, port.id) in view.vlans.refused else BEING_WIRED
        if port.security_groups is None:
            filtering = Filtering.NONE
            # The agent's own servers never send from another MAC.
            open_to_any_mac = not port.port_security_enabled and not port.device_owner
            audience = Audience.PROMISCUOUS if open_to_any_mac else Audience.UNFILTERED
        elif port.security_groups:
            stateful = view.store.security_groups[port.security_groups[0]].stateful
            filtering, audience = Filtering.STATEFUL if stateful else Filtering.STATELESS, Audience.FILTERED
        else:
            filtering, audience = Filtering.CLOSED, Audience.CLOSED
        roaming = frozenset(filter(view.neighbours_on(port.network).roaming_macs.__contains__, port.macs))
        groups = ",".join(port.security_groups or ())
        view.profiles.hold(port.id, [groups] if groups else ())
        return LocalPort(
            port,
            segment.id,
            number,
            attachment,
            vlan,
            filtering,
            audience,
            view.profiles.numbers.get(groups, 0),
            roaming,
            plug.row_id,
            view.store.networks[port.network].vlan_transparent,
            place.port_id if place else None,
        )

    def base_flows(self) -> Iterable[Flow]:
        return chain(classify.base(), spoofing.base(self.settings.has_firewall))

    def flows(self, value: LocalPort) -> Iterable[Flow]:
        stages = [classify.admit, spoofing.own_addresses, firewall.policy, forwarding.locate]
        stages += [multicast.listen_to] if self.settings.snooping and not value.port.device_owner else []
        counters = drops.counters(value, by_cause=self.settings.counts_drops_by_cause)
        return chain(*(stage(value) for stage in stages), counters)

    def describe(self, visit: Visit) -> TraceStep | None:
        if not visit.is_drop or visit.hit.table not in (table.number for table in _CHECKS):
            return None
        remedy = "a port with port security may not answer DHCP, nor send from an address that is not its own"
        return TraceStep("port security", f"port {visit.port.id} may not send this", True, remedy)
