"""Taking a frame across the real switch: to a local port, to another host, or to its end."""

import asyncio

from dpagent.agent.explain.trace import endpoints, outside, stages
from dpagent.agent.explain.trace.exits import Exits, listed, sort_exits
from dpagent.agent.explain.trace.frame import OUTSIDERS_MAC, STRANGERS_MAC, Frame
from dpagent.agent.explain.trace.neighbours import Link
from dpagent.agent.explain.trace.story import End, Onward, Outcome, Story, dropped, forwarded, unknown
from dpagent.common.errors import BadInput, Failure
from dpagent.common.text import quote
from dpagent.features.base import TraceStep
from dpagent.model.resources import Port
from dpagent.model.share import Attachment
from dpagent.ovs import trace
from dpagent.ovs.pipeline.classify import uplink_vlan

_STAGE = "delivery"


async def cross(story: Story, frame: Frame) -> tuple[Port, Frame]:
    """Returns the local port that takes the frame, and the frame as it is then. Otherwise the trace ends."""
    if found := story.store.find_segment(frame.segment_id):
        return await _Crossing(story, frame, Link(story, frame, *found)).run()
    if story.has_whole_model:
        raise BadInput(f"--arriving: this host's model has no segment {quote(frame.segment_id)}")
    text = f"this host has nothing on segment {frame.segment_id}"
    onward = story.question.carrying_on(frame._replace(tried=(*frame.tried, story.host)))
    raise unknown("arrival", text, Onward(None, onward))


class _Crossing:
    def __init__(self, story: Story, frame: Frame, link: Link) -> None:
        self._story = story
        self._frame = frame
        self._link = link
        self._receiver = link.receiver()

    async def run(self) -> tuple[Port, Frame]:
        story, frame = self._story, self._frame
        bridge, arrival = self._from_port(frame.sender) if frame.sender else self._from_uplink()
        told, exits = await self._ask(bridge, arrival)
        # A copy may be dropped while the frame itself goes on.
        drop = next((step for step in reversed(told) if step.is_drop), None)
        story.steps += (step for step in told if not step.is_drop)
        if self._receiver.is_everyone and (places := [*map(story.port, exits.ports), *exits.uplinks]):
            raise forwarded(_STAGE, f"it is flooded to {listed(places)}")
        refusal = None
        for port_id, out in exits.ports.items():
            port = story.store.ports.get(port_id)
            is_meant = port and (port in self._receiver.ports or out.macs[1] in port.macs)
            if port and is_meant and not (refusal := endpoints.refusal(story, port, frame.packet)):
                return port, self._deliver(port, exits)
        if out_of_host := exits.uplink:
            self._leave(out_of_host, exits, refusal)
        raise self._stuck(told, exits, drop, refusal)

    def _from_port(self, port_id: str) -> tuple[str, list[str]]:
        story, frame = self._story, self._frame
        if (obstacle := story.obstacle(port_id)) or not (local := story.agent.ports.committed.get(port_id)):
            raise dropped("port", obstacle or f"{story.port(port_id)} is not wired")
        via = "" if frame.next_hop == frame.packet.destination else f", by way of {frame.next_hop}"
        story.tell("port", f"{story.port(port_id)} sends it on segment {frame.segment_id}{via}")
        return story.agent.settings.switch.integration_bridge, trace.from_interface(local.attachment)

    def _from_uplink(self) -> tuple[str, list[str]]:
        story, frame, receiver, segment = self._story, self._frame, self._receiver, self._link.segment
        switch, local = story.agent.settings.switch, story.view.local_segments.get(segment.id)
        if story.host not in receiver.hosts:
            raise self._not_taken(
                f"it is for {receiver.words}" + (", on another host" if receiver.hosts else "")
            )
        if not (local and local.uplink.ofport and receiver.mac):
            unserved = story.view.locality.uplink(segment).problem
            raise self._not_taken(unserved or self._obstacle() or f"segment {segment.id} is not in use here")
        if not (path := local.uplink.tunnel):
            if outage := story.outage(segment.physical_network):
                raise self._not_taken(outage)
            story.tell(
                "arrival", f"it comes in from physnet {segment.physical_network}, on segment {segment.id}"
            )
            arrival = Attachment(local.uplink.ofport, uplink_vlan(local))
            return switch.integration_bridge, trace.from_interface(arrival)
        own = story.view.locality.local_ip
        if not (frame.peer and own and frame.peer.version == own.version):
            raise BadInput(f"--arriving needs the peer whose tunnel brings segment {quote(segment.id)} here")
        way = f"the {segment.network_type} tunnel from {frame.peer}"
        story.tell("arrival", f"it comes in by {way}, on segment {segment.id}")
        return switch.tunnel_bridge, trace.from_tunnel(
            path.tunnel, segment.segmentation_id or 0, frame.peer, own
        )

    async def _ask(self, bridge: str, arrival: list[str]) -> tuple[list[TraceStep], Exits]:
        agent, frame = self._story.agent, self._frame
        channel = agent.dataplane.bridges[bridge].channel
        if not channel or channel.closed_because:
            raise unknown("switch", f"bridge {bridge} does not answer")
        macs = frame.source_mac, self._receiver.mac or STRANGERS_MAC
        try:
            text = await asyncio.to_thread(
                trace.ask,
                agent.settings.switch.rundir,
                channel.switch_pid,
                bridge,
                arrival,
                macs,
                frame.packet,
            )
        except OSError as error:
            raise Failure(f"can't ask the switch: {error.strerror}") from None
        hits, outputs = trace.parse(text)
        exits = sort_exits(self._story, self._link.segment, hits, outputs)
        return list(stages.steps(hits, agent, frame.packet)), exits

    def _deliver(self, port: Port, exits: Exits) -> Frame:
        story, out = self._story, exits.ports[port.id]
        packet = out.rewritten(self._frame.packet)
        text = f"it is delivered to {story.port(port.id)}"
        if place := story.store.parents.get(port.id):
            text += f", under VLAN tag {place.segmentation_id} of {story.port(place.port_id)}"
        if packet != story.packet and not endpoints.router_with(story, port):
            text += f", as {packet}"
        if copies := [story.port(each) for each in exits.ports if each != port.id] + exits.others:
            text += f", and also to {listed(copies)}"
        story.tell(_STAGE, text)
        return self._frame._replace(packet=packet, source_mac=out.macs[0], destination_mac=out.macs[1])

    def _leave(self, out: trace.Exit, exits: Exits, refusal: str | None) -> None:
        """Ends the trace, unless no host that may take the frame gets it."""
        story, receiver = self._story, self._receiver
        if outage := story.outage(self._link.segment.physical_network):
            raise dropped(_STAGE, outage)
        source_mac, mac = out.macs
        if mac != (receiver.mac or STRANGERS_MAC):
            receiver = self._receiver = self._link.with_mac(mac)
            story.tell("switch", f"it is addressed anew, to {receiver.words}")
        hosts = [
            each for each in receiver.hosts if each != story.host and (exits.physnet or each in exits.peers)
        ]
        reaches_one = not exits.physnet and len(exits.peers) == 1
        if not (hosts or receiver.is_sure) and reaches_one:
            hosts = list(exits.peers)
        frame = self._frame._replace(
            packet=out.rewritten(self._frame.packet),
            source_mac=source_mac,
            # The next host finds any other by itself: a broadcast's, or its own for floating IPs.
            destination_mac=mac if any(mac in port.macs and port.host for port in receiver.ports) else None,
            peer=None if exits.physnet else story.view.locality.local_ip,
            tried=self._as_tried() if exits.physnet else () if reaches_one else (story.host,),
        )
        translated = "" if frame.packet == story.packet else f" as {frame.packet},"
        text = f"it leaves by {listed(exits.uplinks)},{translated} for {receiver.words}"
        if hosts or not receiver.is_sure:
            if refusal:
                story.tell(_STAGE, refusal)
            is_expected, forecast = endpoints.forecast(story, receiver, frame.packet)
            raise End(
                Outcome.FORWARDED if is_expected else Outcome.UNKNOWN,
                TraceStep(_STAGE, text + forecast),
                Onward(hosts[0] if hosts else None, story.question.carrying_on(frame)),
            )
        if exits.physnet and not receiver.ports:
            raise self._outside(text, frame)

    def _as_tried(self) -> tuple[str, ...]:
        """This host, unless it has only pointed elsewhere: then it may yet turn out to be the one."""
        host, receiver = self._story.host, self._receiver
        return () if receiver.ports and receiver.is_sure and host not in receiver.hosts else (host,)

    def _outside(self, text: str, frame: Frame) -> End:
        """For a frame on a physnet that is for nothing in the model."""
        if frame.next_hop != frame.packet.destination and (onward := outside.way_back(self._story, frame)):
            return unknown(_STAGE, f"{text}; a router outside must bring it back in", onward)
        if frame.packet.is_dhcp_request and self._receiver.mac:
            return unknown(_STAGE, f"{text}; the model has none there, so only a machine outside can answer")
        if frame.next_hop == frame.packet.destination and (doubt := self._link.doubt()):
            return unknown(_STAGE, f"{text}; it may be a machine outside, but {doubt}")
        return forwarded(_STAGE, f"{text}; a machine outside must take it")

    def _obstacle(self) -> str | None:
        story = self._story
        here = (port for port in self._receiver.ports if port.host == story.host or port.other_hosts)
        refusals = (endpoints.refusal(story, port, self._frame.packet) for port in here)
        return next(filter(None, refusals), None) if story.host in self._receiver.hosts else None

    def _stuck(self, told: list[TraceStep], exits: Exits, drop: TraceStep | None, refusal: str | None) -> End:
        story, frame, receiver = self._story, self._frame, self._receiver
        if drop and (story.host in receiver.hosts or not exits.uplink):
            return End(Outcome.DROPPED, drop)
        if obstacle := refusal or self._obstacle():
            return self._not_taken(obstacle)
        if exits.others and not receiver.ports:
            return unknown(_STAGE, f"it leaves by {listed(exits.others)}, for {receiver.words}")
        if extension := next((step.stage for step in reversed(told) if step.is_an_extensions), None):
            places = listed([*map(story.port, exits.ports), *exits.uplinks, *exits.others]) or "no port"
            return unknown(_STAGE, f"{extension} has taken it off its way, to {places}")
        if story.host in receiver.hosts or receiver.is_everyone:
            return self._not_taken(f"the switch does not send it to {receiver.words}")
        if receiver.hosts and receiver.ports:
            where = f"host {receiver.hosts[0]}, where {receiver.words} is"
            return dropped(_STAGE, f"nothing leads from segment {frame.segment_id} to {where}")
        return self._nobody()

    def _not_taken(self, why: str) -> End:
        """Another host may have got the frame too."""
        story, frame, receiver = self._story, self._frame, self._receiver
        tried = (*frame.tried, *self._as_tried())
        if not frame.sender and (frame.tried or not frame.peer or story.host not in receiver.hosts):
            rest = [host for host in receiver.hosts if host not in tried]
            if rest or not receiver.is_sure:
                onward = story.question.carrying_on(frame._replace(tried=tried))
                return unknown(_STAGE, why, Onward(rest[0] if rest else None, onward))
        if not (receiver.ports or receiver.is_everyone) and frame.source_mac != OUTSIDERS_MAC:
            return self._outside(why, frame) if self._link.segment.physical_network else self._nobody()
        if not receiver.hosts or not receiver.ports:
            return self._nobody()
        others = [host for host in receiver.hosts if host in tried and host != story.host]
        return dropped(
            _STAGE, why + (f"; host {', '.join(others)} does not take it either" if others else "")
        )

    def _nobody(self) -> End:
        frame, receiver, segment = self._frame, self._receiver, self._link.segment
        if receiver.ports:
            return dropped(_STAGE, f"it is for {receiver.words}, which is bound to no host")
        if frame.packet.is_dhcp_request and receiver.mac:
            if self._link.has_open_guests:
                text = f"segment {segment.id} has no DHCP server, unless a guest without port security is one"
                return unknown("DHCP", text)
            remedy = (
                "give the subnet dhcp_servers" if self._story.has_whole_model else "enable DHCP on the subnet"
            )
            return dropped("DHCP", f"segment {segment.id} has no DHCP server on any host", remedy)
        if doubt := self._link.doubt():
            return unknown("neighbour", doubt)
        return dropped(_STAGE, f"it is for {receiver.words}")
