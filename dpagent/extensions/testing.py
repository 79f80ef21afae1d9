"""Running an extension in a test, without root, threads or Open vSwitch. See docs/extension-api.md."""

import dataclasses
import itertools
import json
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from ipaddress import ip_address, ip_interface
from pathlib import Path
from typing import Any, Generic, TypeVar

from oslo_config import cfg

from dpagent.common import names
from dpagent.common.errors import Failure
from dpagent.extensions import fields
from dpagent.extensions.agent_api import STATUS, Context
from dpagent.extensions.base import Extension, L2Extension, L3Extension
from dpagent.extensions.driver import Driver, L2Driver, L3Driver
from dpagent.extensions.flows import CONTINUE, Action, Flow, Goto, Table
from dpagent.extensions.l2_api import FLOWS, PACKET, L2AgentApi, Packet
from dpagent.extensions.l3_api import CHAINS, PART, WAITER, L3AgentApi
from dpagent.extensions.runner import Call, Runner, Statements
from dpagent.extensions.view import Port, Segment, View
from dpagent.l3.extension_input import ADDRESSES, ROUTES
from dpagent.l3.rules import Chain
from dpagent.model.format.document import VERSION
from dpagent.model.format.problems import ModelError
from dpagent.model.format.reader import read_extensions_only
from dpagent.model.locality import Location
from dpagent.model.resources import FloatingIp, NetworkType
from dpagent.model.routers import RouterInfo, RouterPort
from dpagent.ovs.flow import EXTENSION_OWNERS
from dpagent.ovs.match import Masked
from dpagent.ovs.pipeline.hooks import Hook
from dpagent.ovs.settings import SwitchSettings

__all__ = ["FakeNeutron", "L2Harness", "L3Harness", "SectionError"]

_Extension = TypeVar("_Extension", bound=Extension)
_L2 = TypeVar("_L2", bound=L2Extension)
_L3 = TypeVar("_L3", bound=L3Extension)
_NAME = "tested"


class SectionError(Exception):
    """The extension refused its section. The text is what `dpagent check` would print."""


class FakeNeutron:
    """A server for a test. `answers` has a function for each RPC method, and `objects` what can be pulled."""

    def __init__(self) -> None:
        self.is_connected = True
        self.answers: dict[str, Callable[..., Any]] = {}
        self.objects: list[dict[str, Any]] = []
        # Each call and cast, as its method and arguments.
        self.calls: list[tuple[str, dict[str, Any]]] = []


class _FakeConnection:
    def __init__(self, server: FakeNeutron) -> None:
        self.handlers: dict[str, Callable[[str, dict[str, Any]], Any]] = {}
        self.pins: dict[str, str] = {}
        self._server = server

    @property
    def is_connected(self) -> bool:
        return self._server.is_connected

    def call(self, topic: str, version: str, method: str, arguments: dict[str, Any], *, wait: bool) -> Any:
        self._server.calls.append((method, arguments))
        if method == "bulk_pull":
            filters = {"object_name": [arguments["resource_type"]]} | arguments["filter_kwargs"]
            return [
                each for each in self._server.objects if all(each[key] in filters[key] for key in filters)
            ]
        if wait and method not in self._server.answers:
            raise Failure(f"the test's server has no answer to {method}")
        return self._server.answers[method](**arguments) if method in self._server.answers else None

    def listen(self, topic: str, name: str, handler: Callable[[str, dict[str, Any]], Any]) -> None:
        self.handlers[topic] = handler

    def pin(self, resource_type: str, version: str) -> None:
        self.pins[resource_type] = version

    def resync(self) -> None:
        """A test calls the harness's own `resync`."""


class _Harness(Generic[_Extension]):
    """Each method returns when the extension has dealt with it, and raises what the extension raised."""

    _driver: Driver[Any, Any]

    def __init__(
        self,
        kind: type[_Extension],
        options: Mapping[str, Any],
        view: View,
        neutron: FakeNeutron | None,
        state_path: Path | None,
    ) -> None:
        self._kind = kind
        self._now = 0.0
        self._stated: Statements = {}
        self._link = _FakeConnection(neutron) if neutron else None
        if state_path is None:
            self._folder = tempfile.TemporaryDirectory(prefix="dpagent-harness-")
            state_path = Path(self._folder.name)
        conf = cfg.ConfigOpts()
        conf.register_opts(kind.options, group=_NAME)
        for name, value in options.items():
            conf.set_override(name, value, _NAME)
        runner = Runner(lambda: None, lambda: self._now)
        self._context = Context(
            _NAME, runner, conf[_NAME] if kind.options else None, state_path, self._link, view
        )

    @property
    def extension(self) -> _Extension:
        extension: _Extension = self._driver.extension
        return extension

    @property
    def status(self) -> dict[str, str]:
        """Its lines in `dpagent status`, by key."""
        return {key[1]: value[0] for key, value in self._stated.items() if key[0] == STATUS and value}

    def _run(self, *calls: Call) -> None:
        runner = self._context.runner
        runner.submit(*calls)
        while True:
            while runner.outcomes:
                outcome = runner.outcomes.popleft()
                self._stated |= outcome.stated
                for waiter in (value for key, value in outcome.stated.items() if key[0] == WAITER):
                    waiter()
                if outcome.error:
                    raise outcome.error
            if not (call := runner.next_call()):
                return
            runner.make(call)

    def _section_call(self, section: Mapping[str, Any] | None) -> Call:
        if section is None:
            return self._driver.section(None)
        text = json.dumps({"version": VERSION, "extensions": {_NAME: section}}, indent=1, ensure_ascii=False)
        try:
            reading = read_extensions_only([("model", text.encode())], lambda name: self._kind.read_section)
        except ModelError as error:
            raise SectionError(str(error)) from None
        return self._driver.section(reading.model.extensions[_NAME].value)

    def set_section(self, section: Mapping[str, Any] | None) -> None:
        """Raises SectionError. Ids are taken on trust."""
        self._run(self._section_call(section), *self._driver.changes(()))

    def _change_view(self, resource_ids: Iterable[str], **changes: Any) -> None:
        self._context.latest_view = dataclasses.replace(self._context.latest_view, **changes)
        self._run(*self._driver.changes(resource_ids))

    def advance(self, seconds: float) -> None:
        """Move the clock on, and run each timer that is then due, once."""
        self._now += seconds
        self._run()

    def resync(self) -> None:
        self._run(self._driver.resync())

    def push(self, event_type: str, item: Mapping[str, Any]) -> None:
        """As the server does when an object changes."""
        assert self._link, "give the harness a FakeNeutron"
        kind = item["object_name"]
        handler = self._link.handlers[f"neutron-vo-{kind}-{self._link.pins[kind]}"]
        handler("push", {"event_type": event_type, "resource_list": [dict(item)]})
        self._run()

    def call(self, topic: str, method: str, /, **arguments: Any) -> Any:
        """As the server calls one of the extension's endpoints."""
        assert self._driver.api.neutron, "give the harness a FakeNeutron"
        answers: list[Any] = []
        function = self._driver.api.neutron._served[topic][method]
        self._run(Call(method, method, lambda: answers.append(function(**arguments)), is_retried=False))
        return answers[0]


class L2Harness(_Harness[_L2]):
    """A host named "here". With a `local_ip` it has tunnels, and each physnet has the bridge br-<physnet>."""

    _driver: L2Driver

    def __init__(
        self,
        kind: type[_L2],
        *,
        section: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        local_ip: str | None = None,
        physnets: Iterable[str] = (),
        may_skip_firewall: bool = False,
        neutron: FakeNeutron | None = None,
        state_path: Path | None = None,
    ) -> None:
        address = ip_address(local_ip) if local_ip else None
        view = View(host="here", local_ip=address, physnets={name: f"br-{name}" for name in physnets})
        super().__init__(kind, options or {}, view, neutron, state_path)
        tunnels = (NetworkType.VXLAN,) if address else ()
        switch = SwitchSettings("", Path(), "br-int", "br-tun", "system", view.physnets, tunnels, address)
        api = L2AgentApi(self._context, switch, EXTENSION_OWNERS[0], may_skip_firewall)
        self._driver = L2Driver(kind, self._context, api)
        self._ofports = itertools.count(1)
        self._run(self._driver.start())
        self.set_section(section)

    def add_port(self, port_id: str, *fixed_ips: str, network: str = "network", **attributes: Any) -> Port:
        """Plug a port, or change one. The attributes are those of `Port`."""
        view = self._context.latest_view
        ofport = view.ports[port_id].ofport if port_id in view.ports else next(self._ofports)
        segment = view.segments.get(network) or Segment(
            id=network,
            network_id=network,
            network_type="local",
            physical_network=None,
            segmentation_id=None,
            local_vlan=len(view.segments) + 1,
        )
        usual = Port(
            id=port_id,
            ofport=ofport,
            mac_address=f"fa:16:3e:{ofport.to_bytes(3).hex(':')}",
            fixed_ips=tuple(map(ip_address, fixed_ips)),
            network_id=network,
            segment_id=network,
            local_vlan=segment.local_vlan,
        )
        port = dataclasses.replace(usual, **attributes)
        location = Location(
            host=view.host,
            tunnel_ip=None,
            network_id=network,
            mac_address=port.mac_address,
            fixed_ips=port.fixed_ips,
        )
        self._change_view(
            [port_id],
            ports={**view.ports, port_id: port},
            segments={**view.segments, network: segment},
            locations={**view.locations, port_id: location},
        )
        return port

    def add_remote_port(
        self, port_id: str, host: str, tunnel_ip: str, *, network: str = "network"
    ) -> Location:
        view, address = self._context.latest_view, ip_address(tunnel_ip)
        mac = f"fa:16:3e:{next(self._ofports).to_bytes(3).hex(':')}"
        location = Location(host=host, tunnel_ip=address, network_id=network, mac_address=mac, fixed_ips=())
        self._change_view(
            (), peers={**view.peers, host: address}, locations={**view.locations, port_id: location}
        )
        return location

    def delete_port(self, port_id: str) -> None:
        view = self._context.latest_view
        self._change_view(
            [port_id], ports={name: port for name, port in view.ports.items() if name != port_id}
        )

    def receive_packet(self, data: bytes, in_port: int, bridge: str = "br-int") -> None:
        self._driver.take_packet(Packet(bridge, in_port, data))
        self._run()

    @property
    def sent_packets(self) -> list[tuple[bytes, Sequence[Action]]]:
        return [value for key, value in self._stated.items() if key[0] == PACKET]

    def flows(self, key: str | None = None) -> list[Flow]:
        """Those stated under a key, or all."""
        stated = (each for name, each in self._stated.items() if name[0] == FLOWS and key in (None, name[2]))
        return list(itertools.chain.from_iterable(stated))

    def actions_at(self, hook: Hook, **packet: Any) -> list[Action]:
        """What the hook's tables do to a packet with these fields. It goes on if the list ends in CONTINUE.

        Rewrites, registers and conntrack have no effect on the lookups.
        """
        packet, done = {"is_copy": False} | packet, list[Action]()
        tables = {
            flow.table for flow in self.flows() if flow.table.hook is hook and flow.table._turn is not None
        }
        for table in sorted(tables, key=lambda table: table._turn or 0):
            done += self._look_up(table, packet)
            if done[-1:] != [CONTINUE]:
                return done
            done.pop()
        return [*done, CONTINUE]

    def _look_up(self, table: Table, packet: Mapping[str, Any]) -> list[Action]:
        flows = (flow for flow in self.flows() if flow.table == table)
        hits = [flow for flow in flows if all(_matches(*each, packet) for each in flow.match.items())]
        actions: list[Action] = [*max(hits, key=lambda flow: flow.priority).actions] if hits else [CONTINUE]
        if actions and isinstance(last := actions[-1], Goto):
            return actions[:-1] + self._look_up(last.table, packet)
        return actions


class L3Harness(_Harness[_L3]):
    """A host named "here", on which all that is stated counts as applied at once."""

    _driver: L3Driver

    def __init__(
        self,
        kind: type[_L3],
        *,
        section: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        neutron: FakeNeutron | None = None,
        state_path: Path | None = None,
    ) -> None:
        super().__init__(kind, options or {}, View(host="here"), neutron, state_path)
        self._driver = L3Driver(kind, self._context, L3AgentApi(self._context))
        self._run(self._driver.start())
        self.set_section(section)

    def add_router(
        self,
        router_id: str,
        *,
        interfaces: Mapping[str, str] | None = None,
        gateway: str | None = None,
        floating_ips: Mapping[str, str] | None = None,
        project_id: str | None = None,
    ) -> RouterInfo:
        """Add a router, or change one. Its ports' addresses have their prefix lengths.

        `interfaces` has them by port id, and `floating_ips` has the fixed address of each.
        """

        def port(port_id: str, text: str, is_gateway: bool = False) -> RouterPort:
            address = ip_interface(text)
            return RouterPort(
                id=port_id,
                network_id="external" if is_gateway else "network",
                mac_address="fa:16:3e:ff:ff:ff",
                device=names.router_device(port_id, names.GATEWAY if is_gateway else names.INTERFACE),
                mtu=1500,
                addresses=(address,),
                cidrs=(address.network,),
            )

        router = RouterInfo(
            id=router_id,
            project_id=project_id,
            interfaces=tuple(port(*each) for each in (interfaces or {}).items()),
            gateway=port(f"{router_id}-gateway", gateway, is_gateway=True) if gateway else None,
            floating_ips=tuple(
                FloatingIp(outer, ip_address(outer), inner, ip_address(inner))
                for outer, inner in (floating_ips or {}).items()
            ),
        )
        self._change_view([router_id], routers={**self._context.latest_view.routers, router_id: router})
        return router

    def delete_router(self, router_id: str) -> None:
        routers = self._context.latest_view.routers
        self._change_view(
            [router_id], routers={name: each for name, each in routers.items() if name != router_id}
        )
        self._stated = {
            key: value for key, value in self._stated.items() if key[0] == STATUS or key[-1] != router_id
        }

    def chains(self, router_id: str) -> list[Chain]:
        return list(self._stated.get((CHAINS, router_id), ()))

    def addresses(self, router_id: str) -> list[tuple[str, str]]:
        return [(port_id, address) for port_id, address in self._stated.get((PART, ADDRESSES, router_id), ())]

    def routes(self, router_id: str) -> list[tuple[str, str]]:
        return [(to, via) for to, via in self._stated.get((PART, ROUTES, router_id), ())]


def _matches(name: Any, wanted: Any, packet: Mapping[str, Any]) -> bool:
    if name not in packet or name not in fields.FIELDS or name == "in_port":
        return bool(packet.get(name) == wanted)
    field = fields.FIELDS[name]
    value = fields.number(name, field.width, packet[name])
    return any(
        (value ^ each.value) & each.mask == 0 if isinstance(each, Masked) else value == each
        for each in fields.alternatives(name, field, wanted)
    )
