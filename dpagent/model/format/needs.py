"""What an extension's reader has learnt from the rest of the model, and which of that a change outdates."""

import dataclasses
from collections.abc import Iterator
from enum import StrEnum, auto

from dpagent.common.layered import differing
from dpagent.common.sequences import gone_and_came
from dpagent.model.resources import Model, Router


class Fact(StrEnum):
    # With None for an id: which networks there are.
    NETWORK = auto()
    # That a security group exists.
    GROUP = auto()
    # That a port exists. The extension is told where these ports are.
    NAMED_PORT = auto()
    PORT = auto()
    # That a router exists, and what its ports are.
    ROUTER_PORTS = auto()
    ROUTER = auto()
    # Who has an address.
    HOLDER = auto()


# With the id of the resource, or with an address.
Need = tuple[Fact, object]


def outdated(old: Model, new: Model) -> Iterator[Need]:
    port_ids, networks = set(differing(old.ports, new.ports)), set(differing(old.networks, new.networks))
    if networks:
        yield from ((Fact.NETWORK, name) for name in (*networks, None))
        # A router's ports are told with their subnets and MTUs.
        own = (name for router in new.routers.values() for name in router.port_ids)
        port_ids.update(name for name in own if new.ports[name].network in networks)
    for name in differing(old.security_groups, new.security_groups):
        if name not in new.security_groups:
            yield Fact.GROUP, name
    for name in port_ids:
        sides = list(filter(None, (old.ports.get(name), new.ports.get(name))))
        yield Fact.PORT, name
        yield from ((Fact.HOLDER, address) for port in sides for address in port.fixed_ips)
        if len(sides) == 1:
            yield Fact.NAMED_PORT, name
    rewired = (
        name for name, each in new.routers.items() if port_ids and not port_ids.isdisjoint(each.port_ids)
    )
    for name in {*differing(old.routers, new.routers), *rewired}:
        was, now = (model.routers.get(name) or Router("", "") for model in (old, new))
        gone, came = gone_and_came(was.floating_ips, now.floating_ips)
        changed = [*gone, *came]
        yield Fact.ROUTER, name
        if _frame(was) != _frame(now) or not port_ids.isdisjoint(now.port_ids):
            yield Fact.ROUTER_PORTS, name
            changed += now.floating_ips
        yield from ((Fact.HOLDER, each.address) for each in changed)


def _frame(router: Router) -> Router:
    return dataclasses.replace(router, floating_ips=(), routes=())
