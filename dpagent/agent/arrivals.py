"""Getting ready for a migrating guest whose device does not exist yet.

Its interface is given an ofport in advance, so that its flows are in before its first frame.
"""

from dpagent.model.view import HostView
from dpagent.ovs.inventory import RESERVED_OFPORTS, Inventory
from dpagent.ovs.rows import Edit, Write


def plan_reservations(inventory: Inventory, view: HostView) -> list[Write]:
    arriving = [
        row
        for row in map(inventory.interfaces.__getitem__, sorted(inventory.without_device))
        if (port := view.store.ports.get(inventory.port_id(row) or ""))
        and port.is_arriving_at(view.locality.host)
        and (plug := inventory.plug(port.id))
        and (plug.name, plug.reserved_ofport) == (row.name, None)
    ]
    if not arriving:
        return []
    taken = {number for row in inventory.interfaces.values() for number in (row.ofport, row.ofport_request)}
    free = (number for number in RESERVED_OFPORTS if number not in taken)
    return [Edit(row, {"ofport_request": number}) for row, number in zip(arriving, free, strict=False)]
