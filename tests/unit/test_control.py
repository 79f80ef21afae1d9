"""The control socket."""

import asyncio
from types import SimpleNamespace

import pytest

from dpagent.agent import control, control_server
from dpagent.common.errors import Failure


def failing():
    raise KeyError("web-1")


@pytest.mark.parametrize("inspect", [failing, lambda: open("/absent/file")])  # noqa: SIM115
def test_a_command_that_fails_in_the_agent_is_not_taken_for_no_agent(tmp_path, inspect):
    async def ask():
        async with await control_server.serve(SimpleNamespace(inspect=inspect), tmp_path):
            await asyncio.to_thread(control.ask, tmp_path, {"command": "status"}, 60)

    with pytest.raises(
        Failure, match=r"the agent runs, but the command failed in it: .*(web-1|/absent/file)"
    ):
        asyncio.run(ask())
