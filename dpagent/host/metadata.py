"""The proxy that tells Nova's metadata service which instance is asking."""

import asyncio
import contextlib
import hmac
import logging
import ssl
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from http import HTTPStatus
from ipaddress import ip_address

import h11

from dpagent.common.errors import BadInput, explain
from dpagent.host.metadata_settings import MetadataSettings, RateLimit
from dpagent.model.resources import INTERFACE_OWNERS, Port, link_local_of
from dpagent.model.store import Store

LOG = logging.getLogger(__name__)

LONGEST_HEAD, LONGEST_BODY, LONGEST_REPLY = 8192, 65536, 16 << 20
# cloud-init asks about a hundred questions as fast as it can.
_OWN_LIMIT = RateLimit(300, 15)
_SECONDS_REMEMBERED, _ROUNDING = 60, 1e-6
CONNECTIONS_PER_GUEST, CONNECTIONS_PER_NETWORK = 16, 256
_SECONDS_TO_ASK, _SECONDS_TO_ANSWER = 10, 60
# Nothing else of the guest's reaches Nova, so no header can pass for one of ours.
_PASSED_HEADERS = (b"accept", b"content-type", b"user-agent")
_RETURNED_HEADERS = (b"content-type", b"content-encoding")
_METHODS = (b"GET", b"HEAD", b"POST")

_Headers = list[tuple[bytes, bytes]]


class Refusal(Exception):
    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status


async def _receive(
    connection: h11.Connection, reader: asyncio.StreamReader, limit: int
) -> tuple[h11.Event, bytes]:
    """One whole message. Raises h11.ProtocolError, or OverflowError above the limit."""
    head, body = None, bytearray()
    while not isinstance(event := connection.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            connection.receive_data(await reader.read(LONGEST_HEAD if head is None else LONGEST_BODY))
        elif isinstance(event, h11.Request | h11.Response):
            head = event
        elif isinstance(event, h11.Data):
            body += event.data
            if len(body) > limit:
                raise OverflowError
        elif not isinstance(event, h11.InformationalResponse):
            raise h11.RemoteProtocolError("the connection was closed")
    assert head
    return head, bytes(body)


def _in_words(limit: RateLimit) -> str:
    return f"the limit is {limit.requests} requests in {limit.seconds} seconds"


def _tls(settings: MetadataSettings) -> ssl.SSLContext | None:
    if not settings.uses_tls:
        return None
    try:
        context = ssl.create_default_context(cafile=settings.ca_file)
        if settings.certificate_file:
            context.load_cert_chain(settings.certificate_file, settings.key_file)
    except OSError as error:
        raise BadInput(
            f"auth_ca_cert, nova_client_cert or nova_client_priv_key can't be used: {explain(error)}"
        ) from None
    if settings.is_insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


class MetadataProxy:
    def __init__(self, settings: MetadataSettings, store: Store) -> None:
        # Why Nova did not answer the last request.
        self.problem: str | None = None
        self._settings = settings
        self._tls = _tls(settings)
        self._store = store
        self._open: Counter[object] = Counter()
        # For each port and limit, when it will have all its credit again.
        self._rested_at: dict[tuple[str, RateLimit], float] = {}
        self._refused: dict[str, tuple[float, RateLimit]] = {}

    async def converse(
        self, network_id: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        peer = writer.get_extra_info("peername")
        guest = network_id, peer and peer[0]
        self._open.update((guest, network_id))
        try:
            if (
                peer
                and self._open[guest] <= CONNECTIONS_PER_GUEST
                and self._open[network_id] <= CONNECTIONS_PER_NETWORK
            ):
                writer.write(await self._reply(network_id, peer[0].partition("%")[0], reader))
                async with asyncio.timeout(_SECONDS_TO_ASK):
                    writer.write_eof()
                    await writer.drain()
                    # Closing with bytes unread would reset the connection, and lose the reply.
                    while await reader.read(LONGEST_BODY):
                        await asyncio.sleep(0.01)
        except OSError:
            pass
        finally:
            self._open -= Counter((guest, network_id))
            writer.transport.abort()

    async def _reply(self, network_id: str, source: str, reader: asyncio.StreamReader) -> bytes:
        connection, request = h11.Connection(h11.SERVER, LONGEST_HEAD), None
        try:
            request, body = await self._read_request(connection, reader)
            port = self._identify(network_id, source)
            self._charge(port, ip_address(source).version)
            status, headers, content = await self._ask_nova(request, body, port, source)
        except Refusal as refusal:
            LOG.debug("metadata for %s on network %s: %s", source, network_id, refusal)
            status, headers, content = (
                refusal.status,
                [(b"content-type", b"text/plain")],
                f"{refusal}\n".encode(),
            )
        lines = [
            b"HTTP/1.1 %d %s" % (status, b"OK" if status == HTTPStatus.OK else b"Status"),
            b"connection: close",
        ]
        lines += [b"%s: %s" % header for header in (*headers, (b"content-length", b"%d" % len(content)))]
        return b"\r\n".join([*lines, b"", b"" if request and request.method == b"HEAD" else content])

    async def _read_request(
        self, connection: h11.Connection, reader: asyncio.StreamReader
    ) -> tuple[h11.Request, bytes]:
        try:
            async with asyncio.timeout(_SECONDS_TO_ASK):
                request, body = await _receive(connection, reader, LONGEST_BODY)
        except h11.RemoteProtocolError as error:
            raise Refusal(
                HTTPStatus(error.error_status_hint), "the request is malformed or too long"
            ) from None
        except OverflowError:
            raise Refusal(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the body is over {LONGEST_BODY} bytes"
            ) from None
        except TimeoutError:
            raise Refusal(HTTPStatus.REQUEST_TIMEOUT, "the request came too slowly") from None
        assert isinstance(request, h11.Request)
        if (
            len(request.target) + sum(len(name) + len(value) for name, value in request.headers)
            > LONGEST_HEAD
        ):
            raise Refusal(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, "the request is too long")
        if request.method not in _METHODS:
            raise Refusal(HTTPStatus.METHOD_NOT_ALLOWED, "the methods are GET, HEAD and POST")
        if not request.target.startswith(b"/"):
            raise Refusal(HTTPStatus.BAD_REQUEST, "the path must start with a slash")
        return request, body

    def _guests_of(self, network_id: str) -> Iterable[Port]:
        store, network = self._store, self._store.networks.get(network_id)
        if not (network and self._settings.is_metadata_network(network)):
            return store.ports_on(network_id).values()
        interfaces = [port for port in store.ports.values() if port.device_owner in INTERFACE_OWNERS]
        routers = {port.device_id for port in interfaces if port.network == network_id}
        joined = {network_id, *(port.network for port in interfaces if port.device_id in routers)}
        return [port for name in joined for port in store.ports_on(name).values()]

    def _identify(self, network_id: str, source: str) -> Port:
        address, ports = ip_address(source), self._guests_of(network_id)
        if address.version == 6 and address.is_link_local:
            owners = [port for port in ports if link_local_of(port.mac_address) == address]
        else:
            owners = [port for port in ports if address in port.fixed_ips]
        if len(owners) != 1 or owners[0].device_owner or not owners[0].device_id:
            raise Refusal(HTTPStatus.NOT_FOUND, f"no instance has the address {source} on this network")
        return owners[0]

    def throttled(self) -> Iterator[str]:
        """For the ports that have been refused lately."""
        lately = time.monotonic() - _SECONDS_REMEMBERED
        for port_id, (when, limit) in sorted(self._refused.items()):
            if when > lately:
                yield f"port {port_id} asks for metadata too often: {_in_words(limit)}"

    def _charge(self, port: Port, version: int) -> None:
        now, charged = time.monotonic(), {}
        for limit in (
            each for each in (_OWN_LIMIT, *self._settings.rate_limits) if version in each.ip_versions
        ):
            rested_at = max(self._rested_at.get((port.id, limit), now), now) + limit.seconds / limit.requests
            if rested_at - now > limit.seconds * (1 + _ROUNDING):
                self._refused[port.id] = now, limit
                raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, _in_words(limit))
            charged[port.id, limit] = rested_at
        if not charged.keys() <= self._rested_at.keys():
            self._rested_at = {key: when for key, when in self._rested_at.items() if when > now}
            self._refused = {
                name: last for name, last in self._refused.items() if last[0] > now - _SECONDS_REMEMBERED
            }
        self._rested_at |= charged

    def _signed(self, request: h11.Request, body: bytes, port: Port, source: str) -> h11.Request:
        settings = self._settings
        host = f"[{settings.nova_host}]" if ":" in settings.nova_host else settings.nova_host
        own = {
            "Host": f"{host}:{settings.nova_port}",
            "Connection": "close",
            "Content-Length": str(len(body)),
            "X-Forwarded-For": source,
            "X-Instance-ID": port.device_id,
            "X-Tenant-ID": port.project_id,
            "X-Instance-ID-Signature": hmac.new(
                settings.secret.encode(), port.device_id.encode(), "sha256"
            ).hexdigest(),
        }
        headers = [(name.encode(), value.encode()) for name, value in own.items()]
        headers += [header for header in request.headers if header[0] in _PASSED_HEADERS]
        try:
            # A port's device_id is a user's text, which h11 refuses if it would break the header.
            return h11.Request(
                method=b"GET" if request.method == b"HEAD" else request.method,
                target=request.target,
                headers=headers,
            )
        except h11.LocalProtocolError:
            raise Refusal(HTTPStatus.NOT_FOUND, "the port's device_id is not an instance's id") from None

    async def _ask_nova(
        self, request: h11.Request, body: bytes, port: Port, source: str
    ) -> tuple[int, _Headers, bytes]:
        settings, connection = self._settings, h11.Connection(h11.CLIENT)
        events = self._signed(request, body, port, source), h11.Data(body), h11.EndOfMessage()
        try:
            async with asyncio.timeout(_SECONDS_TO_ANSWER):
                reader, writer = await asyncio.open_connection(
                    settings.nova_host, settings.nova_port, ssl=self._tls
                )
                with contextlib.closing(writer):
                    writer.write(b"".join(connection.send(event) or b"" for event in events))
                    response, content = await _receive(connection, reader, LONGEST_REPLY)
        except (OSError, OverflowError, h11.ProtocolError) as error:
            self.problem = (
                f"metadata: Nova at {settings.nova_host}:{settings.nova_port} fails: {explain(error)}"
            )
            raise Refusal(HTTPStatus.BAD_GATEWAY, "the metadata service does not answer") from None
        assert isinstance(response, h11.Response)
        is_distrusted = response.status_code == HTTPStatus.FORBIDDEN
        self.problem = (
            "metadata: Nova refuses the signature; check metadata_proxy_shared_secret"
            if is_distrusted
            else None
        )
        return (
            response.status_code,
            [header for header in response.headers if header[0] in _RETURNED_HEADERS],
            content,
        )
