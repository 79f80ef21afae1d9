"""From chains of rules to nftables' JSON, and to the connections that their translations make. Pure."""

import functools
import ipaddress
import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from dpagent.common.sequences import Mapped
from dpagent.common.text import quote
from dpagent.l3.rules import (
    Chain,
    Connections,
    Dnat,
    Helper,
    Jump,
    Limit,
    Ports,
    Rewrite,
    Rule,
    RuleError,
    Snat,
    Stage,
    State,
    Verdict,
)
from dpagent.model import protocols, values
from dpagent.model.resources import Address, Prefix

Json = dict[str, Any]

_HOOKS = {
    Stage.DNAT: ("nat", "prerouting", -100),
    Stage.FORWARD: ("filter", "forward", 0),
    Stage.INPUT: ("filter", "input", 0),
    Stage.SNAT: ("nat", "postrouting", 100),
    Stage.ARRIVAL: ("filter", "prerouting", -150),
    Stage.DEPARTURE: ("filter", "postrouting", 150),
}
# The first translation wins, so an extension's chains come before the core's.
_EXTENSIONS_LEAD = 10
_FAMILIES = {4: "ip", 6: "ip6"}
_BYTES_PER_KILOBIT, _JUMBO_BYTES = 125, 10_000
# The kernel's sums overflow a little above this, which no router reaches.
_FASTEST_KBPS = 10**8
_HELPER = re.compile(r"[A-Za-z][A-Za-z0-9._-]{0,14}")
_HELPED = {protocols.TCP: "tcp", protocols.UDP: "udp"}


def prefix(value: object) -> Prefix:
    try:
        return values.prefix(str(value))
    except ValueError as error:
        raise RuleError(f"{quote(value)} {error}") from None


def address(value: object) -> Address:
    try:
        return values.unicast_address(str(value))
    except ValueError as error:
        raise RuleError(f"{quote(value)} {error}") from None


def _protocol(value: int | str | None) -> int:
    try:
        return protocols.parse(str(value or "any"))
    except ValueError as error:
        raise RuleError(f"{quote(value)} {error}") from None


def _bounds(ports: Ports) -> list[int]:
    run = range(ports, ports + 1) if isinstance(ports, int) else ports
    if not (isinstance(run, range) and run and run.step == 1 and run[0] >= 0 and run[-1] <= 0xFFFF):
        raise RuleError(f"{quote(ports)} is not a port or an unbroken range of ports")
    return [run[0], run[-1]]


def _is(left: Json, right: object, operator: str = "==") -> Json:
    return {"match": {"op": operator, "left": left, "right": right}}


def _header(protocol: str, field: str) -> Json:
    return {"payload": {"protocol": protocol, "field": field}}


class Table(NamedTuple):
    chains: list[Json]
    # The connections that each translating rule makes, which must end when it goes.
    translations: list[Json]


class Compiler:
    """For one version of a table after another. It compiles only the rules that are new."""

    def __init__(self) -> None:
        self._chains: dict[str, Mapped[Rule, tuple[list[Json], Json | None]]] = {}
        self._devices: Mapping[str, str] = {}
        self._inner: set[str] = set()

    def table(self, chains: Iterable[Chain], devices: Mapping[str, str], *, is_core: bool = False) -> Table:
        """`devices` has the device of each of the router's ports. Raises RuleError."""
        by_name = _by_name(chains)
        inner = {name for name, chain in by_name.items() if chain.stage is None}
        # A rule stays as it is while all that it may name does.
        earlier = self._chains if self._inner <= inner else {}
        if lost := [port_id for port_id, _ in self._devices.items() - devices.items()]:
            kept = (name for name in earlier.keys() & by_name.keys() if not _names_any(by_name[name], lost))
            earlier = {name: earlier[name] for name in kept}
        self._chains = {name: earlier.get(name) or Mapped(_identity) for name in by_name}
        self._devices, self._inner = devices, inner

        table, compile_rule = Table([], []), functools.partial(_rule, inner_chains=inner, devices=devices)
        for name, chain in by_name.items():
            rules = self._chains[name](compile_rule, chain.rules)
            rendered = {"name": name, "rules": [statements for statements, _ in rules]}
            table.chains.append(rendered | _hook(chain.stage, is_core))
            table.translations.extend([translation for _, translation in rules if translation])
        return table


def _by_name(chains: Iterable[Chain]) -> dict[str, Chain]:
    found: dict[str, Chain] = {}
    for chain in chains:
        try:
            name = values.identifier(chain.name)
        except ValueError as error:
            raise RuleError(f"chain {quote(chain.name)} {error}") from None
        if name in found:
            raise RuleError(f"two chains are named {name!r}")
        found[name] = chain
    return found


def _names_any(chain: Chain, port_ids: Collection[str]) -> bool:
    rules = (rule for rule in chain.rules if isinstance(rule, Rule))
    return any(rule.in_port in port_ids or rule.out_port in port_ids for rule in rules)


def _identity(rule: Rule) -> Hashable:
    """An extension may pass values that can't be hashed."""
    try:
        hash(rule)
    except TypeError:
        return id(rule)
    return rule


def _hook(stage: Stage | None, is_core: bool) -> Json:
    if not stage:
        return {}
    kind, hook, priority = _HOOKS[stage]
    return {"hook": [kind, hook, priority - (0 if is_core else _EXTENSIONS_LEAD)]}


def _version(rule: Rule) -> int | None:
    versions = {prefix(each).version for each in (rule.source, rule.destination) if each is not None}
    if isinstance(rule.action, Dnat | Snat):
        versions.add(address(rule.action.address).version)
    found = versions | ({rule.ip_version} if rule.ip_version else set())
    if len(found) > 1 or not found <= {4, 6}:
        raise RuleError("a rule's addresses and ip_version must be all IPv4 or all IPv6")
    return found.pop() if found else None


def _rule(rule: Rule, inner_chains: set[str], devices: Mapping[str, str]) -> tuple[list[Json], Json | None]:
    if not isinstance(rule, Rule):
        raise RuleError(f"{quote(rule)} is not a Rule")
    version, protocol = _version(rule), _protocol(rule.protocol)
    statements = [
        *_places(rule, devices),
        *_headers(rule, version, protocol),
        *_tracking(rule),
        *([_rate(rule.action)] if isinstance(rule.action, Limit) else []),
        _action(rule, protocol, inner_chains),
    ]
    made = _connections_of(rule)
    return statements, selection(made) if made else None


def _places(rule: Rule, devices: Mapping[str, str]) -> Iterator[Json]:
    for key, port_id in (("iifname", rule.in_port), ("oifname", rule.out_port)):
        if port_id is not None and port_id not in devices:
            raise RuleError(f"{quote(port_id)} is not a port of this router")
        if port_id is not None:
            yield _is({"meta": {"key": key}}, devices[port_id])


def _headers(rule: Rule, version: int | None, protocol: int) -> Iterator[Json]:
    if version:
        yield _is({"meta": {"key": "nfproto"}}, f"ipv{version}")
    for field, given in (("saddr", rule.source), ("daddr", rule.destination)):
        if given is not None and (cidr := prefix(given)).prefixlen:
            wanted = {"prefix": {"addr": str(cidr.network_address), "len": cidr.prefixlen}}
            yield _is(_header(_FAMILIES[cidr.version], field), wanted)
    if protocol == protocols.ICMP:
        kinds = [protocols.ICMP_OF_VERSION[each] for each in ([version] if version else _FAMILIES)]
        yield _is({"meta": {"key": "l4proto"}}, {"set": kinds})
    elif protocol:
        yield _is({"meta": {"key": "l4proto"}}, protocol)
    for field, ports in (("sport", rule.source_ports), ("dport", rule.destination_ports)):
        if ports is not None and protocol not in protocols.WITH_PORTS:
            raise RuleError("ports need the protocol tcp, udp or sctp")
        if ports is not None:
            low, high = _bounds(ports)
            yield _is(_header("th", field), low if low == high else {"range": [low, high]})


def _tracking(rule: Rule) -> Iterator[Json]:
    if rule.state is not None:
        yield _is({"ct": {"key": "state"}}, State(rule.state).value, "in")
    if rule.is_reply is not None:
        yield _is({"ct": {"key": "direction"}}, "reply" if rule.is_reply else "original")
    if rule.is_dnat is not None:
        yield _is({"&": [{"ct": {"key": "status"}}, "dnat"]}, 0, "!=" if rule.is_dnat else "==")


def _rate(limit: Limit) -> Json:
    if not all(isinstance(each, int) and 0 <= each < 2**31 for each in (limit.kbps - 1, limit.burst)):
        raise RuleError(f"{quote(limit)} needs a rate from 1, and a burst from 0, below 2**31")
    rate = min(limit.kbps, _FASTEST_KBPS) * _BYTES_PER_KILOBIT
    # The kernel adds a second's worth to the burst. nftables reads each number as 31 bits.
    more = min(max(limit.burst * _BYTES_PER_KILOBIT - rate, _JUMBO_BYTES - rate, 0), 2**31 - 1)
    amount = (
        {"rate": rate, "rate_unit": "bytes"} if rate < 2**31 else {"rate": rate >> 10, "rate_unit": "kbytes"}
    )
    return {"limit": {**amount, "per": "second", "burst": more, "burst_unit": "bytes", "inv": True}}


def _action(rule: Rule, protocol: int, inner_chains: set[str]) -> Json:
    match rule.action:
        case Verdict.REJECT:
            return {"reject": {"type": "tcp reset"} if protocol == protocols.TCP else None}
        case Verdict():
            return {rule.action.value: None}
        case Limit():
            return {"drop": None}
        case Helper(name) if protocol in _HELPED and _HELPER.fullmatch(str(name)):
            return {"ct helper": f"{name}/{_HELPED[protocol]}"}
        case Helper():
            raise RuleError("a Helper needs a name such as ftp, and the rule's protocol tcp or udp")
        case Rewrite(to, is_source):
            field = _header(_FAMILIES[address(to).version], "saddr" if is_source else "daddr")
            return {"mangle": {"key": field, "value": str(address(to))}}
        case Jump(chain) if chain in inner_chains:
            return {"jump": {"target": chain}}
        case Jump(chain):
            raise RuleError(f"{quote(chain)} is not one of these chains that has no stage")
        case Snat(to):
            return {"snat": _target(to) | ({"flags": "fully-random"} if rule.action.random_ports else {})}
        case Dnat(to, None):
            return {"dnat": _target(to)}
        case Dnat(to, ports) if ports is not None and rule.destination_ports is not None:
            return {
                "dnat": _target(to) | {"port": _port_map(_bounds(rule.destination_ports), _bounds(ports))}
            }
        case Dnat():
            raise RuleError("a Dnat with ports needs the rule's destination_ports")
    raise RuleError(f"{quote(rule.action)} is not an action")


def _target(to: object) -> Json:
    return {"family": _FAMILIES[address(to).version], "addr": str(address(to))}


def _port_map(outer: list[int], inner: list[int]) -> object:
    if inner[0] == inner[1]:
        return inner[0]
    if inner[1] - inner[0] != outer[1] - outer[0]:
        raise RuleError("a Dnat's range must be as long as the rule's destination_ports")
    pairs = [[port, port - outer[0] + inner[0]] for port in range(outer[0], outer[1] + 1)]
    return {"map": {"key": _header("th", "dport"), "data": {"set": pairs}}}


def asks_conntrack(chains: Iterable[Json]) -> bool:
    """Whether a table filters by the state or the direction of connections."""
    filters = [chain for chain in chains if "nat" not in chain.get("hook", ())]
    # A firewall asks at its entrance, so its long lists need not be searched.
    filters.sort(key=lambda chain: "hook" not in chain)
    statements = (each for chain in filters for rule in chain["rules"] for each in rule)
    return any(each["match"]["left"].keys() & {"ct", "&"} for each in statements if "match" in each)


def selection(connections: Connections) -> Json:
    """As the privileged helper takes it."""
    chosen: Json = {"protocol": _protocol(connections.protocol) or None, "is_dnat": connections.is_dnat}
    for name in ("source", "destination", "translated_source", "translated_destination"):
        chosen[name] = (given := getattr(connections, name)) and str(prefix(given))
    for name in ("source_ports", "destination_ports", "translated_destination_ports"):
        chosen[name] = None if (given := getattr(connections, name)) is None else _bounds(given)
    return {name: value for name, value in chosen.items() if value is not None}


def _connections_of(rule: Rule) -> Connections | None:
    if isinstance(action := rule.action, Dnat):
        return Connections(
            protocol=rule.protocol,
            source=rule.source,
            destination=rule.destination,
            destination_ports=rule.destination_ports,
            translated_destination=action.address,
            translated_destination_ports=action.ports,
            is_dnat=True,
        )
    if isinstance(action, Snat):
        return Connections(
            protocol=rule.protocol, source=rule.source, translated_source=action.address, is_dnat=rule.is_dnat
        )
    return None


def stuck_before(translation: Json, own_addresses: Collection[str], inside: Iterable[Prefix]) -> Json | None:
    """The connections that began before a new translation, and would never get it while they are in use."""
    untranslated = {name: value for name, value in translation.items() if not name.startswith("translated")}
    if "translated_source" in translation:
        # One that is answered works as it is.
        stuck = {"is_snat": False, "is_answered": False, "leaves": list(map(str, inside))}
        return untranslated | stuck if translation.get("is_dnat") is False else None
    destination = translation.get("destination")
    if not destination:
        return None
    is_own = destination in own_addresses or any(
        ipaddress.ip_interface(own).ip in prefix(destination) for own in own_addresses
    )
    return untranslated | {"is_dnat": False} if is_own else None
