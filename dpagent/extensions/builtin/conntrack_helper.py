"""Conntrack helpers, with which protocols such as FTP and TFTP pass a router's NAT."""

from collections import defaultdict

from dpagent.extensions.api import Chain, Helper, L3AgentApi, L3Extension, Rule, Section, Stage, View

# Neutron's names, each with its protocols and the kernel's helpers for them.
_HELPERS = {
    "amanda": {"udp": "amanda"},
    "ftp": {"tcp": "ftp"},
    "h323": {"tcp": "Q.931", "udp": "RAS"},
    "irc": {"tcp": "irc"},
    "netbios-ns": {"udp": "netbios-ns"},
    "pptp": {"tcp": "pptp"},
    "sane": {"tcp": "sane"},
    "sip": {"tcp": "sip", "udp": "sip"},
    "snmp": {"udp": "snmp"},
    "tftp": {"udp": "tftp"},
}

# By router: each helper with its protocol and port.
Wanted = dict[str, set[tuple[str, str, int]]]


def _obstacle(helper: str, protocol: str, port: int) -> str | None:
    if protocol not in _HELPERS.get(helper, ()):
        return f"the kernel has no helper {helper!r} for {protocol!r}"
    return None if 0 < port <= 0xFFFF else f"{port} is not a port"


_DESCRIPTIONS = {
    "helpers": "Helpers, by id.",
    "helper": "The protocol to follow.",
    "protocol": "What its control connection runs on.",
    "port": "The destination port of its control connection.",
    "routers": "The routers that use it.",
}


class ConntrackHelper(L3Extension):
    """FTP, TFTP and the like through a router's NAT."""

    descriptions = _DESCRIPTIONS

    @classmethod
    def read_section(cls, section: Section) -> Wanted:
        wanted: Wanted = defaultdict(set)
        for entry in section.entries("helpers").values():
            helper = entry.need("helper", entry.one_of(*_HELPERS))
            protocol = entry.need("protocol", entry.one_of("tcp", "udp"))
            port, routers = entry.need("port", entry.number(1, 0xFFFF)), entry.each("routers", entry.router)
            if not (helper and protocol and port):
                continue
            if obstacle := _obstacle(helper, protocol, port):
                entry.fail(obstacle, "protocol")
            for router_id in routers:
                wanted[router_id].add((helper, protocol, port))
        return dict(wanted)

    def consume_api(self, api: L3AgentApi) -> None:
        self._api = api
        self._from_file: Wanted = {}

    def handle_section(self, section: Wanted | None) -> None:
        self._from_file = section or {}

    def handle_view(self, view: View) -> None:
        problems = []
        for router in view.routers.values():
            rules = []
            for helper, protocol, port in sorted(
                {*router.conntrack_helpers, *self._from_file.get(router.id, ())}
            ):
                if obstacle := _obstacle(helper, protocol, port):
                    problems.append(f"router {router.id}: {obstacle}")
                else:
                    action = Helper(_HELPERS[helper][protocol])
                    rules.append(Rule(action, protocol=protocol, destination_ports=port))
            self._api.set_chains(router.id, [Chain("helpers", rules, Stage.ARRIVAL)] if rules else [])
        self._api.set_status("helpers", "; ".join(problems) or None, is_problem=True)
