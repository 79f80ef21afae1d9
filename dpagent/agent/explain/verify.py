"""Reading the switch and the namespaces back, and comparing them with what is wanted."""

import asyncio
from typing import Any

from dpagent.agent.agent import Agent
from dpagent.agent.explain.catalog import Catalog
from dpagent.common.errors import Failure, explain
from dpagent.host.hosted import Hosted
from dpagent.host.worker import off_loop
from dpagent.ovs.flow import split_identity
from dpagent.privileged.context import helper_problem

_SECONDS_TO_SETTLE = 30


async def answer(agent: Agent, repair: bool) -> dict[str, Any]:
    found = await _differences(agent)
    left = found
    if found and repair:
        for bridge in agent.dataplane.bridges.values():
            bridge.suspect()
        troubled = {each["resource"] for each in found}
        for resource in agent.namespaces.hosted():
            if resource.name in troubled:
                resource.repair()
        left = await _differences(agent)
    return {"differences": left, "repaired": [each for each in found if each not in left]}


async def _differences(agent: Agent) -> list[dict[str, str]]:
    if not agent.source.has_model:
        raise Failure("the agent has no model yet, so there is nothing to compare with")
    found = []
    if agent.dataplane.obstacle or not await agent.catch_up(_SECONDS_TO_SETTLE):
        found.append(("agent", agent.dataplane.obstacle or "it has work pending"))
    if agent.database.obstacle:
        found.append(("OVSDB", agent.database.obstacle))
    catalog = Catalog(agent)
    for name, bridge in list(agent.dataplane.bridges.items()):
        try:
            flows, others = await bridge.differences()
        except ConnectionError as error:
            flows, others = {}, [explain(error)]
        for identity, what in flows.items():
            whose = "".join(f" of {key}" for key in bridge.flows.keys_of(identity)[:1])
            others.append(f"a flow{whose} in table {catalog.table(name, split_identity(identity)[0])} {what}")
        found += [(f"bridge {name}", text) for text in others]
    for resource in agent.namespaces.hosted():
        if (texts := await _read_back(resource)) is None:
            found.append(("agent", helper_problem() or ""))
            break
        found += [(resource.name, text) for text in texts]
    return [{"resource": resource, "difference": text} for resource, text in found]


async def _read_back(resource: Hosted[Any]) -> list[str] | None:
    """None if the helper does not answer."""
    if resource.error:
        return [resource.error]
    reading = asyncio.ensure_future(off_loop(resource.differences))
    while not (reading.done() or helper_problem()):
        await asyncio.wait([reading], timeout=1)
    return None if reading.cancel() else reading.result()
