"""The agent's end of `dpagent trace`."""

import asyncio
from collections.abc import Mapping
from typing import Any

from dpagent.agent.agent import Agent
from dpagent.agent.explain.trace import endpoints, router, start, switch
from dpagent.agent.explain.trace.question import Question
from dpagent.agent.explain.trace.story import End, Story, dropped
from dpagent.common.errors import Failure
from dpagent.ovs import links


async def answer(agent: Agent, request: Mapping[Any, object]) -> dict[str, Any]:
    question = Question.read(request)
    if not agent.source.has_model:
        raise Failure("the agent has no model yet, so it can't tell where a packet should go")
    states = await asyncio.to_thread(links.read, agent.settings.switch.ovsdb_connection, ())
    story = Story(agent, question, states.faults)
    try:
        end = await _follow(story)
    except End as raised:
        end = raised
    return {
        "packet": story.packet and str(story.packet),
        "verdict": end.outcome,
        "reason": end.step.text,
        "remedy": end.step.remedy,
        "steps": [{"stage": step.stage, "text": step.text} for step in (*story.steps, end.step)],
        "next": end.onward and {"host": end.onward.host, "command": end.onward.question.command()},
    }


async def _follow(story: Story) -> End:
    frame, routed = await start.first_frame(story), set()
    while True:
        port, frame = await switch.cross(story, frame)
        if not (hosted := endpoints.router_with(story, port)):
            return endpoints.receive(story, port, frame)
        if (port.id, frame.packet) in routed:
            return dropped(hosted.name, "it has been here before, so the routes loop until its TTL runs out")
        routed.add((port.id, frame.packet))
        frame = await router.cross(story, hosted, port.id, frame.packet, frame.routers_passed)
