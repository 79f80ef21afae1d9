"""Watching and plugging through ovsdb-server's own protocol, with no process start inside a timing."""

import json
import socket
import time
from pathlib import Path
from typing import Any

_DECODER = json.JSONDecoder()


class Database:
    def __init__(self, path: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(300)
        self._socket.connect(str(path))
        self._pending = ""

    def close(self) -> None:
        self._socket.close()

    def call(self, method: str, *parameters: object) -> None:
        self._socket.sendall(json.dumps({"id": 0, "method": method, "params": parameters}).encode())

    def _receive(self) -> dict[str, Any]:
        while True:
            if "}{" in self._pending or self._pending.endswith("}"):
                try:
                    message, end = _DECODER.raw_decode(self._pending)
                    self._pending = self._pending[end:]
                    return dict(message)
                except ValueError:
                    pass
            self._pending += self._socket.recv(1 << 24).decode()


class Observer(Database):
    def __init__(self, path: Path, mark: str = "dpagent-installed") -> None:
        super().__init__(path)
        self._mark = mark
        self._installed: set[str] = set()
        self.call("monitor", "Open_vSwitch", None, {"Interface": {"columns": ["name", "external_ids"]}})
        self._receive()

    def plug(self, name: str, port_id: str) -> float:
        """Returns when the transaction was sent."""
        interface = {"name": name, "external_ids": ["map", [["iface-id", port_id]]]}
        started = time.monotonic()
        self.call(
            "transact",
            "Open_vSwitch",
            {"op": "insert", "table": "Interface", "uuid-name": "i", "row": interface},
            {
                "op": "insert",
                "table": "Port",
                "uuid-name": "p",
                "row": {"name": name, "interfaces": ["named-uuid", "i"]},
            },
            {
                "op": "mutate",
                "table": "Bridge",
                "where": [["name", "==", "br-int"]],
                "mutations": [["ports", "insert", ["named-uuid", "p"]]],
            },
        )
        return started

    def seconds_until_installed(self, names: list[str], since: float) -> float:
        wanted = set(names)
        while not wanted <= self._installed:
            message = self._receive()
            for row in (
                message["params"][1]["Interface"].values() if message.get("method") == "update" else ()
            ):
                if [self._mark, "true"] in row["new"]["external_ids"][1]:
                    self._installed.add(row["new"]["name"])
        return time.monotonic() - since
