"""What `--from` and `--to` name."""

from collections.abc import Sequence

from dpagent.agent.explain.naming import AmbiguousPort, UnknownPort, find_port
from dpagent.agent.explain.trace.neighbours import ALL_DHCP_SERVERS
from dpagent.agent.explain.trace.question import address_or_none
from dpagent.agent.explain.trace.story import Story
from dpagent.common.errors import BadInput
from dpagent.common.text import quote
from dpagent.model.resources import Address, Port


def port_named(story: Story, flag: str, text: str) -> str | None:
    """None for an address that no port has."""
    try:
        return find_port(story.view, text)
    except UnknownPort as error:
        if address_or_none(text) is not None:
            return None
        hint = (
            "" if story.has_whole_model else ". This host knows only some ports, so try the port's own host"
        )
        raise BadInput(f"{flag} takes a port or an IP address, and {error}{hint}") from None
    except AmbiguousPort as error:
        raise BadInput(f"{flag} {error}") from None


def destination_of(story: Story, sources: Sequence[Address]) -> tuple[Address, Port | None]:
    """The address, and the port if `--to` names one. Then it is the first of a source's IP version."""
    text = story.question.to
    if (address := address_or_none(text)) is not None:
        if (
            address.is_unspecified
            or address.is_loopback
            or (address.is_multicast and address != ALL_DHCP_SERVERS)
        ):
            raise BadInput(f"--to {quote(text)} is neither another machine's address nor a broadcast")
        return address, None
    port = story.store.ports.get(port_named(story, "--to", text) or "")
    if not (port and port.fixed_ips):
        raise BadInput(f"--to {quote(text)} is a port with no address in the model; give an IP address")
    versions = {each.version for each in sources}
    return next((ip for ip in port.fixed_ips if ip.version in versions), port.fixed_ips[0]), port
