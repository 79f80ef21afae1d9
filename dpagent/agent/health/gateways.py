"""The next hops of routers' default routes. Routers that share one share its probe."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from ipaddress import ip_address
from typing import TYPE_CHECKING, NamedTuple

from dpagent.agent.agent import Agent
from dpagent.agent.health.rows import Check, Result, Row
from dpagent.agent.health.schedule import Finding, Target
from dpagent.model.resources import link_local_of, probing_mac
from dpagent.model.share import HaState, LocalPort

if TYPE_CHECKING:
    from dpagent.l3.router import HostedRouter

_DEFAULT_ROUTES = "0.0.0.0/0", "::/0"
_NOBODY = "0.0.0.0"


class Gateway(NamedTuple):
    segment_id: str
    address: str


class Asker(NamedTuple):
    """One router's way to a gateway."""

    # A port that other hosts have too must not speak as itself, or it would draw their traffic.
    is_anonymous: bool
    router_id: str
    is_standby: bool
    namespace: str
    device: str
    mac: str
    address: str


def current(agent: Agent) -> dict[Gateway, list[Asker]]:
    """The first of each list is the best one to ask."""
    found, service = defaultdict(list), agent.namespaces.l3
    for router_id in service.local:
        for part in service.parts(router_id):
            port = part.applied and part.applied.gateway
            # A namespace that is broken itself says nothing of the gateway.
            if port and not part.reason and (local := agent.ports.committed.get(port.id)):
                for gateway, asker in _ways(agent, router_id, part, local):
                    found[gateway].append(asker)
    return {gateway: sorted(askers) for gateway, askers in found.items()}


def _ways(
    agent: Agent, router_id: str, part: "HostedRouter", local: LocalPort
) -> Iterator[tuple[Gateway, Asker]]:
    if not (part.applied and part.result and (port := part.applied.gateway)):
        return
    is_shared = local.port.is_replicated or local.port.is_distributed
    mac = probing_mac(port.id, agent.settings.host) if is_shared else port.mac_address
    segment = agent.view.local_segments.get(local.segment_id)
    # On an overlay, this host would itself answer any request but an anonymous one.
    may_speak = not (is_shared or part.member or (segment and segment.segment.is_overlay))
    is_standby = bool(part.member and part.member.state is not HaState.ACTIVE)
    for route in _DEFAULT_ROUTES:
        for via, device in part.result.rendering.routes.get(route, ()):
            if not via or device != port.device:
                continue
            hop = ip_address(via)
            own = [each.ip for each in port.addresses if hop in each.network]
            if hop in own:
                continue
            source = str(link_local_of(mac) if hop.version == 6 else own[0] if own and may_speak else _NOBODY)
            asker = Asker(source == _NOBODY, router_id, is_standby, part.namespace.name, device, mac, source)
            yield Gateway(local.segment_id, via), asker


def rows(gateways: Mapping[Gateway, list[Asker]], targets: Mapping[Gateway, Target]) -> Iterator[Row]:
    """One for each router, about the worst of its gateways."""
    outcomes: defaultdict[str, list[tuple[Result | None, str]]] = defaultdict(list)
    for gateway, askers in gateways.items():
        for asker in askers:
            outcomes[asker.router_id].append(_outcome(gateway, targets[gateway], asker, askers[0]))
    for router_id, found in outcomes.items():
        # It is not ok while one of them is unchecked.
        for wanted in (Result.FAILED, Result.WARNING, None, Result.OK):
            if reasons := dict.fromkeys(reason for result, reason in found if result is wanted):
                if wanted:
                    yield Row(Check.GATEWAY, router_id, wanted, f"router {router_id}: {'; '.join(reasons)}")
                break


def _outcome(gateway: Gateway, target: Target, asker: Asker, speaker: Asker) -> tuple[Result | None, str]:
    its = f"its gateway {gateway.address} on segment {gateway.segment_id}"
    if target.finding is Finding.ANSWERS:
        return Result.OK, f"{its} answers"
    if target.finding is not Finding.SILENT:
        return None, ""
    if asker.is_standby:
        return Result.WARNING, f"{its} does not answer on this host, which is a standby"
    if speaker.is_anonymous and target.answered_at is None:
        return Result.WARNING, f"{its} has never answered; it is gone, or ignores ARP from {_NOBODY}"
    return Result.FAILED, f"{its} does not answer"
