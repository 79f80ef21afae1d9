"""A guest: a namespace with one interface, a real DHCP client and the kernel's own network stack."""

import contextlib
import re
import signal
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from ipaddress import ip_interface
from pathlib import Path
from typing import TYPE_CHECKING

from dpagent.common.errors import Failure
from dpagent.lab.sandbox import Node, Sandbox
from dpagent.lab.waiting import SLOWNESS

if TYPE_CHECKING:
    from dpagent.lab.host import Host

DEVICE = "eth0"


@dataclass
class PingStream:
    sent: int = 0
    lost: int = 0


class Guest(Node):
    def __init__(self, sandbox: Sandbox, name: str, host: "Host", tap: str, mac: str, folder: Path) -> None:
        super().__init__(sandbox, name)
        self.host = host
        self.tap = tap
        self.mac = mac
        self.address = ""
        self._script = folder / "udhcpc.sh"
        self.sysctl("ipv6/conf/default/accept_dad", 0)
        self.sysctl("ipv6/conf/default/router_solicitations", 0)
        # By default it repeats a report within a second, at random, and so in the middle of a test.
        self.sysctl("ipv6/conf/default/mldv2_unsolicited_report_interval", 1)
        host.cable(tap, self, DEVICE)
        host.make_silent(tap)
        self.ip(f"link set {DEVICE} address {mac} up")

    def configure(self, *addresses: str) -> None:
        """Give the guest addresses by hand, each with its prefix length."""
        self.ip(*(f"address replace {address} dev {DEVICE}" for address in addresses))
        self.address = self.address or str(ip_interface(addresses[0]).ip)

    def try_lease(self, *options: str, tries: int = 8) -> dict[str, str] | None:
        if not self._script.exists():
            self._script.write_text(resources.files(__package__).joinpath("udhcpc.sh").read_text())
            self._script.chmod(0o755)
        patience = ["-t", tries, "-T", 1 if tries > 1 else 10]
        client = ["busybox", "udhcpc", "-i", DEVICE, "-s", self._script, "-f", "-n", "-q", *patience]
        result = self.attempt(*client, "-O", "mtu", "-O", "staticroutes", *options)
        if result.returncode:
            return None
        lease = dict(re.findall(r"^lease (\w+)=(.*)$", result.stdout, re.MULTILINE))
        self.address = lease["ip"]
        return lease

    def lease(self, *options: str) -> dict[str, str]:
        if lease := self.try_lease(*options):
            return lease
        raise Failure(f"{self.name} got no lease")

    def reaches(self, target: "Guest | str", *options: object, seconds: int = 8) -> bool:
        address = target if isinstance(target, str) else target.address
        deadline = time.monotonic() + seconds * SLOWNESS
        # ping gives up at the first ICMP error, such as one for a neighbour that failed earlier.
        while self.attempt("ping", "-n", "-c", 1, "-i", 0.1, "-w", 1, *options, address).returncode:
            if time.monotonic() > deadline:
                return False
        return True

    def connects(self, target: "Guest", port: int, *, address: str = "", seconds: float = 8) -> bool:
        """Whether a TCP handshake with a listener on the target completes."""
        address = address or target.address
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with (
            target.open_socket(family, socket.SOCK_STREAM) as listener,
            self.open_socket(family, socket.SOCK_STREAM) as client,
        ):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((address, port))
            listener.listen()
            client.settimeout(seconds)
            return client.connect_ex((address, port)) == 0

    def fetch_through(self, address: str, url: str) -> str:
        """What the guest of real Nova at this address gets from the URL."""
        return self.run("busybox", "wget", "-qO-", f"http://{address}/cgi-bin/fetch?{url}")

    @contextlib.contextmanager
    def pinging(self, target: "Guest | str") -> Iterator[PingStream]:
        """Ping every 10 ms for the length of the block."""
        address = target if isinstance(target, str) else target.address
        if not self.reaches(address):
            raise Failure(f"{self.name} does not reach {address}")
        stream = PingStream()
        log = self._script.with_name(f"ping-{self.name}-{address}.log")
        with log.open("w") as output:
            ping = self.spawn("ping", "-n", "-i", 0.01, "-c", 30_000, address, output=output)
        try:
            yield stream
            # The path keeps its order, so this answer comes after those to all earlier pings.
            is_reachable = self.reaches(target)
        finally:
            ping.send_signal(signal.SIGINT)
            ping.wait()
        text = log.read_text()
        answers = [int(number) for number in re.findall(r"bytes from .* icmp_seq=(\d+)", text)]
        stream.sent = int(re.findall(r"(\d+) packets transmitted", text)[0])
        last = max(answers, default=0) if is_reachable else stream.sent
        stream.lost = len(set(range(1, last + 1)) - set(answers))
