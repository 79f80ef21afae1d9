"""Which of the datapath's flows Open vSwitch could hand to TC, and so to a NIC.

The limits are those of its howto/tc-offload and lib/netdev-offload-tc.c. In the virtual machine, the same
scenarios run with real TC.
"""

import itertools
import re

from tests.functional.base import Scenario, address
from tests.functional.client import egress, ingress
from tests.functional.extensions.base import WithExtensions
from tests.functional.routing import Session
from tests.functional.vlans import WithVlans

TC_KEYS = {
    *("recirc_id", "in_port", "tunnel", "packet_type", "eth", "eth_type", "vlan", "encap", "arp"),
    *("ipv4", "ipv6", "tcp", "tcp_flags", "udp", "sctp", "icmp", "icmpv6"),
    *("ct_state", "ct_zone", "ct_mark", "ct_label"),
}
TC_ACTIONS = {
    *("push_vlan", "pop_vlan", "ct", "ct_clear", "recirc", "drop", "meter"),
    *("set(eth", "set(ipv4", "set(ipv6", "set(tcp", "set(udp", "set(tunnel"),
    # The userspace datapath's way to set a tunnel.
    "tnl_push",
}
MOST_TC_ACTIONS = 16
# Not those of the underlay.
OF_GUESTS = re.compile("fa:16:3e|ct_state")

NETWORKS = "vlan", "vxlan"
# These judge a reply by its connection's tuple.
SELECTIVE = {"default": [ingress(remote_group="default")], "range": [ingress("tcp", 4000, 6000)]}
GROUPS = SELECTIVE | {"wide": [ingress()], "stateless": [ingress("tcp", remote_group="stateless")]}
KINDS = {"open": {"port_security_enabled": False}, "secured": {}, "subport": {}, "qos": {}}
KINDS |= {name: {"security_groups": [name]} for name in GROUPS}


def terms(text):
    """Splits at the commas that no bracket holds."""
    found, depth = [""], 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if character == "," and not depth:
            found.append("")
        else:
            found[-1] += character
    return [term.strip() for term in found]


def obstacles(flow):
    """What TC has no key or action for."""
    keys, actions = terms(flow.partition(", packets:")[0]), terms(flow.partition("actions:")[2])
    found = {key.partition("(")[0] for key in keys} - TC_KEYS
    found |= {re.match(r"(set\()?\w+", each)[0] for each in actions if not each.isdigit()} - TC_ACTIONS
    found |= set(re.findall(r"[+-][sd]nat|helper", flow))
    return found | ({"too many actions"} if len(actions) > MOST_TC_ACTIONS else set())


class TestOffload(WithVlans, WithExtensions, Scenario):
    # No veth has hardware, so with this policy every flow stays where it can be read.
    tc_policy = "skip_sw"

    def build(self):
        """Each kind of port on each kind of network has a client on h1, and a server on h2."""
        hosts = [self.create_host(name, tunnels=True, physnets=["p1"]) for name in ("h1", "h2")]
        for name, rules in GROUPS.items():
            self.client.create_security_group(name, egress(), *rules, stateful=name != "stateless")
        self.create_network("vlan", "vlan", 7, "p1")
        self.create_network("vxlan", "vxlan", 7)
        for number, (host, network, kind) in enumerate(itertools.product(hosts, NETWORKS, KINDS), 1):
            self.client.create_port(
                f"{host.name}-{network}-{kind}", network, host.name, address(number), **KINDS[kind]
            )
        limited = [name for name in self.client.model["ports"] if name.endswith("qos")]
        policy = {"ports": limited, "dscp_mark": 46, "egress_kbps": 100_000}
        self.client.model["extensions"] = {"qos": {"policies": {"gold": policy}}}
        for host in hosts:
            self.switch_on(host, "qos")
            settings = "other_config:hw-offload=true", f"other_config:tc-policy={self.tc_policy}"
            host.switch.vsctl("set", "Open_vSwitch", ".", *settings)
        subports = [f"h1-{network}-subport" for network in NETWORKS]
        self.boot(*(name for name in self.client.model["ports"] if name not in subports))

        port = self.client.create_port("parent", "vlan", "h1", address(200), sub_ports=[])
        parent = self.add_trunk_guest(hosts[0], "parent", port["mac_address"])
        for tag, name in enumerate(subports, 101):
            subport = self.client.port(name)
            self.add_vlan(parent, name, subport["mac_address"], tag).configure(
                f"{subport['fixed_ips'][0]}/24"
            )
            port["sub_ports"].append({"port": name, "segmentation_id": tag})
        hosts[0].plug(parent.tap, "parent")
        self.apply()
        return hosts

    def flows_on(self, host, *selection):
        flows = host.switch.appctl("dpctl/dump-flows", *selection).splitlines()
        return [flow for flow in flows if "eth_type(0x0800)" in flow and OF_GUESTS.search(flow)]

    def obstacles_on(self, host):
        flows = self.flows_on(host)
        print(*flows, sep="\n")
        assert len(flows) >= 2
        return set().union(*map(obstacles, flows))

    def obstacles_for(self, network, kind):
        """In the flows that carry an open TCP connection."""
        client, server = (self.guests[f"{host}-{network}-{kind}"] for host in ("h1", "h2"))
        with Session(client, server) as session:
            assert session.carries()
            for guest in (client, server):
                guest.host.switch.drop_cached_flows()
            assert session.carries()
            print(network, kind)
            found = self.obstacles_on(client.host) | self.obstacles_on(server.host)
        self.drain()
        return found

    def check_each_case(self):
        found = {case: self.obstacles_for(*case) for case in itertools.product(NETWORKS, KINDS)}
        assert found == {case: {"ct_tuple4"} if case[1] in SELECTIVE else set() for case in found}

    def test_all_but_selective_stateful_groups_can_be_offloaded(self):
        hosts = self.build()
        self.check_each_case()
        hosts[0].switch.vsctl("remove", "Open_vSwitch", ".", "other_config", "hw-offload")
        self.converge()
        assert self.obstacles_for("vxlan", "open") == {"skb_mark"}
