"""What would make a takeover fail, or cut a guest. Nothing here writes."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from dpagent.agent.config.files import Configuration
from dpagent.agent.config.settings import NEUTRONS_NAMES, Settings, undriven_extensions
from dpagent.agent.findings import FAILED, WARNING, Finding
from dpagent.agent.takeover import other_agents
from dpagent.common import names
from dpagent.common.errors import Failure
from dpagent.common.programs import SEARCH_PATH
from dpagent.extensions.registry import model_parser
from dpagent.model.locality import Locality
from dpagent.model.resources import Model
from dpagent.ovs.inventory import MADE_BY_US, Inventory
from dpagent.ovs.wiring import Wiring
from dpagent.privileged import dhcp, ha, netns, router
from dpagent.sources.model_files import load_model

if TYPE_CHECKING:
    from dpagent.sources.neutron.rpc import Rpc

TAKE_OVER = "run 'dpagent doctor --takeover', mend what it names, and start with --takeover"
_STAY = "or keep this host on Neutron's agents"


def is_wired_by_us(settings: Settings, inventory: Inventory) -> bool:
    bridge = inventory.bridges.get(settings.switch.integration_bridge)
    return bool(
        inventory.made_by_us or inventory.stored_vlans or (bridge and MADE_BY_US in bridge.external_ids)
    )


def has_stock_controller(settings: Settings, inventory: Inventory) -> bool:
    return settings.switch.stock_controller in other_agents.controller_endpoints(settings.switch, inventory)


def needs_takeover(settings: Settings, inventory: Inventory) -> bool:
    """A plain start would leave Neutron's flows and tunnel ports ahead of ours."""
    return has_stock_controller(settings, inventory) and not is_wired_by_us(settings, inventory)


def has_stock_namespaces(settings: Settings) -> bool:
    """Those of a job that we would take. Each of ours has a folder in the state."""
    jobs = (
        (names.DHCP_NAMESPACE, dhcp.FOLDER, settings.serves_dhcp),
        *((kind.prefix, kind.folder, settings.routing) for kind in router.KINDS),
    )
    return any(
        not Path(settings.state_path, folder, path.name.removeprefix(prefix)).exists()
        for prefix, folder, is_ours in jobs
        if is_ours
        for path in netns.FOLDER.glob(f"{prefix}*")
    )


def in_the_files(config: Configuration, settings: Settings) -> Iterator[Finding]:
    if not settings.neutron:
        return
    sections: Mapping[str, object] = {}
    if settings.model_file:
        try:
            sections = load_model(settings.model_file, model_parser(under_neutron=True)).model.extensions
        except Failure as error:
            yield Finding("model", FAILED, str(error).splitlines()[0])
    yield from (
        Finding("extensions", FAILED, text) for text in undriven_extensions(settings.extensions, sections)
    )
    if config.foreign_value("fwaas", "firewall_l2_driver") not in ("", "noop"):
        detail = f"firewall groups on guests' ports would not be enforced; remove that option, {_STAY}"
        yield Finding("firewall_l2_driver", FAILED, detail)


def on_the_switch(settings: Settings, inventory: Inventory) -> Iterator[Finding]:
    if settings.routing and not (settings.neutron and settings.neutron.agent_mode != "legacy"):
        present = [*inventory.interfaces, *(path.name for path in netns.FOLDER.glob("*"))]
        for name in [name for name in present if name.startswith(("fg-", "sg-", "fip-", "snat-"))][:1]:
            detail = f"{name!r} shows that this host has distributed routers, and agent_mode is legacy"
            yield Finding("DVR", FAILED, f"{detail}; pass the L3 agent's file too")


def ha_routers(settings: Settings, inventory: Inventory) -> Iterator[Finding]:
    if settings.routing and any(name.startswith(names.HA) for name in inventory.interfaces):
        for program in ha.PROGRAM_NAMES:
            if not shutil.which(program, path=SEARCH_PATH):
                yield Finding("HA router", FAILED, f"this host has HA routers; install the package {program}")


def in_the_model(
    settings: Settings, inventory: Inventory, model: Model, working: set[str]
) -> Iterator[Finding]:
    """`working` has the ports that pass traffic now."""
    wiring = Wiring(settings.switch, inventory)
    locality = Locality(settings.host, physnets=wiring.physnets(), tunnels=wiring.tunnels())
    for port_id in sorted(working):
        port, plug = model.ports.get(port_id), inventory.plug(port_id)
        if not plug or not plug.ofport:
            continue
        if port is None:
            problem = f"it is not in the model; add it, or unplug {plug.name}"
        elif not locality.serves(network := model.networks[port.network], port):
            uplink = locality.uplink(network.segments_for(port)[0])
            problem = f"{uplink.problem}; mend bridge_mappings or tunnel_types"
        elif not (problem := port.problem or ""):
            continue
        yield Finding(f"port {port_id}", FAILED, f"it would be cut off: {problem}")


def agents_at_the_broker(settings: Settings, rpc: "Rpc") -> Iterator[Finding]:
    """Blocks, and raises Failure. It finds the DHCP and L3 agents in another container too."""
    from dpagent.sources.neutron import survey

    for binary in survey.answering_agents(rpc, settings.host, other_agents.replaced_binaries(settings)):
        yield other_agents.live_agent(binary, "still answers at the broker")


def in_the_cloud(
    settings: Settings, inventory: Inventory, rpc: "Rpc", *, takes_l2: bool
) -> Iterator[Finding]:
    """Blocks, and raises Failure. It translates what the server has for this host, as a start would."""
    from dpagent.sources.neutron import survey

    assert settings.neutron
    found = survey.survey(rpc, settings.neutron, settings.host, frozenset(inventory.plugged_ids()))
    if found.other_name:
        detail = f"Neutron knows this host as {found.other_name!r}, not {settings.host!r}; set [DEFAULT] host"
        yield Finding("host", FAILED, detail)
    for binary in other_agents.replaced_binaries(settings):
        for name in found.stock_extensions.get(binary, ()):
            if NEUTRONS_NAMES.get(name, name) not in settings.extensions:
                detail = f"{binary} runs the extension {name}, which these files don't name"
                yield Finding("extensions", FAILED, f"{detail}; pass that agent's file too, {_STAY}")
    model = found.translation.model
    if takes_l2:
        yield from in_the_model(settings, inventory, model, found.active_ports)
    for each in model.routers.values():
        if each.problem:
            yield Finding(f"router {each.id}", FAILED, f"it would not be served: {each.problem}")
    for text, cuts_traffic in found.translation.gaps:
        yield (
            Finding("feature", FAILED, f"{text}; do without it, {_STAY}")
            if cuts_traffic
            else Finding("feature", WARNING, text)
        )


def newly_filtered(config: Configuration, settings: Settings, inventory: Inventory) -> Iterator[Finding]:
    """Ports whose groups Neutron's agent does not enforce, and we would."""
    if not (settings.neutron and settings.enforces_groups and has_stock_controller(settings, inventory)):
        return
    if not config.raw("securitygroup", "firewall_driver"):
        detail = "it is not set, so Neutron's agent enforces no security group, and dpagent would"
        yield Finding("firewall_driver", WARNING, f"{detail}; check the groups' rules, or set it to noop")
    for name, row in sorted(inventory.interfaces.items()) if settings.neutron.asks_for_hybrid_plugs else ():
        if inventory.port_id(row) and not name.startswith(("qvo", "tap", "qr-", "qg-", "ha-")):
            detail = "iptables does not filter it, and dpagent would; check that its groups admit its traffic"
            yield Finding(f"interface {name}", WARNING, detail)
