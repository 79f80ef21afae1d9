"""The `sfc` extension."""

from oslo_config import cfg

from dpagent.extensions.api import L2AgentApi, L2Extension, Port, Section, View
from dpagent.extensions.builtin.sfc.chains import Chain
from dpagent.extensions.builtin.sfc.section import read
from dpagent.extensions.builtin.sfc.steering import Layout, Steering, Step, number_steps

_DESCRIPTIONS = {
    "chains": "Chains, by id.",
    "classifier": "Which traffic to steer.",
    "source_port": "The id of the port that sends it.",
    "protocol": "A name or a number. The default is any.",
    "ip_version": "The default is both.",
    "source_ip_prefix": "The CIDR that it comes from.",
    "destination_ip_prefix": "The CIDR that it goes to.",
    "source_port_range": "The source port, or a range such as 8000:8099.",
    "destination_port": "The destination port, or a range such as 8000:8099.",
    "hops": "The instances that it passes, in order.",
    "group": "In place of ingress and egress: instances that share the connections.",
    "ingress": "The port by which frames enter the instance.",
    "egress": "The port by which they leave it. It may be the same.",
    "routed": "True if the instance routes the packets, rather than bridging them.",
    "symmetric": "If true, replies pass the same instances in reverse.",
    "bypass": "If true, traffic skips a missing hop. Otherwise it is dropped there.",
}


class Sfc(L2Extension):
    """Service chains, which steer a port's traffic through other guests."""

    descriptions = _DESCRIPTIONS
    # A port whose chain is not in place would send round it.
    fail_closed = True
    options = (cfg.PortOpt("udp_port", default=4793, min=1, help="The VXLAN port for hops on other hosts."),)

    @classmethod
    def read_section(cls, section: Section) -> dict[str, Chain]:
        return read(section)

    def consume_api(self, api: L2AgentApi) -> None:
        self._api = api
        self._layout = Layout(api)
        self._chains: dict[str, Chain] = {}
        self._steps: dict[Step, int] = {}
        self._named: dict[str, None] = {}
        self._stated_for: object = None

    def handle_section(self, section: dict[str, Chain] | None) -> None:
        for name in self._chains:
            self._api.set_status(name, None)
        self._chains, self._stated_for = section or {}, None
        self._steps = number_steps(self._chains)
        self._named = {
            port: None for each in self._chains.values() for port in (each.source, *each.hop_ports)
        }
        self.handle_view(self._api.view)

    def handle_port(self, port: Port) -> None:
        # The port may be let through as soon as this returns.
        if port.id in self._named:
            self.handle_view(self._api.view)

    def handle_view(self, view: View) -> None:
        inputs = [(view.ports.get(name), view.locations.get(name)) for name in self._named]
        if inputs == self._stated_for:
            return
        steering = Steering(self._layout, self._chains, self._steps, view)
        self._layout.bridge.set_flows("chains", steering.flows)
        self._api.watch_floods("wires", steering.wires)
        for name, chain in self._chains.items():
            problems = "; ".join(steering.problems(chain))
            line = f"chain {name}: {problems or f'steers traffic of {chain.source}'}"
            self._api.set_status(name, line if steering.concerns(chain) else None, is_problem=bool(problems))
        self._stated_for = inputs
