"""Finding a port by whatever people know it by."""

from ipaddress import ip_address

from dpagent.common.errors import Failure
from dpagent.common.text import quote, suggestion
from dpagent.model.resources import Address
from dpagent.model.share import Kind
from dpagent.model.view import HostView

_MOST_LISTED = 20


class UnknownPort(Failure):
    pass


class AmbiguousPort(Failure):
    pass


def find_port(view: HostView, text: str) -> str:
    """An id comes first, so that no tenant can hide another's port by naming one after it."""
    ids = view.store.ports.keys() | view.verdicts.keys()
    if text in ids:
        return text
    found = _known_as(view, text) or {each for each in ids if each.startswith(text)} if text else set()
    if not found:
        hint = suggestion(text, view.verdicts, "'dpagent status' lists those here")
        raise UnknownPort(f"port {quote(text)} is neither in the model nor plugged; {hint}")
    if len(found) > 1:
        lines = [f"  {_candidate(view, each)}" for each in sorted(found)[:_MOST_LISTED]]
        lines += [f"  and {len(found) - _MOST_LISTED} more"] if len(found) > _MOST_LISTED else []
        raise AmbiguousPort("\n".join([f"{quote(text)} fits {len(found)} ports; give one's id:", *lines]))
    return found.pop()


def label(view: HostView, port_id: str) -> str:
    """A port's id, with its name if it has one."""
    port = view.store.ports.get(port_id)
    return f"{port_id} ({quote(port.name)})" if port and port.name else port_id


def _known_as(view: HostView, text: str) -> set[str]:
    address, mac = _address(text), text.lower().replace("-", ":")
    found = {
        port.id
        for port in view.store.ports.values()
        if text in (port.name, port.dns_name, port.device_id)
        or mac == port.mac_address
        or (address and address in port.fixed_ips)
    }
    found.update(port_id for port_id, plug in view.plugs.items() if plug.name == text)
    if dhcp := view.values[Kind.DHCP].get(text):
        found.add(dhcp.server.id)
    for router in view.store.routers.values():
        found.update(view.store.ports.keys() & router.port_ids if router.id == text else ())
        found.update(each.port_id for each in router.floating_ips if each.port_id and each.address == address)
    return found


def _address(text: str) -> Address | None:
    try:
        return ip_address(text)
    except ValueError:
        return None


def _candidate(view: HostView, port_id: str) -> str:
    if not (port := view.store.ports.get(port_id)):
        return f"{quote(port_id)}, which is not in the model"
    addresses = ", ".join(map(str, port.fixed_ips)) or port.mac_address
    return f"{label(view, port_id)}: {addresses} on network {port.network}, host {port.host or 'none'}"
