"""Following a packet through the real switch, and through this host's routers."""

import asyncio
from collections.abc import Iterator
from typing import Any, NamedTuple

from dpagent.agent.agent import Agent
from dpagent.agent.explain.stages import steps
from dpagent.common.errors import BadInput, Failure
from dpagent.common.text import quote, suggestion
from dpagent.features.base import TraceStep
from dpagent.features.firewall_words import allowing, refusal
from dpagent.l3 import simulate
from dpagent.l3.router import HostedRouter
from dpagent.model import protocols, values
from dpagent.model.packet import ECHO_REQUEST, Packet
from dpagent.model.resources import Address, Direction, Port
from dpagent.model.share import PortState
from dpagent.ovs import trace
from dpagent.ovs.flow import Role
from dpagent.ovs.inventory import MADE_FOR
from dpagent.privileged.router import CORE_TABLE

# For a neighbour that the model does not know.
_SOME_MAC = "02:ff:ff:ff:ff:fe"
_MOST_ROUTERS = 4


async def answer(agent: Agent, sender: str, to: str, protocol: str, port: int) -> dict[str, Any]:
    ports = agent.view.store.ports
    if sender not in ports and sender not in agent.view.verdicts:
        raise BadInput(
            f"--from {quote(sender)} is not a port; {suggestion(sender, ports, 'dpagent status lists them')}"
        )
    try:
        destination = (
            ports[to].fixed_ips[0] if to in ports and ports[to].fixed_ips else values.unicast_address(to)
        )
    except ValueError as error:
        raise BadInput(f"--to {quote(to)} {error}") from None
    tracer, packet = _Tracer(agent), None
    if obstacle := tracer.obstacle(sender):
        tracer.steps.append(TraceStep("port", obstacle, True))
    else:
        number = (
            protocols.ICMP_OF_VERSION[destination.version]
            if protocol == "icmp"
            else protocols.BY_NAME[protocol]
        )
        source = _source(agent, ports[sender], destination)
        packet = Packet(
            source, destination, number, ECHO_REQUEST[destination.version] if protocol == "icmp" else port
        )
        await tracer.follow(ports[sender], packet)
    last = tracer.steps[-1]
    return {
        "packet": packet and str(packet),
        "verdict": "dropped" if last.is_drop else "forwarded",
        "reason": last.text,
        "remedy": last.remedy,
        "steps": [{"stage": step.stage, "text": step.text} for step in tracer.steps],
    }


def _source(agent: Agent, port: Port, destination: Address) -> Address:
    network = agent.view.store.networks[port.network]
    own = [ip for ip in port.fixed_ips if ip.version == destination.version]
    if not own:
        raise BadInput(f"port {quote(port.id)} has no IPv{destination.version} address to send from")
    return next((ip for ip in own if network.subnet_of(ip) is network.subnet_of(destination)), own[0])


class _WayOut(NamedTuple):
    words: str
    # Set if it is a local port.
    port_id: str | None = None
    is_an_extensions: bool = False


class _Tracer:
    def __init__(self, agent: Agent) -> None:
        self.steps: list[TraceStep] = []
        self._agent = agent
        self._store = agent.view.store

    def obstacle(self, port_id: str) -> str | None:
        if port_id not in self._agent.view.verdicts:
            return f"port {port_id} is on host {self._store.ports[port_id].host or 'none'}; trace it there"
        state, reason = self._agent.snapshot().verdict(port_id)
        return None if state is PortState.ACTIVE else f"port {port_id} is {state}: {reason}"

    async def follow(self, sender: Port, packet: Packet) -> None:
        next_hop = self._guests_next_hop(sender, packet)
        for _ in range(_MOST_ROUTERS):
            if next_hop is None or not (receiver := await self._cross_switch(sender, packet, next_hop)):
                return
            routers = self._agent.namespaces.l3.resources.values()
            router = next((each for each in routers if receiver.id in each.devices()), None)
            if not router or not (onward := self._cross_router(router, receiver.id, packet)):
                return
            sender, packet, next_hop = onward
        self.steps.append(
            TraceStep("router", f"it has met {_MOST_ROUTERS} routers, so their routes may loop", True)
        )

    def _guests_next_hop(self, port: Port, packet: Packet) -> Address | None:
        network = self._store.networks[port.network]
        own, theirs = network.subnet_of(packet.source), network.subnet_of(packet.destination)
        if own is None or (theirs and theirs.segment == own.segment):
            return packet.destination
        routes = [route for route in own.host_routes if packet.destination in route.destination]
        if (
            next_hop := max(routes, key=lambda route: route.destination.prefixlen).nexthop
            if routes
            else own.gateway_ip
        ):
            return next_hop
        text = f"{packet.destination} is not on network {network.id}, and subnet {own.id} has no route to it"
        self.steps.append(TraceStep("guest", text, True, "give the subnet a gateway_ip, and a router"))
        return None

    def _neighbour(self, network_id: str, address: Address) -> Port | None:
        ports = self._store.ports_on(network_id).values()
        floating = (
            self._store.ports.get(router.gateway or "")
            for router in self._store.routers.values()
            if any(each.address == address for each in router.floating_ips)
        )
        added = (
            self._store.ports.get(port.id)
            for router in self._agent.namespaces.l3.resources.values()
            if router.applied and router.result
            for port in router.applied.ports
            if f"{address}/{address.max_prefixlen}" in router.result.rendering.addresses[port.device]
        )
        owners = [port for port in ports if address in port.fixed_ips]
        owners += [port for port in (*floating, *added) if port and port.network == network_id]
        return owners[0] if owners else None

    async def _cross_switch(self, sender: Port, packet: Packet, next_hop: Address) -> Port | None:
        """Returns the local port that it is delivered to."""
        agent, switch = self._agent, self._agent.settings.switch
        receiver = self._neighbour(sender.network, next_hop)
        if receiver is sender:
            self.steps.append(TraceStep("port", f"{next_hop} is port {sender.id}'s own address"))
            return None
        channel = agent.dataplane.bridges[switch.integration_bridge].channel
        local = agent.ports.committed.get(sender.id)
        if not channel or channel.closed_because or not local:
            self.steps.append(
                TraceStep("port", self.obstacle(sender.id) or "the switch does not answer", True)
            )
            return None
        macs = sender.mac_address, receiver.mac_address if receiver else _SOME_MAC
        via = "" if next_hop == packet.destination else f", by way of {next_hop}"
        self.steps.append(TraceStep("port", f"port {sender.id} sends it on segment {local.segment_id}{via}"))
        try:
            text = await asyncio.to_thread(
                trace.ask,
                switch.rundir,
                channel.switch_pid,
                switch.integration_bridge,
                local.attachment,
                macs,
                packet,
            )
        except OSError as error:
            raise Failure(f"can't ask the switch: {error.strerror}") from None
        hits, exits = trace.parse(text)
        told = list(steps(hits, agent, packet))
        return self._conclude(told, list(self._ways_out(exits)), receiver, packet, next_hop)

    def _ways_out(self, exits: list[trace.Exit]) -> Iterator[_WayOut]:
        agent = self._agent
        rows = {(row.bridge, row.ofport): row for row in agent.inventory.interfaces.values()}
        physnets = {bridge: physnet for physnet, bridge in agent.settings.switch.bridge_mappings.items()}
        hosts = {str(host.tunnel_ip): host.id for host in self._store.hosts.values()}
        has_left = False
        for each in exits:
            row, bridge = rows.get((each.bridge, each.ofport)), agent.dataplane.bridges.get(each.bridge)
            if row and (port_id := agent.inventory.port_id(row)):
                yield _WayOut(f"port {port_id}", port_id)
            elif row and "remote_ip" in row.options:
                has_left = True
                whose = f" of extension {row.external_ids[MADE_FOR]}" if MADE_FOR in row.external_ids else ""
                peer = f"{hosts.get(each.peer or '', 'a host')} ({each.peer})"
                yield _WayOut(f"the {row.type} tunnel{whose} to {peer}", is_an_extensions=bool(whose))
            # The userspace switch goes on to show a tunnel's own packet on the underlay.
            elif (
                bridge and bridge.role is Role.PHYSICAL and not has_left and not (row and row.type == "patch")
            ):
                yield _WayOut(f"physnet {physnets[each.bridge]} (bridge {each.bridge})")

    def _conclude(
        self,
        told: list[TraceStep],
        ways: list[_WayOut],
        receiver: Port | None,
        packet: Packet,
        next_hop: Address,
    ) -> Port | None:
        is_here = (
            receiver is not None
            and receiver.id in self._agent.view.verdicts
            and receiver.host == self._agent.settings.host
        )
        drop = next((step for step in reversed(told) if step.is_drop), None)
        is_steered = any(step.is_an_extensions and not step.is_drop for step in told)
        places = list(dict.fromkeys(way.words for way in ways))
        if receiver and any(way.port_id == receiver.id for way in ways):
            copies = dict.fromkeys(way.words for way in ways if way.port_id != receiver.id)
            also = f", and also to {', '.join(copies)}" if copies else ""
            self.steps += [*told, TraceStep("delivery", f"it is delivered to port {receiver.id}{also}")]
            return receiver
        if receiver and not is_here and not is_steered:
            places = list(dict.fromkeys(way.words for way in ways if way.port_id is None))
        # A copy may be dropped while the packet itself goes on.
        has_left = not is_here and any(not (way.port_id or way.is_an_extensions) for way in ways)
        if drop and not has_left:
            self.steps += [*(step for step in told if step is not drop), drop]
        elif receiver and is_here and (obstacle := self.obstacle(receiver.id)):
            self.steps += [*told, TraceStep("delivery", obstacle, True)]
        elif not places:
            whose = (
                f"host {receiver.host}, where port {receiver.id} is"
                if receiver
                else f"{next_hop}, which no port has"
            )
            self.steps += [*told, TraceStep("delivery", f"nothing leads from this segment to {whose}", True)]
        else:
            self.steps += [
                *told,
                TraceStep("delivery", f"it leaves by {', '.join(places)}{self._forecast(receiver, packet)}"),
            ]
        return None

    def _forecast(self, receiver: Port | None, packet: Packet) -> str:
        if receiver is None:
            return "; no port of the model has that address"
        if receiver.security_groups is None or receiver.host == self._agent.settings.host:
            return f", for port {receiver.id}"
        if allowing(self._store, receiver.security_groups, Direction.INGRESS, packet):
            return f", for port {receiver.id}, whose groups allow it"
        refused = refusal(receiver, Direction.INGRESS, packet)
        return f". Host {receiver.host} will drop it: {refused.text}; {refused.remedy}"

    def _cross_router(
        self, router: HostedRouter, port_id: str, packet: Packet
    ) -> tuple[Port, Packet, Address] | None:
        if not (router.applied and router.result):
            self.steps.append(TraceStep("router", "its namespace is being set up", True))
            return None
        stage, ports = f"router {router.applied.id}", {port.device: port.id for port in router.applied.ports}
        in_device = next(device for device, name in ports.items() if name == port_id)
        passage = simulate.route(router.result.rendering, in_device, packet)
        for act in passage.acts:
            who = "it" if act.table == CORE_TABLE else f"extension {act.table.removeprefix(f'{CORE_TABLE}-')}"
            if act.kind in ("dnat", "snat"):
                end = "destination" if act.kind == "dnat" else "source"
                self.steps.append(
                    TraceStep(stage, f"{who} translates the {end} to {getattr(passage.packet, end)}")
                )
            else:
                text = (
                    router.result.hold or f"{who} {act.kind}s it, by rule {act.rule} of its chain {act.chain}"
                )
                self.steps.append(TraceStep(stage, text, True))
                return None
        if passage.is_local:
            self.steps.append(TraceStep(stage, "it is for the router itself"))
        elif not (passage.device and passage.next_hop):
            self.steps.append(
                TraceStep(
                    stage,
                    f"it has no route to {passage.packet.destination}",
                    True,
                    "give it a gateway or a route",
                )
            )
        else:
            return self._store.ports[ports[passage.device]], passage.packet, passage.next_hop
        return None
