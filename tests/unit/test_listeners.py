import asyncio
import socket

from dpagent.host.listeners import Listeners, Place


def test_socket_that_stops_listening_is_reported_and_opened_again(tmp_path, monkeypatch):
    async def greet(network_id, reader, writer):
        writer.write(network_id.encode())
        writer.close()

    async def run():
        listeners, places = Listeners(tmp_path, greet), {("eth0", 4): Place("n1", "dh1")}
        monkeypatch.setattr(listeners, "_open", lambda namespace, devices: [sockets.pop(0)])
        await listeners.serve("qdhcp-n1", places)
        assert listeners.faults("qdhcp-n1") == []
        first.shutdown(socket.SHUT_RDWR)
        assert listeners.faults("qdhcp-n1") == ["the metadata proxy does not listen on eth0"]
        await listeners.serve("qdhcp-n1", places)
        reader, writer = await asyncio.open_connection(*second.getsockname())
        assert (await reader.read(), listeners.faults("qdhcp-n1")) == (b"n1", [])
        writer.close()
        await listeners.serve("qdhcp-n1", {})

    first, second = sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
    asyncio.run(run())
