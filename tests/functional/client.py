"""A small client for the model, in the manner of tempest's service clients."""

import itertools

import yaml


class ModelClient:
    """Each create call returns the resource's own dict, which a test may go on to edit."""

    def __init__(self):
        sections = ("hosts", "networks", "ports", "security_groups", "address_groups", "routers")
        self.model = {"version": 1} | {section: {} for section in sections}
        self._macs = (f"fa:16:3e:00:{number >> 8:02x}:{number & 255:02x}" for number in itertools.count(1))

    def text(self):
        return yaml.dump(self.model, Dumper=yaml.CSafeDumper, sort_keys=False)

    def create_host(self, name, tunnel_ip):
        self.model["hosts"][name] = {"tunnel_ip": tunnel_ip}

    def create_network(self, name, network_type=None, segmentation_id=None, physnet=None, **fields):
        """With a type, it gets one segment of its own name."""
        network = self.model["networks"][name] = {"segments": {}, "subnets": {}, **fields}
        if network_type:
            self.create_segment(name, name, network_type, segmentation_id, physnet)
        return network

    def create_segment(self, network, name, network_type, segmentation_id=None, physnet=None):
        fields = {
            "network_type": network_type,
            "segmentation_id": segmentation_id,
            "physical_network": physnet,
        }
        self.model["networks"][network]["segments"][name] = {k: v for k, v in fields.items() if v}

    def create_subnet(self, network, cidr, name=None, **fields):
        subnets = self.model["networks"][network]["subnets"]
        subnet = subnets[name or f"{network}-{len(subnets)}"] = {"cidr": cidr, **fields}
        return subnet

    def create_port(self, name, network, host, *fixed_ips, **fields):
        port = {
            "network": network,
            "host": host,
            "mac_address": next(self._macs),
            "fixed_ips": list(fixed_ips),
        }
        self.model["ports"][name] = port | fields
        return self.model["ports"][name]

    def create_security_group(self, name, *rules, **fields):
        group = self.model["security_groups"][name] = {"rules": list(rules), **fields}
        return group

    def create_address_group(self, name, *addresses):
        group = self.model["address_groups"][name] = {"addresses": list(addresses)}
        return group

    def create_router(self, name, host, *interfaces, **fields):
        router = self.model["routers"][name] = {"host": host, "interfaces": list(interfaces), **fields}
        return router

    def port(self, name):
        return self.model["ports"][name]

    def delete(self, section, *names):
        for name in names:
            del self.model[section][name]


def ingress(protocol=None, low=None, high=None, **fields):
    optional = {"protocol": protocol, "port_range_min": low, "port_range_max": high}
    return {"direction": "ingress", **{k: v for k, v in optional.items() if v is not None}, **fields}


def egress(*arguments, **fields):
    return ingress(*arguments, **fields) | {"direction": "egress"}
