"""Taking a packet through a router's namespace, by its rules and routes once they are seen to be in place."""

import asyncio
from functools import partial

from dpagent.agent.explain.trace.frame import MOST_ROUTERS, Frame
from dpagent.agent.explain.trace.neighbours import is_broadcast
from dpagent.agent.explain.trace.question import address_or_none
from dpagent.agent.explain.trace.story import End, Story, dropped, forwarded, unknown
from dpagent.common.errors import Failure, explain
from dpagent.host.worker import off_loop
from dpagent.l3 import simulate
from dpagent.l3.namespace import Result
from dpagent.l3.router import HostedRouter
from dpagent.model.packet import Packet
from dpagent.privileged.router import CORE_TABLE

_SECONDS_TO_READ = 30


async def cross(
    story: Story, router: HostedRouter, in_port: str | None, packet: Packet, passed: int
) -> Frame:
    """With no `in_port`, the router sends the packet itself. `passed` counts the routers before it."""
    stage = router.name
    if passed >= MOST_ROUTERS:
        raise unknown(stage, f"it has passed {MOST_ROUTERS} routers, so their routes probably loop")
    await _check(router)
    if not (router.applied and (result := router.result)):
        raise dropped(stage, router.reason or "its namespace is being set up")
    ports = {port.device: story.store.ports.get(port.id) for port in router.applied.ports}
    in_device = next((device for device, port in ports.items() if port and port.id == in_port), None)
    if in_port and not in_device:
        raise dropped(stage, "it routes nothing from that port")
    passage = simulate.route(result.rendering, in_device, packet, partial(_choose, story, stage))
    own = simulate.own_addresses(result.rendering).values()
    if in_port and packet.source.version == 4 and any(packet.source in each for each in own):
        raise dropped(stage, f"the source, {packet.source}, is the router's own address")
    _tell_acts(story, stage, result, packet, passage)
    routed = passage.packet
    if passage.is_local:
        raise forwarded(stage, "it is for the router itself")
    if not passage.way or not (port := ports[passage.way.device]):
        raise _without_route(stage, result, routed)
    if in_port and (
        routed.source.is_unspecified or (routed.source.version == 6 and routed.source.is_link_local)
    ):
        raise dropped(stage, f"it routes nothing from {routed.source}")
    if in_port and is_broadcast(story.store.networks[port.network], routed.destination):
        raise dropped(stage, "it does not forward broadcasts")
    if not (local := story.agent.ports.committed.get(port.id)):
        raise dropped(stage, story.obstacle(port.id) or f"{story.port(port.id)} is not wired")
    hop = passage.way.next_hop
    return Frame(routed, local.segment_id, hop, port.mac_address, sender=port.id, routers_passed=passed + 1)


async def _check(router: HostedRouter) -> None:
    namespace = router.namespace
    try:
        reading = off_loop(lambda: list(namespace.differences(with_extras=True)))
        found = [
            each for each in await asyncio.wait_for(reading, _SECONDS_TO_READ) if each != namespace.unsaved
        ]
    except (Failure, OSError) as error:
        raise unknown(router.name, f"its namespace can't be read: {explain(error)}") from None
    if found and not router.is_settled:
        raise unknown(router.name, f"its namespace is being changed ({found[0]}); try again")
    if found:
        text = f"its namespace is not as it should be ({found[0]}); 'dpagent verify --repair' mends that"
        raise unknown(router.name, text)


def _choose(story: Story, stage: str, ways: list[simulate.Way]) -> simulate.Way:
    port = story.store.ports.get(story.via or "")
    named = port.fixed_ips if port else ()
    for way in ways:
        if way.next_hop in named or way.next_hop == address_or_none(story.question.via or ""):
            return way
    hops = " and ".join(str(way.next_hop) for way in ways)
    raise unknown(stage, f"the kernel spreads such packets over the next hops {hops}; name one with --via")


def _tell_acts(story: Story, stage: str, result: Result, packet: Packet, passage: simulate.Passage) -> None:
    routed = passage.packet
    for act in passage.acts:
        who = "it" if act.table == CORE_TABLE else f"extension {act.table.removeprefix(f'{CORE_TABLE}-')}"
        if act.kind == "dnat":
            port = "" if routed.port == packet.port else f", port {routed.port}"
            story.tell(stage, f"{who} translates the destination to {routed.destination}{port}")
        elif act.kind == "snat":
            story.tell(stage, f"{who} translates the source to {routed.source}")
        else:
            raise dropped(
                stage, result.hold or f"{who} {act.kind}s it, by rule {act.rule} of its chain {act.chain}"
            )


def _without_route(stage: str, result: Result, packet: Packet) -> End:
    if packet.destination.version == 6 and any(
        each.accepts_adverts for each in result.rendering.network.devices
    ):
        text = f"the model gives it no route to {packet.destination}, but a router outside may advertise one"
        return unknown(stage, text)
    return dropped(stage, f"it has no route to {packet.destination}", "give it a gateway or a route")
