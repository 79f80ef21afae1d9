"""`dpagent unplug`."""

import argparse

from dpagent.agent.control import NotRunning
from dpagent.agent.interface_ids import is_uuid
from dpagent.agent.plugs import plugs_of
from dpagent.cli.asking import ask, print_json
from dpagent.cli.plug import switch_settings
from dpagent.common.errors import Failure
from dpagent.common.text import quote


def main(arguments: argparse.Namespace) -> int:
    with plugs_of(switch_settings(arguments)) as plugs:
        # By its id, a port needs no agent, and need not be in the model any longer.
        port_id, remark = (arguments.port, "") if plugs.has(arguments.port) else _look_up(arguments)
        interfaces = plugs.unplug(port_id) if port_id else []
    if arguments.json:
        print_json({"id": port_id, "unplugged": interfaces})
    else:
        print(f"port {port_id} is unplugged" if interfaces else f"nothing to unplug: {remark}")
    return 0


def _look_up(arguments: argparse.Namespace) -> tuple[str | None, str]:
    """The port's id, and what to say if `plug` has made nothing for it."""
    text = arguments.port
    try:
        port = ask(arguments, port=text)
    except NotRunning:
        return None, f"no plugged port has the id {quote(text)}, and no agent runs to look up a name"
    if (port_id := port["id"]) is None:
        return None, port["reason"]
    # Else a repeated `unplug web-1` would take web-10, once web-1 has left the model.
    if port_id != text and port_id.startswith(text) and not is_uuid(port_id):
        raise Failure(f"no port has the id {quote(text)}; to unplug {quote(port_id)}, give its whole id")
    if port["interface"]:
        return port_id, f"'dpagent plug' did not plug {port['interface']}, so port {quote(port_id)} keeps it"
    return port_id, f"port {port_id} is not plugged"
