"""The demo under real Nova: a QEMU guest boots, and is live-migrated to another host and back."""

from collections.abc import Iterator

from rich.console import Console

from dpagent.cli.demo_script import Check, Demo
from dpagent.lab.cloud import METADATA_ADDRESS
from dpagent.lab.compute import Compute, Server, register
from dpagent.lab.guest import Guest
from dpagent.lab.host import Host
from dpagent.lab.nova_cloud import METADATA_OPTIONS, NovaCloud, NovaLab

_SECONDS_TO_BOOT = 120


class NovaDemo(Demo):
    _cloud: NovaCloud

    def __init__(self, lab: NovaLab, progress: Console) -> None:
        super().__init__(lab, progress)
        self._add_cloud = lab.add_nova_cloud

    def run(self) -> Iterator[Check]:
        with self._step("start Keystone, Neutron, Placement, Glance and Nova (about three minutes)"):
            cloud = self._cloud = self._add_cloud()
        with self._step("build two hosts, each with Open vSwitch, dpagent, libvirt and nova-compute"):
            first, second = (self._add_host(number) for number in (1, 2))
            register(cloud, *(Compute(host, cloud) for host in (first, second)))
        with self._step("boot a guest on compute-1"):
            network = cloud.create("network", name="web")["id"]
            cloud.create("subnet", network_id=network, cidr="198.51.100.0/24", ip_version=4)
            client, port = self._add_client(second, network), cloud.create("port", network_id=network)
            server, address = Server(cloud, "web-1", port["id"], first), port["fixed_ips"][0]["ip_address"]
            is_up = client.reaches(address, seconds=_SECONDS_TO_BOOT)
            yield Check(
                "Nova boots web-1, which takes a lease", f"{address} answers" if is_up else "silent", is_up
            )
            name = client.fetch_through(address, f"http://{METADATA_ADDRESS}/latest/meta-data/hostname")
            yield Check("web-1 asks Nova's metadata API for its name", name, name.startswith("web-1"))
        for target in (second, first):
            with self._step(f"live-migrate it to {target.name} under a ping"):
                with client.pinging(address) as stream:
                    has_moved = server.migrate(target)
                outcome = f"on {server.host_name}; {stream.lost} of {stream.sent} pings lost, 10 ms apart"
                yield Check(
                    f"web-1 migrates to {target.name}", outcome, has_moved and client.reaches(address)
                )

    def _add_host(self, number: int) -> Host:
        host = self._lab.add_host(f"compute-{number}", tunnel_address=f"192.0.2.{number}/24")
        host.agent.options["DEFAULT"] |= METADATA_OPTIONS | {"enable_isolated_metadata": True}
        host.agent.start()
        self._cloud.await_agents(host.name, 2)
        return host

    def _add_client(self, host: Host, network: str) -> Guest:
        port = self._cloud.create("port", network_id=network, **{"binding:host_id": host.name})
        guest = self._guests["client"] = host.add_guest("client", port["mac_address"])
        host.plug(guest.tap, port["id"])
        guest.configure(f"{port['fixed_ips'][0]['ip_address']}/24")
        return guest

    def _how_to_change(self) -> str:
        return f"sudo less {self._cloud.folder}/nova-api.log"
