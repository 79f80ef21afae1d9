"""The `bgpvpn` extension."""

import contextlib
import itertools
import logging
import time
from collections.abc import Iterable

from oslo_config import cfg

from dpagent.extensions.api import Flow, L2AgentApi, L2Extension, Section, Timer, View
from dpagent.extensions.builtin.bgpvpn.exports import Attachment, Exports, attach, router_id
from dpagent.extensions.builtin.bgpvpn.forwarding import MOST_FLOOD_VTEPS, Forwarding
from dpagent.extensions.builtin.bgpvpn.routes import Kind, Subject, Table, best
from dpagent.extensions.builtin.bgpvpn.section import Settings, read
from dpagent.extensions.builtin.bgpvpn.speaker_client import SpeakerClient
from dpagent.extensions.builtin.bgpvpn.talk import Desired, News, Peering, Route

LOG = logging.getLogger(__name__)

_STATE_VERSION = 1
_NO_SETTINGS = Settings(0, {}, {})
# The core encodes what a call states on its own loop, so a flood of routes is stated a little at a time,
# with pauses in which ports can be plugged.
_SUBJECTS_PER_TURN = 300
_PAUSE_PER_SECOND_OF_WORK = 5


_DESCRIPTIONS = {
    "local_as": "The hosts' AS number.",
    "peers": "BGP peers, by id.",
    "address": "The peer's address.",
    "remote_as": "The peer's AS number.",
    "port": "The peer's TCP port. The default is 179.",
    "hosts": "The hosts that use this peer. The default is all.",
    "vpns": "VPNs, by id.",
    "network": "The id of the network that it extends.",
    "vni": "Its VXLAN id in the fabric.",
    "route_targets": "For both directions, each as AS:NUMBER or IPV4:NUMBER.",
    "import_targets": "Further route targets, only to import.",
    "export_targets": "Further route targets, only to export.",
    "grace_seconds": "How long forwarding goes on without a session. The default is 120.",
    "route_limit": "The most routes to import from each peer. The default is 20,000.",
}


class Bgpvpn(L2Extension):
    """BGP EVPN, which joins networks to a fabric."""

    descriptions = _DESCRIPTIONS
    options = (cfg.PortOpt("udp_port", default=4789, min=1, help="The VXLAN port of the EVPN fabric."),)

    @classmethod
    def read_section(cls, section: Section) -> Settings:
        return read(section)

    def consume_api(self, api: L2AgentApi) -> None:
        self._api = api
        self._forwarding = Forwarding(api)
        self._speaker = SpeakerClient(api, self._hear, self._lose_speaker)
        self._settings = _NO_SETTINGS
        self._has_section = False
        self._table = Table()
        self._attachments: dict[int, Attachment] = {}
        self._lines: dict[str, dict[str, tuple[str, bool]]] = {}
        # Those whose flows are still to be stated, oldest first.
        self._pending: dict[Subject, None] = {}
        self._is_working = False
        # The routes from an earlier speaker that the present one has yet to repeat.
        self._unconfirmed: set[str] = set()
        self._grace: Timer | None = None
        self._saved = api.load_state()
        if not isinstance(self._saved, dict) or self._saved.get("version") != _STATE_VERSION:
            self._saved = {"version": _STATE_VERSION, "vlans": [], "sequences": []}
        self._exports = Exports(
            {Subject(vni, Kind.MAC, mac): number for vni, mac, number in self._saved["sequences"]}
        )
        # The flows of the last run stay until all routes are known again.
        self._retains_flows = bool(self._saved["vlans"])
        api.set_ready(not self._retains_flows)

    def handle_section(self, section: Settings | None) -> None:
        is_first, self._has_section = not self._has_section, True
        self._settings = section or _NO_SETTINGS
        if is_first and self._retains_flows:
            self._begin_grace()

    def handle_view(self, view: View) -> None:
        found = (attach(vpn, view) for vpn in self._settings.vpns.values())
        old, new = self._attachments, {each.vpn.vni: each for each in found if isinstance(each, Attachment)}
        self._attachments = new
        flows = [
            flow for vni, each in new.items() for flow in self._forwarding.attachment(vni, each.local_vlan)
        ]
        self._forwarding.bridge.set_flows("attachments", [*self._forwarding.common(), *flows] if new else [])
        unchanged = {vni for vni in old.keys() & new.keys() if old[vni].siblings == new[vni].siblings}
        if changed := {*old, *new} - unchanged:
            self._restate(subject for subject in self._table.subjects() if subject.vni in changed)
        if self._retains_flows and any(pair not in self._vlans() for pair in self._saved["vlans"]):
            # The old flows would join a VPN to a VLAN that may now be another network's.
            self._release_flows()
        self._export()

    def _vlans(self) -> list[list[int]]:
        return sorted([vni, each.local_vlan] for vni, each in self._attachments.items())

    def _peerings(self) -> dict[str, Peering]:
        view, local_as, local_ip = self._api.view, self._settings.local_as, str(self._api.view.local_ip)
        return {
            name: Peering(peer.address, peer.port, peer.remote_as, local_as, router_id(view), local_ip)
            for name, peer in self._settings.peers.items()
            if self._attachments and (peer.hosts is None or view.host in peer.hosts)
        }

    def _export(self) -> None:
        exports, settings, held = self._exports, self._settings, self._exports.held
        exports.update(self._attachments, self._api.view, self._table)
        for subject in held ^ exports.held:
            if self._table.about(subject):
                self._state(subject)
        imports = {vni: each.vpn.imports for vni, each in self._attachments.items()}
        peerings = self._peerings()
        self._speaker.configure(
            Desired(peerings, imports, exports.routes, settings.grace_seconds, settings.route_limit)
        )
        if not peerings:
            self._show("peer", {})
            self._show("speaker", {})
            self._unconfirmed = set(self._table.routes)
            self._end_grace()
        self._show_vpns()
        sequences = sorted([mac.vni, mac.value, count] for mac, count in exports.sequences.items() if count)
        state = {"version": _STATE_VERSION, "vlans": self._vlans(), "sequences": sequences}
        if state != self._saved:
            self._saved = state
            # The agent reports a failure, and tries again.
            with contextlib.suppress(OSError):
                self._api.save_state(state)

    def _show(self, topic: str, lines: dict[str, tuple[str, bool]]) -> None:
        old, self._lines[topic] = self._lines.get(topic, {}), lines
        for name in old.keys() - lines.keys():
            self._api.set_status(f"{topic} {name}", None)
        for name, (line, is_problem) in lines.items():
            if name not in old or old[name][0] != line:
                self._api.set_status(f"{topic} {name}", f"{topic} {name}: {line}", is_problem=is_problem)
            if name not in old or old[name][1] != is_problem:
                LOG.info("bgpvpn: %s %s: %s", topic, name, line)

    def _show_vpns(self) -> None:
        lines = {}
        for name, vpn in self._settings.vpns.items():
            found = attach(vpn, self._api.view)
            problems = [found] if isinstance(found, str) else []
            if isinstance(found, Attachment) and not self._peerings():
                problems.append("no peer is given for this host")
            for port, vtep in self._exports.moved.get(vpn.vni, ()):
                problems.append(f"the MAC of port {port} has moved to {vtep}")
            if len(self._flood_vteps(vpn.vni)) > MOST_FLOOD_VTEPS:
                problems.append(f"floods reach only {MOST_FLOOD_VTEPS} of its VTEPs")
            if found:
                line = "; ".join(problems) or f"network {vpn.network} is on vni {vpn.vni}"
                lines[name] = line, bool(problems)
        self._show("vpn", lines)

    def _hear(self, news: News) -> None:
        try:
            if self._peerings():
                self._show("speaker", {})
                self._show("peer", news.peers)
                self._put(news.routes.items())
                if news.is_complete:
                    self._end_grace()
        finally:
            self._restate(())

    def _put(self, routes: Iterable[tuple[str, Route | None]]) -> None:
        subjects = []
        for name, route in routes:
            self._unconfirmed.discard(name)
            subjects += self._table.put(name, route)
        self._restate(subjects)
        if not self._exports.sequences.keys().isdisjoint(subjects):
            self._export()
        elif any(subject.kind is Kind.FLOOD for subject in subjects):
            self._show_vpns()

    def _lose_speaker(self, why: str) -> None:
        self._show("peer", {})
        self._show("speaker", {"process": (f"starting again, since {why}", True)})
        self._unconfirmed = set(self._table.routes)
        self._begin_grace()

    def _begin_grace(self) -> None:
        self._grace = self._grace or self._api.call_later(self._settings.grace_seconds, self._end_grace)

    def _end_grace(self) -> None:
        if self._grace:
            self._grace.cancel()
            self._grace = None
        gone, self._unconfirmed = self._unconfirmed, set()
        if gone or self._retains_flows:
            self._put((name, None) for name in gone)

    def _release_flows(self) -> None:
        self._retains_flows = False
        self._api.set_ready(True)

    def _restate(self, subjects: Iterable[Subject]) -> None:
        self._pending.update(dict.fromkeys(subjects))
        if not self._is_working:
            self._is_working = True
            self._api.call_later(0, self._work)

    def _work(self) -> None:
        began = time.thread_time()
        subjects = list(itertools.islice(self._pending, _SUBJECTS_PER_TURN))
        for subject in subjects:
            self._state(subject)
        for subject in subjects:
            del self._pending[subject]
        if len(self._pending) < _SUBJECTS_PER_TURN:
            self._speaker.may_read.set()
        if subjects:
            self._api.call_later((time.thread_time() - began) * _PAUSE_PER_SECOND_OF_WORK, self._work)
            return
        self._is_working = False
        if self._retains_flows and not self._grace:
            self._release_flows()

    def _state(self, subject: Subject) -> None:
        self._forwarding.bridge.set_flows(" ".join(map(str, subject)), self._flows(subject))

    def _flood_vteps(self, vni: int) -> list[str]:
        siblings = self._attachments[vni].siblings if vni in self._attachments else frozenset()
        return sorted({route.vtep for route in self._table.about(Subject(vni, Kind.FLOOD))} - siblings)

    def _flows(self, subject: Subject) -> list[Flow]:
        (vni, kind, value), forwarding = subject, self._forwarding
        if vni not in self._attachments or subject in self._exports.held:
            return []
        siblings = self._attachments[vni].siblings
        if kind is Kind.FLOOD:
            vteps = self._flood_vteps(vni)
            return [forwarding.flood(vni, vteps[:MOST_FLOOD_VTEPS])] if vteps else []
        if kind is Kind.VTEP:
            may_send = self._table.has_sender(subject) and value not in siblings
            return [forwarding.sender(vni, value)] if may_send else []
        route = best(self._table.about(subject))
        if route is None or route.mac is None or route.vtep in siblings:
            return []
        if kind is Kind.MAC:
            return [forwarding.mac(vni, value, route.vtep)]
        return [forwarding.address(vni, value, route.mac)]
