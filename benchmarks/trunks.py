"""A large trunk under a real Neutron, on Neutron's agent and then on dpagent, each with a host of its own."""

import re
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import NamedTuple

from benchmarks.figure import Figure, Peer
from benchmarks.rig import cpu_seconds, idle_percent, pythons_on
from benchmarks.workload import LOCAL_IP
from dpagent.lab.cloud import PROJECT, Cloud
from dpagent.lab.daemon import write_ini
from dpagent.lab.host import Host, plugging
from dpagent.lab.lab import Lab
from dpagent.lab.waiting import wait_for
from tests.lab.stock import StockAgents

_FEW, _MANY, _MORE = 5, 500, 5
_PORTS_PER_REQUEST = 50
_SECONDS = 3000
_REPLY = re.compile(r"^(\S+ \S+) .*sending reply .* time elapsed: ([0-9.e-]+)s", re.MULTILINE)

_Span = tuple[float, float]


class _Cost(NamedTuple):
    seconds: float
    # Those in which the server was answering no call.
    own_seconds: float
    cpu_seconds: float


def _uncovered(start: float, end: float, spans: list[_Span]) -> float:
    seconds = 0.0
    for first, last in sorted([*spans, (end, end)]):
        seconds += max(min(first, end) - start, 0)
        start = max(start, last)
    return seconds


def log_each_call(cloud: Cloud) -> None:
    cloud.kill("rpc")
    write_ini(cloud.folder / "calls.conf", {"DEFAULT": {"default_log_levels": "oslo_messaging=DEBUG"}})
    cloud.start_rpc_server("", "calls.conf")


def _calls(cloud: Cloud) -> list[_Span]:
    replies = _REPLY.findall(cloud.log("rpc"))
    assert replies, "the server's log names no call"
    ends = ((datetime.fromisoformat(when).timestamp(), float(seconds)) for when, seconds in replies)
    return [(end - seconds, end) for end, seconds in ends]


class _Trunk:
    """Its ports are on one network, and in one group that allows its own members."""

    def __init__(self, cloud: Cloud, host: Host, size: int) -> None:
        self._cloud, self._host, self._size = cloud, host, size
        network, group = cloud.create("network")["id"], cloud.create("security_group", name=host.name)["id"]
        cloud.create("subnet", network_id=network, cidr="198.18.0.0/22", ip_version=4, enable_dhcp=False)
        cloud.create(
            "security_group_rule", security_group_id=group, direction="ingress", remote_group_id=group
        )
        wanted = [{"project_id": PROJECT, "network_id": network, "security_groups": [group]}] * (size + _MORE)
        batches = (wanted[at : at + _PORTS_PER_REQUEST] for at in range(0, len(wanted), _PORTS_PER_REQUEST))
        ports = (port for batch in batches for port in cloud.api("POST", "/ports", {"ports": batch})["ports"])
        self._subports = [
            {"port_id": port["id"], "segmentation_type": "vlan", "segmentation_id": tag}
            for tag, port in enumerate(ports, 1)
        ]
        parent = cloud.create("port", network_id=network, security_groups=[group])["id"]
        self._id = cloud.create("trunk", port_id=parent, sub_ports=self._subports[:size])["id"]
        binding = {"binding:host_id": host.name, "device_owner": "compute:bench"}
        self._parent = cloud.api("PUT", f"/ports/{parent}", {"port": binding})["port"]

    def _await_active(self, pause: float) -> float:
        """Returns when the trunk and all its ports were. The database watches, since the API is too slow."""
        is_active = f"""
            (select status = 'ACTIVE' from trunks where id = '{self._id}') and
            (select count(*) from ports where network_id = '{self._parent["network_id"]}'
                and status = 'ACTIVE') > {self._size}"""
        watching = f"""delimiter //
            begin not atomic
                declare turns int default {int(10 / pause)};
                while turns > 0 and not ({is_active}) do do sleep({pause}); set turns = turns - 1; end while;
                if turns > 0 then select unix_timestamp(sysdate(6)); end if;
            end //"""
        return float(wait_for("the trunk", lambda: self._cloud.sql(watching), _SECONDS))

    def _await_rest(self) -> None:
        wait_for("the agent to rest", lambda: idle_percent(pythons_on(self._host), 2) < 5, _SECONDS)

    def _cost(self, action: Callable[[], list[_Span]], pause: float) -> _Cost:
        self._await_rest()
        cpu, start = cpu_seconds(pythons_on(self._host)), time.time()
        spans = action()
        end = self._await_active(pause)
        self._await_rest()
        cpu = cpu_seconds(pythons_on(self._host)) - cpu
        return _Cost(end - start, _uncovered(start, end, spans + _calls(self._cloud)), cpu)

    def plug(self) -> _Cost:
        def as_os_vif_does() -> list[_Span]:
            bridge = self._parent["binding:vif_details"]["bridge_name"]
            self._host.switch.add_bridge(bridge)
            words = plugging("guest", self._parent["id"], self._parent["mac_address"])
            self._host.switch.vsctl(*(bridge if word == "br-int" else word for word in words))
            return []

        return self._cost(as_os_vif_does, 0.1)

    def add_more(self) -> list[_Cost]:
        def add_one() -> list[_Span]:
            start, subport = time.time(), self._subports[self._size]
            self._cloud.api("PUT", f"/trunks/{self._id}/add_subports", {"sub_ports": [subport]})
            self._size += 1
            return [(start, time.time())]

        return [self._cost(add_one, 0.02) for _ in range(_MORE)]


def _measure(lab: Lab, cloud: Cloud, size: int, *, is_stock: bool = False) -> tuple[_Cost, list[_Cost]]:
    host = lab.add_host(f"host{len(lab.hosts)}", datapath_type="dummy")
    address = f"{LOCAL_IP.rpartition('.')[0]}.{len(lab.hosts)}"
    # Neutron's agent refuses the name "dummy". This switch makes a dummy of any type.
    host.agent.options["ovs"] |= {"local_ip": address, "datapath_type": "netdev"}
    host.agent.options["agent"]["tunnel_types"] = "vxlan"
    host.agent.options["DEFAULT"]["services"] = "l2"
    host.ip(f"address add {address}/32 dev lo")
    # It binds all subports in one call, and gives the trunk up if that times out.
    stock = StockAgents(host, cloud.venv, more={"rpc_response_timeout": _SECONDS})
    if is_stock:
        stock.start("openvswitch")
    else:
        host.agent.start()
    cloud.await_agents(host.name, 1)
    trunk = _Trunk(cloud, host, size)
    costs = trunk.plug(), trunk.add_more()
    (stock if is_stock else host.agent).stop()
    return costs


def _beside(name: str, ours: list[_Cost], theirs: list[_Cost]) -> Iterator[Figure]:
    for column, suffix in enumerate(("", ", less the server's share", ", the agent's CPU")):
        own, peer = ([cost[column] for cost in costs] for costs in (ours, theirs))
        bar = Figure(name, peer, "s").value / 5 if _Cost._fields[column] == "own_seconds" else None
        yield Figure(name + suffix, own, "s", bar, (Peer("Neutron's OVS agent", peer),))


def trunks_under_neutron() -> Iterator[Figure]:
    with Lab() as lab:
        cloud = lab.add_cloud()
        log_each_call(cloud)
        stock_plug, stock_more = _measure(lab, cloud, _MANY, is_stock=True)
        (_, to_few), (plug, to_many) = (_measure(lab, cloud, size) for size in (_FEW, _MANY))
        few, many = ([cost.cpu_seconds * 1000 for cost in costs] for costs in (to_few, to_many))
        yield (base := Figure(f"CPU for one more subport, among {_FEW}", few, "ms"))
        yield Figure(f"CPU for one more subport, among {_MANY}", many, "ms", base.value * 1.5)
        yield from _beside(f"A trunk of {_MANY} subports, from plug to ACTIVE", [plug], [stock_plug])
        yield from _beside("One more subport, until ACTIVE", to_many, stock_more)
