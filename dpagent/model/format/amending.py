"""Reading edited groups and routers, at the cost of the items that went and came.

Each is read twice as a short entry: once with the items that went, and once with those that came. The two
results say what to take out of the resource and its digest, and what to put in.
"""

import bisect
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, NamedTuple, TypeVar

from dpagent.common.layered import differing, edited
from dpagent.model.format.digest import LONG_KEYS, Digest, Entry, digest_of
from dpagent.model.format.document import Node
from dpagent.model.format.edits import Edit
from dpagent.model.format.entries import NeedsWhole
from dpagent.model.format.groups import read_address_group, read_security_group
from dpagent.model.format.listings import changed_items, fields_of
from dpagent.model.format.problems import Problems
from dpagent.model.format.reader import Whole
from dpagent.model.format.record import Claims
from dpagent.model.format.routers import Known, floating_ip_order, read_router, route_order
from dpagent.model.resources import Model, Network, Port, Router, Subnet

_T = TypeVar("_T")
_ROUTERS_ITEMS = {"floating_ips": dict, "routes": list}


def _digest(section: str, resource: Any, ports: Mapping[str, Port] | None = None) -> Digest:
    if resource is None:
        return Digest()
    model = dataclasses.replace(Model(ports=ports or {}), **{section: {resource.id: resource}})
    return digest_of([(section, resource.id)], model)


class GroupAmender:
    """`ids` has those of each section, and is kept up to date by its owner."""

    def __init__(self, repetitive: Iterable[str], ids: Mapping[str, Set[str]]) -> None:
        self._ids = ids
        # In these, an item that goes may still be there.
        self._repetitive: set[Entry] = {(section, name) for section in LONG_KEYS for name in repetitive}

    def amend(
        self, section: str, edits: Mapping[str, Edit], model: Model, problems: Problems
    ) -> tuple[dict[str, Any], Digest]:
        """The edited groups, and what they add to the digest."""
        groups, digest = dict[str, Any](), Digest()
        for name, (node, earlier) in edits.items():
            old = getattr(model, section).get(name)
            if node is None:
                groups[name], digest = None, digest - _digest(section, old)
                continue
            amended = earlier and self._by_items(section, old, earlier, node, problems)
            groups[name], gone, came = amended or self._as_a_whole(section, name, old, node, problems)
            digest += _digest(section, came) - _digest(section, gone)
            if old and section == "security_groups" and old.stateful != groups[name].stateful:
                raise NeedsWhole
        return groups, digest

    def _by_items(
        self, section: str, old: Any, earlier: Node, node: Node, problems: Problems
    ) -> tuple[Any, Any, Any] | None:
        [key] = LONG_KEYS[section]
        if (section, old.id) in self._repetitive or not (parts := changed_items(earlier, node, {key: list})):
            return None
        gone, came = (self._read(section, old.id, each, problems) for each in parts)
        kept = getattr(old, key) - getattr(gone, key)
        if (section, old.id) in self._repetitive or not kept.isdisjoint(getattr(came, key)):
            self._repetitive.add((section, old.id))
            return None
        return dataclasses.replace(old, **{key: kept | getattr(came, key)}), gone, came

    def _as_a_whole(
        self, section: str, name: str, old: Any, node: Node, problems: Problems
    ) -> tuple[Any, Any, Any]:
        self._repetitive.discard((section, name))
        group = self._read(section, name, node, problems)
        return group, old, group

    def _read(self, section: str, name: str, node: Node, problems: Problems) -> Any:
        problems.repetitive.clear()
        group = (
            read_address_group(name, node, problems)
            if section == "address_groups"
            else read_security_group(name, node, self._ids[section], self._ids["address_groups"], problems)
        )
        if problems.repetitive:
            self._repetitive.add((section, name))
        return group


class AmendedRouters(NamedTuple):
    """None stands for a router that is gone, or for a port of one."""

    routers: dict[str, Router | None]
    ports: dict[str, Port | None]
    # What they add to the model's.
    digest: Digest


class RouterAmender:
    def __init__(self, whole: Whole) -> None:
        self._nodes: Mapping[str, Node] = whole.sections["routers"]
        self._known, self._claims = whole.known, whole.claims

    def amend(
        self, edits: Mapping[str, Edit], ports: Mapping[str, Port | None], model: Model, problems: Problems
    ) -> AmendedRouters:
        """`ports` are those that were edited. The model has them, and the routers as they were."""
        earlier = self._known
        self._known = earlier._replace(ports=edited(earlier.ports, ports), hosts=model.hosts)
        self._nodes = edited(self._nodes, {name: edit.node for name, edit in edits.items()})
        edits = {**edits, **{name: Edit(self._nodes.get(name)) for name in self._follow_networks(model)}}
        bystanders = _resting_on(ports.keys(), model.hosts is not earlier.hosts, model.routers)
        edits = {
            **{name: Edit(self._nodes[name], self._nodes[name]) for name in bystanders - edits.keys()},
            **edits,
        }

        # All give up their claims first, since another router may take them over.
        plans = {
            name: self._withdraw(name, model, edit, ports.keys(), earlier, problems)
            for name, edit in edits.items()
        }
        routers, own_ports, digest = dict[str, Router | None](), dict[str, Port | None](), Digest()
        for name, (gone, node) in plans.items():
            came, own = read_router(name, node, self._known, self._claims, problems) if node else (None, [])
            problems.raise_if_any()
            old, by_id = model.routers.get(name), {port.id: port for port in own}
            routers[name] = (
                _spliced_router(old, gone, came) if old and gone and came and gone is not old else came
            )
            now = dict.fromkeys(old.port_ids if old else ()) | by_id
            changed = {port_id: port for port_id, port in now.items() if port != model.ports.get(port_id)}
            if changed or came != gone:
                own_ports |= changed
                digest += _digest("routers", came, by_id) - _digest("routers", gone, model.ports)
        return AmendedRouters(routers, own_ports, digest)

    def _follow_networks(self, model: Model) -> list[str]:
        """Returns the routers that have a port on a changed network."""
        known = self._known
        changed = set(differing(known.networks, model.networks))
        was, now = (filter(None, map(each.get, changed)) for each in (known.networks, model.networks))
        gone = dict.fromkeys(subnet.id for network in was for subnet in network.subnets)
        came = {subnet.id: (network, subnet) for network in now for subnet in network.subnets}
        self._known = known._replace(networks=model.networks, subnets=edited(known.subnets, gone | came))
        return [
            name
            for name, router in (model.routers.items() if changed else ())
            if any(model.ports[each].network in changed for each in router.port_ids)
        ]

    def _withdraw(
        self, name: str, model: Model, edit: Edit, port_ids: Set[str], earlier: Known, problems: Problems
    ) -> tuple[Router | None, Node | None]:
        """What goes of a router, and the entry that takes its place. Either both are short, or neither."""
        old = model.routers.get(name)
        if old and (
            parts := _changed_parts(old, edit, port_ids, earlier._replace(subnets=self._known.subnets))
        ):
            gone, _ = read_router(name, parts[0], earlier, claims := Claims(), problems)
            self._claims.release_like(claims)
            return gone, parts[1]
        self._claims.release("router", [name])
        return old, edit.node


def _resting_on(port_ids: Set[str], on_hosts: bool, routers: Mapping[str, Router]) -> set[str]:
    return {
        name
        for name, router in (routers.items() if port_ids or on_hosts else ())
        if (on_hosts and router.ha) or not port_ids.isdisjoint([each.port_id for each in router.floating_ips])
    }


def _changed_parts(old: Router, edit: Edit, port_ids: Set[str], known: Known) -> tuple[Node, Node] | None:
    """The floating IPs of edited ports count as gone and come again."""
    if not (edit.node and edit.earlier):
        return None
    sides = fields_of(edit.earlier), fields_of(edit.node)
    if (
        "routes" in sides[0]
        and isinstance(routes := sides[0]["routes"].value, list)
        and len(routes) > len(old.routes)
    ):
        # One that goes may still be there.
        return None
    subnet_ids = _texts(sides[0].get("interfaces")) ^ _texts(sides[1].get("interfaces"))
    if any(_has_items_on(old, *each, known) for each in filter(None, map(known.subnets.get, subnet_ids))):
        return None
    parts = changed_items(edit.earlier, edit.node, _ROUTERS_ITEMS, free=["interfaces"])
    if parts and port_ids and "floating_ips" in sides[0]:
        for short, full in zip(parts, sides, strict=True):
            every = fields_of(full["floating_ips"]).items()
            fields_of(fields_of(short)["floating_ips"]).update(
                {text: node for text, node in every if isinstance(node.value, str) and node.value in port_ids}
            )
    return parts


def _texts(node: Node | None) -> set[str]:
    """Those of a list. A lone value is a list of one."""
    items = node.value if node and isinstance(node.value, list) else [node]
    return {each.value for each in items if each and isinstance(each.value, str)}


def _has_items_on(router: Router, network: Network, subnet: Subnet, known: Known) -> bool:
    """Whether a floating IP or a route may read otherwise when the router joins or leaves the subnet."""
    guests = (known.ports[each.port_id or ""] for each in router.floating_ips if subnet.cidr.version == 4)
    return any(port and port.network == network.id for port in guests) or any(
        nexthop in subnet.cidr or destination == subnet.cidr for destination, nexthop in router.routes
    )


def _spliced_router(router: Router, gone: Router, came: Router) -> Router:
    return dataclasses.replace(
        came,
        floating_ips=_spliced(router.floating_ips, gone.floating_ips, came.floating_ips, floating_ip_order),
        routes=_spliced(router.routes, gone.routes, came.routes, route_order),
    )


def _spliced(
    items: tuple[_T, ...], gone: tuple[_T, ...], came: tuple[_T, ...], order: Callable[[_T], Any]
) -> tuple[_T, ...]:
    if gone == came:
        return items
    spliced = list(items)
    for item in gone:
        del spliced[bisect.bisect_left(spliced, order(item), key=order)]
    for item in came:
        at = bisect.bisect_left(spliced, order(item), key=order)
        if spliced[at : at + 1] == [item]:
            raise NeedsWhole
        spliced.insert(at, item)
    return tuple(spliced)
