"""An EVPN fabric beside the lab's hosts."""

from dpagent.lab.waiting import wait_for
from tests.lab.fabric import Leaf

LEAF, VNI, TARGET = "192.0.2.254", 5000, "64496:5000"
PLC_MAC = "02:00:00:00:01:01"
SITE_AS, FABRIC_AS = 4_200_000_001, 64496


class Evpn:
    """A mix-in."""

    def plan_vpn(self, network, local_as=SITE_AS, **settings):
        section = {
            "local_as": local_as,
            "peers": {"leaf": {"address": LEAF, "remote_as": FABRIC_AS}},
            "vpns": {"plant": {"network": network, "vni": VNI, "route_targets": [TARGET]}},
            **settings,
        }
        self.set_section("bgpvpn", section)
        return section

    def create_leaf(self, name="leaf", address=LEAF, local_as=SITE_AS, vnis=None):
        vnis = vnis or {VNI: TARGET}
        leaf = Leaf(self.lab, name, address, FABRIC_AS)
        for vni in vnis:
            leaf.add_vni(vni)
        leaf.start({host["tunnel_ip"]: local_as for host in self.client.model["hosts"].values()}, vnis)
        return leaf

    def pings(self, node, target):
        return node.attempt("ping", "-n", "-c", 1, "-w", 1, target).returncode == 0

    def await_ping(self, node, target):
        wait_for(f"{node.name} to reach {target}", lambda: self.pings(node, target))

    def routed_to(self, host, mac):
        """The VTEP that the host's flows send a MAC's frames to."""
        flows = (
            each for each in host.switch.flows("br-int") if f"dl_dst={mac}" in each and "->tun_dst" in each
        )
        return next((each.partition("set_field:")[2].partition("->")[0] for each in flows), None)

    def await_detail(self, host, text):
        wait_for(
            f"bgpvpn to say {text!r}",
            lambda: any(text in line for line in self.extension_status(host, "bgpvpn")["details"]),
        )
