"""Keeps guests from reaching the TCP ports that the model lists."""

from dpagent.extensions.api import Flow, Hook, L2AgentApi, L2Extension, Port, Section

IPV4, IPV6, TCP = 0x0800, 0x86DD, 6


class Blocklist(L2Extension):
    # A port that could not be filtered stays down.
    fail_closed = True

    @classmethod
    def read_section(cls, section: Section) -> list[int]:
        return section.each("tcp_ports", section.number(1, 65535))

    def consume_api(self, api: L2AgentApi) -> None:
        self.api = api
        self.bridge = api.request_int_br()
        self.table = self.bridge.request_table("blocked", Hook.FROM_PORT)
        self.blocked: list[int] = []

    def handle_section(self, section: list[int] | None) -> None:
        self.blocked = section or []
        self.api.set_status("blocked", f"{len(self.blocked)} TCP ports are blocked")
        for port in self.api.view.ports.values():
            self.handle_port(port)

    def handle_port(self, port: Port) -> None:
        flows = [
            Flow(self.table, match={"port": port.ofport, "eth_type": ip, "ip_proto": TCP, "tcp_dst": number})
            for ip in (IPV4, IPV6)
            for number in self.blocked
        ]
        self.bridge.set_flows(port.id, flows)

    def delete_port(self, port: Port) -> None:
        self.bridge.set_flows(port.id, [])
