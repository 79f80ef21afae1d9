"""Scenarios under a real neutron-server, which they drive through openstacksdk."""

import itertools
import warnings

import openstack
import pytest

from dpagent.lab import cloud
from dpagent.lab.waiting import wait_for
from dpagent.model.resources import INTERFACE_OWNERS
from tests.functional.base import CIDR, Scenario
from tests.functional.client import ModelClient
from tests.functional.test_safe_start import obstacles
from tests.lab.stock import StockAgents

_numbers = itertools.count(1)


class NetworkClient:
    """openstacksdk's network proxy, with each call made from inside the cloud's namespace."""

    def __init__(self, node):
        self._node = node
        endpoint = f"http://127.0.0.1:{node.api_port}"
        connection = openstack.connect(
            auth_type="none", network_endpoint_override=endpoint, load_yaml_config=False, load_envvars=False
        )
        connection.session.session.trust_env = False
        with node.entered():
            self._proxy = connection.network

    def __getattr__(self, name):
        def call(*arguments, **fields):
            if name.startswith("create_") and name not in ("create_segment", "create_port_binding"):
                fields["project_id"] = cloud.PROJECT
            with self._node.entered(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                result = getattr(self._proxy, name)(*arguments, **fields)
                return list(result) if hasattr(result, "__next__") else result

        return call


def build_hybrid_plug(guest, port_id):
    """As os-vif does it. Returns the device that goes into br-int."""
    host = guest.host
    tap, bridge, inner, outer = (prefix + port_id[:11] for prefix in ("tap", "qbr", "qvb", "qvo"))
    host.cable(inner, host, outer)
    host.ip(
        f"link set {guest.tap} down", f"link set {guest.tap} name {tap}", f"link add {bridge} type bridge"
    )
    host.ip(f"link set {tap} master {bridge}", f"link set {inner} master {bridge}")
    for device in (tap, bridge, inner, outer):
        host.make_silent(device)
    guest.tap = outer
    return outer


@pytest.mark.xdist_group("cloud")
@pytest.mark.timeout(900)
class CloudScenario(Scenario):
    @pytest.fixture(autouse=True)
    def _lab(self, cloud_lab):
        self.lab, self.cloud = cloud_lab, cloud_lab.cloud
        self.client, self.guests, self.ports, self.stock = ModelClient(), {}, {}, []
        self.neutron = NetworkClient(self.cloud)
        yield
        for agents in self.stock:
            print(f"--- {agents.log_file}\n{agents.log_file.read_text()[-3000:]}")
        try:
            self.check_logs()
        finally:
            self.delete_everything()

    def delete_everything(self):
        for agents in self.stock:
            agents.stop()
        for name in list(self.lab.hosts):
            self.lab.remove_host(name)
        for service, start in (("broker", self.cloud.start_broker), ("rpc", self.cloud.start_rpc_server)):
            if self.cloud.processes[service].poll() is not None:
                start()
        for agent in self.neutron.agents():
            self.neutron.delete_agent(agent)
        for group in self.neutron.firewall_groups():
            if group.ports and group.name != "default":
                self.neutron.update_firewall_group(group, ports=[])
        for floating in self.neutron.ips():
            self.neutron.delete_ip(floating)
        for router in self.neutron.routers():
            if router.routes:
                self.neutron.update_router(router, routes=[])
            for port in self.neutron.ports(device_id=router.id):
                if port.device_owner in INTERFACE_OWNERS:
                    self.neutron.remove_interface_from_router(router, port=port.id)
            self.neutron.delete_router(router)
        for trunk in self.neutron.trunks():
            self.neutron.update_port(trunk.port_id, binding_host_id="")
            self.neutron.delete_trunk(trunk)
        for port in self.neutron.ports():
            self.neutron.delete_port(port)
        for network in self.neutron.networks():
            self.neutron.delete_network(network)

    def add_host(self, *, dhcp=True, start=True, **options):
        host = self.create_host(f"host{next(_numbers)}", **options)
        host.agent.options["DEFAULT"]["services"] = "l2,dhcp" if dhcp else "l2"
        host.agent.options["agent"] |= {"report_interval": 2} | (
            {"tunnel_types": "vxlan"} if options.get("tunnels") else {}
        )
        if start:
            host.agent.start()
            self.cloud.await_agents(host.name, 1 + dhcp)
            self.await_connection(host)
        return host

    def add_stock_host(self, *, l2_population=True, use_veth=False, firewall="openvswitch", **options):
        host = self.add_host(start=False, **options)
        host.agent.options["securitygroup"]["firewall_driver"] = firewall
        self.stock.append(StockAgents(host, self.cloud.venv, l2_population=l2_population, use_veth=use_veth))
        self.stock[-1].start("openvswitch", "dhcp")
        self.cloud.await_agents(host.name, 2)
        return host

    def take_over_from(self, stock, host):
        stock.stop()
        host.agent.write_config()
        assert obstacles(host, "--takeover") == {}
        host.agent.start("--takeover")
        self.await_connection(host)

    def await_connection(self, host, connected=True):
        def source():
            answers = host.agent.command("status").returncode == 0
            return answers and (state := host.agent.status()["source"])["connected"] == connected and state

        return wait_for(f"{host.name} to be connected={connected}", source, 180)

    def add_network(self, physnet=None, vlan=None, *, dhcp_on=None, cidr=CIDR):
        provider = {
            "provider_network_type": "vlan",
            "provider_physical_network": physnet,
            "provider_segmentation_id": vlan,
        }
        network = self.neutron.create_network(**(provider if physnet else {}))
        if dhcp_on:
            self.neutron.add_dhcp_agent_to_network(self.agent_of(dhcp_on, "DHCP agent"), network)
        self.neutron.create_subnet(
            network_id=network.id, cidr=cidr, ip_version=4, is_dhcp_enabled=bool(dhcp_on)
        )
        return network

    def agent_of(self, host, kind):
        [agent] = self.neutron.agents(host=host.name, agent_type=kind)
        return agent

    def add_port(self, name, network, host, **fields):
        self.ports[name] = self.neutron.create_port(
            network_id=network.id, binding_host_id=host.name, device_owner="compute:nova", **fields
        )
        return self.ports[name]

    def plug(self, name, host, guest_name=None):
        guest = self.guests[guest_name or name] = host.add_guest(
            guest_name or name, self.ports[name].mac_address
        )
        port = self.neutron.get_port(self.ports[name])
        is_hybrid = port.binding_vif_details.get("ovs_hybrid_plug")
        host.plug(build_hybrid_plug(guest, port.id) if is_hybrid else guest.tap, port.id, guest.mac)
        return guest

    def add_server(self, name, network, host, *, lease=False, **fields):
        port = self.add_port(name, network, host, **fields)
        guest = self.plug(name, host)
        self.await_status(name, "ACTIVE")
        self.resolve_underlay()
        if lease:
            guest.lease()
        else:
            guest.configure(f"{port.fixed_ips[0]['ip_address']}/24")
        return guest

    def await_status(self, name, status):
        wait_for(
            f"{name} to be {status}",
            lambda: self.neutron.get_port(self.ports[name]).status == status,
            40,
            0.2,
        )

    def local_state(self, host, name):
        return next(
            (port for port in host.agent.status()["ports"] if port["id"] == self.ports[name].id), {}
        ).get("state")

    def eventually(self, what, condition):
        wait_for(what, condition, 120, 0.1)
