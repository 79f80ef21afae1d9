"""Rate limits, guaranteed rates and DSCP marks, from the model file and from Neutron's QoS policies."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from dpagent.extensions.api import (
    CONTINUE,
    Action,
    Flow,
    Hook,
    L2AgentApi,
    L2Extension,
    Meter,
    NeutronError,
    Port,
    Section,
    SetField,
    SetQueue,
    Timer,
    View,
)

_POLICY = "QosPolicy", "1.10"
_STATE_VERSION = 1
_SECONDS_BETWEEN_SAVES = 5
_DIRECTIONS = {"egress": Hook.FROM_PORT, "ingress": Hook.TO_PORT}
_IP_TYPES = 0x0800, 0x86DD
# A kernel datapath meters a TCP segment of 64 KiB whole, so a smaller burst would stop it for good.
_SMALLEST_DEFAULT_BURST_KBITS = 600
# TCP sends nothing for 200 ms after a time-out. A burst of this length makes up for that.
_DEFAULT_BURST_SECONDS = 0.25
# A meter passes no frame that is larger than its burst. This holds a jumbo frame.
_SMALLEST_BURST_KBITS = 80
# A meter is refilled in whole milliseconds, and never if its burst is less than one's worth.
_SHORTEST_BURST_SECONDS = 0.01
# A meter counts packets in 32 bits.
_HIGHEST = {"kbps": 2**31 - 1, "kpps": 2**32 // 1000}
_MINIMUM = "egress_min_kbps"
_NEUTRON_RULES = {"QosBandwidthLimitRule": "kbps", "QosPacketRateLimitRule": "kpps"}

# By the model file's keys, such as egress_kbps.
Limits = Mapping[str, int]


@dataclass(frozen=True)
class Policies:
    by_port: dict[str, Limits] = field(default_factory=dict)
    by_network: dict[str, Limits] = field(default_factory=dict)
    # The rate of each physnet's link, where it is below that of the NIC.
    link_kbps: dict[str, int] = field(default_factory=dict)

    def of(self, port: Port) -> Limits | None:
        """A policy in Neutron outranks that of the port's network."""
        inherits = not (port.qos_policy_id or port.device_owner)
        return self.by_port.get(port.id, self.by_network.get(port.network_id) if inherits else None)


def _read_limits(policy: Section) -> Limits:
    limits = {"dscp_mark": policy.get("dscp_mark", policy.number(0, 63))}
    limits[_MINIMUM] = policy.get(_MINIMUM, policy.number(1, _HIGHEST["kbps"]))
    for direction in _DIRECTIONS:
        for unit, highest in _HIGHEST.items():
            rate, burst = f"{direction}_{unit}", f"{direction}_burst_{unit}"
            limits |= {key: policy.get(key, policy.number(1, highest)) for key in (rate, burst)}
            if policy.has(burst) and not policy.has(rate):
                policy.fail(f"{burst} needs {rate}", burst)
    return {key: value for key, value in limits.items() if value is not None}


def _read_policy(policy: Section) -> tuple[Limits, dict[str, list[str]]]:
    """With the ids that it applies to, by their key."""
    limits = _read_limits(policy)
    return limits, {
        "ports": policy.each("ports", policy.port),
        "networks": policy.each("networks", policy.network),
    }


def _from_neutron(policy: Mapping[str, Any]) -> dict[str, Any]:
    limits, ignored = {}, []
    for rule in policy.get("rules") or ():
        if unit := _NEUTRON_RULES.get(rule["object_name"]):
            # As with Neutron's own agent, a rate of 0 is no limit.
            for key in (unit, f"burst_{unit}"):
                limits[f"{rule['direction']}_{key}"] = min(rule[f"max_{key}"] or 0, _HIGHEST[unit])
        elif rule["object_name"] == "QosDscpMarkingRule":
            limits["dscp_mark"] = rule["dscp_mark"]
        elif rule["object_name"] == "QosMinimumBandwidthRule":
            # Ingress, like the packet rate, is kept by where Nova places guests.
            if rule["direction"] == "egress":
                limits[_MINIMUM] = min(rule["min_kbps"] or 0, _HIGHEST["kbps"])
        elif rule["object_name"] != "QosMinimumPacketRateRule":
            ignored.append(rule["object_name"])
    return {"limits": limits, "ignored": sorted(set(ignored))}


def _meter(name: str, key: str, limits: Limits) -> tuple[Meter, bool]:
    """The meter of a limit such as egress_kbps, and whether its burst had to be raised."""
    counts_packets = key.endswith("kpps")
    rate, burst = (limits.get(each, 0) * (1000 if counts_packets else 1) for each in (key, _burst_key(key)))
    usual = max(round(rate * _DEFAULT_BURST_SECONDS), 1 if counts_packets else _SMALLEST_DEFAULT_BURST_KBITS)
    smallest = max(round(rate * _SHORTEST_BURST_SECONDS), 1 if counts_packets else _SMALLEST_BURST_KBITS)
    size = max(burst or usual, smallest)
    meter = Meter(name, pps=rate, burst=size) if counts_packets else Meter(name, kbps=rate, burst=size)
    return meter, 0 < burst < smallest


def _burst_key(key: str) -> str:
    return key.replace("_", "_burst_")


_DESCRIPTIONS = {
    "policies": "Policies, by id.",
    "ports": "The ports that it applies to.",
    "networks": "The networks to each of whose ports it applies, unless the port has its own.",
    "egress_kbps": "The limit from the guest, in kilobits a second.",
    "egress_burst_kbps": "The burst of egress_kbps, in kilobits.",
    "egress_kpps": "The limit from the guest, in thousands of packets a second.",
    "egress_burst_kpps": "The burst of egress_kpps, in thousands of packets.",
    "ingress_kbps": "The limit to the guest, in kilobits a second.",
    "ingress_burst_kbps": "The burst of ingress_kbps, in kilobits.",
    "ingress_kpps": "The limit to the guest, in thousands of packets a second.",
    "ingress_burst_kpps": "The burst of ingress_kpps, in thousands of packets.",
    "egress_min_kbps": "A guaranteed rate towards the physnet, in kilobits a second.",
    "dscp_mark": "Set on the IP packets that the guest sends.",
    "uplinks": "By physnet: links that are slower than their NICs.",
    "uplinks.egress_kbps": "The link's rate, in kilobits a second.",
}


class Qos(L2Extension):
    """Rate limits, guaranteed rates and DSCP marks for ports."""

    descriptions = _DESCRIPTIONS

    @classmethod
    def read_section(cls, section: Section) -> Policies:
        policies, holders = Policies(), dict[tuple[str, str], str]()
        for name, (limits, targets) in section.read_entries("policies", _read_policy).items():
            for key, assigned in (("ports", policies.by_port), ("networks", policies.by_network)):
                for target in targets[key]:
                    assigned[target] = limits
                    if (other := holders.setdefault((key, target), name)) != name:
                        fault = f"{target!r} has the policy {other!r} already; keep one"
                        section.fail_entry("policies", name, fault, key)
        for physnet, link in section.entries("uplinks").items():
            if kbps := link.need("egress_kbps", link.number(1, _HIGHEST["kbps"])):
                policies.link_kbps[physnet] = kbps
        return policies

    def consume_api(self, api: L2AgentApi) -> None:
        self._api = api
        self._bridge = api.request_int_br()
        self._tables = {
            f"{direction}_{unit}": self._bridge.request_table(f"{direction}-{unit}", hook)
            for direction, hook in _DIRECTIONS.items()
            for unit in _HIGHEST
        }
        self._marks = self._bridge.request_table("dscp", Hook.FROM_PORT)
        self._queueing = self._bridge.request_table("queue", Hook.FROM_PORT)
        # By port: its physnet, its queue and its guaranteed rate.
        self._guarantees: dict[str, tuple[str, int, int]] = {}
        self._policies = Policies()
        # The same, unless the call that took them in has failed, and so stated nothing.
        self._in_force: Policies | None = None
        self._with_policy: set[str] = set()
        # Neutron's policies by id. They are saved, so that limits return when a host starts without it.
        self._fetched: dict[str, dict[str, Any]] = {}
        self._next_save: Timer | None = None
        if api.neutron:
            api.neutron.subscribe(*_POLICY, self._policy_pushed)
            saved = api.load_state()
            if isinstance(saved, dict) and saved.get("version") == _STATE_VERSION:
                self._fetched = saved["policies"]

    def handle_section(self, section: Policies | None) -> None:
        old, new = self._in_force, section or Policies()
        self._policies, self._in_force = new, None
        self._limit_where(lambda port: not old or old.of(port) != new.of(port))
        self._in_force = new

    def handle_resync(self) -> None:
        self._fetch({port.qos_policy_id for port in self._api.view.ports.values() if port.qos_policy_id})

    def _policy_pushed(self, event: str, policy: Mapping[str, Any]) -> None:
        def refetch() -> None:
            self._fetch({policy["id"]})

        # Pushes may overtake each other, so one only says what to fetch. A timer is tried again if it fails.
        if policy["id"] in self._fetched and event != "deleted":
            self._api.call_later(0, refetch)

    def _fetch(self, ids: set[str]) -> None:
        assert self._api.neutron
        try:
            fetched = self._api.neutron.pull(*_POLICY, id=sorted(ids)) if ids else []
        except NeutronError:
            if self._api.neutron.is_connected:
                raise
            # The next resync fetches them.
            fetched = []
        in_use = {port.qos_policy_id for port in self._api.view.ports.values()}
        self._fetched = {name: policy for name, policy in self._fetched.items() if name in in_use}
        self._fetched |= {policy["id"]: _from_neutron(policy) for policy in fetched}
        self._save()
        self._limit_where(lambda port: port.qos_policy_id in ids)

    def _save(self) -> None:
        if self._next_save:
            self._next_save.cancel()
        try:
            self._api.save_state({"version": _STATE_VERSION, "policies": self._fetched})
            self._api.set_status("saved state", None)
        except OSError as error:
            self._api.set_status(
                "saved state", f"the policies can't be saved: {error.strerror}", is_problem=True
            )
            self._next_save = self._api.call_later(_SECONDS_BETWEEN_SAVES, self._save)

    def handle_port(self, port: Port) -> None:
        if self._api.neutron and port.qos_policy_id and port.qos_policy_id not in self._fetched:
            ids = {each.qos_policy_id for each in self._api.view.ports.values() if each.qos_policy_id}
            if self._api.neutron.is_connected:
                self._fetch(ids - self._fetched.keys())
        self._limit(port)

    def delete_port(self, port: Port) -> None:
        self._with_policy.discard(port.id)
        self._guarantees.pop(port.id, None)
        self._bridge.set_flows(port.id, [])
        self._api.set_status(port.id, None)

    def _limit_where(self, is_concerned: Callable[[Port], bool]) -> None:
        for port in filter(is_concerned, self._api.view.ports.values()):
            self._limit(port)
        self.handle_view(self._api.view)

    def handle_view(self, view: View) -> None:
        for physnet in view.physnets:
            minimums = {queue: kbps for where, queue, kbps in self._guarantees.values() if where == physnet}
            self._api.set_queues(physnet, minimums, link_kbps=self._policies.link_kbps.get(physnet))

    def _guaranteeing(self, port: Port, limits: Limits) -> Iterator[Flow]:
        self._guarantees.pop(port.id, None)
        segment = self._api.view.segments.get(port.segment_id)
        if limits.get(_MINIMUM) and segment and segment.physical_network:
            self._guarantees[port.id] = segment.physical_network, port.ofport, limits[_MINIMUM]
            yield Flow(self._queueing, match={"port": port.ofport}, actions=[SetQueue(port.ofport), CONTINUE])

    def _limits_of(self, port: Port) -> tuple[Limits | None, str | None]:
        """With what is wrong with its policy."""
        if (limits := self._policies.of(port)) is not None or not port.qos_policy_id:
            return limits, None
        if not (policy := self._fetched.get(port.qos_policy_id)):
            return {}, "has yet to be fetched"
        ignored = ", ".join(policy["ignored"])
        return policy["limits"], f"has rules that are not supported: {ignored}" if ignored else None

    def _limit(self, port: Port) -> None:
        limits, problem = self._limits_of(port)
        if limits is None and port.id not in self._with_policy:
            return
        self._with_policy.add(port.id)
        limits = limits or {}
        meters = {key: _meter(f"{port.id} {key}", key, limits) for key in self._tables if limits.get(key)}
        own = {"port": port.ofport}
        limiting = [
            Flow(self._tables[key], match=own, actions=[meter, CONTINUE])
            for key, (meter, _) in meters.items()
        ]
        self._bridge.set_flows(
            port.id, [*limiting, *self._marking(port, limits), *self._guaranteeing(port, limits)]
        )
        if limits.get(_MINIMUM) and port.id not in self._guarantees:
            problem = problem or "guarantees a rate, which is enforced only on physnets"
        raised = ", ".join(_burst_key(key) for key, (_, is_raised) in meters.items() if is_raised)
        if problem:
            whose = f"policy {port.qos_policy_id}" if port.qos_policy_id else "the policy"
            self._api.set_status(port.id, f"{whose} of port {port.id} {problem}", is_problem=True)
        else:
            note = (
                f"port {port.id}: {raised} is too small to pass traffic, so the smallest that works is used"
            )
            self._api.set_status(port.id, note if raised else None)

    def _marking(self, port: Port, limits: Limits) -> Iterator[Flow]:
        if "dscp_mark" in limits:
            for eth_type in _IP_TYPES:
                marking: list[Action] = [SetField("ip_dscp", limits["dscp_mark"]), CONTINUE]
                yield Flow(self._marks, match={"port": port.ofport, "eth_type": eth_type}, actions=marking)
