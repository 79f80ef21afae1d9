"""The `sfc` extension."""

from oslo_config import cfg

from dpagent.extensions.api import L2AgentApi, L2Extension, Port, Section, View
from dpagent.extensions.builtin.sfc.chains import Chain
from dpagent.extensions.builtin.sfc.section import read
from dpagent.extensions.builtin.sfc.steering import Layout, Steering, Step, number_steps


class Sfc(L2Extension):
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
