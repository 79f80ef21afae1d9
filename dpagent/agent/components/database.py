"""The loop's side of OVSDB: connecting, and writing off the loop."""

import asyncio
import contextlib
from collections.abc import Callable

from dpagent.agent.loop import Component, Loop, Step
from dpagent.agent.ovsdb_listener import OvsdbListener
from dpagent.common.backoff import Backoff
from dpagent.common.errors import Failure
from dpagent.host.worker import Worker
from dpagent.model.view import HostView
from dpagent.ovs import direct
from dpagent.ovs.inventory import Inventory
from dpagent.ovs.ovsdb import Ovsdb
from dpagent.ovs.rows import Update
from dpagent.ovs.settings import SwitchSettings


class Database(Component):
    """The components are asked for their writes just before each transaction, so none is out of date."""

    def __init__(
        self,
        loop: Loop,
        switch: SwitchSettings,
        view: HostView,
        inventory: Inventory,
        on_update: Callable[[Update], None],
    ) -> None:
        self.is_connected = False
        self._problem: str | None = None
        self._remote = switch.ovsdb_connection
        self._listener = OvsdbListener(switch, loop.wake)
        # One that we don't need ourselves waits until the start is known to be harmless.
        self._may_listen = switch.ovsdb_connection != switch.local_connection
        self._on_update = on_update
        self._view = view
        self._inventory = inventory
        self._plan = loop.writes
        self._wake = loop.wake
        self._ovsdb: Ovsdb | None = None
        self._writer = Worker("OVSDB", self._write, loop.wake)

    @property
    def obstacle(self) -> str | None:
        return self._problem or self._writer.error

    @property
    def is_idle(self) -> bool:
        return self.is_written and self._listener.is_idle

    @property
    def is_written(self) -> bool:
        return self.is_connected and self._writer.is_idle and not self._writer.error

    async def run(self) -> None:
        loop, backoff = asyncio.get_running_loop(), Backoff(0.05, 0.5)

        def publish(update: Update | None) -> None:
            loop.call_soon_threadsafe(self._updated, update)

        while self._ovsdb is None:
            try:
                self._ovsdb = await asyncio.to_thread(Ovsdb, self._remote, publish)
            except Failure as error:
                self._problem = str(error)
                if self._may_listen:
                    self._listener.check()
                self._wake()
                await asyncio.sleep(backoff.next_pause())
        self._wake()

    def _updated(self, update: Update | None) -> None:
        self.is_connected = update is not None
        self._problem = None if update else f"the connection to ovsdb-server at {self._remote!r} is lost"
        if self._may_listen and (update is None or update.is_whole):
            self._listener.check()
        if update:
            self._on_update(update)
            if update.is_whole and self._writer.error:
                self._writer.request()
        self._wake()

    async def prepare(self, step: Step) -> None:
        # A step comes this far only once the start is known to be harmless.
        if not self._may_listen:
            self._may_listen = True
            self._listener.check()
        self._write_if_needed()

    async def follow(self, step: Step) -> None:
        self._write_if_needed()
        step.is_wiring |= not self.is_written
        # A VLAN that was given up and taken again before it was erased needs no write, so no update comes.
        if (
            self.is_written
            and self._view.vlans.waiting
            and self._view.confirm_vlans(self._inventory.stored_vlans)
        ):
            self._wake()

    def _write_if_needed(self) -> None:
        # After a failure, the worker's own back-off decides when to try again.
        if self._ovsdb and self.is_written and self._plan():
            self._writer.request()

    async def _write(self) -> None:
        if self._ovsdb and self.is_connected and (writes := self._plan()):
            await asyncio.to_thread(self._ovsdb.write, writes)

    async def echo(self) -> None:
        await asyncio.to_thread(direct.echo, self._remote)

    async def catch_up(self) -> None:
        """Return once every change made before this call has reached `on_update`."""
        if self._ovsdb and self.is_connected:
            with contextlib.suppress(Failure):
                await asyncio.to_thread(self._ovsdb.write, [])
