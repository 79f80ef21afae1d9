"""A network namespace with its devices, addresses, routes, daemons and folder. Every method blocks."""

import logging
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple, TypeVar

from dpagent.common.errors import Failure
from dpagent.common.state_file import StateFile, UnusableState
from dpagent.host.daemon import Daemon
from dpagent.privileged import inspection
from dpagent.privileged import namespaces as verbs
from dpagent.privileged.kinds import Kind, Program
from dpagent.privileged.links import LOOPBACK

LOG = logging.getLogger(__name__)

# By device.
Addresses = Mapping[str, Sequence[str]]
# For each destination, the next hops as (address or None, device).
Routes = Mapping[str, Sequence[tuple[str | None, str]]]

_T = TypeVar("_T")


class Device(NamedTuple):
    name: str
    mac: str
    mtu: int
    accepts_adverts: bool = False
    # Whether other hosts have a device with its MAC.
    is_shared: bool = False


class NamespaceSpec(NamedTuple):
    devices: tuple[Device, ...]
    addresses: Addresses
    routes: Routes
    # A daemon adds and deletes these, so the agent does neither.
    daemon_addresses: Addresses = MappingProxyType({})


def ids_on_host(kind: Kind, state_path: Path) -> set[str]:
    """Every resource of this kind that an earlier run may have left something of."""
    folders = (path.name for path in (state_path / kind.folder).glob("[A-Za-z0-9]*") if path.is_dir())
    return {*folders, *map(kind.id_of, verbs.list_namespaces(kind.prefix))}


def load_record(file: StateFile[_T]) -> _T | None:
    """A record only spares work, so a pass goes on without one that can't be used."""
    try:
        return file.load()
    except UnusableState as error:
        LOG.warning("%s; it is made anew", error)
        return None


class Namespace:
    def __init__(self, kind: Kind, resource_id: str, state_path: Path) -> None:
        self.name = kind.prefix + resource_id
        self.folder = state_path / kind.folder / resource_id
        self.spec: NamespaceSpec | None = None
        # The device on the switch for each one in the namespace.
        self.plugs: dict[str, str] = {}
        self.daemons: list[Daemon] = []
        # From when it was last found to match its spec.
        self.fingerprint: int | None = None
        # Why the rules that bound its guests are not in place.
        self.unguarded: str | None = None
        self._forwards = bool(kind.sysctls["ipv4/ip_forward"])

    def add_daemon(self, program: Program, seed: Callable[[], str] = str) -> Daemon:
        self.daemons.append(Daemon(program, self.name, self.folder, seed))
        return self.daemons[-1]

    def create(self) -> None:
        """It also has the next pass look at everything."""
        self._forget()
        self.unguarded = verbs.ensure_namespace(self.name)

    def remove(self) -> None:
        self._forget()
        verbs.remove_namespace(self.name)
        if self.folder.exists():
            shutil.rmtree(self.folder)

    def _forget(self) -> None:
        self.spec = self.fingerprint = None
        for daemon in self.daemons:
            daemon.pid = None

    def set_network(self, spec: NamespaceSpec) -> dict[str, list[str]]:
        """Returns the addresses that are new, by device."""
        if spec == self.spec:
            return {}
        if not self.spec or self.spec.devices != spec.devices:
            earlier = set(self.spec.devices if self.spec else ())
            kept = {each.name: self.plugs[each.name] for each in spec.devices if each in earlier}
            others = [each for each in spec.devices if each not in earlier]
            self.plugs = kept | verbs.set_devices(self.name, others, list(kept))
        if (added := self._amend(spec)) is None:
            added = verbs.set_addresses_and_routes(
                self.name, spec.addresses, dict(spec.daemon_addresses), spec.routes
            )
        self.spec = spec
        return added

    def _amend(self, spec: NamespaceSpec) -> dict[str, list[str]] | None:
        """Write only what differs from the last spec. None if the namespace must be read and compared."""
        if not (old := self.spec and _left_of(self.spec, spec.devices)):
            return None
        if old.daemon_addresses or spec.daemon_addresses:
            # The daemon follows its own addresses, as long as it has any.
            is_same = (old.addresses, old.routes) == (spec.addresses, spec.routes)
            return {} if is_same and old.daemon_addresses and spec.daemon_addresses else None
        (addresses, routes), replaced = _beyond(spec, old), _beyond(old, spec)
        for device, gone in replaced[0].items():
            # A device that loses a prefix, or its last IPv4 address, loses routes with it.
            kept = {each for each in old.addresses.get(device, ()) if "." in each}.difference(gone)
            if gone and not (kept and all("." in each and each.endswith("/32") for each in gone)):
                return None
        try:
            return verbs.set_addresses_and_routes(self.name, addresses, {}, routes, replaced)
        except Failure:
            # Someone else has changed it.
            return None

    def differences(self, *, with_extras: bool) -> Iterator[str]:
        """Extras are the addresses and routes that someone else has added."""
        if not (spec := self.spec):
            return
        if not (found := inspection.describe_namespace(self.name)):
            yield "its namespace is missing"
            return
        if (not self._forwards) in found["forwarding"]:
            yield f"forwarding is {'off' if self._forwards else 'on'}"
        if not (found["is_guarded"] or self.unguarded):
            yield "the rules that bound its guests are missing"
        for name, mac, mtu, *_ in spec.devices:
            if not (actual := found["devices"].get(name)):
                yield f"device {name} is missing"
            elif actual != (mac, mtu):
                yield f"device {name} has {actual[0]} and MTU {actual[1]}, not {mac} and {mtu}"
        ours = {LOOPBACK, *(device.name for device in spec.devices)}
        yield from (f"device {name} is down" for name in found["down"] if name in ours)
        have = _named({name: found["addresses"].get(name, ()) for name in spec.addresses}, found["routes"])
        want = _named(spec.addresses, spec.routes)
        yield from (f"{thing} is missing" for thing in sorted(want - have))
        if with_extras:
            extras = have - want - _named(spec.daemon_addresses, {})
            yield from (f"{thing} is not wanted" for thing in sorted(extras))


def _left_of(spec: NamespaceSpec, devices: Sequence[Device]) -> NamespaceSpec | None:
    """What stays of it once the namespace has only these devices. None if the kernel must be asked."""
    if not (gone := {each.name for each in set(spec.devices).difference(devices)}):
        return spec
    cut = {to: hops for to, hops in spec.routes.items() if any(device in gone for _, device in hops)}
    if any(each.name in gone for each in devices) or any(hops[1:] for hops in cut.values()):
        return None
    return spec._replace(
        addresses={name: own for name, own in spec.addresses.items() if name not in gone},
        routes={to: hops for to, hops in spec.routes.items() if to not in cut},
    )


def _beyond(spec: NamespaceSpec, other: NamespaceSpec) -> tuple[Addresses, Routes]:
    addresses = {
        device: sorted(set(spec.addresses.get(device, ())).difference(other.addresses.get(device, ())))
        for device in {*spec.addresses, *other.addresses}
    }
    return addresses, {to: hops for to, hops in spec.routes.items() if hops != other.routes.get(to)}


def _named(addresses: Addresses, routes: Routes) -> set[str]:
    named = {f"address {each} on {device}" for device, own in addresses.items() for each in own}
    return named | {
        f"route to {to} by {via or device}" for to, hops in routes.items() for via, device in hops
    }
