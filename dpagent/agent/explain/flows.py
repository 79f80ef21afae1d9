"""The installed flows, in names."""

import asyncio
import contextlib
import re
from typing import Any

from dpagent.agent.agent import Agent
from dpagent.agent.explain.catalog import Catalog
from dpagent.agent.explain.naming import UnknownPort, find_port
from dpagent.ovs import appctl

_STATISTIC = re.compile(r"(cookie|duration|table|n_packets|n_bytes|\w+_timeout|\w+_age|importance)=(\S+?),? ")
_PRIORITY = re.compile(r"priority=(\d+),?")
_RESUBMIT = re.compile(r"resubmit\(,(\d+)\)")
_DEFAULT_PRIORITY = 32768


async def answer(agent: Agent, resource: object) -> dict[str, Any]:
    rundir = agent.settings.switch.rundir
    texts = {
        name: await asyncio.to_thread(appctl.flows_as_text, rundir, name)
        for name in sorted(agent.dataplane.bridges)
    }
    catalog, flows = Catalog(agent), []
    for bridge, lines in texts.items():
        for number, line in enumerate(lines):
            flows.append(_described(catalog, bridge, line))
            if not number % 200:
                # A port may be waiting.
                await asyncio.sleep(0)
    if resource and not (own := _of(flows, str(resource))):
        with contextlib.suppress(UnknownPort):
            own = _of(flows, find_port(agent.view, str(resource)))
    return {"flows": own if resource else flows}


def _of(flows: list[dict[str, Any]], name: str) -> list[dict[str, Any]]:
    return [
        flow
        for flow in flows
        if name == flow["owner"] or any(each.endswith(f" {name}") for each in flow["resources"])
    ]


def _described(catalog: Catalog, bridge: str, line: str) -> dict[str, Any]:
    head, _, actions = line.partition("actions=")
    figures, match = dict(_STATISTIC.findall(head)), _STATISTIC.sub("", head).strip()
    cookie, table, priority = int(figures["cookie"], 16), int(figures["table"]), _PRIORITY.search(match)
    return {
        "bridge": bridge,
        "table": table,
        "table_name": catalog.table(bridge, table),
        "priority": int(priority[1]) if priority else _DEFAULT_PRIORITY,
        "match": _PRIORITY.sub("", match),
        "actions": _RESUBMIT.sub(lambda found: f"goto({catalog.table(bridge, int(found[1]))})", actions),
        "cookie": f"{cookie:#018x}",
        "owner": catalog.owner(cookie),
        "resources": sorted(map(str, catalog.keys(bridge, cookie))),
        "packets": int(figures["n_packets"]),
        "bytes": int(figures["n_bytes"]),
    }
