"""The pushes about ports, which are most of what a large cloud sends.

oslo.messaging spends ten times as much on a message as kombu, on which it is built. So these two exchanges
are read with kombu, on a connection that has the transport's settings.
"""

import contextlib
import json
import logging
import random
import ssl
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import amqp
import kombu
import kombu.compression
import msgspec

from dpagent.common.errors import Failure, explain
from dpagent.sources.neutron.broker_log import without_password
from dpagent.sources.neutron.records import MALFORMED, Fields, Notice

LOG = logging.getLogger(__name__)

_TICK = 1.0
# After this, a resync is quicker than reading on.
_MOST_SECONDS_OF_BACKLOG = 10
_SECONDS_TO_CONNECT = 5
_MARKER = "application/x-dpagent-marker"


class Reader(Protocol):
    """It is called on the stream's thread."""

    def deliver(self, notice: Notice) -> None: ...

    def lag_changed(self) -> None:
        """About once a second while the stream is behind, and once after that."""

    def missed_news(self) -> None:
        """The stream has dropped its backlog, and has closed."""

    def lost_broker(self, cause: str) -> None:
        """The stream has closed."""


class Unsupported(Failure):
    """The broker, or this module, does not accept what oslo.messaging connects with."""


def _tls(options: Any) -> dict[str, Any] | bool:
    if not options.ssl:
        return False
    chosen = {"keyfile": options.ssl_key_file, "certfile": options.ssl_cert_file}
    if options.ssl_version:
        name = options.ssl_version[:3].upper() + options.ssl_version[3:].lower()
        chosen["ssl_version"] = getattr(ssl, f"PROTOCOL_{name}")
    # Older versions of oslo.messaging lack these.
    for name in ("tls_minimum_version", "tls_maximum_version"):
        if version := getattr(options, name, None):
            chosen[name] = ssl.TLSVersion[f"TLSv{version.replace('.', '_')}"]
    chosen = {name: value for name, value in chosen.items() if value}
    if options.ssl_ca_file:
        # With None, kombu checks the name of the host that it connects to.
        chosen |= {"ca_certs": options.ssl_ca_file, "cert_reqs": ssl.CERT_REQUIRED, "server_hostname": None}
    return chosen or True


class _Envelope(msgspec.Struct):
    message: str = msgspec.field(name="oslo.message")


class _Cast(msgspec.Struct):
    method: str
    args: Fields


def _notice(body: bytes | str) -> Notice:
    try:
        text = msgspec.json.decode(body, type=_Envelope).message
        try:
            cast = msgspec.json.decode(text, type=_Cast)
        except msgspec.DecodeError:
            # A port's name may have half a surrogate pair, which only this parser takes.
            cast = msgspec.convert(json.loads(text), _Cast)
        return cast.method, cast.args
    except (*MALFORMED, msgspec.DecodeError, RecursionError):
        # The mirror says so, and fetches everything.
        return "push", {}


class PortStream:
    def __init__(self, url: Any, options: Any, topics: Sequence[str], reader: Reader) -> None:
        """`url` and `options` are oslo.messaging's TransportURL and [oslo_messaging_rabbit]."""
        self._url = url
        self._options = options
        self._topics = topics
        self._reader = reader
        self._is_open = False
        # All that the broker had for us at this time has been read.
        self._read_until = 0.0
        # When we sent ourselves the message that is now at the back of the queue.
        self._marked_at: float | None = None

    @property
    def lag_seconds(self) -> float:
        """0 unless it is more than the time between two looks."""
        seconds = time.monotonic() - self._read_until
        return seconds if self._is_open and seconds > 3 * _TICK else 0

    def open(self) -> None:
        """Blocks until the queue is bound, at any of the broker's hosts. Raises OSError or Unsupported."""
        errors: list[Exception] = []
        for host in () if self._is_open else random.sample(self._url.hosts, len(self._url.hosts)):
            connection = self._connection(host)
            try:
                mark = self._subscribe(connection)
            except (OSError, amqp.AMQPError) as error:
                connection.collect()
                errors.append(error)
                continue
            self._is_open, self._read_until, self._marked_at = True, time.monotonic(), None
            threading.Thread(target=self._run, args=(connection, mark), name="ports", daemon=True).start()
            return
        for refusal in errors:
            if isinstance(refusal, ssl.SSLCertVerificationError | amqp.AccessRefused):
                raise Unsupported(without_password(explain(refusal)))
        if errors:
            raise ConnectionError(explain(errors[0]))

    def _connection(self, host: Any) -> Any:
        return kombu.Connection(
            transport="amqp",
            hostname=f"[{host.hostname}]" if ":" in host.hostname else host.hostname,
            port=host.port or 5672,
            userid=host.username,
            password=host.password,
            virtual_host=self._url.virtual_host or "/",
            ssl=_tls(self._options),
            login_method=self._options.rabbit_login_method,
            heartbeat=self._options.heartbeat_timeout_threshold,
            connect_timeout=_SECONDS_TO_CONNECT,
        )

    def _subscribe(self, connection: Any) -> Callable[[], None]:
        """Returns what sends a marker. The queue ends with the connection, so it never fills up unread."""
        connection.ensure_connection(max_retries=0, reraise_as_library_errors=False)
        channel, name = connection.channel(), f"dpagent-ports-{uuid.uuid4().hex}"
        # Otherwise each body is turned into text, only to be turned back.
        channel.auto_decode = False
        queue = kombu.Queue(name, durable=False, exclusive=True, queue_arguments={"x-queue-type": "classic"})
        queue(channel).declare()
        is_durable = self._options.rabbit_transient_quorum_queue
        for topic in self._topics:
            exchange = kombu.Exchange(f"{topic}_fanout", "fanout", durable=is_durable, auto_delete=True)
            # If it exists with other settings, the broker closes the channel.
            with contextlib.suppress(amqp.PreconditionFailed), connection.channel() as other:
                exchange(other).declare()
            queue(channel).bind_to(exchange)
        channel.basic_consume(name, no_ack=True, callback=self._take)
        producer = kombu.Producer(channel)
        return lambda: producer.publish(b"", name, content_type=_MARKER, content_encoding="binary")

    def _take(self, message: Any) -> None:
        if message.properties.get("content_type") != _MARKER:
            body, packing = message.body, (message.headers or {}).get("compression")
            self._reader.deliver(_notice(kombu.compression.decompress(body, packing) if packing else body))
        elif self._marked_at:
            self._has_read_until(self._marked_at)

    def _has_read_until(self, when: float) -> None:
        was_behind, self._read_until, self._marked_at = self.lag_seconds, when, None
        if was_behind:
            self._reader.lag_changed()

    def _run(self, connection: Any, mark: Callable[[], None]) -> None:
        cause = None
        try:
            self._read(connection, mark)
        except Exception as error:
            cause = without_password(explain(error))
        # An orderly close would first read the backlog.
        with contextlib.suppress(Exception):
            connection.collect()
        self._is_open = False
        if cause is None:
            LOG.warning("neutron: ports' changes are too late in coming, so the backlog is dropped")
            self._reader.missed_news()
        else:
            self._reader.lost_broker(cause)

    def _read(self, connection: Any, mark: Callable[[], None]) -> None:
        """Returns when the backlog is too long. The time that a marker takes to come back measures it."""
        next_look = 0.0
        while True:
            try:
                connection.drain_events(timeout=_TICK)
                is_quiet = False
            except TimeoutError:
                is_quiet = True
            if (now := time.monotonic()) < next_look:
                continue
            next_look = now + _TICK
            connection.heartbeat_check()
            if self._marked_at:
                if now - self._marked_at > _MOST_SECONDS_OF_BACKLOG:
                    return
            elif is_quiet:
                self._has_read_until(now)
            else:
                self._marked_at = now
                mark()
            if self.lag_seconds:
                self._reader.lag_changed()
