"""Telling the flows that a packet met in the model's words."""

import re
from collections.abc import Iterator, Sequence

from dpagent.agent.agent import Agent
from dpagent.agent.explain.catalog import Catalog
from dpagent.features.base import TraceStep, Visit
from dpagent.model.packet import Packet
from dpagent.model.resources import Port
from dpagent.model.share import Kind
from dpagent.ovs.pipeline import layout
from dpagent.ovs.trace import Hit

# What shows in the switch's text of an extension's actions.
_COPY, _REDIRECTION = f"REG5[{layout.IS_COPY.offset}]", f"resubmit(,{layout.TO_PORT.entry.number})"
_SIGNS = {
    "meter:": "limits its rate",
    "ct(": "tracks it",
    _COPY: "copies it",
    _REDIRECTION: "redirects it",
    f"resubmit(,{layout.FORWARD.number})": "forwards it",
    "output:": "sends it out",
    "group:": "gives it to a group",
    "controller(": "hands it to the extension",
}
# Those of the signs after which a frame may be anywhere.
_DIVERSIONS = (
    "redirects it",
    "forwards it",
    "sends it out",
    "gives it to a group",
    "hands it to the extension",
)


def steps(hits: Sequence[Hit], agent: Agent, packet: Packet) -> Iterator[TraceStep]:
    catalog, store, integration_bridge = (
        Catalog(agent),
        agent.view.store,
        agent.settings.switch.integration_bridge,
    )
    port: Port | None = None
    for index, hit in enumerate(hits):
        owner, keys = catalog.owner(hit.cookie), catalog.keys(hit.bridge, hit.cookie)
        table = catalog.table(hit.bridge, hit.table)
        leads_on = index + 1 < len(hits) and hits[index + 1].table != layout.DROPS.number
        is_drop = hit.actions[:1] == ["drop"] or (
            not leads_on and any(f"(,{layout.DROPS.number})" in each for each in hit.actions)
        )
        if owner == "foreign":
            if hit.actions[:1] != ["NORMAL"] and (
                hit.bridge == integration_bridge or (is_drop and hit.bridge in agent.dataplane.bridges)
            ):
                yield TraceStep(
                    "foreign flow",
                    f"table {hit.table} of {hit.bridge} has a flow of someone else's: {hit.match}",
                    is_drop,
                )
        elif owner not in ("core", "learnt"):
            if any(key.kind is Kind.EXTENSION for key in keys) or not keys:
                deeds = ["drops it"] if is_drop else _deeds(hit.actions)
                text = f"its table {table} {' and '.join(deeds) or 'lets it go on'}"
                diverts = any(each in _DIVERSIONS for each in deeds)
                yield TraceStep(f"extension {owner}", text, is_drop, is_an_extensions=diverts)
        elif hit.bridge != integration_bridge:
            if is_drop and hit.table == layout.TUN_PEERS.number:
                yield TraceStep("tunnel", "this host does not know the tunnel's far end as a peer", True)
        else:
            port = next((store.ports.get(key.id) for key in keys if key.kind is Kind.PORT), port)
            if port:
                visit = Visit(hit, is_drop, keys, port, packet)
                yield from filter(None, (each.describe(visit) for each in agent.features.by_kind.values()))


def _deeds(actions: Sequence[str]) -> list[str]:
    text = " ".join(actions)
    deeds = [f"sets {field} to {value}" for value, field in re.findall(r"set_field:(\S+?)->(\w+)", text)]
    # A copy is sent on its way as a redirected frame is.
    text = text.replace(_REDIRECTION, "") if _COPY in text else text
    deeds += [words for sign, words in _SIGNS.items() if sign in text]
    return list(dict.fromkeys(deeds))
