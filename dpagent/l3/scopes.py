"""Address scopes: a router forwards between two of them only what it translates. Pure."""

from collections.abc import Iterator

from dpagent.l3.rules import Chain, Jump, Rule, Verdict
from dpagent.model.routers import RouterInfo, RouterPort


def _scope(router: RouterInfo, port: RouterPort, version: int) -> str | None:
    return next((scope for *place, scope in router._scopes if place == [port.id, version]), None)


def routed_outward(router: RouterInfo) -> list[RouterPort]:
    """The interfaces whose IPv4 addresses are valid outside, and so get no SNAT."""
    outside = router.gateway and _scope(router, router.gateway, 4)
    return [port for port in router.interfaces if outside and _scope(router, port, 4) == outside]


def borders(router: RouterInfo) -> tuple[list[Rule], list[Chain]]:
    """The rules that begin the forward chain, and the chains that they jump to."""
    entries, chains = [], []
    for version in (4, 6):
        by_scope: dict[str | None, list[RouterPort]] = {}
        for port in router.ports:
            if port is router.gateway or any(cidr.version == version for cidr in port.cidrs):
                by_scope.setdefault(_scope(router, port, version), []).append(port)
        for number, ports in enumerate(by_scope.values() if len(by_scope) > 1 else ()):
            name = f"ipv{version}-scope-{number}"
            entries += [Rule(Jump(name), ip_version=version, in_port=port.id) for port in ports]
            within = [Rule(Verdict.RETURN, out_port=port.id) for port in ports]
            crossing = _translated(router) if version == 4 else ()
            chains.append(Chain(name, [*within, *crossing, Rule(Verdict.DROP)]))
    return entries, chains


def _translated(router: RouterInfo) -> Iterator[Rule]:
    if not (gateway := router.gateway):
        return
    yield Rule(Verdict.RETURN, is_dnat=True)
    yield Rule(Verdict.RETURN, in_port=gateway.id, is_reply=True)
    sources = (
        [None] if router.enable_snat else [each.fixed_ip for each in router.floating_ips if each.fixed_ip]
    )
    yield from (Rule(Verdict.RETURN, out_port=gateway.id, source=each, is_reply=False) for each in sources)
