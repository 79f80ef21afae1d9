"""Editing networks and removing groups, as long as every port that is not read again still means the same."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from dpagent.model.format.edits import Edit, Edits
from dpagent.model.format.entries import NeedsWhole
from dpagent.model.format.networks import read_network
from dpagent.model.format.ports import dhcp_ports
from dpagent.model.format.problems import Problems
from dpagent.model.format.reader import underlay_of
from dpagent.model.format.record import Claims
from dpagent.model.neighbours import tally
from dpagent.model.resources import Model, Network, Port, RemoteSet, is_derived


def _frame(network: Network | None) -> object:
    """What the reading of any port on it rests on."""
    if network is None:
        return None
    pools = [pool for subnet in network.subnets for pool in subnet.dhcp_pools]
    return network.segments, network.is_routed, network.vlan_transparent, pools


def _places(network: Network | None) -> set[tuple[str, object]]:
    """What the reading of a port with an address on each subnet rests on."""
    return {(each.id, (each.cidr, each.segment)) for each in network.subnets} if network else set()


def _named_by(port: Port, model: Model) -> Iterator[tuple[str, str]]:
    yield "network", port.network
    for subnet in filter(None, map(model.networks[port.network].subnet_of, port.fixed_ips)):
        yield "subnet", subnet.id
    yield from (("group", group) for group in port.security_groups or ())


class Foundations:
    """It counts the written ports that rest on each network, subnet and security group."""

    def __init__(self, model: Model) -> None:
        self._users = Counter[tuple[str, str]]()
        self.count(model.ports, model, 1)

    def count(self, port_ids: Iterable[str], model: Model, step: int) -> None:
        """Edited ports are taken out before the other methods are called, and put in once they are read."""
        ports = filter(None, map(model.ports.get, itertools.filterfalse(is_derived, port_ids)))
        tally(self._users, (each for port in ports for each in _named_by(port, model)), step)

    def read_networks(
        self, edits: Mapping[str, Edit], model: Model, claims: Claims, problems: Problems
    ) -> dict[str, Network | None]:
        """None stands for one that is gone."""
        if not edits:
            return {}
        # All give up their claims first, since another network may take them over.
        for earlier in filter(None, map(model.networks.get, edits)):
            claims.release("segment", (segment.id for segment in earlier.segments))
            claims.release("subnet", (subnet.id for subnet in earlier.subnets))
        underlay = underlay_of(model.hosts.values())
        networks = {
            name: read_network(name, node, underlay, claims, problems) if node else None
            for name, (node, _) in edits.items()
        }
        problems.raise_if_any()
        for name, new in networks.items():
            old = model.networks.get(name)
            if self._users["network", name] and _frame(old) != _frame(new):
                raise NeedsWhole
            if any(self._users["subnet", subnet_id] for subnet_id, _ in _places(old) - _places(new)):
                raise NeedsWhole
        return networks

    def check_removed_groups(self, edits: Edits, model: Model) -> None:
        """The model has the groups that are left."""
        removed = {
            RemoteSet(section == "address_groups", name)
            for section in ("address_groups", "security_groups")
            for name, edit in edits[section].items()
            if edit.node is None
        }
        if any(self._users["group", each.id] for each in removed if not each.is_address_group):
            raise NeedsWhole
        if removed and any(removed & group.named_sets for group in model.security_groups.values()):
            raise NeedsWhole


def changed_servers(networks: Mapping[str, Network | None], earlier: Model) -> dict[str, Port | None]:
    """The ports of the DHCP servers of edited networks. None stands for one that is gone."""
    gone = (port.id for old in filter(None, map(earlier.networks.get, networks)) for port in dhcp_ports(old))
    came = (port for new in filter(None, networks.values()) for port in dhcp_ports(new))
    return {**dict.fromkeys(gone), **{port.id: port for port in came}}
