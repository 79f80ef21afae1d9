"""The wire: calls to neutron-server, and what it sends us. Every method blocks."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import oslo_messaging
from oslo_concurrency import lockutils
from oslo_config import cfg
from oslo_messaging import opts

from dpagent.common.errors import BadInput, Failure, explain
from dpagent.common.options import HELPER_OPTIONS
from dpagent.sources.neutron import records
from dpagent.sources.neutron.broker_log import BrokerLog, without_password
from dpagent.sources.neutron.port_stream import PortStream, Reader, Unsupported
from dpagent.sources.neutron.records import Fields, ListedPort
from dpagent.sources.neutron.settings import NeutronSettings

LOG = logging.getLogger(__name__)

L2_AGENT, DHCP_AGENT, DHCP_TOPIC = "Open vSwitch agent", "DHCP agent", "dhcp_agent"
L3_AGENT, L3_TOPIC = "L3 agent", "l3_agent"

# With an empty context, the server would answer every question with an empty list.
_CONTEXT = {"is_admin": True, "roles": ["admin"]}
_NOTIFIER_TOPICS = ("tunnel-update", "tunnel-delete", "port_binding-activate", "port_binding-deactivate")
_PORT_TOPICS = [f"neutron-vo-Port-{version}" for version in records.VERSIONS["Port"]]
_OTHER_TOPICS = (
    *(
        f"neutron-vo-{kind}-{each}"
        for kind, known in records.VERSIONS.items()
        if kind != "Port"
        for each in known
    ),
    "neutron-vo-Trunk-1.1",
    "neutron-vo-SubPort-1.0",
    *(f"q-agent-notifier-{name}" for name in _NOTIFIER_TOPICS),
)
_NAMESPACES = {"trunk": "trunk"}
_SECONDS_FOR_A_HEARTBEAT = 10
# A lost heartbeat delays the return from an outage by this much at most.
_MOST_SECONDS_FOR_A_HEARTBEAT = 60
# For servers whose clocks differ, and for changes that are committed long after they were dated.
_SECONDS_OF_DOUBT = 600
_METRICS = "oslo_messaging_metrics"
# Only a network's newest version shows pvlan, which bears on security. An older server gets the pinned one.
_PULLED_VERSIONS = records.PINNED_VERSIONS | {
    "Agent": "1.1",
    "Trunk": "1.1",
    "Network": records.VERSIONS["Network"][-1],
}

# The core's handler, which sorts before any extension's.
CORE = ""

Handler = Callable[[str, Fields], Any]
_T = TypeVar("_T")


class Unreachable(Failure):
    pass


class TimedOut(Unreachable):
    pass


class Refused(Failure):
    """The server answered with an error, or with nonsense."""


def checked(reply: object, schema: type[_T]) -> _T:
    try:
        return msgspec.convert(reply, schema)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Refused(f"neutron-server sent something unexpected: {error}") from None


def changed_since(when: str, seconds_of_doubt: float = _SECONDS_OF_DOUBT) -> Fields:
    """A filter for `listed_ports`. If the server's time can't be read, it lets all pass."""
    try:
        start = datetime.fromisoformat(when) - timedelta(seconds=seconds_of_doubt)
    except (ValueError, OverflowError):
        return {}
    return {"changed_since": [start.isoformat(timespec="seconds")]}


class _Endpoint:
    """Takes any method: which of them matter is the handlers' business."""

    target = oslo_messaging.Target(version="1.99")

    def __init__(self, handlers: dict[str, Handler]) -> None:
        self._handlers = handlers

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith(("_", "oslo_")):
            raise AttributeError(method)

        def take(context: object, /, **arguments: object) -> Any:
            answers = [handler(method, arguments) for _, handler in sorted(self._handlers.copy().items())]
            return next((answer for answer in answers if answer is not None), None)

        return take


def _transport(settings: NeutronSettings, host: str, lock_path: Path | None) -> Any:
    # The queue manager numbers reply queues by this name. Two that shared it would get each other's replies.
    own = f"processname = dpagent-{host}" if lock_path else "use_queue_manager = false"
    if lock_path:
        # It looks for its lock in oslo.config's global options, not in those that it is given.
        lockutils.set_defaults(str(lock_path).replace("$", "$$"))
    conf = cfg.ConfigOpts()
    # Its options may refer to $state_path.
    conf.register_opts(HELPER_OPTIONS)
    # Kept open, since oslo.config may read its files again.
    ini = os.memfd_create("messaging")
    os.write(ini, f"{settings.messaging}[oslo_messaging_rabbit]\n{own}\n".encode())
    oslo_messaging.set_transport_defaults("neutron")
    # Older versions declare some of its options only in oslo.config's global object.
    for group, options in opts.list_opts():
        conf.register_opts(options, group)
    if _METRICS not in conf:
        # 17.3 leaves this group out of that list too, and reads it for each call.
        conf.register_opt(cfg.BoolOpt("metrics_enabled"), _METRICS)
        conf.set_override("metrics_enabled", False, _METRICS)
    try:
        conf(["--config-file", f"/proc/self/fd/{ini}"], default_config_dirs=[], use_env=False)
        return oslo_messaging.get_rpc_transport(conf)
    except (oslo_messaging.MessagingException, cfg.Error, ValueError, RuntimeError) as error:
        # A URL that can't be parsed may have its password anywhere.
        cause = re.sub("://.*", "://...", explain(error))
        raise BadInput(f"transport_url or [oslo_messaging_rabbit] is not usable: {cause}") from None


class _Assignment(msgspec.Struct):
    fqdn: str


class _NamedPort(msgspec.Struct):
    dns_assignment: list[_Assignment] | None = None


class Rpc:
    def __init__(
        self, settings: NeutronSettings, host: str, lock_path: Path | None, on_outage: Callable[[str], None]
    ) -> None:
        """Only the daemon has a `lock_path`. A command that looks once must leave its queues alone."""
        self.calls_made = 0
        self._settings = settings
        self._host = host
        self._topics: list[str] = []
        self._routes: dict[str, dict[str, Handler]] = {}
        # By method, for those that have timed out.
        self._timeouts: dict[str, float] = {}
        self._versions = dict(_PULLED_VERSIONS)
        self._port_stream: PortStream | None = None
        BrokerLog(on_outage)
        self._transport = _transport(settings, host, lock_path)

    @property
    def lag_seconds(self) -> float:
        return self._port_stream.lag_seconds if self._port_stream else 0

    def listen(self, reader: Reader, *, for_dhcp: bool) -> None:
        """Returns once the broker has been reached. `reader` is called on other threads."""

        def route(topics: Iterable[str]) -> None:
            for topic in topics:
                self.route(topic, CORE, lambda method, arguments: reader.deliver((method, arguments)))
            self.start_listeners()

        # The server may have been upgraded meanwhile.
        self._versions = dict(_PULLED_VERSIONS)
        route([*_OTHER_TOPICS, *([DHCP_TOPIC] if for_dhcp else [])])
        if not self._open_port_stream(reader):
            route(_PORT_TOPICS)

    def _open_port_stream(self, reader: Reader) -> bool:
        """Says whether it is in use. What it can't do is left to oslo.messaging."""
        url = oslo_messaging.TransportURL.parse(self._transport.conf)
        if url.transport != "rabbit" or not url.hosts or CORE in self._routes.get(_PORT_TOPICS[0], ()):
            return False
        options = self._transport.conf.oslo_messaging_rabbit
        self._port_stream = self._port_stream or PortStream(url, options, _PORT_TOPICS, reader)
        try:
            self._port_stream.open()
        except Unsupported as error:
            LOG.warning("neutron: ports' changes are read the slow way, through oslo.messaging: %s", error)
            return False
        except OSError as error:
            raise Unreachable(f"the broker can't be reached: {without_password(explain(error))}") from None
        return True

    def route(self, topic: str, name: str, handler: Handler) -> None:
        """Takes effect at `start_listeners`. Each topic has one server, or its handlers would take turns."""
        self._routes.setdefault(topic, {})[name] = handler

    def start_listeners(self) -> bool:
        """Says whether any was new."""
        new = [topic for topic in self._routes.copy() if topic not in self._topics]
        for topic in new:
            target = oslo_messaging.Target(topic=topic, server=self._host)
            server = oslo_messaging.get_rpc_server(self._transport, target, [_Endpoint(self._routes[topic])])
            self._guarded(lambda: server.start(override_pool_size=1))  # noqa: B023
            self._topics.append(topic)
        return bool(new)

    def await_listeners(self) -> None:
        """After an outage, return once each listener has its queues again."""
        for topic in self._topics:
            self._call(topic, "1.0", "are_you_there", {}, _SECONDS_FOR_A_HEARTBEAT, self._host)

    def is_answered(self, topic: str, seconds: float) -> bool:
        """Whether any process takes this host's messages on the topic. A refusal shows that too."""
        try:
            self._call(topic, "1.0", "are_you_there", {}, seconds, self._host)
        except TimedOut:
            return False
        except Refused:
            pass
        return True

    def _guarded(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except oslo_messaging.RemoteError as error:
            raise Refused(
                f"neutron-server answered {error.exc_type}: {explain(Exception(error.value))[:300]}"
            ) from None
        except oslo_messaging.MessagingTimeout:
            raise TimedOut("neutron-server does not answer") from None
        except (oslo_messaging.MessagingException, OSError) as error:
            raise Unreachable(f"the broker can't be reached: {without_password(explain(error))}") from None
        except Exception as error:
            # Built-in exceptions come back from the server as themselves.
            raise Refused(f"neutron-server answered {type(error).__name__}: {explain(error)[:300]}") from None

    def call(self, topic: str, version: str, method: str, arguments: Fields) -> Any:
        limits = self._settings.first_timeout, self._settings.longest_timeout
        return self._call_patiently(topic, version, method, arguments, *limits)

    def _call_patiently(
        self, topic: str, version: str, method: str, arguments: Fields, first: float, longest: float
    ) -> Any:
        """With a fixed time-out, an answer that always takes longer would never arrive."""
        seconds = self._timeouts.get(method, first)
        try:
            return self._call(topic, version, method, arguments, seconds)
        except TimedOut:
            self._timeouts[method] = max(min(2 * seconds, longest), first)
            raise

    def _call(
        self,
        topic: str,
        version: str,
        method: str,
        arguments: Fields,
        seconds: float,
        host: str | None = None,
    ) -> Any:
        self.calls_made += 1
        target = oslo_messaging.Target(
            topic=topic, version=version, server=host, namespace=_NAMESPACES.get(topic)
        )
        client = oslo_messaging.get_rpc_client(self._transport, target, timeout=seconds, retry=0)
        return self._guarded(lambda: client.call(dict(_CONTEXT), method, **arguments))

    def cast(self, topic: str, version: str, method: str, arguments: Fields) -> None:
        target = oslo_messaging.Target(topic=topic, version=version)
        client = oslo_messaging.get_rpc_client(self._transport, target, retry=0)
        self._guarded(lambda: client.cast(dict(_CONTEXT), method, **arguments))

    def plugin(self, method: str, version: str, /, **arguments: object) -> Any:
        return self.call("q-plugin", version, method, arguments)

    def pull(self, kind: str, **filters: object) -> list[Fields]:
        version = self._versions[kind]
        try:
            reply = self.plugin(
                "bulk_pull", "1.1", resource_type=kind, version=version, filter_kwargs=filters
            )
        except Refused:
            pinned = records.PINNED_VERSIONS.get(kind, version)
            if version == pinned:
                raise
            reply = self.plugin("bulk_pull", "1.1", resource_type=kind, version=pinned, filter_kwargs=filters)
            self._versions[kind] = pinned
        return [records.data(item) for item in checked(reply, list[object])]

    def report(self, state: Fields, interval: float) -> str | None:
        """The agent's state as the server saw it, or None if the server ignored the report."""
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%f")
        arguments = {"agent_state": {"agent_state": state}, "time": now}
        first, started = max(interval, _SECONDS_FOR_A_HEARTBEAT), time.monotonic()
        answer = self._call_patiently(
            "q-reports-plugin", "1.4", "report_state", arguments, first, _MOST_SECONDS_FOR_A_HEARTBEAT
        )
        # Heartbeats are how an outage is noticed, so a quick one ends the patience.
        if time.monotonic() - started < first / 2:
            self._timeouts.pop("report_state", None)
        return None if answer is None else str(answer)

    def dns_domain_of(self, port_id: str) -> str | None:
        reply = checked(self.plugin("get_ports", "1.0", filters={"id": [port_id]}), list[_NamedPort])
        return next(
            (each.fqdn.partition(".")[2] for port in reply for each in port.dns_assignment or ()), None
        )

    def listed_ports(self, filters: Fields) -> tuple[list[ListedPort], dict[str, str]]:
        reply = checked(self.plugin("get_ports", "1.0", filters=filters), list[object])
        return records.sift("port", reply, lambda fields: msgspec.convert(fields, ListedPort))

    def bound_ports(self, host: str) -> tuple[list[ListedPort], dict[str, str]]:
        return self.listed_ports({"binding:host_id": [host]})

    def agents(self, **filters: list[str]) -> list[records.Agent]:
        agents, skipped = records.sift("agent", self.pull("Agent", **filters), records.agent)
        for warning in skipped.values():
            LOG.warning("neutron: %s", warning)
        return agents

    def tunnel_ips(self, hosts: list[str] | None = None) -> dict[str, str | None]:
        """Each L2 agent's host, or each of these that has one, with its tunnel address."""
        agents = self.agents(agent_type=[L2_AGENT], **({"host": hosts} if hosts else {}))
        return {each.host: str(each.configurations.get("tunneling_ip") or "") or None for each in agents}

    def is_dhcp_agent_disabled(self) -> bool:
        return any(
            not each.admin_state_up for each in self.agents(agent_type=[DHCP_AGENT], host=[self._host])
        )
