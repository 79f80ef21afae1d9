"""Prometheus metrics, and the live and ready checks, over HTTP."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from http import HTTPStatus

import h11
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dpagent.agent.agent import Agent
from dpagent.agent.explain.traffic import read_drops
from dpagent.agent.health import metrics as health
from dpagent.agent.status import report
from dpagent.common import tally
from dpagent.common.errors import Failure
from dpagent.model.share import HaState, PortState
from dpagent.ovs.pipeline import drops
from dpagent.privileged.namespaces import KINDS

_SECONDS_TO_ASK = 10
_SECONDS_FOR_THE_SWITCH = 3
_READ_BYTES = 4096
_DAEMONS = sorted({program.name for kind in KINDS for program in kind.programs})
_WIRING_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


def _family(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    meaning: str,
    label: str,
    samples: Mapping[str, float],
) -> Metric:
    family = kind(f"dpagent_{name}", meaning, labels=[label])
    for value, number in samples.items():
        family.add_metric([value], number)
    return family


def _by_state(states: Iterable[str], known: Iterable[str]) -> dict[str, float]:
    return {**dict.fromkeys(known, 0), **Counter(states)}


class _Readings(Collector):
    def __init__(self, agent: Agent) -> None:
        self.drop_counts: Mapping[bytes, int] = {}
        self._agent = agent

    def collect(self) -> Iterator[Metric]:
        snapshot = self._agent.inspect()
        status = report(snapshot)
        for kind in ("ports", "routers"):
            counts = _by_state((each["state"] for each in status[kind]), PortState)
            yield _family(GaugeMetricFamily, kind, f"This host's {kind}.", "state", counts)
        segments = (
            "in_use" if each["local_vlan"] else "idle" if each["served"] else "unserved"
            for each in status["segments"]
        )
        yield _family(
            GaugeMetricFamily,
            "segments",
            "The model's segments.",
            "state",
            _by_state(segments, ("in_use", "idle", "unserved")),
        )
        ha = GaugeMetricFamily(
            "dpagent_router_ha_state", "1 for an HA router's state here.", labels=["router", "ha_state"]
        )
        for router_id, (state, _) in snapshot.ha.items():
            for each in HaState:
                ha.add_metric([router_id, each], each is state)
        yield ha
        yield from health.families(snapshot.health)
        source = status["source"]
        for name, meaning, value in (
            ("converged", "1 if no work is pending.", status["converged"]),
            ("source_connected", "1 if the model's source answers.", source["connected"]),
            ("source_refused", "1 while the newest model is refused.", bool(source["error"])),
            ("source_age_seconds", "Since the model was last known to be the newest.", source["age_seconds"]),
            (
                "source_lag_seconds",
                "How long the oldest change has waited to be read.",
                source["lag_seconds"],
            ),
        ):
            yield GaugeMetricFamily(f"dpagent_{name}", meaning, float("nan" if value is None else value))
        digests = {source["digest"]: 1} if source["digest"] else {}
        yield _family(GaugeMetricFamily, "source_info", "1 for the model file in force.", "digest", digests)
        yield CounterMetricFamily(
            "dpagent_flow_mods", "Flows, groups and meters written.", status["flow_mods_sent"]
        )
        repairs = {name: tally.repairs[name] for name in snapshot.bridges}
        yield _family(
            CounterMetricFamily, "repairs", "Times that a bridge was found changed.", "bridge", repairs
        )
        restarts = {name: tally.daemon_restarts[name] for name in _DAEMONS}
        yield _family(
            CounterMetricFamily, "daemon_restarts", "Daemons that ended by themselves.", "daemon", restarts
        )
        errors = {each["name"]: tally.extension_errors[each["name"]] for each in snapshot.extensions}
        yield _family(
            CounterMetricFamily, "extension_errors", "Calls that raised, and refusals.", "extension", errors
        )
        failing = {each["name"]: each["state"] == "error" for each in status["extensions"]}
        yield _family(
            GaugeMetricFamily, "extension_failing", "1 while its state is error.", "extension", failing
        )
        dropped = CounterMetricFamily("dpagent_port_drops", "Packets dropped.", labels=["port", "cause"])
        for port_id, local in snapshot.wired.items():
            for cause, count in drops.of_port(local, self.drop_counts).items():
                dropped.add_metric([port_id, cause], count)
        yield dropped


class Metrics:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._registry = CollectorRegistry()
        self._readings = _Readings(agent)
        self._registry.register(self._readings)
        ProcessCollector(registry=self._registry)
        meaning = "From a port's being plugged and in the model until its flows are in."
        agent.ports.on_wired = Histogram(
            "dpagent_port_wiring_seconds", meaning, buckets=_WIRING_BUCKETS, registry=self._registry
        ).observe

    async def serve(self, address: str, port: int) -> asyncio.Server:
        try:
            return await asyncio.start_server(self._converse, address, port)
        except OSError as error:
            raise Failure(
                f"can't serve metrics on {address} port {port}: {error.strerror}; change [metrics]"
            ) from None

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = h11.Connection(h11.SERVER)
        with contextlib.closing(writer), contextlib.suppress(OSError, h11.ProtocolError):
            async with asyncio.timeout(_SECONDS_TO_ASK):
                while (request := connection.next_event()) is h11.NEED_DATA:
                    connection.receive_data(await reader.read(_READ_BYTES))
                if not isinstance(request, h11.Request):
                    return
                status, body = await self._page(request.target.partition(b"?")[0])
                headers = [
                    ("Content-Type", CONTENT_TYPE_LATEST),
                    ("Content-Length", str(len(body))),
                    ("Connection", "close"),
                ]
                writer.write(
                    connection.send(h11.Response(status_code=status, reason=status.phrase, headers=headers))
                )
                if request.method != b"HEAD":
                    writer.write(connection.send(h11.Data(body)))
                await writer.drain()

    async def _page(self, path: bytes) -> tuple[HTTPStatus, bytes]:
        if path == b"/live":
            return HTTPStatus.OK, b"live\n"
        if path == b"/ready":
            obstacle = self._agent.snapshot().obstacle
            return (
                HTTPStatus.SERVICE_UNAVAILABLE if obstacle else HTTPStatus.OK,
                f"{obstacle or 'ready'}\n".encode(),
            )
        if path != b"/metrics":
            return HTTPStatus.NOT_FOUND, b"the pages are /metrics, /live and /ready\n"
        self._readings.drop_counts = await self._drop_counts()
        return HTTPStatus.OK, generate_latest(self._registry)

    async def _drop_counts(self) -> dict[bytes, int]:
        bridge = self._agent.dataplane.bridges.get(self._agent.settings.switch.integration_bridge)
        if not (bridge and bridge.channel) or self._agent.silent_daemon:
            return {}
        try:
            async with asyncio.timeout(_SECONDS_FOR_THE_SWITCH):
                return await read_drops(bridge.channel)
        except (TimeoutError, ConnectionError):
            return {}
