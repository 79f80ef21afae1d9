"""The verbs that remove what Neutron's own agents made. Each refuses while that agent runs."""

import contextlib
import os
import re
import signal
import socket
from collections.abc import Iterator
from pathlib import Path

from dpagent.common import linux, names
from dpagent.common.errors import Failure
from dpagent.privileged import context, daemons, links, netns, nft
from dpagent.privileged.checks import checked

_INTERPRETER = re.compile(r"python[\d.]*|(ba|da)?sh")
_UUID = "([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})"
_ROUTER = re.compile(f"(?:{names.ROUTER_NAMESPACE}|{names.SNAT_NAMESPACE}){_UUID}")
_FLOATING = re.compile(f"fip-{_UUID}")
_ROUTER_DEVICE = re.compile(r"(q[rg]|ha|sg|rfp)-[0-9a-f]{8}-[0-9a-f]{1,2}")
# The tables that the kernel's own routing rules name: default, main and local.
_KERNELS_TABLES = 253, 254, 255
_DHCP_DEVICE = re.compile(r"tap[0-9a-f]{8}-[0-9a-f]{2}")
# It forwards nothing, and keeps conntrack on.
_PLACEHOLDER: nft.Json = {
    "name": "forward",
    "hook": ["filter", "forward", 0],
    "rules": [
        [{"match": {"op": "in", "left": {"ct": {"key": "state"}}, "right": "invalid"}}],
        [{"drop": None}],
    ],
}


def running_programs() -> Iterator[tuple[str, int]]:
    """The name and pid of each process in our network namespace. A script goes by its own name."""
    # Unlike ns/net, anyone may look at this file, and each namespace has its own.
    here = os.stat("/proc/thread-self/net/dev").st_ino
    for process in daemons.everyone():
        # Neutron's agents also retitle themselves, as "name: master process".
        words = [
            Path(word).name.rstrip(":") for word in " ".join(process.arguments).split() if word[0] != "-"
        ]
        with contextlib.suppress(OSError):
            if words and os.stat(f"/proc/{process.pid}/net/dev").st_ino == here:
                yield words[1] if words[1:] and _INTERPRETER.fullmatch(words[0]) else words[0], process.pid


def refuse_beside(binary: str) -> None:
    if pid := dict(running_programs()).get(binary):
        raise Failure(f"the privileged helper refuses that while {binary} runs, as process {pid}; stop it")


def _kill(program: str, text: str) -> None:
    """Those daemons of the calling thread's namespace that have `text` in an argument."""
    for name, pid in running_programs():
        for mark in daemons.inspect(pid).arguments if name == program else ():
            if text in mark:
                daemons.send(pid, program, mark, signal.SIGKILL, wait_seconds=2)


def _stop_vrrp(router_id: str) -> None:
    """A master that is asked to stop tells its standbys, and one takes over at once."""
    for name, pid in sorted(running_programs(), key=lambda each: each[0] == "keepalived"):
        arguments = daemons.inspect(pid).arguments
        if name.startswith(("keepalived", "neutron-keepalived-state-change")):
            number = signal.SIGTERM if name == "keepalived" else signal.SIGKILL
            for mark in [each for each in arguments if router_id in each][:1]:
                daemons.send(pid, os.path.basename(arguments[0]), mark, number, wait_seconds=2)


def adopt_router(name: str) -> None:
    """In a takeover, empty a namespace of Neutron's L3 agent and keep it, for its NAT sessions."""
    if not (context.is_takeover() and (router := _ROUTER.fullmatch(name)) and netns.is_live(name)):
        return
    refuse_beside(names.L3_BINARY)
    with netns.inside(name), netns.netlink() as ip:
        devices = {index for index, device in socket.if_nameindex() if _ROUTER_DEVICE.fullmatch(device)}
        if not devices:
            return
        _stop_vrrp(router[1])
        for program in ("radvd", "haproxy", "conntrackd"):
            _kill(program, f"/{router[1]}")
        links.remove(ip, _ROUTER_DEVICE)
        for family in (socket.AF_INET, socket.AF_INET6):
            for rule in list(ip.rule("dump", family=family)):
                if rule.get("table") not in _KERNELS_TABLES:
                    ip.rule("del", family=family, priority=rule.get("priority"), table=rule.get("table"))
        # An internal port is the switch's to delete.
        for index in devices & dict(socket.if_nameindex()).keys():
            ip.link("set", index=index, state="down")
            ip.flush_addr(index=index)
            ip.link("set", index=index, ifname=f"retired{index}")
        listings = (Path(f"/proc/thread-self/net/{family}_tables_names") for family in ("ip", "ip6"))
        if not any(path.exists() and path.read_text() for path in listings):
            # Conntrack's NAT would stop with the last rule that needs it, until ours are in.
            nft.replace({nft.CORE_TABLE: [_PLACEHOLDER]}, only_check=False)
            nft.delete([table for table in nft.listing() if table[1] != nft.CORE_TABLE])
            netns.mark(ip)
            return
    # Only iptables-legacy could remove its rules, so this router starts afresh.
    linux.unmount(netns.FOLDER / name)


@context.default.entrypoint
def evict_stock_server(device: str) -> None:
    """Remove Neutron's DHCP namespace that holds this device, with its dnsmasq."""
    if not context.is_takeover():
        raise Failure("the privileged helper refuses that outside a takeover")
    refuse_beside(names.DHCP_BINARY)
    # It is the device itself, or with ovs_use_veth its peer.
    inner = {checked(_DHCP_DEVICE, device), device.replace("tap", "ns-")}
    for path in netns.FOLDER.glob(f"{names.DHCP_NAMESPACE}*"):
        if not netns.is_live(path.name) or netns.is_ours(path.name):
            continue
        with netns.inside(path.name):
            if inner.isdisjoint(name for _, name in socket.if_nameindex()):
                continue
            _kill("dnsmasq", f"/{path.name.removeprefix(names.DHCP_NAMESPACE)}/leases")
        linux.unmount(path)
        path.unlink()


@context.default.entrypoint
def evict_floating_namespaces() -> None:
    """Remove those in which Neutron's L3 agent serves a host's floating IPs."""
    if not context.is_takeover():
        raise Failure("the privileged helper refuses that outside a takeover")
    refuse_beside(names.L3_BINARY)
    for path in netns.FOLDER.glob("fip-*"):
        if _FLOATING.fullmatch(path.name) and netns.is_live(path.name):
            linux.unmount(path)
            path.unlink()
