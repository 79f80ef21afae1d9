"""A stand-in for neutron-server's answers and pushes, shared by the unit tests."""

from dpagent.sources.neutron.mirror import Mirror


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
        "bindings": [wrap({"host": host, "status": "ACTIVE", "vif_type": "ovs", "vnic_type": "normal"})],
        "fixed_ips": [wrap({"ip_address": f"198.51.100.{number % 256}", "subnet_id": "sub"})],
        "security_group_ids": ["web"],
    } | fields


def push(fields, event="updated", kind="Port"):
    return "push", {"resource_list": [wrap(fields, kind)], "event_type": event}


class Server:
    def __init__(self, *ports, rules=()):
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

    def tunnel_ips(self):
        return dict(self.hosts)

    def pull(self, kind, **filters):
        [(name, wanted)] = filters.items()
        return [
            each
            for each in self.objects[kind]
            if set(wanted) & set(each[name] if name.endswith("ids") else [each[name]])
        ]

    def plugin(self, method, version, **arguments):
        if method == "get_active_networks_info":
            return []
        if method == "get_ports":
            return [
                each
                for each in self.objects["Port"]
                if each["bindings"][0]["versioned_object.data"]["host"] == "here"
            ]
        self.sent.append((arguments["devices_up"], arguments["devices_down"]))
        return {"failed_devices_up": [], "failed_devices_down": []}


def synced(server, previous=None):
    mirror = Mirror("here")
    mirror.fetch_afresh(server, previous or Mirror("here"), frozenset(), for_dhcp=False)
    mirror.has_changed = False
    return mirror
