"""Where the switch puts a frame out, in the model's terms."""

from dataclasses import dataclass, field

from dpagent.agent.explain.trace.story import Story
from dpagent.model.resources import Segment
from dpagent.ovs.flow import Role
from dpagent.ovs.inventory import MADE_FOR
from dpagent.ovs.pipeline.layout import TUN_FLOOD
from dpagent.ovs.trace import Exit, Hit

_MOST_NAMED = 8


@dataclass(slots=True)
class Exits:
    # By the ids of local ports.
    ports: dict[str, Exit] = field(default_factory=dict)
    # The segment's own ways off the host: tunnels by their peers' names, or the physnet.
    peers: dict[str, Exit] = field(default_factory=dict)
    physnet: Exit | None = None
    # Words for those ways, and for all others that lead off the host.
    uplinks: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)

    @property
    def uplink(self) -> Exit | None:
        return self.physnet or next(iter(self.peers.values()), None)


def listed(places: list[str]) -> str:
    places = list(dict.fromkeys(places))
    more = f" and {len(places) - _MOST_NAMED} more" if len(places) > _MOST_NAMED else ""
    return ", ".join(places[:_MOST_NAMED]) + more


def sort_exits(story: Story, segment: Segment, hits: list[Hit], outputs: list[Exit]) -> Exits:
    agent, exits, switch = story.agent, Exits(), story.agent.settings.switch
    rows = {(row.bridge, row.ofport): row for row in agent.inventory.interfaces.values()}
    attached = {local.attachment[:2]: name for name, local in agent.ports.committed.items()}
    physnets = {bridge: physnet for physnet, bridge in switch.bridge_mappings.items()}
    hosts = {host.tunnel_ip: host.id for host in story.store.hosts.values() if host.tunnel_ip}
    is_encapsulated = False
    for each in outputs:
        row, bridge = rows.get((each.bridge, each.ofport)), agent.dataplane.bridges.get(each.bridge)
        ofport = each.ofport if each.bridge == switch.integration_bridge and each.ofport else 0
        if port_id := attached.get((ofport, each.tag)) or attached.get((ofport, None)):
            exits.ports.setdefault(port_id, each)
        elif row and "remote_ip" in row.options:
            is_encapsulated, host = True, hosts.get(each.peer) if each.peer else None
            whose = f" of extension {row.external_ids[MADE_FOR]}" if MADE_FOR in row.external_ids else ""
            words = f"the {row.type} tunnel{whose} to {host or 'a host'} ({each.peer})"
            if host and not whose and each.tunnel_id == segment.segmentation_id:
                exits.peers[host] = each
                exits.uplinks.append(words)
            else:
                exits.others.append(words)
        # The userspace switch goes on to show a tunnel's own packet on the underlay.
        elif (
            bridge and bridge.role is Role.PHYSICAL and not (is_encapsulated or (row and row.type == "patch"))
        ):
            words = f"physnet {physnets[each.bridge]} (bridge {each.bridge})"
            if physnets[each.bridge] == segment.physical_network:
                exits.physnet = each
                exits.uplinks.append(words)
            else:
                exits.others.append(words)
    # OVS traces only the first chunk of a flood to very many hosts.
    is_flooded = any((hit.bridge, hit.table) == (switch.tunnel_bridge, TUN_FLOOD.number) for hit in hits)
    if is_flooded and (first := exits.uplink) and (local := story.view.local_segments.get(segment.id)):
        exits.peers = {hosts[peer]: first for peer in local.flood_peers if peer in hosts} | exits.peers
    return exits
