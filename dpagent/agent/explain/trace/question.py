"""What `trace` is asked: checked, and written again as a command for another host."""

import shlex
from collections.abc import Mapping
from typing import NamedTuple

from dpagent.agent.explain.trace.frame import Arrival, Frame
from dpagent.common.errors import BadInput
from dpagent.common.text import quote
from dpagent.model import protocols, values
from dpagent.model.packet import DHCP_SOURCE_PORTS, ECHO_REQUEST, SOME_SOURCE_PORT, Packet
from dpagent.model.resources import Address


def address_or_none(text: str) -> Address | None:
    try:
        return values.address(text)
    except ValueError:
        return None


def address_in(flag: str, text: str) -> Address:
    try:
        return values.address(text)
    except ValueError as error:
        raise BadInput(f"{flag} {quote(text)} {error}") from None


class Question(NamedTuple):
    sender: str
    to: str
    protocol: str
    port: int
    source: Address | None = None
    source_port: int | None = None
    via: str | None = None
    arrival: Arrival = Arrival()

    @classmethod
    def read(cls, request: Mapping[str, object]) -> "Question":
        match {"source": None, "source_port": None, "via": None, "arriving": None, **request}:
            case {
                "from": str(sender),
                "to": str(to),
                "protocol": "tcp" | "udp" | "icmp" as protocol,
                "port": int(port),
                "source": str() | None as source,
                "source_port": int() | None as source_port,
                "via": str() | None as via,
                "arriving": str() | None as arriving,
            } if all(0 <= each <= 0xFFFF for each in (port, source_port or 0)):
                if source_port and protocol == "icmp":
                    raise BadInput("--source-port needs --tcp or --udp")
                return cls(
                    sender,
                    to,
                    str(protocol),
                    int(port),
                    None if source is None else address_in("--source", source),
                    source_port and int(source_port),
                    via,
                    Arrival() if arriving is None else Arrival.parse(arriving),
                )
        raise BadInput("the agent knows no such request; restart it if dpagent has been upgraded")

    def packet(self, source: Address, destination: Address) -> Packet:
        version = destination.version
        if source.version != version:
            raise BadInput(f"{source} can't send to {destination}, which is an IPv{version} address")
        if self.protocol == "icmp":
            return Packet(source, destination, protocols.ICMP_OF_VERSION[version], ECHO_REQUEST[version])
        source_port = self.source_port or self._usual_source_port(destination)
        return Packet(source, destination, protocols.BY_NAME[self.protocol], self.port, source_port)

    def _usual_source_port(self, destination: Address) -> int:
        of_dhcp = DHCP_SOURCE_PORTS[destination.version] if self.protocol == "udp" else {}
        return of_dhcp.get(self.port, SOME_SOURCE_PORT)

    def carrying_on(self, frame: Frame) -> "Question":
        packet = frame.packet
        onward = Question(str(packet.source), str(packet.destination), self.protocol, packet.port)
        is_usual = packet.source_port == onward._usual_source_port(packet.destination)
        source_port = None if is_usual else packet.source_port
        return onward._replace(source_port=source_port, via=self.via, arrival=Arrival.of(frame))

    def command(self) -> str:
        flags = {
            "from": self.sender,
            "to": self.to,
            self.protocol: None if self.protocol == "icmp" else self.port,
            "source": self.source,
            "source-port": self.source_port,
            "via": self.via,
            "arriving": str(self.arrival) or None,
        }
        words = ["dpagent", "trace"]
        for flag, text in ((flag, str(value)) for flag, value in flags.items() if value is not None):
            words += [f"--{flag}={text}"] if text.startswith("-") else [f"--{flag}", text]
        return shlex.join(words)
