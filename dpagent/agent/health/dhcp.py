"""Whether guests can get an address: their segment has a DHCP server, and those on this host answer."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from dpagent.agent.agent import Agent
from dpagent.agent.health.base import Ages, Checker
from dpagent.agent.health.rows import Check, Result, Row
from dpagent.model.resources import Ipv6Mode, Network, Port, Subnet
from dpagent.model.share import LocalPort, LocalSegment
from dpagent.ovs.pipeline.symptoms import SECONDS_NOTED
from dpagent.privileged.context import helper_problem

# Neutron needs a moment to give a new subnet its server.
_SECONDS_TO_SCHEDULE = 15
# The note of an exchange that succeeded is gone by then.
_SECONDS_OF_ASKING_IN_VAIN = SECONDS_NOTED + 5
# Clients pause for up to 64 s between their tries.
_SECONDS_TO_ASK_AGAIN = 60


class Servers(NamedTuple):
    """What the model says of DHCP on one segment."""

    hosts: set[str]
    # The subnets that should have a server, and have none.
    lacking: list[Subnet]


class Dhcp(Checker):
    subject = "DHCP servers"

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self._lacking, self._asking = Ages[str](), Ages[str]()
        # By segment: a port that has asked in vain, and when.
        self._unanswered: dict[str, tuple[str, float]] = {}
        self._from_the_model = self.cached(self._read_model)

    async def look(self) -> list[Row]:
        servers = self._from_the_model()
        # Neutron says which subnets want DHCP. A model file doesn't, so there the guests must tell.
        unstated = {name for name, each in servers.items() if not (each.hosts or self.agent.settings.neutron)}
        asking = set((await self.read_symptoms()).asking if unstated else ())
        guests = self.guests() if asking else ()
        self._follow_clients(
            [each for each in guests if each.number in asking and each.segment_id in unstated]
        )
        return [*self._segments(servers), *self._daemons()]

    def _read_model(self) -> dict[str, Servers]:
        """For each segment that has a guest here."""
        agent = self.agent
        # Offline, the copy of the cloud may lack a server that exists.
        in_use = {local.segment_id for local in self.guests()} if agent.source.is_connected else set()
        return {
            name: self._servers(network, name)
            for name in sorted(in_use)
            if (local := agent.view.local_segments.get(name))
            and (network := agent.view.store.networks.get(local.network_id))
        }

    def _servers(self, network: Network, segment_id: str) -> Servers:
        view, found = self.agent.view, Servers(set(), [])
        ports = map(view.store.ports.__getitem__, view.neighbours_on(network.id).service_ports)
        serving = [port for port in ports if self._serves(port, network)]
        for subnet in network.subnets_on(segment_id):
            hosts = {port.host for port in serving if any(ip in subnet.cidr for ip in port.fixed_ips)}
            found.hosts.update(hosts)
            is_wanted = subnet.enable_dhcp or subnet.dhcp_servers
            if (
                is_wanted
                and network.wants_dhcp
                and subnet.ipv6_address_mode is not Ipv6Mode.SLAAC
                and not hosts
            ):
                found.lacking.append(subnet)
        return found

    def _serves(self, port: Port, network: Network) -> bool:
        """Neutron keeps the port of a server that has gone, under another device id."""
        if not port.device_owner.startswith("network:dhcp"):
            return False
        if self.agent.settings.neutron and not port.device_id.startswith("dhcp"):
            return False
        locality = self.agent.view.locality
        is_ours = port.host == self.host and not self.agent.settings.neutron
        return not is_ours or (locality.serves_dhcp and locality.serves(network, port))

    def _follow_clients(self, guests: list[LocalPort]) -> None:
        """Takes the guests that ask for an address on a segment with no server."""
        asking, now = {local.port.id: local.segment_id for local in guests}, time.monotonic()
        for port_id, age in sorted(self._asking.of(asking).items(), reverse=True):
            local = self.agent.view.local_segments.get(asking[port_id])
            if local and (age >= _SECONDS_OF_ASKING_IN_VAIN or self._is_closed(local)):
                self._unanswered[asking[port_id]] = port_id, now
        self._unanswered = {
            name: (port_id, when)
            for name, (port_id, when) in self._unanswered.items()
            if port_id in self.agent.ports.committed and now - when < _SECONDS_TO_ASK_AGAIN
        }

    def _is_closed(self, local: LocalSegment) -> bool:
        """Whether no server can be there that the model doesn't know of: on a physnet, or in a guest."""
        has_open_ports = self.agent.view.neighbours_on(local.network_id).trusting_macs is not None
        return not (local.segment.physical_network or has_open_ports)

    def _segments(self, servers: dict[str, Servers]) -> Iterator[Row]:
        ages = self._lacking.of(name for name, each in servers.items() if each.lacking)
        for name, (hosts, lacking) in servers.items():
            if lacking:
                if ages[name] >= _SECONDS_TO_SCHEDULE:
                    subnet = lacking[0]
                    reason = f"no host runs a DHCP server for subnet {subnet.cidr} of {self._named(name)}"
                    yield Row(Check.DHCP, name, Result.FAILED, reason)
            elif hosts:
                yield Row(Check.DHCP, name, Result.OK, f"DHCP is the job of {', '.join(sorted(hosts))}")
            elif name in self._unanswered:
                port_id = self._unanswered[name][0]
                reason = f"port {port_id} asks for an address, and {self._named(name)} has no DHCP server"
                yield Row(Check.DHCP, name, Result.WARNING, reason)

    def _named(self, segment_id: str) -> str:
        local = self.agent.view.local_segments.get(segment_id)
        network = f" (network {local.network_id})" if local and local.network_id != segment_id else ""
        return f"segment {segment_id}{network}"

    def _daemons(self) -> Iterator[Row]:
        """The reconciler probes each every 10 s, and replaces one that stays silent."""
        servers = {name: each for name, each in self.agent.namespaces.dhcp.servers.items() if each.desired}
        if servers and (problem := helper_problem()):
            yield Row(Check.CHECKS, self.subject, Result.WARNING, problem)
            return
        for name, server in servers.items():
            if server.reason:
                reason = f"the DHCP server of {self._named(name)}: {server.reason}"
                yield Row(Check.DNSMASQ, name, Result.FAILED, reason)
            elif server.is_serving:
                yield Row(Check.DNSMASQ, name, Result.OK, "dnsmasq runs and reads its requests")
