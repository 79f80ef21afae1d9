"""The commands and their arguments."""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from dpagent import __version__

_Command = Callable[..., argparse.ArgumentParser]


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return min(float(text), 10**8)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def _port(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 6 and 0 < int(text) <= 0xFFFF):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to 999999999")
    return int(text)


def _takes_a_path(argument: argparse.Action) -> None:
    """For the shell's completion."""
    argument.complete = {"bash": "_shtab_compgen_files", "zsh": "_files"}  # type: ignore[attr-defined]


def make_parser() -> argparse.ArgumentParser:
    configured = argparse.ArgumentParser(add_help=False)
    for flag, metavar, meaning in (
        (
            "--config-file",
            "FILE",
            "an ini file; repeat it, and later files win (default: /etc/dpagent/dpagent.conf)",
        ),
        ("--config-dir", "FOLDER", "a folder whose *.conf files are read in alphabetical order"),
    ):
        option = configured.add_argument(
            flag,
            metavar=metavar,
            dest="config",
            action="append",
            default=[],
            type=lambda text, flag=flag: (flag, Path(text)),  # type: ignore[misc]
            help=meaning,
        )
        _takes_a_path(option)
    reporting = argparse.ArgumentParser(add_help=False)
    reporting.add_argument("--json", action="store_true", help="print JSON")

    parser = argparse.ArgumentParser(
        prog="dpagent", description="The Open vSwitch, DHCP and router agent of a host."
    )
    parser.add_argument("--version", action="version", version=f"dpagent {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str, text: str, *, is_configured: bool = True, reports: bool = True
    ) -> argparse.ArgumentParser:
        parents = [configured] * is_configured + [reporting] * reports
        return commands.add_parser(name, help=text, description=text, parents=parents, allow_abbrev=False)

    for add in (_add_running, _add_modelling, _add_looking, _add_setting_up):
        add(command)
    return parser


def _add_running(command: _Command) -> None:
    run = command("run", "run the daemon in the foreground", reports=False)
    run.add_argument("--takeover", action="store_true", help="adopt this host from Neutron's stopped agents")
    run.add_argument("--eventlet", action="store_true", help="run on eventlet, for extensions written for it")
    status = command("status", "show what this host serves and, for all it does not, why")
    status.add_argument(
        "--wait",
        metavar="SECONDS",
        type=_seconds,
        help="first wait until the model and the plugged ports are applied",
    )
    status.add_argument("port", metavar="PORT", nargs="?", help="explain this port alone")
    plug = command("plug", "connect a namespace, a device or a libvirt guest to a port")
    unplug = command("unplug", "remove what 'plug' made for a port")
    for each in (plug, unplug):
        each.add_argument("port", metavar="PORT", help="a port's id, or its name, address or MAC")
    guest = plug.add_mutually_exclusive_group(required=True)
    guest.add_argument("--netns", metavar="NAME", help="a network namespace's name, or a process id")
    guest.add_argument("--interface", metavar="DEVICE", help="an existing tap or NIC")
    guest.add_argument("--libvirt", action="store_true", help="only print the <interface> for a domain")
    failover = command("failover", "hand an HA router over from this host to a standby")
    which = failover.add_mutually_exclusive_group(required=True)
    which.add_argument("router", metavar="ROUTER", nargs="?", help="a router's id")
    which.add_argument("--all", action="store_true", help="every router whose master this host is")


def _add_modelling(command: _Command) -> None:
    check = command("check", "validate a model, without root or Open vSwitch")
    plan = command("plan", "show what the running agent would change for a model")
    for each in (check, plan):
        meaning = "a YAML or JSON file, or a folder of them"
        _takes_a_path(each.add_argument("model", metavar="MODEL", type=Path, help=meaning))
    command("schema", "print a JSON Schema of the model, for editors", is_configured=False, reports=False)


def _add_looking(command: _Command) -> None:
    verify = command("verify", "compare the switch and the namespaces with what is wanted")
    verify.add_argument("--repair", action="store_true", help="mend what differs")
    flows = command("flows", "list the installed flows, with their names and counters")
    flows.add_argument(
        "resource", metavar="ID", nargs="?", help="only those of this port, segment, group or extension"
    )
    trace = command("trace", "follow a packet through switches and routers, and explain the verdict")
    trace.add_argument(
        "--from",
        dest="sender",
        metavar="SENDER",
        required=True,
        help="a port, a router, or an address outside",
    )
    trace.add_argument("--to", metavar="ADDRESS", required=True, help="an IP address, or a port")
    kind = trace.add_mutually_exclusive_group()
    for name in ("tcp", "udp"):
        kind.add_argument(f"--{name}", metavar="N", type=_port, help=f"{name.upper()} to this port")
    kind.add_argument("--icmp", action="store_true", help="a ping (the default)")
    trace.add_argument("--source", metavar="ADDRESS", help="send from this address, not the port's own")
    trace.add_argument("--source-port", metavar="N", type=_port, help="default: DHCP's own, or else 50000")
    trace.add_argument(
        "--via", metavar="NEIGHBOUR", help="the port or next hop to take where the model leaves a choice"
    )
    trace.add_argument(
        "--arriving", metavar="FRAME", help="carry on another host's trace, which prints this value"
    )
    monitor = command("monitor", "show the packets that the switch drops, and why, as it happens")
    monitor.add_argument("port", metavar="PORT", nargs="?", help="only those from and to this port")
    monitor.add_argument("--allowed", action="store_true", help="also show new connections that are allowed")
    history = command("history", "show what has changed on this host, and when")
    history.add_argument(
        "resource", metavar="RESOURCE", nargs="?", help="only this port, group, router or segment"
    )
    capture = command("capture", "run tcpdump on a port", reports=False)
    capture.add_argument("port", metavar="PORT", help="a guest's, a router's or a DHCP server's")
    capture.add_argument("filter", metavar="FILTER", nargs="*", help="as tcpdump takes it")
    capture.add_argument("-c", "--count", metavar="N", type=_count, help="stop after this many frames")
    _takes_a_path(
        capture.add_argument(
            "-w", "--write", metavar="FILE", type=Path, help="save them as pcap; - is standard output"
        )
    )
    bundle = command(
        "support-bundle", "gather this host's state, without secrets, into one file", reports=False
    )
    _takes_a_path(bundle.add_argument("--output", metavar="FILE", type=Path, required=True, help="a .tar.gz"))
    topology = command("topology", "draw this host's bridges, segments, ports and namespaces")
    topology.add_argument("--format", choices=("text", "dot", "svg"), default="text", help="default: text")
    doctor = command("doctor", "check this host's switch, versions, mappings, MTUs, privileges and broker")
    doctor.add_argument(
        "--takeover", action="store_true", help="also name all that stands in the way of 'run --takeover'"
    )


def _add_setting_up(command: _Command) -> None:
    install = command(
        "install",
        "install the systemd unit, its users, sudoers, rootwrap and a sample configuration",
        is_configured=False,
        reports=False,
    )
    install.add_argument(
        "--root", metavar="FOLDER", type=Path, default=Path("/"), help="install into an image mounted here"
    )
    command(
        "completion", "print a shell's completion script", is_configured=False, reports=False
    ).add_argument("shell", choices=("bash", "zsh"))
    demo = command("demo", "show two hosts and their guests in a throw-away lab", is_configured=False)
    demo.add_argument("--keep", action="store_true", help="leave the lab up to explore")
    demo.add_argument("--neutron", action="store_true", help="run the hosts under a real neutron-server")
    demo.add_argument("--nova", action="store_true", help="boot a guest through real Nova, and migrate it")
    command("cleanup", "remove all that the agent made, and nothing else")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = make_parser()
    arguments, rest = parser.parse_known_args(argv)
    # Before Python 3.12, argparse leaves out a filter that follows an option.
    if arguments.command == "capture" and not any(word.startswith("-") for word in rest):
        arguments.filter += rest
        return arguments
    return parser.parse_args(argv) if rest else arguments
