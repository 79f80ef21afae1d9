"""A stand-in for neutron-server's answers and pushes, shared by the unit tests."""

import collections
import copy

from dpagent.sources.neutron.fetching import Fetch
from dpagent.sources.neutron.mirror import Mirror
from dpagent.sources.neutron.records import data
from dpagent.sources.neutron.rpc import L2_AGENT, Rpc


def wrap(fields, kind=""):
    return {"versioned_object.name": kind, "versioned_object.data": fields}


def port(number, host="here", revision=1, network="net", **fields):
    return {
        "id": f"p{number}",
        "network_id": network,
        "mac_address": f"fa:16:3e:00:00:{number % 256:02x}",
        "admin_state_up": True,
        "device_id": "vm",
        "device_owner": "compute:nova",
        "status": "DOWN",
        "revision_number": revision,
        "updated_at": "2026-01-01T00:00:00Z",
        "bindings": [wrap({"host": host, "status": "ACTIVE", "vif_type": "ovs", "vnic_type": "normal"})],
        "fixed_ips": [wrap({"ip_address": f"198.51.100.{number % 256}", "subnet_id": "sub"})],
        "security_group_ids": ["web"],
    } | fields


def push(fields, event="updated", kind="Port"):
    return "push", {"resource_list": [wrap(fields, kind)], "event_type": event}


def router(name, **fields):
    floating = {"id": f"{name}-ip", "floating_ip_address": "203.0.113.9", "status": "DOWN"}
    return {
        "id": name,
        "_floatingips": [floating | {"port_id": "p1", "fixed_ip_address": "198.51.100.1"}],
    } | fields


class Server(Rpc):
    """Takes the place of the wire. `faults` has an exception for a method, a pulled kind or an id."""

    lag_seconds = 0

    def __init__(self, *ports, rules=()):
        self._host, self._routes, self._topics, self.calls_made = "here", {}, [], 0
        self._versions = collections.defaultdict(str)
        self.faults, self.routers, self.dhcp_networks = {}, {}, []
        self.calls = []
        segment = wrap({"id": "seg", "network_type": "vxlan", "segmentation_id": 7})
        self.hosts = {"here": "192.0.2.1", "there": "192.0.2.2"}
        self.sent = []
        self.objects = {
            "Port": list(ports),
            "Network": [{"id": "net", "mtu": 1450, "admin_state_up": True, "segments": [segment]}],
            "Subnet": [{"id": "sub", "network_id": "net", "cidr": "198.51.100.0/24"}],
            "SecurityGroup": [
                {
                    "id": "web",
                    "rules": [wrap({"direction": "ingress", "ethertype": "IPv4"} | rule) for rule in rules],
                }
            ],
        }

    def start_listeners(self):
        return False

    def _open_port_stream(self, reader):
        return False

    def send(self, topic, method, arguments):
        for handler in self._routes[topic].values():
            handler(method, arguments)

    def push(self, fields, event="updated", kind="Port"):
        self.send("neutron-vo-Port-1.10", *push(fields, event, kind))

    def _call(self, topic, version, method, arguments, *_):
        return self.call(topic, version, method, arguments)

    def report(self, state, interval):
        return self.call("", "", "report_state", {})

    def call(self, topic, version, method, arguments):
        self.calls.append((method, arguments))
        named = [arguments.get(key) for key in ("resource_type", "router_id")]
        for name in (method, *named, *arguments.get("router_ids", ())):
            if fault := self.faults.get(name):
                raise fault
        return copy.deepcopy(getattr(self, method, lambda **_: None)(**arguments))

    def calls_of(self, method):
        return [arguments for name, arguments in list(self.calls) if name == method]

    def report_state(self):
        return "alive"

    def bulk_pull(self, resource_type, version, filter_kwargs):
        if resource_type == "Agent":
            agent = {"binary": "dpagent", "agent_type": L2_AGENT, "admin_state_up": True}
            return [
                wrap(agent | {"host": host, "configurations": {"tunneling_ip": address}})
                for host, address in self.hosts.items()
                if host in filter_kwargs.get("host", self.hosts)
            ]
        if resource_type == "SecurityGroupRule":
            rules = (rule for group in self.objects["SecurityGroup"] for rule in group["rules"])
            return [rule for rule in rules if data(rule)["id"] in filter_kwargs["id"]]
        return [
            wrap(each)
            for each in self.objects[resource_type]
            if all(
                set(wanted) & set(each[name] if name.endswith("ids") else [each[name]])
                for name, wanted in filter_kwargs.items()
            )
        ]

    def get_ports(self, filters):
        def passes(fields, name, wanted):
            if name == "changed_since":
                return fields["updated_at"] >= wanted[0]
            hosts = [data(each)["host"] for each in fields["bindings"]]
            lists = {"binding:host_id": hosts, "security_groups": fields["security_group_ids"]}
            return set(wanted) & set(lists[name] if name in lists else [fields[name]])

        return [each for each in self.objects["Port"] if all(passes(each, *item) for item in filters.items())]

    def get_active_networks_info(self, **_):
        return [{"id": name} for name in self.dhcp_networks]

    def get_router_ids(self, host):
        return list(self.routers)

    def sync_routers(self, host, router_ids):
        return [self.routers[name] for name in router_ids if name in self.routers]

    def update_device_list(self, devices_up, devices_down, **_):
        self.sent.append(([name for name in devices_up if name not in self.faults], devices_down))
        return {"failed_devices_up": list(self.faults.keys() & devices_up), "failed_devices_down": []}


def synced(server, previous=None, **options):
    mirror = Mirror("here")
    Fetch(mirror, server).afresh(previous or Mirror("here"), frozenset(), for_dhcp=False, **options)
    mirror.has_changed = False
    return mirror
