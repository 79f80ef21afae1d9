"""Plugging guests into the switch, and unplugging them. This runs in the command, as root."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from dpagent.agent.ovsdb_listener import reachable_connection
from dpagent.common.errors import Failure
from dpagent.common.text import quote, suggestion
from dpagent.ovs import direct
from dpagent.ovs.inventory import PORT_ID
from dpagent.ovs.ovsdb import read_once
from dpagent.ovs.rows import AddPort, DeletePort, InterfaceRow, edit_ids
from dpagent.ovs.settings import SwitchSettings
from dpagent.privileged import guests

# `dpagent cleanup` leaves guests plugged, and removes the marks that begin with "dpagent-".
_MARK = "plugged-by-dpagent"
_FORMAT = 1
_SECONDS_FOR_THE_SWITCH = 30

# The agent's description of a port.
Facts = dict[str, Any]
# Takes an interface's name. Returns once the port passes traffic through it, or raises Failure.
AwaitTraffic = Callable[[str], None]


class _Mark(msgspec.Struct, omit_defaults=True):
    """What `plug` did, and so may undo."""

    format: int
    # For a namespace.
    addresses: list[str] = []
    # For someone else's device.
    ifindex: int | None = None
    was_down: bool = False


def _mark_of(row: InterfaceRow) -> _Mark:
    with contextlib.suppress(msgspec.DecodeError):
        if (mark := msgspec.json.decode(row.external_ids[_MARK], type=_Mark)).format == _FORMAT:
            return mark
    raise Failure(f"the mark {_MARK} on {row.name} is damaged, or a newer dpagent wrote it")


@contextlib.contextmanager
def plugs_of(switch: SwitchSettings) -> Iterator["Plugs"]:
    """Commands take turns, so that two can't take one port or one device name."""
    if os.geteuid():
        raise Failure("plugging and unplugging need root; run this with sudo")
    if not switch.rundir.is_dir():
        raise Failure(f"Open vSwitch does not run in {quote(switch.rundir)}; start it")
    with open(os.open(switch.rundir / "dpagent-plug.lock", os.O_WRONLY | os.O_CREAT, 0o600), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield Plugs(switch)


class Plugs:
    def __init__(self, switch: SwitchSettings) -> None:
        self._bridge = switch.integration_bridge
        self._remote = reachable_connection(switch)
        self._ovsdb, rows = read_once(self._remote)
        self._rows = {name: row for name, row in rows.interfaces.items() if row}

    def _own_rows(self, port_id: str) -> list[InterfaceRow]:
        marked = (row for row in self._rows.values() if _MARK in row.external_ids)
        return [row for row in marked if row.external_ids.get(PORT_ID) == port_id]

    def has(self, port_id: str) -> bool:
        return bool(self._own_rows(port_id) or guests.Cable(port_id).outer_end())

    def plug_namespace(self, port: Facts, text: str, await_traffic: AwaitTraffic) -> tuple[str, str]:
        """Returns the names of the interface on the switch, and of the guest's."""
        cable = guests.Cable(port["id"])
        settings = guests.Settings(*(port[name] for name in guests.Settings._fields))
        with guests.namespace(text) as namespace, contextlib.ExitStack() as undoing:
            name = cable.outer_end() if cable.leads_to(namespace) else None
            self._make_way(port, name)
            if name is None:
                name = cable.make(namespace, settings)
                undoing.callback(cable.remove)
            cable.raise_outer_end(settings.mtu)
            earlier = _mark_of(self._rows[name]).addresses if self._is_marked(name) else []
            mark = _Mark(_FORMAT, list(settings.addresses))
            if name not in self._rows:
                self._add(port, name, mark, undoing)
            await_traffic(name)
            inner = cable.configure(namespace, settings, earlier)
            if name in self._rows and (edits := edit_ids(self._rows[name], {_MARK: _encoded(mark)})):
                self._ovsdb.write(edits)
            undoing.pop_all()
        return name, inner

    def plug_device(self, port: Facts, name: str, await_traffic: AwaitTraffic) -> None:
        device, row = guests.device(name), self._rows.get(name)
        if device is None:
            hint = suggestion(name, guests.device_names(), "'ip link' lists them")
            raise Failure(f"there is no device {quote(name)}; {hint}")
        if row and row.bridge != self._bridge:
            raise Failure(f"device {name} is part of bridge {row.bridge}; take it out first")
        if row and port["interface"] != name and row not in self._own_rows(port["id"]):
            user = f"port {quote(row.external_ids[PORT_ID])}" if PORT_ID in row.external_ids else row.bridge
            raise Failure(f"device {name} already belongs to {user}; unplug it first")
        if device.use and not row:
            raise Failure(f"device {name} {device.use}, and plugging it would cut that off")
        self._make_way(port, name)
        if row and self._is_marked(name) and _mark_of(row).ifindex not in (None, device.number):
            # The userspace datapath stays bound to a deleted device, even when another takes its name.
            self._remove(row)
            self._await_switch()
        with contextlib.ExitStack() as undoing:
            if name not in self._rows:
                self._add(
                    port, name, _Mark(_FORMAT, ifindex=device.number, was_down=not device.is_up), undoing
                )
            await_traffic(name)
            # Not earlier: the host's own stack would hear it, and the switch may reset its flags.
            guests.set_state(device.number, is_up=True)
            undoing.pop_all()

    def unplug(self, port_id: str) -> list[str]:
        """Returns the names of the interfaces that were unplugged."""
        rows, cable = self._own_rows(port_id), guests.Cable(port_id)
        names = {*(row.name for row in rows), *filter(None, [cable.outer_end()])}
        for row in rows:
            self._remove(row)
        cable.remove()
        if rows:
            self._await_switch()
        return sorted(names)

    def _is_marked(self, name: str) -> bool:
        return name in self._rows and _MARK in self._rows[name].external_ids

    def _make_way(self, port: Facts, name: str | None) -> None:
        """Refuses a port that has a guest already. Removes what a guest that is gone has left behind."""
        own = self._own_rows(port["id"])
        others = {port["interface"], guests.Cable(port["id"]).outer_end(), *(row.name for row in own)}
        for other in sorted(filter(None, others - {name})):
            row = self._rows.get(other)
            if row and row not in own and (row.valid_ofport or row.type):
                raise Failure(f"port {port['id']} is already plugged as {other}, and not by 'dpagent plug'")
            if guests.device(other) and (row is None or row in own):
                raise Failure(
                    f"port {port['id']} is already plugged as {other}; first run: dpagent unplug {port['id']}"
                )
        for row in own:
            if row.name != name:
                self._remove(row)

    def _add(self, port: Facts, name: str, mark: _Mark, undoing: contextlib.ExitStack) -> None:
        ids = {PORT_ID: port["id"], "attached-mac": port["mac_address"], _MARK: _encoded(mark)}
        undoing.callback(self._take_back, name)
        self._ovsdb.write([AddPort(self._bridge, name, "", {}, ids)])

    def _take_back(self, name: str) -> None:
        # The first failure is the one to report, and `unplug` can finish this.
        with contextlib.suppress(Failure):
            row = read_once(self._remote)[1].interfaces.get(name)
            if row and _MARK in row.external_ids:
                self._ovsdb.write([DeletePort(row)])

    def _remove(self, row: InterfaceRow) -> None:
        mark, device = _mark_of(row), guests.device(row.name)
        if mark.was_down and device and device.number == mark.ifindex:
            guests.set_state(device.number, is_up=False)
        self._ovsdb.write([DeletePort(row)])
        del self._rows[row.name]

    def _await_switch(self) -> None:
        """Until ovs-vswitchd has acted on the database as it is now."""
        root = {"table": "Open_vSwitch", "where": []}
        step = {"op": "mutate", "mutations": [["next_cfg", "+=", 1]]} | root
        query = {"op": "select", "columns": ["cur_cfg", "next_cfg"]} | root
        state = direct.transact(self._remote, step, query)[1]["rows"][0]
        deadline = time.monotonic() + _SECONDS_FOR_THE_SWITCH
        while direct.transact(self._remote, query)[0]["rows"][0]["cur_cfg"] < state["next_cfg"]:
            if time.monotonic() > deadline:
                raise Failure("the interface is out of the database, but ovs-vswitchd does not answer")
            time.sleep(0.005)


def _encoded(mark: _Mark) -> str:
    return msgspec.json.encode(mark).decode()
