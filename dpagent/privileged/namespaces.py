"""The verbs that make, change and remove a namespace of any kind, and run its daemons."""

import contextlib
import signal
import socket
from collections.abc import Mapping, Sequence
from ipaddress import ip_address, ip_interface, ip_network
from pathlib import Path
from typing import Any

from dpagent.common.errors import Failure, explain
from dpagent.privileged import (
    addressing,
    daemons,
    dhcp,
    guards,
    links,
    netns,
    probes,
    router,
    run_folder,
    takeover,
)
from dpagent.privileged.checks import ADDRESS, MAC, checked, state_path
from dpagent.privileged.context import default
from dpagent.privileged.kinds import Kind, Program, kind_among

KINDS = (dhcp.KIND, *router.KINDS)
_Routes = Mapping[str, Sequence[tuple[str | None, str]]]


def kind_of(namespace: str) -> Kind:
    return kind_among(KINDS, namespace)


def _folder(namespace: str) -> Path:
    kind = kind_of(namespace)
    return state_path() / kind.folder / kind.id_of(namespace)


def program_in(namespace: str, name: str) -> tuple[Program, str]:
    """The program, and the argument that marks its processes."""
    for program in kind_of(namespace).programs:
        if program.name == name:
            return program, program.mark(_folder(namespace))
    raise Failure(f"the privileged helper refuses the program {name!r} in {namespace}")


def _stop_daemons(namespace: str) -> None:
    for program in kind_of(namespace).programs:
        daemons.stop(program.name, program.mark(_folder(namespace)))


@default.entrypoint
def list_namespaces(prefix: str) -> list[str]:
    present = (path.name for path in netns.FOLDER.glob("*"))
    return [name for name in present if name.startswith(prefix) and netns.is_ours(name)]


@default.entrypoint
def ensure_namespace(namespace: str) -> str | None:
    """Returns why it has no guard, if so. It works without one."""
    kind = kind_of(namespace)
    if not netns.is_ours(namespace):
        if _folder(namespace).exists():
            # They would be left running in the namespace that lost its name.
            _stop_daemons(namespace)
        takeover.adopt_router(namespace)
        netns.ensure(namespace)
    problem = None
    with netns.own(namespace) as ip:
        try:
            if not guards.is_in_place(kind.guard, neighbours := guards.most_neighbours(ip)):
                guards.install(kind.guard, neighbours)
        except (Failure, OSError) as error:
            problem = explain(error)
        # The guard has loaded conntrack, whose settings exist only then.
        for setting in kind.sysctls.items():
            links.sysctl(*setting)
    return problem


@default.entrypoint
def set_devices(
    namespace: str, devices: Sequence[tuple[str, str, int, bool, bool]], spare: Sequence[str] = ()
) -> dict[str, str]:
    """Takes each as a `Device`, and returns its device to plug. Of the others, only `spare` stay."""
    kind = kind_of(namespace)
    pairs = [
        links.Pair(
            checked(kind.device, name), kind.plug(namespace, name), checked(MAC, mac), int(mtu), is_shared
        )
        for name, mac, mtu, _, is_shared in devices
    ]
    plugs = links.ensure(namespace, kind.device, pairs, spare)
    with netns.inside(namespace):
        for name, _, _, accepts_adverts, _ in devices:
            links.sysctl(f"ipv6/conf/{name}/accept_ra", 2 if accepts_adverts else 0)
    return plugs


@default.entrypoint
def set_addresses_and_routes(
    namespace: str,
    addresses: Mapping[str, Sequence[str]],
    daemon_addresses: Mapping[str, Sequence[str]],
    routes: _Routes,
    replaced: tuple[Mapping[str, Sequence[str]], _Routes] | None = None,
) -> dict[str, list[str]]:
    """`daemon_addresses` are neither added nor deleted. Returns the addresses that are new, by device.

    With `replaced`, only those addresses and routes give way, and the rest are neither read nor changed.
    """
    kind = kind_of(namespace)

    def index(device: str) -> int:
        return socket.if_nametoindex(device if device == links.LOOPBACK else checked(kind.device, device))

    def parsed(by_device: Mapping[str, Sequence[str]]) -> addressing.Addresses:
        return {
            index(device): {ip_interface(checked(ADDRESS, text)) for text in texts}
            for device, texts in by_device.items()
        }

    def parsed_routes(by_destination: _Routes) -> addressing.Routes:
        return {
            ip_network(checked(ADDRESS, destination)): {
                (via and str(ip_address(checked(ADDRESS, via))), index(device)) for via, device in hops
            }
            for destination, hops in by_destination.items()
        }

    with netns.own(namespace) as ip:
        known, known_routes = (parsed(replaced[0]), parsed_routes(replaced[1])) if replaced else (None, None)
        added = addressing.set_addresses(ip, parsed(addresses), parsed(daemon_addresses), known)
        addressing.set_routes(ip, parsed_routes(routes), known_routes)
        return {socket.if_indextoname(device): sorted(map(str, new)) for device, new in added.items() if new}


@default.entrypoint
def remove_namespace(namespace: str) -> None:
    kind = kind_of(namespace)
    _stop_daemons(namespace)
    if kind in router.KINDS:
        run_folder.remove(_folder(namespace))
    if netns.is_ours(namespace):
        # A socket that is still open would keep the namespace, and so its devices, alive.
        with netns.own(namespace) as ip:
            links.remove(ip, kind.device)
    netns.remove(namespace)


@default.entrypoint
def find_daemon(namespace: str, name: str, settings: Sequence[Any], probe: str) -> int | None:
    """Its pid, if it runs as it would be started now, and answers. A worker that outlived it does not."""
    program, mark = program_in(namespace, name)
    launch = program.launch(_folder(namespace), *settings)
    for process in daemons.find(name, mark)[:1]:
        is_current = process.arguments[1:] in (launch.arguments, launch.released_arguments)
        if is_current and not probes.silent([(namespace, process.pid, probe)]):
            # If its spec is damaged, the caller writes that again and reloads it.
            with contextlib.suppress(Failure):
                if program.configure(_folder(namespace)):
                    if not program.reloads:
                        return None
                    daemons.send(process.pid, name, mark, signal.SIGHUP)
            return process.pid
    return None


@default.entrypoint
def start_daemon(namespace: str, name: str, settings: Sequence[Any]) -> int:
    (program, mark), folder = program_in(namespace, name), _folder(namespace)
    if not netns.is_ours(namespace):
        raise Failure(f"namespace {namespace} is not the agent's")
    daemons.hand_over(state_path(), folder.relative_to(state_path()) / program.writes)
    launch = program.launch(folder, *settings)
    file = program.locate(folder) if program.locate else daemons.program(name, program.package)
    program.configure(folder)
    for path in launch.stale_files:
        path.unlink(missing_ok=True)
    daemons.start(
        namespace,
        folder,
        [file, *launch.arguments],
        feed=launch.feed,
        log=launch.log,
        directory=launch.directory,
        capabilities=program.capabilities,
        forks=program.forks,
    )
    if not program.forks:
        daemons.await_process(name, mark)
    if launch.sign_of_life:
        daemons.await_file(launch.sign_of_life, name, mark)
    if processes := daemons.find(name, mark):
        return processes[0].pid
    raise Failure(f"{name} ended as soon as it had started")


@default.entrypoint
def reload_daemon(namespace: str, name: str, pid: int) -> None:
    program, mark = program_in(namespace, name)
    program.configure(_folder(namespace))
    daemons.send(pid, name, mark, signal.SIGHUP)


@default.entrypoint
def stop_daemon(namespace: str, name: str) -> None:
    daemons.stop(name, program_in(namespace, name)[1])
